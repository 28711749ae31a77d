"""How much of each head's attention is a kernel of the distance between points, and its length.

The kernel is exp(−(distance / length)^power / power), with a power of 1 or 2, normalised over the
examples that a token can see. A softmax of the products xᵢ·xⱼ resembles it, so that is its control.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from icl_lens.models.heads import Heads
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.processes import distances

MOST_ROWS = 16
"""Only the attention of the last so many points is scored."""
LOG_LENGTHS = torch.linspace(-5, 2, 71)
"""The lengths that are tried, as logarithms of their ratio to the usual distance between points."""
PRODUCTS = 0
POWERS = (1, 2, PRODUCTS)


@dataclass(frozen=True)
class _Attention:
    """What some prompts' points pay to the examples. A point's attention to itself is left out,
    since a head that did nothing else would be a perfect kernel of length 0."""

    paid: Float[Tensor, "batch head row example"]
    sees: Bool[Tensor, "row example"]
    apart: Float[Tensor, "batch 1 row example"]
    products: Float[Tensor, "batch 1 row example"]

    def shares(self, power: int, lengths: Tensor) -> Float[Tensor, "batch length row example"]:
        lengths = lengths.to(self.apart)[:, None, None]
        scores = -((self.apart / lengths) ** power) / power if power else self.products / lengths**2
        return scores.masked_fill(~self.sees, -torch.inf).softmax(-1).nan_to_num(0)

    def misfits(self, power: int, lengths: Tensor) -> Float[Tensor, "batch head length"]:
        """Returns every head's squared error at every length, less what no length changes."""
        shares, mass = self.shares(power, lengths), self.paid.sum(-1)
        overlap = torch.einsum("bhre,bgre->bhg", self.paid * mass[..., None], shares)
        return torch.einsum("bhr,bgr->bhg", mass.square(), shares.square().sum(-1)) - 2 * overlap

    def errors(self, power: int, lengths: Float[Tensor, " head"]) -> Float[Tensor, "batch head"]:
        fitted = self.paid.sum(-1, keepdim=True) * self.shares(power, lengths)
        return (self.paid - fitted).square().sum((2, 3))


def _attention(heads: Heads, prompts: Prompts) -> Iterator[_Attention]:
    tokens, k, done = heads.model.token_map(prompts.k), prompts.k, 0
    rows = [tokens[position] for position in tokens.inputs[-MOST_ROWS:]]
    sees = torch.tensor([[j < row.n_labels and j != row.point for j in range(k)] for row in rows])
    owners = [token.point if token.label_of is None else token.label_of for token in tokens.tokens]
    of_example = (torch.tensor(owners)[:, None] == torch.arange(k)).to(prompts.x)
    for pattern in heads.patterns(prompts.x, prompts.y):
        x, done = prompts.x[done : done + len(pattern)], done + len(pattern)
        paid = pattern[:, :, [row.position for row in rows]].to(x) @ of_example
        asking, sees = x[:, -len(rows) :], sees.to(x.device)
        pairs = distances(asking, x[:, :k]).to(x), asking @ x[:, :k].mT
        yield _Attention(paid * sees, sees, *(one[:, None] for one in pairs))


def _best(misfits: Float[Tensor, "... length"]) -> Float[Tensor, "..."]:
    """Returns the log length at the bottom of a parabola through the three best that were tried."""
    middle = misfits.argmin(-1, keepdim=True).clamp(1, len(LOG_LENGTHS) - 2)
    before, at, after = (misfits.gather(-1, middle + step)[..., 0] for step in (-1, 0, 1))
    shift = ((before - after) / (2 * (before + after - 2 * at).clamp(min=1e-300))).clamp(-1, 1)
    return float(LOG_LENGTHS[0]) + (middle[..., 0] + shift) * float(LOG_LENGTHS.diff()[0])


def kernel_rows(heads: Heads, prompts: Prompts) -> list[Row]:
    """Returns a row for each head. Half of the prompts choose its power and its length. On the
    others, `value` is the share of its departure from even attention that the kernel explains. The
    length is blank if the best lies beyond those that were tried."""
    fitting, scoring = prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]
    usual = float((fitting.x[:, 0] - fitting.x[:, -1]).square().sum(-1).mean().sqrt())
    tried = usual * LOG_LENGTHS.exp()
    parts = [[one.misfits(p, tried) for p in POWERS] for one in _attention(heads, fitting)]
    misfits = [Estimate.mean(torch.cat(of_power)) for of_power in zip(*parts, strict=True)]
    lengths = [one.choose(lambda values: usual * _best(values).exp()) for one in misfits]
    fitted = [*zip(POWERS, (one.value for one in lengths), strict=True), (1, tried[:1] * torch.inf)]
    parts = [[one.errors(*each) for each in fitted] for one in _attention(heads, scoring)]
    *left, even = (Estimate.mean(torch.cat(of_fit)) for of_fit in zip(*parts, strict=True))
    explained = [
        one.apply(lambda a, b: (b - a) / (b + 1e-12), even).columns("value") for one in left
    ]
    intervals = [one.columns("length", "length_") for one in lengths]
    for rows, misfit in zip(intervals, misfits, strict=True):
        for row, best in zip(rows, misfit.value.argmin(-1).tolist(), strict=True):
            row |= {} if 0 < best < len(tried) - 1 else dict.fromkeys(row)
    better = torch.stack([one.value.amin(-1) for one in misfits[:-1]]).argmin(0).tolist()
    return [
        explained[which][head]
        | intervals[which][head]
        | {"power": POWERS[which], "products_r2": explained[-1][head]["value"]}
        for head, which in enumerate(better)
    ]
