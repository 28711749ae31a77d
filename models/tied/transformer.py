"""A causal transformer that treats every coordinate of x alike, with the same weights."""

from types import SimpleNamespace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from icl_lens.models.decoder.stack import Stack
from icl_lens.models.decoder.transformer import attention_mask
from icl_lens.models.heads import Heads, regular
from icl_lens.models.hooks import classic_hooks
from icl_lens.models.restarts import Resid
from icl_lens.models.tied.architecture import TiedArchitecture
from icl_lens.models.tied.blocks import Attention, Block
from icl_lens.models.tied.embedding import Embedding
from icl_lens.models.tied.linear import LinearBlock, LinearEmbedding
from icl_lens.models.tied.stream import EPSILON
from icl_lens.seeds import drawing_from, seeded
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.task import Task


class TiedTransformer(Stack):
    """One token a point: a cell for each coordinate, and a shared vector that holds the answer.

    A layer's stream is the cells one after another, and then the shared vector. The hook points
    `hook_cells_pre` and `hook_cells_post` hold the same cells on an axis of their own.
    """

    arch: TiedArchitecture

    def __init__(self, arch: TiedArchitecture, task: Task, name: str, seed: int = 0) -> None:
        super().__init__(name, task, Layout.SHIFTED, arch.n_points)
        self.arch, self.d_model, self.d_cell = arch, arch.stream_width(task.n_dims), arch.d_cell
        with drawing_from(seeded(seed, "weights")):
            is_linear, size = arch.attention == "linear", task.plain_scale**0.5
            self.embed = LinearEmbedding(arch, size) if is_linear else Embedding(arch)
            block = LinearBlock if is_linear else Block
            self.blocks = nn.ModuleList(block(arch) for _ in range(arch.n_layers))
            self.unembed = nn.Linear(arch.d_global, 1)
            self.unembed.weight.data *= size
        mask = attention_mask(self.token_map(arch.n_points), bottleneck=False)
        self.register_buffer("mask", mask, persistent=False)
        self.layer_hooks = classic_hooks(arch.n_layers)
        self.setup()  # type: ignore[no-untyped-call]

    def embedded(self, tokens: Tensor, positions: Tensor | None = None) -> Resid:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        resid: Tensor = self.embed(tokens, positions).flat()
        return resid

    def read_out(self, resid: Resid) -> Float[Tensor, "batch position"]:
        shared = resid[..., -self.arch.d_global :].to(self.dtype)
        output: Tensor = self.unembed(shared * self.final_scale(shared))
        return output[..., 0]

    def final_scale(self, shared: Float[Tensor, "... d_global"]) -> Float[Tensor, "... 1"]:
        """Returns what the last shared vector is multiplied by, before it is read."""
        if self.arch.attention == "linear":
            return torch.ones_like(shared[..., :1])
        return (shared.square().mean(-1, keepdim=True) + EPSILON).rsqrt()

    def rescale_labels(self, scale: float) -> None:
        if self.arch.attention == "linear":
            self.embed.shared.weight[:, 0] /= scale
            for parameter in self.unembed.parameters():
                parameter.mul_(scale)

    def widened(self, x: Tensor) -> Tensor:
        """Returns x as it is, since the same weights run on any number of cells."""
        return x

    @property
    def heads(self) -> Heads:
        return _Heads(self, regular(self.n_layers, self.arch.n_heads))

    def untrained(self, seed: int) -> Self:
        twin = type(self)(self.arch, self.task, f"{self.name} (untrained)", seed)
        return twin.requires_grad_(False).to(self.device, self.dtype)

    @property
    def cfg(self) -> SimpleNamespace:
        """What TransformerLens's `ActivationCache` asks of a model."""
        sizes = self.arch.model_dump()
        return SimpleNamespace(**sizes, d_model=self.d_model, attn_only=False, device=self.device)


class _Heads(Heads):
    """A block's two MLPs are one component. Only the shared vector is read out, so what a
    component writes to the cells has no direct share in the prediction."""

    model: TiedTransformer

    def contributions(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Holds the final norm's scale at its actual value, so the read-out is linear."""
        model, shared = self.model, slice(-self.model.arch.d_global, None)
        first, last = model.layer_hooks[0], model.layer_hooks[-1]
        names = {first, last, *(component.hook for component in self.components)}
        _, cache = model.run_with_cache(x, y, names_filter=names)
        direction = model.unembed.weight * model.final_scale(cache[last][:, -1, shared])
        writes = {"embedding": cache[first][:, -1, shared]}
        for component in self.components:
            value = cache[component.hook][:, -1:]
            if component.head is not None:
                attention = model.get_submodule(f"blocks.{component.block}.attn")
                assert isinstance(attention, Attention)
                alone = torch.arange(model.arch.n_heads, device=value.device) == component.head
                value = attention.written(value * alone[:, None]).flat()
            writes[component.name] = value[:, 0, shared]
        shares = {name: (value * direction).sum(-1) for name, value in writes.items()}
        return {**shares, "biases": model.unembed.bias.expand(len(x))}
