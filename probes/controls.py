"""One layer's probes with the controls that belong to them, as table rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from icl_lens.journal import Piece, Row
from icl_lens.probes.activations import Activations
from icl_lens.probes.intervals import Scorer
from icl_lens.probes.linear import Fit, LinearFitter, Problem, best_of
from icl_lens.probes.mlp import Start, fit_mlps
from icl_lens.probes.readout import pool, stack_weights
from icl_lens.tasks.layouts import Layout

HEADS = ("linear", "mlp")


@dataclass(frozen=True, eq=False)
class Cell:
    """A target's values at one k: the true ones, or a control's."""

    target: str
    k: int
    control: str
    problem: Problem
    scorer: Scorer

    @classmethod
    def of(cls, target: str, k: int, control: str, problem: Problem) -> Self:
        return cls(target, k, control, problem, Scorer(problem.values[problem.split.test]))

    def shuffled(self, generator: torch.Generator) -> Self:
        """Each prompt gets another's target. Any R² left over would be a leak."""
        problem = self.problem
        order = torch.randperm(len(problem.values), generator=generator).to(problem.values.device)
        return self.of(
            self.target, self.k, "shuffled", replace(problem, values=problem.values[order])
        )


Entry = tuple[Cell, str, str, Fit]
"""A cell, a head, a control, and the probe fitted for them."""


def probe_layer(
    stream: Activations,
    cells: Sequence[Cell],
    heads: Sequence[str],
    layout: Layout,
    generator: torch.Generator,
    control: str = "none",
) -> Piece:
    """Probes on the model's own activations, or, with another `control`, on that control's."""
    fitter = LinearFitter(stream, [cell.problem for cell in cells])
    real = [cell for cell in cells if control == cell.control == "none"]
    labels = [cell.control if control == "none" else control for cell in cells]
    entries: list[Entry] = []
    if "linear" in heads:
        for cell, label in zip(cells, labels, strict=True):
            entries.append((cell, "linear", label, fitter.pooled[cell.problem]))
        entries += [
            (c, "linear", "single_position", best_of(fitter.single[c.problem])) for c in real
        ]
    if "mlp" in heads:
        starts = [Start(cell.problem, fitter.pooled[cell.problem]) for cell in cells]
        mlps = dict(zip(cells, fit_mlps(fitter, starts, generator), strict=True))
        entries += [(c, "mlp", label, mlps[c]) for c, label in zip(cells, labels, strict=True)]
        singles = _single_mlps(fitter, {cell: mlps[cell] for cell in real}, layout, generator)
        entries += [(cell, "mlp", "single_position", fit) for cell, fit in singles.items()]

    test = stream[fitter.split.test]
    rows = {"probes": _scores(entries, test, layout), "positions": [], "single_positions": []}
    tensors = {}
    for cell, head, label, fit in entries:
        if label == "none":
            rows["positions"] += _positions(cell, head, fit, layout)
            for name, value in fit.readout.tensors().items():
                tensors[f"{cell.target}/{head}/{cell.k}/{name}"] = value
    for cell in real:
        rows["single_positions"] += _tokens(cell, fitter.single[cell.problem], test, layout)
    return Piece(rows, tensors)


def _single_mlps(
    fitter: LinearFitter, pooled: dict[Cell, Fit], layout: Layout, generator: torch.Generator
) -> dict[Cell, Fit]:
    """An MLP on every token would cost too much. This tries the linear head's best token, the first
    to have seen every label, and any that holds most of the pooled MLP's weight."""
    starts: dict[Cell, list[Start]] = {}
    for cell, fit in pooled.items():
        singles = fitter.single[cell.problem]
        heavy = (fit.readout.position_weights > 0.5).nonzero()[:, 0].tolist()
        last_label = cell.problem.n_positions - layout.stride
        tokens = sorted({_position(best_of(singles)), last_label, *heavy})
        starts[cell] = [Start(cell.problem, singles[p], movable=False) for p in tokens]
    fits = iter(fit_mlps(fitter, [start for some in starts.values() for start in some], generator))
    return {cell: best_of([next(fits) for _ in some]) for cell, some in starts.items()}


def _position(fit: Fit) -> int:
    return int(fit.readout.position_weights.argmax())


def _scores(entries: Sequence[Entry], test: Tensor, layout: Layout) -> list[Row]:
    pooled = pool(stack_weights([fit.readout.position_weights for *_, fit in entries]), test)
    rows = []
    for (cell, head, control, fit), z in zip(entries, pooled, strict=True):
        token = layout.token(_position(fit)) if control == "single_position" else None
        [score] = cell.scorer(fit.readout.head(z)[None])
        names = {"target": cell.target, "head": head, "control": control, "k": cell.k}
        rows.append({**names, **score, "token": token})
    return rows


def _positions(cell: Cell, head: str, fit: Fit, layout: Layout) -> list[Row]:
    names = {"target": cell.target, "head": head, "k": cell.k}
    return [
        {**names, "position": position, "token": layout.token(position), "weight": weight}
        for position, weight in enumerate(fit.readout.position_weights.tolist())
    ]


def _tokens(cell: Cell, fits: Sequence[Fit], test: Tensor, layout: Layout) -> list[Row]:
    decoded = torch.stack([fit.readout.head(test[:, p]) for p, fit in enumerate(fits)])
    return [
        {"target": cell.target, "k": cell.k, "position": p, "token": layout.token(p), **score}
        for p, score in enumerate(cell.scorer(decoded))
    ]
