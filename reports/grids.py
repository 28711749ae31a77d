"""Heat maps, and the text in a grid's cells."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from icl_lens.reports.names import INK

R2_COLOURS, SIGNED_COLOURS = "mako_r", "vlag"
MOST_ANNOTATED = 130
IN_A_CELL = "in a cell"
"""The gid of text that may be broken or turned where its cell of a grid is too small."""


def heat(ax: Axes, grid: pd.DataFrame, norm: Normalize, colours: Any, words: Any = True) -> None:
    """Draws a heat map whose first row is at the bottom, and whose cells are 1 wide from 0.

    `words` is each cell's text, or whether to write its number if the map is small enough.
    """
    values = grid.astype(float).to_numpy()
    mesh = ax.pcolormesh(np.ma.masked_invalid(values), cmap=colours, norm=norm)
    if words is True and grid.size <= MOST_ANNOTATED:
        words = grid.map("{:.2f}".format)
    for (row, column), value in np.ndenumerate(values) if not isinstance(words, bool) else ():
        if not np.isnan(value):
            is_dark = np.dot(mesh.to_rgba(value)[:3], (0.3, 0.6, 0.1)) < 0.5
            write(ax, column + 0.5, row + 0.5, words.iloc[row, column], is_dark)
    for axis, names, most in ((ax.xaxis, grid.columns, 34), (ax.yaxis, grid.index, 17)):
        kept = thinned(names, -(-len(names) // most) if is_a_sequence(names) else 1)
        axis.set_ticks(np.add(kept, 0.5), names[kept])
        axis.set_label_text(names.name or "")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, bottom=False, left=False)


def is_a_sequence(names: Iterable[object]) -> bool:
    """Returns whether they are numbers or tokens, so that a reader can fill in any left out."""
    return all(re.fullmatch(r"[xyH]?[0-9]+", str(name)) for name in names)


def thinned(names: Sequence[object], every: int) -> list[int]:
    """Returns the indices of ticks that are `every` apart. Where x and y tokens take turns, they
    are an odd number apart and end at the query, so that both kinds are named."""
    if [str(name)[0] for name in names[:2]] == ["x", "y"]:
        return list(range(len(names) - 1, -1, -(every | 1)))[::-1]
    return list(range(0, len(names), every))


def write(ax: Axes, x: float, y: float, words: object, is_dark: bool, size: float = 7) -> None:
    """Writes in the middle of a grid's cell."""
    style: Any = {"ha": "center", "va": "center", "color": "white" if is_dark else INK}
    ax.text(x, y, str(words), size=size, gid=IN_A_CELL, in_layout=False, **style)
