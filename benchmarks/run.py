"""Runs the benchmarks that are named on the command line, or all. Keep the machine idle.

Their rows replace those in docs/benchmarks.md, which says where each was measured. Results stay in
out/bench.
"""

import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

import torch
from timing import Row

from icl_lens.storage.files import write_files

ROOT = Path(__file__).parents[1]
PAGE, OUT = ROOT / "docs/benchmarks.md", ROOT / "out/bench"
TABLES = {
    "commands": {
        "commands": [
            *("start_up", "report", "extract", "long_encoder", "probe"),
            *("tree_report", "gp_report", "nanoace"),
        ]
    },
    "explorer": {"browsing": ["explorer"]},
    "probes": {"probing": ["linear_probes", "mlp_probes", "single_positions"]},
    "forward": {"forward": ["residuals", "ilwd", "rates"]},
    "scale": {"scale": ["gargs_size", "more_prompts"], "scanning": ["scan_memory"]},
    "training": {
        "learning": ["training"],
        "trees": ["tree_training", "tree_answers"],
        "commands": ["sweep"],
    },
}
HOMES = {
    name: (table, module)
    for table, modules in TABLES.items()
    for module, names in modules.items()
    for name in names
}
HEADER = ["`ONLY`", "Work", "Ours", "Baseline", "Ratio", "Target", "Note"]


def measure(name: str) -> list[Row]:
    shutil.rmtree(folder := OUT / name, ignore_errors=True)
    folder.mkdir(parents=True)
    rows = []
    for row in getattr(import_module(HOMES[name][1]), name)(folder):
        print(*row, sep=" | ", flush=True)
        rows.append(row)
    return rows


def this_machine() -> str:
    info, name = Path("/proc/cpuinfo"), platform.processor()
    if info.exists() and (found := re.search(r"model name\s*: (.*)", info.read_text())):
        name = found[1]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    kernels, version = torch.backends.cpu.get_cpu_capability(), torch.__version__.split("+")[0]
    plural = "" if cores == 1 else "s"
    return f"{cores} core{plural} of {name}, {kernels}, torch {version}"


def as_table(lines: Sequence[str]) -> str:
    return "\n".join([as_line(HEADER), "|---" * len(HEADER) + "|", *lines])


def as_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write(parts: Mapping[str, str]) -> None:
    """Puts each part between the page's comments `<!-- NAME -->` and `<!-- end -->`."""
    page = PAGE.read_text()
    for name, text in parts.items():
        before, opening, rest = page.partition(f"<!-- {name} -->\n")
        page = f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}"
    write_files({PAGE: page})


if __name__ == "__main__":
    if unknown := set(asked := sys.argv[1:]) - set(HOMES):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choices: {', '.join(HOMES)}.")
    old = PAGE.read_text()
    lines = {name: re.findall(rf"(?m)^\| `{name}` \|.*", old) for name in HOMES}
    machines = {
        name: machine
        for machine, names in re.findall(r"(?m)^- (.*): (`.*)", old)
        for name in re.findall(r"\w+", names)
    }
    for name in asked or HOMES:
        if rows := measure(name):
            lines[name] = [as_line([f"`{name}`", *row]) for row in rows]
            machines[name] = this_machine()
    tables = {
        table: as_table([line for name in HOMES if HOMES[name][0] == table for line in lines[name]])
        for table in TABLES
    }
    where = [
        f"- {machine}: {', '.join(f'`{name}`' for name in HOMES if machines.get(name) == machine)}"
        for machine in sorted(set(machines.values()))
    ]
    write({"run": "\n".join(where), **tables})
