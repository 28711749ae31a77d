"""Luigi Acerbi's nanoACE, a prior-fitted network for Gaussian processes, as an icl-lens model.

Its weights are not ours to ship. They are `gp1d` from acerbilab/nanoACE-playground-weights, under
the MIT licence. Save them as safetensors, and name that file:

NANOACE=gp1d.safetensors icl-lens report examples/nanoace/nanoace.py:mixed --k 12
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, MixtureSameFamily, Normal

import icl_lens

WIDTH, HIDDEN, N_HEADS, N_BLOCKS, N_COMPONENTS = 128, 256, 4, 4, 8
LEAST_SCALE = 0.001
PRIOR = {
    "kind": "gp",
    "kernel": ["rbf", "matern12", "matern32"],
    "length": np.geomspace(0.12, 0.8, 6).round(3).tolist(),
    "amplitude": np.geomspace(0.25, 1, 4).round(3).tolist(),
}
"""The ranges that it was trained on, as a grid. It also saw periodic kernels, which `gp` lacks."""


def mlp(n_in: int, n_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_in, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, n_out))


class Block(nn.Module):
    """The examples attend to one another, and then the queries attend to the updated examples."""

    def __init__(self) -> None:
        super().__init__()
        self.ctx_ln1, self.ctx_ln2, self.kv_ln = (nn.LayerNorm(WIDTH) for _ in range(3))
        self.tgt_ln1, self.tgt_ln2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.ctx_attn = nn.MultiheadAttention(WIDTH, N_HEADS, batch_first=True)
        self.cross_attn = nn.MultiheadAttention(WIDTH, N_HEADS, batch_first=True)
        self.ctx_mlp, self.tgt_mlp = mlp(WIDTH, WIDTH), mlp(WIDTH, WIDTH)

    def forward(self, stream: Tensor, k: int) -> Tensor:
        """It takes and returns all tokens as one tensor, so that its output can be a layer."""
        examples, queries = stream[:, :k], stream[:, k:]
        seen = self.ctx_ln1(examples)
        examples = examples + self.ctx_attn(seen, seen, seen, need_weights=False)[0]
        examples = examples + self.ctx_mlp(self.ctx_ln2(examples))
        seen, asking = self.kv_ln(examples), self.tgt_ln1(queries)
        queries = queries + self.cross_attn(asking, seen, seen, need_weights=False)[0]
        return torch.cat([examples, queries + self.tgt_mlp(self.tgt_ln2(queries))], dim=1)


class NanoACE(nn.Module):
    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.var_embed, self.mode_embed = nn.Embedding(4, WIDTH), nn.Embedding(3, WIDTH)
        self.x_embed = mlp(1, WIDTH)
        self.value_embed = mlp(1, WIDTH)
        self.unknown, self.tokens = nn.Parameter(torch.zeros(WIDTH)), nn.Identity()
        self.blocks = nn.ModuleList(Block() for _ in range(N_BLOCKS))
        self.final_norm = nn.LayerNorm(WIDTH)
        self.cont_head = mlp(WIDTH, 3 * N_COMPONENTS)
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def forward(self, x: Tensor, y: Tensor, query: Tensor) -> Distribution:
        """`query` is [batch, 1], or [batch, query, 1] for several that share the context."""
        examples = self.mode_embed.weight[0] + self.x_embed(x) + self.value_embed(y[..., None])
        queries = self.mode_embed.weight[2] + self.x_embed(query.view(len(x), -1, 1)) + self.unknown
        stream = self.tokens(self.var_embed.weight[0] + torch.cat([examples, queries], dim=1))
        for block in self.blocks:
            stream = block(stream, x.shape[1])
        output = self.cont_head(self.final_norm(stream[:, x.shape[1] :]))
        logits, means, scales = output.view(*query.shape[:-1], -1).chunk(3, dim=-1)
        normals = Normal(means, nn.functional.softplus(scales) + LEAST_SCALE)
        return MixtureSameFamily(Categorical(logits=logits), normals)


def wrapped(task: dict[str, Any], name: str) -> icl_lens.Model:
    if not (path := Path(os.environ.get("NANOACE", ""))).is_file():
        raise icl_lens.InputError("Set NANOACE to the path of nanoACE's gp1d.safetensors.")
    layers = ["tokens", *(f"blocks.{block}" for block in range(N_BLOCKS))]
    prompts = {"n_dims": 1, "n_points": 21, "layout": "stacked", "inputs": "uniform"}
    return icl_lens.wrap(NanoACE(load_file(path)), layers, **prompts, task=task, name=name)


def mixed() -> icl_lens.Model:
    """It must infer the kernel, the length and the amplitude, as in its training."""
    return wrapped(PRIOR, "nanoACE")


def matern() -> icl_lens.Model:
    """Every prompt has one process, so that a program with fixed constants has its best chance."""
    task = {"kind": "gp", "kernel": "matern32", "length": 0.3, "amplitude": 0.5}
    return wrapped(task, "nanoACE-matern")
