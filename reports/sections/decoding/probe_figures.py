"""Figures of what can be decoded, and from where."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.artist import setp
from matplotlib.colors import Normalize

from icl_lens.analyses.decoding.probing import POSITIONS, PROBE_VERDICTS, PROBES, SINGLE_POSITIONS
from icl_lens.reports import canvas, grids
from icl_lens.reports.names import INK, colour, label
from icl_lens.storage.tables import Tables

FLOORS = ("untrained", "from_xty", "fixed_w", "shuffled")
DOT = {"s": 11, "color": "white", "edgecolor": INK, "linewidth": 0.5}


def charts(tables: Tables) -> Iterator[canvas.Chart]:
    caption = (
        "Held-out R² by layer and k. Only places with a dot beat all their floors: a dark one "
        "without one is no evidence that the model computes the quantity."
    )
    yield canvas.Chart("probe-maps", caption, partial(heat_maps, tables), [PROBE_VERDICTS.name])
    for kind, rows in PROBES.of(tables).groupby("head"):
        caption = (
            f"The {label(kind)} head by layer, with 95% intervals. A quantity is found where "
            "the solid line clears the highest floor, which is that of the untrained twins, Xᵀy "
            "alone or layer 0. "
            "If the dotted line stays low, it takes the probe's own pooling to assemble it. "
            "Ticks mark where a control was fitted, if it was carried over to the other layers."
        )
        drawing = partial(by_layer, rows, PROBE_VERDICTS.of(tables), kind)
        yield canvas.Chart(f"probes-{kind}", caption, drawing, [PROBES.name, PROBE_VERDICTS.name])
    caption = (
        "Where each probe looks: its weights s over the prefix, which sum to 1 in each row. "
        "Where R² is near zero they are noise. The scale stops at the 98th percentile."
    )
    drawing = partial(by_token, POSITIONS.of(tables), "weight", "position weight")
    yield canvas.Chart("position-weights", caption, drawing, [POSITIONS.name])
    caption = "What one token holds by itself: the R² of a linear probe on that token alone."
    drawing = partial(by_token, SINGLE_POSITIONS.of(tables), "r2", "held-out R²", 1)
    yield canvas.Chart("single-tokens", caption, drawing, [SINGLE_POSITIONS.name])


def in_order(table: pd.DataFrame) -> list[str]:
    """Returns the table's targets, with Xᵀy first, since the others are built from it."""
    return sorted(set(table["target"]), key=lambda name: (name != "xty", name))


def heat_maps(tables: Tables) -> canvas.Plot:
    probes = PROBE_VERDICTS.of(tables)
    targets, kinds = in_order(probes), sorted(set(probes["head"]))
    figure, axes = canvas.panels(len(targets), len(kinds), 0.8 + 0.28 * probes["k"].nunique())
    for column, kind in enumerate(kinds):
        for ax, target in zip(axes[:, column], targets, strict=True):
            own = probes[(probes["target"] == target) & (probes["head"] == kind)]
            scores = own.pivot(index="k", columns="layer", values="r2").round(2) + 0.0
            grids.heat(ax, scores, Normalize(0, 1), grids.R2_COLOURS)
            found = own.pivot(index="k", columns="layer", values="found").to_numpy(dtype=bool)
            rows, columns = found.nonzero()
            ax.scatter(columns + 0.86, rows + 0.82, label="beats its floors", **DOT)
            ax.set(title=f"{canvas.text(target)}, {canvas.text(kind)} head")
    canvas.colour_bar(figure, axes, "held-out R²")
    return canvas.legend_below(figure)


def by_layer(probes: pd.DataFrame, places: pd.DataFrame, kind: str) -> canvas.Plot:
    targets, ks = in_order(probes), sorted(set(probes["k"]))
    figure, axes = canvas.panels(len(targets), len(ks), 2.1, sharex=True, sharey=True)
    for row, target in zip(axes, targets, strict=True):
        for ax, k in zip(row, ks, strict=True):
            own = probes[(probes["target"] == target) & (probes["k"] == k)]
            controls = dict(list(own.groupby("control")))
            canvas.band(ax, controls["none"], "layer", "r2", colour(target), target, linewidth=1.8)
            single = controls["single_position"]
            canvas.band(ax, single, "layer", "r2", INK, "single_position", linestyle=":")
            for name in (name for name in FLOORS if name in controls):
                dashed: dict[str, Any] = {"linestyle": "--", "marker": "_" * (len(single) == 1)}
                if not (is_fitted := controls[name]["carried_from"].isna()).all():
                    dashed |= {"marker": "|", "markersize": 6, "markevery": is_fitted.tolist()}
                canvas.band(ax, controls[name], "layer", "r2", colour(name), name, **dashed)
            canvas.floor(ax, places.merge(controls["none"][["target", "head", "k", "layer"]]))
            ax.set(title=f"{canvas.text(target)}, k = {k}", ylim=(-0.05, 1.03))
        row[0].set(ylabel=f"held-out R², {canvas.text(kind)} head")
    setp(axes[-1], xlabel="layer")
    return canvas.legend_below(figure)


def by_token(table: pd.DataFrame, value: str, title: str, high: float | None = None) -> canvas.Plot:
    """Draws a map of layers by tokens at the largest k, for each target and each head."""
    table = table[table["k"] == table["k"].max()]
    table = table if "head" in table else table.assign(head="linear")
    targets, kinds = in_order(table), sorted(set(table["head"]))
    figure, axes = canvas.panels(len(targets), len(kinds), 2.5)
    for row, target in zip(axes, targets, strict=True):
        for ax, kind in zip(row, kinds, strict=True):
            own = table[(table["target"] == target) & (table["head"] == kind)]
            grid = own.pivot(index="layer", columns="token", values=value)[own["token"].unique()]
            scale = Normalize(0, high or table[value].quantile(0.98))
            grids.heat(ax, grid, scale, grids.R2_COLOURS, words=False)
            ax.tick_params(axis="x", rotation=90, labelsize=7)
            ax.set(title=f"{canvas.text(target)}, {canvas.text(kind)} head, k = {own['k'].iloc[0]}")
    canvas.colour_bar(figure, axes, title)
    return figure
