"""Tasks whose labels follow w·x: regression with several priors on w, and classification."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal, Self

import torch
from jaxtyping import Float
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from icl_lens.config import unset
from icl_lens.errors import InputError
from icl_lens.seeds import seeded
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references import solvers
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.references.processes import Process, posterior
from icl_lens.tasks.request import Makers
from icl_lens.tasks.target import Target
from icl_lens.tasks.task import SIMPLE_REFERENCES, Task

_TRUE_WEIGHTS = Target("w", lambda c: c.latents["w"], "w_like", is_weights=True, is_latent=True)


class LinearFamily(Task):
    """y = w·x, for some distribution of w."""

    description = "a linear function"
    own_references: ClassVar[Makers[Algorithm]] = {"dmmse": lambda task, _: task.dmmse("dmmse")}
    own_targets: ClassVar[Makers[Target]] = {"w": lambda *_: _TRUE_WEIGHTS}
    suits_solvers = is_symmetric = True
    is_linear = True
    grows_with_x = True
    regularised_reference: ClassVar[str] = "ridge:0.1"
    """The default reference beside OLS, where no ridge is known to be best."""

    pool: int | None = Field(default=None, ge=1, le=2**20, exclude_if=unset)
    """If set, each prompt picks one of this many fixed weight vectors, as in Raventós et al."""
    fresh_w: bool | None = Field(default=None, exclude_if=unset)
    """Draw w afresh, although there is a pool. `dmmse` still knows only the pool."""

    @property
    def is_pooled(self) -> bool:
        return bool(self.pool and not self.fresh_w)

    def pool_weights(self) -> Float[Tensor, "pool dim"]:
        """Returns the pool, which is the same for every training seed."""
        return self.weights(self.pool or 0, seeded(0, "pool"))

    @property
    def has_gaussian_weights(self) -> bool:
        return not self.is_pooled

    @property
    def is_solved_by_ridge(self) -> bool:
        return self.is_noisy and self.has_gaussian_weights

    @property
    def weight_variance(self) -> float:
        """τ², the variance of one coordinate of w."""
        return self.plain_scale / self.n_dims

    def best_penalty(self, sigma: float) -> float:
        """Returns λ = σ²/τ². With Gaussian weights and a known σ, that ridge is optimal."""
        return sigma**2 / self.weight_variance

    def weights(self, n_prompts: int, generator: torch.Generator) -> Float[Tensor, "batch dim"]:
        w = torch.randn(n_prompts, self.n_dims, generator=generator)
        return w.mul_(self.weight_variance**0.5)

    @property
    def best_ridges(self) -> list[str]:
        """The name of the best ridge for each of the task's σ above 0."""
        return [f"ridge:{self.best_penalty(s):.4g}" for s in sorted(set(self.noise)) if s]

    def dmmse(self, name: str) -> Algorithm:
        """Returns the posterior mean for w drawn from the pool."""
        if not self.pool:
            raise InputError("'dmmse' needs a task with a `pool` of weight vectors.")
        mean = partial(solvers.dmmse, pool=self.pool_weights(), noise=self.noise)
        return Algorithm.linear(name, mean)

    def bayes(self) -> Algorithm:
        if self.is_pooled:
            return self.dmmse("bayes")
        if not self.has_gaussian_weights:
            return super().bayes()
        mean = partial(solvers.bayes, noise=self.noise, weight_variance=self.weight_variance)
        size = self.weight_variance**0.5
        prior = [Process("linear", 1, (sigma / size) ** 2, size) for sigma in self.noise]
        # Without noise, enough examples leave the label no density.
        distribution = partial(posterior, prior=prior) if min(self.noise) else None
        return replace(Algorithm.linear("bayes", mean), distribution=distribution)

    @property
    def best_reference(self) -> str:
        return "dmmse" if self.is_pooled else super().best_reference

    @property
    def default_references(self) -> list[str]:
        if self.pool:
            return ["dmmse", *self.best_ridges, "ols", "zero"]
        if not self.is_solved_by_ridge:
            return ["ols", self.regularised_reference, *SIMPLE_REFERENCES]
        mixture = ["bayes"] if self.has_mixed_noise else []
        return ["ols", *mixture, *self.best_ridges, *SIMPLE_REFERENCES]

    @property
    def default_targets(self) -> list[str]:
        if self.is_pooled:
            return ["xty", "w_dmmse"]
        if self.is_solved_by_ridge:
            return ["xty", "w_bayes", *(["noise_level"] if self.has_mixed_noise else [])]
        return ["xty", "w_ols"]

    @property
    def known_asymmetry(self) -> str | None:
        return None if self.has_gaussian_weights else "its weights favour some directions"

    def evaluate(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        if self.pool and self.is_pooled:
            w = self.pool_weights()[torch.randint(self.pool, (len(x),), generator=generator)]
        else:
            w = self.weights(len(x), generator)
        return torch.einsum("bpd,bd->bp", x, w), {"w": w}

    def knowable(self, prompts: Prompts) -> Tensor:
        """Returns the posterior mean at every point, for a known σ, from one Cholesky factor."""
        if not self.has_gaussian_weights:
            return prompts.clean
        x, y = prompts.x.double(), prompts.y.double()
        gram = self.weight_variance * x @ x.mT
        own = gram.diagonal(dim1=1, dim2=2)
        rounding = (1e-12 * own.mean(1, keepdim=True)).clamp(min=1e-9)
        own.add_(prompts.latents["noise"][:, None] ** 2 + rounding)
        factor = torch.linalg.cholesky(gram)
        surprises = torch.linalg.solve_triangular(factor, y[..., None], upper=False)
        means: Tensor = factor.tril(-1) @ surprises
        return means[..., 0].float()


class Linear(LinearFamily):
    """y = w·x with w ~ N(0, I)."""

    ols_is_steady = True

    kind: Literal["linear"] = "linear"
    fixed_w: bool = False
    """Make w all ones: Akyürek et al.'s control task, which needs no in-context learning."""

    @property
    def plain_scale(self) -> float:
        return self.n_dims

    @property
    def has_gaussian_weights(self) -> bool:
        return not self.fixed_w and not self.is_pooled

    def weights(self, n_prompts: int, generator: torch.Generator) -> Tensor:
        if self.fixed_w:
            return torch.ones(n_prompts, self.n_dims)
        return super().weights(n_prompts, generator)


class NoisyLinear(LinearFamily):
    """y = w·x + σε with w ~ N(0, I/d), as in Bai et al."""

    kind: Literal["noisy_linear"] = "noisy_linear"
    noise: tuple[NonNegativeFloat, ...] = Field(min_length=1)


class SparseLinear(LinearFamily):
    """As `linear`, with only `sparsity` weights that are not zero."""

    description = "a linear function with {sparsity} weights that are not zero"
    regularised_reference = "lasso:0.01"
    has_gaussian_weights: ClassVar[bool] = False

    kind: Literal["sparse_linear"] = "sparse_linear"
    sparsity: int = Field(default=3, ge=1)

    @property
    def plain_scale(self) -> float:
        return min(self.sparsity, self.n_dims)

    def for_training(self, recipe: Path) -> Self:
        if self.sparsity > self.n_dims:
            cause = f"sparsity = {self.sparsity} exceeds n_dims = {self.n_dims}"
            raise InputError(f"{recipe}: {cause}.")
        return self

    def weights(self, n_prompts: int, generator: torch.Generator) -> Tensor:
        w = torch.randn(n_prompts, self.n_dims, generator=generator)
        rank = torch.rand(n_prompts, self.n_dims, generator=generator).argsort(-1)
        return w * (rank < self.sparsity)


class LinearClassification(Task):
    """y = sign(w·x + σε) with w ~ N(0, I/d). The best answer is then P(y = 1) − P(y = −1)."""

    description = "a linear rule that sorts points into two classes"
    best_without_bayes = "logistic:0.1"
    own_targets: ClassVar[Makers[Target]] = {"w": lambda *_: _TRUE_WEIGHTS}
    default_references: ClassVar = ["logistic:0.1", "lda", "ridge:1", "gd", "knn:3", "zero"]
    default_targets: ClassVar = ["xty", "w_logistic:0.1", "w_lda"]
    suits_solvers = is_symmetric = True
    is_classification = True

    kind: Literal["linear_classification"] = "linear_classification"

    def evaluate(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        w = torch.randn(len(x), self.n_dims, generator=generator) / self.n_dims**0.5
        return torch.einsum("bpd,bd->bp", x, w), {"w": w}

    def label(self, x: Tensor, generator: torch.Generator) -> Prompts:
        margins = super().label(x, generator)
        y, clean = (torch.where(part > 0, 1.0, -1.0) for part in (margins.y, margins.clean))
        return replace(margins, y=y, clean=clean)
