"""How a finding's numbers are written. Bounds and intervals are only rounded outward."""

from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

import pandas as pd

from icl_lens.reports.names import layer_span, listing

MOST_NAMED = 4
DOWN, NEAREST, UP = ROUND_FLOOR, ROUND_HALF_EVEN, ROUND_CEILING


def _exact(value: float) -> Decimal:
    """Rounds to 7 digits, so that float32's last digits cannot push a bound outward."""
    return Decimal(f"{value:.7g}")


def small(value: float, rounding: str = NEAREST) -> str:
    """Writes an error or a distance, to two significant digits."""
    if value < 1e-5:
        return "0.00001" if rounding == UP else "below 0.00001"
    return f"{Context(2, rounding).plus(_exact(value)).normalize():f}"


def fixed(value: float, rounding: str = NEAREST, places: int = 2) -> str:
    if not abs(value) < 1e15:
        return f"{value:.2g}"
    exact = _exact(round(value, 9))
    return f"{exact.quantize(Decimal(1).scaleb(-places), rounding) + 0:f}"


def with_interval(row: Any, column: str) -> str:
    """Writes a row's value with its 95% interval."""
    write = small if column == "value" else fixed
    if column == "value" and row["low"] < 1e-5:
        return write(row[column])
    return f"{write(row[column])} [{write(row['low'], DOWN)}, {write(row['high'], UP)}]"


def span(values: pd.Series, write: Callable[[float], str] = fixed) -> str:
    """Writes the least and the greatest of some values, or one if they are written alike."""
    return " to ".join(dict.fromkeys([write(values.min()), write(values.max())]))


def significant(value: float, digits: int, rounding: str) -> float:
    return float(Context(digits, rounding).plus(_exact(value)))


def precise(value: float, low: float, high: float, digits: int = 3) -> str:
    """Writes a value of any sign and size with its interval, to so many significant digits."""
    parts = zip((value, low, high), (NEAREST, DOWN, UP), strict=True)
    rounded = (significant(part, digits, way) for part, way in parts)
    return "{:g} [{:g}, {:g}]".format(*rounded)


def some_of(names: Sequence[str], most: int = MOST_NAMED) -> str:
    """Lists the first few names, and counts the rest."""
    return listing([*names[:most], *([f"{len(names) - most} more"] if len(names) > most else [])])


def where(places: pd.DataFrame) -> str:
    """Returns "layers 1–3 (k = 4 and 8); layer 2 (k = 16)"."""
    ks: dict[str, list[int]] = {}
    for k, rows in places.groupby("k"):
        ks.setdefault(layer_span(rows["layer"]), []).append(k)
    return "; ".join(f"{layers} (k = {listing(values)})" for layers, values in ks.items())
