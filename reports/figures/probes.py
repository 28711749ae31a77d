"""Figures of what can be decoded, and from where."""

import pandas as pd

from icl_lens.analyses.evidence import Tables, decodable
from icl_lens.reports.figures.canvas import (
    R2_COLOURS,
    Plot,
    band,
    colour_bar,
    heat,
    legend_below,
    panels,
    text,
)
from icl_lens.reports.names import INK, colour

FLOORS = ("untrained", "from_xty", "fixed_w", "shuffled")


def _targets(table: pd.DataFrame) -> list[str]:
    """Xᵀy first, since the others are built from it."""
    return sorted(set(table["target"]), key=lambda name: (name != "xty", name))


def heat_maps(tables: Tables) -> Plot:
    probes = tables["probes"]
    targets, heads = _targets(probes), sorted(set(probes["head"]))
    figure, axes = panels(len(targets), len(heads), 0.8 + 0.28 * probes["k"].nunique())
    for column, head in enumerate(heads):
        cells = decodable(tables, head)
        for ax, target in zip(axes[:, column], targets, strict=True):
            own = cells[cells["target"] == target]
            heat(
                ax,
                own.pivot(index="k", columns="layer", values="r2").round(2) + 0.0,
                0,
                1,
                R2_COLOURS,
            )
            found = own.pivot(index="k", columns="layer", values="found").to_numpy(dtype=bool)
            rows, columns = found.nonzero()
            ax.scatter(
                columns + 0.86, rows + 0.82, s=11, color="white", edgecolor=INK, linewidth=0.5
            )
            ax.set(title=f"{text(target)}, {text(head)} head")
    colour_bar(figure, axes, "held-out R²")
    return figure


def by_layer(probes: pd.DataFrame, head: str) -> Plot:
    probes = probes[probes["head"] == head]
    targets, ks = _targets(probes), sorted(set(probes["k"]))
    figure, axes = panels(len(targets), len(ks), 2.1, sharex=True, sharey=True)
    for row, target in zip(axes, targets, strict=True):
        for ax, k in zip(row, ks, strict=True):
            own = probes[(probes["target"] == target) & (probes["k"] == k)]
            controls = dict(list(own.groupby("control")))
            band(ax, controls["none"], "layer", "r2", colour(target), target, linewidth=1.8)
            single = controls["single_position"]
            band(ax, single, "layer", "r2", INK, "single_position", linestyle=":", markersize=1.5)
            for name in (name for name in FLOORS if name in controls):
                dashed = {"linestyle": "--", "marker": "_" if len(single) == 1 else ""}
                band(ax, controls[name], "layer", "r2", colour(name), name, **dashed)
            ax.set(title=f"{text(target)}, k = {k}", ylim=(-0.05, 1.03))
        row[0].set(ylabel=f"held-out R², {text(head)} head")
    for ax in axes[-1]:
        ax.set(xlabel="layer")
    legend_below(figure)
    return figure


def by_token(table: pd.DataFrame, value: str, title: str, high: float | None = None) -> Plot:
    """Layer × token maps at the largest k, for each target and, if the table has them, head."""
    table = table[table["k"] == table["k"].max()]
    table = table if "head" in table else table.assign(head="linear")
    targets, heads = _targets(table), sorted(set(table["head"]))
    figure, axes = panels(len(targets), len(heads), 2.5)
    for row, target in zip(axes, targets, strict=True):
        for ax, head in zip(row, heads, strict=True):
            own = table[(table["target"] == target) & (table["head"] == head)]
            grid = own.pivot(index="layer", columns="token", values=value)[own["token"].unique()]
            heat(ax, grid, 0, high or table[value].quantile(0.98), R2_COLOURS, annot=False)
            ax.tick_params(axis="x", rotation=90, labelsize=6.5)
            ax.set(title=f"{text(target)}, {text(head)} head, k = {own['k'].iloc[0]}")
    colour_bar(figure, axes, title)
    return figure
