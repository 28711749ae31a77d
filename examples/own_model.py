"""A model of your own: any causal torch module with net(x, y) -> [batch, points].

icl-lens attribute examples/own_model.py:looped_gd --n-prompts 2000
"""

import torch
from torch import Tensor, nn

import icl_lens

D, N_POINTS, N_LOOPS = 3, 10, 4


class Embed(nn.Module):
    """One token a point, as in the `shifted` layout: this x, the last example, and room for w."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        example = torch.cat([x, y[..., None]], dim=-1)
        previous = nn.functional.pad(example[:, :-1], (0, 0, 1, 0))
        return torch.cat([x, previous, torch.zeros_like(x), torch.zeros_like(y[..., None])], dim=-1)


class Step(nn.Module):
    """One gradient step for each prefix. Like many blocks, it returns a tuple."""

    def __init__(self) -> None:
        super().__init__()
        self.write = nn.Linear(D, D, bias=False)
        self.write.weight.data = torch.eye(D) / ((N_POINTS - 1) ** 0.5 + D**0.5) ** 2  # ηI

    def forward(self, resid: Tensor) -> tuple[Tensor, Tensor]:
        query, x, y, w, _ = resid.split([D, D, 1, D, 1], dim=-1)
        errors = (y.mT - w @ x.mT).tril()
        w = w + self.write(errors @ x)
        return torch.cat([query, x, y, w, (w * query).sum(-1, keepdim=True)], dim=-1), errors


class Looped(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.step = Embed(), Step()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        resid = self.embed(x, y)
        for _ in range(N_LOOPS):
            resid, _ = self.step(resid)
        return resid[..., -1]


def looped_gd() -> icl_lens.Model:
    """`step` runs four times, so it gives layers 1 to 4."""
    return icl_lens.wrap(Looped(), ["embed", "step"], n_dims=D, n_points=N_POINTS, layout="shifted")
