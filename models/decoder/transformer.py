"""A transformer on real-valued tokens."""

from types import SimpleNamespace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.distributions import Distribution, Normal
from torch.nn.functional import softplus
from transformer_lens.hook_points import HookPoint

from icl_lens.models.decoder.architecture import Architecture
from icl_lens.models.decoder.blocks import Attention, Block, LayerNorm, Mask, norm
from icl_lens.models.decoder.embedding import Embedding
from icl_lens.models.decoder.stack import Stack
from icl_lens.models.heads import Heads, regular
from icl_lens.models.hooks import classic_hooks
from icl_lens.models.restarts import Resid
from icl_lens.seeds import drawing_from, seeded
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.task import Task
from icl_lens.tasks.tokens import TokenMap

POSITION_STD, SMALL = 0.3, 0.02
LEAST_SPREAD = 1e-3


class Transformer(Stack):
    """Embed, apply the blocks, normalise, and read one number from each x token."""

    arch: Architecture

    def __init__(self, arch: Architecture, task: Task, name: str, seed: int = 0) -> None:
        super().__init__(name, task, arch.layout, arch.n_points)
        self.arch, self.d_model = arch, arch.d_model
        self.has_distribution = bool(arch.variance)
        n_positions = arch.layout.length(arch.n_points)
        with drawing_from(seeded(seed, "weights")):
            self.embed = Embedding(arch.layout.width(task.n_dims), arch.n_levels or 0, arch.d_model)
            self.hook_embed, self.hook_pos_embed = HookPoint(), HookPoint()
            self.W_pos: Tensor
            if arch.positions == "learned":
                self.W_pos = nn.Parameter(POSITION_STD * torch.randn(n_positions, arch.d_model))
            else:
                waves = sinusoids(n_positions, arch.d_model)
                self.register_buffer("W_pos", waves if arch.positions != "none" else 0 * waves)
            self.blocks = nn.ModuleList(Block(arch) for _ in range(arch.n_layers))
            self.ln_final = norm(arch)
            self.unembed = nn.Linear(arch.d_model, 2 if arch.variance else 1)
            if arch.attention == "linear" and not (arch.mlp_ratio or arch.layer_norm):
                self._start_from_the_tokens()
        mask = attention_mask(self.token_map(arch.n_points), arch.bottleneck)
        self.register_buffer("mask", mask, persistent=False)
        self.layer_hooks = classic_hooks(arch.n_layers)
        self.setup()  # type: ignore[no-untyped-call]

    def _start_from_the_tokens(self) -> None:
        """Initialises pure linear attention as von Oswald et al. do: the stream is the tokens, the
        weights are small, and the answer is minus the label's coordinate."""
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.startswith("blocks."):
                nn.init.normal_(parameter, std=SMALL)
        nn.init.eye_(self.embed.weight)
        self.unembed.weight.data[0] = -self.embed.weight.data[:, self._label_slot]

    @property
    def _label_slot(self) -> int:
        is_last = self.layout in (Layout.SHIFTED, Layout.STACKED)
        return self.layout.width(self.n_dims) - 1 if is_last else 0

    def read_out(self, resid: Resid) -> Float[Tensor, "batch position"]:
        output: Tensor = self.unembed(self.ln_final(resid))
        return (output[..., 0] / 2).tanh() if self.arch.logits else output[..., 0]

    def read_distribution(self, resid: Resid, positions: list[int]) -> Distribution:
        mean, spread = self.unembed(self.ln_final(resid))[:, positions].float().unbind(-1)
        return Normal(mean, softplus(spread) + LEAST_SPREAD, validate_args=False)

    def embedded(self, tokens: Tensor, positions: Tensor | None = None) -> Resid:
        position = self.W_pos[: tokens.shape[1]] if positions is None else self.W_pos[positions]
        position = self.hook_pos_embed(position.repeat(len(tokens), 1, 1))
        resid: Tensor = self.hook_embed(self.embed(tokens)) + position
        return resid

    @property
    def heads(self) -> Heads:
        return _Heads(self, regular(self.n_layers, self.arch.n_heads, self.arch.mlp_ratio > 0))

    def rescale_labels(self, scale: float) -> None:
        if self.layout in (Layout.GARG, Layout.GARG_ENCODER) or self.arch.n_levels:
            return  # y shares its weights with x, or meets levels that do not scale
        self.embed.weight[:, self._label_slot] /= scale
        for parameter in self.unembed.parameters():
            parameter[0] *= scale

    def untrained(self, seed: int) -> Self:
        """Returns a twin whose every matrix is random. Training starts from zero output
        projections instead, which would make each layer a copy of layer 0."""
        twin = type(self)(self.arch, self.task, f"{self.name} (untrained)", seed)
        if not self.arch.layer_norm:  # nothing would keep the default weights from overflowing
            generator = seeded(seed, "small weights")
            for parameter in twin.blocks.parameters():
                nn.init.normal_(parameter, std=SMALL, generator=generator)
        return twin.requires_grad_(False).to(self.device, self.dtype)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """Sums the output biases before block `layer`, or before its MLP, for `ActivationCache`."""
        names = [f"blocks.{block}.attn.out.bias" for block in range(layer + mlp_input)]
        if include_mlp_biases and self.arch.mlp_ratio:
            names += [f"blocks.{block}.mlp.out.bias" for block in range(layer)]
        return sum(map(self.get_parameter, names), start=torch.zeros_like(self.embed.bias))

    @property
    def cfg(self) -> SimpleNamespace:
        """What TransformerLens's `ActivationCache` asks of a model."""
        return SimpleNamespace(
            **self.arch.model_dump(),
            d_head=self.arch.d_head,
            d_mlp=self.arch.d_mlp,
            attn_only=not self.arch.mlp_ratio,
            normalization_type="LN" if self.arch.layer_norm else None,
            n_key_value_heads=None,
            device=self.device,
        )


class _Heads(Heads):
    model: Transformer

    def contributions(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Holds the final LayerNorm's scale at its actual value, so the read-out is linear. For
        a classifier, the ratio of its answer to its log-odds is held in the same way."""
        model = self.model
        _, cache = model.run_with_cache(x, y)
        query = model.token_map(x.shape[1] - 1).query
        direction = model.unembed.weight[:1].expand(len(x), -1)
        constant: Tensor = model.unembed.bias[:1]
        if isinstance(model.ln_final, LayerNorm):
            constant = constant + direction @ model.ln_final.bias
            direction = direction * model.ln_final.weight
            direction = direction - direction.mean(-1, keepdim=True)
            direction = direction / cache["ln_final.hook_scale"][:, query]
        writes = {"embedding": cache["resid_pre", 0][:, query]}
        for component in self.components:
            value = cache[component.hook][:, query]
            if component.head is not None:
                attention = model.get_submodule(f"blocks.{component.block}.attn")
                assert isinstance(attention, Attention)
                value = value[:, component.head] @ attention.W_O[component.head]
            writes[component.name] = value
        biases = model.accumulated_bias(model.n_layers, include_mlp_biases=False)
        shares = {name: (value * direction).sum(-1) for name, value in writes.items()}
        shares["biases"] = direction @ biases + constant
        if not model.arch.logits:
            return shares
        logit = torch.stack(list(shares.values())).sum(0)
        ratio = ((logit / 2).tanh() / logit).where(logit != 0, 0.5)
        return {name: share * ratio for name, share in shares.items()}


def attention_mask(tokens: TokenMap, bottleneck: bool) -> Mask:
    """Returns the causal mask over the tokens before the query. In a bottleneck, only y tokens
    see further back than one token."""
    position, source = torch.arange(tokens.query)[:, None], torch.arange(tokens.query)
    allowed = source <= position
    if bottleneck:
        allowed &= torch.isin(position, torch.tensor(tokens.labels)) | (source >= position - 1)
    return allowed.float().log()


def sinusoids(n_positions: int, d_model: int) -> Float[Tensor, "position d_model"]:
    """Returns Vaswani et al.'s fixed positions, at the size at which learned ones start."""
    rate = 10_000 ** (-torch.arange(0, d_model, 2) / d_model)
    angle = torch.arange(n_positions)[:, None] * rate
    waves = torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(1)[:, :d_model]
    return (waves * 2**0.5 * POSITION_STD).contiguous()
