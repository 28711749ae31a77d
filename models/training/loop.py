"""A whole training run in a folder: the loss log, checkpoints, and resuming."""

import json
import math
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from icl_lens.errors import InputError
from icl_lens.memory import require
from icl_lens.models.checkpoint import CONFIG, WEIGHTS, save_checkpoint
from icl_lens.models.decoder.stack import Stack
from icl_lens.models.loading import free_on_gpu, load
from icl_lens.models.training.recipe import Recipe
from icl_lens.models.training.trainer import Trainer
from icl_lens.models.training_data import TrainingData
from icl_lens.progress import progress
from icl_lens.seeds import seeded
from icl_lens.storage import migrations
from icl_lens.storage.columns import ERROR, Column
from icl_lens.storage.files import checksum
from icl_lens.storage.ownership import Ledger
from icl_lens.storage.tables import TableSpec, to_csv
from icl_lens.storage.tensor_files import pack_tensors, read_tensors
from icl_lens.tasks.references.named import algorithm

FORMAT_VERSION = 2
"""Version 2 adds `training_data`. A state that has none is still written as version 1."""
STATE = "training.safetensors"
"""Holds the weights, the optimisers and the log, so that they can never be out of step."""
N_MONITOR_PROMPTS = 256
DIVERGED = 2

Log = list[dict[str, Any]]

LOSS = TableSpec(
    "loss",
    "A training run's log",
    "model* step* train_loss loss reference reference_loss seconds? zero_loss?",
    step=Column("whole", "The training step"),
    train_loss=Column("number", "On the batches since the last row", ERROR),
    loss=Column(
        "number", "On fixed prompts from the full task; of a data file, held-out rows", ERROR
    ),
    reference_loss=Column("number", "The reference algorithm's, on those prompts", ERROR),
    zero_loss=Column("number", "That of answering 0", ERROR),
    seconds=Column("number", "Training time so far; a sweep leaves it out", "s"),
)


def run_training(recipe: Recipe, name: str, folder: Path, device: torch.device) -> pd.DataFrame:
    """Trains into `folder`, from its last checkpoint if it has one. Returns the loss log."""
    trainer = Trainer(recipe, name, device)
    log = _resume(trainer, folder)
    if trainer.step == 0 and recipe.parent is not None:
        trainer.start_from(_parent(recipe, recipe.parent))
    settings, monitor = recipe.training, _Monitor(trainer, log)
    if log and not math.isclose(log[-1]["reference_loss"], monitor.reference_loss, rel_tol=1e-3):
        raise InputError(
            f"The task's labels have changed since the run in {folder}. Train into another folder."
        )
    _save(trainer, log, folder)
    saved, note = trainer.step, ""
    with progress(f"Training {name}", settings.steps) as update:
        while trainer.step < settings.steps:
            monitor.losses.append(trainer.advance(trainer.batch()))
            step = trainer.step
            save = step % settings.checkpoint_every == 0
            save |= step in (settings.steps, *settings.snapshots)
            if save or step % settings.log_every == 0:
                row = monitor.measure()
                if not math.isfinite(row["train_loss"] + row["loss"]):
                    raise InputError(
                        f"The loss became NaN or infinite by step {step}. {folder} keeps the last "
                        f"good checkpoint, from step {saved}. Lower muon_lr or adam_lr."
                    )
                log.append(row)
                note = f"loss {row['loss']:.4f}"
                note += f" ({row['reference'].upper()} {row['reference_loss']:.4f})"
            if save:
                _save(trainer, log, folder)
                saved = step
            update(step, note)
    # On held-out rows, a high loss may come from memorising the others, which is no divergence.
    ended_at = log[-1]["train_loss" if len(trainer.model.training_data.seen) else "loss"]
    if ended_at > DIVERGED * max(1, monitor.zero_loss):
        raise InputError(
            f"Training diverged: the loss ended at {ended_at:.3g}, where answering 0 has "
            f"{monitor.zero_loss:.2g}. Lower muon_lr or adam_lr, and train into another folder."
        )
    return pd.DataFrame(log)


class _Monitor:
    """Scores the model beside a reference algorithm, on fixed prompts from the full task."""

    def __init__(self, trainer: Trainer, log: Log) -> None:
        self.trainer = trainer
        task, n_points = trainer.recipe.task, trainer.model.n_points
        if (source := task.source_of_x) and source.n_rows:
            unseen = trainer.model.training_data.unseen(source)
            if unseen.n_rows >= n_points:  # held-out rows are used if they fill a prompt
                task = task.with_inputs(unseen)
        generator = seeded(trainer.recipe.training.seed, "monitor")
        self.prompts = task.sample(N_MONITOR_PROMPTS, n_points, generator).to(trainer.model.device)
        reference = log[-1]["reference"] if log else task.best_reference
        self.reference = algorithm(reference, task, n_points)
        self.reference_loss = self._loss(self.reference.predict(self.prompts.x, self.prompts.y))
        self.zero_loss = self._loss(torch.zeros_like(self.prompts.y))
        self.losses: list[torch.Tensor] = []
        self.started = time.monotonic() - (log[-1]["seconds"] if log else 0)

    def measure(self) -> dict[str, Any]:
        losses, self.losses = self.losses, []
        return {
            "model": self.trainer.model.name,
            "step": self.trainer.step,
            "train_loss": torch.stack(losses).mean().item(),
            "loss": self._loss(self.trainer.model.predict(self.prompts.x, self.prompts.y)),
            "reference": self.reference.name,
            "reference_loss": self.reference_loss,
            "zero_loss": self.zero_loss,
            "seconds": round(time.monotonic() - self.started, 1),
        }

    def _loss(self, predictions: torch.Tensor) -> float:
        fewest = self.trainer.recipe.training.fewest_examples or 0
        errors = (predictions - self.prompts.clean)[:, min(fewest, self.prompts.k) :]
        return errors.square().mean().item() / self.trainer.recipe.task.error_scale


def _save(trainer: Trainer, log: Log, folder: Path) -> None:
    """Writes the state first, because a run that resumes from it rewrites the other files."""
    state, data = trainer.state(), trainer.model.training_data
    metadata = {
        "format_version": "1",
        "recipe": trainer.recipe.model_dump_json(),
        "log": json.dumps(log),
    }
    if not data.is_empty:
        record, tensors = data.stored()
        metadata |= {"format_version": str(FORMAT_VERSION), "training_data": json.dumps(record)}
        state |= tensors
    # A state that is there is the one that this run resumed from, or one that it wrote.
    resumed = {STATE: checksum(folder / STATE)} if (folder / STATE).exists() else {}
    Ledger(folder, resumed).write({STATE: pack_tensors(state, metadata)})
    if trainer.step in trainer.recipe.training.snapshots:
        save_checkpoint(trainer.model, folder / f"step-{trainer.step}")
    save_checkpoint(trainer.model, folder)
    if log:
        Ledger(folder).write({"loss.csv": to_csv(pd.DataFrame(log))})


def _parent(recipe: Recipe, source: str) -> Stack:
    parent = load(source)
    if not isinstance(parent, Stack):
        raise InputError(f"start_from must name a checkpoint, and {source} is a wrapped model.")
    before, now = (
        {"n_dims": task.n_dims, **arch.model_dump(mode="json")}
        for task, arch in [(parent.task, parent.arch), (recipe.task, recipe.model)]
    )
    if changes := _changes(before, now):
        raise InputError(f"Fine-tuning must keep the shape of {source}: {'; '.join(changes)}.")
    return parent


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in now | before
        if before.get(key) != now.get(key)
    ]


def _without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    """Keeps only the last part of each path, so that a run resumes after its files have moved."""
    paths = settings.keys() & {"start_from", "function"}
    return settings | {key: Path(settings[key]).name for key in paths}


def _resume(trainer: Trainer, folder: Path) -> Log:
    for step in trainer.recipe.training.snapshots:
        if ((snapshot := folder / f"step-{step}") / STATE).exists():
            raise InputError(
                f"{snapshot} holds a training run of its own, which a snapshot would replace. "
                "Train into another folder."
            )
    path = folder / STATE
    if not path.exists():
        for name in (name for name in (WEIGHTS, CONFIG) if (folder / name).exists()):
            raise InputError(
                f"{folder} holds a model but no {STATE}, so training would replace its {name}. "
                "Train into another folder."
            )
        return []
    state, metadata = read_tensors(path)
    if metadata.get("format_version") not in ("1", str(FORMAT_VERSION)):
        raise InputError(f"{path} is not in a format that this icl-lens reads. Upgrade icl-lens.")
    recipe = Recipe.model_validate_json(metadata["recipe"])
    before, now = migrations.trained_recipe(recipe.model_dump()), trainer.recipe.model_dump()
    record = json.loads(metadata.get("training_data", "null"))
    data = TrainingData.read(record, state, recipe.task, path)
    source = trainer.recipe.task.source_of_x
    if data.sha256 and source and source.n_rows:  # a data file is known by its rows, not its name
        if source.content != data.sha256:
            raise InputError(
                f"{folder} holds a run on other data: the rows of {source.name} are not those that "
                "it began with. Train into another folder."
            )
        before["task"]["inputs"] = now["task"]["inputs"]
    changes = [
        f"{section}.{change}"
        for section, values in now.items()
        for change in _changes(_without_folders(before[section]), _without_folders(values))
    ]
    if changes:
        raise InputError(
            f"{folder} holds a run of another recipe: {'; '.join(changes)}. "
            "Train into another folder."
        )
    trainer.restore(state)
    trainer.model.training_data = data
    if data.every_row_of and not data.sha256:  # a run that began on every row goes on with them
        trainer.task = trainer.recipe.task
    return list(json.loads(metadata["log"]))


def check_fits(recipe: Recipe, device: torch.device | None = None) -> None:
    """Refuses a data file with too few rows to hold some out, and a run that needs more memory
    than there is: for weights, gradients, optimiser, and the activations of the backward pass."""
    recipe.training_inputs()
    arch = recipe.model
    activations = recipe.training.batch_size * arch.n_activations(recipe.task.n_dims)
    activations *= 1 + -(-(recipe.training.n_queries or 0) // arch.n_points)
    needed = 4 * (8 * arch.n_block_parameters + activations)
    if device is not None and device.type == "cuda":
        free_on_gpu(device, needed)
        return
    require(needed, "This recipe", f"Lower batch_size, {arch.WIDTH} or n_layers.")
