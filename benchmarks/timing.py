"""Clocks that the benchmarks share. Every figure is printed beside a baseline from the same run."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

COMMAND = str(Path(sys.executable).parent / "icl-lens")


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The quickest of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def process(*arguments: object) -> tuple[float, float]:
    """A whole command's seconds, and its peak resident memory in GB."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([str(argument) for argument in arguments], **quiet)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise RuntimeError(f"Failed: {' '.join(map(str, arguments))}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def show(work: str, ours: float, baseline: float, against: str, more: str = "") -> None:
    ratio = (
        f"{baseline / ours:.3g}× faster" if ours < baseline else f"{ours / baseline:.3g}× as long"
    )
    print(f"{work}: {ours:.3g} s; {against}: {baseline:.3g} s; {ratio}. {more}", flush=True)
