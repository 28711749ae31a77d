"""Plotly figures as plain dictionaries, which cost nothing to build, and what a view returns."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.reports.names import VERMILION, colour, label
from icl_lens.tasks.target import Target

Json = dict[str, Any]

# Close to the report's colour maps. Importing seaborn for them would delay the first page.
RISING, SIGNED = (
    [[i / (len(shades) - 1), shade] for i, shade in enumerate(shades)]
    for shades in (
        ["#f7fcf9", "#8bdab2", "#40b7ad", "#348fa7", "#37659e", "#413d7b", "#2e1e3c", "#0b0405"],
        ["#2369bd", "#9baecb", "#faf5f5", "#d39794", "#a9373b"],
    )
)

UNMEASURED = {"ticklabeloverflow": "allow"}
"""Otherwise the browser lays the page out again for each axis, to see if its labels fit."""


@dataclass(frozen=True)
class View:
    how_to_read: str
    figures: list[Json] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    """Python that prints all that it draws, to follow the lines that make the prompt."""
    headline: str = ""
    above: Sequence[Any] = ()
    """Parts of the page that open the view, and do not depend on the prompt."""


def cause(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"That failed with {error!r}."


def number(value: Tensor | float, style: str = ".4f") -> str:
    return format(float(value), style) if math.isfinite(value) else "an overflow"


def values_of(target: Target) -> str:
    """Returns what a target's numbers are."""
    return f"the logarithm of the {target.name}" if target.is_logarithm else label(target.name)


def printed(*names: str) -> list[str]:
    """Returns Python that prints each of some expressions after its name."""
    return [f"print({name!r}, {name})" for name in names]


def safe(name: str) -> str:
    """Returns a name's label with HTML escaped, since Plotly would interpret it."""
    return html.escape(label(name), quote=False)


def plain(values: Tensor | Sequence[float]) -> Any:
    """Returns lists for JSON, with None in place of NaN and infinity."""
    if isinstance(values, Tensor) and values.isfinite().all():
        return values.tolist()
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
    """Returns a figure. `selects` says what a click's x and y choose, as in `token layer`."""
    is_map = traces[0]["type"] == "heatmap"
    right = 75 if is_map else 150  # for a colour bar, or a legend
    axis = {"zeroline": False, "showgrid": not is_map, "gridcolor": "#eee", **UNMEASURED}
    is_short = x.startswith(("layer", "example")) and len(traces[0].get("x", ())) <= 20
    ticks = {"dtick": 1} if is_short else {"nticks": 36}  # no half layers
    layout["xaxis"] = {**axis, **ticks, "title": {"text": x}, **layout.get("xaxis", {})}
    layout["yaxis"] = {**axis, "title": {"text": y}, **layout.get("yaxis", {})}
    frame = {
        "title": {"text": title, "x": 0.01, "xref": "container", "font": {"size": 14}},
        "height": height,
        # Margins that fit themselves to the labels would draw every figure twice.
        "margin": {"l": 70, "r": right, "t": 36, "b": 52, "autoexpand": False},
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


def bar(name: str, x: Sequence[str], y: Tensor, shade: str) -> Json:
    return {"type": "bar", "name": name, "x": list(x), "y": plain(y), "marker": {"color": shade}}


def heat(z: Tensor, x: Sequence[Any], y: Sequence[Any], signed: bool = False, **style: Any) -> Json:
    scale = {"colorscale": SIGNED, "zmid": 0} if signed else {"colorscale": RISING}
    cells = {"type": "heatmap", "z": plain(z), "x": list(x), "y": list(y), **scale}
    hover = "%{x}, %{y}: %{z:.5g}<extra></extra>"
    return cells | {"hovertemplate": hover, "colorbar": {"thickness": 10}} | style


def outline(x: float | None, y: float | None, rows: int = 1) -> Json:
    """Returns a frame around the selected cell, column or rows. Categories count from 0."""
    shape: Json = {"type": "rect", "line": {"color": VERMILION, "width": 1.5}}
    for axis, at, size in (("x", x, 1), ("y", y, rows)):
        whole = {f"{axis}ref": f"{axis} domain", f"{axis}0": 0, f"{axis}1": 1}
        shape |= whole if at is None else {f"{axis}0": at - 0.5, f"{axis}1": at - 0.5 + size}
    return shape


def highlight(x: float) -> Json:
    """Returns a pale column behind a line plot."""
    return outline(x, None) | {"line": {"width": 0}, "fillcolor": "#fdeee0", "layer": "below"}
