"""What the public functions have in common: their arguments, their record and their folder."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from icl_lens.errors import InputError
from icl_lens.journal import Journal
from icl_lens.locks import WORK, locked
from icl_lens.models.interface import Model
from icl_lens.probes.subjects import Subject
from icl_lens.reports.folder import RUN, read_run, run_record
from icl_lens.reports.result import Result

Folder = str | Path | None


def listed(values: Any) -> list[Any] | None:
    """One value stands for a list of one."""
    if values is None:
        return None
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_many else [values]


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, got {value}.")


def record(
    command: str,
    model: Model | Subject,
    seed: int | None,
    settings: dict[str, Any],
    notes: Iterable[str] = (),
) -> dict[str, Any]:
    fingerprint = model.fingerprint() if isinstance(model, Model) else model.fingerprint
    sizes = {name: getattr(model, name) for name in ("n_layers", "d_model", "n_points")}
    about = {"task": model.task.model_dump(mode="json"), "layout": str(model.layout), **sizes}
    return run_record(
        command,
        name=model.name,
        model={"weights_sha256": fingerprint, **about},
        settings=settings,
        seed=seed,
        device=str(model.device),
        notes=list(notes),
    )


def into(out: Folder, work: Callable[[Journal], Result]) -> Result:
    """Does the work. With a folder, it is journalled as it goes, and its result is saved there."""
    if out is None:
        return work(Journal())
    folder = Path(out).expanduser()
    if (folder / RUN).exists():
        read_run(folder)  # someone else's run.json is refused now, and not after the work
    with locked(folder):
        result = work(Journal(folder / WORK))
        result.save(folder)
    return replace(result, folder=folder)
