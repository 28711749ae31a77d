"""Finished pieces of work, kept on disk so that an interrupted run does only the rest."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.progress import progress
from icl_lens.storage.files import write_files
from icl_lens.storage.locks import in_turn
from icl_lens.storage.tensor_files import pack_tensors, read_tensors

Row = dict[str, Any]
K = TypeVar("K")


@dataclass(frozen=True)
class Piece:
    """Some rows for each of several tables, and any tensors that were fitted on the way."""

    rows: Mapping[str, list[Row]]
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


Keep = Callable[[K, Piece], None]
"""Stores the finished piece of one key, such as a layer."""


def digest(*parts: object) -> str:
    """Returns a SHA-256 of tensors, by value, and of anything else, by its repr."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(part.detach().cpu().float().contiguous().numpy().tobytes())
        else:
            state.update(repr(part).encode())
    return state.hexdigest()


@cache
def _our_code() -> str:
    """Returns a hash of the package's source, so a corrected analysis never reuses old work."""
    home = Path(__file__).parents[1]
    names = ("tasks", "models", "probes", "analyses", "api", "stats", "storage")
    folders = (Path(import_module(f"icl_lens.{name}").__path__[0]) for name in names)
    paths = [*home.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    return digest(*(path.read_bytes() for path in sorted(paths)))


@dataclass(frozen=True)
class Journal:
    """Stores pieces of work by name, under a key that stands for all that they depend on."""

    folder: Path | None = None
    """Where the pieces are stored. With None, nothing is stored."""
    key: str = ""
    model: str = ""
    """The identity of the model that the work is done on."""
    shared: Path | None = None
    """Where several runs store the work that they have `in_common`."""

    def about(self, *parts: object) -> "Journal":
        """Returns the journal for work that depends on `parts` too."""
        return replace(self, key=digest(self.key, _our_code(), *parts))

    def of(self, model: str) -> "Journal":
        """Returns the journal for the same work on the model with this identity."""
        return replace(self.about(), model=model)

    def in_common(self, twin: str = "") -> "Journal":
        """Returns the journal for work that does not depend on the model's weights, but at most
        on an untrained `twin`. Runs on several models can share it."""
        return replace(self.of(twin), folder=self.shared or self.folder)

    def get(self, name: str) -> Piece | None:
        if self.folder is None:
            return None
        try:
            tensors, metadata = read_tensors(self._path(self.folder, name))
        except InputError:  # not done yet, or damaged: either way it is computed again
            return None
        return Piece(json.loads(metadata["rows"]), tensors) if "rows" in metadata else None

    def put(self, name: str, piece: Piece) -> Piece:
        if self.folder is not None:
            content = pack_tensors(piece.tensors, {"rows": json.dumps(piece.rows)})
            write_files({self._path(self.folder, name): content})
        return piece

    def once(self, name: str, compute: Callable[[], Piece]) -> Piece:
        with self._alone():
            return self.get(name) or self.put(name, compute())

    def each(
        self, names: Mapping[K, str], work: Callable[[list[K], Keep[K]], object], title: str
    ) -> dict[K, Piece]:
        """Returns a piece for each key of `names`, which also gives the name to store it under.

        If any are missing, `work` is called once with their keys, so that they can share a pass
        of the model. It hands each piece to its second argument as soon as that piece is done.
        """
        with self._alone():
            pieces = {key: piece for key, name in names.items() if (piece := self.get(name))}
            if missing := [key for key in names if key not in pieces]:
                with progress(title, len(names)) as update:

                    def keep(key: K, piece: Piece) -> None:
                        pieces[key] = self.put(names[key], piece)
                        update(len(pieces), "")

                    update(len(pieces), "")
                    work(missing, keep)
        return {key: pieces[key] for key in names}

    def _alone(self) -> AbstractContextManager[None]:
        """Waits for any other run that is doing this shared work, so that it is done only once."""
        if self.shared is None or self.folder != self.shared:
            return nullcontext()
        return in_turn(self._path(self.shared, "lock"))

    def _path(self, folder: Path, name: str) -> Path:
        return folder / f"{digest(self.model, self.key, name)[:24]}.safetensors"
