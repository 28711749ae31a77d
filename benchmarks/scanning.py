"""The symmetry scan's memory, on a model of Garg's size."""

import sys
from itertools import product
from pathlib import Path

import torch
from timing import Rows, process, timed

from icl_lens.models.decoder.architecture import Architecture
from icl_lens.models.decoder.transformer import Transformer
from icl_lens.probes.budget import DEFAULT_LIMIT_GB
from icl_lens.probes.sources.source import DEFAULT_PROMPTS, Live
from icl_lens.probes.symmetry.scanning import Scan
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.target import KINDS

LAYERS = list(range(3))
"""Layers are scanned one at a time, so more of them would take no more memory."""


def scan_memory(folder: Path) -> Rows:
    scan, forward = (process(sys.executable, __file__, work) for work in ("scan", "forward"))
    work = "The symmetry scan of 3 layers of 12 × 256, and of one twin"
    yield timed(work, scan.seconds, forward.seconds, "its forward passes", "4 GB", scan.memory)


@torch.no_grad()
def _work(scans: bool) -> None:
    sizes = {"n_layers": 12, "d_model": 256, "n_heads": 8, "mlp_ratio": 4}
    arch = Architecture(n_points=41, layout="garg", **sizes)
    source = Live(Transformer(arch, Linear(n_dims=20), "large"))
    scan = Scan.of(source, [10, 20, 30, 40], DEFAULT_PROMPTS, 0, DEFAULT_LIMIT_GB)
    twin = next(source.twins())
    if scans:
        list(scan.layers(source, LAYERS))
        scan.floors(twin, set(product(LAYERS, scan.roles, KINDS)))
    else:
        list(source.layers(source.prompts(scan.size.n_passes), LAYERS))
        list(twin.layers(twin.prompts(scan.twin_size.n_passes), LAYERS))


if __name__ == "__main__":
    _work(sys.argv[1] == "scan")
