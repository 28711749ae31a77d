"""Whether the model solves with a hidden value that it has inferred."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.causal import hidden_swaps as analysis
from icl_lens.analyses.causal.controls import CANNOT_BE_TESTED
from icl_lens.analyses.causal.hidden_swaps import (
    BOTH_WAYS,
    HIDDEN_SWAPS,
    ONE_WAY,
    SWAP_WORKS,
    HiddenSwaps,
    short_name,
    symbol,
)
from icl_lens.reports.canvas import Chart, Plot, legend_below, panels, text
from icl_lens.reports.finding import Finding, Rows, sentences
from icl_lens.reports.names import colour, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.causal.swaps import (
    cells_of_use,
    controls_of,
    draw,
    full_range,
    why_untestable,
)
from icl_lens.reports.wording import with_interval
from icl_lens.storage.migrations import NOISE
from icl_lens.storage.tables import Tables

TOKENS = {"query": "at the query", "all": "at every token"}


def _in_words(name: str) -> str:
    return "noise level" if name == NOISE else name


def findings(tables: Tables) -> Iterator[Finding]:
    counted = analysis.swaps_that_count(tables)
    for name, own in HIDDEN_SWAPS.of(tables).groupby("target", sort=False):
        yield _use(tables, name, own, counted[counted["target"] == name])


def _use(tables: Tables, name: str, own: pd.DataFrame, counted: pd.DataFrame) -> Finding:
    rows, decision = Rows(tables), SWAP_WORKS.about(short_name(name))
    ways = analysis.named(own).map(decision.answers(tables))
    passed, both = own[ways.isin([ONE_WAY, BOTH_WAYS])], own[ways == BOTH_WAYS]
    swapping = f"Swapping the decoded {_in_words(name)}"
    not_shown = f"{swapping} is not shown to change how the model solves."
    said = partial(Finding, rows, decision=decision)
    if passed.empty and counted.empty:
        rows.take(HIDDEN_SWAPS, own)
        return said(not_shown, "No layer gives it better than layer 0, so no swap counts.")
    if passed.empty and (counted["use_test"] == CANNOT_BE_TESTED).all():
        claim = f"Whether the model uses the {_in_words(name)} cannot be tested here."
        if rows.take(HIDDEN_SWAPS, counted)["effect"].isna().all():
            return said(claim, "Its lowest and its highest value imply the same answers.")
        return said(claim, why_untestable(counted))
    best = rows.take(HIDDEN_SWAPS, both if len(both) else passed) if len(passed) else counted
    lead = best["effect"] - best[[f"{c.name}_effect" for c in HIDDEN_SWAPS.controls]].max(axis=1)
    top = rows.take(HIDDEN_SWAPS, best.loc[lead.fillna(0).idxmax()])
    largest = (
        f"T = {with_interval(top, 'effect')} (layer {top['layer']}, {symbol(name)} = "
        f"{top['donor']} into {top['own']}, {TOKENS[top['tokens']]}; "
        f"{controls_of(top, HIDDEN_SWAPS)})"
    )
    at_site = own[(own["layer"] == top["layer"]) & (own["tokens"] == top["tokens"])]
    reverse = rows.take(HIDDEN_SWAPS, at_site[at_site["own"] != top["own"]].dropna(subset="effect"))
    more = (f"The other way, T = {with_interval(r, 'effect')}." for _, r in reverse.iterrows())
    said = partial(said, figures=[f"{short_name(name)}-swaps"], more=sentences(*more))
    if passed.empty:
        limit = "The model may read it from other directions than the probe does, or infer it anew."
        return said(not_shown, f"The largest lead over the controls is at {largest}.", limit)
    if both.empty:
        return said(
            f"{swapping} changes how the model solves, but at no site both ways.",
            f"It beats the controls at {layer_span(passed['layer'])}, most at {largest}.",
            "Mere damage can do that: a solver that stops early looks like one that shrinks more.",
        )
    return said(
        f"{swapping} moves the model's answer toward the one that the donor's value implies.",
        f"It beats the controls, both ways, at {layer_span(both['layer'])}. "
        f"The largest lead over the controls is at {largest}.",
        "T = 1 would be the whole way.",
        cells=list(cells_of_use(rows, name)),
    )


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    names = listing(map(_in_words, HIDDEN_SWAPS.of(tables)["target"].unique()))
    return (
        f"We swapped the directions that decode the {names} between prompts with the lowest and "
        "the highest value, and scored the move toward the best answer under the donor's value."
    )


def charts(tables: Tables) -> Iterator[Chart]:
    for name, own in HIDDEN_SWAPS.of(tables).groupby("target", sort=False):
        caption = (
            f"The directions that decode the {_in_words(name)} take their values from a prompt "
            "with another. T = 1 means that the answer moves as far as that value would move the "
            "best answer to the receiver's own examples."
        )
        yield Chart(f"{short_name(name)}-swaps", caption, partial(swaps, name, own))


def swaps(name: str, table: pd.DataFrame) -> Plot:
    groups = list(table.groupby(["own", "donor", "tokens"], sort=False))
    figure, axes = panels(1, len(groups), 2.6, sharey=True)
    for ax, ((own, other, tokens), rows) in zip(axes[0], groups, strict=True):
        # The whole stream brings the donor's query, so it shows only that the tokens are read.
        rows = rows.assign(whole_effect=None)
        draw(ax, rows, HIDDEN_SWAPS, "the probe's directions", colour(name))
        title = f"{text(symbol(name))} = {other} into {own},\n{TOKENS[tokens]}"
        ax.set(title=title, xlabel="layer")
    axes[0, 0].set(ylabel="transfer T")
    full_range(axes[0, 0])
    return legend_below(figure)


TITLE = "Does it solve with what it infers?"
PRESENTER = Presenter(HiddenSwaps, TITLE, charts, findings, method=method)
