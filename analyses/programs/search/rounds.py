"""Finds the best program of each name, by adding, dropping and changing one part at a time.

A few families are fitted from scratch. From those that come near, every neighbour is tried on few
prompts, and one that promises to earn its price is fitted on more and judged on others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import PART, SECOND_RULE, Constants, Family, Program
from icl_lens.analyses.programs.rules.grammar import Parts
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.rules.own import UserFamily
from icl_lens.analyses.programs.search.fitting import improve
from icl_lens.analyses.programs.search.lenses import LensReadings
from icl_lens.analyses.programs.search.objective import Objective, log_loss
from icl_lens.progress import track
from icl_lens.threads import most_workers, side_by_side

T = TypeVar("T")
Key = tuple[str, bool]
"""A name, and whether the program keeps a w. Only the tests can choose between the two forms."""
Move = tuple[int, str]
"""Which of a program's rules changes, and in which part."""

FIRST_ANSWERS, SECOND_ANSWERS = 1_000, 4_000
"""How many answers, counting each k, the first two rounds fit. The last fits all that it has."""
HOPELESS, IN_THE_RUNNING, CONTENDS = 1.0, 0.4, 0.1
"""How far a cost may be behind the leader's, for the second round, a climb, and the last round."""
MOST_CLIMBS, MOST_SWEEPS, MOST_MIXTURES = 5, 3, 3
NEAR = 1e-3
"""The `caution` of a fit that starts near its optimum."""
NEGLIGIBLE = 1e-3
"""The rise in the loss for which rates are set to 0."""


class Candidate(NamedTuple):
    program: Program
    cost: float
    """Its loss on prompts that it was not fitted to, and the price of its parts."""


class Search:
    def __init__(
        self,
        fit: LensReadings,
        choose: LensReadings,
        shifted: Sequence[tuple[MaskedPrompts, Tensor]],
        layers: Sequence[int],
    ) -> None:
        """`shifted` has prompts of each shift, and the model's answers to them."""
        sizes = (max(48, n // len(fit.runner.asked)) for n in (FIRST_ANSWERS, SECOND_ANSWERS))
        self.first, self.second = (Objective(fit.first(size), layers) for size in sizes)
        self.last, self.judge = Objective(fit, layers), Objective(choose, layers)
        self.shifted, self.layers, self.ks = shifted, layers, list(fit.runner.ks)
        self.n_workers = most_workers(fit.runner.model.device)
        self.best: dict[Key, Candidate] = {}
        self.polished: list[Program] = []
        """The programs that were fitted to `last`, and so can be given intervals."""

    def run(self, families: Iterable[Family]) -> list[Program]:
        """Returns the best program of each name and form, unless it is no better than a special
        case of itself. Then it is that simpler program, and no rival of it."""
        suited = (family.suited_to(self.last.masked, len(self.layers)) for family in families)
        starts = [self._started(family) for family in suited if family]
        rough = self._each(
            lambda p: improve(p, self.first, 7, enough=0.01), starts, "Fitting programs"
        )
        losses = [self.second.loss(program) for program in rough]

        def refit(i: int) -> Program:
            is_near = losses[i] < min(losses) + HOPELESS or _is_users(rough[i])
            return improve(rough[i], self.second, 3 * is_near, NEAR)

        for program in self._each(refit, range(len(rough)), "Refitting programs"):
            self._offer(program)
        climbed = self._climb_leaders(set())
        self._mix_rules()
        self._climb_leaders(climbed)
        for key, (program, cost) in list(self.best.items()):
            if cost < self._least() + CONTENDS or _is_users(program):
                program = self._pruned(improve(program, self.last, 5, NEAR**2, enough=1e-3))
                self.best[key] = self._judged(program)
                self.polished.append(program)
        return [one.program for one in self.best.values() if not self._reduces(one)]

    def _each(self, work: Callable[[T], Program], items: Sequence[T], title: str) -> list[Program]:
        return side_by_side((partial(work, item) for item in track(items, title)), self.n_workers)

    def _started(self, family: Family) -> Program:
        start = {name: kind.start for name, kind in family.constants(self.last.masked).items()}
        return Program.of(family, self.layers, [start] * len(self.layers))

    def _judged(self, program: Program) -> Candidate:
        return Candidate(program, self.judge.loss(program) + program.price)

    def _least(self) -> float:
        return min(one.cost for one in self.best.values())

    def _offer(self, program: Program) -> bool:
        """Keeps `program` if it is the best of its name. A refinement must earn its place on
        shifted prompts too, and a change of a part must not lose more there than it gains."""
        key, new = _key(program), self._judged(program)
        if old := self.best.get(key):
            if (gain := old.cost - new.cost) <= 0:
                return False
            is_refined = set(program.shared) > set(old.program.shared)
            if is_refined or (
                program.price == old.program.price and program.families != old.program.families
            ):
                on_shifts = self._on_shifts(old.program) - self._on_shifts(program)
                if on_shifts < (PART if is_refined else -gain):
                    return False
        self.best[key] = new
        return True

    def _on_shifts(self, program: Program) -> float:
        shares = [
            (program.answers(masked)[-1][:, self.ks] - answers).square().sum()
            / (answers.square().sum() + 1e-20)
            for masked, answers in self.shifted
        ]
        return float(log_loss(torch.stack(shares)))

    def _climb_leaders(self, done: set[Key]) -> set[Key]:
        """Climbs from the leading names, and from ridge, which is the rival that matters most."""
        for _ in range(MOST_CLIMBS):
            ranked = sorted(self.best.items(), key=lambda item: item[1].cost)
            near = (key for key, one in ranked if one.cost < self._least() + IN_THE_RUNNING)
            ridge = (key for key in self.best if key[0] == "ridge")
            waiting = [key for key in (*near, *ridge) if key not in done]
            if not waiting:
                break
            done.add(
                key := next((k for k in waiting if not self._reduces(self.best[k])), waiting[0])
            )
            if not self._reduces(self.best[key]):
                self._climb(key)
        return done

    def _climb(self, key: Key) -> None:
        for _ in range(MOST_SWEEPS):
            before = self.best[key].program
            base = improve(before, self.first, 3, NEAR, enough=PART)
            moves, bar = self._moves(base), self.first.loss(base) + base.price
            quickly = partial(self._neighbour, base, self.first, 3, PART)
            trials = self._each(quickly, list(moves.items()), "Trying other parts")
            costs = [self.first.loss(trial) + trial.price for trial in trials]
            for cost, move, trial in sorted(
                zip(costs, moves, trials, strict=True), key=lambda t: t[:2]
            ):
                program = self.best[key].program
                family = self._moves(program).get(move)
                if cost > bar or family is None:
                    continue
                also = [trial] if program is before else []
                self._offer(
                    self._neighbour(program, self.second, 5, PART / 2, (move, family), *also)
                )
            if _structure(self.best[key].program) == _structure(before):
                break

    def _moves(self, program: Program) -> dict[Move, Family]:
        masked, squashes = self.last.masked, program.families[0].squashes
        return {
            (span, part): other
            for span, (family, _) in enumerate(program.spans)
            for part, other in {**family.changes(masked), **family.drops()}.items()
            # Rules that follow one another have one kind of answer, and share no refinement.
            if len(program.spans) == 1
            or (other.squashes == squashes and part not in {*program.shared} - {*family.shared})
        }

    def _neighbour(
        self,
        program: Program,
        objective: Objective,
        n_iterations: int,
        enough: float,
        move: tuple[Move, Family],
        *starts: Program,
    ) -> Program:
        """Returns `program` with one rule changed, fitted from the best of a few starts."""
        (span, _), family = move
        old, steps = program.spans[span]
        families = [family if i in steps else one for i, one in enumerate(program.families)]
        tables = [self._inherited(old, family, constants) for constants in program.table]
        for choice in range(len(tables[0])):
            table = [
                tables[i][choice] if i in steps else own for i, own in enumerate(program.table)
            ]
            starts += (Program(families, program.layers, table),)
        return improve(min(starts, key=objective.loss), objective, n_iterations, NEAR, enough)

    def _inherited(self, old: Family, new: Family, constants: Constants) -> list[Constants]:
        """Returns constants for `new`: those of `old` where it has them, with the others first at
        rest and then at their usual start; and the usual start of all."""
        ours, theirs = (one.constants(self.last.masked) for one in (new, old))
        usual = {name: kind.start for name, kind in ours.items()}
        kept = {
            name: constants[name] * ((ours[name].unit or usual[name]) / (kind.unit or kind.start))
            for name, kind in theirs.items()
            if name in ours and name in constants
        }
        at_rest = {name: 0.0 for name, kind in ours.items() if kind.unit is not None}
        return [usual | at_rest | kept, usual | kept, usual]

    def _mix_rules(self) -> None:
        """Tries programs whose first layers take one rule of the grammar, and the rest another."""
        ranked = sorted(self.best.values(), key=lambda one: one.cost)
        rules = [p for p, _ in ranked if len(p.spans) == 1 and isinstance(p.families[0], Parts)]
        if not rules or self._judged(rules[0]).cost > self._least() + HOPELESS:
            return
        pairs = {
            (i, j) for i, j in product(range(len(rules)), repeat=2) if i != j and min(i, j) < 2
        }
        splices = (list(_splices(rules[i], rules[j])) for i, j in sorted(pairs))
        starts = [min(some, key=self.first.loss) for some in splices if some]
        starts = sorted(starts, key=self.first.loss)[:MOST_MIXTURES]
        quickly = partial(improve, objective=self.first, n_iterations=5, enough=0.01)
        for program in self._each(quickly, starts, "Trying layers that differ"):
            if self._judged(program).cost < self._least() + 2 * SECOND_RULE:
                self._offer(improve(program, self.second, 4, NEAR))

    def _reduces(self, candidate: Candidate) -> bool:
        """Returns whether a program of a name that is a special case of its own costs no more."""
        program, cost = candidate
        simpler = {one.name for family, _ in program.spans for one in family.drops().values()}
        if len(program.spans) > 1:
            simpler = {name for name, _ in self.best if " + " not in name}
        others = (one for (name, _), one in self.best.items() if name in simpler - {program.name})
        return any(one.cost <= cost for one in others)

    def _pruned(self, program: Program) -> Program:
        """Returns `program` with 0 for each rate that does nothing, such as the last step of u."""
        limit = self.second.loss(program) + NEGLIGIBLE
        for step in reversed(range(len(program.table))):
            for name in program.families[step].rates:
                if program.table[step].get(name):
                    table = list(program.table)
                    table[step] = {**table[step], name: 0.0}
                    trial = replace(program, table=table)
                    program = trial if self.second.loss(trial) <= limit else program
        return program


def _key(program: Program) -> Key:
    return program.name, program.keeps_w


def _is_users(program: Program) -> bool:
    return isinstance(program.families[0], UserFamily)


def _structure(program: Program) -> list[set[str]]:
    """Returns the parts of each rule, other than its refinements."""
    return [set(family.parts.split()) - set(family.shared) for family, _ in program.spans]


def _splices(first: Program, then: Program) -> Iterator[Program]:
    """Yields the first steps of one program followed by the rest of another, at each boundary."""
    if first.families[0].squashes != then.families[0].squashes or set(first.shared) & set(
        then.shared
    ):
        return
    for cut in range(1, len(first.layers)):
        families = [*first.families[:cut], *then.families[cut:]]
        yield Program(families, first.layers, [*first.table[:cut], *then.table[cut:]])
