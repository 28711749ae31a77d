"""Which heads and MLPs write what."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from icl_lens.analyses.attention import heads as analysis
from icl_lens.analyses.attention.heads import HEADS, IS_HEAD, KERNEL, NEEDED_FOR_XTY, Components
from icl_lens.analyses.causal.interventions import INTERVENTIONS
from icl_lens.reports import canvas, grids
from icl_lens.reports.canvas import Chart, Plot
from icl_lens.reports.finding import BY_HEADS, Cell, Finding, Rows, sentences
from icl_lens.reports.names import listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import MOST_NAMED, fixed, precise, some_of, with_interval
from icl_lens.storage.tables import Tables

ROLES = {"pairing": "pair each y with its x", "averaging": "average the context"}


def findings(tables: Tables) -> Iterator[Finding]:
    if NEEDED_FOR_XTY.subjects(tables, "writes", "feeds"):
        yield _writers(tables)
    if (HEADS.of(tables)["score"] == KERNEL).any():
        yield _kernels(tables)


def _length(row: Any) -> str:
    ends = row["length"], row["length_low"], row["length_high"]
    return f", with a length of {precise(*ends, 2)}" if pd.notna(row["length"]) else ""


def _kernels(tables: Tables) -> Finding:
    rows, decision = Rows(tables), IS_HEAD.about(KERNEL)
    every = HEADS.of(tables).query("score == @KERNEL")
    every = every.iloc[(-every["value"].round(2)).argsort(kind="stable")]  # equals stay in order
    named = every[every["site"].isin(decision.subjects(tables, "yes"))]
    best, *others = (
        f"{with_interval({**row, 'r2': row['value']}, 'r2')} of {row['site']}'s uneven "
        f"attention{_length(row)} (in untrained twins, {fixed(row['untrained'])}; a softmax of "
        f"products, {fixed(row['products_r2'])})"
        for row in rows.take(HEADS, named if len(named) else every[:1]).to_dict("records")
    )
    claim = "No head is shown to attend by a kernel of the distance between points."
    if len(named):
        verb = "attend" if len(named) > 1 else "attends"
        claim = f"{some_of(list(named['site']))} {verb} by a kernel of the distance between points."
    return Finding(
        rows,
        claim,
        f"{'A' if len(named) else 'At most, a'} kernel explains {best}.",
        "A head whose length changes with the prompt scores less, and so does one that reads y.",
        more=f"It also explains {listing(others)}." if others else "",
        decision=decision,
        cells=list(head_cells(named, "attention by distance")),
    )


def head_cells(heads: pd.DataFrame, does: str) -> Iterator[Cell]:
    """Yields what the table of layers says of rows that each have a `site` and its `layer`."""
    for layer, own in heads.groupby("layer"):
        yield Cell(layer, BY_HEADS, f"{', '.join(sorted(set(own['site'])))}: {does}", does)


def _writers(tables: Tables) -> Finding:
    rows = Rows(tables)
    writers, feeders = (NEEDED_FOR_XTY.subjects(tables, role) for role in ("writes", "feeds"))
    ablations = analysis.ablations_where_found(tables, "xty").set_index("site", drop=False)
    ablations = rows.take(INTERVENTIONS, ablations.loc[writers + feeders].reset_index(drop=True))
    verb = "written by" if writers else "dependent on"
    claim = f"Where Xᵀy is first decoded, it is {verb} {some_of(writers or feeders)}."
    named = ablations[:MOST_NAMED].to_dict("records")
    drops = [f"{with_interval(row, 'effect')} for {row['site']}" for row in named]
    layer, k = named[0]["read_layer"], named[0]["k"]
    return Finding(
        rows,
        claim,
        f"Mean ablation lowers its R² at layer {layer} (k = {k}) by {listing(drops)}.",
        "Ablating one at a time misses components that back each other up.",
        more=sentences(*(_heads(rows, score, does) for score, does in ROLES.items())),
        decision=NEEDED_FOR_XTY,
        cells=list(head_cells(ablations, "needed for Xᵀy")),
    )


def _heads(rows: Rows, score: str, does: str) -> str:
    """Returns sentences on the heads that pass, and on the best heads that do not."""
    if not (heads := IS_HEAD.about(score).subjects(rows.tables, "yes")):
        return ""
    every = HEADS.of(rows.tables).query("score == @score")
    passed = rows.take(HEADS, every[every["site"].isin(heads)])
    others = rows.take(HEADS, every.drop(passed.index).nlargest(2, "value"))
    passing, behind = (
        [f"{row.site} ({fixed(row.value)})" for row in some.itertuples()]
        for some in (passed, others)
    )
    nearest = f"Next come {listing(behind)}." if behind else ""
    return sentences(f"Heads that {does}, with their scores: {listing(passing)}.", nearest)


def terms(tables: Tables) -> dict[str, str]:
    scores = HEADS.of(tables)["score"].unique()
    return {f"Head score: {s}": f"A head needs {IS_HEAD.about(s).rule(tables)}." for s in scores}


def charts(tables: Tables) -> Iterator[Chart]:
    caption = (
        "Each head and MLP, at the largest k. Ablation replaces its output by its mean. "
        "A loss of R² that no verdict rests on comes from a screen, which errs toward a loss. "
        "Pairing is the attention that a y pays its own x. Averaging is the overlap with even "
        "attention to the labels: attending evenly to every token scores about 0.5. Kernel is the "
        "share of a head's uneven attention that the distance between points explains."
    )
    drawing = partial(components, INTERVENTIONS.of(tables), HEADS.of(tables))
    yield Chart("components", caption, drawing, [HEADS.name, INTERVENTIONS.name])


def components(interventions: pd.DataFrame, heads: pd.DataFrame) -> Plot:
    ablations = interventions.query("kind == 'ablation'")
    maps = {
        "Ablated: added error": ablations.query("target == 'prediction'"),
        "Direct share of the prediction": interventions.query("kind == 'direct'"),
    }
    next_layer = ablations[ablations["read_layer"] == ablations["layer"]]
    for target, rows in next_layer.query("target != 'prediction'").groupby("target"):
        maps[f"Ablated: R² of {canvas.text(target)} lost in the layer it writes"] = rows
    maps |= {f"Head score: {score}": rows for score, rows in heads.groupby("score")}
    maps = {title: rows for title, rows in maps.items() if len(rows)}
    n_heads = heads["site"].str.split("H").str[1].nunique()
    figure, axes = canvas.panels(-(-len(maps) // 2), 2, 1.1 + 0.2 * n_heads)
    for ax, (title, rows) in zip(axes.flat, maps.items(), strict=False):
        _by_component(ax, rows, "effect" if "effect" in rows else "value")
        ax.set(title=title, xlabel="block (block b writes layer b + 1)", ylabel="")
        canvas.colour_bar(figure, ax, "")
    return figure


def _by_component(ax: Axes, rows: pd.DataFrame, value: str) -> None:
    parts = rows["site"].str.extract(r"^L(?P<block>\d+)(?P<part>.+)$").assign(value=rows[value])
    parts = parts.dropna(subset="block").astype({"block": int})
    grid = parts.pivot(index="part", columns="block", values="value").loc[parts["part"].unique()]
    grid = grid.round(2) + 0.0  # no "-0.00"
    if value == "value":
        grid = grid.clip(lower=0)
        grids.heat(ax, grid, Normalize(0, 1), grids.R2_COLOURS)
    else:
        limit = max(0.1, grid.abs().max(axis=None))
        grids.heat(ax, grid, Normalize(-limit, limit), grids.SIGNED_COLOURS)


PRESENTER = Presenter(Components, "What do its heads and MLPs do?", charts, findings, terms)
