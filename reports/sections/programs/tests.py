"""The five tests in words: what each asks, and what a program's value of it means."""

import math
from typing import NamedTuple

import pandas as pd

from icl_lens.analyses.programs import tables as specs
from icl_lens.reports.names import listing
from icl_lens.storage.tables import Tables


class Words(NamedTuple):
    value: str
    """What a value says of a program."""
    limit: str
    """What passes."""
    briefly: str
    """What is wrong where it fails."""


TESTS = {
    "answers": Words(
        "it leaves {} of the answers' mean square unexplained", "at most {}", "misses the answers"
    ),
    "lenses": Words("it leaves {} of the worst lens unexplained", "at most {}", "misses a lens"),
    "grafts": Words(
        "grafts that should not matter move the answers by {} of their mean square",
        "at most {}",
        "starts afresh where the model carries its state on",
    ),
    "rivals": Words(
        "its mean log distance is {} above the best rival's", "not surely over {}", "is beaten"
    ),
    "state": Words(
        "its weakest register is decoded {} of R² above its floors",
        "surely over {}",
        "has a register that is not found",
    ),
    "stitching": Words(
        "stitched in, it recovers {} of what the layers hold", "at least {}", "cannot stand in"
    ),
    "edits": Words(
        "when its state is edited, the model's moves correlate with its own by {}",
        "surely over {}",
        "does not predict the edits",
    ),
    "edit_slope": Words(
        "the model's moves are {} times the size that it predicts",
        "within a factor of {} of 1",
        "mistakes the size of the edits' moves",
    ),
    "no_move": Words(
        "edits that should not matter move the answers by {} of what a stepping rule predicts",
        "under {}",
        "predicts no move where edits make one",
    ),
    "stitched_move": Words(
        "stitched in, it moves the answers by up to {} of their mean square",
        "at most {}",
        "cannot stand in",
    ),
}


def outcomes(tables: Tables, program: str) -> pd.DataFrame:
    """Returns a program's rows of `acceptance`, by test. In a folder that was stored without
    verdicts on layers, stitching was judged by its largest move."""
    rows = specs.ACCEPTANCE.of(tables)
    rows = rows[rows["program"] == program].set_index("test")
    return rows if specs.LAYERS.name in tables else rows.rename({"stitching": "stitched_move"})


def in_words(rows: pd.DataFrame) -> list[str]:
    """Returns a clause for each of some rows of `outcomes`."""
    clauses = []
    for test, row in rows.iterrows():
        limit = f", where {TESTS[test].limit.format(f'{row.threshold:g}')} passes"
        is_void = test == "stitching" and math.isnan(row["value"])
        clause = TESTS[test].value.format(f"{row['value']:.2g}") + limit
        clauses.append("no layer holds anything that the answers need" if is_void else clause)
    return clauses


def requirements(tables: Tables) -> str:
    """Returns what each test that any program took allows."""
    every = pd.concat(
        outcomes(tables, name) for name in specs.PROGRAMS.of(tables)["program"].unique()
    )
    limits = every["threshold"].groupby(level=0, sort=False).first()
    return "; ".join(
        TESTS[test].value.format(TESTS[test].limit.format(f"{limit:g}"))
        for test, limit in limits.items()
    )


def faults(tests: list[str]) -> str:
    return listing(TESTS[test].briefly for test in tests)
