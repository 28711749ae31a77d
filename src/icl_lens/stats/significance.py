"""When a difference counts: it must clear a margin, and its interval, allowing for many tests."""

from statistics import NormalDist
from typing import Any

ALPHA = 0.05
Z_95 = NormalDist().inv_cdf(0.975)


def threshold(n_tests: int) -> float:
    """Returns the standard errors to clear, so that `n_tests` err together with a chance of at
    most ALPHA (Bonferroni)."""
    return NormalDist().inv_cdf(1 - ALPHA / max(1, n_tests))


def standard_error(rows: Any, prefix: str = "") -> Any:
    """Returns the standard error behind the 95% interval `{prefix}low` to `{prefix}high`."""
    return (rows[f"{prefix}high"] - rows[f"{prefix}low"]) / (2 * Z_95)


def error_below(rows: Any, name: str, prefix: str = "") -> Any:
    """Like `standard_error`, from the interval's lower arm alone. Only that arm says whether a
    skewed value is above 0."""
    return (rows[name] - rows[f"{prefix}low"]) / Z_95


def at_most(row: Any, name: str, z: float) -> float:
    """Returns the value `name` plus z standard errors, by the upper arm of its 95% interval. For
    skewed values that is the longer arm."""
    return float(row[name] + z * (row["high"] - row[name]) / Z_95)


def clears(gap: Any, error: Any, margin: float, z: float) -> Any:
    """Returns whether `gap` exceeds both `margin` and `z` times its standard `error`.

    Where a gap was not paired, the sum of both sides' errors bounds its own.
    """
    return (gap > margin) & (gap > z * error)


def share_interval(hits: int, n: int) -> dict[str, float]:
    """Returns hits / n as `value`, and its exact 95% interval (Clopper–Pearson)."""
    from scipy.stats import binomtest  # slow to import, and few commands need it

    low, high = binomtest(int(hits), n).proportion_ci()
    return {"value": hits / n, "low": low, "high": high}
