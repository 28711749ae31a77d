"""The linear read-outs of a stream that are most nearly of one kind: w_like, x_like or y_like.

An orbit is one prompt in several turned copies. Turned back, a read-out of the kind agrees on all
of them. Its consistency is the mean product of two copies' values, over the mean square of one.
All pairs of an orbit count, so m forward passes give m(m − 1)/2 pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.probes.fit.ridge import principal_axes
from icl_lens.probes.fit.units import feature_units
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate

Stream = Float[Tensor, "orbit copy position feature"]
Action = Float[Tensor, "orbit copy output output"]
"""What each copy's turn does to a quantity of the kind."""
Readouts = Float[Tensor, "rank output feature"]

FAINTEST = 1e-10
"""Directions with less of the standardised variance are rounding error. A probe's weakest penalty
is far above it, so the scan sees every direction that a probe can read."""
TOLERANCE, MOST_STEPS = 0.02, 60
WHOLE = 100
"""Up to this many weights in a read-out, the whole matrix is quicker than an iteration."""


def whitened(stream: Stream, n_fit: int, with_rounding: bool = False) -> Stream:
    """Returns the stream centred at each position, with unit covariance on the first orbits.

    One map serves all positions. Directions with no variance are dropped. Each position gains a
    constant feature, with which a read-out can undo the sampling error of that position's mean.
    Float32's rounding of a label can be label-like itself, so only a bound wants those directions.
    """
    centred = stream.to(torch.float64, copy=True)
    centred -= (mean := centred[:n_fit].mean((0, 1)))
    rows = centred[:n_fit].flatten(0, 2)
    gram = rows.T @ rows / len(rows)
    units = feature_units(gram.diagonal().sqrt())[:, None]
    variances, axes = principal_axes(gram / units / units.T)
    kept = variances > FAINTEST
    weights = axes[:, kept] * variances[kept].rsqrt() / units
    if not with_rounding:
        rounding = torch.finfo(torch.float32).eps ** 2 * (mean.square().mean(0) + gram.diagonal())
        weights = weights[:, rounding @ weights.square() < 1]
    white = (centred @ weights).float()
    n_positions = stream.shape[2]
    constants = n_positions**0.5 * torch.eye(n_positions, device=stream.device)
    return torch.cat([white, constants.expand(*stream.shape[:2], -1, -1)], dim=-1)


@dataclass(frozen=True)
class Registers:
    """The most consistent read-outs of a whitened stream, strongest first."""

    readouts: Readouts
    unconverged: Float[Tensor, " rank"]
    """How far the solver may have stopped short of each one's eigenvalue."""

    @classmethod
    def fit(cls, white: Stream, action: Action, n_ranks: int, tolerance: float = TOLERANCE) -> Self:
        shape = (action.shape[-1], white.shape[-1])
        rows, n_copies = white.flatten(0, 2), white.shape[1]

        def agreement(flat: Tensor) -> Tensor:
            shared = _turned_back(_read(white, flat.reshape(-1, *shape)), action)
            spread = torch.einsum("opre,ocde->ocprd", shared, action)
            with_itself = spread.reshape(len(rows), -1).T @ rows / len(rows)
            return (n_copies * with_itself.view_as(flat) - flat) / (n_copies - 1)

        size = shape[0] * shape[1]
        vectors, residuals = top_eigenvectors(agreement, size, n_ranks, tolerance, white.device)
        return cls(vectors.reshape(-1, *shape), residuals)

    def products(self, white: Stream, action: Action) -> Float[Tensor, "orbit 2 rank"]:
        """Returns each read-out's mean product between two copies, and its mean square."""
        values, n_copies = _read(white, self.readouts), white.shape[1]
        alone = values.square().sum(-1).mean((1, 2))
        together = _turned_back(values, action).square().sum(-1).mean(1)
        return torch.stack([(n_copies * together - alone) / (n_copies - 1), alone + 1e-30], dim=1)

    def consistency(self, white: Stream, action: Action) -> Estimate:
        """Returns each read-out's consistency on these orbits, which are resampled whole."""
        means = Estimate.mean(self.products(white, action))
        return means.apply(lambda both: both[..., 0, :] / both[..., 1, :])

    def bounds(self, white: Stream, action: Action) -> list[float]:
        """Returns an upper limit on each rank's true consistency, given the orbits that fitted it.

        The eigenvalue errs upward there. To it are added its sampling error and the solver's. The
        first is a percentile. A studentised end would allow for luck in the largest orbits, which
        the read-out has already been fitted to.
        """
        fitted = replace(self.consistency(white, action), left_out=None)
        rows = zip(fitted.columns("c"), self.unconverged, strict=True)
        return [min(1.0, max(0.0, row["c"], row["high"]) + float(short)) for row, short in rows]


def bound_at(token: Float[Tensor, "orbit copy d_model"], action: Action) -> float:
    """Returns the R² that no linear probe at this one position exceeds, for any target of the kind.

    A read-out that several positions share would miss what each holds in a way of its own.
    """
    white = whitened(token[:, :, None], len(token), with_rounding=True)
    return Registers.fit(white, action, 2, TOLERANCE / 2).bounds(white, action)[0]


def top_eigenvectors(
    times: Callable[..., Tensor], size: int, n_ranks: int, tolerance: float, device: torch.device
) -> tuple[Float[Tensor, "rank size"], Float[Tensor, " rank"]]:
    """Returns a symmetric matrix's top eigenvectors and their residuals' norms, by block Lanczos.

    `times` multiplies rows by the matrix, which is never formed. A block finds equal eigenvalues,
    as two exact registers have, where a single vector would find one.
    """
    generator = seeded(0, "scan start")
    block = torch.randn(size if size <= WHOLE else n_ranks, size, generator=generator).to(device)
    basis, images = block[:0], block[:0]
    for step in range(MOST_STEPS):
        block = torch.linalg.qr(torch.cat([basis, block]).T).Q.T[len(basis) :].contiguous()
        basis, images = torch.cat([basis, block]), torch.cat([images, times(block)])
        values, mixes = torch.linalg.eigh((basis @ images.T).double())
        values, mixes = values.flip(0)[:n_ranks].float(), mixes.flip(1)[:, :n_ranks].T.float()
        vectors = mixes @ basis
        block = mixes @ images - values[:, None] * vectors
        residuals = block.norm(dim=1)
        # Among many small eigenvalues, a random start has a small residual too.
        if len(basis) == size or (step >= 4 and residuals.max() < tolerance):
            break
    return vectors, residuals


def _read(white: Stream, readouts: Readouts) -> Float[Tensor, "orbit copy position rank output"]:
    return torch.unflatten(white @ readouts.flatten(0, 1).T, -1, readouts.shape[:2])


def _turned_back(values: Tensor, action: Action) -> Float[Tensor, "orbit position rank output"]:
    """Returns the mean over an orbit's copies, each with its turn undone."""
    return torch.einsum("ocprd,ocde->opre", values, action) / action.shape[1]
