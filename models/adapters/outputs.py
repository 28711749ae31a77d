"""Finding a tensor in what a module returns: a tuple, a dict, a dataclass or a mixture."""

import copy
import dataclasses
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.tasks.forecast import is_distribution, moment
from icl_lens.user_code import blaming

Route = tuple[Any, ...]
"""The indices, keys or field names that lead to a tensor. Empty for a bare tensor."""


def _parts(output: Any) -> Mapping[Any, Any]:
    if is_distribution(output):
        with blaming(f"The mean of a {type(output).__name__}"):
            return {"mean": moment(output, "mean")}
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return vars(output) if isinstance(output, SimpleNamespace) else {}


def tensors(output: Any) -> dict[Route, Tensor]:
    """Returns the floating-point tensors in `output`, in order, apart from nested tensors."""
    if isinstance(output, Tensor):
        return {(): output} if output.is_floating_point() and not output.is_nested else {}
    return {
        (key, *route): tensor
        for key, part in _parts(output).items()
        for route, tensor in tensors(part).items()
    }


def described(output: Any) -> str:
    """Returns the shapes in `output`, for a message."""
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors(output).values())
    if isinstance(output, Tensor):
        return shapes or ("a nested tensor" if output.is_nested else str(output.dtype))
    return f"{type(output).__name__} of {shapes}" if shapes else type(output).__name__


def replaced(output: Any, route: Route, tensor: Tensor) -> Any:
    """Returns a copy of `output` with `tensor` at the end of `route`."""
    if not route:
        return tensor
    key, parts = route[0], _parts(output)
    part = replaced(parts[key], route[1:], tensor)
    if isinstance(output, tuple | list):
        items = [*output[:key], part, *output[key + 1 :]]
        return getattr(output, "_make", type(output))(items)
    output = copy.copy(output)
    if isinstance(output, Mapping):
        output[key] = part  # type: ignore[index]
    else:
        object.__setattr__(output, key, part)  # it may be frozen
    return output


@dataclass(frozen=True)
class Outlet:
    """Where the stream is in a layer's output."""

    route: Route
    axes: tuple[int, ...]
    """The permutation to [batch, position, d_model], which is its own inverse. Cells, where the
    stream has an axis of them, follow one another."""
    addends: tuple[Route, ...] = ()
    """The stream's other parts, where it is handed on as a sum that is yet to be taken."""
    has_gaps: bool = False
    """Whether the stream holds NaN or infinity by design, as the mark of a missing label or at
    points that are too early to standardise."""

    def holds(self, output: Any, batch: int, lengths: Container[int]) -> bool:
        """Returns whether `output` has the stream of a whole batch here."""
        own = tensors(output).get(self.route)
        if own is None or own.ndim != len(self.axes):
            return False
        return own.shape[self.axes[0]] == batch and own.shape[self.axes[1]] in lengths

    def edit(
        self, output: Any, dtype: torch.dtype, d_model: int, change: Callable[[Tensor], Tensor]
    ) -> Any:
        """Returns `output` with `change` applied to its stream, which `change` gets in `dtype`.

        `change` is given a copy and its result is copied, so that it and the net can each work
        in place without touching what the other keeps. A narrower stream is padded to `d_model`.
        `change` sees 0 in the stream's gaps, and cannot fill them.
        """
        found = tensors(output)
        own = found[self.route]
        stream = sum((found[route].to(dtype) for route in self.addends), start=own.to(dtype))
        turned = stream.permute(self.axes)
        width = turned.shape[2:].numel()
        if width > d_model:
            raise InputError(f"A layer is {width} wide on some prompts, and {d_model} on others.")
        flat = turned.flatten(2)
        shown = flat.masked_fill(gaps := _gaps(flat), 0) if self.has_gaps else flat
        new = change(torch.nn.functional.pad(shown, (0, d_model - width)))[..., :width]
        if self.has_gaps:
            new = flat.where(gaps, new)
        new = new.reshape(turned.shape).permute(self.axes)
        if self.addends:
            new = own + (new - stream)
        return replaced(output, self.route, torch.empty_like(own).copy_(new))


def _gaps(stream: Tensor) -> Tensor:
    """Marks NaN and infinity, except in a prompt whose last position has overflowed entirely."""
    finite = stream.isfinite()
    return ~finite & finite[:, -1:].any(2, keepdim=True)


@dataclass(frozen=True)
class Answer:
    """Where the answers are in a net's output."""

    route: Route
    in_matrix: bool = False
    """Whether they are minus a matrix's last entry, as in von Oswald et al. and Ahn et al."""

    def distribution(self, output: Any) -> Any:
        """Returns the distribution whose mean they are, or None if they are a plain tensor."""
        for key in self.route[:-1]:
            output = _parts(output)[key]
        return output if is_distribution(output) else None

    def of(self, output: Any) -> Tensor | None:
        found = tensors(output).get(self.route)
        if found is None or not self.in_matrix:
            return found
        return -found[:, -1, -1] if found.ndim == 3 else None
