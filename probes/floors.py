"""What can be decoded with no model at all, from simple functions of the prompt."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from icl_lens.journal import Piece, Row
from icl_lens.probes.controls import Cell, probe_layer
from icl_lens.tasks import solvers
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.prompts import Prompts, stream

MOST_PRODUCTS = 256
"""Of one example's coordinates in pairs, those with y first."""


def from_the_prompt(
    prompts: Prompts,
    cells: Sequence[Cell],
    weights: Collection[str],
    heads: Sequence[str],
    seed: int,
) -> Piece:
    """Three tables. `probes` gains the control `from_xty` for the targets named in `weights`.
    `one_example` holds what a token that knew only its own example could give. `overlaps` holds
    what each target's true value gives of the others."""
    x, y = prompts.x[:, 0], prompts.y[:, :1]
    point = torch.cat([y, x], dim=1)
    row, column = torch.triu_indices(point.shape[1], point.shape[1])[:, :MOST_PRODUCTS]
    example = torch.cat([point, point[:, row] * point[:, column]], dim=1)
    floors, overlaps = [], []
    for k in sorted({cell.k for cell in cells}):
        here = [cell for cell in cells if cell.k == k]
        if floored := [cell for cell in here if cell.target in weights]:
            parts = zip(prompts.x[:, :k].split(4096), prompts.y[:, :k].split(4096), strict=True)
            xty = torch.cat([solvers.xty(*part).float() for part in parts])
            floors += [{**row, "control": "from_xty"} for row in _given(xty, floored, heads, seed)]
        for cell in here if len(here) > 1 else []:
            others = [other for other in here if other is not cell]
            rows = _given(cell.problem.values, others, ["linear"], seed)
            overlaps += [{**row, "given": cell.target} for row in rows]
    alone = _given(example, cells, heads, seed)
    return Piece({"probes": floors, "overlaps": overlaps, "one_example": alone})


def _given(values: Tensor, cells: Sequence[Cell], heads: Sequence[str], seed: int) -> list[Row]:
    """The same heads, with `values` in place of activations."""
    alone = [replace(cell, problem=replace(cell.problem, n_positions=1)) for cell in cells]
    piece = probe_layer(
        values[:, None], alone, heads, Layout.SHIFTED, stream(seed, "floor"), "given"
    )
    return [
        {k: v for k, v in row.items() if k not in ("control", "token")}
        for row in piece.rows["probes"]
    ]
