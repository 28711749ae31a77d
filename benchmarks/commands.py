"""Whole commands, against one pass of GPT-2."""

import os
import sys
from pathlib import Path

from forward import one_pass
from timing import COMMAND, Rows, process, timed

PASS = "a pass"
EXAMPLES = Path(__file__).parents[1] / "examples"
LONG_ENCODER = """
import sys
sys.path.insert(0, {folder!r})
import encoders

def long():
    return encoders.wrapped("process", k=200)
"""


def start_up(folder: Path) -> Rows:
    ours, bare = (
        min(process(*command).seconds for _ in range(5))
        for command in ([COMMAND, "--help"], [sys.executable, "-c", ""])
    )
    yield timed("`--help`", ours, bare, "starting Python")


def _whole(folder: Path, command: str, target: str) -> Rows:
    baseline, ran = one_pass(), process(COMMAND, *command.split(), "-o", folder)
    yield timed(f"`{command}`", ran.seconds, baseline, PASS, target, ran.memory)


def report(folder: Path) -> Rows:
    command, baseline = (COMMAND, "report", "linear-d8", "-o", folder / "linear-d8"), one_pass()
    ran = process(*command, awaited=folder / "linear-d8/report.html")
    yield timed("`report linear-d8`", ran.seconds, baseline, PASS, "20 passes", ran.memory)
    yield timed("Its first page", ran.until_file, baseline, PASS, "5 passes")
    again = process(*command, "--to", "ols,ridge:0.1,gd,averaging,knn:5,zero")
    yield timed("Again, with one of `--to` changed", again.seconds, ran.seconds, "the first time")
    other = process(COMMAND, "report", "linear-attention-d8", "-o", folder / "linear-attention-d8")
    work = "`report linear-attention-d8`"
    yield timed(work, other.seconds, ran.seconds, "`linear-d8`", "No longer", other.memory)


def extract(folder: Path) -> Rows:
    return _whole(folder, "extract linear-d8", "8 passes, 4 GB")


def long_encoder(folder: Path) -> Rows:
    """The example's encoder of a process, at its own k and at ten times that."""
    (file := folder / "nets.py").write_text(LONG_ENCODER.format(folder=str(EXAMPLES / "encoders")))
    short, long = (
        process(COMMAND, "extract", f"{file}:long", "--k", k, "-o", folder / str(k))
        for k in (20, 200)
    )
    work = "`extract` of an encoder at k = 200"
    yield timed(work, long.seconds, short.seconds, "at k = 20", "100 times, 4 GB", long.memory)


def probe(folder: Path) -> Rows:
    return _whole(folder, "probe linear-d8", "7 passes")


def tree_report(folder: Path) -> Rows:
    return _whole(folder, "report tree-d20-tied", "20 passes, 4 GB")


def gp_report(folder: Path) -> Rows:
    return _whole(folder, "report gp-d3", "10 passes")


def nanoace(folder: Path) -> Rows:
    """Its weights are not shipped, so this runs only if NANOACE names them."""
    if "NANOACE" not in os.environ:
        print("nanoace is skipped. Set NANOACE to the path of its weights.")
        return
    model = f"{EXAMPLES}/nanoace/nanoace.py:mixed"
    baseline, ran = one_pass(), process(COMMAND, "report", model, "--k", 12, "-o", folder)
    work = "`report` on nanoACE, at k = 12"
    yield timed(work, ran.seconds, baseline, PASS, "20 passes, 4 GB", ran.memory)


def sweep(folder: Path) -> Rows:
    """Four independent training runs, each then analysed."""
    times = {}
    for workers in (1, 2):
        file = folder / f"workers-{workers}.toml"
        file.write_text(
            '[grid]\nrecipes = "quick"\nseeds = [0, 1, 2, 3]\nsteps = 400\n'
            f'[analysis]\nrun = "compare"\n[resources]\nworkers = {workers}\n'
        )
        times[workers] = process(COMMAND, "sweep", file, "-o", folder / file.stem).seconds
    yield timed("Four runs, trained and compared by two workers", times[2], times[1], "one worker")
    again = process(COMMAND, "sweep", file, "-o", folder / file.stem)
    yield timed("The finished sweep again", again.seconds, times[2], "the first time")
