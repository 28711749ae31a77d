"""Moves from a program to its neighbours, which add, drop or change one part.

Every neighbour is tried on few prompts. One that promises to earn its price is fitted on more.
"""

from collections.abc import Sequence

from icl_lens.analyses.programs.rules.family import PART, Constants, Family, Program
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.board import IN_THE_RUNNING, Board, Key
from icl_lens.analyses.programs.search.fitting import NEAR, improve
from icl_lens.analyses.programs.search.objective import Objective

MOST_CLIMBS, MOST_SWEEPS = 5, 3
Move = tuple[int, str]
"""Which of a program's rules changes, and in which part."""


def climb_leaders(board: Board, done: set[Key]) -> None:
    """Climbs from the leading programs that are not in `done`, and adds them to it."""
    for _ in range(MOST_CLIMBS):
        behind = {key: board.behind(one) for key, one in board.best.items() if key not in done}
        near = (key for key in behind if behind[key] < IN_THE_RUNNING)
        waiting = [key for key in near if not board.reduces(board.best[key])]
        if not waiting:
            break
        done.add(key := min(waiting, key=behind.__getitem__))
        for _ in range(MOST_SWEEPS):
            before = _structure(board.best[key].program)
            _sweep(board, key)
            if _structure(board.best[key].program) == before:
                break


def _sweep(board: Board, key: Key) -> None:
    """Tries every neighbour quickly, and then applies those that promise, the best first."""
    before, first = board.best[key].program, board.first
    base = improve(before, first, 3, NEAR, enough=PART)
    moves, bar = _moves(base, board.masked), first.loss(base) + base.price

    def tried(move: Move) -> Program:
        return changed(board, base, *moves[move], first, 3, PART)

    trials = dict(zip(moves, board.each(tried, list(moves), "Trying other parts"), strict=True))
    for cost, move in sorted((first.loss(one) + one.price, move) for move, one in trials.items()):
        program = board.best[key].program
        if cost < bar and (change := _moves(program, board.masked).get(move)):
            also = [trials[move]] if program is before else []
            board.offer(changed(board, program, *change, board.second, 5, PART / 2, *also))


def _structure(program: Program) -> list[set[str]]:
    """Returns the parts of each rule, other than its refinements."""
    return [set(family.parts.split()) - set(family.shared) for family, _ in program.spans]


def _moves(program: Program, masked: MaskedPrompts) -> dict[Move, tuple[Family, list[int]]]:
    """Returns each neighbour's new rule, and its steps. Rules that follow one another have one
    kind of answer, and share no refinement."""
    found: dict[Move, tuple[Family, list[int]]] = {}
    for span, (family, steps) in enumerate(program.spans):
        taken = {"tanh", *program.shared} - {*family.shared} if len(program.spans) > 1 else ()
        for part, other in {**family.changes(masked), **family.drops()}.items():
            if part not in taken:
                found[span, part] = other, steps
    return found


def changed(
    board: Board,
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
    by_step = zip(program.families, families, program.table, strict=True)
    tables = zip(*(_inherited(*one, board.masked) for one in by_step), strict=True)
    starts += tuple(Program(families, program.layers, table) for table in tables)
    return improve(min(starts, key=objective.loss), objective, n_iterations, NEAR, enough)


def _inherited(
    old: Family, new: Family, constants: Constants, masked: MaskedPrompts
) -> list[Constants]:
    """Returns constants for `new`: those of `old` where it has them, with the others first at
    rest and then at their usual start; and the usual start of all."""
    ours, usual = new.constants(masked), new.starts(masked)
    kept = {
        name: constants[name] * ((ours[name].unit or usual[name]) / (kind.unit or kind.start))
        for name, kind in old.constants(masked).items()
        if name in ours
    }
    at_rest = {name: 0.0 for name, kind in ours.items() if kind.unit is not None}
    return [usual | at_rest | kept, usual | kept, usual]
