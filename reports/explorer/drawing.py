"""Plotly figures as plain dictionaries, which cost nothing to build, and what a view returns."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import seaborn as sns
from matplotlib.colors import to_hex
from torch import Tensor

from icl_lens.reports.figures.canvas import R2_COLOURS, SIGNED_COLOURS
from icl_lens.reports.names import VERMILION, colour, label

Json = dict[str, Any]

RISING, SIGNED = (
    [[i / 16, to_hex(sns.color_palette(name, as_cmap=True)(i / 16))] for i in range(17)]
    for name in (R2_COLOURS, SIGNED_COLOURS)
)
RISING[0][1] = "#f7fcf9"  # paler still, since most attention weights are zero


@dataclass(frozen=True)
class View:
    how_to_read: str
    figures: list[Json] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    """Follows the lines that make `model`, `x` and `y`."""
    headline: str = ""


def safe(name: str) -> str:
    """Plotly reads some HTML in its labels."""
    return html.escape(label(name), quote=False)


def plain(values: Tensor | Sequence[float]) -> Any:
    """Lists for JSON, with a gap for each NaN."""
    items = values.tolist() if isinstance(values, Tensor) else values
    return [plain(v) if isinstance(v, list) else v if math.isfinite(v) else None for v in items]


def figure(
    title: str,
    traces: list[Json],
    x: str,
    y: str,
    height: int = 300,
    selects: str = "",
    **layout: Any,
) -> Json:
    """`selects` says what a click's x and y choose, as in `token layer`."""
    axis = {"automargin": True, "zeroline": False, "gridcolor": "#eee"}
    layout["xaxis"] = {**axis, "title": {"text": x}, **layout.get("xaxis", {})}
    layout["yaxis"] = {**axis, "title": {"text": y}, **layout.get("yaxis", {})}
    frame = {
        "title": {"text": title, "x": 0.01, "xref": "container", "font": {"size": 14}},
        "height": height,
        "margin": {"l": 55, "r": 15, "t": 36, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 11},
        "meta": selects,
    }
    return {"data": traces, "layout": frame | layout}


def line(
    name: str, x: Sequence[Any], y: Tensor | Sequence[float], shade: str = "", **style: Any
) -> Json:
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": safe(name),
        "x": list(x),
        "y": plain(y),
        "line": {"color": shade or colour(name), "width": 2.5 if name == "model" else 1.3},
        "marker": {"size": 5},
        "yhoverformat": ".5f",
    } | style


def heat(z: Tensor, x: Sequence[Any], y: Sequence[Any], signed: bool = False, **style: Any) -> Json:
    scale = {"colorscale": SIGNED, "zmid": 0} if signed else {"colorscale": RISING}
    cells = {"type": "heatmap", "z": plain(z), "x": list(x), "y": list(y), **scale}
    hover = "%{x}, %{y}: %{z:.5g}<extra></extra>"
    return cells | {"hovertemplate": hover, "colorbar": {"thickness": 10}} | style


def outline(x: float | None, y: float | None, rows: int = 1) -> Json:
    """A frame around the selected cell, column or rows. Categories count from 0."""
    shape: Json = {"type": "rect", "line": {"color": VERMILION, "width": 1.5}}
    for axis, at, size in (("x", x, 1), ("y", y, rows)):
        whole = {f"{axis}ref": f"{axis} domain", f"{axis}0": 0, f"{axis}1": 1}
        shape |= whole if at is None else {f"{axis}0": at - 0.5, f"{axis}1": at - 0.5 + size}
    return shape


def highlight(x: float) -> Json:
    """A pale column behind a line plot."""
    return outline(x, None) | {"line": {"width": 0}, "fillcolor": "#fdeee0", "layer": "below"}
