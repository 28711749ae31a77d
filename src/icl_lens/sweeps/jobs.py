"""A sweep's two kinds of job. Each knows whether its folder already holds its result."""

import re
import warnings
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any, cast

import pandas as pd

from icl_lens.analyses.analysis import joined
from icl_lens.api import analyses
from icl_lens.api.studies import make_study, run_study
from icl_lens.api.training import train_into
from icl_lens.errors import InputError
from icl_lens.models.checkpoint import CONFIG, WEIGHTS
from icl_lens.models.interface import Model
from icl_lens.models.kinds import build
from icl_lens.models.loading import load, use_inputs
from icl_lens.models.training.loop import STATE
from icl_lens.models.training_data import TrainingData
from icl_lens.probes.budget import DEFAULT_LIMIT_GB
from icl_lens.reports import registry
from icl_lens.storage.folder import RUN, changed_files, read_run, read_tables
from icl_lens.storage.journal import Journal, digest
from icl_lens.storage.locks import WORK
from icl_lens.storage.ownership import Ledger
from icl_lens.storage.tensor_files import read_tensors
from icl_lens.sweeps.grid import Entry, SweepFile, Trainee
from icl_lens.tasks.inputs import Inputs
from icl_lens.user_code import is_user_code, user_function

DONE = "done"
"""In a job's folder: the hash of what its finished results depend on."""


@dataclass(frozen=True)
class TrainingJob:
    trainee: Trainee
    folder: Path
    device: str

    @property
    def _snapshots(self) -> list[Path]:
        steps = self.trainee.changes["training"]["snapshots"]
        return [self.folder / f"step-{step}" for step in steps]

    def is_done(self) -> bool:
        weights = [folder / WEIGHTS for folder in (self.folder, *self._snapshots)]
        return _is_whole(self.folder) and all(map(_is_sound, weights))

    def __call__(self) -> None:
        """Trains or resumes. If the training state or a snapshot is damaged, it starts again."""
        kept = [self.folder / STATE, *(folder / WEIGHTS for folder in self._snapshots)]
        is_finished = (self.folder / RUN).exists()
        if not all(_is_sound(path) for path in kept if is_finished or path.exists()):
            Ledger(self.folder).remove([STATE, CONFIG, WEIGHTS])
        _forget_if_damaged(self.folder)
        train_into(self.trainee.recipe(), self.trainee.name, self.folder, self.device)


def _is_whole(folder: Path) -> bool:
    """Returns whether a job's files are as it wrote them. Its figures are not checked."""
    try:
        return all(name.startswith("figures/") for name in changed_files(folder, read_run(folder)))
    except InputError:
        return False


def _is_sound(path: Path) -> bool:
    try:
        return bool(read_tensors(path))
    except InputError:
        return False


def _forget_if_damaged(folder: Path) -> None:
    """Removes an unreadable `run.json`, which would make the job refuse its own folder."""
    try:
        read_run(folder)
    except InputError:
        Ledger(folder).remove([RUN])


@dataclass(frozen=True)
class AnalysisJob:
    entry: Entry
    sweep: SweepFile
    parent: Path
    device: str

    @property
    def folder(self) -> Path:
        safe = re.sub(r"[^\w.-]", "_", name := self.entry.name)
        return self.parent / (safe if safe == name else f"{safe}-{digest(name)[:6]}")

    @property
    def commands(self) -> list[str]:
        """The commands to run. `report` includes all the others, and also replaces the pair of
        `probe` and `attribute`, which would each write the tables of probes."""
        run = set(self.sweep.analysis.run)
        return ["report"] if "report" in run or {"probe", "attribute"} <= run else sorted(run)

    def key(self, model: Model) -> str:
        """Returns a hash of the weights, the settings, and the code of every custom function."""
        grid, analysis = self.sweep.grid, self.sweep.analysis
        code = [
            load(name.removeprefix("model:")).identity()
            if name.startswith("model:")
            else user_function(name).digest
            for name in (*grid.targets, *analysis.to, *analysis.families)
            if is_user_code(name) or name.startswith("model:")
        ]
        typed, threads = self.sweep.as_typed, self.sweep.resources.threads
        settings = typed["grid"]["targets"], grid.k, typed["analysis"], threads
        return Journal().about(model.identity(), *settings, self.device, code).key

    def is_done(self) -> bool:
        marker = self.folder / DONE
        try:
            same = marker.exists() and marker.read_bytes() == self.key(self._model()).encode()
        except (InputError, OSError):  # running the job will say what is wrong
            return False
        return same and all(_is_whole(self.folder / command) for command in self.commands)

    def check(self) -> Model | None:
        """Refuses what would otherwise fail only after training, on a model of the same shape.

        Returns that model, if it could be made.
        """
        if is_user_code(source := str(self.entry.source)):
            user_function(source)
            try:
                model = self._model()
            except InputError as error:  # the user's code may work only where the job runs
                warnings.warn(f"{self.entry.name} could not be checked: {error}", stacklevel=2)
                return None
        elif self.entry.trainee is None:
            model = self._model()
        else:
            recipe = self.entry.trainee.recipe()
            model = build(recipe.model, recipe.task, self.entry.name).requires_grad_(False)
            own, inputs = recipe.task.source_of_x, self.sweep.analysis.inputs
            model.training_data = TrainingData().then(own, recipe.training_inputs())
            if own and not inputs:
                use_inputs(model, own)
            model = load(model, inputs=inputs)
        for command in self.commands:
            make_study(command, model, "cpu", **self._options(command))
        return model

    def _options(self, command: str) -> dict[str, Any]:
        grid, analysis = self.sweep.grid, self.sweep.analysis
        given = {"targets": grid.targets, "k": grid.k, **dict(analysis), "inputs": ()}
        takes = signature(getattr(analyses, command)).parameters
        names = ("to", "shift", "seed", "max_memory") if command == "compare" else takes
        return {name: value for name, value in given.items() if name in names and value != ()}

    def __call__(self) -> None:
        Ledger(self.folder).remove([DONE])
        model = self._model()
        key, shared = self.key(model), self.parent / WORK
        for command in self.commands:
            _forget_if_damaged(out := self.folder / command)
            run_study(command, model, self.device, out, shared, **self._options(command))
        Ledger(self.folder).write({DONE: key})

    def tables(self) -> dict[str, pd.DataFrame]:
        commands = sorted(self.commands, key=lambda command: command == "compare")
        folders, specs = [self.folder / command for command in commands], registry.specs()
        tables = joined(read_tables(one, read_run(one), specs) for one in folders)
        # Each command asks whether the model does its task. The answer of `compare` is kept.
        return {
            name: table.drop_duplicates(specs[name].keys, keep="last", ignore_index=True)
            for name, table in tables.items()
        }

    def notes(self) -> list[str]:
        runs = (read_run(self.folder / command) for command in self.commands)
        return list(dict.fromkeys(note for run in runs for note in run.get("notes", [])))

    def fingerprint(self) -> str:
        return str(read_run(self.folder / self.commands[0])["model"]["weights_sha256"])

    def _model(self) -> Model:
        analysis, trainee = self.sweep.analysis, self.entry.trainee
        limit = analysis.max_memory or DEFAULT_LIMIT_GB
        model = load(
            self.entry.source, task=self.entry.task, inputs=analysis.inputs, max_memory=limit
        )
        if trainee and model.task.inputs and not analysis.inputs:  # a recipe's own file
            use_inputs(model, cast(Inputs, trainee.recipe().task.source_of_x))
        model.name = self.entry.name
        return model
