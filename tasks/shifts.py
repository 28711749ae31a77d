"""Garg et al.'s distribution shifts: prompts unlike those that the model was trained on."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from icl_lens.errors import InputError, unknown
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.request import number_or_nan
from icl_lens.tasks.task import Task

OF_QUERIES = ("random_quadrants", "orthogonal", "overlapping")
OF_POINTS = ("none", *OF_QUERIES, "half_subspace", "skewed")
OF_SETTINGS = {
    "thresholds:zero": ("thresholds", "zero", "trees"),
    "thresholds:normal": ("thresholds", "normal", "trees"),
    "fresh_w": ("fresh_w", True, "linear tasks"),
}
"""Shifts that change one setting of the task: its name, its value, and the tasks that have it."""
SCALED = ("scale_x", "scale_w")
SIZES = ("w", "amplitude")
"""The hidden values that grow with the labels."""


@dataclass(frozen=True)
class Episodes:
    """Prompts, and the query asked after each number of examples."""

    prompts: Prompts
    queries: Float[Tensor, "batch point dim"]
    """Column k follows k examples. Unless the shift changes queries, these are `prompts.x`."""
    truth: Float[Tensor, "batch point"]


@dataclass(frozen=True)
class Shift:
    name: str
    kind: str
    factor: float = 1.0

    def applied_to(self, task: Task) -> Task:
        """Returns the task to draw functions from. Most shifts leave it as it is."""
        if not task.labels_any_x and self.kind not in ("none", *SCALED):
            raise InputError(f"The shift '{self.name}' makes new points, which have no labels.")
        if task.is_classification and self.kind == "scale_w":
            raise InputError(f"The shift '{self.name}' scales the labels, and these must be ±1.")
        if self.name not in OF_SETTINGS:
            return task
        setting, value, owners = OF_SETTINGS[self.name]
        if setting not in type(task).model_fields:
            raise InputError(f"The shift '{self.name}' is for {owners}, not for {task.kind}.")
        return task.model_copy(update={setting: value})

    def top_eigenvalue(self, d: int) -> float:
        """Returns that of E[xxᵀ] in one context. A stable step size shrinks by this factor."""
        return {
            "random_quadrants": 1 + (d - 1) * 2 / math.pi,
            "half_subspace": d / max(1, d // 2),
            "skewed": d / sum(i**-2 for i in range(1, d + 1)),
            "scale_x": self.factor**2,
        }.get(self.kind, 1.0)

    def longest_context(self, d: int, n_points: int) -> int:
        return min(d - 1, n_points - 1) if self.kind == "orthogonal" else n_points - 1

    def sample(self, task: Task, n: int, n_points: int, generator: torch.Generator) -> Episodes:
        if not task.labels_any_x:
            both = task.sample(n, n_points, generator)
            x = queries = self._context(both.x, generator)
        else:
            x = self._context(task.draw_x(n, n_points, generator), generator)
            queries = self._queries(task, x, generator)
            both = task.label(x if queries is x else torch.cat([x, queries], dim=1), generator)
        both = self.scaled(both)
        prompts = Prompts(x, both.y[:, :n_points], both.clean[:, :n_points], both.latents)
        return Episodes(prompts, queries, both.clean[:, -n_points:])

    def scaled(self, prompts: Prompts) -> Prompts:
        factor = self.factor if self.kind == "scale_w" else 1
        clean = prompts.clean * factor
        latents = {n: v * factor if n in SIZES else v for n, v in prompts.latents.items()}
        return Prompts(prompts.x, clean + (prompts.y - prompts.clean), clean, latents)

    def _context(self, x: Tensor, generator: torch.Generator) -> Tensor:
        n, _, d = x.shape
        if self.kind == "scale_x":
            return x * self.factor
        if self.kind == "random_quadrants":
            return x.abs() * torch.randn(n, 1, d, generator=generator).sign()
        if self.kind in ("half_subspace", "skewed"):
            rank = torch.arange(1.0, d + 1)
            variance = rank**-2 if self.kind == "skewed" else (rank <= max(1, d // 2)).float()
            basis: Tensor = torch.linalg.qr(torch.randn(n, d, d, generator=generator)).Q
            return (x * (d * variance / variance.sum()).sqrt()) @ basis.mT
        return x

    def _queries(self, task: Task, x: Tensor, generator: torch.Generator) -> Tensor:
        n, n_points, d = x.shape
        if self.kind == "random_quadrants":
            return task.draw_x(n, n_points, generator)
        if self.kind == "overlapping":
            earlier = (torch.rand(n, n_points, generator=generator) * torch.arange(n_points)).long()
            return x.gather(1, earlier[..., None].expand(-1, -1, d))
        if self.kind == "orthogonal":
            # Column k of Q is the part of point k that is orthogonal to the points before it.
            q, r = torch.linalg.qr(x.mT)
            directions: Tensor = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT
            return directions * x.square().sum(-1, keepdim=True).sqrt()
        return x


class Shifted(Task):
    """A task under a shift, on which probes are scored. Only its last point is a query."""

    kind: str = "shifted"
    base: Task = Field(exclude=True)
    shift: Shift

    @staticmethod
    def of(task: Task, shift: Shift) -> "Shifted":
        return Shifted(n_dims=task.n_dims, base=shift.applied_to(task), shift=shift)

    @property
    def code_digest(self) -> str:
        return self.base.code_digest

    @property
    def has_own_query(self) -> bool:
        return self.shift.kind in OF_QUERIES

    def longest_context(self, n_points: int) -> int:
        return self.shift.longest_context(self.n_dims, n_points)

    def step_size(self, n_context: int) -> float:
        """It must be stable on the unshifted prompts too, since probes are fitted on those."""
        return self.base.step_size(n_context) / max(1, self.shift.top_eigenvalue(self.n_dims))

    def evaluate(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        return self.base.evaluate(x, generator)

    def label(self, x: Tensor, generator: torch.Generator) -> Prompts:
        return self.shift.scaled(self.base.label(x, generator))

    def draw_x(self, n_prompts: int, n_points: int, generator: torch.Generator) -> Tensor:
        return self.sample(n_prompts, n_points, generator).x

    def sample(self, n_prompts: int, n_points: int, generator: torch.Generator) -> Prompts:
        drawn = self.shift.sample(self.base, n_prompts, n_points, generator)
        own = drawn.prompts
        x = torch.cat([own.x[:, :-1], drawn.queries[:, -1:]], dim=1)
        clean = torch.cat([own.clean[:, :-1], drawn.truth[:, -1:]], dim=1)
        return Prompts(x, own.y + (clean - own.clean), clean, own.latents)


def shift(name: str | None) -> Shift:
    name = (name or "none").strip().lower()
    kind, _, argument = name.partition(":")
    if name in (*OF_POINTS, *OF_SETTINGS):
        return Shift(name, name)
    if kind not in SCALED:
        raise unknown("shift", name, [*OF_POINTS, *OF_SETTINGS, *(f"{s}:FACTOR" for s in SCALED)])
    if not 0 < (factor := number_or_nan(argument)) < 1e6:
        raise InputError(f"'{name}' needs a positive factor below 1e6, as in {kind}:2.")
    return Shift(name, kind, factor)
