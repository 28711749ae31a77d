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
from icl_lens.reports import canvas
from icl_lens.reports.canvas import Chart, Plot
from icl_lens.reports.names import listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import MOST_NAMED, Finding, fixed, precise, some_of, with_interval
from icl_lens.storage.tables import Tables

ROLES = {"pairing": "pair each y with its x", "averaging": "average the context"}


def findings(tables: Tables) -> Iterator[Finding]:
    yield from _writers(tables)
    if len(rows := HEADS.of(tables).query("score == @KERNEL")):
        found = _kernels(rows, IS_HEAD.about(KERNEL).subjects(tables, "yes"))
        yield found.decided_by(IS_HEAD.about(KERNEL)).shown_in("components", score=KERNEL)


def _length(row: Any) -> str:
    ends = row["length"], row["length_low"], row["length_high"]
    return f"length {precise(*ends, 2)}; " if pd.notna(row["length"]) else ""


def _kernels(rows: pd.DataFrame, named: list[str]) -> Finding:
    rows = rows.sort_values("value", ascending=False, kind="stable")
    best = rows[rows["site"].isin(named)][:MOST_NAMED] if named else rows[:1]
    parts = [
        f"{with_interval({**row, 'r2': row['value']}, 'r2')} of {row['site']} ("
        f"{_length(row)}a softmax of "
        f"products explains {fixed(row['products_r2'])})"
        for row in best.to_dict("records")
    ]
    claim = "No head is shown to attend by a kernel of the distance between points."
    if named:
        verb = "attend" if len(named) > 1 else "attends"
        claim = f"{some_of(named)} {verb} by a kernel of the distance between points."
    start = "It explains" if named else "At most, one explains"
    evidence = f"{start} {listing(parts)}."
    limit = "A head whose length changes with the prompt scores less, and so does one that reads y."
    return Finding(claim, evidence, limit)


def _writers(tables: Tables) -> Iterator[Finding]:
    writers, feeders = (NEEDED_FOR_XTY.subjects(tables, role) for role in ("writes", "feeds"))
    if not writers + feeders:
        return
    rows = analysis.ablations_where_found(tables, "xty").set_index("site").loc[writers + feeders]
    verb = "written by" if writers else "dependent on"
    claim = f"Where Xᵀy is first decoded, it is {verb} {some_of(writers or feeders)}."
    drops = [f"{with_interval(r, 'effect')} for {site}" for site, r in rows[:MOST_NAMED].iterrows()]
    layer, k = rows["read_layer"].iloc[0], rows["k"].iloc[0]
    evidence = f"Mean ablation lowers its R² at layer {layer} (k = {k}) by {listing(drops)}."
    for score, does in ROLES.items():
        evidence += _heads(tables, score, does)
    limit = "Ablating one at a time misses components that back each other up."
    found = Finding(claim, evidence, limit).decided_by(NEEDED_FOR_XTY)
    yield found.shown_in("", INTERVENTIONS.name, kind="ablation", target="xty", read_layer=layer)


def _heads(tables: Tables, score: str, does: str) -> str:
    """Returns sentences on the heads that pass, the cut-off, and the best heads that miss it."""
    if not (heads := IS_HEAD.about(score).subjects(tables, "yes")):
        return ""
    rows = HEADS.of(tables).query("score == @score")
    others = rows[~rows["site"].isin(heads)].nlargest(2, "value")
    behind = [f"{row.site} ({fixed(row.value)})" for row in others.itertuples()]
    rule = IS_HEAD.about(score).rule(tables)
    nearest = f" Next come {listing(behind)}." if behind else ""
    return f" Heads that {does}: {listing(heads)}, each by a score with {rule}.{nearest}"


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
        canvas.heat(ax, grid, Normalize(0, 1), canvas.R2_COLOURS)
    else:
        limit = max(0.1, grid.abs().max(axis=None))
        canvas.heat(ax, grid, Normalize(-limit, limit), canvas.SIGNED_COLOURS)


PRESENTER = Presenter(Components, "What do its heads and MLPs do?", charts, findings)
