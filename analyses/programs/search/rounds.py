"""Finds the best program of each name, by adding, dropping and changing one part at a time.

A few families are fitted from scratch. From those that come near, every neighbour is tried on few
prompts, and one that promises to earn its price is fitted on more and judged on others.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import PART, Constants, Family, Program
from icl_lens.analyses.programs.rules.grammar import Parts
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.rules.own import UserFamily
from icl_lens.analyses.programs.search.fitting import improve
from icl_lens.analyses.programs.search.lenses import LensReadings
from icl_lens.analyses.programs.search.objective import Objective, log_loss
from icl_lens.progress import track
from icl_lens.threads import most_workers, side_by_side

A = TypeVar("A")
B = TypeVar("B")
Key = tuple[tuple[str, str], ...]
"""The name and the form of each of a program's rules. The search keeps the best of each."""
Move = tuple[int, str]
"""Which of a program's rules changes, and in which part."""

FIRST_ANSWERS, SECOND_ANSWERS = 1_000, 4_000
"""How many answers, counting each k, the first two rounds fit. The last fits all that it has."""
HOPELESS, IN_THE_RUNNING, CONTENDS = 1.0, 0.4, 0.1
"""How far a cost may be behind the leader's, for the second round, a climb, and the last round."""
MOST_CLIMBS, MOST_SWEEPS, MOST_MIXTURES = 5, 3, 2
NEAR = 1e-3
"""The `caution` of a fit that starts near its optimum."""
NEGLIGIBLE = 1e-3
"""The rise in the loss for which rates are set to 0."""


def first_size(n_asked: int, n_answers: int = FIRST_ANSWERS) -> int:
    """Returns how many prompts an early round fits."""
    return max(48, n_answers // n_asked)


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
        sizes = (first_size(len(fit.runner.asked), n) for n in (FIRST_ANSWERS, SECOND_ANSWERS))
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
        starts = self._each(
            self._started, [family for family in suited if family], "Starting programs"
        )
        rough = self._each(
            lambda p: improve(p, self.first, 5, NEAR, PART),
            [p for some in starts for p in some],
            "Fitting programs",
        )
        losses = [self.second.loss(program) for program in rough]

        def refit(i: int) -> Program:
            alike = (
                loss for p, loss in zip(rough, losses, strict=True) if p.solves == rough[i].solves
            )
            is_near = losses[i] < min(alike) + HOPELESS or _is_users(rough[i])
            return improve(rough[i], self.second, 3 * is_near, NEAR)

        for program in self._each(refit, range(len(rough)), "Refitting programs"):
            self._offer(program)
        climbed = self._climb_leaders(set())
        self._mix_rules()
        self._climb_leaders(climbed)
        self._unmix()
        self._climb_leaders(climbed)
        leading = [
            one.program
            for one in self.best.values()
            if self._behind(one) < CONTENDS or _is_users(one.program)
        ]
        self.polished = self._each(self._polished, leading, "Fitting the leaders")
        self.best |= {_key(program): self._judged(program) for program in self.polished}
        return [one.program for one in self.best.values() if not self._reduces(one)]

    def _each(self, work: Callable[[A], B], items: Sequence[A], title: str) -> list[B]:
        return side_by_side((partial(work, item) for item in track(items, title)), self.n_workers)

    def _started(self, family: Family) -> list[Program]:
        """Returns a first fit, and one that divides by k if that is clearly better. A causal model
        often does, and its rule might otherwise not come near enough to be refined."""
        masked, fits = self.last.masked, []
        for one in filter(None, (family, family.changes(masked).get("decay"))):
            start = one.starts(masked) | ({} if one is family else {"decay": 1.0})
            program = Program.of(one, self.layers, [start] * len(self.layers))
            fits.append(improve(program, self.first, 2))
        return fits if self.first.loss(fits[-1]) < self.first.loss(fits[0]) - CONTENDS else fits[:1]

    def _judged(self, program: Program) -> Candidate:
        return Candidate(program, self.judge.loss(program) + program.price)

    def _behind(self, candidate: Candidate) -> float:
        """Returns how far a cost is behind the leader's. An exact solver fits the lenses of any
        good learner, so programs that take steps and those that solve have a leader each."""
        alike = (
            one for one in self.best.values() if one.program.solves == candidate.program.solves
        )
        return candidate.cost - min(one.cost for one in alike)

    def _offer(self, program: Program) -> bool:
        """Keeps `program` if it is the best of its name. A refinement must earn its place on
        shifted prompts too, and a change of a part must not lose more there than it gains."""
        if [one.name for one in program.families[:2]] == ["smoother", "softmax-gd"]:
            # The first step's residuals are the labels, so it is a step of the second name too.
            first = program.families[0].changes(self.last.masked)["residuals"]
            program = replace(program, families=[first, *program.families[1:]])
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
        for _ in range(MOST_CLIMBS):
            waiting = [
                key
                for key, one in self.best.items()
                if key not in done and self._behind(one) < IN_THE_RUNNING and not self._reduces(one)
            ]
            if not waiting:
                break
            done.add(key := min(waiting, key=lambda key: self._behind(self.best[key])))
            self._climb(key)
        return done

    def _climb(self, key: Key) -> None:
        """Tries every neighbour quickly, and then applies those that promise, the best first."""
        for _ in range(MOST_SWEEPS):
            before = self.best[key].program
            base = improve(before, self.first, 3, NEAR, enough=PART)
            moves, bar = self._moves(base), self.first.loss(base) + base.price
            jobs = [(base, *change, self.first, 3, PART) for change in moves.values()]
            trials = self._each(lambda job: self._changed(*job), jobs, "Trying other parts")
            costs = [self.first.loss(trial) + trial.price for trial in trials]
            for cost, move, trial in sorted(
                zip(costs, moves, trials, strict=True), key=lambda t: t[:2]
            ):
                program = self.best[key].program
                if cost < bar and (change := self._moves(program).get(move)):
                    also = [trial] if program is before else []
                    self._offer(self._changed(program, *change, self.second, 5, PART / 2, *also))
            if _structure(self.best[key].program) == _structure(before):
                break

    def _moves(self, program: Program) -> dict[Move, tuple[Family, list[int]]]:
        """Returns each neighbour's new rule, and its steps. Rules that follow one another have one
        kind of answer, and share no refinement."""
        found: dict[Move, tuple[Family, list[int]]] = {}
        for span, (family, steps) in enumerate(program.spans):
            taken = {"tanh", *program.shared} - {*family.shared} if len(program.spans) > 1 else ()
            neighbours = {**family.changes(self.last.masked), **family.drops()}
            found |= {
                (span, part): (one, steps) for part, one in neighbours.items() if part not in taken
            }
        return found

    def _changed(
        self,
        program: Program,
        family: Family,
        steps: Sequence[int],
        objective: Objective,
        n_iterations: int,
        enough: float,
        *starts: Program,
    ) -> Program:
        """Returns `program` with another rule at `steps`, fitted from the best of a few starts."""
        families = [family if i in steps else one for i, one in enumerate(program.families)]
        choices = [
            self._inherited(old, new, constants)
            for old, new, constants in zip(program.families, families, program.table, strict=True)
        ]
        starts += tuple(
            Program(families, program.layers, table) for table in zip(*choices, strict=True)
        )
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
        """Tries programs whose first layers take one rule of the grammar, and the rest another.

        One of the two is a leader's. The other is its neighbour of another name, or the next best.
        The boundary starts at either end and in the middle, and the best few then move it.
        """
        ranked = sorted(self.best.values(), key=lambda one: one.cost)
        rules = [
            one
            for one in ranked
            if isinstance(one.program.families[0], Parts) and not self._reduces(one)
        ]
        leaders = [one.program for one in rules[:2] if self._behind(one) < IN_THE_RUNNING]
        n_steps, trials = len(self.layers), list[tuple[Program, Family, range]]()
        for leader in leaders if n_steps > 1 else ():
            own = leader.families[0]
            others = [*own.drops().values(), *own.changes(self.last.masked).values()]
            others += [one.families[0] for one in leaders]
            named = {
                one.name: _plain(one) for one in reversed(others) if one.squashes == own.squashes
            }
            ends = {range(1), range(n_steps // 2), range(n_steps // 2, n_steps)}
            trials += [
                (leader, one, steps)
                for name, one in named.items()
                if name != own.name
                for steps in sorted(ends, key=list)
            ]

        def fitted(trial: tuple[Program, Family, range], n_iterations: int) -> Program:
            return self._changed(*trial, self.first, n_iterations, PART)

        rough = self._each(partial(fitted, n_iterations=2), trials, "Trying layers that differ")
        ranks = sorted(range(len(trials)), key=lambda i: self._judged(rough[i]).cost)
        for i in ranks[:MOST_MIXTURES]:
            best, (leader, family, steps) = (
                self._judged(improve(rough[i], self.first, 5, NEAR, PART)),
                trials[i],
            )
            while self._behind(best) < IN_THE_RUNNING:
                cut = steps.start or steps.stop
                cuts = [at for at in (cut - 1, cut + 1) if 0 < at < n_steps]
                spans = [range(at, n_steps) if steps.start else range(at) for at in cuts]
                found = self._each(
                    partial(fitted, n_iterations=7),
                    [(leader, family, s) for s in spans],
                    "Moving the boundary",
                )
                moved = min(
                    zip(map(self._judged, found), spans, strict=True),
                    key=lambda pair: pair[0].cost,
                    default=None,
                )
                if moved is None or moved[0].cost > best.cost - PART:
                    self._offer(improve(best.program, self.second, 4, NEAR))
                    break
                best, steps = moved

    def _unmix(self) -> None:
        """Tries each rule of a leading program of two rules at all layers. The two may only have
        made up for a part that the search had not found."""
        leaders = [one.program for one in self.best.values() if self._behind(one) < CONTENDS]
        jobs = [(p, one) for p in leaders if len(p.spans) > 1 for one, _ in p.spans]
        steps = range(len(self.layers))
        for program in self._each(
            lambda job: self._changed(*job, steps, self.second, 8, PART / 2),
            jobs,
            "Trying one rule",
        ):
            self._offer(program)

    def _reduces(self, candidate: Candidate) -> bool:
        """Returns whether a special case of a program, with fewer parts, costs no more."""
        (program, cost), key = candidate, _key(candidate.program)
        simpler = {
            (*key[:span], (one.name, one.form), *key[span + 1 :])
            for span, (family, _) in enumerate(program.spans)
            for one in family.drops().values()
        }
        simpler |= {
            k for k, one in self.best.items() if len(k) < len(key) and not one.program.solves
        }
        return any(self.best[k].cost <= cost for k in (simpler - {key}) & self.best.keys())

    def _polished(self, program: Program) -> Program:
        """Returns `program` fitted to all prompts, with 0 for each rate that does nothing, such as
        the last step of u."""
        program = improve(program, self.last, 5, NEAR**2, enough=1e-3)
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
    return tuple((family.name, family.form) for family, _ in program.spans)


def _is_users(program: Program) -> bool:
    return isinstance(program.families[0], UserFamily)


def _structure(program: Program) -> list[set[str]]:
    """Returns the parts of each rule, other than its refinements."""
    return [set(family.parts.split()) - set(family.shared) for family, _ in program.spans]


def _plain(family: Family) -> Family:
    """Returns `family` without its refinements."""
    return _plain(family.drops()[family.shared[0]]) if family.shared else family
