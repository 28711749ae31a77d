"""Whether the model does its task at all."""

from collections.abc import Iterator

import pandas as pd

from icl_lens.analyses.behaviour import competence
from icl_lens.analyses.behaviour.nearest import DOES_TASK
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.lead import DOES_IT
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import small, with_interval
from icl_lens.storage.tables import Tables


def findings(tables: Tables) -> Iterator[Finding]:
    """Yields nothing if the comparison with reference algorithms already says the same."""
    rows = Rows(tables)
    row = rows.take(competence.COMPETENCE, competence.COMPETENCE.of(tables).iloc[0])
    evidence = "Some of its answers are NaN or infinite."
    if pd.notna(row["value"]):
        ours = f"After {row['k']} examples its squared error is {with_interval(row, 'value')}"
        evidence = f"{ours}, where the best constant answer has {small(row['constant'])}."
    if not competence.does_its_task(tables):
        limit = "It may be untrained, and what follows says little about in-context learning."
        claim = "The model is not shown to do its task."
        yield Finding(rows, claim, evidence, limit, decision=competence.BEATS_CONSTANT)
    elif set(DOES_TASK.answers(tables).values()) <= {"no verdict", "not shown to beat zero"}:
        yield Finding(rows, "The model does better than any constant answer.", evidence)


def lead(tables: Tables) -> dict[str, str]:
    is_said = competence.does_its_task(tables) and DOES_TASK.answers(tables)
    return {} if is_said else {DOES_IT: " ".join(map(str, findings(tables)))}


PRESENTER = Presenter(competence.Competence, findings=findings, lead=lead)
