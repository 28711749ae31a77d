"""The residual stream of many prompts, one layer at a time, in memory or in a scratch file."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import IO, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from icl_lens.errors import InputError
from icl_lens.memory import GB
from icl_lens.models.inputs import chunks
from icl_lens.models.interface import Model
from icl_lens.storage.files import naming
from icl_lens.tasks.prompts import Prompts, in_chunks

MOST_BYTES_AT_ONCE = 0.5 * GB
"""Layers are collected together up to this size, for models that cannot start from the middle."""


class Overflow(InputError):
    """A model's activations are not finite."""


class Activations(Protocol):
    """[batch, position, d_model], read in slices of prompts. A tensor is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class ScratchArray:
    """Float32 activations in a file with no name, which the system removes however we exit.

    Explicit reads keep resident memory at one slice, where a memory map would let it grow.
    """

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], device: torch.device) -> None:
        self.file, self.shape, self.device = file, shape, device
        self.row_bytes, self._lock = 4 * math.prod(shape[1:]), Lock()

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        values = torch.empty(stop - start, *self.shape[1:])
        with self._lock:
            self.file.seek(start * self.row_bytes)
            self.file.readinto(values.numpy())  # type: ignore[attr-defined]
        return values.to(self.device)

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        with self._lock, naming(Path(tempfile.gettempdir())):
            self.file.seek(rows.start * self.row_bytes)
            self.file.write(values.float().cpu().contiguous().numpy().data)


def gather(stream: Activations, positions: Sequence[int]) -> Tensor:
    """Returns some positions of every prompt, without holding the others."""
    parts = in_chunks(slice(0, stream.shape[0]), 1024)
    return torch.cat([stream[rows][:, list(positions)] for rows in parts])


def check_scratch(needed: float) -> None:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"One layer's activations need {needed / GB:,.1f} GB of scratch space, and {folder} "
            f"has {free / GB:,.1f} GB. Lower --n-prompts or --k, or set TMPDIR."
        )


@contextmanager
def storage(
    shape: tuple[int, ...], device: torch.device, on_disk: bool
) -> Iterator[Tensor | ScratchArray]:
    """Yields room for one layer."""
    if not on_disk:
        yield torch.empty(shape, device=device)
        return
    check_scratch(4 * math.prod(shape))
    with tempfile.TemporaryFile() as file:
        yield ScratchArray(file, shape, device)


def layer_stream(
    model: Model, prompts: Prompts, layers: Sequence[int], on_disk: bool = False, first: int = 0
) -> Iterator[tuple[int, Activations]]:
    """Yields each of `layers` in ascending order, from position `first` to the last query's.

    For a causal model these serve every k. Each layer's storage is reused for a later one.
    """
    length = len(model.token_map(prompts.k))
    shape = (len(prompts), length - first, model.d_model)
    # A pass from the middle gets the full length too, since rounding depends on the length.
    last_y = (0, 0, 0, model.layout.length(prompts.k + 1) - length)
    together = max(1, min(len(layers), int(MOST_BYTES_AT_ONCE // (4 * math.prod(shape)))))
    # A wide stream takes fewer tokens at once, so that they still fit in the processor's cache.
    crowding = min(3, -(-model.d_model // 96)) if model.device.type == "cpu" else 1
    restarts, passes = model.restarts, chunks(len(prompts), crowding * length)
    with ExitStack() as stack:
        rooms = (storage(shape, model.device, on_disk) for _ in range(1 if on_disk else together))
        stores = [stack.enter_context(room) for room in rooms]

        @torch.no_grad()
        def advance(start: int, rows: slice) -> bool:
            """Stores the layers from number `start` on, and returns whether they are finite.

            It returns no tensor: many small ones would pin the freed memory that lies between them.
            """
            known = None
            if start and not first:
                known = layers[start - 1], F.pad(stores[-1][rows], last_y)
            group = layers[start : start + len(stores)]
            found = restarts.residuals(prompts.x[rows], prompts.y[rows], group, known)
            for store, resid in zip(stores, found, strict=False):
                store[rows] = resid[:, first:length]
            return all(math.isfinite(resid.sum(dtype=torch.float32)) for resid in found)

        for start in range(0, len(layers), len(stores)):
            group = layers[start : start + len(stores)]
            if not all(restarts.each(partial(advance, start), passes)):
                raise Overflow(f"{model.name} has NaN or infinity by layer {group[-1]}.")
            yield from zip(group, stores, strict=False)
