"""A reference algorithm: something that answers queries as a model does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.distributions import Distribution

from icl_lens.tasks.references.solvers import Labels, Points, Weights, answers_of


@dataclass(frozen=True)
class Algorithm:
    name: str
    answer: Callable[[Points, Labels, Points], Float[Tensor, "batch query"]]
    """Given the examples' x and y and some queries, it returns a prediction for each query."""
    weights: Callable[[Points, Labels], Weights] | None = None
    """Its estimate of w, if it makes one."""
    code_digest: str = ""
    is_linear: bool = True
    """Whether its answers are those weights times the query."""
    distribution: Callable[[Points, Labels, Points], Distribution] | None = None
    """Its distribution of each query's label, noise included, if it has one."""

    @classmethod
    def bayesian(cls, name: str, posterior: Callable[..., Distribution]) -> Self:
        """Returns the algorithm that answers with the mean of `posterior`."""
        return cls(name, lambda *asked: posterior(*asked).mean, distribution=posterior)

    @classmethod
    def linear(cls, name: str, weights: Callable[[Points, Labels], Weights]) -> Self:
        return cls(name, lambda x, y, queries: answers_of(weights(x, y), queries), weights)

    def predict(self, x: Tensor, y: Tensor) -> Float[Tensor, "batch point"]:
        """Returns the answer at each point, from the examples before it. The first answer is 0."""
        columns = [self.answer(x[:, :k], y[:, :k], x[:, k : k + 1]) for k in range(1, x.shape[1])]
        return torch.cat([torch.zeros_like(y[:, :1], dtype=torch.float64), *columns], dim=1)
