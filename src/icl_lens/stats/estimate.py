"""A measurement with its uncertainty, from resampling prompts, which are the independent unit.

An interval's shorter arm is lengthened to the symmetric interval's, up to 2.5 standard errors, and
no end lies beyond every resample. More than 500 prompts are resampled in 500 groups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from icl_lens.seeds import seeded

N_RESAMPLES = 1000
MOST_GROUPS = 500
"""More prompts than this are resampled in groups, which is as good and much quicker."""
MOST_LENGTHENED = 2.5
"""The shorter arm of an interval is lengthened to at most this many standard errors."""


@dataclass(frozen=True)
class Estimate:
    """A value of any shape, and the same statistic on other samples of the same prompts.

    Batches of one size get the same samples, so arithmetic on estimates from the same prompts is
    paired.
    """

    value: Float[Tensor, "..."]
    resamples: Float[Tensor, "resample ..."]
    """The statistic in each bootstrap resample."""
    left_out: Float[Tensor, "group ..."] | None = None
    """The statistic with each group of prompts left out, which gives its standard error. Without
    it, as for a statistic that moves in jumps, the interval is the resamples' percentiles."""

    @classmethod
    def mean(cls, values: Float[Tensor, "batch ..."]) -> Self:
        """Returns the mean over prompts."""
        n, flat = len(values), values.double().reshape(len(values), -1)
        n_groups = min(n, MOST_GROUPS)
        flat = torch.cat([flat.new_ones(n, 1), flat], dim=1)  # the first column counts prompts
        groups = pad(flat, (0, 0, 0, -n % n_groups)).unflatten(0, (-1, n_groups)).sum(0)
        sums = _counts(n_groups, flat.device) @ groups, groups.sum(0) - groups
        means = ((one[:, 1:] / one[:, :1]).reshape(len(one), *values.shape[1:]) for one in sums)
        return cls(values.double().mean(0), *means)

    def apply(self, function: Callable[..., Tensor], *others: "Estimate") -> "Estimate":
        """Returns a smooth `function` of this estimate and `others`. It must count axes from the
        last."""
        every = (self, *others)
        left_out = [one.left_out for one in every if one.left_out is not None]
        if len(left_out) < len(every):
            return self.choose(function, *others)
        n_groups = max(map(len, left_out))
        # Leaving out a group that a smaller batch does not have leaves its value as it is.
        padded = (
            torch.cat([part, one.value.expand(n_groups - len(part), *one.value.shape)])
            for one, part in zip(every, left_out, strict=True)
        )
        return replace(self.choose(function, *others), left_out=function(*padded))

    def choose(self, function: Callable[..., Tensor], *others: "Estimate") -> "Estimate":
        """Like `apply`, for a `function` that moves in jumps, such as the best point of a grid."""
        every = (self, *others)
        return Estimate(
            function(*(one.value for one in every)), function(*(one.resamples for one in every))
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self.apply(torch.sub, other)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        return self.apply(torch.div, other)

    def columns(self, name: str, prefix: str = "") -> list[dict[str, Any]]:
        """Returns, for each entry, its value as `name` and its 95% interval as `{prefix}low` and
        `{prefix}high`."""
        value, resamples = self.value.double().flatten(), self.resamples.double()
        resamples = resamples.reshape(len(resamples), -1)
        if self.left_out is None:
            low, high = resamples.nanquantile(value.new_tensor([0.025, 0.975]), dim=0)
        else:
            moves = self.left_out.reshape(len(self.left_out), -1) - value
            errors, standard = _studentised(resamples - value, moves)
            # On a hundred heavy-tailed prompts the shorter arm is too short, so each is at least
            # the symmetric interval's. Where the skew is extreme, that would be far too long.
            least = _reached_by(0.05, errors.abs()).minimum(MOST_LENGTHENED * standard)
            low = value - _reached_by(0.025, errors).maximum(least)
            high = value + _reached_by(0.025, -errors).maximum(least)
            # A few huge prompts can throw an end to where no sample could be, such as below 0.
            low = low.maximum(resamples.fmin(value).amin(0))
            high = high.minimum(resamples.fmax(value).amax(0))
        rows = torch.stack([value, low, high], dim=-1).tolist()
        return [dict(zip((name, f"{prefix}low", f"{prefix}high"), r, strict=True)) for r in rows]


def _reached_by(share: float, draws: Float[Tensor, "resample entry"]) -> Float[Tensor, " entry"]:
    return draws.topk(round(share * len(draws)), dim=0, sorted=False).values.amin(0)


def _studentised(
    errors: Float[Tensor, "resample entry"], moves: Float[Tensor, "group entry"]
) -> tuple[Float[Tensor, "resample entry"], Float[Tensor, " entry"]]:
    """Returns each resample's error, times the sample's standard error over the resample's own.
    It also returns that standard error.

    With skewed values such as squared errors, a sample that is too low also seems too precise.
    Percentiles of the errors ignore that, and so miss the truth on one side. Standard errors are
    the jackknife's, from how far the statistic `moves` when each group is left out.
    """
    errors, moves = errors.nan_to_num(0, 0, 0), moves.nan_to_num(0, 0, 0)
    n, pulls = len(moves), moves - moves.mean(0)
    counts, variance = _counts(n, moves.device), pulls.square().sum(0)
    own = (counts @ pulls.square() - (counts @ pulls).square() / n) / variance
    standard = ((1 - 1 / n) * variance).sqrt()
    scaled = errors * standard / errors.std(0) * own.clamp(min=1e-12).rsqrt()
    return scaled.nan_to_num(0), standard


def across_seeds(values: Sequence[float]) -> dict[str, float]:
    """Returns the mean of independent runs as `value`, and its 95% t-interval as `low` and `high`.

    The interval is NaN for fewer than three runs.
    """
    from scipy.stats import t  # slow to import, and few commands need it

    runs = torch.tensor(values, dtype=torch.float64)
    n, mean = len(runs), float(runs.mean())
    half = float(t.ppf(0.975, n - 1) * runs.std() / n**0.5) if n >= 3 else torch.nan
    return {"value": mean, "low": mean - half, "high": mean + half}


@lru_cache(maxsize=8)
def _counts(n: int, device: torch.device) -> Float[Tensor, "resample group"]:
    """Returns how often each of n groups is drawn in each resample."""
    draws = torch.randint(n, (N_RESAMPLES, n), generator=seeded(0, "bootstrap"))
    counts = torch.zeros(N_RESAMPLES, n, dtype=torch.float64)
    return counts.scatter_add_(1, draws, torch.ones_like(counts)).to(device)
