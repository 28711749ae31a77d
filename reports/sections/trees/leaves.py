"""Where attention goes on a tree task."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.analyses.trees.leaves import FAVOURS_LEAF, LEAVES, Leaves
from icl_lens.reports.canvas import Chart, Plot, legend_below, panels, text
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.names import colour
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.attention import head_cells
from icl_lens.reports.wording import fixed, some_of, with_interval
from icl_lens.storage.tables import Tables

CONTROLS = ("other_tree", "other_query", "chance", "untrained")


def findings(tables: Tables) -> Iterator[Finding]:
    rows, table, passed = Rows(tables), LEAVES.of(tables), FAVOURS_LEAF.subjects(tables, "yes")
    named = rows.take(LEAVES, table[table["site"].isin(passed)])
    top = rows.take(LEAVES, table.loc[(named if passed else table)["excess"].idxmax()])
    evidence = (
        f"At k = {top['k']}, {top['site']} gives those examples {with_interval(top, 'value')} of "
        f"the query's attention. Spread evenly, it would be {fixed(top['chance'])}; the query's "
        f"leaf in an unrelated tree gets {fixed(top['other_tree'])}; another query's leaf gets "
        f"{fixed(top['other_query'])}; and the untrained head gives {fixed(top['untrained'])}."
    )
    claim, limit = "No head is shown to favour the examples in the query's own leaf.", ""
    if passed:
        claim = f"Attention favours the query's own leaf, in {some_of(passed)}."
        limit = "Where a head looks does not show that the answer depends on it: see its ablation."
    said = partial(Finding, figures=["leaves"], decision=FAVOURS_LEAF)
    yield said(rows, claim, evidence, limit, cells=list(head_cells(named, "attention to the leaf")))


def charts(tables: Tables) -> Iterator[Chart]:
    caption = (
        "Attention from the query to the labels of examples in its own leaf. A head that merely "
        "prefers similar x, or common labels, beats chance too, but not the other controls."
    )
    yield Chart("leaves", caption, partial(by_head, LEAVES.of(tables)))


def by_head(leaves: pd.DataFrame) -> Plot:
    figure, [[ax]] = panels(1, 1, 2.8)
    heads, value = leaves["site"], leaves["value"]
    interval = [value - leaves["low"], leaves["high"] - value]
    ax.bar(heads, value, 0.6, yerr=interval, color=colour("pooled"), label="its own leaf")
    for name, marker in zip(CONTROLS, "Dsox", strict=True):
        ax.plot(heads, leaves[name], marker, color=colour(name), markersize=4, label=text(name))
    ax.tick_params(axis="x", rotation=90 if len(heads) > 16 else 0)
    title = f"{text(leaves['model'].iloc[0])}, k = {leaves['k'].iloc[0]}"
    ax.set(title=title, xlabel="head", ylabel="share of the query's attention")
    return legend_below(figure)


TITLE = "Where does it look, in a tree?"
PRESENTER = Presenter(Leaves, TITLE, charts, findings)
