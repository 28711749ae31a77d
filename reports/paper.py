"""A figure, or one panel of it, at a paper's width or in a user's own axes."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from icl_lens.errors import InputError, in_range
from icl_lens.reports.canvas import Chart, Plot, Sheet, legend_below, legend_entries, theme
from icl_lens.reports.fitting import DoesNotFit, fit, fit_panel

WIDTHS = {"column": 3.25, "page": 6.75}
WIDER: tuple[str | float, ...] = (*WIDTHS, 8, 10, 14, 20)
"""The widths that are tried for a figure that does not fit."""


def inches(width: str | float) -> float:
    try:
        size = WIDTHS.get(str(width).strip().lower()) or float(width)
    except ValueError:
        size = 0
    if not 2 <= size <= 20:
        raise InputError(f"The width must be column, page, or from 2 to 20 inches; got '{width}'.")
    return size


def titles(chart: Chart) -> list[str]:
    """Returns what each panel shows."""
    axes = _whole(chart, 6, is_for_one=True)[1].values()
    return [ax.get_title() or ax.get_ylabel() or ax.get_xlabel() for ax in axes]


def at_width(chart: Chart, width: float) -> Plot:
    return _fitted(lambda size: _whole(chart, size)[0], chart.name, width, "draw one panel")


def one_panel(chart: Chart, number: int | None, width: float, ax: Axes | None = None) -> Any:
    """Draws a panel, counted from 1, with the limits and labels that it has among the others.

    Returns a new figure, or that of `ax`.
    """
    drawn = _whole(chart, width, is_for_one=True)[1]
    if number is None and len(drawn) > 1:
        raise InputError(f"'{chart.name}' has {len(drawn)} panels. Choose one, from 1, by panel=.")
    [number] = in_range("panel", [1 if number is None else number], 1, len(drawn))
    draw = partial(_draw_panel, chart, *list(drawn.items())[number - 1])

    def alone(size: float) -> Plot:
        figure = Plot(figsize=(size, min(0.72 * size, 3.2)), layout="constrained")
        draw(figure.add_subplot(), size)
        return legend_below(figure)

    if ax is None:
        return _fitted(alone, chart.name, width, "print its table")
    with theme(for_paper=True):
        draw(ax, width)
        try:
            if fit_panel(ax) * ax.figure.dpi > ax.bbox.height:
                raise DoesNotFit("it would be too low to read")
        except DoesNotFit as reason:
            warnings.warn(f"In axes of this size, {reason}. Make them larger.", stacklevel=3)
        _legend_under(ax)
    return ax.get_figure()


def _draw_panel(chart: Chart, index: int, original: Axes, ax: Axes, width: float) -> None:
    chart.draw(Sheet(width, {index: ax}))
    for name in ("xscale", "yscale"):
        if (scale := getattr(original, f"get_{name}")()) == "log":
            ax.set(**{name: scale})
    ax.set(xlim=original.get_xlim(), xlabel=original.get_xlabel())
    ax.set(ylim=original.get_ylim(), ylabel=original.get_ylabel())


def _legend_under(ax: Axes) -> None:
    """Sets the key below a user's axes. Unless their figure lays itself out, the axes give up the
    room for it."""
    if not (entries := legend_entries([ax])):
        return
    figure: Any = ax.get_figure()
    labels = ax.xaxis.get_tightbbox() or ax.bbox
    drop = ScaledTranslation(0, (labels.y0 - ax.bbox.y0) / figure.dpi, figure.dpi_scale_trans)
    place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "columnspacing": 1}
    for columns in range(len(entries), 0, -1):
        legend = ax.legend(
            entries.values(), entries, ncols=columns, bbox_transform=ax.transAxes + drop, **place
        )
        if (size := legend.get_window_extent()).width <= ax.bbox.width:
            break
    if figure.get_layout_engine() is None:
        box = ax.get_position()
        share = min(0.5, (labels.y0 - size.y0) / ax.bbox.height)
        ax.set_position((box.x0, box.y0 + share * box.height, box.width, (1 - share) * box.height))
        ax.set_in_layout(True)  # set_position takes it out, and `tight_layout` may yet be called


def _fitted(draw: Callable[[float], Plot], name: str, width: float, otherwise: str) -> Plot:
    """Returns the figure at `width`, or raises with the next width at which it loses nothing."""

    def attempt(size: float) -> Plot | DoesNotFit:
        with theme(for_paper=True), warnings.catch_warnings():
            warnings.filterwarnings("error", "constrained_layout not applied")
            try:
                return fit(draw(size))
            except UserWarning:
                return DoesNotFit("its labels would leave no room for its panels")
            except DoesNotFit as reason:
                return reason

    if isinstance(outcome := attempt(width), Plot):
        return outcome
    wider = (one for one in WIDER if inches(one) > width)
    works = next((one for one in wider if isinstance(attempt(inches(one)), Plot)), None)
    advice = (
        f"Use the width {works}, or {otherwise}" if works else f"No width works, so {otherwise}"
    )
    raise InputError(f"'{name}' does not fit a width of {width:g} inches: {outcome}. {advice}.")


def _whole(
    chart: Chart, width: float | None = None, is_for_one: bool = False
) -> tuple[Plot, dict[int, Axes]]:
    """Returns the figure and its panels, each with the labels that its row and column share."""
    figure = chart.draw(sheet := Sheet(width))
    for (row, column), ax in np.ndenumerate(sheet.grid):
        if width and ax.axison:
            below = (other.get_xlabel() for other in sheet.grid[row:, column])
            if is_for_one or sheet.grid.shape[1] > 1:  # a single column stays as it is
                ax.set_xlabel(next(filter(None, below), ""))
            ax.tick_params(labelbottom=True)
            if is_for_one or ax.get_subplotspec().is_first_col():
                ax.set_ylabel(ax.get_ylabel() or sheet.grid[row, 0].get_ylabel())
    every = enumerate(dict.fromkeys(sheet.grid.flat))
    return figure, {index: ax for index, ax in every if ax.axison}
