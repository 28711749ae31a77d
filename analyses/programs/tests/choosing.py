"""Which programs take the tests inside the model, which cost forward passes."""

from collections.abc import Iterator, Sequence
from itertools import islice

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.board import HOPELESS, round_size
from icl_lens.analyses.programs.search.fitting import improve
from icl_lens.analyses.programs.search.lenses import LensReadings
from icl_lens.analyses.programs.search.objective import Objective
from icl_lens.analyses.programs.search.scores import score
from icl_lens.analyses.programs.tests import acceptance
from icl_lens.analyses.programs.tests.acceptance import Entry, size


def _reads_examples(entry: Entry) -> bool:
    """Returns whether a program's later steps read the answers of its examples."""
    program = entry.score.program
    return not (program.keeps_w or program.solves or "smoother" in entry.name.split(" + "))


def yardstick(entries: Sequence[Entry], fit: LensReadings) -> list[Entry]:
    """Returns a program that predicts moves when an example is edited, if one that predicts none
    could pass. It is the nearest rule that reads its examples, fitted again without the grafts,
    since in such a model they would shrink its early steps to nothing."""
    live = [one for one in entries if not one.is_ruled_out]
    if _reads_examples(live[0]) or len(layers := live[0].score.program.layers) < 2:
        return []
    family = next(filter(_reads_examples, entries)).score.program.families[0]
    plain = fit.plain(slice(round_size(len(fit.runner.ks))))
    start = Program.of(family, layers, [family.starts(plain.masked)] * len(layers))
    return [Entry(score(improve(start, Objective(plain, layers), 7), plain, plain))]


def worth_examining(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yields the nearest that reads its examples, and the nearest exact solver; the nearest of the
    rest, with its close rival; and any other that could pass."""
    solvers = [one for one in entries if one.score.program.solves]
    live = [one for one in entries if not one.is_ruled_out]
    others = [one for one in live if one not in solvers]
    yield from islice(filter(_reads_examples, others), 1)
    yield from (*solvers[:1], *live[:1])
    yield from (one for one in others[:2] if size(one.score.loss - others[0].score.loss) < HOPELESS)
    yield from (
        one for one in live if not one.n_failed and acceptance.no_rival_is_better(one, live).passed
    )
