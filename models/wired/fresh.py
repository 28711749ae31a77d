"""Untrained nets of several architectures and initialisers, in which any finding is false."""

import random
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from icl_lens.models.adapters.wrapped import Wrapped
from icl_lens.seeds import drawing_from, seeded
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.layouts import CAUSAL, Layout

WIDTH, N_POINTS = 16, 5
INITIALISERS: dict[str, Callable[[Tensor], object]] = {
    "torch's own": lambda weight: None,
    "normal 0.02": partial(nn.init.normal_, std=0.02),
    "normal 0.5": partial(nn.init.normal_, std=0.5),
    "Xavier": nn.init.xavier_uniform_,
    "Kaiming": nn.init.kaiming_normal_,
    "orthogonal": nn.init.orthogonal_,
}
BODIES = ("pre-norm", "post-norm", "GRU")


class Net(nn.Module):
    def __init__(self, body: str, layout: Layout, n_dims: int, n_blocks: int) -> None:
        super().__init__()
        self.layout, self.is_recurrent = layout, body == "GRU"
        self.embed, self.read = nn.Linear(layout.width(n_dims), WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(
            nn.GRU(WIDTH, WIDTH, batch_first=True)
            if self.is_recurrent
            else nn.TransformerEncoderLayer(
                WIDTH, 2, 2 * WIDTH, 0, batch_first=True, norm_first=body == "pre-norm"
            )
            for _ in range(n_blocks)
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        resid = self.embed(self.layout.tokens(x, y))
        mask = nn.Transformer.generate_square_subsequent_mask(resid.shape[1], resid.device)
        for block in self.blocks:
            resid = block(resid)[0] if self.is_recurrent else block(resid, mask, is_causal=True)
        answers: Tensor = self.read(resid)[:, self.layout.token_map(x.shape[1] - 1).inputs, 0]
        return answers


def fresh(seed: int, with_factory: bool = True, n_blocks: int = 2) -> tuple[Wrapped, str]:
    """Returns a wrapped net and its description. `with_factory` builds its twins the same way."""
    chance = random.Random(seeded(seed, "fresh").initial_seed())
    body, initialiser = chance.choice(BODIES), chance.choice(list(INITIALISERS))
    layout, n_dims = chance.choice(CAUSAL), chance.randint(2, 3)

    def build(draw: int) -> nn.Module:
        with drawing_from(seeded(seed, "fresh weights", draw)):
            net = Net(body, layout, n_dims, n_blocks).eval().requires_grad_(False)
            for weight in (one for one in net.parameters() if one.ndim == 2):
                INITIALISERS[initialiser](weight)
        return net

    layers = ["embed", *(f"blocks.{block}" for block in range(n_blocks))]
    task, name = Linear(n_dims=n_dims), f"untrained-{seed}-{n_blocks}-layers"
    net, factory = build(-1 - abs(seed)), build if with_factory else None
    model = Wrapped(net, layers, name, task, layout, N_POINTS, factory)
    return model, f"{body}, {initialiser}, d = {n_dims}, {layout}"
