"""The subspace of one token's stream that a linear probe reads."""

import torch
from jaxtyping import Float
from torch import Tensor

SUBSPACE_RIDGE = 1e-6


def decoder(
    resid: Float[Tensor, "batch d_model"], values: Float[Tensor, "batch output"]
) -> Float[Tensor, "d_model output"]:
    """The directions that a linear probe reads, in float64.

    The activations are centred and not standardised, so the directions live in the stream's own
    geometry. The directions that the target *predicts* would drag in whatever correlates with it.
    """
    x, y = resid.double() - resid.double().mean(0), values.double() - values.double().mean(0)
    gram = x.T @ x
    gram.diagonal().add_(SUBSPACE_RIDGE * gram.diagonal().mean() + 1e-30)
    weight: Tensor = torch.linalg.solve(gram, x.T @ y)
    return weight


def orthonormal(directions: Float[Tensor, "d_model output"]) -> Float[Tensor, "d_model rank"]:
    axes, sizes, _ = torch.linalg.svd(directions, full_matrices=False)
    basis: Tensor = axes[:, sizes > 1e-6 * sizes[0]]
    return basis.float()
