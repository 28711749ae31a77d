"""Programs whose first layers take one rule of the grammar, and whose later ones take another."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from icl_lens.analyses.programs.rules.family import PART, Family, Program
from icl_lens.analyses.programs.rules.grammar import Parts
from icl_lens.analyses.programs.search.board import CONTENDS, IN_THE_RUNNING, Board, Candidate
from icl_lens.analyses.programs.search.climbing import changed
from icl_lens.analyses.programs.search.fitting import NEAR, improve

MOST_MIXTURES = 2


class Mixture(NamedTuple):
    leader: Program
    other: Family
    steps: range
    """The first or the last steps, at which the other rule replaces the leader's."""

    def with_boundary_moved(self) -> list["Mixture"]:
        n_steps, is_last = len(self.leader.layers), self.steps.start > 0
        cut = self.steps.start if is_last else self.steps.stop
        cuts = (at for at in (cut - 1, cut + 1) if 0 < at < n_steps)
        return [self._replace(steps=range(at, n_steps) if is_last else range(at)) for at in cuts]


def mix_rules(board: Board) -> None:
    """Tries many mixtures briefly. The best few then move their boundary while that helps."""

    def fitted(n_iterations: int, mixture: Mixture) -> Candidate:
        return board.judged(changed(board, *mixture, board.first, n_iterations, PART))

    mixtures = list(_mixtures(board))
    rough = board.each(partial(fitted, 2), mixtures, "Trying layers that differ")
    ranked = sorted(zip(rough, mixtures, strict=True), key=lambda pair: pair[0].cost)
    for best, mixture in ranked[:MOST_MIXTURES]:
        best = board.judged(improve(best.program, board.first, 5, NEAR, PART))
        while board.behind(best) < IN_THE_RUNNING:
            moved = mixture.with_boundary_moved()
            found = zip(
                board.each(partial(fitted, 7), moved, "Moving the boundary"), moved, strict=True
            )
            better = [pair for pair in found if pair[0].cost <= best.cost - PART]
            if not better:
                board.offer(improve(best.program, board.second, 4, NEAR))
                break
            best, mixture = min(better, key=lambda pair: pair[0].cost)


def _mixtures(board: Board) -> Iterator[Mixture]:
    """One rule is a leader's. The other is its neighbour of another name, or the other leader's.
    The boundary is after the first step, or in the middle."""
    ranked, n_steps = sorted(board.best.values(), key=lambda one: one.cost), len(board.layers)
    of_grammar = (one for one in ranked if isinstance(one.program.families[0], Parts))
    rules = [one for one in of_grammar if not board.reduces(one)]
    leaders = [one.program for one in rules[:2] if board.behind(one) < IN_THE_RUNNING]
    ends = sorted({range(1), range(n_steps // 2), range(n_steps // 2, n_steps)}, key=list)
    for leader in leaders if n_steps > 1 else ():
        own = leader.families[0]
        others = [*own.drops().values(), *own.changes(board.masked).values()]
        others += [one.families[0] for one in leaders]
        named = {one.name: _plain(one) for one in reversed(others) if one.squashes == own.squashes}
        named.pop(own.name)
        yield from (Mixture(leader, other, steps) for other in named.values() for steps in ends)


def _plain(family: Family) -> Family:
    """Returns `family` without its refinements."""
    return _plain(family.drops()[family.shared[0]]) if family.shared else family


def unmix(board: Board) -> None:
    """Tries each rule of a leading mixture at all layers. The two may only have made up for a
    part that the search had not found."""

    def fitted(mixture: Mixture) -> Program:
        return changed(board, *mixture, board.second, 8, PART / 2)

    leaders = [one.program for one in board.best.values() if board.behind(one) < CONTENDS]
    every = range(len(board.layers))
    jobs = [Mixture(p, rule, every) for p in leaders if len(p.spans) > 1 for rule, _ in p.spans]
    for program in board.each(fitted, jobs, "Trying one rule"):
        board.offer(program)
