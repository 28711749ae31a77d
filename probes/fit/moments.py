"""One layer's second moments: of each token, and of any pooling of them."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.probes.fit.readout import pool
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.activations import Activations
from icl_lens.tasks.prompts import in_chunks
from icl_lens.threads import stop_if_asked

CHUNK_FLOATS = 2**23
FEWEST_IN_CHUNK = 1024
IN_CACHE = 512

Pooling = Float[Tensor, "probe position"]


def n_to_search(n_fit: int, n_positions: int, d_model: int, width: int) -> int:
    """Returns how many of the fitting prompts the position weights are sought on.

    There are few such weights, and each of a target's `width` outputs informs them. So this many
    prompts lose about 1/300 of what is unexplained. The map that follows is fitted on them all.
    """
    return min(n_fit, max(10 * d_model, 300 * n_positions // width))


def chunk_size(n_positions: int, d_model: int) -> int:
    return max(FEWEST_IN_CHUNK, CHUNK_FLOATS // (n_positions * d_model))


class TokenMoments:
    """Each position's covariance with itself and with centred `targets`, on the fitting prompts."""

    def __init__(self, stream: Activations, targets: Float[Tensor, "batch output"], split: Split):
        _, n_positions, d_model = stream.shape
        pieces = in_chunks(split.fit, chunk_size(n_positions, d_model))
        self.mean = torch.stack([stream[rows].sum(0) for rows in pieces]).sum(0) / split.n_fit
        self.gram = self.mean.new_zeros(n_positions, d_model, d_model)
        self.cross = self.mean.new_zeros(n_positions, d_model, targets.shape[1])
        for rows in pieces:
            stop_if_asked()
            centred, share = stream[rows] - self.mean, 1 / split.n_fit
            self.gram.baddbmm_(centred.permute(1, 2, 0), centred.transpose(0, 1), alpha=share)
            self.cross.flatten(0, 1).addmm_(centred.flatten(1).T, targets[rows], alpha=share)


def pooled_grams(
    stream: Activations, tokens: TokenMoments, split: Split, s: Pooling
) -> Float[Tensor, "probe d_model d_model"]:
    """Returns the covariance of sᵀH on the fitting prompts, for each row of position weights."""
    mean = tokens.mean[: s.shape[1]]
    grams = mean.new_zeros(len(s), mean.shape[1], mean.shape[1])
    for rows in in_chunks(split.fit, IN_CACHE):
        stop_if_asked()
        pooled = pool(s, stream[rows][:, : len(mean)] - mean)
        grams.baddbmm_(pooled.mT, pooled, alpha=1 / split.n_fit)
    return grams


class Sample:
    """The first n prompts, centred and laid out so that many poolings are one product."""

    def __init__(self, stream: Activations, n: int, n_positions: int) -> None:
        self.n, d_model = n, stream.shape[2]
        self._tokens = stream[:1].new_empty(n_positions, n, d_model)
        for rows in in_chunks(slice(0, n), IN_CACHE):
            self._tokens[:, rows] = stream[rows][:, :n_positions].transpose(0, 1)
        self._tokens -= self._tokens.mean(1, keepdim=True)

    def cross(self, targets: Tensor) -> Float[Tensor, "position d_model output"]:
        """Returns each position's covariance with `targets`."""
        return self._tokens.mT @ targets[: self.n] / self.n

    def grams(self, s: Pooling) -> tuple[Tensor, Callable[[Tensor, Tensor], Pooling]]:
        """Returns the covariance G of sᵀH for each row of `s`, and a function of maps W and of
        penalties r that returns the gradient in s of ⟨G, WWᵀ + diag r⟩."""
        flat = self._tokens.flatten(1)
        pooled = (s @ flat).view(len(s), self.n, -1)

        def slopes(weight: Tensor, ridge: Tensor) -> Pooling:
            pull = (pooled * ridge[:, None]).baddbmm_(pooled @ weight, weight.mT)
            return 2 / self.n * (pull.flatten(1) @ flat.T)

        return pooled.mT @ pooled / self.n, slopes
