"""The position weights s of a linear probe, by variable projection.

For fixed s the best map is a ridge regression, so R² is a function of s alone. It is maximised by
BFGS on u, with s = u²: that keeps s non-negative and makes a weight of zero an ordinary minimum.
R² ignores the scale of s, so the sum is fixed only at the end. All probes advance as one batch.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.probes.fit.moments import Pooling, Sample
from icl_lens.probes.fit.ridge import feature_variance
from icl_lens.threads import stop_if_asked

MAX_STEPS = 100
TOLERANCE, SHARE_OF_REST = 2e-5, 2e-3
"""A probe stops once its R² gains, over `PATIENCE` steps, less than `TOLERANCE` plus this share of
R²(1 − R²). More digits than that would be the sample's noise."""
PATIENCE = 3
FIRST_STEP = 0.3


def explained(
    sample: Sample, cross: Float[Tensor, "probe position d_model output"], s: Pooling
) -> tuple[Float[Tensor, " probe"], Pooling]:
    """Returns the variance explained in `sample`, and its gradient in s."""
    gram, slopes = sample.grams(s)
    penalty = 2e-7 * max(gram.shape[-1], 50)  # just above the rounding error of float32 moments
    gram.diagonal(dim1=1, dim2=2).add_(penalty * feature_variance(gram))
    pooled = (s[:, None] @ cross.flatten(2)).view(len(s), *cross.shape[2:])
    factor, failed = torch.linalg.cholesky_ex(gram)
    weight = torch.where(failed[:, None, None] > 0, 0, torch.cholesky_solve(pooled, factor))
    reach = (cross.flatten(2) @ weight.flatten(1)[:, :, None])[:, :, 0]
    return (pooled * weight).sum((1, 2)), 2 * reach - slopes(
        weight, penalty * weight.square().sum(2)
    )


def best_pooling(sample: Sample, cross: Tensor, start: Pooling) -> tuple[Pooling, Tensor]:
    """Returns the local optimum that each row of `start` leads to, and the variance that is
    explained there, for targets of total variance 1.

    A position that starts at zero stays there.
    """

    def evaluate(u: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns log R² and its gradient. The log gives faint and strong signals the same pace."""
        value, gradient = explained(sample, cross[rows], u.square())
        value = value.clamp(min=1e-12)
        return value.log(), 2 * u * gradient / value[:, None]

    u = start.sqrt()
    active = torch.arange(len(u), device=u.device)
    value, gradient = evaluate(u, active)
    identity = torch.eye(u.shape[1], device=u.device)
    inverse = identity * (FIRST_STEP / gradient.norm(dim=1).clamp(min=1e-6))[:, None, None]
    pace, history = torch.ones_like(value), [value.exp()]
    for step in range(1, MAX_STEPS + 1):
        stop_if_asked()
        move = pace[active, None] * (inverse[active] @ gradient[active, :, None])[:, :, 0]
        longest = u[active].norm(dim=1, keepdim=True) / 2
        move *= (longest / move.norm(dim=1, keepdim=True)).clamp(max=1)
        new_value, new_gradient = evaluate(u[active] + move, active)
        change = gradient[active] - new_gradient
        curved = (move * change).sum(1) > 1e-12
        updated = _bfgs(inverse[active], move, change)
        inverse[active] = torch.where(curved[:, None, None], updated, inverse[active])
        better = new_value > value[active]
        u[active] += move * better[:, None]
        gradient[active] = torch.where(better[:, None], new_gradient, gradient[active])
        value[active] = torch.where(better, new_value, value[active])
        onward = torch.where(curved, 1, 2 * pace[active])
        pace[active] = torch.where(better, onward, 0.4 * pace[active])
        history.append(value.exp())
        if step % PATIENCE == 0 and step > PATIENCE:
            enough = TOLERANCE + SHARE_OF_REST * (history[-1] * (1 - history[-1])).abs()
            active = active[(history[-1] - history[-1 - PATIENCE] > enough)[active]]
            if not len(active):
                break
    return u.square() / u.square().sum(1, keepdim=True), value.exp()


def _bfgs(inverse: Tensor, move: Tensor, change: Tensor) -> Tensor:
    """Returns an inverse Hessian, updated after `move` changed the gradient by `change`."""
    move, change = move[:, :, None], change[:, :, None]
    image, curvature = inverse @ change, move.mT @ change
    along = (1 + change.mT @ image / curvature) * (move @ move.mT)
    return inverse + (along - image @ move.mT - move @ image.mT) / curvature
