"""Linear probes on one layer: on each single position, and on the best pooling of a prefix.

For fixed position weights the best probe is a ridge regression. BFGS maximises its R² over those
weights, from even ones and from the best single token. They are few numbers, so they are sought on
only some of the prompts, whose activations must fit in memory. The ridge is then fitted on all.
Validation prompts choose the penalty, and keep the best token if that is better.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from icl_lens.probes.fit.moments import Pooling, Sample, TokenMoments, n_to_search, pooled_grams
from icl_lens.probes.fit.pooling import best_pooling
from icl_lens.probes.fit.readout import Readout, pool, stack_weights
from icl_lens.probes.fit.ridge import solve_ridge
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.activations import Activations
from icl_lens.threads import stop_if_asked

T = TypeVar("T")

TOKEN_SHARE = 0.8
"""The weight that the second start gives to the best single token."""


@dataclass(frozen=True, eq=False)
class Problem:
    """One thing to decode from the first `n_positions` tokens."""

    values: Float[Tensor, "batch output"]
    """In float64 where float32 cannot hold them. Read-outs then have that type too."""
    n_positions: int
    split: Split
    first_position: int = 0
    """The first token that can see all that defines the values."""

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @cached_property
    def mean(self) -> Tensor:
        return self.values[self.split.fit].mean(0)

    @cached_property
    def scale(self) -> Tensor:
        return (self.values[self.split.fit] - self.mean).square().sum(1).mean().sqrt()

    @cached_property
    def standard(self) -> Tensor:
        """The values with mean 0 and total variance 1 on the fitting prompts."""
        return ((self.values - self.mean) / self.scale).float()


@dataclass(frozen=True)
class Fit:
    readout: Readout
    validation_r2: Tensor


def best_of(fits: Sequence[Fit]) -> Fit:
    return fits[int(torch.stack([fit.validation_r2.float() for fit in fits]).argmax())]


def batches(items: Sequence[T], shape: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns groups of equal shape, each of which can be fitted as one batch."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(shape(item), []).append(item)
    return list(groups.values())


class LinearFitter:
    """For each problem, `single` holds a probe on each position of its prefix alone, and `pooled`
    the probe on the best pooling of that prefix."""

    def __init__(self, stream: Activations, problems: Sequence[Problem]) -> None:
        self.stream, self.problems, self.split = stream, problems, problems[0].split
        targets = torch.cat([problem.standard for problem in problems], dim=1)
        self.moments = TokenMoments(stream, targets, self.split)
        self.validation = stream[self.split.validation] - self.moments.mean
        crosses = self.moments.cross.split([p.width for p in problems], dim=-1)
        self._cross = dict(zip(problems, crosses, strict=True))
        self.single = self._fit_tokens()

    def best_token(self, problem: Problem) -> Fit:
        """Returns the best probe on one token, among those that can know the values."""
        return best_of(self.single[problem][problem.first_position :])

    def _fit_tokens(self) -> dict[Problem, list[Fit]]:
        fits: dict[Problem, list[Fit]] = {problem: [] for problem in self.problems}
        tokens = torch.eye(self.stream.shape[1], device=self.validation.device)
        for position in range(max(problem.n_positions for problem in self.problems)):
            stop_if_asked()
            here = [problem for problem in self.problems if problem.n_positions > position]
            solutions = solve_ridge(
                self.moments.gram[position],
                torch.cat([self._cross[problem][position] for problem in here], dim=1),
                self.validation[:, position],
                torch.cat([problem.standard[self.split.validation] for problem in here], dim=1),
                [problem.width for problem in here],
            )
            for problem, solution in zip(here, solutions, strict=True):
                s = tokens[position, : problem.n_positions].clone()
                fits[problem].append(self._fit(problem, s, *solution))
        return fits

    def _fit(self, problem: Problem, s: Tensor, weight: Tensor, r2: Tensor) -> Fit:
        centre = s @ self.moments.mean[: len(s)]
        return Fit(Readout(s, centre, weight.to(problem.values) * problem.scale, problem.mean), r2)

    @cached_property
    def pooled(self) -> dict[Problem, Fit]:
        """R² is not concave in s, so s is searched both from even weights and from the best token.
        Validation prompts choose between the better result and that token alone."""
        fits: dict[Problem, Fit] = {}
        for group in batches(self.problems, lambda problem: problem.width):
            tokens = [best_of(self.single[problem]) for problem in group]
            token = stack_weights([fit.readout.position_weights for fit in tokens])
            lengths = [problem.n_positions for problem in group]
            even = stack_weights([token.new_full([n], 1 / n) for n in lengths])
            s = self._search(group, torch.cat([even, even.lerp(token, TOKEN_SHARE)]))
            fitted = self.on_poolings(group, s, self.grams(s))
            fits.update(zip(group, map(best_of, zip(tokens, fitted, strict=True)), strict=True))
        return fits

    def _search(self, problems: Sequence[Problem], starts: Pooling) -> Pooling:
        """Returns each problem's best position weights. `starts` has two rows for each."""
        n_positions, width = starts.shape[1], problems[0].width
        n = n_to_search(self.split.n_fit, n_positions, self.stream.shape[2], width)
        sample = Sample(self.stream, n, n_positions)
        cross = sample.cross(torch.cat([problem.standard[:n] for problem in problems], dim=1))
        s, explained = best_pooling(sample, torch.stack(cross.split(width, dim=2) * 2), starts)
        (first, second), (from_first, from_second) = explained.chunk(2), s.chunk(2)
        return torch.where((first >= second)[:, None], from_first, from_second)

    def grams(self, s: Pooling) -> Float[Tensor, "probe d_model d_model"]:
        return pooled_grams(self.stream, self.moments, self.split, s)

    def on_poolings(self, problems: Sequence[Problem], s: Pooling, grams: Tensor) -> list[Fit]:
        """Returns the best linear probe for each problem, on its row of given position weights."""
        fits, validation = [], pool(s, self.validation)
        for problem, weights, gram, x in zip(problems, s, grams, validation, strict=True):
            weights = pad(weights, (0, problem.n_positions - len(weights)))
            cross = torch.tensordot(weights, self._cross[problem][: len(weights)], dims=1)
            y = problem.standard[self.split.validation]
            [solution] = solve_ridge(gram, cross, x, y, [problem.width])
            fits.append(self._fit(problem, weights, *solution))
        return fits
