"""A verdict for each layer, because late layers seldom tell good solvers apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Family
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.scores import entry
from icl_lens.analyses.programs.tests import acceptance as limits
from icl_lens.analyses.programs.tests.acceptance import Entry, least, size
from icl_lens.analyses.programs.tests.edits import Moves
from icl_lens.analyses.programs.tests.inside import Inside
from icl_lens.analyses.programs.tests.stitching import NONE
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row

APART = 0.1
"""Two programs differ at a layer if they are surely this far apart: in the log of their distances
from its lens, or in the share of its edits' moves that they miss."""
SLIGHT = 0.01
"""Added to both distances, since good solvers all differ a little on a converged lens."""
MATTERS = 0.1
"""Edits count at a layer if they move the answers by this share of the most that any layer's do."""


@dataclass(frozen=True)
class LayerJudge:
    chosen: Entry
    entries: Sequence[Entry]
    """Every program, the nearest first."""
    stepping: Inside | None
    """The nearest program that predicts moves of the examples' edits."""
    masked: MaskedPrompts
    """Some prompts, on which a step is compared with its special cases."""

    def rows(self) -> Iterator[Row]:
        """Yields a row of `program_layers` for each layer from 1."""
        inside, program = self.chosen.inside, self.chosen.score.program
        assert inside is not None
        for layer, is_needed in enumerate(inside.stitched.needed, start=1):
            recovered = size(entry(inside.stitched.recovered, layer - 1)) if is_needed else None
            failed = ["stitching"] if recovered is not None and recovered < limits.RECOVERED else []
            row: Row = {"layer": layer, "recovered": recovered, "rule": NONE, "verdict": "idle"}
            if layer in program.layers:
                step = program.layers.index(layer)
                standings = self._rivals(step)
                failed += [*self._failures(inside, step), *["rivals"] * (1 in standings.values())]
                row["distance"] = size(entry(self.chosen.score.lenses, step))
                if moves := self._edits(inside, layer):
                    row["edit_correlation"] = size(moves.correlation) if inside.edits else None
                    row["edits_count"] = self._matters(inside, layer)
                if not program.is_idle(step):
                    ties = ", ".join(name for name, standing in standings.items() if standing >= 0)
                    row |= {"rule": program.families[step].name, "ties": ties or None}
                    row["verdict"] = "consistent" if ties else "identified"
            yield row | ({"verdict": "unexplained", "failed": ", ".join(failed)} if failed else {})

    def _failures(self, inside: Inside, step: int) -> Iterator[str]:
        """Yields the tests that fail at one layer. The last layer's lens is the answer itself."""
        score, layer = self.chosen.score, inside.program.layers[step]
        distance, before = (entry(score.lenses, at) for at in (step, max(0, step - 1)))
        # Where the program stands still and the lens moves away from it, the model took a step.
        is_left = inside.program.is_idle(step) and least(_further(distance, before), 1) > APART
        if size(distance) > limits.LENS or is_left:
            yield "lenses"
        if layer == inside.program.layers[-1] and size(score.answers) > limits.ANSWERS:
            yield "answers"
        there = (one for one in inside.states if layer in one.layers)
        margins = [(one, entry(one.above_floor, one.layers.index(layer))) for one in there]
        if margins and not limits.state_is_there(margins, inside.stitched.moved).passed:
            yield "state"
        if (moves := self._edits(inside, layer)) and self._matters(inside, layer):
            outcomes = limits.edits_carry([moves]) if inside.edits else [limits.stays_still(moves)]
            yield from (outcome.test for outcome in outcomes if not outcome.passed)

    def _edits(self, inside: Inside, layer: int) -> Moves | None:
        """Returns a program's edits at a layer. One that predicts no move borrows `stepping`'s."""
        edits = inside.edits or (self.stepping.edits if self.stepping else {})
        there = [moves for (_, at), moves in edits.items() if at == layer]
        return Moves.pooled(there) if there else None

    def _matters(self, inside: Inside, layer: int) -> bool:
        every = {at: self._edits(inside, at) for at in inside.program.layers}
        sizes = {at: float(m.predicted.square().sum()) for at, m in every.items() if m}
        return sizes.get(layer, 0) >= MATTERS * max(sizes.values())

    def _rivals(self, step: int) -> dict[str, int]:
        """Returns for each other rule, the nearest first, 1 if it surely does better, −1 if it
        surely does worse, and else 0. Of several programs that apply it, the best counts."""
        own = self.chosen.score.program.families[step].name
        rivals = [one for one in self.entries if one.score.program.families[step].name != own]
        found: dict[str, int] = {}
        for rival in rivals:
            gaps, name = list(self._gaps(rival, step)), rival.score.program.families[step].name
            is_worse = any(least(gap, len(rivals)) > APART for gap in gaps)
            is_better = any(least(gap.apply(torch.neg), len(rivals)) > APART for gap in gaps)
            standing = min(is_better - is_worse, 0 if rival.is_ruled_out else 1)
            found[name] = max(found.get(name, -1), standing)
        return found | {name: max(found.get(name, 0), 0) for name in self._simpler(step)}

    def _simpler(self, step: int) -> Iterator[str]:
        """Yields the special cases of the rule that take nearly the same step at this layer, as a
        softmax does an unnormalised one's if its damping dwarfs its sum."""
        program, masked = self.chosen.score.program, self.masked
        family, constants = program.families[step], program.table[step]
        before = list(program.states(masked))[step]

        def taken(rule: Family) -> Tensor:
            after = rule.step(
                masked, before, {name: constants[name] for name in rule.starts(masked)}
            )
            return (after["answer"] - before["answer"]).flatten().nan_to_num(0, 0, 0)

        for other in family.drops().values() if step else ():
            if other.name != family.name and other.registers == family.registers:
                alike = torch.cosine_similarity(taken(family), taken(other), dim=0)
                yield from [other.name] if alike**2 > 1 - SLIGHT else []

    def _gaps(self, rival: Entry, step: int) -> Iterator[Estimate]:
        """Yields by how much a rival does worse: on the lens, and on edits if it was examined."""
        theirs, ours = (entry(one.score.lenses, step) for one in (rival, self.chosen))
        yield _further(theirs, ours)
        layer, misses = self.chosen.score.program.layers[step], []
        for inside in filter(None, (rival.inside, self.chosen.inside)):
            if (moves := self._edits(inside, layer)) and self._matters(inside, layer):
                misses.append(moves.miss(is_still=not inside.edits))
        if len(misses) == 2:
            yield misses[0] - misses[1]


def _further(distance: Estimate, than: Estimate) -> Estimate:
    return distance.apply(lambda a, b: ((a + SLIGHT) / (b + SLIGHT)).log(), than)
