"""How an analysis is shown: a section of the page, made from its tables alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from icl_lens.analyses.analysis import Analysis
from icl_lens.reports.canvas import Chart
from icl_lens.reports.finding import Finding
from icl_lens.storage.tables import Tables, TableSpec


@dataclass(frozen=True)
class Presenter:
    """Its functions are called only where its main table is present."""

    of: type[Analysis] | Sequence[TableSpec]
    """An analysis, or the tables of a command that runs none, the main one first."""
    title: str = ""
    charts: Callable[[Tables], Iterable[Chart]] = lambda tables: ()
    findings: Callable[[Tables], Iterable[Finding]] = lambda tables: ()
    terms: Callable[[Tables], dict[str, str]] = lambda tables: {}
    """Definitions, for the page's section on method."""
    lead: Callable[[Tables], dict[str, str]] = lambda tables: {}
    """Plain answers to the questions of `lead.py`, for the top of the page."""
    method: Callable[[Tables, Mapping[str, Any]], str] = lambda tables, settings: ""
    """Its sentences in the paragraph of methods. They cite by the keys of `references.py`."""
    abreast: Callable[[Tables], Mapping[str, Mapping[str, Sequence[Finding]]]] = lambda tables: {}
    """Findings to show side by side, by heading and then by the name of the column."""
    across_models: bool = False
    """Whether it reads a sweep's tables, which hold many models' rows."""

    @property
    def tables(self) -> Sequence[TableSpec]:
        return self.of.tables if isinstance(self.of, type) else self.of
