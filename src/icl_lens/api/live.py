"""A model on prompts of the user's choosing: drawn by seed, or read from a file."""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from icl_lens.analyses.behaviour.answers import PREDICTIONS, answer_queries, prompt_warnings
from icl_lens.analyses.one_prompt.inspection import draw, relabel
from icl_lens.api.shared import record
from icl_lens.errors import InputError, in_range
from icl_lens.memory import require
from icl_lens.models.inputs import Array, drawn_length, with_last_label
from icl_lens.models.loading import Source, load
from icl_lens.probes.targets.named import target
from icl_lens.probes.targets.per_token import N_TRIAL, flattening_note, seems_per_token
from icl_lens.reports.result import Result
from icl_lens.tasks.files.prompts import parse_prompts
from icl_lens.tasks.files.table import read_bounded
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.named import algorithm
from icl_lens.torch_state import torch_defaults
from icl_lens.user_code import Named


@torch_defaults()
def sample(
    model: Source,
    n_prompts: int = 1,
    *,
    k: int | None = None,
    noise: float | None = None,
    x: Array | None = None,
    seed: int = 0,
) -> Prompts:
    """Returns prompts from the model's task, with `.x`, `.y` and noiseless `.clean` labels.

    Each has k examples and a query; by default, as many as the model takes. Given `x`, this
    labels those points with fresh functions. They are on the model's device.
    """
    loaded = load(model)
    if x is not None:
        points = loaded.checked(x, torch.zeros(np.shape(x)[:2]))[0]
        return relabel(loaded.task.with_noise(noise), points, seed).to(loaded.device)
    if not n_prompts > 0:
        raise InputError(f"n_prompts must be a positive number, got {n_prompts}.")
    [k] = in_range("k", [loaded.n_points - 1 if k is None else k], 0, loaded.n_points - 1)
    n_points = drawn_length(loaded.n_points, k)
    require(8 * n_prompts * n_points * (loaded.n_dims + 3), "This sample", "Lower n_prompts.")
    return draw(loaded, n_prompts, noise, seed, k).prefix(k).to(loaded.device)


@torch_defaults()
def reference(name: Named, model: Source, x: Array, y: Array) -> Tensor:
    """Returns an algorithm's predictions, shaped like `model.predict`'s, with that model's η."""
    loaded = load(model)
    checked = loaded.checked(x, with_last_label(loaded, y))
    return algorithm(name, loaded.task, loaded.n_points).predict(*checked)


@torch_defaults()
def target_values(name: Named, model: Source, prompts: Prompts, k: int) -> Tensor:
    """Returns a probe target's value [batch, output], after the first k examples of `prompts`.

    A per-token target gives [batch, k, output].
    """
    loaded = load(model)
    chosen = target(name, loaded.task, loaded.n_points, causal=loaded.layout.is_causal)
    in_range("k", [k], 1, prompts.x.shape[1] - chosen.sees_query)
    if seems_per_token(chosen, prompts[:N_TRIAL], k):
        warnings.warn(flattening_note(chosen.name), stacklevel=2)
    return chosen(prompts, k)


@torch_defaults()
def predict(model: Source, file: str | Path, *, device: str | None = None) -> Result:
    """Answers each query in a prompt file, by the model and by OLS. Warns of unusual scales."""
    loaded = load(model, device=device)
    prompts = parse_prompts(read_bounded(Path(file)), loaded.n_dims, str(Path(file)))
    table = answer_queries(loaded, prompts, str(file))
    notes = prompt_warnings(loaded, prompts)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    run = record("predict", loaded, None, {"file": Path(file).name}, notes)
    return Result({PREDICTIONS.name: table}, run)
