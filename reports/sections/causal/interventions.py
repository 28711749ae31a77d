"""What each layer holds, and what the model uses."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.colors import Normalize

from icl_lens.analyses.causal import verdicts as analysis
from icl_lens.analyses.causal.controls import CANNOT_BE_TESTED, NOT_TESTED, TRANSFER_MARGIN
from icl_lens.analyses.causal.hidden_swaps import HIDDEN_SWAPS
from icl_lens.analyses.causal.interventions import INTERVENTIONS, N_SWAPPED
from icl_lens.analyses.causal.verdicts import VERDICTS, XTY_COMES_FIRST, Interventions
from icl_lens.analyses.decoding.decodability import PLACE
from icl_lens.analyses.decoding.token_verdicts import TOKEN_VERDICTS
from icl_lens.reports import canvas
from icl_lens.reports.canvas import Chart, Plot
from icl_lens.reports.lead import COMPUTES
from icl_lens.reports.names import colour, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.causal.algorithm_map import CAPTION, algorithm_map
from icl_lens.reports.sections.causal.swaps import controls_of, draw, full_range, why_untestable
from icl_lens.reports.wording import Finding, fixed, where, with_interval
from icl_lens.storage.tables import Tables

RULE = f"The rule: at a token that holds the target, {INTERVENTIONS.rule}."
ORDERS = {
    "yes": "Xᵀy is found before w_OLS",
    "no": "Xᵀy is found no earlier than w_OLS",
    "unknown": "this run does not show whether Xᵀy or w_OLS comes first",
}
TERMS = {
    "Verdicts, from the linear head": "Pooled beats the floors only by combining positions. Stored "
    "beats them at one token that can see all that defines the target; it must also beat what a "
    "single example gives, unless pooling adds nothing to it. Used also passes the swap test at "
    "such a token: T exceeds that of every control by "
    f"{TRANSFER_MARGIN} and by the corrected intervals. Nothing reads the last layer but the "
    "read-out, so a vector there cannot be used."
}


def findings(tables: Tables) -> Iterator[Finding]:
    yield from _use(tables)
    yield from _of_inputs(INTERVENTIONS.of(tables).query("kind == 'swap' and donor == 'inputs'"))
    for answer in XTY_COMES_FIRST.answers(tables).values():
        found = _order(VERDICTS.of(tables), answer).decided_by(XTY_COMES_FIRST)
        yield found.shown_in("", VERDICTS.name, k=VERDICTS.of(tables)["k"].max())


def _use(tables: Tables) -> Iterator[Finding]:
    verdicts, swaps = VERDICTS.of(tables), analysis.swaps_that_count(tables)
    # Hidden values and per-token targets have swaps and findings of their own.
    hidden = set(HIDDEN_SWAPS.or_empty(tables)["target"])
    verdicts = verdicts[~verdicts["target"].isin(hidden)]
    used = verdicts[verdicts["verdict"] == "used"]
    untestable = verdicts[verdicts["use_test"] == CANNOT_BE_TESTED]
    tested = swaps[swaps["use_test"] != CANNOT_BE_TESTED]
    untested = verdicts[
        verdicts["use_test"].eq(NOT_TESTED).groupby(verdicts["target"]).transform("all")
    ]
    untested = untested[untested["verdict"] == "stored"]
    does = "carry the answer" if hidden else "be used by the model"
    target = "target of a whole prompt" if TOKEN_VERDICTS.name in tables else "target"
    nothing = f"No {target} is shown to {does}."
    if used.empty and len(tested):
        top = tested.iloc[-1]
        evidence = (
            "No token that holds a target passes the swap test. The largest transfer among them is "
            f"{_swap(top)}, for {label(top['target'])}."
        )
        limit = "A swap at one token misses what is spread over many, or repaired by later layers."
        found = Finding(nothing, evidence, limit, rule=RULE)
        yield found.shown_in("swaps", kind=["swap", "whole_swap"], k=top["k"], layer=top["layer"])
    elif used.empty and untestable.empty and untested.empty and len(verdicts):
        evidence = "Use was not tested: no single token holds a target that a swap could carry."
        yield Finding(nothing, evidence).shown_in("", VERDICTS.name)
    for target, places in untested.groupby("target"):
        claim = f"Whether the model uses {label(target)} was {NOT_TESTED}."
        evidence = (
            f"A single token holds it at {where(places)}, but we do not know what answer another "
            "prompt's value of it should bring."
        )
        yield Finding(claim, evidence).shown_in("", VERDICTS.name, target=target, verdict="stored")
    for target, places in untestable.groupby("target"):
        claim = f"At {where(places)}, the use of {label(target)} {CANNOT_BE_TESTED}."
        found = Finding(claim, why_untestable(swaps.merge(places[PLACE])))
        yield found.shown_in("swaps", VERDICTS.name, target=target, use_test=CANNOT_BE_TESTED)
    for target, places in used.groupby("target"):
        top = INTERVENTIONS.of(tables).query("kind == 'swap'").merge(places[[*PLACE, "token"]])
        top = top.loc[top["effect"].idxmax()]
        at = where(places)
        evidence = f"Swapping it carries the answer over at {at}, with at most {_swap(top)}."
        others = listing([label(n) for n in sorted(set(places["may_be"].dropna()))] or [""])
        doubtful = int(places["may_be"].notna().sum())
        name = label(target)
        claim = f"The model uses {name}, or something that the same directions hold."
        if doubtful == len(places):
            claim = f"The subspace that decodes {name} is used, but may only hold {others}."
        limit = (
            f"In {doubtful} of these {len(places)} places, {others} would by itself give an R² "
            "above the floors."
        )
        found = Finding(claim, evidence, limit if doubtful else "", rule=RULE)
        yield found.shown_in("swaps", VERDICTS.name, target=target, verdict="used")


def lead(tables: Tables) -> dict[str, str]:
    used = VERDICTS.of(tables).query("verdict == 'used' and may_be.isna()")
    parts = [f"{label(t)} at {layer_span(rows['layer'])}" for t, rows in used.groupby("target")]
    return {COMPUTES: f"Swaps show that it uses {listing(parts)}."} if parts else {}


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    swaps = INTERVENTIONS.of(tables).query("kind == 'swap'")
    fewest, most = swaps["n_prompts"].fillna(N_SWAPPED).agg(["min", "max"])
    more = f", or {most} where that left a verdict open" if most > fewest else ""
    return (
        f"To test use, we swapped each probe's subspace between {fewest} pairs of prompts{more} "
        f"(Geiger et al., 2021), against {listing(one.words for one in INTERVENTIONS.controls)}, "
        "with the whole stream as a positive control. Where a token held a target, we also erased "
        "it linearly (Belrose et al., 2023)."
    )


def _of_inputs(swaps: pd.DataFrame) -> Iterator[Finding]:
    for target, own in swaps.groupby("target"):
        claim = f"{label(target)} depends on X alone, so its swap takes a donor with another X."
        evidence = "T is the move toward the answer for that X, with the receiver's own Xᵀy."
        limit = "The model gives the same answer for both, so the swap has nothing to carry."
        yield Finding(claim, evidence, limit if own["effect"].isna().all() else "")


def _swap(row: pd.Series) -> str:
    place = f"layer {row['layer']}, token {row['token']}, k = {row['k']}"
    return f"T = {with_interval(row, 'effect')} ({place}; {controls_of(row, INTERVENTIONS)})"


def _order(verdicts: pd.DataFrame, answer: str) -> Finding:
    k = verdicts["k"].max()
    moment, weights = (analysis.layers_reaching(verdicts, t, k, "pooled") for t in ("xty", "w_ols"))
    there = verdicts[(verdicts["k"] == k) & (verdicts["layer"] == moment[0])].set_index("target")
    evidence = (
        f"Xᵀy is first found at layer {moment[0]}, where its R² is {fixed(there.loc['xty', 'r2'])} "
        f"and w_OLS's is {fixed(there.loc['w_ols', 'r2'])}. w_OLS, whose floor is higher, is first "
        f"found at layer {weights[0]}."
    )
    if used := analysis.layers_reaching(verdicts, "w_ols", k, "used"):
        evidence += f" w_OLS is first used at layer {used[0]}."
    limit = "The order does not show that one is computed from the other."
    return Finding(f"At k = {k}, {ORDERS[answer]}.", evidence, limit)


def charts(tables: Tables) -> Iterator[Chart]:
    by_kind = dict(list(INTERVENTIONS.of(tables).groupby("kind")))
    sources = [VERDICTS.name, "alignment", "programs"]
    yield Chart("algorithm-map", CAPTION, partial(algorithm_map, tables), sources)
    caption = (
        "One token's probe subspace is replaced by that of a prompt with other labels. T = 1 "
        "means that the model then answers for those labels, and 0 that it takes no notice. "
        "The donor's query differs, so the whole stream carries little at the query token. "
        "A swap counts only where its token holds the target, which a filled dot marks."
    )
    whole = by_kind["whole_swap"].set_index(["k", "layer", "token"])[["effect", "low", "high"]]
    whole = whole.add_prefix("whole_")
    swaps = by_kind["swap"].drop(columns=list(whole)).join(whole, on=whole.index.names)
    held = analysis.swaps_that_count(tables)
    yield Chart("swaps", caption, partial(at_tokens, swaps, held, "transfer T"))
    if "erasure" in by_kind:
        caption = (
            "The error added by removing all linear trace of a target (LEACE) from a token that "
            "holds it, beside that of an eraser of the same rank in chance directions. Erasure "
            "also removes whatever correlates with the target, so it gives no verdict."
        )
        erasures = by_kind["erasure"]
        yield Chart("erasures", caption, partial(at_tokens, erasures, erasures, "added error"))
    caption = (
        "One whole vector is taken from a prompt with the same points and other labels. Red "
        "marks where the labels' information passes on its way to the answer."
    )
    yield Chart("patching", caption, partial(patching, by_kind["patch"]))


def at_tokens(rows: pd.DataFrame, held: pd.DataFrame, title: str) -> Plot:
    """Draws swaps or erasures by layer, with a column for each k and a row for each token.

    Those that are also in `held` get a filled dot.
    """
    by_k = [(k, list(own.groupby("token", sort=False))) for k, own in rows.groupby("k")]
    n_tokens = max(len(by_token) for _, by_token in by_k)
    figure, axes = canvas.panels(n_tokens, len(by_k), 2.0, sharex=True, sharey=True)
    for column, (k, by_token) in zip(axes.T, by_k, strict=True):
        for ax, (token, own) in zip(column, by_token, strict=False):
            for target, line in own.groupby("target"):
                draw(ax, line, INTERVENTIONS, target, colour(target))
            dots = held[(held["k"] == k) & (held["token"] == token)]
            ax.scatter(dots["layer"], dots["effect"], s=12, color=list(map(colour, dots["target"])))
            ax.set(title=f"k = {k}, at {token}")
        column[len(by_token) - 1].set(xlabel="layer")
        column[len(by_token) - 1].tick_params(labelbottom=True)
    for ax in axes[:, 0]:
        ax.set(ylabel=title)
    if (rows["kind"] == "swap").all():
        full_range(axes[0, 0])
    return canvas.legend_below(figure)


def patching(own: pd.DataFrame) -> Plot:
    grid = own.pivot(index="layer", columns="token", values="effect")[own["token"].unique()]
    figure, axes = canvas.panels(1, 1, 2.8)
    canvas.heat(axes[0, 0], grid, Normalize(-1, 1), canvas.SIGNED_COLOURS, words=False)
    axes[0, 0].set(title=f"k = {own['k'].iloc[0]}")
    canvas.colour_bar(figure, axes, "transfer T")
    return figure


TITLE = "What does each layer hold, and what does the model use?"
PRESENTER = Presenter(Interventions, TITLE, charts, findings, lambda tables: TERMS, lead, method)
