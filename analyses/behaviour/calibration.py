"""Is a model that answers with a distribution as unsure as it should be?"""

from collections.abc import Iterator

import pandas as pd

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.behaviour.forecasts import CALIBRATION, CALIBRATION_MEANS, LEVELS
from icl_lens.analyses.behaviour.nearest import Behaviour
from icl_lens.analyses.decisions import Decision
from icl_lens.stats.significance import clears, standard_error, threshold
from icl_lens.storage.journal import Journal, Piece
from icl_lens.storage.tables import Tables

OFF, NEAR = 0.02, 0.05
IS_CALIBRATED = Decision("is calibrated")


class Calibration(Analysis):
    """It is measured with the model's errors, on the same prompts."""

    tables = (CALIBRATION, CALIBRATION_MEANS)
    commands = ("compare", "report")
    is_quick = True

    def applies(self) -> bool:
        return self.study.source.model.has_distribution

    def run(self, journal: Journal) -> list[Piece]:
        rows = self.study[Behaviour].measure(journal).rows
        return [spec.piece(rows[spec.name]) for spec in self.tables]

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        means = _coverage(CALIBRATION_MEANS.of(tables))
        off = surely_off(tables)["excess"]
        if len(off):
            answer = "overconfident" if off.max() < 0 else "underconfident"
            answer = "off both ways" if off.min() < 0 < off.max() else answer
        else:
            ends = means[["low", "high"]].sub(means["level"], axis=0)
            answer = "calibrated" if (ends.abs() < NEAR).all(axis=None) else "undecided"
        rule = (
            f"a coverage is off if, at some k or in the mean, it misses its level by {OFF} and a "
            "corrected interval; if none is, the model is calibrated where the intervals of both "
            f"means lie within {NEAR} of their levels"
        )
        yield IS_CALIBRATED.record({"model": answer}, rule)


def _coverage(table: pd.DataFrame) -> pd.DataFrame:
    own = table[(table["predictor"] == "model") & table["metric"].isin(LEVELS)]
    own = own.assign(level=own["metric"].map(LEVELS).astype(float))
    return own.assign(excess=own["value"] - own["level"])


def surely_off(tables: Tables) -> pd.DataFrame:
    """Returns the model's coverages that surely miss their level, by k and in the mean."""
    rows = pd.concat([_coverage(spec.of(tables)) for spec in (CALIBRATION, CALIBRATION_MEANS)])
    return rows[
        clears(rows["excess"].abs() - OFF, standard_error(rows), 0, threshold(2 * len(rows)))
    ]
