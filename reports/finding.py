"""A finding: its sentences, the rows that they quote, and what it says of single layers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from icl_lens.analyses.decisions import Decision
from icl_lens.storage.tables import Tables, TableSpec

Some = TypeVar("Some")

HOLDS, UPDATE, BY_HEADS, SURE = COLUMNS = ("holds", "update", "heads", "how_sure")
"""The columns of the table of layers."""


class Rows:
    """The rows of one finding. Its sentences take every number from what `take` hands back, so
    the rows that a page shows under them cannot be others."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._taken: dict[TableSpec, list[Any]] = defaultdict(list)

    def take(self, spec: TableSpec, rows: Some) -> Some:
        """Notes a row or a frame of rows, by those keys of `spec` that it has, and returns it."""
        self._taken[spec].append(rows)
        return rows

    def by_table(self) -> dict[str, pd.DataFrame]:
        """Returns the rows that were taken, as their tables have them, less any blank column."""
        found = {}
        for spec, taken in self._taken.items():
            table = spec.or_empty(self.tables)
            is_taken = pd.Series(False, table.index)
            for rows in taken:
                frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame([dict(rows)])
                keys = [key for key in spec.keys if key in frame and key in table]
                wanted = frame[keys].astype(table[keys].dtypes).drop_duplicates()
                is_taken |= table.index.isin(table.reset_index().merge(wanted, on=keys)["index"])
            if is_taken.any():
                found[spec.name] = table[is_taken].dropna(axis=1, how="all")
        return found


class Cell(NamedTuple):
    """What a finding says of one layer, for the table of layers."""

    layer: int
    column: str
    words: str
    subject: str = ""
    """A later finding's cell replaces one of the same layer, column and subject."""


@dataclass(frozen=True)
class Finding:
    rows: Rows
    claim: str
    """The headline, in one sentence."""
    evidence: str = ""
    """At most two sentences. A page shows these, and folds the rest beneath them."""
    limit: str = ""
    """What the evidence does not show."""
    _: KW_ONLY
    more: str = ""
    """Further evidence."""
    figures: Sequence[str] = ()
    """Figures that between them draw every measurement of the claim and the evidence."""
    decision: Decision | None = None
    """The decision that it puts into words."""
    own_rule: str = ""
    """How it was decided, if that is not by a `decision`."""
    cells: Sequence[Cell] = ()
    is_doubt: bool = False
    """Whether it weakens the other findings. The page's first answers then repeat it."""
    formula: str = ""
    code: str = ""
    """Python that runs as it stands."""

    @property
    def headline(self) -> str:
        """The claim, with a capital if it starts with a name such as "the length"."""
        return f"T{self.claim[1:]}" if self.claim.startswith("the ") else self.claim

    @property
    def rule(self) -> str:
        rule = self.decision.rule(self.rows.tables) if self.decision else self.own_rule
        return rule and f"The rule: {rule}."

    @property
    def folded(self) -> str:
        return sentences(self.more, self.limit, self.rule)

    def __str__(self) -> str:
        return sentences(self.headline, self.evidence, self.folded)


def sentences(*parts: str) -> str:
    """Joins those that are not empty."""
    return " ".join(filter(None, parts))
