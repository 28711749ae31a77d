"""Independent pieces of work on the CPU's cores.

torch spreads each operation over all cores, which gains little when operations are small. Giving
each piece of work a core of its own gains more.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import ContextVar
from operator import call
from threading import Event
from typing import TypeVar

import torch

T = TypeVar("T")

MOST_WORKERS = 4
"""More would queue for Python's lock."""

_STOP: ContextVar[Event | None] = ContextVar("stop", default=None)
_ALL_THREADS: ContextVar[int] = ContextVar("all_threads", default=0)
"""What torch had before `side_by_side` divided them. Preparing a job may use them all too."""


def stop_if_asked() -> None:
    """Ends this job after Ctrl-C or another job's failure. Long loops call it."""
    if (stop := _STOP.get()) and stop.is_set():
        raise CancelledError


def most_workers(device: torch.device) -> int:
    is_plain = device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return min(MOST_WORKERS, _ALL_THREADS.get() or torch.get_num_threads()) if is_plain else 1


def side_by_side(jobs: Iterable[Callable[[], T]], n_workers: int) -> list[T]:
    """Returns each job's result, in order. This thread reads `jobs`, at most one job ahead."""
    if n_workers == 1:
        return list(map(call, jobs))  # unlike a loop, this lets go of each job before the next
    before, with_grad = torch.get_num_threads(), torch.is_grad_enabled()
    n_threads = _ALL_THREADS.get() or before
    share, stop = max(1, n_threads // n_workers), Event()

    def start() -> None:
        torch.get_num_threads()  # first use resets a thread's count to the last one set anywhere
        torch.set_num_threads(share)
        torch.set_grad_enabled(with_grad)
        _STOP.set(stop)

    futures: list[Future[T]] = []
    running: set[Future[T]] = set()
    torch.set_num_threads(share)
    token = _ALL_THREADS.set(n_threads)
    try:
        with ThreadPoolExecutor(n_workers, initializer=start) as pool, ExitStack() as stack:
            stack.callback(stop.set)  # before the pool waits for its workers
            for job in jobs:
                if len(running) == n_workers:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in done:
                        future.result()  # a failure ends the work now
                futures.append(pool.submit(job))
                running.add(futures[-1])
            return [future.result() for future in futures]
    finally:
        _ALL_THREADS.reset(token)
        torch.set_num_threads(before)
