"""The heads and MLPs of a model, by name: `L0H2` is head 2 of block 0, and `L0MLP` its MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from icl_lens.models.interface import Model, overwrite


@dataclass(frozen=True)
class Component:
    block: int
    head: int | None
    """None for the MLP."""

    @property
    def name(self) -> str:
        return f"L{self.block}" + ("MLP" if self.head is None else f"H{self.head}")

    @property
    def layer(self) -> int:
        """The layer that it writes to."""
        return self.block + 1

    @property
    def hook(self) -> str:
        return f"blocks.{self.block}." + ("hook_mlp_out" if self.head is None else "attn.hook_z")

    def replaced_by(self, activation: Tensor) -> tuple[str, Callable[..., Tensor]]:
        """A forward hook that takes this component's output from `activation` [position, …],
        a value of its hook point for one prompt or a mean over many."""
        index = (slice(None),) if self.head is None else (slice(None), self.head)
        return self.hook, overwrite(index, activation[index])


def components(model: Model) -> list[Component]:
    """Empty for a model that does not expose them."""
    blocks = range(model.n_layers if model.n_heads else 0)
    return [Component(block, head) for block in blocks for head in (*range(model.n_heads), None)]
