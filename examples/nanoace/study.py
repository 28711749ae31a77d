"""A study of nanoACE: how near Bayes it is, its calibration, its heads, its length and its program.

NANOACE=gp1d.safetensors python examples/nanoace/study.py    # about 6 minutes on two cores
"""

from typing import Any

import torch
from nanoace import matern, mixed
from torch import Tensor

import icl_lens

K, OUT = 12, "out/nanoace"
State = tuple[Tensor, Tensor]


def _beside(x: Tensor, sees: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Returns, for the left and the right, the nearest example as a row of 0 and 1, and its
    distance. Where a point has no example on that side, the row is all 0."""
    offsets, sides = x.mT - x, []
    for sign in (-1, 1):
        apart = torch.where((sign * offsets > 0) & (sees > 0), sign * offsets, 1e3)
        nearest = apart.amin(-1, keepdim=True)
        sides.append((((apart == nearest) & (apart < 1e3)).to(x), nearest))
    return sides


def _blend(sides: list[tuple[Tensor, Tensor]], length: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weights with which a Matérn-1/2 process would blend the two neighbours."""
    left, right = (torch.exp(-apart / (length.abs() + 1e-3)) for _, apart in sides)
    total = 1 - (left * right) ** 2 + 1e-6
    return left * (1 - right**2) / total, right * (1 - left**2) / total


def neighbours(
    x: Tensor, u: Tensor, r: Tensor, sees: Tensor, rate: Any = 0.5, length: Any = 0.5
) -> State:
    """Many heads look at the nearest example on one side. Here each point corrects its answer by
    those two examples' residuals."""
    sides = _beside(x, sees)
    weights = sum(share * one for share, (one, _) in zip(_blend(sides, length), sides, strict=True))
    return u, r - rate * (weights @ r[..., None])[..., 0]


def tangents(
    x: Tensor,
    u: Tensor,
    r: Tensor,
    sees: Tensor,
    rate: Any = 0.5,
    length: Any = 0.5,
    reach: Any = 0.3,
) -> State:
    """The examples look at their neighbours too. Here each keeps the slope between them as u − x,
    and a query follows the tangents of the examples on its two sides."""
    sides, is_query = _beside(x, sees), (sees.sum(0) == 0)[:, None]
    (before, to_left), (after, to_right) = sides
    slope = (after - before) @ r[..., None] / (to_left + to_right + 0.02)
    ahead = zip(_blend(sides, length), sides, (to_left, -to_right), strict=True)
    guess = sum(
        share * (one @ r[..., None] + reach * step.clamp(-1, 1) * (one @ (u - x)))
        for share, (one, _), step in ahead
    )
    return x + slope * ~is_query, r - rate * (guess * is_query)[..., 0]


def main() -> None:
    report = icl_lens.report(mixed(), k=K, out=f"{OUT}/mixed")
    families = [neighbours, tangents]
    programs = icl_lens.extract(matern(), k=K, families=families, out=f"{OUT}/matern")
    for result in (report, programs):
        print(*result.findings, f"See {result.folder}/report.html.", sep="\n\n")


if __name__ == "__main__":
    main()
