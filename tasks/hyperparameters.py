"""Hidden values of a task for which we know the answer that each value implies.

Such a value does not settle the answer, as w does. It says how to answer from the examples, so a
swap of it must expect the receiver's own examples to be solved in the donor's way.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.tasks.prompts import Prompts

if TYPE_CHECKING:
    from icl_lens.tasks.task import Task


class Hyperparameter(ABC):
    @abstractmethod
    def extremes(self, n: int, n_points: int, generator: torch.Generator) -> dict[str, Prompts]:
        """Returns n prompts with a low value and n with a high one, under those values' names."""

    @abstractmethod
    def answer(self, asked: Prompts, value: str, having: Prompts) -> Float[Tensor, " batch"]:
        """Returns the best answer to the last points of `asked`, if they had the value that
        `extremes` calls `value`, and that the prompts `having` have."""


@dataclass(frozen=True)
class Listed(Hyperparameter):
    """A setting of which each prompt draws one value from a list."""

    task: "Task"
    setting: str
    ordered: Sequence[float | str]

    def _tasks(self) -> dict[str, "Task"]:
        ends = self.ordered[0], self.ordered[-1]
        names = (one if isinstance(one, str) else f"{one:g}" for one in ends)
        tasks = (self.task.model_copy(update={self.setting: (one,)}) for one in ends)
        return dict(zip(names, tasks, strict=True))

    def extremes(self, n: int, n_points: int, generator: torch.Generator) -> dict[str, Prompts]:
        """The two sets have the same points, and the same draws of everything else."""
        start = generator.get_state()
        return {
            value: task.sample(n, n_points, generator.set_state(start))
            for value, task in self._tasks().items()
        }

    def answer(self, asked: Prompts, value: str, having: Prompts) -> Tensor:
        x, y, k = asked.x, asked.y, asked.k
        return self._tasks()[value].bayes().answer(x[:, :k], y[:, :k], x[:, k:])[:, 0]
