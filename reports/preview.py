"""A page that can be opened while a report is still being made."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from icl_lens.analyses.analysis import Analysis
from icl_lens.reports import page, registry
from icl_lens.storage.folder import RUN
from icl_lens.storage.ownership import Ledger
from icl_lens.storage.tables import Tables, to_csv

PAGE, IN_PROGRESS = "report.html", "in-progress.html"
FIGURES = ("behaviour", "program")


class Preview:
    """Writes `report.html`, or `IN_PROGRESS` if a finished report or a user's file is there."""

    def __init__(self, folder: Path, run: Mapping[str, Any]) -> None:
        is_preview = Ledger(folder).is_ours(PAGE) and not (folder / RUN).exists()
        is_taken = (folder / PAGE).exists() and not is_preview
        self.path, self.run = folder / (IN_PROGRESS if is_taken else PAGE), run
        self.files: dict[str, bytes | str] = {}
        self.written: Tables = {}

    def write(self, tables: Tables, waiting: Sequence[type[Analysis]]) -> None:
        """Writes the findings so far, once one of `FIGURES` can be drawn. No others are drawn."""
        missing = [name for name in FIGURES if f"figures/{name}.png" not in self.files]
        charts, is_first = page.charts(tables) if missing else {}, not self.files
        new = [name for name in missing if name in charts]
        if is_first and not new:
            return
        self.files |= {f"figures/{name}.png": charts[name].draw().render("png") for name in new}
        for name, table in tables.items():
            if not table.equals(self.written.get(name)):
                self.files[f"{name}.csv"] = to_csv(table)
        self.written = dict(tables)
        to_come = [one.title for one in registry.presenters() if one.of in waiting and one.title]
        text = page.report_page(tables, self.run, self.files, to_come)
        Ledger(self.path.parent).write({self.path.name: text})
        if is_first:
            print(f"A first page can be opened: {self.path}", file=sys.stderr)
