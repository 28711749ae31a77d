"""The best program so far of each name, and the prompts on which programs are fitted and judged."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import PART, Family, Program
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.lenses import LensReadings
from icl_lens.analyses.programs.search.objective import Objective, log_loss
from icl_lens.progress import track
from icl_lens.threads import most_workers, side_by_side

A = TypeVar("A")
B = TypeVar("B")
Key = tuple[tuple[str, str], ...]
"""The name and the form of each of a program's rules."""

FIRST_ANSWERS, SECOND_ANSWERS = 1_000, 4_000
"""How many answers, counting each k, the first two rounds fit. The last fits all that it has."""
HOPELESS, IN_THE_RUNNING, CONTENDS = 1.0, 0.4, 0.1
"""How far a cost may be behind the leader's, for the second round, a climb, and the last round."""


def round_size(n_asked: int, n_answers: int = FIRST_ANSWERS) -> int:
    """Returns how many prompts an early round fits."""
    return max(48, n_answers // n_asked)


class Candidate(NamedTuple):
    program: Program
    cost: float
    """Its loss on prompts that it was not fitted to, and the price of its parts."""


class Board:
    def __init__(
        self,
        fit: LensReadings,
        choose: LensReadings,
        shifted: Sequence[tuple[MaskedPrompts, Tensor]],
        layers: Sequence[int],
    ) -> None:
        """`shifted` has prompts of each shift, and the model's answers to them."""
        sizes = (round_size(len(fit.runner.asked), n) for n in (FIRST_ANSWERS, SECOND_ANSWERS))
        self.first, self.second = (Objective(fit.first(size), layers) for size in sizes)
        self.last, self.judge = Objective(fit, layers), Objective(choose, layers)
        self.masked, self.shifted, self.layers = fit.masked, shifted, layers
        self.ks, self.n_workers = list(fit.runner.ks), most_workers(fit.runner.model.device)
        self.best: dict[Key, Candidate] = {}

    def each(self, work: Callable[[A], B], items: Sequence[A], title: str) -> list[B]:
        return side_by_side((partial(work, item) for item in track(items, title)), self.n_workers)

    def judged(self, program: Program) -> Candidate:
        return Candidate(program, self.judge.loss(program) + program.price)

    def behind(self, candidate: Candidate) -> float:
        """Returns how far a cost is behind the leader's. An exact solver fits the lenses of any
        good learner, so programs that take steps and those that solve have a leader each."""
        solves = candidate.program.solves
        return candidate.cost - min(c for one, c in self.best.values() if one.solves == solves)

    def offer(self, program: Program) -> None:
        """Keeps `program` if it is the best of its name and form."""
        if [one.name for one in program.families[:2]] == ["smoother", "softmax-gd"]:
            # The first step's residuals are the labels, so it is a step of the second name too.
            first = program.families[0].changes(self.masked)["residuals"]
            program = replace(program, families=[first, *program.families[1:]])
        key, new = key_of(program), self.judged(program)
        if key not in self.best or self._beats(new, self.best[key]):
            self.best[key] = new

    def _beats(self, new: Candidate, old: Candidate) -> bool:
        """A refinement must earn its place on shifted prompts too, and another part in the place
        of one must not lose more there than it gains."""
        gain, ours, theirs = old.cost - new.cost, new.program, old.program
        is_refined = set(ours.shared) > set(theirs.shared)
        is_exchanged = ours.price == theirs.price and ours.families != theirs.families
        if gain <= 0 or not (is_refined or is_exchanged):
            return gain > 0
        return self._on_shifts(theirs) - self._on_shifts(ours) >= (PART if is_refined else -gain)

    def _on_shifts(self, program: Program) -> float:
        shares = []
        for masked, answers in self.shifted:
            miss = program.answers(masked)[-1][:, self.ks] - answers
            shares.append(miss.square().sum() / (answers.square().sum() + 1e-20))
        return float(log_loss(torch.stack(shares)))

    def reduces(self, candidate: Candidate) -> bool:
        """Returns whether a special case of a program, with fewer parts, costs no more."""
        (program, cost), key = candidate, key_of(candidate.program)
        simpler = set(product(*(_special_cases(family) for family, _ in program.spans)))
        simpler |= {
            k for k, one in self.best.items() if len(k) < len(key) and not one.program.solves
        }
        return any(self.best[k].cost <= cost for k in (simpler - {key}) & self.best.keys())


def key_of(program: Program) -> Key:
    return tuple((family.name, family.form) for family, _ in program.spans)


def _special_cases(family: Family) -> Iterator[tuple[str, str]]:
    """Yields the name and form of a family, and of each that has only some of its parts."""
    found, waiting = {family}, [family]
    while waiting:
        waiting += (new := set(waiting.pop().drops().values()) - found)
        found |= new
    yield from {(one.name, one.form) for one in found}
