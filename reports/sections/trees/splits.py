"""Where a tree model finds the splits."""

from collections.abc import Iterator
from functools import partial

from icl_lens.analyses.trees import splits
from icl_lens.analyses.trees.splits import CELL_LIKENESS, CELL_PROBES, CELL_SWAPS, LABEL_NOISE
from icl_lens.reports.canvas import Chart, Plot, band, key, legend_below, panels
from icl_lens.reports.finding import HOLDS, Cell, Finding, Rows
from icl_lens.reports.lead import COMPUTES, HOW_SURE
from icl_lens.reports.names import colour, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.causal.swaps import controls_of, draw, why_untestable
from icl_lens.reports.wording import fixed, precise, with_interval
from icl_lens.storage.tables import Tables

LEARNERS = {"bayes": "Bayes's", "greedy": "the greedy learner's", "neither": "neither learner's"}
WHERE = {"query": "at the query", "all": "at every token"}
PATH = "the splits on the query's path"
METHOD = (
    "On trees with thresholds at 0, we fitted one linear probe to the query's cells, shared by all "
    "coordinates, against untrained twins; swapped one coordinate's cell between prompts with the "
    "same inputs (Geiger et al., 2021); and added label noise, against a greedy tree."
)


def findings(tables: Tables) -> Iterator[Finding]:
    yield _found(tables)
    if splits.NEARER.answers(tables):
        yield _nearer(tables)
    yield _used(tables)
    yield _leans(tables)


def lead(tables: Tables) -> dict[str, str]:
    if not splits.FOUND.answers(tables):
        return {}
    *first, used, leans = findings(tables)
    claims = " ".join(one.claim for one in (*first, leans))
    return {COMPUTES: claims, HOW_SURE: " ".join([used.claim, *(one.limit for one in first)])}


def _found(tables: Tables) -> Finding:
    rows, k = Rows(tables), CELL_PROBES.of(tables)["k"].max()
    table = rows.take(CELL_PROBES, CELL_PROBES.of(tables).query("k == @k"))
    best = table.loc[table.groupby("target", sort=False)["r2"].idxmax()]
    parts = [
        f"{with_interval(row, 'r2')} for {label(row['target'])} (layer {row['layer']}; floor "
        f"{fixed(row['ceiling'])})"
        for _, row in best.iterrows()
    ]
    claim = "The query's cells are not shown to hold the splits on its path."
    if layers := list(map(int, splits.FOUND.answers(tables))):
        claim = f"At {layer_span(layers)}, the query's cells show which splits are on its path."
    limit = "This is for thresholds at 0, and says nothing of other tokens."
    cells = [Cell(layer, HOLDS, PATH, PATH) for layer in layers]
    said = partial(Finding, figures=["cells"], decision=splits.FOUND, cells=cells)
    return said(rows, claim, f"At k = {k}, R² reaches {listing(parts)}.", limit)


def _nearer(tables: Tables) -> Finding:
    rows, words = Rows(tables), splits.NEARER.answers(tables)
    probes = CELL_PROBES.of(tables).query("target == 'on_path'")
    best = probes.loc[probes.groupby("k")["r2"].idxmax(), ["k", "layer"]]
    likeness = rows.take(CELL_LIKENESS, CELL_LIKENESS.of(tables).merge(best))
    parts = [
        f"{fixed(row['bayes'])} and {fixed(row['greedy'])} at k = {row['k']} (layer "
        f"{row['layer']}; a gap of {with_interval(row, 'gap')})"
        for row in likeness.to_dict("records")
        if str(row["k"]) in words
    ]
    ks = {word: [k for k in words if words[k] == word] for word in words.values()}
    nearer = [f"{LEARNERS[word]} at k = {listing(some)}" for word, some in ks.items()]
    return Finding(
        rows,
        f"That path is nearer {listing(nearer)}.",
        f"Of what is decoded, Bayes's posterior and the greedy gains explain {listing(parts)}.",
        "Any learner that finds the true splits more often than greedy does is nearer Bayes.",
        decision=splits.NEARER,
    )


def _used(tables: Tables) -> Finding:
    table, layers = CELL_SWAPS.of(tables), list(map(int, splits.USED.answers(tables)))
    rows, untestable = Rows(tables), splits.UNTESTABLE.answers(tables)
    if untestable and untestable == splits.FOUND.answers(tables):
        swaps = rows.take(CELL_SWAPS, table[table["layer"].astype(str).isin(untestable)])
        claim = "Whether the cells of that path are used cannot be tested here."
        return Finding(rows, claim, why_untestable(swaps), decision=splits.USED)
    swaps = rows.take(CELL_SWAPS, table[table["layer"].isin(layers)] if layers else table)
    top = swaps.loc[swaps["gap"].idxmax()]
    claim = "No cell that holds the path is shown to be used."
    if layers:
        spans = {where: splits.USED.subjects(tables, tokens) for tokens, where in WHERE.items()}
        parts = [f"{where} ({layer_span(map(int, at))})" for where, at in spans.items() if at]
        claim = f"The answer depends on the cells of that path, swapped {' or '.join(parts)}."
    evidence = (
        f"Swapping one of them {WHERE[top['tokens']]} at layer {top['layer']} adds "
        f"{precise(top['effect'], top['low'], top['high'], 2)} to the squared error, and "
        f"{controls_of(top, CELL_SWAPS)}."
    )
    limit = "The swap takes the whole cell, not only what the probe reads."
    cells = [Cell(layer, HOLDS, f"{PATH}, in use", PATH) for layer in layers]
    said = partial(Finding, figures=["cell-tests"], decision=splits.USED, cells=cells)
    return said(rows, claim, evidence, limit)


def _leans(tables: Tables) -> Finding:
    rows, hurt = Rows(tables), list(map(float, splits.LEANS.answers(tables)))
    table = rows.take(LABEL_NOISE, LABEL_NOISE.of(tables))
    claim = "Label noise is not shown to hurt it more than it hurts a greedy tree."
    if hurt:
        does = "leans" if min(hurt) <= splits.NEARLY_EQUAL else "is not shown to lean"
        claim = (
            f"It {does} on exactly equal labels: noise hurts it more than a greedy tree from "
            f"σ = {min(hurt):g}."
        )
    parts = [f"{fixed(r.value)} ({fixed(r.greedy)}) at σ = {r.noise:g}" for r in table.itertuples()]
    evidence = f"Its squared error, with greedy's, is {listing(parts)}."
    rule = (
        f"{splits.LEANS.rule(tables)}; exactly equal if a σ of {splits.NEARLY_EQUAL} or less hurts"
    )
    return Finding(rows, claim, evidence, figures=["cell-tests"], own_rule=rule)


def charts(tables: Tables) -> Iterator[Chart]:
    caption = "What one probe reads from each of the query's cells. Dashed lines are the floors."
    yield Chart("cells", caption, partial(by_layer, tables))
    caption = (
        "Left and middle: one coordinate's cell is taken from a prompt with the same x and another "
        "tree. Right: noise is added to the labels, so that no two are equal."
    )
    yield Chart("cell-tests", caption, partial(tests, tables), [CELL_SWAPS.name, LABEL_NOISE.name])


def by_layer(tables: Tables) -> Plot:
    groups = list(CELL_PROBES.of(tables).groupby("k"))
    figure, axes = panels(1, len(groups), 2.6, sharey=True)
    for ax, (k, rows) in zip(axes[0], groups, strict=True):
        for target, own in rows.groupby("target", sort=False):
            band(ax, own, "layer", "r2", colour(target), target)
            ax.plot(own["layer"], own["ceiling"], "--", color=colour(target), linewidth=0.8)
        key(ax, "floor", linestyle="--", linewidth=0.8)
        ax.set(title=f"k = {k}", xlabel="layer", ylim=(-0.05, 1.03))
    axes[0, 0].set(ylabel="held-out R²")
    return legend_below(figure)


def tests(tables: Tables) -> Plot:
    figure, [[*swapped, noisy]] = panels(1, 3, 2.6)
    for ax, (tokens, where) in zip(swapped, WHERE.items(), strict=True):
        rows = CELL_SWAPS.of(tables)[CELL_SWAPS.of(tables)["tokens"] == tokens]
        draw(ax, rows, CELL_SWAPS, "on_path", colour("on_path"))
        ax.set(title=f"One cell, swapped {where}", xlabel="layer", ylabel="added error")
    table = LABEL_NOISE.of(tables)
    table = table.assign(place=range(len(table)))
    band(noisy, table, "place", "value", colour("model"), "model")
    band(noisy, table, "place", "greedy", colour("sign-tree"), "sign-tree", "greedy_")
    noisy.set_xticks(table["place"], table["noise"].map("{:g}".format))
    noisy.set(title="With label noise", xlabel="σ", ylabel="squared error", ylim=(0, None))
    return legend_below(figure)


TITLE = "Where does it find a tree's splits?"
PRESENTER = Presenter(splits.Splits, TITLE, charts, findings, lead=lead, method=lambda t, s: METHOD)
