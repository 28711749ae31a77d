"""What every analysis returns: its tables, joined to their figures and findings."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from icl_lens.analyses.across.replication import MODELS
from icl_lens.analyses.analysis import with_decisions
from icl_lens.analyses.programs.extraction import Extraction
from icl_lens.analyses.programs.tables import PROGRAM_FILE, source_of
from icl_lens.errors import InputError, unknown
from icl_lens.probes import fitted
from icl_lens.probes.fitted import Probes
from icl_lens.reports import page, paper, registry
from icl_lens.reports.canvas import Chart, Plot
from icl_lens.reports.latex import selected, to_latex
from icl_lens.storage import folder as stored
from icl_lens.storage import migrations
from icl_lens.storage.tables import Tables, to_csv
from icl_lens.torch_state import torch_defaults

MAIN = {
    "report": ("probes", "probe-maps"),
    "extract": ("programs", "program"),
    "probe": ("probes", "probe-maps"),
    "compare": ("behaviour", "behaviour"),
    "attribute": ("verdicts", "algorithm-map"),
    "validate": ("validation", "validation"),
    "train": ("loss", "loss"),
    "predict": ("predictions", "predictions"),
    "contrast": ("contrast", None),
    "sweep": ("models", None),
    "reproduce": ("published", None),
}
"""Each command's main table and figure."""
PER_TOKEN = ("token_probes", "token-probes")
"""The main table and figure of `probe`, if every target is per token."""
WITH_PAGE = ("report", "extract", "attribute", "sweep", "reproduce", "contrast")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    tables: dict[str, pd.DataFrame]
    """Every table, by its file's name without `.csv`."""
    run: dict[str, Any]
    """What `run.json` holds: the settings, seed, versions, device and hash of the weights."""
    probes: Probes | None = None
    folder: Path | None = None
    """Where it was loaded from, or saved by `out=`."""

    @property
    def table(self) -> pd.DataFrame:
        """The command's main table."""
        return self.tables[_main(self.run["command"], self.tables)[0]]

    @property
    def decided(self) -> dict[str, pd.DataFrame]:
        """`tables`, with those that follow from them, if an older folder lacks them."""
        is_sweep = MODELS.name in self.tables
        return with_decisions(
            migrations.result_tables(self.tables), [] if is_sweep else registry.analyses()
        )

    @property
    def findings(self) -> list[str]:
        return [str(finding) for finding in page.findings(self.decided)]

    @property
    def program(self) -> str | None:
        """The text of `program.py`, if a program was accepted."""
        return None if MODELS.name in self.tables else source_of(self.tables)

    @property
    def figures(self) -> list[str]:
        """The names that `plot` takes."""
        return list(self._charts())

    @property
    def has_page(self) -> bool:
        """Whether `save` writes `report.html` and every figure, or only the main figure."""
        return self.run["command"] in WITH_PAGE

    @property
    def summary(self) -> dict[str, str]:
        """The top of the page: plain answers, by question."""
        return page.bottom_line(tables := self.decided, self.run, page.findings(tables))

    @property
    def layers(self) -> pd.DataFrame:
        """The page's table of layers, in words: what each holds, its update, the heads that do it,
        and how sure that is. A column is left out if this run says nothing of it."""
        return page.layer_table(page.findings(self.decided), self.run).frame()

    @property
    def methods(self) -> str:
        """A paragraph of methods, computed from this run."""
        return page.methods(self.decided, self.run)

    def panels(self, name: str | None = None) -> list[str]:
        """Returns the titles of a figure's panels. `plot` counts them from 1."""
        return paper.titles(self._chart(name))

    def plot(
        self,
        name: str | None = None,
        *,
        panel: int | None = None,
        width: str | float | None = None,
        ax: Axes | None = None,
    ) -> Plot:
        """Returns a matplotlib figure: the main one, or one of `figures`.

        `width` is "column", "page" or inches, and sets type of 7 pt or more at that size. A figure
        that would lose something there is refused, with a width that works. One `panel`
        can be had alone, or drawn into `ax`, whose figure is then returned.
        """
        chart = self._chart(name)
        if panel is None and ax is None:
            return chart.draw() if width is None else paper.at_width(chart, paper.inches(width))
        figure: Plot = paper.one_panel(chart, panel, paper.inches(width or "column"), ax)
        return figure

    def latex(
        self,
        name: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        rows: Mapping[str, object] | None = None,
    ) -> str:
        """Returns the main table, one of `tables`, or the table behind one of `figures`, as LaTeX.

        `rows` keeps those with a value, or one of a list, in each column that it names.
        """
        tables, table = self.decided, self.table
        if name is not None:
            behind = {one: chart.data[0] for one, chart in self._charts().items()}
            choices = behind | {one: one for one in tables}
            if (name := name.removesuffix(".csv")) not in choices:
                raise unknown("table", name, choices)
            table = tables[choices[name]]
        return to_latex(selected(table, rows or {}), columns)

    def save(self, folder: str | Path) -> Path:
        """Writes all that the command would. Nothing is replaced until all of it is ready.

        Returns the folder, which is a subfolder if `folder` holds a report on the same model.
        """
        tables, specs = self.decided, registry.specs()
        for name in tables.keys() & specs.keys():
            specs[name].checked(tables[name], f"The table {name}")
        files: dict[str, bytes | str] = {f"{n}.csv": to_csv(t) for n, t in tables.items()}
        if self.probes is not None:
            files[fitted.FILE] = self.probes.to_bytes()
        files |= _figure_files(self._charts().values() if self.has_page else [self._chart(None)])
        if self.program:
            files[PROGRAM_FILE] = self.program
        if self.has_page:
            files["report.html"] = page.report_page(tables, self.run, files)
        stale = [PROGRAM_FILE] if self.run["command"] in Extraction.commands else []
        return stored.write_folder(Path(folder).expanduser(), self.run, files, stale)

    def _charts(self) -> dict[str, Chart]:
        return page.charts(self.decided)

    def _chart(self, name: str | None) -> Chart:
        charts = self._charts()
        name = name or _main(self.run["command"], self.tables)[1] or next(iter(charts), "")
        if name not in charts:
            raise unknown("figure", name, charts)
        return charts[name]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} ({len(table)} rows)" for name, table in self.tables.items())
        return f"<Result of {self.run['command']}: {sizes}>"

    def _repr_html_(self) -> str:
        return page.notebook_view(self.decided, self.run, self.table, self._chart(None))


def _figure_files(charts: Iterable[Chart]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    gc.freeze()  # drawing sets off many collections, and each would walk all of torch's objects
    try:
        for chart in charts:
            figure = chart.draw()
            files |= {f"figures/{chart.name}.{k}": figure.render(k) for k in ("png", "pdf")}
    finally:
        gc.unfreeze()
    return files


def _main(command: str, tables: Tables) -> tuple[str, str | None]:
    return PER_TOKEN if command == "probe" and "probes" not in tables else MAIN[command]


@torch_defaults()
def load_result(folder: str | Path) -> Result:
    """Returns what a command last wrote to `folder`. This runs no code that the folder names."""
    folder = Path(folder)
    run = stored.read_run(folder)
    tables = stored.read_tables(folder, run, registry.specs())
    if run["command"] not in MAIN or _main(run["command"], tables)[0] not in tables:
        raise InputError(f"{folder} does not hold the tables of a command that this icl-lens has.")
    probes = Probes.load(folder / fitted.FILE) if fitted.FILE in run["files"] else None
    about = {key: value for key, value in run.items() if key not in stored.OF_THE_FOLDER}
    return Result(tables, about, probes, folder)
