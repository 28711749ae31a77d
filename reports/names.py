"""One name and one colour for each algorithm, target, control and verdict, everywhere."""

import re
import zlib
from collections.abc import Iterable

from icl_lens.tasks.references.iterates import FAMILIES

# Okabe and Ito's palette, with some of Paul Tol's: both are safe for colour-blind readers.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, INDIGO, OLIVE, WINE = "#56B4E9", "#CC79A7", "#332288", "#999933", "#882255"
GREY, INK = "#8A8A8A", "#1A1A1A"

COLOURS = {
    **{"model": INK, "truth": GREY, "zero": GREY, "ols": BLUE, "ridge": GREEN, "bayes": WINE},
    **{"gd": ORANGE, "averaging": PINK, "knn": SKY, "newton": VERMILION, "newton-fu": WINE},
    **{"gd++": OLIVE, "cg": INDIGO, "sgd": SKY, "ridge-path": GREEN, "lasso": OLIVE},
    **{"gram-schmidt": WINE, "gram-schmidt-ux": VERMILION, "batch-gd": PINK},
    **{"momentum": SKY, "logistic-gd": BLUE, "kernel-gd": ORANGE, "softmax-gd": VERMILION},
    **{"smoother": PINK, "kernel-ridge": INDIGO, "none": GREY},
    **{"identified": GREEN, "consistent": "#BFE5D9", "unexplained": "#F4D9C6", "idle": "#EFEFEF"},
    **{"tree": GREEN, "sign-tree": INDIGO, "xgboost": ORANGE, "sign-xgboost": VERMILION},
    **{"xty": ORANGE, "w_ols": BLUE, "xtx": PINK, "w_ridge": GREEN, "w_bayes": WINE},
    **{"noise_level": GREEN, "same_value": VERMILION, "random": GREY},
    **{"length": BLUE, "kernel": OLIVE, "variance": INDIGO, "dual": GREEN, "gp": BLUE},
    **{"matched": PINK, "unrelated": VERMILION, "off": ORANGE},
    **{"root_split": BLUE, "relevant": ORANGE, "chance": INK},
    **{"other_tree": VERMILION, "other_query": GREEN},
    **{"untrained": GREY, "from_xty": VERMILION, "shuffled": SKY, "fixed_w": INDIGO},
    **{"whitened": BLUE, "residual": GREEN, "own_input": VERMILION},
    **{"dmmse": WINE, "logistic": BLUE, "lda": ORANGE, "w_logistic": BLUE, "w_lda": ORANGE},
    **{"on_path": BLUE, "path_posterior": WINE, "greedy_gain": GREEN},
    **{"not_found": "#EFEFEF", "pooled": "#BFDFF2", "stored": SKY, "used": INDIGO},
}
_SPARE = (INDIGO, OLIVE, WINE, VERMILION, SKY, PINK)

LABELS = {
    **{"xty": "Xᵀy", "w_ols": "w_OLS", "xtx": "XᵀX", "w_bayes": "w_Bayes", "ols": "OLS"},
    **{"gd": "GD", "gd++": "GD++", "newton": "Newton", "newton-fu": "Newton (Fu's start)"},
    **{"cg": "conjugate gradients", "sgd": "one-pass SGD", "ridge-path": "ridge path"},
    **{"gram-schmidt": "parallel Gram–Schmidt", "batch-gd": "batch GD"},
    **{"gram-schmidt-ux": "parallel Gram–Schmidt (norm u·x)"},
    **{"momentum": "GD with momentum", "logistic-gd": "logistic GD", "kernel-gd": "kernel GD"},
    **{"softmax-gd": "softmax GD", "smoother": "kernel smoothing", "kernel-ridge": "kernel ridge"},
    **{"mlp": "MLP", "bayes": "Bayes", "not_found": "not found", "from_xty": "from Xᵀy alone"},
    **{"single_position": "best single token", "spd": "SPD", "ilwd": "ILWD"},
    "own_input": "the token's own input",
    **{"dmmse": "dMMSE", "lda": "LDA", "w_lda": "w_LDA", "w_dmmse": "w_dMMSE"},
    **{"on_path": "on the query's path"},
    **{"path_posterior": "Bayes's posterior of the path", "greedy_gain": "the greedy gain"},
    **{"other_tree": "its leaf in an unrelated tree", "other_query": "another query's leaf"},
}


def label(name: str) -> str:
    return ", then ".join(LABELS.get(rule, rule) for rule in name.split(" + "))


IN_PROSE = {name: f"the {name}" for name in ("length", "kernel", "amplitude")}
IN_PROSE |= {"variance": "the predictive variance", "noise_level": "the noise level"}
FORMULAS = {"Xᵀy": r"$X^\top y$", "XᵀX": r"$X^\top X$", "R²": "$R^2$"}
ARGUMENTS = {
    **dict.fromkeys(["ridge", "logistic", "lda", "w_ridge", "whitened", "residual"], r"\lambda"),
    **dict.fromkeys(FAMILIES, "t"),
    **dict.fromkeys(["tree", "sign-tree"], r"\mathrm{depth}"),
    **{"lasso": r"\alpha", "knn": "n", "dual": r"\lambda", "gp": r"\ell", "smoother": r"\ell"},
}
"""The symbol for what follows the colon."""
IN_FIGURES = {
    **{"knn": "nearest neighbours", "tree": "greedy tree", "sign-tree": "greedy tree on signs"},
    **{"xgboost": "XGBoost", "sign-xgboost": "XGBoost on signs"},
    "gp": "GP",
    "fixed_w": "trained with $w$ fixed",
    **{"scale_x": "$x$ scaled", "scale_w": "$w$ scaled", "scale_y": "$y$ scaled"},
}


def typeset(name: str) -> str:
    """Returns a name for matplotlib, with `ridge:0.1` as "ridge, λ = 0.1". A user's dollar signs
    stay dollar signs."""
    kind, _, argument = name.partition(":")
    if kind in ARGUMENTS and re.fullmatch(r"[0-9.e+-]+", argument):
        return f"{typeset(kind)}, ${ARGUMENTS[kind]}$ = {argument}"
    if kind in IN_FIGURES and "$" not in argument:
        return IN_FIGURES[kind] + (argument and f" ({argument})")
    words = label(name).replace("$", r"\$")
    if words.startswith("_"):  # matplotlib would leave it out of a legend
        words = f"\N{ZERO WIDTH SPACE}{words}"
    words = re.sub(r"\bw_(OLS|Bayes|LDA|dMMSE|ridge|logistic)\b", r"$w_\\mathrm{\1}$", words)
    for plain, formula in FORMULAS.items():
        words = words.replace(plain, formula)
    return words


def algorithm_label(name: str) -> str:
    """Returns a reference algorithm's label. An iteration's bare name means a single step."""
    return f"one step of {label(name)}" if name in FAMILIES else label(name)


def in_prose(target: str) -> str:
    """Returns a target's label, with an article if it is a plain word of ours."""
    return IN_PROSE.get(target, label(target))


def role_label(role: str) -> str:
    return {"both": "the points' tokens", "query": "the query's token"}.get(role, f"{role} tokens")


def colour(name: str) -> str:
    """Returns a name's colour: ridge's for `ridge:0.1`, and a fixed spare one for a user's own."""
    spare = _SPARE[zlib.crc32(name.encode()) % len(_SPARE)]
    return COLOURS.get(name.partition(":")[0], spare)


def listing(items: Iterable[object]) -> str:
    """Returns "a, b and c"."""
    *first, last = [str(item) for item in items]
    return f"{', '.join(first)} and {last}" if first else last


def layer_span(layers: Iterable[int]) -> str:
    """Returns "layer 3", or "layers 1–4 and 7"."""
    runs: list[list[int]] = []
    for layer in sorted(set(layers)):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    words = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{'layers' if sum(map(len, runs)) > 1 else 'layer'} {listing(words)}"
