"""Scoring the method: every suite's marks, and the error rates that follow from them."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
import torch

from icl_lens.analyses.validation import blind, coverage, hidden, programs, trees, wired
from icl_lens.analyses.validation.suite import Bench, Registry, Suite
from icl_lens.progress import progress
from icl_lens.stats.significance import share_interval
from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec, assemble

SUITES = [wired.SUITE, *blind.SUITES, coverage.SUITE, *programs.SUITES]
SUITES += [trees.SUITE, hidden.SUITE]
DRAWS_PER_SEED = 1000
"""Runs with different seeds share no draw."""

_LAYOUT = "model* claim* seed* planted found correct suite? kind? error? about?"
_OWN = {
    "claim": Column("text", "What is asked"),
    "seed": Column("whole", "Of the model's draw and of the prompts"),
    "planted": Column("text", "The right answer"),
    "found": Column("text", "The method's"),
    "correct": Column("flag", "Whether they agree"),
    "suite": Column("text", "The generator that drew the model"),
    "kind": Column("text", "Whether something is `present` or `absent`, or has a `value`"),
    "error": Column("text", "`miss`, `false finding` or `wrong value`"),
    "about": Column("text", "What was drawn"),
}
VALIDATION = TableSpec("validation", "Each planted claim, and what was found", _LAYOUT, **_OWN)
COVERAGE = TableSpec(
    "coverage",
    "Each 95% interval, and the true value",
    _LAYOUT,
    **_OWN | {"kind": Column("text", "The statistic")},
)
ERROR_RATES = TableSpec(
    "error_rates",
    "How often the method is right. `model` names the suite",
    "model* rate* right n value low high target verdict",
    rate=Column("text", "What is counted"),
    right=Column("whole", "How many are right"),
    n=Column("whole", "Of how many"),
    value=Column("number", "Their share, with a Clopper–Pearson interval"),
    target=Column("number", "The least that it should be"),
    verdict=Column("text", "`met`; `missed` if the interval is below it; else `inconclusive`"),
)


def run_validation(
    analyses: Registry, seed: int, quick: bool, device: torch.device, journal: Journal
) -> dict[str, pd.DataFrame]:
    """Returns every mark of every draw, and the rates. A quick run makes each suite's first few."""
    draws = [(s, i) for s in SUITES for i in range(s.n_quick if quick else s.n_draws)]
    pieces = []
    with progress("Validating", len(draws)) as update:
        for done, (suite, index) in enumerate(draws):
            update(done, suite.name)
            bench = Bench(analyses, device, DRAWS_PER_SEED * seed + index)
            name = f"{suite.name}/{bench.seed}"
            pieces.append(journal.about().once(name, partial(_marks, suite, bench)))
    tables = assemble("", pieces, [VALIDATION, COVERAGE])
    return {**tables, ERROR_RATES.name: ERROR_RATES.make(pd.DataFrame(_rates(tables)))}


@torch.no_grad()
def _marks(suite: Suite, bench: Bench) -> Piece:
    rows = [{**row, "seed": bench.seed, "suite": suite.name} for row in suite.draw(bench)]
    return Piece({suite.table: rows})


def _rates(tables: Tables) -> Iterator[Row]:
    for suite in SUITES:
        own = tables[suite.table].query("suite == @suite.name")
        for rate in suite.rates:
            rows = own[own["kind"].isin(rate.kinds)] if rate.kinds else own
            marks = rows["error"] != rate.error if rate.error else rows["correct"]
            if marks.empty:
                continue
            row: Row = {"model": suite.name, "rate": rate.name, "target": rate.target}
            right, n = marks.sum(), len(marks)
            row |= {"right": right, "n": n, **share_interval(right, n)}
            if rate.target is not None:
                short = "missed" if row["high"] < rate.target else "inconclusive"
                row["verdict"] = "met" if row["value"] >= rate.target else short
            yield row
