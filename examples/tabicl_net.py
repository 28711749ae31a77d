"""The architecture of TabICL (Qu et al.), from its makers' package, with small random weights.

pip install tabicl
icl-lens probe examples/tabicl_net.py:untrained --k 12 --n-prompts 1000 --heads linear

To study a trained regressor, give its torch module to `wrapped`.
"""

import torch
from tabicl._model.tabicl import TabICL
from torch import Tensor, nn
from torch.distributions import Distribution

import icl_lens


class Regressor(nn.Module):
    """Gives TabICL one table, with the queries below the examples, and reads its quantiles."""

    def __init__(self, net: TabICL) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, y: Tensor, query: Tensor) -> Distribution:
        table = torch.cat([x, query.view(len(x), -1, x.shape[2])], dim=1)
        # In evaluation mode it chooses its own precision and cuts the batch up as memory allows.
        # In training mode each block runs once, in float32. Its dropout must then be 0.
        quantiles = self.net.train()(table, y)
        return self.net.quantile_dist(quantiles.view(*query.shape[:-1], -1))


def wrapped(net: TabICL) -> icl_lens.Model:
    blocks = [f"net.icl_predictor.tf_icl.blocks.{i}" for i in range(net.icl_num_blocks)]
    task = {"kind": "gp", "length": [0.75, 1.5, 3], "noise": 0.1}
    prompts = {"n_dims": 3, "n_points": 21, "layout": "stacked", "task": task}
    return icl_lens.wrap(Regressor(net), ["net.row_interactor", *blocks], **prompts, name="TabICL")


def untrained() -> icl_lens.Model:
    torch.manual_seed(0)
    sizes = {"embed_dim": 16, "col_num_inds": 8, "num_quantiles": 99, "icl_num_blocks": 3}
    return wrapped(TabICL(max_classes=0, col_nhead=2, row_nhead=2, zero_init=False, **sizes))
