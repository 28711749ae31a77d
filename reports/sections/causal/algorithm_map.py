"""The figure of what each layer holds, and which step it has reached."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import NullLocator, ScalarFormatter

from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.analyses.programs.tables import PROGRAMS
from icl_lens.analyses.steps.alignment import ALIGNMENT
from icl_lens.reports.canvas import Plot, band, key, legend_below, panels, text
from icl_lens.reports.grids import write
from icl_lens.reports.names import INK, colour
from icl_lens.reports.sections.programs.figures import ROW_HEIGHT, plot_program, step_grid
from icl_lens.storage.tables import Tables

CLOSEST = 1e-3
CAPTION = (
    "From the top: the program's steps, if one was searched for. The verdict and its token; * "
    "marks one that another target could account for. The step whose predictions best match a "
    "linear read-out of the layer; a triangle means that it matches the converged algorithm. The "
    "share of that read-out's variance left unexplained: trust a step only where this is small."
)


def algorithm_map(tables: Tables) -> Plot:
    verdicts = VERDICTS.of(tables)
    n_rows = len(verdicts.groupby(["target", "k"]))
    heights = [0.27 * n_rows + 0.2, *([2.0, 1.3] if ALIGNMENT.name in tables else [])]
    if PROGRAMS.name in tables:
        steps = step_grid(tables, with_constants=False)
        heights.insert(0, ROW_HEIGHT * len(steps))
    height = sum(heights) / len(heights) + 0.4
    figure, axes = panels(len(heights), 1, height, sharex=True, height_ratios=heights)
    if PROGRAMS.name in tables:
        plot_program(axes[0, 0], tables, steps)
        axes = axes[1:]
    _verdict_grid(axes[0, 0], verdicts)
    if ALIGNMENT.name in tables:
        plot_steps(axes[1, 0], ALIGNMENT.of(tables))
        axes[1, 0].set(title="Which step it has reached", ylabel="best-matching step")
        plot_distances(axes[2, 0], ALIGNMENT.of(tables))
    layers = sorted(set(verdicts["layer"]))
    axes[-1, 0].set(xlabel="layer", xlim=(-0.5, layers[-1] + 0.5))
    axes[-1, 0].set_xticks(layers[:: -(-len(layers) // 25)])
    return legend_below(figure)


def _verdict_grid(ax: Axes, verdicts: pd.DataFrame) -> None:
    rows = sorted(verdicts.groupby(["target", "k"]), key=lambda row: row[0][0] != "xty")
    grid = [[RUNGS.index(verdict) for verdict in row["verdict"]] for _, row in rows]
    edges = ([i - 0.5 for i in range(n + 1)] for n in (len(grid[0]), len(grid)))
    colours = ListedColormap([colour(verdict) for verdict in RUNGS])
    ax.pcolormesh(*edges, grid, cmap=colours, vmin=0, vmax=3, edgecolor="white", linewidth=1.5)
    for y, (_, row) in enumerate(rows):
        for place in row[row["verdict"] != "not_found"].itertuples():
            words = place.verdict + ("" if pd.isna(place.token) else f" {place.token}")
            words += "" if pd.isna(place.may_be) else "*"
            write(ax, place.layer, y, words, place.verdict == "used", min(7, 90 / len(row)))
    verdict_key(ax)
    if verdicts["may_be"].notna().any():
        key(ax, "may be another", marker="$*$", color=INK, markersize=5, mew=0)
    ax.set_yticks(range(len(rows)), [f"{text(target)}, k = {k}" for (target, k), _ in rows])
    ax.set(title="What each layer holds", ylim=(len(rows) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def verdict_key(ax: Axes) -> None:
    for verdict in RUNGS:
        key(ax, text(verdict), marker="s", markersize=7, color=colour(verdict), mec=INK, mew=0.3)


def plot_steps(ax: Axes, alignment: pd.DataFrame) -> None:
    for name, rows in alignment.groupby("algorithm", sort=False):
        band(ax, rows, "layer", "steps", colour(name), name)
        limit = rows[rows["at_limit"]]
        ax.plot(limit["layer"], limit["steps"].astype(float), "^", color=colour(name), markersize=5)
    key(ax, "converged", marker="^")
    ax.set_yscale("symlog", base=2, linthresh=1, linscale=0.5)
    most = alignment["high"].fillna(1).max()
    ticks = [0, *(2**i for i in range(0, 18, 1 if most <= 128 else 2) if 2**i <= 2 * most)]
    ax.set_ylim(-0.3, 1.5 * max(most, 1))
    ax.set_yticks([tick for tick in ticks if tick <= ax.get_ylim()[1]])
    ax.yaxis.set_major_formatter(ScalarFormatter())
    ax.yaxis.set_minor_locator(NullLocator())


def plot_distances(ax: Axes, alignment: pd.DataFrame) -> None:
    for name, rows in alignment.groupby("algorithm", sort=False):
        band(ax, rows, "layer", "distance", colour(name), name, prefix="distance_")
    ax.axhline(1, color=colour("zero"), linestyle="--", label="predicting zero")
    ax.set(title="How well that step matches", ylabel="distance", yscale="log")
    ax.set_ylim(max(CLOSEST, alignment["distance"].min()) / 2, 1.5)
