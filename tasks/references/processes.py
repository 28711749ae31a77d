"""Gaussian processes: their kernels, and the exact posterior under a prior over several of them.

All of it works in float64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily, Normal

from icl_lens.tasks.references.solvers import Labels, Points

KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "matern12": lambda r: (-r).exp(),
    "matern32": lambda r: (1 + 3**0.5 * r) * (-(3**0.5) * r).exp(),
    "rbf": lambda r: (-r.square() / 2).exp(),
}
"""The correlation of two values whose points are r lengths apart, from rough to smooth."""
NUGGET = 1e-10
"""This share of a process's variance is drawn afresh at every point. That keeps the covariance of
repeated points invertible where there is no noise, and moves a label by 1e-5 of its size."""
NUMBERS_AT_ONCE = 2**21

Pairwise = Float[Tensor, "batch row column"]


def distances(rows: Points, columns: Points) -> Pairwise:
    """Subtracts the points, since the quicker way, by products, leaves equal points 1e-8 apart."""
    return torch.cdist(rows.double(), columns.double(), compute_mode="donot_use_mm_for_euclid_dist")


def prompts_at_once(n_points: int) -> int:
    return max(1, NUMBERS_AT_ONCE // max(1, n_points) ** 2)


def factor_of(correlation: Pairwise, extra: float | Float[Tensor, "batch 1"]) -> Pairwise:
    """Returns the Cholesky factor, once `extra` and the nugget are added to the diagonal."""
    diagonal = correlation.new_ones(correlation.shape[:2]) * (extra + NUGGET)
    factor: Tensor = torch.linalg.cholesky(correlation + diagonal.diag_embed())
    return factor


@dataclass(frozen=True, order=True)
class Process:
    """One process of a prior. Its kernel is a name in `KERNELS`, or `linear` for products of x."""

    kernel: str
    length: float
    noise_ratio: float
    """The variance of the noise over that of the process."""
    amplitude: float

    def correlation(self, rows: Points, columns: Points) -> Pairwise:
        if self.kernel == "linear":
            return rows.double() @ columns.double().mT
        return KERNELS[self.kernel](distances(rows, columns) / self.length)


def posterior(x: Points, y: Labels, queries: Points, prior: Sequence[Process]) -> Distribution:
    """Returns the distribution of each query's label, noise included, if the examples come from
    one of the equally likely processes in `prior`. It is a mixture with one normal for each."""
    size = prompts_at_once(int((x.shape[1] * (x.shape[1] + queries.shape[1])) ** 0.5))
    chunks = zip(x.split(size), y.split(size), queries.split(size), strict=True)
    parts = zip(*(_given_each(*chunk, sorted(prior)) for chunk in chunks), strict=True)
    evidence, means, variances = (torch.cat(part) for part in parts)
    weights = Categorical(logits=evidence[:, None].expand_as(means), validate_args=False)
    return MixtureSameFamily(weights, Normal(means, variances.sqrt(), validate_args=False), False)


def _given_each(x: Points, y: Labels, queries: Points, prior: Sequence[Process]) -> list[Tensor]:
    """Returns each process's log evidence, means and variances, along the last axis. Processes that
    differ only in their amplitude share one factor."""
    found = []
    for _, group in groupby(prior, lambda one: (one.kernel, one.length, one.noise_ratio)):
        first, *_ = alike = list(group)
        factor = factor_of(first.correlation(x, x), first.noise_ratio)
        known = torch.cat([y.double()[..., None], first.correlation(x, queries)], dim=-1)
        white = torch.linalg.solve_triangular(factor, known, upper=False)
        labels, links = white[..., :1], white[..., 1:]
        each = queries.flatten(0, 1)[:, None]
        own = first.correlation(each, each).view(queries.shape[:2])
        left = (own - links.square().sum(1)).clamp(min=0) + first.noise_ratio + NUGGET
        means, misfit = (labels * links).sum(1), labels.square().sum((1, 2))
        for one in alike:
            volume = (one.amplitude * factor.diagonal(dim1=1, dim2=2)).log().sum(1)
            found.append(
                (-misfit / (2 * one.amplitude**2) - volume, means, one.amplitude**2 * left)
            )
    return [torch.stack(part, dim=-1) for part in zip(*found, strict=True)]


def smoother(x: Points, y: Labels, queries: Points, length: float) -> Float[Tensor, "batch query"]:
    """Returns Nadaraya and Watson's answer: the labels' mean, weighted by an RBF kernel."""
    weights = (-(distances(queries, x) / length).square() / 2).softmax(-1)
    return (weights @ y.double()[..., None])[..., 0]
