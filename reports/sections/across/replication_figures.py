"""Figures across the models of a sweep."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.colors import ListedColormap, Normalize

from icl_lens.analyses.across.replication import DECODABLE, EMERGENCE, MODELS, NEAREST, REPLICATION
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.reports.canvas import Chart, Plot, band, key, legend_below, marker, panels, text
from icl_lens.reports.grids import heat
from icl_lens.reports.names import GREY, algorithm_label, colour
from icl_lens.reports.sections.causal.algorithm_map import verdict_key
from icl_lens.stats.estimate import across_seeds
from icl_lens.storage.tables import Tables

MOST_VARIANTS = 12
"""Panels in one figure. The tables hold them all."""


def charts(tables: Tables) -> Iterator[Chart]:
    models = MODELS.of(tables)
    if DECODABLE.name in tables and models["final"].any():
        caption = (
            "The probe (linear, if it was fitted) at the largest k, after training. Each thin "
            "line is one model, and the band is the 95% t-interval across three seeds or more. "
            "Dashed: the highest floor, averaged over them."
        )
        yield Chart("spread", caption, partial(spread, tables), [DECODABLE.name])
    if REPLICATION.name in tables:
        caption = (
            "Each place's most common verdict, and how many seeds gave it. A claim about a layer "
            "holds for the recipe only where they agree."
        )
        draw = partial(agreement, REPLICATION.of(tables))
        yield Chart("replication", caption, draw, [REPLICATION.name])
    if EMERGENCE.name in tables and models["step"].nunique() > 1:
        caption = (
            "Top: the loss. Below: how far the best layer's R² is above its highest floor, at the "
            "largest k. A filled point clears the margin and the interval."
        )
        yield Chart("emergence", caption, partial(emergence, tables), [EMERGENCE.name, "loss"])
    if NEAREST.name in tables and models["final"].any():
        caption = (
            "Each trained model's SPD to each algorithm, averaged over k, with 95% intervals. The "
            "lowest point is the nearest algorithm."
        )
        yield Chart("nearest", caption, partial(nearest, tables), [NEAREST.name])


def _with_axes(tables: Tables, name: str, final: bool) -> pd.DataFrame:
    """Returns a table at its largest k, with each model's variant, seed and step."""
    models = MODELS.of(tables)
    shown = models["variant"].isin(models["variant"].unique()[:MOST_VARIANTS])
    table = tables[name].merge(models[shown & (models["final"] | (not final))], on="model")
    if "k" in table:
        table = table[table["k"] == table.groupby("variant")["k"].transform("max")]
    return table


def spread(tables: Tables) -> Plot:
    places = _with_axes(tables, DECODABLE.name, final=True)
    variants = list(places.groupby("variant", sort=False))
    columns = min(4, len(variants))
    figure, axes = panels(-(-len(variants) // columns), columns, 2.6, sharey=True)
    for ax, (variant, rows) in zip(axes.flat, variants, strict=False):
        for target, own in rows.groupby("target"):
            for _, line in own.groupby("model"):
                ax.plot(line["layer"], line["r2"], color=colour(target), linewidth=0.5)
            layers = own.groupby("layer", as_index=False)
            across = pd.DataFrame({"layer": i, **across_seeds(list(r["r2"]))} for i, r in layers)
            band(ax, across, "layer", "value", colour(target), target, linewidth=1.8)
            floors = layers["floor_r2"].mean()
            ax.plot(floors["layer"], floors["floor_r2"], "--", color=colour(target))
        key(ax, "one seed", linestyle="-", linewidth=0.5)
        key(ax, "highest floor", linestyle="--")
        title = f"{text(variant)}, k = {rows['k'].iloc[0]}"
        ax.set(title=title, xlabel="layer", ylim=(-0.05, 1.03))
    for ax in axes[:, 0]:
        ax.set(ylabel="held-out R²")
    return legend_below(figure)


def agreement(replication: pd.DataFrame) -> Plot:
    variants = list(replication.groupby("model", sort=False))[:MOST_VARIANTS]
    n_rows = len(replication.groupby(["target", "k"]))
    figure, axes = panels(len(variants), 1, 0.8 + 0.25 * n_rows)
    colours = ListedColormap([colour(verdict) for verdict in RUNGS])
    for ax, (variant, rows) in zip(axes[:, 0], variants, strict=True):
        rows = rows.assign(
            row=[f"{text(row.target)}, k = {row.k}" for row in rows.itertuples()],
            rung=rows["verdict"].map(RUNGS.index),
            words=[f"{text(r.verdict)} {r.agreeing}/{r.n_seeds}" for r in rows.itertuples()],
        )
        rungs, words = (
            rows.pivot(index="row", columns="layer", values=values).loc[rows["row"].unique()]
            for values in ("rung", "words")
        )
        heat(ax, rungs, Normalize(0, len(RUNGS) - 1), colours, words)
        ax.set(title=text(variant), ylabel="")
        verdict_key(ax)
    return legend_below(figure)


def emergence(tables: Tables) -> Plot:
    table = _with_axes(tables, EMERGENCE.name, final=False).dropna(subset="step")
    variants = list(table.astype({"step": int}).groupby("variant", sort=False))
    figure, axes = panels(2, len(variants), 2.1, sharex=True, sharey="row")
    for (top, bottom), (variant, rows) in zip(axes.T, variants, strict=True):
        logs = tables.get("loss", pd.DataFrame({"model": []}))  # only models trained here have one
        runs = logs.loc[[name.rpartition("-seed")[0] == variant for name in logs["model"]]]
        for _, log in runs.groupby("model"):
            top.plot(log["step"], log["loss"], color=colour("model"), linewidth=1, label="model")
            reference = log["reference"].iloc[0]
            dashed = {"color": colour(reference), "linestyle": "--", "label": text(reference)}
            top.axhline(log["reference_loss"].iloc[0], **dashed)
        for (target, _), line in rows.sort_values("step").groupby(["target", "seed"]):
            style = {"color": colour(target), "marker": "o", "markersize": 4}
            hollow = style | {"markerfacecolor": "white", "label": text(target)}
            bottom.plot(line["step"], line["above_floor"], **hollow)
            found = line[line["found"]]
            bottom.plot(found["step"], found["above_floor"], linestyle="", **style)
        bottom.axhline(0, color=GREY, linestyle=":", label="the floor")
        key(bottom, "beats it", marker="o", markersize=4)
        top.set(title=text(variant), ylim=(0, None))
        bottom.set(xlabel="training step")
    axes[0, 0].set(ylabel="loss")
    axes[1, 0].set(ylabel="R² above the floor")
    return legend_below(figure)


def nearest(tables: Tables) -> Plot:
    table = _with_axes(tables, NEAREST.name, final=True)
    variants = list(table["variant"].unique())
    figure, [[ax]] = panels(1, 1, 3.2)
    groups = list(table.groupby("reference", sort=False))
    for index, (name, rows) in enumerate(groups):
        x = rows["variant"].map(variants.index) + 0.5 * (index / len(groups) - 0.5)
        ax.vlines(x, rows["low"], rows["high"], color=colour(name))
        style = marker(name) | {"color": colour(name), "label": text(algorithm_label(name))}
        ax.plot(x, rows["value"], linestyle="", **style)
    tilt = {"rotation": 25, "ha": "right"} if len(variants) > 5 else {}
    ax.set_xticks(range(len(variants)), [text(variant) for variant in variants], **tilt)
    ax.set(ylabel="mean SPD", yscale="log", xlim=(-0.6, len(variants) - 0.4))
    return legend_below(figure)
