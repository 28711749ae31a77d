"""What the models that train here have in common: a stack of attention blocks."""

import math
from abc import abstractmethod

from jaxtyping import Float
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import pad

from icl_lens.models.decoder.architecture import Shape
from icl_lens.models.decoder.blocks import Mask
from icl_lens.models.decoder.restarts import CachedRestarts
from icl_lens.models.interface import Model
from icl_lens.models.restarts import Resid, Restarts
from icl_lens.models.training_data import TrainingData
from icl_lens.storage.journal import digest


class Stack(Model):
    """Embed, apply the blocks, and read one number from each x token."""

    arch: Shape
    blocks: nn.ModuleList
    """Each takes a stream, a mask and any earlier keys and values, as the decoder's block does."""
    mask: Mask
    """The causal attention mask of the longest prompt."""
    training_data = TrainingData()

    @abstractmethod
    def embedded(self, tokens: Tensor, positions: Tensor | None = None) -> Resid:
        """Returns layer 0 for tokens at `positions`, which by default count from 0."""

    @abstractmethod
    def read_out(self, resid: Resid) -> Float[Tensor, "batch position"]:
        """Applies what follows the last layer to a stream."""

    def read_distribution(self, resid: Resid, positions: list[int]) -> Distribution:
        """Like `read_out` at some positions, for a model that `has_distribution`."""
        raise NotImplementedError

    def mask_for(self, length: int) -> Mask:
        """Returns the attention mask. In an encoder, every token sees all but the last."""
        if self.layout.is_causal:
            return self.mask[:length, :length]
        mask = self.mask.new_zeros(length, length)
        mask[:, max(1, length - 1) :] = -math.inf
        return mask

    def last_layer(self, x: Tensor, y: Tensor, mask: Mask | None = None) -> Resid:
        resid = self.embedded(self.layout.tokens(x, y))
        length = resid.shape[1]
        mask = self.mask_for(length) if mask is None else mask[..., :length, :length]
        for block in self.blocks:
            resid, _ = block(resid, mask)
        return resid

    def compute(self, x: Tensor, y: Tensor) -> Tensor:
        return self.read_out(self.last_layer(x, y))[:, self.token_map(x.shape[1] - 1).answers]

    def distribution(self, x: Tensor, y: Tensor) -> Distribution:
        if not self.has_distribution:
            super().distribution(x, y)
        return self.read_distribution(self.last_layer(x, y), self.token_map(x.shape[1] - 1).answers)

    def answer(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        if self.has_hooks():
            return super().answer(x, y, queries)
        return CachedRestarts(self).answer(x, y, queries)

    @property
    def restarts(self) -> Restarts:
        """Restarts from cached keys and values, unless attached hooks need whole passes."""
        return Restarts(self) if self.has_hooks() else CachedRestarts(self)

    def identity(self) -> str:
        return digest(super().identity(), self.arch.model_dump_json())

    def widened(self, x: Tensor) -> Tensor:
        """Returns a curriculum's x, which has fewer coordinates, as `compute` takes it."""
        return pad(x, (0, self.n_dims - x.shape[-1]))

    def rescale_labels(self, scale: float) -> None:
        """Adapts the weights to labels `scale` times as large, if the embedding allows it."""


def training_data(model: Model) -> TrainingData:
    """Returns what a model remembers of its data. Only a model that was trained here does."""
    return model.training_data if isinstance(model, Stack) else TrainingData()
