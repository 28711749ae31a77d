"""What an analysis is, and a study: the analyses of one command, run in turn on one model."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, TypeVar, cast

import pandas as pd
import torch

from icl_lens.analyses.decisions import DECISIONS
from icl_lens.options import Options
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.storage.journal import Journal, Piece
from icl_lens.storage.tables import Tables, TableSpec, assemble

A = TypeVar("A", bound="Analysis")


class Analysis:
    """One question about a model. Making one checks its options; `run` then does the work."""

    tables: ClassVar[Sequence[TableSpec]] = ()
    """What it writes, its main table first."""
    commands: ClassVar[Sequence[str]] = ("report",)
    """The commands that run it."""
    takes: ClassVar[Sequence[str]] = ()
    """The options that it reads, besides the seed."""
    is_quick: ClassVar[bool] = False
    """Whether it runs before the others, so that a first page can be opened early."""

    def __init__(self, study: "Study") -> None:
        self.study, self.options = study, study.options.only(*self.takes)

    def applies(self) -> bool:
        """Returns whether it suits this model and task. If not, it may add a note to the study."""
        return True

    def n_points_run(self) -> float:
        """Returns about how many points it takes through the whole model, for a cost estimate."""
        return 0

    def other_seconds(self) -> float:
        """Returns about how long it takes besides, if that can be long. It may time a trial."""
        return 0

    def run(self, journal: Journal) -> Iterable[Piece]:
        """Returns the measurements. `journal` is keyed by the model and the seed."""
        raise NotImplementedError

    @staticmethod
    def decide(tables: Tables) -> Iterable[Piece]:
        """Returns verdicts, rankings and ties. They follow from the tables alone, so that a reader
        can redo them, and a folder that lacks them still opens."""
        return ()


class Study:
    """Checks every analysis's options when it is made, before any work."""

    def __init__(
        self,
        command: str,
        source: ActivationSource,
        options: Options,
        kinds: Iterable[type[Analysis]],
    ) -> None:
        self.command, self.source, self.options = command, source, options
        self.notes: list[str] = []
        """What was skipped or left out, and why."""
        self.settings: dict[str, object] = {}
        """For `run.json`: the options, as the analyses filled them in."""
        self.tables: dict[str, pd.DataFrame] = {}
        self.analyses: dict[type[Analysis], Analysis] = {}
        for kind in kinds:
            if (analysis := kind(self)).applies():
                self.analyses[kind] = analysis

    def __getitem__(self, kind: type[A]) -> A:
        """Returns an earlier analysis, for one that builds on it."""
        return cast(A, self.analyses[kind])

    @torch.no_grad()
    def run(
        self,
        journal: Journal,
        after_each: Callable[[Tables, list[type[Analysis]]], None] | None = None,
    ) -> dict[str, pd.DataFrame]:
        """Returns every table. `after_each` gets those so far, and the analyses to come."""
        journal = journal.of(self.source.identity()).about(self.options.seed)
        waiting = sorted(self.analyses, key=lambda kind: not kind.is_quick)
        while waiting:
            kind = waiting.pop(0)
            measured = assemble(self.source.name, self.analyses[kind].run(journal), kind.tables)
            self.tables = joined([self.tables, measured])
            self.tables = joined([self.tables, _decided(self.tables, kind)])
            if after_each and waiting:
                after_each(self.tables, waiting)
        return self.tables


def joined(parts: Iterable[Tables]) -> dict[str, pd.DataFrame]:
    """Returns the tables of all parts, with those of one name end to end."""
    by_name: dict[str, list[pd.DataFrame]] = {}
    for part in parts:
        for name, table in part.items():
            by_name.setdefault(name, []).append(table)
    return {name: pd.concat(tables, ignore_index=True) for name, tables in by_name.items()}


def with_decisions(tables: Tables, kinds: Iterable[type[Analysis]]) -> dict[str, pd.DataFrame]:
    """Returns `tables`, with what follows from them if that has not been decided yet."""
    if DECISIONS.name in tables:
        return dict(tables)
    found = dict(tables)
    for kind in kinds:
        found = joined([found, _decided(found, kind)]) | dict(tables)
    return found


def _decided(tables: Tables, kind: type[Analysis]) -> Tables:
    if kind.tables[0].name not in tables:
        return {}
    model = kind.tables[0].of(tables)["model"].iloc[0]
    return assemble(model, kind.decide(tables), [*kind.tables, DECISIONS])
