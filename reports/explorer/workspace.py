"""What the server holds: models, and what is fitted on them. None of it belongs to one tab."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from icl_lens.analyses.analysis import Study
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS, Probing
from icl_lens.analyses.one_prompt.inspection import Population, longest_shown
from icl_lens.analyses.one_prompt.stepping import Stepper
from icl_lens.analyses.one_prompt.writing import Writer
from icl_lens.analyses.programs.extraction import Extraction
from icl_lens.analyses.programs.tables import TEXT
from icl_lens.errors import InputError
from icl_lens.models.adapters.shells import duplicate
from icl_lens.models.catalogue import shipped
from icl_lens.models.interface import Model
from icl_lens.models.loading import load
from icl_lens.models.wired.solvers import WIRED
from icl_lens.options import Options
from icl_lens.probes.fitted import Probe, Probes
from icl_lens.probes.sources.source import Live
from icl_lens.probes.targets.named import target
from icl_lens.progress import LISTENER
from icl_lens.reports import page
from icl_lens.reports.explorer.drawing import cause
from icl_lens.reports.explorer.matching import mismatch
from icl_lens.reports.finding import Finding
from icl_lens.reports.layers import LayerTable
from icl_lens.reports.result import Result
from icl_lens.reports.sections.decoding.places import in_words
from icl_lens.storage.files import checksum
from icl_lens.storage.journal import Journal
from icl_lens.storage.tables import Tables

N_FITTING_PROMPTS, MOST_UPLOADS = 4000, 16

T = TypeVar("T")
Key = tuple[str, str, int, int]
"""Target, head, layer, k."""


@dataclass(frozen=True)
class ScoredProbe:
    probe: Probe
    scores: dict[str, Any]
    """Its row of `probe_verdicts`."""
    words: str
    """Its verdict, as a report gives it."""
    source: str
    """Python for the result that holds this probe."""


@dataclass
class Fitting:
    model: str
    key: Key | None
    """None for the program."""
    share: float = 0.0
    running: bool = True
    failure: str = ""


class Workspace:
    def __init__(self, models: Sequence[Model]) -> None:
        self.lock = threading.Lock()
        """Held while a request uses a model, so that no other request meets its hooks."""
        self._models: dict[str, Model] = {}
        for model in models:
            name = model.name
            while name in self._models:
                name += "′"
            self._models[name] = duplicate(model)
        self.names = list(dict.fromkeys([*self._models, *shipped(), *WIRED]))
        self.probes: dict[str, dict[Key, ScoredProbe]] = {name: {} for name in self.names}
        self.programs: dict[str, tuple[Stepper, str]] = {}
        """Each model's program, with the Python that gives its result."""
        self._results: dict[str, list[Tables]] = {name: [] for name in self.names}
        self._findings: dict[str, list[Finding]] = {name: [] for name in self.names}
        self._made: dict[Hashable, Any] = {}
        self.uploads: dict[str, dict[str, str]] = {}
        """The queries of the latest files, by a hash that a tab keeps in its address."""
        self.fitting: Fitting | None = None
        self._writer = Writer(Population(self.model(self.names[0])), self._results[self.names[0]])

    def model(self, name: str) -> Model:
        if name not in self._models:
            self._models[name] = load(name, device=str(self._models[self.names[0]].device))
        return self._models[name]

    def loadable(self, name: str) -> str:
        """Returns a name from the address, once its model has been loaded."""
        if name not in self.names:
            raise InputError(f"There is no model '{name[:40]}' here.")
        self.model(name)
        return name

    def keep_upload(self, queries: dict[str, str]) -> str:
        """Returns the key under which `uploads` now has a file's queries."""
        key = checksum(repr(queries))[:12]
        older = [item for item in self.uploads.items() if item[0] != key]
        self.uploads = dict([*older[1 - MOST_UPLOADS :], (key, queries)])
        return key

    def layers(self, name: str) -> LayerTable:
        """Returns the table of layers that a model's results make together."""
        n_layers = self.model(name).n_layers
        return self.once(name, lambda: LayerTable.of(self._findings[name], n_layers))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns what `make` gave for this key, since results were last added. It is for words
        that come from the tables, which would otherwise take most of an edit's time."""
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def registers(self, name: str) -> list[str]:
        if name in self.programs:
            stepper, _ = self.programs[name]
            with suppress(InputError):  # a user's own family cannot be shown
                return list(stepper.registers(stepper.ks[-1]))
        return []

    def writer(self, name: str) -> Writer:
        """Returns what writes into a model's probes. Only the latest model's writer is kept."""
        if self._writer.model is not self.model(name):
            self._writer = Writer(Population(self.model(name)), self._results[name])
        return self._writer

    def population(self, name: str) -> Population:
        return self.writer(name).many

    def targets(self, name: str) -> list[str]:
        """Returns the task's usual targets, then any others that a result brought."""
        brought = (key[0] for key in self.probes[name])
        return list(dict.fromkeys([*self.model(name).task.default_targets, *brought]))

    def weights(self, name: str) -> str:
        """Returns the usual target that is an estimate of w, if there is one."""
        model = self.model(name)
        targets = (target(one, model.task, model.n_points) for one in model.task.default_targets)
        return next((one.name for one in targets if one.is_weights), "")

    def site_to_write(self, name: str, wanted: str, k: int) -> tuple[int, int] | None:
        """Returns the layer and position, of those that hold a target, where a swap works best."""
        with suppress(InputError):
            # A name that came from a result's file must never choose the code that runs.
            if wanted in self.model(name).task.default_targets:
                for best in self.writer(name).swaps(wanted, k).itertuples():
                    return best.layer, best.position
        return None

    def add_result(self, result: Result) -> None:
        """Takes a result's probes, verdicts and program, if they are of a model that is served."""
        tables, place = result.decided, result.folder or f"The result of `{result.run['command']}`"
        if "model" not in result.run or not (result.probes or TEXT.name in tables):
            raise InputError(f"{place} holds no fitted probes, and no program, of one model.")
        weights = result.run["model"]["weights_sha256"]
        names = [n for n, model in self._models.items() if model.fingerprint() == weights]
        if not names:
            raise InputError(
                f"{place} is about {result.run['name']} (weights {weights[:12]}), which is not "
                "among the models to explore."
            )
        faults = {name: mismatch(self.model(name), result) for name in names}
        if all(faults.values()):
            raise InputError(f"{place} has the weights of {names[0]}, but {faults[names[0]]}.")
        source = f"icl_lens.load_result({str(result.folder)!r})" if result.folder else "result"
        name = min(names, key=lambda name: bool(faults[name]))
        self._add(name, tables, result.probes, result.run["settings"], source)

    def _add(
        self,
        name: str,
        tables: Tables,
        probes: Probes | None,
        settings: Mapping[str, Any],
        source: str,
        is_one_probe: bool = False,
    ) -> None:
        scored, self._made = {}, {}
        for row in PROBE_VERDICTS.of(tables).to_dict("records") if probes else ():
            key = (row["target"], row["head"], row["layer"], row["k"])
            scored[key] = ScoredProbe(cast(Probes, probes)[key], row, in_words(tables, row), source)
        self.probes[name] = scored | self.probes[name]
        self._results[name] += [tables] if probes else []
        if TEXT.name in tables and name in self.programs:
            return  # the first program stays, and the table of layers must be about that one
        if not is_one_probe:
            self._findings[name] = [*page.findings(tables), *self._findings[name]]
        if TEXT.name in tables:
            ks = settings["extraction"]["k"]
            self.programs[name] = Stepper(self.model(name), tables, ks), source

    @property
    def is_fitting(self) -> bool:
        return self.fitting is not None and self.fitting.running

    def start_fitting(self, name: str, key: Key | None) -> None:
        """Fits one probe with its floors, or else the program, on a copy of the model."""
        if self.fitting and self.fitting.running:
            if (self.fitting.model, self.fitting.key) == (name, key):
                return
            raise InputError("Something else is being fitted. Try again when it is done.")
        model = duplicate(self.model(name))
        settings: dict[str, Any] = {"n_prompts": max(N_FITTING_PROMPTS, 10 * model.d_model)}
        if key is not None:
            if key[0] not in model.task.default_targets or model.is_costly:
                raise InputError(f"Fit '{key[0]}' with the probe command, and pass --results.")
            settings |= {"targets": key[0], "heads": key[1], "k": key[3]}
            settings["layers"] = sorted({0, key[2]})
        elif longest_shown(model) < model.n_points - 1:
            raise InputError("Its prompts are too long. Run extract with --k, and pass --results.")
        command, kind = ("probe", Probing) if key else ("extract", Extraction)
        study = Study(command, Live(model), Options(**settings), [kind])
        given = ", ".join(f"{option}={value!r}" for option, value in settings.items())
        self.fitting = Fitting(name, key)
        arguments = (self.fitting, study, f"icl_lens.{command}(model, {given})")
        threading.Thread(target=self._fit, args=arguments, daemon=True).start()

    def _fit(self, fitting: Fitting, study: Study, source: str) -> None:
        LISTENER.set(lambda done, total: setattr(fitting, "share", (done + 0.5) / total))
        try:
            tables = study.run(Journal())
            with self.lock:
                probes = study[Probing].probed.probes if fitting.key else None
                self._add(fitting.model, tables, probes, study.settings, source, bool(fitting.key))
        except Exception as error:  # a user's model may raise anything, and the page must say so
            fitting.failure = cause(error)
        finally:
            fitting.running = False
