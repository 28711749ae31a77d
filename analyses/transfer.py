"""Pairs of prompts, and how much of one's answer an intervention carries to the other."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.models.interface import Model
from icl_lens.probes.intervals import resampled_means, summary
from icl_lens.tasks.prompts import Prompts


@dataclass(frozen=True)
class Pairs:
    """Each donor has its receiver's examples X, labelled by an independent function."""

    receiver: Prompts
    donor: Prompts
    clean: Float[Tensor, " batch"]
    """The model's answer to the receiver."""
    wanted: Float[Tensor, " batch"]
    """Its answer to the receiver's query, given the donor's labels."""

    @classmethod
    def draw(
        cls, model: Model, n: int, k: int, generator: torch.Generator, same_query: bool
    ) -> Self:
        """With the same query, the donor's finished answer can leak through a subspace that
        merely overlaps it. So a swap needs different ones."""
        receiver = model.task.sample(n, k + 1, generator)
        x = receiver.x.clone()
        if not same_query:
            x[:, k] = torch.randn(n, model.n_dims, generator=generator)
        receiver, donor = receiver.to(model.device), model.task.label(x, generator).to(model.device)
        clean, wanted = (model.predict(receiver.x, one.y)[:, k] for one in (receiver, donor))
        return cls(receiver, donor, finite(model, clean), finite(model, wanted))


def finite(model: Model, answers: Tensor) -> Tensor:
    if not answers.isfinite().all():
        raise InputError(f"{model.name} returned NaN or infinity, so no verdict can be given.")
    return answers


def bounded(changed: Tensor, intact: Tensor) -> Tensor:
    """An intervention can make a sound model overflow. That counts as a destroyed value: NaN
    becomes 0, and the rest is clipped to three times the largest intact value."""
    limit = 3 * intact.abs().max()
    return changed.nan_to_num(0).clamp(-limit, limit)


def transfer(
    clean: Tensor, wanted: Tensor, patched: Float[Tensor, "cell batch"]
) -> list[dict[str, float]]:
    """T, the coefficient of `wanted` when patched − clean is regressed on both answers.

    Merely destroying the answer moves it toward the donor's on average, and scores 0 here.
    Outliers are clipped first. T is NaN for a model whose answer ignores the labels.
    """
    limit = torch.cat([clean, wanted]).double().abs().quantile(0.995)
    clean, wanted, patched = (v.double().clamp(-limit, limit) for v in (clean, wanted, patched))
    features = torch.stack([wanted, clean, torch.ones_like(clean)], dim=1)
    products = features[:, :, None] * features[:, None]
    moves = features[:, :, None] * (patched - clean).T[:, None]

    def coefficient(gram: Tensor, cross: Tensor) -> Tensor:
        solution: Tensor = torch.linalg.pinv(gram, hermitian=True) @ cross
        return solution[..., 0, :]

    defined = torch.where((wanted - clean).var() > 1e-6 * clean.var(), 1, torch.nan)
    value = coefficient(products.mean(0), moves.mean(0)) * defined
    replicates = coefficient(resampled_means(products), resampled_means(moves)) * defined
    return summary("effect", value, replicates)
