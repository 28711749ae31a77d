"""The theme, and the marks that figures share. Nothing here touches pyplot's global state."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import lazy_loader
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from icl_lens.reports.names import GREY, INK, typeset
from icl_lens.reports.wording import small

sns = lazy_loader.load("seaborn")  # slow to import, and not every command draws
subset = lazy_loader.load("fontTools.subset", suppress_warning=True)

WIDTH, DPI = 10.0, 150
QUICK_PNG: Any = {"pil_kwargs": {"compress_level": 3}}  # 3% larger than the default, 6
PLACING_TABLES = ("GDEF", "GPOS", "GSUB", "MATH", "kern")
MARKERS = "osD^vP<X>*"
DASHES = [(4, 2), (1.2, 1.2), (6, 1.5, 1.2, 1.5), (9, 3), (2.5, 1, 2.5, 4)]


class Plot(Figure):
    """A matplotlib figure that shows itself in a notebook."""

    def render(self, kind: str) -> bytes:
        buffer, dpi = io.BytesIO(), DPI if self.get_figwidth() >= WIDTH else 2 * DPI
        with theme(), _lean_fonts() if kind == "pdf" else nullcontext():
            self._lay_out(dpi)
            self.savefig(buffer, format=kind, dpi=dpi, **(QUICK_PNG if kind == "png" else {}))
        return buffer.getvalue()

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Embeds TrueType fonts. matplotlib's default is Type 3, which many journals refuse."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _lay_out(self, dpi: int) -> None:
        """Places the panels once for all formats, and removes the layout engine. While a figure
        has one, even "none", `savefig` draws it twice."""
        if (engine := self.get_layout_engine()) is None:
            return
        FigureCanvasAgg(self)  # it keeps its renderer, and so the sizes of texts
        usual, self.dpi = self.dpi, dpi
        for ax in self.axes:
            _pin_title(ax)
        engine.execute(self)
        self.set_layout_engine(None)
        self.dpi = usual

    def _repr_png_(self) -> bytes:
        return self.render("png")


def _pin_title(ax: Axes) -> None:
    """Stops matplotlib from measuring every tick to place a title that nothing is in the way of."""
    if ax.get_title() and ax.xaxis.get_ticks_position() != "top":
        formatter = ax.yaxis.get_major_formatter()
        formatter.set_locs(list(ax.get_yticks()))
        if not formatter.get_offset():
            ax.set_title(ax.get_title(), y=1, fontproperties=ax.title.get_fontproperties().copy())


@contextmanager
def _lean_fonts() -> Iterator[None]:
    """Leaves the tables that only place glyphs out of embedded fonts. A PDF's glyphs are placed
    already, and these take most of the time to subset. matplotlib has no setting for it."""
    dropped = getattr(subset.Options, "_drop_tables_default", [])
    dropped.extend(PLACING_TABLES)
    try:
        yield
    finally:
        del dropped[-len(PLACING_TABLES) :]


@dataclass
class Sheet:
    """The state of one drawing: the size that is asked for, and its panels and marks so far."""

    width: float | None = None
    """In inches, for a paper. Panels then flow into as many columns as fit."""
    stand_in: Mapping[int, Axes] = field(default_factory=dict)
    """Axes of another figure, which take the place of these panels."""
    grid: Any = None
    """The [row, column] array of panels."""
    marked: list[str] = field(default_factory=list)
    dashed: list[str] = field(default_factory=list)


_SHEET: ContextVar[Sheet] = ContextVar("sheet")


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    """What to read from the figure."""
    drawing: Callable[[], Plot]
    data: Sequence[str] = ()
    """The tables that it draws. By default, its section's main one."""

    def draw(self, sheet: Sheet | None = None) -> Plot:
        sheet = sheet or Sheet()
        token = _SHEET.set(sheet)
        try:
            with theme(for_paper=sheet.width is not None):
                figure = self.drawing()
        finally:
            _SHEET.reset(token)
        for ax in sheet.grid.flat:
            if not ax.has_data() and not ax.get_title():  # the grid has more panels than it needs
                ax.set_axis_off()
        return figure


def theme(for_paper: bool = False) -> AbstractContextManager[None]:
    style = sns.axes_style("ticks") | sns.plotting_context("paper") | {"font.family": "DejaVu Sans"}
    style |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    style |= dict.fromkeys(["figure.autolayout", "figure.constrained_layout.use"], False)
    if for_paper:
        style |= dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], 8)
        style |= dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 7)
        style |= dict.fromkeys(["xtick.major.size", "ytick.major.size"], 3)
    return matplotlib.rc_context(style)


def panels(
    rows: int, columns: int, height: float, banner: float = 0, **options: Any
) -> tuple[Plot, Any]:
    """Returns a figure and a [rows, columns] array of axes, each row `height` inches high.

    `banner` is the height of one more row on top, whose cells are all one wide panel.
    """
    sheet, ratios = _SHEET.get(), options.pop("height_ratios", [1] * rows)
    heights = [height * rows * ratio / sum(ratios) for ratio in ratios]
    width, across = max(WIDTH, 1.8 * columns), columns
    if sheet.width:
        narrowest = (
            1.6 if rows * columns + bool(banner) > 4 else 2.1
        )  # many must still fit on a page
        width, across = sheet.width, max(1, min(columns, int(sheet.width / narrowest)))
        heights = [max(1.5, min(h, narrowest)) if columns > 1 else 1.15 * h for h in heights]
    lines = -(-columns // across)
    across = -(-columns // lines)  # four panels are two and two, and not three and one
    heights = [*([1.4 * banner] if banner else []), *(h for h in heights for _ in range(lines))]
    figure = Plot(figsize=(width, sum(heights) + 0.5), layout="constrained")
    cells = figure.add_gridspec(len(heights), across, height_ratios=heights)
    grid = np.empty((rows + bool(banner), columns), dtype=object)
    if banner:
        grid[0, :] = figure.add_subplot(cells[0, :])
    own = grid[bool(banner) :]
    for row, column in np.ndindex(rows, columns):
        leaders = {True: own[0, 0], "row": own[row, 0], False: None}
        shared: Any = {name: leaders[how] for name, how in options.items()}
        place = cells[bool(banner) + row * lines + column // across, column % across]
        own[row, column] = ax = figure.add_subplot(place, **shared)
        if across == columns:
            ax.tick_params(labelbottom=row == rows - 1 or not options.get("sharex"))
        ax.tick_params(labelleft=not column % across or not options.get("sharey"))
    for index, other in sheet.stand_in.items():
        grid[grid == list(dict.fromkeys(grid.flat))[index]] = other
    sheet.grid = grid
    return figure, grid


def text(name: object) -> str:
    """Returns a name as matplotlib is given it: ours as mathematics, and a user's as it is."""
    return typeset(str(name))


def marker(name: str) -> dict[str, Any]:
    """Returns a hollow shape that no other series of the figure has. So series differ in grey too,
    and one that lies on another still shows."""
    index = _index(_SHEET.get().marked, name)
    size = {"markersize": 3.2 + 0.9 * (index % 3), "markeredgewidth": 0.7}
    return {"marker": MARKERS[index % len(MARKERS)], "markerfacecolor": "none", **size}


def dashes(name: str) -> dict[str, Any]:
    """Returns the line of a floor or a control, which no other of the figure has."""
    return {"linestyle": (0, DASHES[_index(_SHEET.get().dashed, name) % len(DASHES)])}


def _index(names: list[str], name: str) -> int:
    if name not in names:
        names.append(name)
    return names.index(name)


def band(
    ax: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    colour: str,
    name: str,
    prefix: str = "",
    **style: Any,
) -> None:
    """Draws a line with a band from `low` to `high`. `prefix` starts those two columns' names."""
    table = table.sort_values(x)
    columns = (x, y, f"{prefix}low", f"{prefix}high")
    xs, ys, low, high = (table[column].astype(float) for column in columns)
    if style.get("linestyle") == "--":
        style |= dashes(name)
    if "marker" not in style:
        style = marker(name) | {"markevery": 1 + len(table) // 21} | style
    ax.plot(xs, ys, color=colour, label=text(name), **style)
    ax.fill_between(xs, low, high, color=colour, alpha=0.2, linewidth=0)
    ax.xaxis.set_major_locator(MaxNLocator(nbins="auto", integer=True, min_n_ticks=1))


def floor(ax: Axes, places: pd.DataFrame) -> None:
    """Shades what lies below each layer's highest floor."""
    layers, floors = places.sort_values("layer")[["layer", "floor_r2"]].astype(float).T.to_numpy()
    shade: Any = {"facecolor": (GREY, 0.14), "edgecolor": (GREY, 0.5), "linewidth": 0.5}
    ax.fill_between(layers, -1, floors, label="below the highest floor", zorder=0, **shade)


def ranked(ax: Axes, table: pd.DataFrame, value: str, smallest: float) -> None:
    """Draws a dot, an interval and a number for each `name`, the least on top, on a log scale."""
    table = table.sort_values(value, ascending=False, kind="stable")
    values, low, high = (table[column].clip(lower=smallest) for column in (value, "low", "high"))
    rows = range(len(table))
    ax.hlines(rows, low, high, color=INK, linewidth=1)
    ax.scatter(values, rows, s=12, color=INK)
    for row, end, exact in zip(rows, high, table[value], strict=True):
        ax.annotate(
            small(exact), (end, row), (4, 0), textcoords="offset points", va="center", size=7
        )
    ax.set_yticks(rows, table["name"].map(text))
    ax.set(xscale="log", xlim=(low.min() / 1.5, high.max() * (2 * high.max() / low.min()) ** 0.35))
    ax.set_ylim(-0.6, len(table) - 0.4)


def key(ax: Axes, name: str, **style: Any) -> None:
    """Adds an entry to the legend, for marks that are drawn without one."""
    ax.plot([], [], label=name, **{"color": GREY, "linestyle": "", **style})


def colour_bar(figure: Plot, axes: Any, title: str) -> None:
    """Adds one colour bar for heat maps that share a scale."""
    sheet, maps = _SHEET.get(), [ax for ax in np.ravel(axes) if ax.collections]
    alone = [ax for ax in maps if ax in sheet.stand_in.values()]
    if alone or not sheet.stand_in:
        maps = alone or maps
        is_tall = sheet.width and len(maps) > 2
        place: Any = {"location": "top", "aspect": 30} if is_tall else {"fraction": 0.05}
        mesh = maps[0].collections[0]
        maps[0].get_figure().colorbar(mesh, ax=maps, label=title, pad=0.01, **place)


def legend_entries(axes: Sequence[Axes]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for ax in axes:
        handles, names = ax.get_legend_handles_labels()
        for name, handle in zip(names, handles, strict=True):
            entries.setdefault(name, handle)
    return entries


def legend_below(figure: Plot, axes: Sequence[Axes] | None = None) -> Plot:
    """Returns the figure with one key under it, in as many columns as fit."""
    entries = legend_entries(figure.axes if axes is None else axes)
    place: Any = "outside lower center"  # missing from matplotlib's stubs
    for columns in range(min(8, len(entries)), 0, -1):
        legend = figure.legend(
            entries.values(), entries.keys(), loc=place, ncols=columns, columnspacing=1
        )
        size = legend.get_window_extent()
        if size.width < figure.bbox.width or columns == 1:
            figure.set_figheight(figure.get_figheight() + max(0, size.height / figure.dpi - 0.4))
            break
        legend.remove()
    return figure
