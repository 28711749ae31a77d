"""Fits a program's constants to all its readings at once, by Levenberg–Marquardt.

Slopes are finite differences, each restarted at the layer whose constant moved. That costs less
than a backward pass for each output, and a user's rule need not be differentiable by torch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Constant, Program
from icl_lens.analyses.programs.search.objective import RESOLUTION, Objective
from icl_lens.stats.significance import Z_95
from icl_lens.threads import stop_if_asked

NUDGE, LONGEST_MOVE = 2e-3, 1.0
NEAR = 1e-3
"""The `caution` of a fit that starts near its optimum."""
SMOOTHING, VAGUENESS = 2.0, 0.1
"""The weights of two weak priors, in answers: that a constant is like its neighbours in depth,
and, for intervals only, that it is within a few powers of e of where it is."""


@dataclass(frozen=True)
class Slot:
    """A number that the search moves: a constant, and the steps that share its value."""

    name: str
    steps: Sequence[int]
    kind: Constant

    def coordinate(self, program: Program) -> float:
        """Returns what the search moves: the constant's log, or its asinh if it may be 0."""
        value, unit = program.table[self.steps[0]][self.name], self.kind.unit
        return math.log(value) if unit is None else math.asinh(value / unit)

    def value(self, program: Program, move: float) -> float:
        at, unit = min(max(self.coordinate(program) + move, -60), 60), self.kind.unit
        return max(math.exp(at) if unit is None else unit * math.sinh(at), self.kind.least)


def moved(program: Program, slots: Sequence[Slot], moves: Sequence[float]) -> Program:
    table = [dict(constants) for constants in program.table]
    for slot, move in zip(slots, moves, strict=True):
        for step in slot.steps:
            table[step][slot.name] = slot.value(program, move)
    return replace(program, table=table)


def _slots(program: Program, objective: Objective) -> tuple[list[Slot], Tensor]:
    """Returns the slots, and the curvature of the prior that ties neighbours in depth together.
    With it, a constant that the readings do not determine stays ordinary."""
    slots, ties, shared = list[Slot](), list[tuple[int, int]](), dict[str, Slot]()
    for family, steps in program.spans:
        for name, kind in family.constants(objective.masked).items():
            if name in family.shared:
                shared[name] = Slot(
                    name, [*(shared[name].steps if name in shared else ()), *steps], kind
                )
            else:
                ties += pairwise(range(len(slots), len(slots) + len(steps)))
                slots += [Slot(name, [step], kind) for step in steps]
    slots += shared.values()
    same = torch.eye(len(slots), dtype=torch.float64)
    jumps = same[[i for i, _ in ties]] - same[[j for _, j in ties]]
    return slots, SMOOTHING * jumps.T @ jumps / objective.answers.numel()


def improve(
    program: Program,
    objective: Objective,
    n_iterations: int,
    caution: float = 1e-2,
    enough: float = 3e-3,
) -> Program:
    """Returns `program` at a loss no higher, counting the prior.

    It stops once a step gains less than `enough`. `caution` is the method's damping at first, and
    a start that is known to be near needs less.
    """
    slots, stiffness = _slots(program, objective)

    def point(program: Program) -> Tensor:
        return stiffness.new_tensor([slot.coordinate(program) for slot in slots])

    def total(program: Program) -> float:
        return objective.loss(program) + float(point(program) @ stiffness @ point(program))

    loss = total(program)
    for _ in range(n_iterations):
        stop_if_asked()
        curvature, pulls = _linearise(program, slots, objective)
        curvature, slope = curvature + stiffness, pulls.sum(1) + stiffness @ point(program)
        # The floor keeps a constant that has no effect from wandering.
        scale = curvature.diagonal() + 0.02 * curvature.diagonal().median()
        scale += 1 / objective.answers.numel()
        # A constant at its least stays there while the slope points further down.
        at_least = [program.table[slot.steps[0]][slot.name] <= slot.kind.least for slot in slots]
        is_free = ~(torch.tensor(at_least) & (slope > 0))
        curvature, slope = curvature * is_free * is_free[:, None], slope * is_free
        for _ in range(6):
            move = -torch.linalg.solve(curvature + caution * scale.diag(), slope)
            trial = moved(program, slots, move.clamp(-LONGEST_MOVE, LONGEST_MOVE).tolist())
            gain = loss - total(trial)
            if gain > 0:
                break
            caution = max(8 * caution, 1e-4)
        else:
            break
        program, loss, caution = trial, loss - gain, caution / 8
        if gain < enough and (caution < 1e-3 or gain < enough / 4):
            break
    return program


def intervals(program: Program, objective: Objective) -> Iterator[tuple[int, str, float, float]]:
    """Yields each step, constant and 95% interval of a program that was fitted to `objective`.

    The variance is Huber's sandwich over pairs of prompts, with what the priors leave open. It
    takes the rule and the lenses as given.
    """
    slots, stiffness = _slots(program, objective)
    curvature, pulls = _linearise(program, slots, objective)
    n_answers, pulls = objective.answers.numel(), pulls.unflatten(1, (-1, 2)).sum(2)
    prior = stiffness + VAGUENESS / n_answers * torch.eye(len(slots))
    inverse = torch.linalg.inv(curvature + prior)
    variance = inverse @ (pulls @ pulls.T + prior / n_answers) @ inverse
    for slot, error in zip(slots, variance.diagonal().sqrt().tolist(), strict=True):
        low, high = (slot.value(program, sign * Z_95 * error) for sign in (-1, 1))
        yield from ((step, slot.name, low, high) for step in slot.steps)


def _linearise(
    program: Program, slots: Sequence[Slot], objective: Objective
) -> tuple[Float[Tensor, "slot slot"], Float[Tensor, "slot batch"]]:
    """Returns half the Gauss–Newton curvature of the loss, and each prompt's part of half its
    slope, in the slots' coordinates."""
    states = list(program.states(objective.masked))
    held = objective.held(states)
    errors = objective.errors(program, held)
    slopes = errors.new_zeros(len(errors), len(slots), *errors.shape[1:])
    for index, slot in enumerate(slots):
        nudged, first = moved(program, [slot], [NUDGE]), slot.steps[0]
        # A refinement of an exact solver may read the last layer's residuals.
        last = first if program.solves and not program.shared else len(program.layers) - 1
        changed = islice(nudged.states(objective.masked, states[first], first), last - first + 2)
        later = torch.cat([objective.held(changed), held[last + 2 :]])
        slopes[first:, index] = objective.errors(nudged, later) - errors[first:]
    weights = (len(errors) * (errors.square().sum((1, 2), True) + RESOLUTION)).rsqrt()
    slopes *= weights[:, None] / NUDGE
    curvature = (slopes.flatten(2) @ slopes.flatten(2).mT).double().sum(0)
    pulls = slopes.mul_((weights * errors)[:, None]).sum((0, 2))
    return curvature.cpu(), pulls.double().cpu()
