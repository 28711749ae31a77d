"""Prompts as a program gets them: with a mask that says which examples each point can see."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

AT_ONCE = 64
"""The prompts whose XᵀX is held in double precision at one time."""


@dataclass(frozen=True)
class MaskedPrompts:
    x: Float[Tensor, "batch point dim"]
    y: Float[Tensor, "batch point"]
    sees: Float[Tensor, "point point"]
    """1 where the row's point can see the column's example. The examples are the first points."""
    grafts: Int[Tensor, "batch graft"] | None = None
    """If given, prompts 2i and 2i + 1 differ only in their labels, and end with copies of their
    query. This is the step after which each copy takes the state of the other prompt's query."""

    def first(self, n_prompts: int) -> "MaskedPrompts":
        grafts = None if self.grafts is None else self.grafts[:n_prompts]
        return MaskedPrompts(self.x[:n_prompts], self.y[:n_prompts], self.sees, grafts)

    @cached_property
    def k(self) -> int:
        """How many of the points are examples."""
        return int(self.sees.sum(1).max())

    @cached_property
    def is_causal(self) -> bool:
        """Whether the points see different examples. In an encoder, each sees them all."""
        return not self.sees[:, : self.k].all()

    @cached_property
    def has_signs(self) -> bool:
        """Whether every label is −1 or 1."""
        return bool((self.y[:, : self.k].abs() == 1).all())

    @cached_property
    def seen(self) -> Float[Tensor, "point 1"]:
        """How many examples each point sees, or 1 if it sees none."""
        return self.sees.sum(1, keepdim=True).clamp(min=1)

    @cached_property
    def size(self) -> float:
        """The mean of ‖x‖²."""
        return float(self.x.square().sum(-1).mean())

    @cached_property
    def spread(self) -> float:
        """The root mean square of the distance between two points of a prompt."""
        return float((2 * self.x[:, : self.k + 1].var(1).sum(-1).mean()).sqrt())

    @cached_property
    def safe_rate(self) -> float:
        """About the inverse of XᵀX's top eigenvalue, on the longest context."""
        x, n_dims = self.x.flatten(0, 1), self.x.shape[2]
        top = float(torch.linalg.eigvalsh(x.T @ x / len(x))[-1]) * n_dims / self.size
        skew = top if top > 2 else 1  # a ratio of up to 2 may be the sampling error of isotropic x
        return float(((skew * self.k) ** 0.5 + n_dims**0.5) ** -2 * n_dims / self.size)

    @cached_property
    def transposed(self) -> dict[str, Any]:
        """What expressions are given, with the point as the last axis."""
        is_query = (self.sees.sum(0, keepdim=True) == 0).to(self.x)
        masks = {"sees": self.sees.T[: self.k].contiguous(), "seen": self.seen.T, "asks": is_query}
        return {"x": self.x.mT, "label": self.y[:, None], "d": self.x.shape[2], **masks}

    @cached_property
    def distances(self) -> Float[Tensor, "batch example point"]:
        exactly = "donot_use_mm_for_euclid_dist"
        return torch.cdist(self.x[:, : self.k], self.x, compute_mode=exactly)

    def grafted(self, state: dict[str, Tensor], step: int) -> dict[str, Tensor]:
        """Returns `state`, with the grafts that follow `step`."""
        if step not in self._grafted:
            return state
        ours, theirs = self._grafted[step]
        return {name: values.index_put(ours, values[theirs]) for name, values in state.items()}

    @cached_property
    def _grafted(self) -> dict[int, tuple[tuple[Tensor, Tensor], ...]]:
        places: dict[int, tuple[tuple[Tensor, Tensor], ...]] = {}
        if self.grafts is None:
            return places
        for step in self.grafts.unique().tolist():
            rows, columns = (self.grafts == step).nonzero().T
            query = -1 - self.grafts.shape[1]
            places[step] = (rows, query + 1 + columns), (rows ^ 1, torch.full_like(rows, query))
        return places

    def clip(self, answers: Float[Tensor, "... batch any"]) -> Tensor:
        """Returns `answers`, clipped far outside their prompt's labels. A rare divergence, of a
        program or of the model, then counts as one bad answer and does not decide a mean."""
        return answers.fmin(self._bound).maximum(-self._bound)

    @cached_property
    def _bound(self) -> Float[Tensor, "batch 1"]:
        labels = self.y[:, : max(1, self.k)]
        return 2 * (labels.abs().amax(1, keepdim=True) + labels.square().mean().sqrt())

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the examples that each point sees: XᵀX's eigenvalues and axes, then Xᵀy and the
        point's own x along those axes. Points that see the same examples share the work."""
        sees, context = self.sees.double().unique(dim=0, return_inverse=True)

        def of_some(x: Tensor, y: Tensor) -> list[Tensor]:
            grams = sees @ (x[..., :, None] * x[..., None, :]).flatten(2)
            values, axes = torch.linalg.eigh(grams.unflatten(2, (-1, x.shape[2])))
            spanned = values > 1e-10 * values[..., -1:]
            xty = ((sees @ (x * y[..., None]))[..., None, :] @ axes)[..., 0, :] * spanned
            values, axes, xty = (part.float()[:, context] for part in (values * spanned, axes, xty))
            return [values, axes, xty, (x.float()[..., None] * axes).sum(-2)]

        pieces = map(of_some, self.x.double().split(AT_ONCE), self.y.split(AT_ONCE))
        values, axes, xty, own = map(torch.cat, zip(*pieces, strict=True))
        return values, axes, xty, own
