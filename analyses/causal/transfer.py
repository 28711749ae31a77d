"""Pairs of prompts, and how much of one's answer an intervention carries to the other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from icl_lens.errors import InputError
from icl_lens.models.inputs import last_answer, with_query
from icl_lens.models.interface import Model
from icl_lens.stats.estimate import Estimate
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.solvers import xty

Answers = Float[Tensor, "variant batch"]


@dataclass(frozen=True)
class Pairs:
    """Receiver prompts, a donor for each, and the answer that the donor should bring about."""

    model: Model
    receiver: Prompts
    donor: Prompts
    unrelated: Prompts
    """A donor for the control: it is like the real one, but has no reason to bring that answer."""
    intact: Float[Tensor, " batch"]
    """The model's answer to the receiver."""
    wanted: Float[Tensor, " batch"]
    """The answer to expect if the receiver had what the donor is meant to give it."""
    damaged: Sequence[Tensor] = ()
    """Other answers that an intervention might bring about by mere damage."""

    @classmethod
    def of(cls, model: Model, receiver: Prompts, donor: Prompts) -> Self:
        """Returns pairs that expect the model's answer for the receiver's x and the donor's y."""
        receiver, donor = receiver.to(model.device), donor.to(model.device)
        intact, wanted = (last_answer(model, receiver.x, one.y) for one in (receiver, donor))
        answers = finite(model, intact), finite(model, wanted)
        return cls(model, receiver, donor, of_other_pairs(donor), *answers)

    @classmethod
    def draw(cls, model: Model, n: int, k: int, generator: Generator, same_query: bool) -> Self:
        """Draws n pairs whose donors have the receivers' k examples X, and another function.

        A swap at the query needs the donor to have another query. Otherwise the donor's finished
        answer could leak through a subspace that merely overlaps it.
        """
        task = model.task.scoring
        receiver = task.sample(n, k + 1, generator)
        x = receiver.x.clone()
        if not same_query:
            x[:, k] = task.draw_x(n, k + 1 if task.has_own_query else 1, generator)[:, -1]
        return cls.of(model, receiver, task.label(x, generator))

    def with_other_inputs(self, generator: Generator) -> Self:
        """Returns the same receivers, with donors that have another X in the span of theirs.

        These expect the model's answer for the donor's X, with labels chosen to keep the
        receiver's Xᵀy. The donor's own labels are independent, so its answer cannot leak that.
        """
        model, k, own = self.model, self.receiver.k, self.receiver.x.double().cpu()
        fresh = model.task.scoring.sample(len(own), k + 1, generator).x.double()
        if k < model.n_dims:
            ours, theirs = (torch.linalg.qr(x[:, :k].mT).Q for x in (own, fresh))
            turn = torch.linalg.qr(torch.randn(len(own), k, k, generator=generator).double()).Q
            fresh[:, :k] = fresh[:, :k] @ theirs @ turn @ ours.mT
        moment = xty(own[:, :k], self.receiver.y[:, :k].cpu())
        labels = (torch.linalg.pinv(fresh[:, :k].mT) @ moment[..., None])[..., 0]
        answer = last_answer(model, *with_query(fresh[:, :k], labels, own[:, k]))
        donor = model.task.scoring.label(fresh.float(), generator).to(model.device)
        wanted = bounded(answer, self.intact)
        return replace(self, donor=donor, unrelated=of_other_pairs(donor), wanted=wanted)

    def __len__(self) -> int:
        return len(self.intact)

    def first(self, n: int) -> Self:
        prompts = self.receiver[:n], self.donor[:n], self.unrelated[:n]
        answers = self.intact[:n], self.wanted[:n], [one[:n] for one in self.damaged]
        return type(self)(self.model, *prompts, *answers)

    def transfer(self, changed: Answers) -> Estimate:
        return transfer(self.intact, self.wanted, changed, *self.damaged)

    def added_error(self, changed: Answers) -> Estimate:
        """Returns how much the squared error rises, in units of the task's scale."""
        truth = self.receiver.clean[:, -1]
        added = (changed - truth).square() - (self.intact - truth).square()
        return Estimate.mean(added.T / self.model.task.error_scale)

    def share_moved(self, changed: Float[Tensor, " batch"]) -> float:
        """Returns how far the answers moved in any direction, over how far they should move."""
        moved, should = ((one - self.intact).double().norm() for one in (changed, self.wanted))
        return float(moved / should) if should else 0.0


def of_other_pairs(donor: Prompts) -> Prompts:
    """Returns the donors in another order, so that each receiver meets another receiver's."""
    return donor[torch.arange(len(donor), device=donor.x.device).roll(1)]


def finite(model: Model, answers: Tensor) -> Tensor:
    if not answers.isfinite().all():
        raise InputError(f"{model.name} returned NaN or infinity, so no verdict can be given.")
    return answers


def bounded(changed: Tensor, intact: Tensor) -> Tensor:
    """Returns `changed` with NaN as 0, clipped to three times the largest intact value.

    An intervention can make a sound model overflow, which counts as destroying the value.
    """
    limit = 3 * intact.abs().max()
    return changed.nan_to_num(0).clamp(-limit, limit)


def transfer(intact: Tensor, wanted: Tensor, changed: Answers, *damaged: Tensor) -> Estimate:
    """Returns T, the coefficient of `wanted` when the answer's move is regressed on both answers.

    Setting every answer to zero would bring it nearer the wanted one on average. Here the
    coefficient of `intact` takes that up, so T is 0. The `damaged` answers join the regression for
    the same reason. Outliers are clipped first. T is NaN if the model's answer ignores what the
    donor changes.
    """
    limit = torch.cat([intact, wanted]).double().abs().quantile(0.995)
    given = intact, wanted, changed, *damaged
    intact, wanted, changed, *others = (one.double().clamp(-limit, limit) for one in given)
    features = torch.stack([wanted, intact, *others, torch.ones_like(intact)], dim=1)
    products = features[:, :, None] * features[:, None]
    moves = features[:, :, None] * (changed - intact).T[:, None]

    def coefficient(gram: Tensor, cross: Tensor) -> Tensor:
        solution: Tensor = torch.linalg.pinv(gram, hermitian=True) @ cross
        return solution[..., 0, :]

    defined = torch.where((wanted - intact).var() > 1e-6 * intact.var(), 1, torch.nan)
    return Estimate.mean(products).apply(coefficient, Estimate.mean(moves)).apply(defined.mul)
