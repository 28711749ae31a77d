"""The five tests that a program must pass, their thresholds, and the verdicts that follow.

docs/extraction.md says where each threshold comes from.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from icl_lens.analyses.programs.rules.family import ANSWER
from icl_lens.analyses.programs.search.scores import Score, entry
from icl_lens.analyses.programs.tests.edits import Moves, Place
from icl_lens.analyses.programs.tests.inside import Inside
from icl_lens.analyses.programs.tests.state import Decoded
from icl_lens.stats.estimate import Estimate
from icl_lens.stats.significance import threshold

LENS = 0.35
"""The largest unexplained share of any layer's answer lens."""
ANSWERS = 0.03
"""The unexplained share of the model's answers."""
TIE = 0.02
"""A program is beaten only if its mean log distance is surely this much above a rival's."""
ABOVE_FLOOR = 0.05
"""The R² by which a part of the state must beat its floors, as for any probe."""
RECOVERED = 0.8
"""The least share, of what stitching `none` changes, that a program must leave unchanged."""
ALIKE, SLOPE = 0.5, 2.0
"""Edits' moves must correlate surely above the first, with a slope within this factor of 1."""
NO_MOVE = 0.1
"""If a program predicts no move, the model's must be below this share of a stepping rival's."""
OF_EDITS = ("edits", "edit_slope", "no_move", "grafts")


@dataclass(frozen=True)
class Outcome:
    test: str
    value: Estimate
    threshold: float
    passed: bool


@dataclass(eq=False)
class Entry:
    """One program, and what has been found out about it so far."""

    score: Score
    outcomes: list[Outcome] = field(default_factory=list)
    inside: Inside | None = None

    @property
    def name(self) -> str:
        return self.score.program.name

    @property
    def n_failed(self) -> int:
        return sum(not outcome.passed for outcome in self.outcomes)

    @property
    def is_ruled_out(self) -> bool:
        """Whether it fits well only for its freedom, so that it counts against no other program.

        An exact solver fits the lenses of any good learner, and two rules fit better than one.
        Such a program is ruled out if the model does not follow it when its state is edited.
        """
        program = self.score.program
        edits = (one for one in self.outcomes if one.test in OF_EDITS)
        return (program.solves or len(program.spans) > 1) and not all(one.passed for one in edits)

    @property
    def standing(self) -> tuple[bool, int, float]:
        """Sorts first those that took every test, then those that fail fewest, then the nearest."""
        return self.inside is None, self.n_failed, size(self.score.loss)


def predicts(score: Score) -> list[Outcome]:
    """An exact solver says that no graft moves an answer. Edits of the examples cannot test that,
    since a model that carries a w along never reads them."""
    worst = entry(score.lenses, int(score.lenses.value.argmax()))
    moved = [score.grafts] if score.program.solves and score.grafts else []
    return [
        Outcome("answers", score.answers, ANSWERS, size(score.answers) <= ANSWERS),
        Outcome("lenses", worst, LENS, size(worst) <= LENS),
        *(Outcome("grafts", one, ANSWERS, size(one) <= ANSWERS) for one in moved),
    ]


def no_rival_is_better(own: Entry, ranked: Sequence[Entry]) -> Outcome:
    """Tests the mean log ratio of its distances to the best program's, paired over prompts. A
    variant of the same name is no rival."""
    rivals = (one for one in ranked if one.name != own.name)
    best = min([own, *rivals], key=lambda one: size(one.score.loss))
    gap = own.score.loss - best.score.loss
    return Outcome("rivals", gap, TIE, least(gap, len(ranked)) <= TIE)


def last_three_tests(inside: Inside, stepping: Inside | None) -> Iterator[Outcome]:
    """`stepping` is the nearest program that predicts moves of the examples' edits, if any does."""
    margins = [(one, one.mean_above_floor) for one in inside.states]
    yield state_is_there(margins, inside.stitched.moved)
    needed = inside.stitched.needed
    recovered = inside.stitched.recovered.apply(lambda by_layer: by_layer[..., needed].mean(-1))
    yield Outcome("stitching", recovered, RECOVERED, size(recovered) >= RECOVERED)
    if inside.edits:
        by_register: dict[str, list[Moves]] = {}
        for (register, _), moves in inside.edits.items():
            by_register.setdefault(register.name, []).append(moves)
        yield from edits_carry([Moves.pooled(moves) for moves in by_register.values()])
    if denied := denied_edits(inside, stepping):
        yield stays_still(Moves.pooled(list(denied.values())))
    program = inside.program
    n_steps = sum(not program.is_idle(step) for step in range(len(program.layers)))
    if n_steps > 1 and not (inside.edits or denied):  # it could not be tested, so it does not pass
        yield Outcome("edits", recovered.apply(torch.zeros_like), ALIKE, False)


def denied_edits(inside: Inside, stepping: Inside | None) -> dict[Place, Moves]:
    """Returns the edits of a stepping rival that should move nothing, if a program never reads the
    examples' answers."""
    own = inside.edited
    # A rival's encoder lacks w, and would write its edit there.
    if ANSWER in own or stepping is None or (own and inside.program.keeps_w):
        return {}
    return {place: moves for place, moves in stepping.edits.items() if place[0] not in own}


def state_is_there(margins: Sequence[tuple[Decoded, Estimate]], like: Estimate) -> Outcome:
    """Tests the weakest register that is carried, at the role of token where it is best."""
    by_register: dict[str, list[Estimate]] = {}
    for one, margin in margins:
        if one.register.is_carried:
            by_register.setdefault(one.register.name, []).append(margin)
    nothing = like.apply(lambda values: 0 * values[..., 0])
    weakest = min(
        (max(roles, key=size) for roles in by_register.values()), key=size, default=nothing
    )
    return Outcome("state", weakest, ABOVE_FLOOR, least(weakest, len(margins)) > ABOVE_FLOOR)


def edits_carry(moves: Sequence[Moves]) -> list[Outcome]:
    """Tests the lowest correlation among `moves`, and the slope that is furthest from 1."""
    alike = min((one.correlation for one in moves), key=lambda each: least(each, len(moves)))
    slope = max((one.slope for one in moves), key=lambda s: max(size(s), 1 / max(size(s), 1e-9)))
    return [
        Outcome("edits", alike, ALIKE, least(alike, len(moves)) > ALIKE),
        Outcome("edit_slope", slope, SLOPE, 1 / SLOPE <= size(slope) <= SLOPE),
    ]


def stays_still(rivals: Moves) -> Outcome:
    return Outcome("no_move", rivals.size, NO_MOVE, size(rivals.size) < NO_MOVE)


def decide(entries: Sequence[Entry]) -> tuple[dict[Entry, str], Entry]:
    """Adds the test of rivals to `entries`, which have the nearest first. Returns the verdict on
    the best variant of each name, and the program that is accepted or else the nearest.

    Of those that pass every test, the one with the fewest constants is accepted, or the nearest if
    several have as few. The rest of them tie.
    """
    rivals = [one for one in entries if not one.is_ruled_out]
    for one in entries:
        one.outcomes.append(no_rival_is_better(one, rivals))
    by_name = {one.name: one for one in sorted(entries, key=lambda one: one.standing)[::-1]}
    verdicts = {one: "rejected" for one in entries if one is by_name[one.name]}
    sound = [one for one in verdicts if one.inside and not one.n_failed]
    sound.sort(key=lambda one: one.score.program.n_constants)
    verdicts |= {one: "ties" if i else "accepted" for i, one in enumerate(sound)}
    return verdicts, sound[0] if sound else by_name[rivals[0].name]


def size(estimate: Estimate) -> float:
    return float(estimate.value)


def least(estimate: Estimate, n_tests: int) -> float:
    """Returns a lower confidence bound, with a correction for `n_tests` tests."""
    return float(estimate.value - threshold(n_tests) * estimate.resamples.std())
