"""What a sweep probes: a live model, or activations that were recorded elsewhere."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from icl_lens.errors import InputError, unknown
from icl_lens.memory import require
from icl_lens.models.interface import Model
from icl_lens.probes.activations import Activations, layer_stream
from icl_lens.probes.splits import Split
from icl_lens.tasks.functions import Custom, Task
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.prompts import Prompts, stream

DEFAULT_PROMPTS = 10_000

Layers = Callable[[Prompts, Sequence[int], bool], Iterator[tuple[int, Activations]]]


@dataclass(frozen=True)
class Subject:
    name: str
    fingerprint: str
    identity: str
    task: Task
    layout: Layout
    n_points: int
    n_layers: int
    d_model: int
    device: torch.device
    split: Split
    draw: Callable[[], Prompts]
    sources: Mapping[str, Layers]
    """By control: `none` is the model itself, and the others are models to hold against it."""
    example: Prompts
    """A few prompts, on which to try targets before the work starts."""


def of_model(model: Model, n_fit: int | None, seed: int, fixed_w: Model | None = None) -> Subject:
    split = Split.around(DEFAULT_PROMPTS if n_fit is None else n_fit)

    def draw() -> Prompts:
        prompts = model.task.sample(split.total, model.n_points, stream(seed, "probe"))
        return prompts.to(model.device)

    sources: dict[str, Layers] = {
        "none": partial(layer_stream, model),
        "untrained": lambda *arguments: layer_stream(model.untrained(seed), *arguments),
    }
    identity = model.identity()
    if fixed_w is not None:
        for size in ("n_dims", "n_points", "n_layers", "d_model", "layout"):
            if getattr(fixed_w, size) != getattr(model, size):
                raise InputError(
                    f"The fixed_w control must have {size} = {getattr(model, size)} like "
                    f"{model.name}, and {fixed_w.name} has {getattr(fixed_w, size)}."
                )
        sources["fixed_w"] = partial(layer_stream, fixed_w.to(model.device))
        identity += fixed_w.identity()
    example = model.task.sample(4, model.n_points, stream(seed, "example"))
    shape = (model.task, model.layout, model.n_points, model.n_layers, model.d_model, model.device)
    return Subject(model.name, model.fingerprint(), identity, *shape, split, draw, sources, example)


def of_recording(path: Path, n_fit: int | None, seed: int, device: torch.device) -> Subject:
    """An `.npz` with `x`, `y`, `layer_0`, `layer_1`, … and, optionally, `layout` and the same
    layers from a model with random weights as `untrained_0`, …"""
    archive = _Archive(path)
    x = archive.tensor("x", ("prompts", "points", "d"))
    y = archive.tensor("y", x.shape[:2])
    layout = archive.layout()
    n_prompts, n_points, n_dims = x.shape
    if len(torch.cat([x.flatten(1), y], dim=1).unique(dim=0)) < n_prompts:
        raise InputError(f"{path} repeats a prompt, which could put it in both fit and test.")
    n_layers = archive.count("layer") - 1
    first = archive.tensor("layer_0", (n_prompts, "positions", "d_model"))
    lengths = sorted({layout.query(n_points - 1) + 1, n_points * layout.stride})
    if first.shape[1] not in lengths:
        raise InputError(
            f"{path}: {n_points} points in the {layout} layout make "
            f"{' or '.join(map(str, lengths))} positions, and 'layer_0' has {first.shape[1]}."
        )
    shape, held_out = first.shape, (n_prompts // 10, n_prompts // 5)
    most = n_prompts - sum(held_out)
    if min(held_out) < 20 or n_points < 2:
        raise InputError(
            f"{path} needs at least 200 prompts of 2 points, and x is {list(x.shape)}."
        )
    if n_fit is not None and n_fit > most:
        raise InputError(
            f"{path} has {most} prompts for fitting, fewer than the {n_fit} asked for."
        )
    split = Split(most if n_fit is None else n_fit, *held_out)
    order = torch.randperm(n_prompts, generator=stream(seed, "recording"))[: split.total]

    def layers(
        prefix: str, prompts: Prompts, wanted: Sequence[int], on_disk: bool
    ) -> Iterator[tuple[int, Activations]]:
        length = layout.query(prompts.x.shape[1] - 1) + 1
        for layer in wanted:
            yield layer, archive.tensor(f"{prefix}_{layer}", shape)[order, :length].to(device)

    sources: dict[str, Layers] = {"none": partial(layers, "layer")}
    if archive.count("untrained"):
        sources["untrained"] = partial(layers, "untrained")
    prompts = Prompts(x, y, y)[order].to(device)
    with path.open("rb") as file:
        fingerprint = file_digest(file, "sha256").hexdigest()
    about = (
        Custom(n_dims=n_dims, function="recorded"),
        layout,
        n_points,
        n_layers,
        shape[2],
        device,
    )
    return Subject(
        path.stem, fingerprint, fingerprint, *about, split, lambda: prompts, sources, prompts[:4]
    )


class _Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"{path} does not exist.")
        try:
            with zipfile.ZipFile(path) as archive:
                sizes = {i.filename.removesuffix(".npy"): i.file_size for i in archive.infolist()}
        except zipfile.BadZipFile:
            raise InputError(f"{path} is damaged, or is not from numpy.savez.") from None
        self.names = list(sizes)
        require(4 * max(sizes.values(), default=0), f"One array of {path}", "Record fewer prompts.")

    def count(self, prefix: str) -> int:
        found = [re.fullmatch(rf"{prefix}_(\d+)", name) for name in self.names]
        numbers = {int(match[1]) for match in found if match}
        expected = self.count("layer") if numbers and prefix != "layer" else len(numbers)
        if missing := sorted(set(range(expected)) - numbers):
            raise InputError(f"{self.path} lacks '{prefix}_{missing[0]}'.")
        return len(numbers)

    def layout(self) -> Layout:
        name = str(self._array("layout")).lower() if "layout" in self.names else "interleaved"
        if name not in list(Layout):
            raise unknown(f"layout in {self.path}:", name, Layout)
        return Layout(name)

    def tensor(self, name: str, shape: Sequence[int | str]) -> Tensor:
        array = self._array(name)
        sizes = zip(shape, array.shape, strict=False)
        if array.ndim != len(shape) or any(isinstance(a, int) and a != b for a, b in sizes):
            expected = ", ".join(map(str, shape))
            raise InputError(
                f"{self.path}: '{name}' must be [{expected}], got {list(array.shape)}."
            )
        if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
            raise InputError(f"{self.path}: '{name}' must hold finite float16, 32 or 64 numbers.")
        return torch.from_numpy(array.astype(np.float32, copy=False))

    def _array(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise InputError(f"{self.path} lacks '{name}'. It has: {', '.join(self.names)}.")
        try:
            with np.load(self.path, allow_pickle=False) as archive:
                return np.asarray(archive[name])
        except (ValueError, zipfile.BadZipFile, EOFError) as error:
            raise InputError(f"{self.path}: '{name}' cannot be read: {error}.") from None
