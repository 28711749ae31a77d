"""Draws from Gaussian processes."""

from functools import partial
from itertools import product
from statistics import fmean, median_low
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from icl_lens.tasks.hyperparameters import Hyperparameter, Listed
from icl_lens.tasks.prompts import Prompts, in_chunks
from icl_lens.tasks.references import processes
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.references.processes import KERNELS, Process
from icl_lens.tasks.request import Makers, Request
from icl_lens.tasks.target import Target
from icl_lens.tasks.task import Task

MOST_PROCESSES = 1000
SETTINGS = ("kernel", "length", "amplitude")
Size = Annotated[float, Field(gt=0, lt=1e12)]


def _fixed_length(task: "GaussianProcess", request: Request) -> Algorithm:
    fixed = task.model_copy(update={"length": (request.length(),)})
    return Algorithm.bayesian(request.name, partial(processes.posterior, prior=fixed.prior))


def _drawn(task: "GaussianProcess", request: Request) -> Target:
    """A length or an amplitude is decoded as its logarithm, and a kernel as 1 among zeros."""
    name = request.name
    if name not in task.varying:
        raise request.meaningless(f"a task whose {name} differs between prompts")

    def of_context(context: Prompts) -> Tensor:
        value = context.latents[name]
        return torch.eye(len(KERNELS)).to(context.x)[value] if name == "kernel" else value.log()

    is_size = name != "kernel"
    return Target(name, of_context, is_latent=True, is_logarithm=is_size, settles_answer=False)


def _dual(task: "GaussianProcess", request: Request) -> Target:
    """K is the covariance of the prompt's own process. A causal token has the last coefficient of
    the examples up to its own."""
    penalty = request.penalty("1")

    def of_chunk(context: Prompts) -> Tensor:
        drawn = task.first_values(len(context)) | dict(context.latents)
        variance = drawn["amplitude"].to(context.x.device).double()[:, None] ** 2
        factor = processes.factor_of(_correlation(context.x, drawn), penalty / variance)
        y = context.y.double()[..., None]
        if not request.causal:
            return torch.cholesky_solve(y, factor)[..., 0] / variance
        surprises: Tensor = torch.linalg.solve_triangular(factor, y, upper=False)[..., 0]
        return surprises / factor.diagonal(dim1=1, dim2=2) / variance

    def of_context(context: Prompts) -> Tensor:
        return torch.cat([of_chunk(context[rows]) for rows in _chunks(context.x)])

    return Target(request.name, of_context, "y_like", "token", is_latent=bool(task.varying))


def _chunks(x: Tensor) -> list[slice]:
    return in_chunks(slice(0, len(x)), processes.prompts_at_once(x.shape[1]))


def _correlation(x: Tensor, drawn: dict[str, Tensor]) -> Tensor:
    """Returns the correlation of each prompt's points, under its own kernel and length."""
    apart = processes.distances(x, x) / drawn["length"].to(x.device)[:, None, None]
    for index, kernel in enumerate(KERNELS.values()):
        has_it = drawn["kernel"].to(x.device) == index
        apart[has_it] = kernel(apart[has_it])
    return apart


class GaussianProcess(Task):
    """A process of mean 0. Each prompt draws one value from each setting's list."""

    description = "a Gaussian process (kernel {kernel}; length {length}; amplitude {amplitude})"
    own_references: ClassVar[Makers[Algorithm]] = {"gp:LENGTH": _fixed_length}
    own_targets: ClassVar[Makers[Target]] = {**dict.fromkeys(SETTINGS, _drawn), "dual:λ": _dual}
    is_symmetric = True

    kind: Literal["gp"] = "gp"
    kernel: tuple[Literal["rbf", "matern12", "matern32"], ...] = Field(("rbf",), min_length=1)
    length: tuple[Size, ...] = Field(default=(1.0,), min_length=1)
    amplitude: tuple[Size, ...] = Field(default=(1.0,), min_length=1)
    """The standard deviation of a clean label."""

    @field_validator(*SETTINGS, mode="before")
    @classmethod
    def _one_or_several(cls, values: Any) -> Any:
        return (values,) if isinstance(values, int | float | str) else values

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        n = len(self.kernel) * len(self.length) * len(self.amplitude) * len(self.noise)
        if n > MOST_PROCESSES:
            raise ValueError(
                f"its lists make {n:,} processes, and the posterior is summed over at most "
                f"{MOST_PROCESSES:,}. Shorten them"
            )
        return self

    @property
    def varying(self) -> list[str]:
        """The settings, besides the noise, that differ between prompts."""
        return [name for name in SETTINGS if len(set(getattr(self, name))) > 1]

    @property
    def prior(self) -> list[Process]:
        every = product(self.kernel, self.length, self.amplitude, self.noise)
        return [Process(name, length, (s / size) ** 2, size) for name, length, size, s in every]

    @property
    def plain_scale(self) -> float:
        return fmean(size**2 for size in self.amplitude)

    def bayes(self) -> Algorithm:
        return Algorithm.bayesian("bayes", partial(processes.posterior, prior=self.prior))

    @property
    def hyperparameters(self) -> dict[str, Hyperparameter]:
        ordered: dict[str, Any] = {name: sorted(getattr(self, name)) for name in self.varying}
        own = {name: Listed(self, name, values) for name, values in ordered.items()}
        return {**own, **super().hyperparameters}

    @property
    def default_references(self) -> list[str]:
        middle = median_low(self.length)
        lengths = sorted({min(self.length), middle, max(self.length)})
        fixed = [f"gp:{length:g}" for length in lengths] if len(lengths) > 1 else []
        return ["bayes", *fixed, f"smoother:{middle / 2:g}", "ridge:1", "knn:3", "zero"]

    @property
    def default_targets(self) -> list[str]:
        shapes = [name for name in ("length", "kernel") if name in self.varying]
        return [*shapes, *(["noise_level"] if self.has_mixed_noise else []), "variance"]

    def _choices(self) -> dict[str, Tensor]:
        kernels = torch.tensor([list(KERNELS).index(name) for name in self.kernel])
        sizes = {n: torch.tensor(getattr(self, n), dtype=torch.float64) for n in SETTINGS[1:]}
        return {"kernel": kernels, **sizes}

    def first_values(self, n_prompts: int) -> dict[str, Tensor]:
        """Returns the hidden values of prompts that have the first of every list."""
        return {name: values[0].expand(n_prompts) for name, values in self._choices().items()}

    def evaluate(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        drawn = {
            name: values[torch.randint(len(values), (len(x),), generator=generator)]
            for name, values in self._choices().items()
        }
        values = torch.randn(x.shape[:2], generator=generator)
        for rows in _chunks(x):
            correlation = _correlation(x[rows], {name: one[rows] for name, one in drawn.items()})
            mixed = processes.factor_of(correlation, 0) @ values[rows, :, None].double()
            values[rows] = (mixed[..., 0] * drawn["amplitude"][rows, None]).float()
        return values, drawn
