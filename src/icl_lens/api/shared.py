"""What the public functions have in common: their record and their folder."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from icl_lens.models.interface import Model
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.reports.preview import IN_PROGRESS
from icl_lens.reports.result import Result
from icl_lens.storage.folder import opened, run_record
from icl_lens.storage.journal import Journal
from icl_lens.storage.locks import WORK
from icl_lens.storage.ownership import Ledger

Folder = str | Path | None


def record(
    command: str,
    model: Model | ActivationSource,
    seed: int | None,
    settings: dict[str, Any],
    notes: Iterable[str] = (),
) -> dict[str, Any]:
    """Returns what `run.json` holds for work on one model."""
    sizes = {name: getattr(model, name) for name in ("n_layers", "d_model", "n_points")}
    about = {"task": model.task.model_dump(mode="json"), "layout": str(model.layout), **sizes}
    about |= {"clean_labels": True} if model.task.returns_clean_labels else {}
    return run_record(
        command,
        name=model.name,
        model={"weights_sha256": model.fingerprint(), **about},
        settings=settings,
        seed=seed,
        device=str(model.device),
        notes=[*model.notes, *notes],
    )


def into(out: Folder, work: Callable[[Journal], Result], shared: Path | None = None) -> Result:
    """Does the work. With a folder, it is journalled as it goes, and its result is saved there.

    Work that does not depend on the model's weights is journalled in `shared`, if that is given.
    """
    if out is None:
        return work(Journal())
    folder = Path(out).expanduser()
    with opened(folder):
        result = work(Journal(folder / WORK, shared=shared))
        saved_in = result.save(folder)
        if (ledger := Ledger(folder)).is_ours(IN_PROGRESS):
            ledger.remove([IN_PROGRESS])
    return replace(result, folder=saved_in)
