"""The table of layers: what each holds, which update it applies, by which heads, and how sure
that is. Every entry comes from a finding, which is its evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from icl_lens.reports.finding import COLUMNS, Finding

TITLES = dict(zip(COLUMNS, ("What it holds", "Its update", "Its heads", "How sure"), strict=True))
NOTHING = "–"
READING = (
    "Layer 0 is the embedding, and the heads of block ℓ − 1 write layer ℓ. What is pooled over "
    "tokens is not shown to be in any one of them. A dash means that nothing was shown there, "
    "which is no proof of absence."
)


class Entry(NamedTuple):
    words: str
    finding: int
    """The index of the finding that it comes from."""


@dataclass(frozen=True)
class LayerTable:
    columns: list[str]
    """Those in which some finding has something to say."""
    rows: list[dict[str, list[Entry]]]
    """For each layer from 0, its entries by column. It is empty if there is no column."""

    @classmethod
    def of(cls, findings: Sequence[Finding], n_layers: int) -> "LayerTable":
        latest = {
            (cell.layer, cell.column, cell.subject): Entry(cell.words, index)
            for index, finding in enumerate(findings)
            for cell in finding.cells
        }
        columns = [column for column in COLUMNS if any(key[1] == column for key in latest)]
        rows = [{c: list[Entry]() for c in columns} for _ in range(n_layers + 1) if columns]
        for (layer, column, _), entry in latest.items():
            rows[layer][column].append(entry)
        return cls(columns, rows)

    def frame(self) -> pd.DataFrame:
        """Returns it as text, with a line for each entry of a cell."""
        rows = [
            {"layer": layer} | {c: "\n".join(e.words for e in row[c]) or NOTHING for c in row}
            for layer, row in enumerate(self.rows)
        ]
        return pd.DataFrame(rows, columns=["layer", *self.columns])
