"""The heads and MLPs of a model, by name: `L0H2` is head 2 of block 0, and `L0MLP` its MLP."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.models.hooks import Hook, overwrite
from icl_lens.models.inputs import chunks

if TYPE_CHECKING:
    from icl_lens.models.interface import Model

HOW_HEADS_ARE_FOUND = (
    "A wrapped net has heads only where its blocks attend between its tokens through torch's "
    "scaled_dot_product_attention or nn.MultiheadAttention."
)


@dataclass(frozen=True)
class Component:
    block: int
    head: int | None
    """None for the MLP."""
    attention: str = "attn"
    """The part of its block that a head belongs to. A user's block may attend more than once."""
    first: int = 0
    """The number of that part's first head."""

    @property
    def name(self) -> str:
        return f"L{self.block}" + ("MLP" if self.head is None else f"H{self.head}")

    @property
    def layer(self) -> int:
        """The layer that it writes to."""
        return self.block + 1

    @property
    def hook(self) -> str:
        """The hook point of its output."""
        return f"blocks.{self.block}.hook_mlp_out" if self.head is None else self.hook_of("z")

    def hook_of(self, point: Literal["attn_scores", "pattern", "z"]) -> str:
        return f"blocks.{self.block}.{self.attention}.hook_{point}"

    @property
    def index(self) -> int:
        """A head's place along the axis of heads, at its hook points."""
        return (self.head or 0) - self.first

    def replaced_by(self, activation: Tensor) -> Hook:
        """Returns a hook that takes this component's output from `activation` [position, …],
        a value of its hook point for one prompt or a mean over many."""
        index = (slice(None),) if self.head is None else (slice(None), self.index)
        return self.hook, overwrite(index, activation[index])


def regular(n_blocks: int, n_heads: int, with_mlps: bool = True) -> list[Component]:
    """Returns the components of blocks that are all alike."""
    parts = [*range(n_heads), *([None] if with_mlps else [])]
    return [Component(block, head) for block in range(n_blocks) for head in parts]


class Heads:
    """What a model offers if its heads, and perhaps its MLPs, are hook points."""

    def __init__(self, model: "Model", components: Iterable[Component]) -> None:
        self.model, self.components = model, list(components)
        self.attention = [one for one in self.components if one.head is not None]

    def of_block(self, block: int) -> list[Component]:
        return [one for one in self.attention if one.block == block]

    def contributions(self, x: Tensor, y: Tensor) -> dict[str, Float[Tensor, " batch"]]:
        """Returns the last prediction as a sum over `embedding`, the components and `biases`, or
        nothing if the model's read-out is not known."""
        return {}

    def values(
        self, x: Tensor, y: Tensor, point: Literal["attn_scores", "pattern"]
    ) -> Float[Tensor, "batch head position source"]:
        """Returns every head's scores or pattern among the tokens up to the query, in one pass."""
        names = list(dict.fromkeys(head.hook_of(point) for head in self.attention))
        _, cache = self.model.run_with_cache(x, y, names_filter=names)
        n = self.model.layout.up_to_query(x.shape[1] - 1)
        return torch.cat([cache[name][:, :, :n, :n] for name in names], dim=1)

    def patterns(
        self, x: Tensor, y: Tensor
    ) -> Iterator[Float[Tensor, "batch head position source"]]:
        """Yields all heads' attention, a few prompts at a time. Each row's sizes sum to 1, unless
        its token takes no part in that head."""
        for rows in chunks(len(x), self.model.layout.length(x.shape[1])):
            pattern = self.values(x[rows], y[rows], "pattern")
            yield pattern / pattern.abs().sum(-1, keepdim=True).clamp(min=1e-30)


def components(model: "Model") -> list[Component]:
    return model.heads.components if model.heads else []


def heads_of(model: "Model") -> Heads:
    """Returns the model's heads, or refuses a model that has none to offer."""
    if model.heads is None:
        raise InputError(f"{model.name} does not expose its heads.")
    return model.heads
