"""Answer lenses: linear read-outs of the model's final answer from the query at each layer."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.probes.fit.ridge import Affine, Ridge
from icl_lens.progress import track
from icl_lens.tasks.prompts import Prompts

INFORMATIVE = 0.03
"""The share of the model's answer that a lens must explain for a program to start there."""


@dataclass(frozen=True)
class LensReadings:
    """Some prompts, the model's answers to them, and what each layer's answer lens reads."""

    runner: ModelRunner
    prompts: Prompts
    masked: MaskedPrompts
    answers: Float[Tensor, "batch k"]
    lenses: Float[Tensor, "layer batch k"]
    noise: Float[Tensor, "layer batch k"]
    """A draw of the error in each lens that comes from fitting it on finitely many prompts."""
    by_next_lens: Float[Tensor, "layer batch k"]
    """What the next layer's lens reads at each layer but the last."""

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: slice | Tensor) -> "LensReadings":
        prompts = self.prompts[rows]
        masked = self.runner.masked(prompts)
        parts = (part[:, rows] for part in (self.lenses, self.noise, self.by_next_lens))
        return LensReadings(self.runner, prompts, masked, self.answers[rows], *parts)

    def informative_layers(self) -> list[int]:
        """Returns the layers from the first whose lens is informative. The last always counts."""
        left = (self.lenses - self.answers).var(1).sum(1) / self.answers.var(0).sum()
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

    def read(self, prompts: Prompts) -> LensReadings:
        weight = (self.halves[0].weight + self.halves[1].weight) / 2

        def read(piece: Prompts) -> tuple[Tensor, Tensor, Tensor]:
            answers, streams = self.runner.run(piece, self.runner.queries)
            both = torch.stack([half(streams)[..., 0].mT for half in self.halves])
            return answers, both, (streams[:-1] @ weight[1:])[..., 0].mT

        answers, halves, by_next = zip(*self.runner.in_passes(read, prompts), strict=True)
        first, second = torch.cat(halves, dim=2)
        masked = self.runner.masked(prompts)
        both = masked.clip((first + second) / 2), masked.clip((first - second) / 2)
        rest = torch.cat(answers), *both, torch.cat(by_next, dim=1)
        return LensReadings(self.runner, prompts, masked, *rest)
