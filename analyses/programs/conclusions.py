"""The decisions that follow from an extraction's tables."""

from collections.abc import Iterator, Mapping

import pandas as pd

from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.rules.builtin import built_in
from icl_lens.analyses.programs.tests.heads import HEAD_MATCH
from icl_lens.stats.significance import clears, standard_error, threshold
from icl_lens.storage.journal import Piece
from icl_lens.storage.tables import Tables

MOVES_ALIKE = 0.3
"""The correlation at which the model moves as the program does, when order or a head is changed."""
NEAR = 0.1
"""The most of the answers' mean square that a program may leave, and still be said to come near."""
_APART = "the 95% intervals do not overlap"
PROGRAM = Decision("program")
STEP_OF_LAYER = Decision("step that a layer takes")
TEST_PASSED = Decision("test of the program")
A_RULE_APPLIES = Decision("a rule applies")
AGAINST_REFERENCE = Decision("program's answers")
_AGAINST_SHIFTED = Decision("program's answers under a shift, against {}'s")
MOVES_WITH_ORDER = Decision("moves with the order")
HEAD_DOES_STEP = Decision("layer whose step a head does")
HEAD_IS_NEEDED = Decision("ablation confirms the head")
DAMPING_RISES = Decision("damping rises with the noise")


def rates_of_chosen(tables: Tables) -> Mapping[str, str]:
    """Returns the chosen program's `rates`. A user's family has none."""
    parts = specs.PROGRAMS.of_chosen(tables)["parts"].dropna()
    return built_in(parts.iloc[0]).rates if len(parts) else {}


def against_when_shifted(reference: str) -> Decision:
    return _AGAINST_SHIFTED.about("OLS" if reference == "ols" else reference)


def conclusions(tables: Tables) -> Iterator[Piece]:
    programs, chosen = specs.PROGRAMS.of(tables), specs.chosen_program(tables)
    verdicts = dict(zip(programs["program"], programs["verdict"], strict=True))
    rule = "passes every test, with the fewest constants; ranked by mean log distance"
    yield PROGRAM.record(verdicts, rule)

    constants = specs.constants_by_layer(specs.PROGRAMS.of_chosen(tables))
    rates = constants.filter(items=list(rates_of_chosen(tables)))
    layers = rates.index[rates.any(axis=1)] if rates.any(axis=None) else rates.index
    steps = {str(layer): str(step) for step, layer in enumerate(layers, start=1)}
    yield STEP_OF_LAYER.record(steps, f"a rate of {chosen} is not 0, if it has any")

    own = specs.ACCEPTANCE.of_chosen(tables).set_index("test")
    marks = {test: "passed" if passed else "failed" for test, passed in own["passed"].items()}
    yield TEST_PASSED.record(marks, f"the thresholds in acceptance.csv, for {chosen}")

    is_explained = specs.LAYERS.or_empty(tables)["verdict"].isin(specs.EXPLAINED).any()
    applies = "yes" if is_explained or own["value"]["answers"] <= NEAR else "no"
    rule = f"a layer passes its tests, or a program leaves at most {NEAR} of the answers"
    yield A_RULE_APPLIES.record({"model": applies}, rule)

    answers, references = specs.ANSWERS.of(tables).set_index("program"), specs.references(tables)
    nearer = {n: _compared(answers.loc[chosen], answers.loc[n]) for n in references["program"]}
    yield AGAINST_REFERENCE.record(nearer, _APART)
    if specs.SHIFTS.name in tables:
        shifts, best = specs.SHIFTS.of(tables).set_index(["shift", "program"]), next(iter(nearer))
        by_shift = {
            name: _compared(shifts.loc[name, chosen], shifts.loc[name, best])
            for name in shifts.index.unique("shift")
        }
        yield against_when_shifted(best).record(by_shift, _APART)

    order = specs.ORDER.of_chosen(tables)
    alike = order[_surely_above(order, MOVES_ALIKE)]
    rule = f"a correlation surely above {MOVES_ALIKE}"
    yield MOVES_WITH_ORDER.record(dict.fromkeys(alike["layer"].astype(str), "alike"), rule)

    if specs.HEADS.name in tables:
        heads = specs.HEADS.of(tables)
        matched = heads[_surely_above(heads, HEAD_MATCH, either_sign=True)]
        does = dict(zip(matched["site"], matched["layer"].astype(str), strict=True))
        rule = f"its scores' correlation with the program's is surely beyond ±{HEAD_MATCH}"
        yield HEAD_DOES_STEP.record(does, rule)
        tested = matched.dropna(subset="ablated").drop_duplicates("site")
        errors = standard_error(tested, "ablated_")
        alike = clears(tested["ablated"] - MOVES_ALIKE, errors, 0, threshold(len(tested)))
        confirmed = dict(zip(tested["site"], alike.map({True: "yes", False: "no"}), strict=True))
        rule = f"without it, the lenses move as the program does, by surely over {MOVES_ALIKE}"
        yield HEAD_IS_NEEDED.record(confirmed, rule)

    if specs.NOISE.name in tables and len(noise := specs.NOISE.of(tables)) > 1:
        rises = "yes" if noise["low"].iloc[-1] > noise["high"].iloc[0] else "no"
        yield DAMPING_RISES.record({chosen: rises}, _APART)


def _compared(own: pd.Series, other: pd.Series) -> str:
    if own["high"] < other["low"]:
        return "nearer"
    return "further" if own["low"] > other["high"] else "ties"


def _surely_above(rows: pd.DataFrame, level: float, either_sign: bool = False) -> pd.Series:
    values = rows["correlation"].abs() if either_sign else rows["correlation"]
    return clears(values - level, standard_error(rows), 0, threshold(len(rows)))
