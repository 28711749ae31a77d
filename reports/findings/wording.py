"""A finding, and how its numbers are written."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    claim: str
    evidence: str
    limit: str = ""
    """What the evidence does not show."""

    def __str__(self) -> str:
        return " ".join(part for part in (self.claim, self.evidence, self.limit) if part)


def small(value: float) -> str:
    """An error or a distance, to two significant digits."""
    return "below 0.00001" if value < 1e-5 else f"{float(f'{value:.2g}'):f}".rstrip("0").rstrip(".")


def fixed(value: float) -> str:
    return f"{round(value, 2) + 0.0:.2f}"


def with_interval(row: Any, column: str) -> str:
    """A row's value with its 95% interval."""
    write = small if column == "value" else fixed
    if column == "value" and row["low"] < 1e-5:
        return write(row[column])
    return f"{write(row[column])} [{write(row['low'])}, {write(row['high'])}]"
