"""The table of conclusions: every ranking, tie and yes or no that a page states."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Piece
from icl_lens.storage.tables import Tables, TableSpec

NOTHING = "(nothing)"
DECISIONS = TableSpec(
    "decisions",
    "What the analyses conclude from the other tables. Where a question ranks, so do its rows",
    "model* question* subject* answer rule",
    question=Column("text", "What was asked"),
    subject=Column("text", f"Of what, or `{NOTHING}` where nothing met the rule"),
    answer=Column("text", "The conclusion"),
    rule=Column("text", "How it was reached, with any cut-off"),
)


@dataclass(frozen=True)
class Decision:
    """A question that an analysis decides. It declares it once, and whoever reads it imports it."""

    question: str
    """Its key in `decisions.csv`. Stored folders have these keys, so one must never be reworded."""

    def about(self, part: object) -> "Decision":
        """Returns the decision whose question has `part` in place of this one's `{}`."""
        return Decision(self.question.format(part))

    def record(self, answers: Mapping[str, str], rule: str, **row: object) -> Piece:
        """Returns one row for each subject in `answers`. With none, one row still has the rule."""
        return DECISIONS.piece(
            {"question": self.question, "subject": subject, "answer": answer, "rule": rule, **row}
            for subject, answer in (answers or {NOTHING: "no"}).items()
        )

    def answers(self, tables: Tables, model: str | None = None) -> dict[str, str]:
        """Returns the answers by subject, in order. It is empty if nothing was decided."""
        rows = self.rows(tables)
        rows = rows[(rows["subject"] != NOTHING) & ((rows["model"] == model) | (model is None))]
        return dict(zip(rows["subject"], rows["answer"], strict=True))

    def subjects(self, tables: Tables, *wanted: str) -> list[str]:
        """Returns, in order, the subjects whose answer is one of `wanted`."""
        return [subject for subject, answer in self.answers(tables).items() if answer in wanted]

    def rule(self, tables: Tables) -> str:
        """Returns the rule by which it was decided, or an empty string if it was not."""
        return "; ".join(self.rows(tables)["rule"].unique())

    def rows(self, tables: Tables) -> pd.DataFrame:
        table = DECISIONS.or_empty(tables)
        return table[table["question"] == self.question]
