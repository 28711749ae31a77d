"""How a predicted distribution meets the label that came."""

import inspect
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.user_code import blaming

MEMBERS = ("mean", "variance", "log_prob")
N_NODES = 256
"""Where a distribution has no `cdf`, its density is summed at so many points on each side."""
MOST_MISSING = 0.02
"""That sum may differ from 1 by this much, in the mean over prompts."""


def is_distribution(output: object) -> bool:
    """Returns whether it has the three members, and computes none of them."""
    return all(inspect.getattr_static(output, name, None) is not None for name in MEMBERS)


def moment(distribution: Any, name: str) -> Any:
    """Returns its `mean` or its `variance`, which may be a property, as in torch, or a method."""
    value = getattr(distribution, name)
    return value() if callable(value) else value


@dataclass(frozen=True)
class Forecast:
    """A distribution of each prompt's last label, and where the real label fell in it."""

    mean: Float[Tensor, " batch"]
    variance: Float[Tensor, " batch"]
    log_density: Float[Tensor, " batch"]
    quantile: Float[Tensor, " batch"]
    """The probability of a lower label. If the distribution is calibrated, it is uniform."""

    @classmethod
    def of(cls, distribution: Any, labels: Float[Tensor, "batch answer"], owner: str) -> Self:
        """Scores the last of the answers that `distribution` has for each prompt. `owner` names
        what gave it, for the message that refuses one which is no density of those labels."""

        def last(name: str, values: Any) -> Tensor:
            if not isinstance(values, Tensor) or values.squeeze().shape != labels.squeeze().shape:
                got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise InputError(
                    f"The distribution of {owner} must give one {name} for each answer, "
                    f"{list(labels.squeeze(1).shape)}, got {got}."
                )
            return values.reshape(labels.shape)[:, -1].double()

        with blaming(f"The distribution of {owner}"):
            centre, spread = moment(distribution, "mean"), moment(distribution, "variance")
            mean, variance = last("mean", centre), last("variance", spread)
            if not (is_sound := (variance > 0) & variance.isfinite()).all():
                raise InputError(
                    f"The distribution of {owner} has a variance of {variance[~is_sound][0]:.3g}, "
                    "and it must be a finite number above 0."
                )
            at = labels.reshape(centre.shape).to(centre)
            log_density = last("log_prob", distribution.log_prob(at))
            if not log_density.isfinite().all():
                raise InputError(
                    f"The distribution of {owner} has a log_prob of "
                    f"{log_density[~log_density.isfinite()][0]} for a label of the task. It needs "
                    "a positive scale, and a density above 0 at every number."
                )
            try:
                return cls(mean, variance, log_density, last("cdf", distribution.cdf(at)))
            except (AttributeError, NotImplementedError):
                below, above = (last("log_prob", _mass(distribution, at, s)) for s in (-1, 1))
        if not (below + above - 1).abs().mean() < MOST_MISSING:
            raise InputError(
                f"The density of {owner}'s distribution sums to {(below + above).mean():.3g} and "
                "not to 1, or has peaks that are too narrow to sum. Give it a `cdf`."
            )
        return cls(mean, variance, log_density, below / (below + above))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def _mass(distribution: Any, labels: Tensor, side: int) -> Tensor:
    """Returns the probability on one side of each label. The sum runs over an angle whose tangent
    counts standard deviations, so it reaches heavy tails too."""
    mean = moment(distribution, "mean")
    scale = moment(distribution, "variance").sqrt().reshape(labels.shape)
    start = ((labels - mean) / scale).atan()
    width, total = (side * math.pi / 2 - start) / N_NODES, torch.zeros_like(labels)
    for node in range(N_NODES):
        slope = (start + (node + 0.5) * width).tan()
        density = distribution.log_prob(mean + scale * slope).exp().reshape(labels.shape)
        total += density * scale * (1 + slope.square()) * width.abs()
    return total
