"""Probes against the published protocol, one at a time with Adam, and against scikit-learn."""

import time
from pathlib import Path
from statistics import fmean

import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from timing import COMMAND, Rows, process, seconds, timed
from torch import Tensor, nn

import icl_lens
from icl_lens.probes.fit.linear import LinearFitter, Problem
from icl_lens.probes.sources.activations import layer_stream
from icl_lens.probes.sources.source import Live

KS = (2, 4, 6, 8, 10, 12, 16)
SAMPLED = [("xty", 1, 8), ("w_ols", 12, 8)]
"""Target, layer and k. Their mean k is near that of KS, which sets the baseline's cost."""

TUNED_RATES = [(0.003, 0.03), (0.01, 0.1), (0.03, 0.1), (0.03, 0.3)]
"""For the weights, and for the logits of the pooling."""
MOST_STEPS, STEPS_PER_CHECK = 3000, 50

MODEL = icl_lens.load("linear-d8")
SOURCE = Live(MODEL)
SPLIT = SOURCE.split(None)


def r2(truth: Tensor, guess: object) -> float:
    return float(r2_score(truth, guess, multioutput="variance_weighted"))


def adam_probe(resid: Tensor, values: Tensor, head: str) -> float:
    """Akyürek et al.'s protocol, on the same prompts as ours. Returns the held-out R²."""
    torch.manual_seed(0)
    _, n_positions, d_model = resid.shape
    logits = torch.zeros(n_positions, requires_grad=True)
    layers = [nn.Linear(d_model, 512), nn.GELU()] if head == "mlp" else []
    f = nn.Sequential(*layers, nn.Linear(512 if layers else d_model, values.shape[1]))
    optimiser = torch.optim.Adam([logits, *f.parameters()], 1e-3)
    for _ in range(10_000):
        batch = torch.randint(SPLIT.n_fit, (256,))
        pooled = torch.einsum("p,bpd->bd", logits.softmax(0), resid[batch])
        optimiser.zero_grad()
        (f(pooled) - values[batch]).square().mean().backward()
        optimiser.step()
    return r2(values[SPLIT.test], f(logits.softmax(0) @ resid[SPLIT.test]).detach())


def tuned_adam(resid: Tensor, values: Tensor, goal: float) -> tuple[float, float]:
    """Returns the seconds in which a linear probe's R² reaches `goal`, and that R².

    Its input is whitened, its target is standardised, and its weights are averaged. Only the best
    of several rates is timed, and scoring is free. If none gets there, it is the one that came
    nearest.
    """
    start = time.perf_counter()
    centred = resid - resid[SPLIT.fit].mean(0)
    variances, axes = torch.linalg.eigh(centred[:2000].flatten(0, 1).T.cov())
    whitener = axes * (variances + 1e-4 * variances.mean()).rsqrt()
    values = (values - values.mean(0)) / values.std()
    preparing = time.perf_counter() - start
    runs = [_descend(centred, whitener, values, goal, rates) for rates in TUNED_RATES]
    elapsed, reached = min(runs, key=lambda run: (-min(run[1], goal), run[0]))
    return preparing + elapsed, reached


def _descend(
    resid: Tensor, whitener: Tensor, values: Tensor, goal: float, rates: tuple[float, float]
) -> tuple[float, float]:
    weights = torch.zeros(len(whitener), values.shape[1]), torch.zeros(resid.shape[1])
    averages = [one.clone() for one in weights]
    groups = [
        {"params": [w.requires_grad_()], "lr": r} for w, r in zip(weights, rates, strict=True)
    ]
    optimiser, elapsed = torch.optim.Adam(groups, fused=True), 0.0

    def guess(rows: slice, weight: Tensor, logits: Tensor) -> Tensor:
        return (logits.softmax(0)[None, None] @ resid[rows])[:, 0] @ (whitener @ weight)

    for _ in range(MOST_STEPS // STEPS_PER_CHECK):
        start = time.perf_counter()
        for first in torch.randint(SPLIT.n_fit - 256, (STEPS_PER_CHECK,)).tolist():
            rows = slice(first, first + 256)
            optimiser.zero_grad()
            (guess(rows, *weights) - values[rows]).square().mean().backward()
            optimiser.step()
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight.detach(), 0.03)
        elapsed += time.perf_counter() - start
        if (reached := r2(values[SPLIT.test], guess(SPLIT.test, *averages))) >= goal:
            break
    return elapsed, reached


def _against_adam(folder: Path, head: str, layers: str, goal: str) -> Rows:
    options = ["--heads", head, "--k", ",".join(map(str, KS)), "--layers", layers]
    elapsed = process(COMMAND, "probe", "linear-d8", *options, "-o", folder).seconds
    result = icl_lens.load_result(folder)
    table, twins = result.table, result.tables["twins"]
    n_probes = (table["control"] == "none").sum() + (twins["reads"] == "pooled").sum()
    ours = table.query("control == 'none'").set_index(["target", "layer", "k"])["r2"]
    prompts, published, tuned = SOURCE.prompts(SPLIT.total), [], []
    for target, layer, k in SAMPLED:
        [(_, resid)] = layer_stream(MODEL, prompts.prefix(k), [layer])
        values, start = icl_lens.target_values(target, MODEL, prompts, k), time.perf_counter()
        reached = adam_probe(resid, values, head)
        published.append((time.perf_counter() - start, reached))
        if head == "linear":
            tuned.append(tuned_adam(resid, values.float(), ours[target, layer, k] - 0.01))
    for against, runs in {"the published protocol": published, "tuned Adam": tuned}.items():
        if runs:
            pairs = (f"{ours[c]:.2f}/{r:.2f}" for c, (_, r) in zip(SAMPLED, runs, strict=True))
            times = elapsed / n_probes, fmean(seconds for seconds, _ in runs)
            work, note = f"One of {n_probes} {head} probes", f"R², ours/its: {', '.join(pairs)}."
            yield timed(work, *times, against, goal if runs is published else "", note)


def linear_probes(folder: Path) -> Rows:
    return _against_adam(folder, "linear", "0-12", "100× faster")


def mlp_probes(folder: Path) -> Rows:
    return _against_adam(folder, "mlp", "0,1,2,12", "70× faster")


def single_positions(folder: Path) -> Rows:
    """Every token, both targets and seven values of k, on one layer."""
    prompts = SOURCE.prompts(SPLIT.total)
    [(_, resid)] = layer_stream(MODEL, prompts, [6])
    problems = [
        Problem(icl_lens.target_values(target, MODEL, prompts, k), len(MODEL.token_map(k)), SPLIT)
        for target in ("xty", "w_ols")
        for k in KS
    ]
    cells = [(problem, p) for problem in problems for p in range(problem.n_positions)]
    ours, theirs = {}, []
    fast = seconds(lambda: ours.update(LinearFitter(resid, problems).single))
    slow = seconds(
        lambda: theirs.extend(
            Ridge().fit(resid[SPLIT.fit, p], c.values[SPLIT.fit]) for c, p in cells
        )
    )
    gaps = [
        r2(cell.values[SPLIT.test], ours[cell][p].readout.decode(resid[SPLIT.test, p]))
        - r2(cell.values[SPLIT.test], ridge.predict(resid[SPLIT.test, p]))
        for (cell, p), ridge in zip(cells, theirs, strict=True)
    ]
    more = f"Our R² minus theirs: {min(gaps):+.4f} to {max(gaps):+.4f}."
    yield timed(f"{len(cells)} single-token probes", fast, slow, "scikit-learn", note=more)
