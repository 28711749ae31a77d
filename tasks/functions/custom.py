"""A task that a user's own function defines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.seeds import seeded
from icl_lens.tasks.hyperparameters import Hyperparameter
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references import solvers
from icl_lens.tasks.request import Makers, Request
from icl_lens.tasks.target import Target
from icl_lens.tasks.task import Task
from icl_lens.user_code import Named, UserFunction, relative_to, user_function, without_home

CLEAN = "clean"
"""Among the function's hidden values, this key holds the labels before its noise."""
N_TRIAL = 32


class Custom(Task):
    """A user's `function(x, generator)`, which draws a function for each prompt and returns y.

    It may return `(y, hidden)`, where `hidden` maps names to each prompt's hidden values. A stored
    task only names its function. Nothing runs until `bind` is given the function.
    """

    description = "the function {function}"
    suits_solvers = True
    knows_clean_labels = False

    kind: Literal["custom"] = "custom"
    function: str
    _bound: UserFunction | None = PrivateAttr(default=None)

    def bind(self, function: Named) -> Self:
        bound = self.model_copy()
        bound._bound = user_function(function)
        return bound

    def for_training(self, recipe: Path) -> Self:
        """Asking to train a recipe is asking to run its task, so this binds the function."""
        bound = self.bind(relative_to(recipe.parent, self.function))
        return bound.model_copy(update={"function": without_home(self.function)})

    @property
    def ols_is_exact(self) -> bool:
        """Only a trial can tell whether a user's function is linear."""
        trial = self.sample(8, 2 * self.n_dims + 2, seeded(0, "linearity"))
        fitted = solvers.answers_of(solvers.ols(trial.x, trial.y), trial.x)
        return bool((fitted - trial.y).norm() <= 1e-4 * trial.y.norm())

    @property
    def code_digest(self) -> str:
        return (self._bound.digest if self._bound else "") + super().code_digest

    def _trial(self) -> dict[str, Tensor]:
        """Returns the hidden values of a few prompts, or none if the function may not be run."""
        if self._bound is None or (self.inputs and self._inputs is None):
            return {}
        generator = seeded(0, "hidden values")
        return self._drawn(self.draw_x(N_TRIAL, 2 * self.n_dims + 2, generator), generator)[1]

    @property
    def _varying_numbers(self) -> list[str]:
        single = {name: one for name, one in self._trial().items() if one.numel() == N_TRIAL}
        return [name for name, one in single.items() if one.max() > one.min()]

    @property
    def returns_clean_labels(self) -> bool:
        return CLEAN in self._trial()

    @property
    def hidden_targets(self) -> Makers[Target]:
        return {name: _hidden_value for name in self._trial() if name != CLEAN}

    @property
    def default_targets(self) -> list[str]:
        return [*self._varying_numbers, *super().default_targets]

    @property
    def hyperparameters(self) -> dict[str, Hyperparameter]:
        """We know what a hidden value implies only if the function has an attribute `answer`."""
        if self._bound is None or not hasattr(self._bound.function, "answer"):
            return {}
        name, solve = f"{self._bound.name}.answer", self._bound.function.answer
        answer = replace(self._bound, name=name, function=solve)
        return {key: _Returned(self, key, answer) for key in self._varying_numbers}

    def _drawn(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        if (function := self._bound) is None:
            raise InputError(
                f"This model's task is the function {self.function}, and loading a model runs no "
                "code. If you trust it, name it: --task FILE.py:NAME, or task=… in Python."
            )
        result = function.seeded_by(generator, x)
        y, given = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(given, Mapping):
            raise InputError(
                f"'{function.name}' must return y, or y and a dict of hidden values, got y and "
                f"{type(given).__name__}."
            )
        hidden = {}
        for key, value in given.items():
            if not (isinstance(key, str) and key.isidentifier()) or key.lower() in hidden:
                raise InputError(
                    f"'{function.name}' has a hidden value called {key!r}. Each needs a name of "
                    "its own, made of letters, digits and underscores."
                )
            shape: list[Any] = [len(x), *[None] * (getattr(value, "ndim", 1) - 1)]
            shape = list(x.shape[:2]) if key.lower() == CLEAN else shape
            named = replace(function, name=f"{function.name}, for its hidden value {key}")
            hidden[key.lower()] = named.checked(value, shape).float()
        if "noise" in hidden and self.has_mixed_noise:
            raise InputError(
                f"'{function.name}' has a hidden value called 'noise', and the task draws a noise "
                "of its own from a list. Give that value another name."
            )
        return function.checked(y, x.shape[:2]).float(), hidden

    def evaluate(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        y, hidden = self._drawn(x, generator)
        return hidden.pop(CLEAN, y), hidden

    def label(self, x: Tensor, generator: torch.Generator) -> Prompts:
        y, hidden = self._drawn(x, generator)
        clean, noisier = hidden.pop(CLEAN, y), self.noisy(Prompts(x, y, y), generator)
        return Prompts(x, noisier.y, clean, {**noisier.latents, **hidden})


def _hidden_value(task: Task, request: Request) -> Target:
    name = request.name
    return Target(name, lambda c: c.latents[name], is_latent=True, settles_answer=False)


@dataclass(frozen=True)
class _Returned(Hyperparameter):
    """A number that the function returns. Its extremes are the lowest and the highest third."""

    task: Task
    key: str
    solve: UserFunction

    def extremes(self, n: int, n_points: int, generator: torch.Generator) -> dict[str, Prompts]:
        drawn = self.task.sample(3 * n, n_points, generator)
        order = drawn.latents[self.key].flatten().argsort(stable=True)
        ends = order[:n].sort().values, order[-n:].sort().values
        return {"low": drawn[ends[0]], "high": drawn[ends[1]]}

    def answer(self, asked: Prompts, value: str, having: Prompts) -> Tensor:
        hidden = {**asked.latents, self.key: having.latents[self.key]}
        x, y, k = asked.x.double(), asked.y.double(), asked.k
        given = {name: one.to(torch.float64, copy=True) for name, one in hidden.items()}
        return self.solve.checked(self.solve(x[:, :k], y[:, :k], x[:, k:], given), (len(x), 1))[
            :, 0
        ]
