"""Puts programs, and the outcomes of their tests, into the rows of tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.scores import Score
from icl_lens.analyses.programs.tables import constant_columns
from icl_lens.analyses.programs.tests.acceptance import Entry
from icl_lens.storage.journal import Row


def of_entries(verdicts: Mapping[Entry, str]) -> dict[str, list[Row]]:
    """Returns rows by table. The programs have a name each, and the nearest comes first."""
    rows = defaultdict[str, list[Row]](list)
    for one, verdict in verdicts.items():
        rows["programs"] += _by_layer(one.score, next(iter(verdicts)).score, verdict)
        about = {"program": one.name, "n_constants": one.score.program.n_constants}
        for outcome in one.outcomes:
            row = {"test": outcome.test, "threshold": outcome.threshold, "passed": outcome.passed}
            rows["acceptance"].append(about | row | outcome.value.columns("value")[0])
        for name, some in one.inside.rows().items() if one.inside else ():
            rows[name] += some
    return rows


def _by_layer(own: Score, best: Score, verdict: str) -> Iterator[Row]:
    program, distances = own.program, own.lenses.columns("distance")
    gaps = (own.lenses - best.lenses).columns("gap", "gap_")
    for step, layer in enumerate(program.layers):
        row = {"program": program.name, "layer": layer, "verdict": verdict}
        row |= {"parts": program.families[step].parts or None}
        yield row | constant_columns(program.table[step]) | distances[step] | gaps[step]


def constant_rows(
    program: Program, intervals: Iterable[tuple[int, str, float, float]]
) -> Iterator[Row]:
    """Yields each constant at each layer, with the interval of any that has one."""
    bounds = {(step, name): {"low": low, "high": high} for step, name, low, high in intervals}
    for step, (layer, constants) in enumerate(zip(program.layers, program.table, strict=True)):
        for name, value in constants.items():
            row = {"program": program.name, "layer": layer, "constant": name, "value": value}
            yield row | bounds.get((step, name), {})
