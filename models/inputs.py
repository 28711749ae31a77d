"""Checking the arrays that a user gives a model, and cutting them into forward passes."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.tasks.prompts import in_chunks

if TYPE_CHECKING:
    from icl_lens.models.interface import Model

Array = Tensor | ArrayLike

TOKENS_PER_PASS = 4096
"""Forward passes run in chunks of about this many tokens, which stay in the processor's cache."""

TRIAL_POINTS = 128
"""The most points in a prompt that only serves to check a model or to tell it from another."""
DRAWN_POINTS = 256
"""The most points that are drawn for a prompt, unless more are asked for."""


def drawn_length(n_points: int, k: int) -> int:
    """Returns how many points to draw for prompts that are then cut to k examples.

    One length serves every k below `DRAWN_POINTS`, so a prompt is the same whichever k is asked.
    """
    return min(n_points, max(k + 1, DRAWN_POINTS))


def chunks(n_prompts: int, n_tokens: int) -> list[slice]:
    """Slices that cover `n_prompts` prompts of `n_tokens` tokens, one forward pass each.

    Where there are several, they are made equal and even in number, to share two cores fairly.
    """
    n_passes = -(-n_prompts // prompts_per_pass(n_tokens))
    n_passes += n_passes % 2 if n_passes > 1 else 0
    return in_chunks(slice(0, n_prompts), max(1, -(-n_prompts // max(1, n_passes))))


def prompts_per_pass(n_tokens: int) -> int:
    return max(1, TOKENS_PER_PASS // n_tokens)


def with_query(x: Tensor, y: Tensor, query: Float[Tensor, "batch dim"]) -> tuple[Tensor, Tensor]:
    """Returns the context and one more point, with a placeholder label that nothing sees."""
    return torch.cat([x, query[:, None]], dim=1), torch.nn.functional.pad(y, (0, 1))


def in_passes(model: "Model", x: Tensor, y: Tensor) -> Float[Tensor, "batch point"]:
    """Returns `model.compute` of checked prompts, in as many forward passes as they need."""
    if model.has_hooks():  # a hook expects the whole batch at once
        answers: Tensor = model(x, y)
        return answers
    passes = chunks(len(x), model.layout.length(x.shape[1]))
    return torch.cat(model.restarts.each(lambda rows: model.compute(x[rows], y[rows]), passes))


@torch.no_grad()
def last_answer(model: "Model", x: Array, y: Array) -> Float[Tensor, " batch"]:
    """Returns `predict`'s last column. That takes one pass, whether or not the model is causal."""
    return in_passes(model, *model.checked(x, y))[:, -1].contiguous()


def checked(model: "Model", x: Array, y: Array) -> tuple[Tensor, Tensor]:
    """Returns x and y in the model's type and on its device, if their shapes and values fit."""
    x, y = _tensor(model, "x", x), _tensor(model, "y", y)
    if x.ndim != 3 or x.shape[-1] != model.n_dims or not x.numel():
        raise InputError(f"x must be [batch, points, {model.n_dims}], got {list(x.shape)}.")
    if y.shape != x.shape[:2]:
        raise InputError(f"y must be {list(x.shape[:2])} to match x, got {list(y.shape)}.")
    if x.shape[1] > model.n_points:
        raise InputError(
            f"The prompt has {x.shape[1]} points with its query, "
            f"and {model.name} takes at most {model.n_points}."
        )
    return x, y


def with_last_label(model: "Model", y: Array) -> Tensor:
    """Returns y with a placeholder where its last label, which no answer sees, is NaN."""
    y = _converted(model, "y", y)
    if y.ndim != 2:
        return y
    return torch.cat([y[:, :-1], y[:, -1:].masked_fill(y[:, -1:].isnan(), 0)], dim=1)


def checked_queries(
    model: "Model", x: Array, y: Array, queries: Array
) -> tuple[Tensor, Tensor, Tensor]:
    x, y, queries = (_tensor(model, *pair) for pair in [("x", x), ("y", y), ("queries", queries)])
    if x.ndim != 3 or queries.ndim != 3 or queries.shape[::2] != x.shape[::2]:
        raise InputError(
            f"x and queries must be [batch, points, {model.n_dims}] and [batch, queries, "
            f"{model.n_dims}], got {list(x.shape)} and {list(queries.shape)}."
        )
    checked(model, *with_query(x, y, queries[:, 0]))
    return x, y, queries


def _converted(model: "Model", name: str, values: Array) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            values = torch.from_numpy(np.array(values, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be an array of numbers: {error}") from None
    return values.to(model.device, model.dtype)


def _tensor(model: "Model", name: str, values: Array) -> Tensor:
    values = _converted(model, name, values)
    if not values.isfinite().all():
        where = (~values.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name}{where} is {values[tuple(where)].item()}, not a finite number.")
    return values
