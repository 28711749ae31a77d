"""Runs every command on a GPU and on the CPU, and says how far their tables differ.

python benchmarks/devices.py [NAME …]

All the runs go side by side, so this wants a machine with many cores, and times none of them.
It fails if a command does, or if a conclusion differs between the devices.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from os import environ
from pathlib import Path

import pandas as pd

EXAMPLES = Path(__file__).parents[1] / "examples"
SWEEP = '[grid]\nmodels = ["linear-d4", "bottleneck-d4"]\n[analysis]\nrun = ["compare"]\n'
COMMANDS = {
    "report": "report linear-d8",
    "report-tied": "report tree-d20-tied --k 30 --heads linear",
    "report-wrapped": f"report {EXAMPLES}/encoders/encoders.py:process --n-prompts 3000",
    "report-gp": "report gp-d3",
    "extract": "extract linear-attention-d8",
    "attribute": "attribute noisy-d20-mixed --k 30 --n-prompts 3000",
    "probe": "probe bottleneck-d4 --targets xty,whitened:1 --n-prompts 3000",
    "compare": "compare linear-d20-tied --shift skewed --k 10,30 --n-prompts 500",
    "contrast": "contrast wired-gd wired-newton --n-prompts 1000",
    "reproduce": "reproduce spd",
    "validate": "validate --quick",
    "sweep": "sweep {folder}/sweep.toml",
    "train": "train quick",
    "predict": f"predict linear-d8 {EXAMPLES}/prompts.csv",
}
CONCLUSIONS = ("verdict", "use_test", "answer", "found", "correct")
MEASURES = ("value", "r2", "effect", "prediction", "loss")
DEVICES = ("cuda", "cpu")


def run(name: str, device: str, folder: Path) -> bool:
    out, words = folder / name / device, COMMANDS[name].format(folder=folder).split()
    out.mkdir(parents=True)
    words += ["--device", device, *(["-o", str(out)] if name != "predict" else [])]
    program = [sys.executable, "-c", "from icl_lens.cli.main import main; main()"]
    threads = {"OMP_NUM_THREADS": "2" if (name, device) == ("report", "cpu") else "1"}
    done = subprocess.run([*program, *words], capture_output=True, text=True, env=environ | threads)
    if name == "predict":
        (out / "predictions.csv").write_text(done.stdout)
    if done.returncode:
        print(f"{name} failed on {device}:\n{done.stderr[-1500:]}", flush=True)
    return not done.returncode


def agree(name: str, folder: Path) -> bool:
    """Prints the conclusions that differ, and the largest gap between two measurements."""
    from icl_lens.reports.registry import specs

    n_same, n_other, largest = 0, 0, (0.0, "no table")
    for path in sorted((folder / name / "cpu").glob("*.csv")):
        cpu, gpu = pd.read_csv(path), pd.read_csv(folder / name / "cuda" / path.name)
        keys = [key for key in specs()[path.stem].keys if key in cpu]
        both = cpu.merge(gpu, on=keys, how="outer", suffixes=("", " there"))
        for column in (one for one in CONCLUSIONS if f"{one} there" in both):
            differs = both[column].astype(str).fillna("") != both[f"{column} there"].astype(
                str
            ).fillna("")
            n_same, n_other = n_same + (~differs).sum(), n_other + differs.sum()
            if differs.any():
                print(path.name, both[differs][[*keys, column, f"{column} there"]].head(6).to_csv())
        for column in (one for one in MEASURES if f"{one} there" in both):
            ours, theirs = both[column], both[f"{column} there"]
            gap = ((ours - theirs).abs() / ours.abs().clip(lower=1)).fillna(0).max()
            largest = max(largest, (gap, path.name))
    same = f"{n_same} of {n_same + n_other} conclusions are the same"
    print(f"{name}: {same}; the largest gap is {largest[0]:.2g}, in {largest[1]}.", flush=True)
    return not n_other


def main(names: list[str], folder: Path) -> bool:
    (folder / "sweep.toml").write_text(SWEEP)
    with ThreadPoolExecutor(2 * len(names)) as pool:
        ran = {job: pool.submit(run, *job, folder) for job in product(names, DEVICES)}

        def judged(name: str) -> bool:
            return all(ran[name, device].result() for device in DEVICES) and agree(name, folder)

        with ThreadPoolExecutor(len(names)) as judges:
            return all(list(judges.map(judged, names)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(sys.argv[1:] or list(COMMANDS), Path(scratch)))
