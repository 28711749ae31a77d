"""Running the analyses of one command, from the arguments of its public function."""

import math
import sys
import time
from pathlib import Path
from typing import Any, cast

import torch

from icl_lens.analyses.analysis import Study
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.api.shared import Folder, into, record
from icl_lens.config import parse
from icl_lens.errors import InputError
from icl_lens.memory import GB
from icl_lens.models.inputs import last_answer
from icl_lens.models.loading import Source, free_on_gpu, load, pick_device
from icl_lens.models.text.language_model import LanguageModel
from icl_lens.options import Options
from icl_lens.probes.budget import DEFAULT_LIMIT_GB, LIBRARIES
from icl_lens.probes.sources.recordings import Recording
from icl_lens.probes.sources.source import ActivationSource, Live
from icl_lens.reports import registry
from icl_lens.reports.preview import Preview
from icl_lens.reports.result import Result
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Journal
from icl_lens.tasks.inputs import Inputs
from icl_lens.tasks.shifts import Shifted, shift
from icl_lens.torch_state import torch_defaults

MOST_CLIPPED = 0.1
MANY_POINTS = 2 * 10**7
"""Work that takes more points than this through the model is estimated before it starts."""
USUAL_K = 20
"""An encoder's points count for more past this k, since each attends to all the others."""


@torch_defaults()
def make_study(command: str, model: Source, device: str | None, **given: Any) -> Study:
    """Returns a command's analyses, with every option checked and no work done."""
    options = parse(Options, given, command)
    if (options.max_memory or math.inf) * GB <= LIBRARIES:
        raise InputError(
            f"--max-memory is {options.max_memory:g} GB, and Python and torch alone take about "
            f"{LIBRARIES / GB:g} GB. Raise it."
        )
    how = shift(None if command == "compare" else options.shift)  # `compare` fits nothing
    source: ActivationSource
    if is_recording(model):
        if options.inputs or how.kind != "none":
            raise InputError("A recording has its own prompts, so it takes no inputs or shift.")
        source = Recording(Path(str(model)), options.seed, pick_device(device or "cpu"))
    else:
        limit = options.max_memory or DEFAULT_LIMIT_GB
        loaded = load(model, device=device, inputs=options.inputs, max_memory=limit)
        task = loaded.task
        if command != "compare":
            task = task.with_rows_apart(loaded.n_points)
        if how.kind != "none":
            task = task.scored_on(Shifted.of(task.scoring, how))
        source = Live(loaded if task is loaded.task else load(loaded, task=task), options.seed)
    if source.device.type == "cuda":
        free = free_on_gpu(source.device) + LIBRARIES
        limit = min(options.max_memory or DEFAULT_LIMIT_GB, free / GB)
        options = options.model_copy(update={"max_memory": limit})
    study = Study(command, source, options, registry.analyses(command))
    if (inputs := source.task.source_of_x) and inputs.n_rows:
        study.notes.append(_rows_used(inputs, cast(Inputs, loaded.task.source_of_x)))
    if source.has_model and isinstance(source.model, LanguageModel):
        _check_template(study, source.model)
    if how.kind != "none":
        study.settings["shift"] = how.name
        study.notes.append(
            f"Everything is fitted on the task's own prompts, and scored under the shift "
            f"{how.name}. Whether the model does its task is asked without the shift."
        )
    return study


def _rows_used(fitting: Inputs, every: Inputs) -> str:
    used = f"Prompts are drawn from {every.n_rows} rows of {every.name}."
    if n_scoring := every.n_rows - fitting.n_rows:
        used = (
            f"Probes and lenses are fitted on {fitting.n_rows} rows of {every.name}, and scored on "
            f"{n_scoring} others."
        )
    return f"{used} Intervals cover draws from those rows, and not the choice of the rows."


def _check_template(study: Study, model: LanguageModel) -> None:
    template, task = model.encoder.template, Shifted.of(model.task, shift(study.options.shift))
    n_points = task.longest_context(model.n_points) + 1
    share = template.clipped(task.sample(500, n_points, seeded(0, "clipping")))
    words = f"The template clips {share:.1%} of the points, and the references see them unclipped."
    if share > MOST_CLIPPED:
        raise InputError(f"{words} Raise x_limit or y_limit in its TOML file.")
    study.notes += [words] if share else []
    study.settings["template"] = template.model_dump()


def is_recording(model: Source) -> bool:
    return isinstance(model, str | Path) and str(model).lower().endswith(".npz")


@torch.no_grad()
def _announce_cost(study: Study) -> None:
    """Says how long the forward passes will take, if the model is slow or the work is large."""
    model = study.source.model
    n_points = {kind.__name__: one.n_points_run() for kind, one in study.analyses.items()}
    k = max(study.options.k or [model.n_points - 1])
    weight = 1 if model.layout.is_causal else max(1, k / USUAL_K)
    if not model.is_costly and weight * sum(n_points.values()) < MANY_POINTS:
        return
    trial = model.task.sample(4, k + 1, seeded(0, "cost"))
    start = time.perf_counter()
    last_answer(model, trial.x, trial.y)
    pace = (time.perf_counter() - start) / trial.y.numel()
    minutes = {name: n * pace / 60 for name, n in n_points.items()}
    shares = ", ".join(f"{name.lower()} {n:,.0f}" for name, n in minutes.items() if n >= 0.5)
    others = sum(one.other_seconds() for one in study.analyses.values()) / 60
    besides = f", and about {others:,.0f} of fitting programs" if others >= 0.5 else ""
    print(
        f"Estimated cost: about {sum(minutes.values()):,.0f} minutes of forward passes"
        f"{shares and f' ({shares})'}{besides}. --n-prompts, --k and --layers lower it.",
        file=sys.stderr,
    )


@torch_defaults()
def run_study(
    command: str,
    model: Source,
    device: str | None,
    out: Folder,
    shared: Path | None = None,
    **given: Any,
) -> Result:
    study = make_study(command, model, device, **given)
    source = study.source
    if source.has_model:
        _announce_cost(study)

    def work(journal: Journal) -> Result:
        run = record(command, source, study.options.seed, study.settings, study.notes)
        is_long = out is not None and command == "report"
        preview = Preview(Path(str(out)).expanduser(), run).write if is_long else None
        tables = study.run(journal, preview)
        probes = study[Probing].probed.probes if Probing in study.analyses else None
        return Result(tables, run | {"notes": [*source.notes, *study.notes]}, probes)

    return into(out, work, shared)
