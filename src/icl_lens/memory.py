"""Refusing work that cannot fit, before anything is allocated, and reusing what is freed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from icl_lens.errors import InputError

GB = 10**9
MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# For cgroups v2 and v1: the folder, the files of limit and usage, and the prefix in memory.stat.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def reuse_freed_memory() -> None:
    """Tells glibc to keep a little of what is freed, which makes a forward pass a tenth faster.

    By default it hands each chunk's activations back to the system, which must then clear them for
    the next chunk. This holds for the whole process, so only our own commands ask for it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # the names in malloc.h
        for setting, megabytes in {trim_threshold: 64, top_pad: 32, mmap_threshold: 16}.items():
            ctypes.CDLL(None).mallopt(setting, megabytes << 20)


def available() -> int:
    """Returns the free bytes, within any limit that a cluster's job or a container has."""
    return max(0, min([int(psutil.virtual_memory().available), *_cgroup_rooms()]))


def _cgroup_rooms() -> Iterator[int]:
    """Yields the bytes left in each control group of this process, counting caches as free."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.is_file() else []:
        _, controllers, path = line.split(":", 2)
        for controller in _VERSIONS.keys() & controllers.split(","):
            mount, limit, usage, prefix = _VERSIONS[controller]
            own = Path(path.lstrip("/"))
            for folder in (CGROUPS / mount / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    yield room + _cached(folder / "memory.stat", prefix)


def _cached(stat: Path, prefix: str) -> int:
    names = (f"{prefix}active_file", f"{prefix}inactive_file")
    rows = map(str.split, stat.read_text().splitlines() if stat.is_file() else [])
    return sum(int(size) for name, size in rows if name in names)


def require(needed: float, what: str, advice: str = "", limit: float | None = None) -> None:
    """Raises unless `needed` bytes fit in `limit` and in the memory that is free now."""
    free = available()
    room, name = (limit, "the limit is") if limit and limit < free else (free, "this machine has")
    if needed > room:
        raise InputError(
            f"{what} needs about {needed / GB:,.1f} GB of memory, and {name} "
            f"{room / GB:,.1f} GB. {advice}".strip()
        )
