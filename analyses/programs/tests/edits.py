"""Do later layers carry a change on as the program does? The fifth test of a program.

One register of one point is changed after a layer: in the program, and through the encoder in the
model. Only this shows that later layers take the step, and do not start again from x and y.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import ANSWER, LAST_STEP, Program, Register
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import correlation, mean, share
from icl_lens.analyses.programs.tests.encoders import Encoders
from icl_lens.analyses.programs.tests.traces import SQUASHED, Held, Trace
from icl_lens.probes.fit.ridge import Ridge
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row
from icl_lens.tasks.prompts import Prompts

SIZE = 0.5
"""A register goes this far toward its value in another prompt."""
STILL = 1e-7
"""Answers that move by less than this share of their mean square were only rounded differently."""
Place = tuple[Register, int]
"""A register and a layer."""


class Moves(NamedTuple):
    """How far some edits move the later answers."""

    predicted: Float[Tensor, "batch answer"]
    found: Float[Tensor, "batch answer"]

    @classmethod
    def pooled(cls, moves: Sequence["Moves"]) -> "Moves":
        """Puts edits side by side, so that each counts by the size of its moves."""
        return cls(*(torch.cat(part, dim=1) for part in zip(*moves, strict=True)))

    @property
    def correlation(self) -> Estimate:
        return correlation(self.predicted, self.found)

    @property
    def slope(self) -> Estimate:
        products, squares = mean(self.predicted * self.found), mean(self.predicted.square())
        return products.apply(lambda a, b: a / (b + 1e-30), squares)

    @property
    def size(self) -> Estimate:
        """The model's mean squared move over the program's."""
        return share(self.found, self.predicted)

    def miss(self, is_still: bool = False) -> Estimate:
        """Returns the share of both squared moves that is left by the prediction, or with
        `is_still` by a program that predicts no move."""
        left = self.found if is_still else self.found - self.predicted
        return share(left, self.found.hypot(self.predicted))


def edit_rows(name: str, edits: dict[Place, Moves]) -> Iterator[Row]:
    for (register, layer), moves in edits.items():
        row = {"program": name, "layer": layer, "part": register.name}
        row |= {**moves.correlation.columns("correlation")[0], "size": float(moves.size.value)}
        yield row | moves.slope.columns("slope", "slope_")[0]


class Editor:
    """Collects, for one group of prompts after another, the moves that edits make."""

    def __init__(
        self, runner: ModelRunner, encoders: Encoders, programs: Sequence[Program], prompts: Prompts
    ) -> None:
        """An example's register is watched at the points that see it. A context's register is
        edited where an answer is asked, and watched from there on."""
        self.runner, self.encoders, self.prompts, self.square = runner, encoders, prompts, 0.0
        masked = runner.masked(prompts)
        ks, points = masked.y.new_tensor(runner.ks), torch.arange(runner.n_points).to(masked.y)
        draws = torch.rand(len(prompts), 1, generator=seeded(runner.seed, "edits")).to(masked.y)
        example, context = (draws * runner.ks[-1]).floor(), ks[(draws * len(ks)).long()]
        self.edits: dict[tuple[int, Place], tuple[Tensor, Tensor]] = {}
        """For each program's index and place: the change of every point, and the watched k."""
        for i, trace in enumerate(Trace(program, masked) for program in programs):
            for register, layer in editable(trace):
                point = context if register.is_per_context else example
                change = _change(trace, register, trace.program.layers.index(layer))
                watched = ks >= point if register.is_per_context else ks > point
                self.edits[i, (register, layer)] = change * (points == point)[..., None], watched
        self.moves = {key: list[Moves]() for key in self.edits}

    def add(
        self,
        rows: slice,
        traces: Sequence[Trace],
        answers: Float[Tensor, "batch k"],
        streams: Float[Tensor, "layer position batch d_model"],
    ) -> None:
        runner, prompts, own = self.runner, self.prompts[rows], self.encoders.own(traces[0].masked)

        def edited(key: tuple[int, Place]) -> Moves:
            i, (register, layer) = key
            change, watched = (part[rows] for part in self.edits[key])
            trace, step = traces[i], traces[i].program.layers.index(layer)
            held, moves = edit(trace, register, step, change)
            predicted = moves[:, runner.ks] * watched
            if not predicted.any():
                return Moves(predicted, predicted)
            stream = self.encoders.moved((i, layer), own, streams[layer], trace.after(step), held)
            found = runner.resumed(prompts, layer, stream) - answers
            return Moves(predicted, found * watched)

        keys = list(self.edits)
        for key, moves in zip(keys, runner.model.restarts.each(edited, keys), strict=True):
            self.moves[key].append(moves)
        self.square += float(answers.square().sum())

    def of(self, i: int) -> dict[Place, Moves]:
        """Returns the edits of a program at which it predicts a move."""
        found = {}
        for place in (place for owner, place in self.moves if owner == i):
            whole = Moves(*(torch.cat(part) for part in zip(*self.moves[i, place], strict=True)))
            if whole.predicted.square().sum() > STILL * self.square:
                found[place] = whole
        return found


def editable(trace: Trace) -> Iterator[Place]:
    """Yields each register that the program carries, at each layer that has a later one."""
    program = trace.program
    carried = [one for one in program.registers if one.is_carried]
    for step, layer in enumerate(program.layers[:-1]):
        for register in (ANSWER, *carried) if layer else ():
            if register != LAST_STEP or not _is_first(trace, step):
                yield register, layer


def _is_first(trace: Trace, step: int) -> bool:
    """Returns whether no earlier layer took a step, so that f and m are the same."""
    return all(map(trace.program.is_idle, range(step)))


def _together(trace: Trace, register: Register, step: int) -> list[Register]:
    return [register, *([LAST_STEP] if register == ANSWER and _is_first(trace, step) else [])]


def _change(trace: Trace, register: Register, step: int) -> Float[Tensor, "batch point width"]:
    """Returns a change of a register at every point, toward its value in another prompt.

    Only what the point's input and its other registers leave open of it is changed. No encoder
    could learn what a larger change means, since no prompt has one.
    """
    if register.is_per_context:
        rest = trace.states[step][register.name].nan_to_num(0, 0, 0)
    else:
        held, left_out = trace.after(step), (*_together(trace, register, step), SQUASHED)
        others = [values for one, values in held.items() if one not in left_out]
        known = torch.cat([trace.masked.x, trace.masked.y[..., None], *others], dim=-1)
        known, own = known.transpose(0, 1), held[register].transpose(0, 1)
        rest = (own - Ridge().add(known, own).solve()(known)).transpose(0, 1)
    return SIZE * (rest.roll(1, 0) - rest)


def edit(
    trace: Trace, register: Register, step: int, change: Tensor
) -> tuple[Held, Float[Tensor, "batch point"]]:
    """Returns the registers after a `change` of one, and how far the last answers then move."""
    program, masked, state = trace.program, trace.masked, trace.states[step]
    held, together = dict(trace.after(step)), _together(trace, register, step)
    names = (one.name for one in together if one.name in state)
    edited = state | {name: state[name] + change.view_as(state[name]) for name in names}
    if register.is_per_context:  # a solver keeps it along other axes than the model does
        change = program.families[step].read(masked, state | {register.name: change}, register)
    held |= {one: held[one] + change for one in together}
    held |= {SQUASHED: held[ANSWER].tanh()} if SQUASHED in held else {}
    *_, last = program.states(masked, edited, step + 1)
    after, before = (masked.clip(program.output(one["answer"])) for one in (last, trace.states[-1]))
    return held, after - before
