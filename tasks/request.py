"""A name that a user gives, such as `ridge:0.1`, and how it is looked up in a table."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from icl_lens.errors import InputError

T = TypeVar("T")
Makers: TypeAlias = Mapping[str, Callable[[Any, "Request"], T]]
"""A table of the functions that make a reference or a target from a task and a request. Its keys
are the names as users are shown them: `ols` takes no argument, and `ridge:λ` takes one."""


@dataclass(frozen=True)
class Request:
    """The name of a reference or a target, and the prompts that it is wanted for."""

    name: str
    n_points: int
    step_size: float | None = None
    """For iterative algorithms. By default, the task chooses one that is stable."""
    causal: bool = True
    """Whether a per-token target follows from the earlier examples only, or from all of them."""

    @property
    def argument(self) -> str:
        return self.name.partition(":")[2]

    def maker_in(self, table: Makers[T]) -> Callable[[Any, "Request"], T] | None:
        """Returns the table's entry for this name, or None if it has none."""
        start = self.name.partition(":")[0] + ":"
        with_argument = (make for key, make in table.items() if key.startswith(start))
        return table.get(self.name) or next(with_argument, None)

    def whole_number(self, default: str, low: int, high: int) -> int:
        text = self.argument or default
        if not (text.isdecimal() and low <= int(text) <= high):
            wanted = f"a whole number from {low} to {high:,}"
            raise InputError(f"'{self.name}' needs {wanted} after the colon.")
        return int(text)

    def penalty(self, default: str = "") -> float:
        if not 0 <= (value := number_or_nan(self.argument or default)) < math.inf:
            raise InputError(
                f"'{self.name}' needs a penalty of 0 or more after a colon, as in "
                f"{self.name.partition(':')[0]}:0.1."
            )
        return value

    def length(self) -> float:
        if not 0 < (value := number_or_nan(self.argument)) < math.inf:
            raise InputError(
                f"'{self.name}' needs a length above 0 after a colon, as in "
                f"{self.name.partition(':')[0]}:0.5."
            )
        return value

    def meaningless(self, needed: str) -> InputError:
        return InputError(f"The target '{self.name}' has no meaning here: it needs {needed}.")


def number_or_nan(text: str) -> float:
    """Returns NaN for text that is no number, so that any check of its range refuses it."""
    try:
        return float(text)
    except ValueError:
        return math.nan
