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
from icl_lens.reports import canvas, grids
from icl_lens.reports.canvas import Chart, Plot
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.lead import COMPUTES
from icl_lens.reports.names import colour, in_prose, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.causal.algorithm_map import CAPTION, algorithm_map
from icl_lens.reports.sections.causal.swaps import (
    cells_of_use,
    controls_of,
    draw,
    full_range,
    why_untestable,
)
from icl_lens.reports.sections.decoding.places import rivals
from icl_lens.reports.wording import fixed, where, with_interval
from icl_lens.storage.tables import Tables

RULE = f"at a token that holds the target, {INTERVENTIONS.rule}"
FIGURES = ("algorithm-map", "swaps")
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
    # Hidden values and per-token targets have swaps and findings of their own.
    hidden = set(HIDDEN_SWAPS.or_empty(tables)["target"])
    verdicts = VERDICTS.of(tables)[lambda table: ~table["target"].isin(hidden)]
    swaps, used = analysis.swaps_that_count(tables), verdicts[verdicts["verdict"] == "used"]
    open_questions = list(_not_tested(tables, verdicts, swaps))
    tested = swaps[swaps["use_test"] != CANNOT_BE_TESTED]
    if used.empty and (len(tested) or (len(verdicts) and not open_questions)):
        yield _nothing_used(tables, verdicts, tested)
    yield from open_questions
    for target, places in used.groupby("target"):
        yield _used(tables, target, places)
    yield from _of_inputs(tables)
    for answer in XTY_COMES_FIRST.answers(tables).values():
        yield _order(tables, answer)


def _nothing_used(tables: Tables, verdicts: pd.DataFrame, tested: pd.DataFrame) -> Finding:
    does = "carry the answer" if HIDDEN_SWAPS.name in tables else "be used by the model"
    target = "target of a whole prompt" if TOKEN_VERDICTS.name in tables else "target"
    rows, claim = Rows(tables), f"No {target} is shown to {does}."
    if tested.empty:
        rows.take(VERDICTS, verdicts)
        evidence = "Use was not tested: no single token holds a target that a swap could carry."
        return Finding(rows, claim, evidence, figures=["algorithm-map"])
    top = rows.take(INTERVENTIONS, tested.iloc[-1])
    evidence = (
        "No token that holds a target passes the swap test. The largest transfer among them is "
        f"{_swap(top)}, for {in_prose(top['target'])}."
    )
    limit = "A swap at one token misses what is spread over many, or repaired by later layers."
    return Finding(rows, claim, evidence, limit, figures=FIGURES, own_rule=RULE)


def _not_tested(tables: Tables, verdicts: pd.DataFrame, swaps: pd.DataFrame) -> Iterator[Finding]:
    """Yields the targets that a token holds, and whose use no swap could show."""
    for target, own in verdicts.groupby("target"):
        stored = own[own["verdict"] == "stored"]
        if len(stored) and (own["use_test"] == NOT_TESTED).all():
            places = (rows := Rows(tables)).take(VERDICTS, stored)
            evidence = (
                f"A single token holds it at {where(places)}, but we do not know what answer "
                "another prompt's value of it should bring."
            )
            claim = f"Whether the model uses {in_prose(target)} was {NOT_TESTED}."
            yield Finding(rows, claim, evidence)
        if len(places := own[own["use_test"] == CANNOT_BE_TESTED]):
            places = (rows := Rows(tables)).take(VERDICTS, places)
            claim = f"At {where(places)}, the use of {in_prose(target)} {CANNOT_BE_TESTED}."
            theirs = rows.take(INTERVENTIONS, swaps.merge(places[PLACE]))
            yield Finding(rows, claim, why_untestable(theirs))


def _used(tables: Tables, target: str, places: pd.DataFrame) -> Finding:
    places, name = (rows := Rows(tables)).take(VERDICTS, places), in_prose(target)
    swaps = INTERVENTIONS.of(tables).query("kind == 'swap'").merge(places[[*PLACE, "token"]])
    top = rows.take(INTERVENTIONS, swaps.loc[swaps["effect"].idxmax()])
    evidence = (
        f"Swapping it carries the answer over at {where(places)}. The largest transfer is "
        f"{_swap(top)}."
    )
    claim, limit = f"The model uses {name}, or something that the same directions hold.", ""
    if doubtful := places["may_be"].notna().sum():
        limit = (
            f"In {doubtful} of these {len(places)} places, {rivals(places)} would by itself give "
            "an R² above the floors."
        )
    if doubtful == len(places):
        claim = f"The subspace that decodes {name} is used, but may only hold {rivals(places)}."
    cells = list(cells_of_use(rows, target))
    return Finding(rows, claim, evidence, limit, figures=FIGURES, own_rule=RULE, cells=cells)


def lead(tables: Tables) -> dict[str, str]:
    used = VERDICTS.of(tables).query("verdict == 'used' and may_be.isna()")
    parts = [f"{in_prose(t)} at {layer_span(rows['layer'])}" for t, rows in used.groupby("target")]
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


def _of_inputs(tables: Tables) -> Iterator[Finding]:
    swaps = INTERVENTIONS.of(tables).query("kind == 'swap' and donor == 'inputs'")
    for target, own in swaps.groupby("target"):
        is_void = (rows := Rows(tables)).take(INTERVENTIONS, own)["effect"].isna().all()
        claim = f"{label(target)} depends on X alone, so its swap takes a donor with another X."
        evidence = "T is the move toward the answer for that X, with the receiver's own Xᵀy."
        limit = "The model gives the same answer for both, so the swap has nothing to carry."
        yield Finding(rows, claim, evidence, limit if is_void else "")


def _swap(row: pd.Series) -> str:
    place = f"layer {row['layer']}, token {row['token']}, k = {row['k']}"
    return f"T = {with_interval(row, 'effect')} ({place}; {controls_of(row, INTERVENTIONS)})"


def _order(tables: Tables, answer: str) -> Finding:
    rows, verdicts = Rows(tables), VERDICTS.of(tables)
    k = verdicts["k"].max()

    def at(target: str, layer: int) -> pd.Series:
        return rows.take(VERDICTS, verdicts.set_index(PLACE, drop=False).loc[target, k, layer])

    moment, weights = (analysis.layers_reaching(verdicts, t, k, "pooled") for t in ("xty", "w_ols"))
    of_xty, of_w = (fixed(at(target, moment[0])["r2"]) for target in ("xty", "w_ols"))
    evidence = (
        f"Xᵀy is first found at layer {moment[0]}, where its R² is {of_xty} and w_OLS's is {of_w}. "
        f"w_OLS, whose floor is higher, is first found at layer {at('w_ols', weights[0])['layer']}"
    )
    if used := analysis.layers_reaching(verdicts, "w_ols", k, "used"):
        evidence += f", and first used at layer {at('w_ols', used[0])['layer']}"
    limit = "The order does not show that one is computed from the other."
    said = partial(Finding, figures=["algorithm-map", "probes-linear"], decision=XTY_COMES_FIRST)
    return said(rows, f"At k = {k}, {ORDERS[answer]}.", f"{evidence}.", limit)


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
    grids.heat(axes[0, 0], grid, Normalize(-1, 1), grids.SIGNED_COLOURS, words=False)
    axes[0, 0].set(title=f"k = {own['k'].iloc[0]}")
    canvas.colour_bar(figure, axes, "transfer T")
    return figure


TITLE = "What does each layer hold, and what does the model use?"
PRESENTER = Presenter(Interventions, TITLE, charts, findings, lambda tables: TERMS, lead, method)
