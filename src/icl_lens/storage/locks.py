"""One writer for each output folder, and for each piece of work that runs share."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from icl_lens.errors import InputError
from icl_lens.storage.files import PARTIAL

LOCK, LEASE = ".icl-lens.lock", ".icl-lens.lease"
WORK = ".work"
"""Inside an output folder: the journal of finished work. It is safe to delete."""
LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds `folder` against other processes. The lock is freed if this one is killed."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the output must be a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(folder / LOCK, folder / LEASE)
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        for inside in (folder, folder / WORK, folder / "figures"):
            for leftover in inside.glob(f".*{PARTIAL}"):  # from a run that was killed
                leftover.unlink()
        yield
    finally:
        lock.release()


@contextmanager
def in_turn(name: Path) -> Iterator[None]:
    """Waits until no other process holds `name`, and then holds it."""
    name.parent.mkdir(parents=True, exist_ok=True)
    lock = _acquire(name.with_suffix(".lock"), name.with_suffix(".lease"), waits=True)
    try:
        yield
    finally:
        lock.release()


def _acquire(path: Path, lease: Path, waits: bool = False) -> BaseFileLock:
    """Takes the lock. On a file system without `flock`, it is a lease that must be renewed.

    A plain marker file would lock out a pre-empted job that resumes on another node.
    """
    lock: BaseFileLock = FileLock(path, blocking=waits, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = SoftFileLease(lease, lease_duration=LEASE_SECONDS)
        # Even without `waits`, it waits long enough to see that a holder has died.
        lock.acquire(timeout=-1 if waits else 1.5 * LEASE_SECONDS)
    return lock
