"""How far a program is from a model's readings.

The loss is the mean log of the unexplained shares: of each layer's lens, of the model's answers,
and of the grafts' moves. A lens is matched as it was read, by the best linear mix of the program's
answer-like values at each k. The answers and the grafts get no free scale.
"""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program, State
from icl_lens.analyses.programs.search.lenses import LensReadings

RESOLUTION = 1e-4
"""Added to a share before its log is taken, so that rounding errors decide nothing."""
SMALLEST_PART = 1e-4
"""A value that is much less than this share of the answer is not blown up to match a lens."""
Values = Float[Tensor, "layer asked value batch"]


def log_loss(shares: Float[Tensor, "... reading"]) -> Tensor:
    return (shares + RESOLUTION).log().mean(-1)


def centred(values: Float[Tensor, "... batch k"]) -> Tensor:
    return values - values.mean(-2, keepdim=True)


class Objective:
    """Measures how far programs with steps at `layers` are from one set of readings."""

    def __init__(self, readings: LensReadings, layers: Sequence[int]) -> None:
        self.masked, self.n_asked = readings.masked, readings.answers.shape[1]
        points = [*readings.runner.asked, *range(readings.runner.n_points, len(self.masked.sees))]
        is_run = points[-1] - points[0] < len(points)
        self.points = slice(points[0], None) if is_run else points  # a slice is quicker
        lenses = centred(readings.lenses[list(layers)]).mT.contiguous()
        self.lenses = lenses / (lenses.square().sum((1, 2), True).sqrt() + 1e-20)
        self.answers, self.moves = readings.answers.T, readings.moves.T
        self.labels = [] if readings.carried is None else [readings.carried.T[None]]
        self.rows = slice(None, None, readings.stride)
        self.clip = readings.runner.masked(readings.prompts).clip
        self.size = readings.answers.norm() + 1e-20

    def held(self, states: Iterable[State]) -> Float[Tensor, "state batch point"]:
        """Returns each state's f, at the points that are asked and then at the grafts."""
        return torch.stack([state["answer"][self.rows][:, self.points] for state in states])

    def values(self, program: Program, held: Tensor) -> Values:
        """Returns, centred, what a lens may read after each step: f, the last step, tanh f,
        and a label that the query carries."""
        f, squashes = held[..., : self.n_asked], program.families[-1].squashes
        f = (f.nan_to_num(0, 0, 0) if squashes else self.clip(f)).mT
        others = [f[1:].tanh()] if squashes else []
        others += [one.expand_as(f[1:]) for one in self.labels]
        values = torch.stack([f[1:], f[1:] - f[:-1], *others], dim=2)
        return values - values.mean(-1, keepdim=True)

    def mix(self, values: Values) -> Float[Tensor, "layer asked 1 value"]:
        """Returns the weights that bring `values` nearest the last lenses."""
        gram = values @ values.mT
        gram.diagonal(dim1=2, dim2=3).add_(SMALLEST_PART * gram[..., 0, :1] + 1e-20)
        cross = values @ self.lenses[-len(values) :, ..., None]
        weights: Tensor = torch.linalg.solve_ex(gram, cross).result
        return weights.nan_to_num(0, 0, 0).mT

    def errors(
        self, program: Program, held: Tensor, mix: Tensor | None = None
    ) -> Float[Tensor, "reading point batch"]:
        """Returns the errors of the last len(`held`) − 1 lenses, of the answers, and of any
        grafts. Each reading is scaled so that its sum of squares is the unexplained share."""
        values, n, n_grafts = self.values(program, held), self.n_asked, len(self.moves)
        n_lenses, last = len(values), self.clip(program.output(held[-1])).T
        errors = held.new_zeros(n_lenses + 1 + bool(n_grafts), max(n, n_grafts), held.shape[1])
        mixed = ((self.mix(values) if mix is None else mix) @ values)[:, :, 0]
        errors[:n_lenses, :n] = mixed - self.lenses[-n_lenses:]
        errors[n_lenses, :n] = (last[:n] - self.answers) / self.size
        if n_grafts:
            missed = last[n:] - last[n - 1] - self.moves
            errors[-1, :n_grafts] = missed * (n / n_grafts) ** 0.5 / self.size
        return errors

    def loss(self, program: Program) -> float:
        errors = self.errors(program, self.held(program.states(self.masked)))
        return float(log_loss(errors.square().sum((1, 2))))
