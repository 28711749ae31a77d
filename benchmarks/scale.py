"""Ten times the usual prompts, under the default memory limit."""

from pathlib import Path

from timing import COMMAND, process, show


def _probe(scratch: Path, model: object, n_prompts: int, *options: str) -> tuple[float, float]:
    settings = ["--heads", "linear", "--n-prompts", n_prompts, *options]
    return process(COMMAND, "probe", model, *settings, "-o", scratch / f"probes-{n_prompts}")


def more_prompts(scratch: Path) -> None:
    """Three layers: each is probed in turn, in the same memory."""
    (usual, _), (many, peak) = (
        _probe(scratch, "linear-d8", n, "--layers", "0-2") for n in (10_000, 100_000)
    )
    show("linear probes on 100,000 prompts", many, usual, "on 10,000", f"Peak {peak:.2f} GB.")
