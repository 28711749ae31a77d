"""Users' own functions, given directly or as `file.py:name`, and checks on what they return."""

import hashlib
import inspect
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from icl_lens.errors import InputError, unknown
from icl_lens.torch_state import creating, torch_defaults, users_dtype

Named = str | Callable[..., Any]
"""A built-in's name, `file.py:name`, or a function."""

_LIBRARIES = (
    str(Path(__file__).parent),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)


def is_user_code(value: Named) -> bool:
    return callable(value) or value.rpartition(":")[0].endswith(".py")


def relative_to(folder: Path, value: str) -> str:
    """Resolves `file.py:name` from a config file's `folder`. Other names stay as they are."""
    return str(folder.resolve() / value) if is_user_code(value) else value


def without_home(value: str) -> str:
    """Returns a path as it may be stored: one that is absolute loses its folders."""
    return Path(value).name if Path(value).expanduser().is_absolute() else value


@dataclass(frozen=True)
class UserFunction:
    name: str
    function: Callable[..., Any]
    digest: str
    """A hash of its file and the neighbours that it imports, so that no result outlives an edit."""
    dtype: torch.dtype
    """The default dtype where it was defined, which its constants may have."""

    def __call__(self, *arguments: Any) -> Any:
        """Calls it on copies of any tensors, so that editing them in place harms nothing."""
        with blaming(f"'{self.name}'"), creating(self.dtype):
            return self.function(*map(self._copied, arguments))

    def name_beside(self, ours: Iterable[str]) -> str:
        """Returns its name, marked as the user's if a reader could take it for one of `ours`."""
        is_taken = self.name.lower() in (name.partition(":")[0] for name in ours)
        return f"your {self.name}" if is_taken else self.name

    def seeded_by(self, generator: torch.Generator, argument: Any) -> Any:
        """Calls it with `generator`, and seeds torch's own from that, in case it is ignored."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
            return self(argument, generator)

    def _copied(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.dtype if value.dtype == torch.float32 else value.dtype, copy=True)

    def checked(self, value: Any, shape: Sequence[int | None]) -> Tensor:
        """Returns `value` as a finite float64 tensor of this shape, where None is any size."""
        expected = "[" + ", ".join("any" if size is None else str(size) for size in shape) + "]"
        if not isinstance(value, Tensor | np.ndarray):
            raise InputError(
                f"'{self.name}' must return an array of shape {expected}, "
                f"got {type(value).__name__}."
            )
        with blaming(f"'{self.name}'"):
            tensor = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(want not in (None, got) for want, got in sizes):
            raise InputError(f"'{self.name}' must return {expected}, got {list(tensor.shape)}.")
        if not tensor.isfinite().all():
            where = (~tensor.isfinite()).nonzero()[0].tolist()
            got = tensor[tuple(where)].item()
            raise InputError(f"'{self.name}' must return finite numbers, got {got} at {where}.")
        return tensor.detach().double()


def user_function(value: Named) -> UserFunction:
    """Returns a user's function, ready to call. For `file.py:name`, this runs the file."""
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__)
        return UserFunction(name, value, _digest_of(value), users_dtype())
    file, _, name = value.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"'{value}' names the file {path}, which does not exist.")
    source = path.read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    module = sys.modules[f"user_{digest[:16]}"] = types.ModuleType(f"user_{digest[:16]}")
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # as `python file.py` would, so its neighbours import
        sys.path.append(str(path.parent))
    earlier = _forget_neighbours(path.parent)  # so that an edited one is read again
    try:
        with blaming(str(file)), torch_defaults():  # whatever it switches is switched back
            exec(compile(source, path, "exec"), vars(module))
            dtype = torch.get_default_dtype()
    finally:
        imported = _forget_neighbours(path.parent)
        sys.modules.update(earlier | imported)
    if not callable(getattr(module, name, None)):
        defined = [k for k, v in vars(module).items() if inspect.isfunction(v)]
        raise unknown(f"function in {file}:", name, defined)
    sources = (Path(str(imported[key].__file__)).read_bytes() for key in sorted(imported))
    digest = hashlib.sha256(b"".join([source, *sources])).hexdigest()
    return UserFunction(name, getattr(module, name), digest, dtype)


def _forget_neighbours(folder: Path) -> dict[str, types.ModuleType]:
    """Takes out of `sys.modules` whatever was imported from beside a user's file."""
    found, beside = {}, str(folder).rstrip(os.sep) + os.sep
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__") or ""
        homes = (f"{beside}{top}.py", f"{beside}{top}{os.sep}")
        if top != "icl_lens" and file.startswith(homes) and not file.startswith(_LIBRARIES):
            found[name] = sys.modules.pop(name)
    return found


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns an exception in a user's code into a message that says where it was raised."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if not f.filename.startswith(_LIBRARIES)]
        place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        raise InputError(f"{culprit} raised {type(error).__name__}: {error}{place}") from error


def _digest_of(function: Callable[..., Any]) -> str:
    """Hashes a function's source, or its address if it was typed at a prompt and has none."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        source = repr(function)
    return hashlib.sha256(source.encode()).hexdigest()
