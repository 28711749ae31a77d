"""Draws the prompts on which programs are compared with a model, and runs the model on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.models.inputs import chunks, last_answer, prompts_per_pass
from icl_lens.models.interface import Model
from icl_lens.models.restarts import Resid
from icl_lens.seeds import seeded
from icl_lens.tasks.prompts import Prompts, in_chunks
from icl_lens.tasks.tokens import TokenMap
from icl_lens.threads import MOST_WORKERS

T = TypeVar("T")


@dataclass(frozen=True)
class ModelRunner:
    """A model, asked for its answers after each of `ks` examples of one prompt.

    A model that is not causal computes another stream for each context, so it takes one k.
    """

    model: Model
    ks: Sequence[int]
    seed: int
    n_queries: int = 1
    """How many queries follow the last example. A program answers them all for the price of one,
    so a model that takes one k is asked several, each in a pass of its own."""

    @property
    def n_points(self) -> int:
        return self.ks[-1] + self.n_queries

    @property
    def asked(self) -> list[int]:
        """The points whose answers are compared."""
        return [*self.ks[:-1], *range(self.ks[-1], self.n_points)]

    @property
    def tokens(self) -> TokenMap:
        return self.model.token_map(self.ks[-1])

    @property
    def is_causal(self) -> bool:
        return self.model.layout.is_causal

    @property
    def queries(self) -> list[int]:
        """The position that answers, for each k."""
        return [self.tokens.inputs[k] for k in self.ks]

    def prompts(self, purpose: str, n_prompts: int, n_scoring: int = 0) -> Prompts:
        """Returns new prompts. The last `n_scoring` are drawn as the task's held-out ones are."""
        task, generator = self.model.task, seeded(self.seed, "programs", purpose)
        prompts = task.sample(n_prompts, self.n_points, generator).to(self.model.device)
        return task.held_out(prompts, n_scoring, generator) if n_scoring else prompts

    @property
    def has_donors_apart(self) -> bool:
        """Whether the second prompt of a pair is unlike the task's, and so serves only grafts. A
        file's points have no other labels, and a label that the query carries must stay."""
        return (
            not self.model.task.labels_any_x or self.tokens[self.tokens.query].label_of is not None
        )

    def pairs(self, purpose: str, n_prompts: int, is_scored: bool = False) -> Prompts:
        """Returns new prompts, of which each odd one has the x of the one before, and new labels.
        About `n_prompts` of them are the task's."""
        n = n_prompts // 2 * (1 + self.has_donors_apart)
        task, k = self.model.task, self.ks[-1]
        first = self.prompts(purpose, n, n * is_scored)
        generator = seeded(self.seed, "programs", purpose, "labels")
        second = (task.scoring if is_scored else task).label(first.x.cpu(), generator)
        second = second.to(self.model.device)
        if self.tokens[self.tokens.query].label_of is not None:
            is_kept = torch.arange(self.n_points, device=first.y.device) == k - 1
            second = replace(second, y=first.y.where(is_kept, second.y))
        return first.followed_by(second)[torch.arange(2 * n).view(2, n).T.flatten()]

    def singly(self, prompts: Prompts) -> Prompts:
        """Returns a prompt for each query of each of `prompts`, with that query alone."""
        k = self.ks[-1]
        points = [[*range(k), query] for query in range(k, self.n_points)]
        parts = prompts.x, prompts.y, prompts.clean
        x, y, clean = (part[:, points].flatten(0, 1) for part in parts)
        return Prompts(x, y, clean)

    def masked(self, prompts: Prompts, grafts: Tensor | None = None) -> MaskedPrompts:
        """Returns `prompts` for a program, with a copy of the last query for each graft."""
        n, k = self.n_points, self.ks[-1]
        points = [*range(n), *[n - 1] * (0 if grafts is None else grafts.shape[1])]
        seen = [self.tokens[self.tokens.inputs[min(point, k)]].n_labels for point in points]
        sees = torch.arange(len(points)) < torch.tensor(seen)[:, None]
        # Expressions want the points adjacent in memory.
        x = prompts.x[:, points].float().mT.contiguous().mT
        return MaskedPrompts(x, prompts.y[:, points].float(), sees.to(x), grafts)

    def groups(self, n_prompts: int) -> list[slice]:
        """Returns slices of a few passes each, which can run side by side and fit in memory."""
        return in_chunks(slice(0, n_prompts), MOST_WORKERS * prompts_per_pass(len(self.tokens)))

    def in_passes(self, work: Callable[[Prompts], T], prompts: Prompts) -> list[T]:
        """Cuts `prompts` into forward passes, and returns `work` of each."""
        pieces = [prompts[rows] for rows in chunks(len(prompts), len(self.tokens))]
        return self.model.restarts.each(work, pieces)

    def answers(self, prompts: Prompts) -> Float[Tensor, "batch k"]:
        x, y = prompts.x, prompts.y
        if self.is_causal:
            answers = self.model.predict(x, y)[:, self.ks]
        else:
            answers = last_answer(self.model, x, y)[:, None]
        return self.masked(prompts).clip(answers.float())

    def resumed(self, prompts: Prompts, layer: int, resid: Resid) -> Float[Tensor, "batch k"]:
        """Returns the answers, had the stream at `layer` been `resid`."""
        return self._asked(prompts, self.model.restarts.resume(prompts.x, prompts.y, layer, resid))

    def streams(self, prompts: Prompts, positions: Sequence[int]) -> list[Tensor]:
        """Returns each layer's stream [position, batch, d_model], for any number of prompts."""
        pieces = self.in_passes(lambda piece: self.run(piece, positions)[1], prompts)
        return [torch.cat(layer, dim=1) for layer in zip(*pieces, strict=True)]

    def run(
        self, prompts: Prompts, positions: Sequence[int]
    ) -> tuple[Float[Tensor, "batch k"], Float[Tensor, "layer position batch d_model"]]:
        """Returns the answers, and every layer's stream at `positions`, from one pass."""
        layers = range(self.model.n_layers + 1)
        streams, answers = self.model.restarts.watched(prompts.x, prompts.y, layers)
        return self._asked(prompts, answers), at_positions(streams, positions)

    def _asked(self, prompts: Prompts, answers: Tensor) -> Float[Tensor, "batch k"]:
        """Returns those of one pass's answers that follow `ks` examples."""
        return self.masked(prompts).clip(answers[:, self.ks if self.is_causal else [-1]].float())


def at_positions(
    streams: Sequence[Resid], positions: Sequence[int]
) -> Float[Tensor, "layer position batch d_model"]:
    return torch.stack(
        [resid[:, positions].flatten(2).transpose(0, 1).float() for resid in streams]
    )
