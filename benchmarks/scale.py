"""Ten times the usual prompts, and a model of Garg's size, under the default memory limit."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from shutil import disk_usage
from tempfile import gettempdir

from forward import one_pass
from timing import COMMAND, Ran, Rows, process, timed

from icl_lens.models.checkpoint import save_checkpoint
from icl_lens.models.decoder.architecture import Architecture
from icl_lens.models.decoder.transformer import Transformer
from icl_lens.tasks.functions.linear import Linear


def _probe(folder: Path, model: object, n_prompts: int, *options: str) -> Ran:
    settings = ["--heads", "linear", "--n-prompts", n_prompts, *options]
    return process(COMMAND, "probe", model, *settings, "-o", folder / f"probes-{n_prompts}")


def more_prompts(folder: Path) -> Rows:
    """Each layer is probed in turn, in the same memory, so the first two show the peak."""
    usual, many = (_probe(folder, "linear-d8", n, "--layers", "0-1") for n in (10_000, 100_000))
    work = "Linear probes of 2 layers of `linear-d8`, on 100,000 prompts"
    yield timed(work, many.seconds, usual.seconds, "on 10,000", "4 GB", many.memory)


def gargs_size(folder: Path) -> Rows:
    """All 13 layers, with random weights. It holds nothing, so one twin settles every verdict."""
    sizes = {"n_layers": 12, "d_model": 256, "n_heads": 8, "mlp_ratio": 4}
    arch = Architecture(n_points=41, layout="garg", **sizes)
    save_checkpoint(Transformer(arch, Linear(n_dims=20), "large"), folder / "large")
    options, free = ("--k", "20,40"), [disk_usage(gettempdir()).free]
    baseline = one_pass()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(_probe, folder, folder / "large", 10_000, *options)
        while not wait([run], timeout=1).done:
            free.append(disk_usage(gettempdir()).free)
    ran, work = run.result(), "Linear probes of all 13 layers of 12 × 256, d = 20, 10,000 prompts"
    note = f"{ran.memory} {(free[0] - min(free)) / 1e9:.1f} GB of disk."
    yield timed(work, ran.seconds, baseline, "a pass", "30 passes, 4 GB", note)
