"""Finds the best program of each name: a cheap fit for all, then longer ones for the leaders."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from icl_lens.analyses.programs.rules.family import PART, Family, Program
from icl_lens.analyses.programs.rules.own import UserFamily
from icl_lens.analyses.programs.search.board import CONTENDS, HOPELESS, Board, Key, key_of
from icl_lens.analyses.programs.search.climbing import climb_leaders
from icl_lens.analyses.programs.search.fitting import NEAR, improve
from icl_lens.analyses.programs.search.mixing import mix_rules, unmix

NEGLIGIBLE = 1e-3
"""The rise in the loss for which rates are set to 0."""


def search(board: Board, families: Iterable[Family]) -> tuple[list[Program], list[Program]]:
    """Returns the best program of each name and form, and those that were fitted to all prompts.

    A program that is no better than a special case of itself is left out. It is that simpler
    program, and no rival of it.
    """
    _start(board, families)
    climbed = set[Key]()
    for then in (mix_rules, unmix):
        climb_leaders(board, climbed)
        then(board)
    climb_leaders(board, climbed)
    leading = [
        one for one in board.best.values() if board.behind(one) < CONTENDS or _is_users(one.program)
    ]
    polished = board.each(lambda one: _polished(board, one.program), leading, "Fitting the leaders")
    board.best |= {key_of(program): board.judged(program) for program in polished}
    return [one.program for one in board.best.values() if not board.reduces(one)], polished


def _start(board: Board, families: Iterable[Family]) -> None:
    suited = (family.suited_to(board.masked, len(board.layers)) for family in families)
    fits = board.each(partial(_first_fits, board), list(filter(None, suited)), "Fitting programs")
    rough = [(program, board.second.loss(program)) for some in fits for program in some]

    def refit(fitted: tuple[Program, float]) -> Program:
        program, loss = fitted
        least = min(other for one, other in rough if one.solves == program.solves)
        is_near = loss < least + HOPELESS or _is_users(program)
        return improve(program, board.second, 3, NEAR) if is_near else program

    for program in board.each(refit, rough, "Refitting programs"):
        board.offer(program)


def _first_fits(board: Board, family: Family) -> list[Program]:
    """Returns a fit from scratch, and one that divides by k if that is clearly better. A causal
    model often does, and its rule might otherwise not come near enough to be refined."""
    fits, first = [], board.first
    for one in filter(None, (family, family.changes(board.masked).get("decay"))):
        start = one.starts(board.masked) | ({} if one is family else {"decay": 1.0})
        fits.append(improve(Program.of(one, board.layers, [start] * len(board.layers)), first, 2))
    kept = fits if first.loss(fits[-1]) < first.loss(fits[0]) - CONTENDS else fits[:1]
    return [improve(program, first, 5, NEAR, PART) for program in kept]


def _polished(board: Board, program: Program) -> Program:
    """Returns `program` fitted to all prompts, with 0 for each rate that does nothing, such as
    the last step of u."""
    program = improve(program, board.last, 5, NEAR**2, enough=1e-3)
    limit = board.second.loss(program) + NEGLIGIBLE
    for step in reversed(range(len(program.table))):
        for name in program.families[step].rates:
            if program.table[step].get(name):
                table = list(program.table)
                table[step] = {**table[step], name: 0.0}
                trial = replace(program, table=table)
                program = trial if board.second.loss(trial) <= limit else program
    return program


def _is_users(program: Program) -> bool:
    return isinstance(program.families[0], UserFamily)
