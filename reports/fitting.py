"""Makes a drawn figure's text fit its width, without dropping any of it."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, FuncFormatter, NullFormatter

from icl_lens.reports.canvas import Plot
from icl_lens.reports.grids import IN_A_CELL, is_a_sequence, thinned

SMALLEST_TYPE, LETTERS_PER_INCH = 7, 15
TALLEST, LOWEST_PANEL = 9.0, 0.7
"""In inches: a figure must fit on a page, and a panel of curves must still be read."""
AIR = 0.02
"""Inches above and below a cell's text, together."""


class DoesNotFit(Exception):
    """Its text is a clause that says what would be lost."""


def fit(figure: Plot) -> Plot:
    """Wraps titles, thins or turns ticks, and gives each row of panels the height that it needs."""
    for words in figure.findobj(Text):
        words.set_fontsize(max(SMALLEST_TYPE, float(words.get_fontsize())))
    for axis in (one for ax in figure.axes for one in (ax.xaxis, ax.yaxis)):
        if axis.get_scale() == "log":
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            if np.ptp(np.log10(axis.get_view_interval())) > 1.1:
                axis.set_minor_formatter(NullFormatter())
    panels = [ax for ax in figure.axes if ax.axison and ax.get_subplotspec()]
    _lay_out(figure)
    _wrap_labels(figure)
    _lay_out(figure)
    _set_heights(figure, {ax: fit_panel(ax) for ax in panels})
    _wrap_labels(figure)
    _lay_out(figure)
    _set_heights(figure, {ax: fit_panel(ax) for ax in panels})
    box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    if min(box.x0, box.y0, width - box.x1, height - box.y1) < -0.02:
        raise DoesNotFit("its labels would run off the edge")
    return figure


def _lay_out(figure: Any) -> None:
    figure.get_layout_engine().execute(figure)


def fit_panel(ax: Axes) -> float:
    """Fits a panel's ticks and cells to its width, and returns the least height that it needs."""
    _fit_ticks(ax.xaxis)
    names = ax.yaxis.get_ticklabels() if _is_fixed(ax.yaxis) else []
    in_cells = list(_fit_cells(ax))
    is_grid = in_cells or (names and ax.get_yscale() == "linear")
    if not is_grid:
        return LOWEST_PANEL
    ticks, dpi = ax.get_yticks(), ax.figure.dpi
    step = np.diff(ticks).min() if len(ticks) > 1 else 1
    for_names = (one.get_window_extent().height / dpi / abs(step) for one in names)
    return float(max([*in_cells, *for_names]) * np.ptp(ax.get_ylim()))


def _set_heights(figure: Plot, least: dict[Axes, float]) -> None:
    """Raises each row of panels that is too low, and lowers the others if the page needs it."""
    specs: dict[Axes, Any] = {ax: ax.get_subplotspec() for ax in least}
    grid = next(iter(specs.values())).get_gridspec()
    now, needed = np.zeros((2, grid.nrows))
    for ax, spec in specs.items():
        row = spec.rowspan.start
        now[row], needed[row] = ax.bbox.height / figure.dpi, max(needed[row], least[ax])
    around, wanted = figure.get_figheight() - now.sum(), np.maximum(now, needed)
    if around + needed.sum() > TALLEST:
        raise DoesNotFit(f"it would be {around + needed.sum():.1f} inches high")
    spare = wanted - needed
    heights = needed + spare * min(1, (TALLEST - around - needed.sum()) / (spare.sum() + 1e-9))
    grid.set_height_ratios(heights.clip(min=1e-3))
    figure.set_figheight(min(TALLEST, around + heights.sum()))
    _lay_out(figure)


def _wrap_labels(figure: Plot) -> None:
    for ax in figure.axes:
        width, height = ax.bbox.width / figure.dpi, ax.bbox.height / figure.dpi
        rooms = {ax.title: width, ax.xaxis.label: width, ax.yaxis.label: height}
        for words, room in rooms.items():
            if max(words.get_window_extent().size) > max(room, 1.0) * figure.dpi:
                words.set_text(_wrapped(words.get_text(), int(max(room, 1.0) * LETTERS_PER_INCH)))


def _wrapped(text: str, letters: int) -> str:
    parts = text.split("$")
    parts[1::2] = [part.replace(" ", "\0") for part in parts[1::2]]  # a formula stays on one line
    lines = textwrap.fill("$".join(parts), letters, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def _is_fixed(axis: Axis) -> bool:
    return isinstance(axis.get_major_locator(), FixedLocator) or axis.have_units()


def _fit_ticks(axis: Axis) -> None:
    """Thins numbers and tokens, whose gaps can be counted off. Other names are all kept."""
    labels, ticks = axis.get_ticklabels(), axis.get_ticklocs()
    if not _is_fixed(axis) or len(labels) < 2:
        return

    def overlap(every: int = 1) -> bool:
        boxes = [one.get_window_extent().padded(1) for one in labels[::every]]
        return any(a.overlaps(b) for a, b in pairwise(boxes))

    names = [one.get_text() for one in labels]
    if overlap() and is_a_sequence(names):
        kept = thinned(names, next(n for n in range(2, len(names) + 1) if not overlap(n)))
        axis.set_ticks(ticks[kept], [names[index] for index in kept])
    elif overlap():
        axis.set_tick_params(rotation=90)
        if overlap():
            raise DoesNotFit("the names along an axis would overlap")


def _fit_cells(ax: Axes) -> Iterator[float]:
    """Breaks or turns each row of a grid's texts until it fits, and yields its height in inches."""
    rows: dict[float, list[Text]] = defaultdict(list)
    for words in (one for one in ax.texts if one.get_gid() == IN_A_CELL):
        rows[words.get_position()[1]].append(words)
    room = 0.95 * ax.bbox.width / np.ptp(ax.get_xlim())
    for row in rows.values():
        for rotation, gap in product((0, 90), " \n"):
            for words in row:
                words.set(rotation=rotation, text=gap.join(words.get_text().split()), linespacing=1)
            width, height = np.max([words.get_window_extent().size for words in row], axis=0)
            if width <= room:
                break
        else:
            raise DoesNotFit("its cells would be too narrow for their text")
        yield height / ax.figure.dpi + AIR
