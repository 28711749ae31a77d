"""What a program is fitted to: each layer's answer lens, the answers, and grafts.

An answer lens is a linear read-out of the model's final answer from the query at one layer. It
shows what a layer holds, up to a scale. A graft shows what later layers use: the query's token
takes its stream from a prompt with the same x and other labels, and the model runs on. Without
grafts, gradient descent with momentum could not be told from plain steps of other sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.runner import ModelRunner, at_positions
from icl_lens.models.inputs import chunks
from icl_lens.models.restarts import Pass
from icl_lens.probes.fit.ridge import Affine, Ridge
from icl_lens.progress import track
from icl_lens.tasks.prompts import Prompts

INFORMATIVE = 0.03
"""The share of the model's answer that a lens must explain for a program to start there."""
MOST_GRAFTS = 3
"""The grafts of one prompt. The prompts take turns through the layers."""


@dataclass(frozen=True)
class LensReadings:
    """Some prompts, the model's answers to them, and what each layer's answer lens reads."""

    runner: ModelRunner
    prompts: Prompts
    masked: MaskedPrompts
    """The same prompts for a program, with any that serve only as donors between them."""
    answers: Float[Tensor, "batch asked"]
    lenses: Float[Tensor, "layer batch asked"]
    noise: Float[Tensor, "layer batch asked"]
    """A draw of the error in each lens that comes from fitting it on finitely many prompts."""
    moves: Float[Tensor, "batch graft"]
    """How far each of `masked.grafts` moves the last answer."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def stride(self) -> int:
        """Every so many of `masked` are `prompts`."""
        return len(self.masked.y) // len(self)

    @property
    def carried(self) -> Float[Tensor, "batch asked"] | None:
        """The last label, in a layout whose query carries that."""
        labels = [self.runner.tokens[position].label_of for position in self.runner.queries]
        return None if None in labels else self.prompts.y[:, labels].float()

    def first(self, n_prompts: int) -> "LensReadings":
        """Returns about so many of the readings, as whole pairs."""
        rows = slice(n_prompts - n_prompts % 2)
        masked = self.masked.first(self.stride * rows.stop)
        parts = self.answers[rows], self.lenses[:, rows], self.noise[:, rows], self.moves[rows]
        return LensReadings(self.runner, self.prompts[rows], masked, *parts)

    def plain(self, rows: slice | Tensor) -> "LensReadings":
        """Returns some of the readings, with one query and no grafts."""
        runner, asked = replace(self.runner, n_queries=1), slice(len(self.runner.ks))
        prompts = self.prompts[rows].prefix(runner.ks[-1])
        lenses = (part[:, rows, asked] for part in (self.lenses, self.noise))
        parts = self.answers[rows, asked], *lenses, self.moves[rows, :0]
        return LensReadings(runner, prompts, runner.masked(prompts), *parts)

    def informative_layers(self) -> list[int]:
        """Returns the layers from the first whose lens is informative, beyond any label that the
        query's own token carries. The last always counts."""
        whole = self.answers.var(0)
        if (labels := self.carried) is not None:
            alike = torch.cosine_similarity(
                labels - labels.mean(0), self.answers - self.answers.mean(0), dim=0
            )
            whole = whole * (1 - alike.square())
        left = (self.lenses - self.answers).var(1).sum(1) / whole.sum()
        first = [*(left[:-1] < 1 - INFORMATIVE).tolist(), True].index(True)
        return list(range(first, len(left)))


@dataclass(frozen=True)
class AnswerLenses:
    """One read-out for each layer and k: the mean of two, each fitted on half of the prompts.

    They are fitted to the model's answer, not to the label, whose unpredictable part would only
    add noise. Half the difference between the two is distributed as the error of their mean.
    """

    runner: ModelRunner
    halves: list[Affine]

    @classmethod
    def fit(cls, runner: ModelRunner, n_prompts: int) -> "AnswerLenses":
        def read(prompts: Prompts) -> tuple[Tensor, Tensor]:
            answers, streams = runner.run(prompts, runner.queries)
            return streams, answers.T[..., None]

        halves = []
        for half in ("first", "second"):
            ridge = Ridge()
            prompts = runner.prompts(f"{half} lens", n_prompts // 2)
            for rows in track(runner.groups(len(prompts)), f"Fitting lenses, {half} half"):
                for part in runner.in_passes(read, prompts[rows]):
                    ridge.add(*part)
            halves.append(ridge.solve())
        return cls(runner, halves)

    def at(
        self, streams: Float[Tensor, "layer k batch d_model"]
    ) -> Float[Tensor, "half layer batch k"]:
        """Returns what each half reads from the queries' streams, given from layer 0 on."""
        halves = (Affine(*(part[: len(streams)] for part in half)) for half in self.halves)
        return torch.stack([half(streams)[..., 0].mT for half in halves])

    def read(self, prompts: Prompts, layers: Sequence[int] = ()) -> LensReadings:
        """Reads prompts with any number of queries. Given a program's `layers`, it also grafts at
        all but the last, and the prompts must then come from `ModelRunner.pairs`."""
        runner = replace(self.runner, n_queries=prompts.k + 1 - self.runner.ks[-1])
        n_steps, n, each = max(0, len(layers) - 1), len(prompts), 2 if layers else 1
        grafts = torch.arange(n * min(MOST_GRAFTS, n_steps), device=prompts.x.device)
        grafts = (grafts % max(1, n_steps)).view(n, len(grafts) // n)

        def read(some: slice) -> tuple[Tensor, ...]:
            rows = slice(each * some.start, each * some.stop)
            single = runner.singly(prompts[rows])
            run = runner.model.restarts.record(single.x, single.y)
            streams, answers = at_positions(run.resid, runner.queries), run.answer[:, None]
            if len(runner.ks) > 1:
                answers = self.runner.resumed(single, len(run.resid) - 1, run.resid[-1])
            both, moved = self.at(streams), _grafted(runner, run, grafts[rows], layers)
            return (
                answers.reshape(len(moved), -1),
                both.reshape(*both.shape[:2], len(moved), -1),
                moved,
            )

        pieces = chunks(n // each, each * runner.n_queries * len(runner.tokens))
        answers, halves, moved = zip(*runner.model.restarts.each(read, pieces), strict=True)
        own = slice(None, None, 2 if layers and runner.has_donors_apart else 1)
        masked = runner.masked(prompts, grafts if layers else None)
        intact, (first, second) = masked.clip(torch.cat(answers).float()), torch.cat(halves, dim=2)
        lenses, noise = (masked.clip(part / 2)[:, own] for part in (first + second, first - second))
        moves = masked.clip(torch.cat(moved)) - intact[:, -1:]
        return LensReadings(runner, prompts[own], masked, intact[own], lenses, noise, moves[own])


def _grafted(
    runner: ModelRunner, run: Pass, grafts: Int[Tensor, "batch graft"], layers: Sequence[int]
) -> Float[Tensor, "batch graft"]:
    """Returns the last query's answer, with its stream from the other prompt of the pair."""
    answers, query = torch.zeros_like(grafts, dtype=torch.float32), runner.tokens.query
    for step in grafts.unique().tolist():
        rows, columns = (grafts == step).nonzero().T
        ours, theirs = (runner.n_queries * (one + 1) - 1 for one in (rows, rows ^ 1))
        stream = run.resid[layers[step]][theirs, query]
        moved = runner.model.restarts.rerun(run[ours], layers[step], query, stream[None])
        answers[rows, columns] = moved[0].float()
    return answers
