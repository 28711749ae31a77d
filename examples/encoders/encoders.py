"""Three small encoders in plain torch, for linear functions, their signs, and a Gaussian process.

icl-lens extract examples/encoders/encoders.py:process
python examples/encoders/encoders.py process    # trains it again, in about 3 minutes on one core
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Generator, Tensor, nn

import icl_lens
from icl_lens.models.training.muon import Muon

WIDTH, N_HEADS, N_LAYERS = 48, 2, 5
N_STEPS, BATCH, N_QUERIES = 4000, 48, 12


def lines(x: Tensor, generator: Generator) -> Tensor:
    w = torch.randn(len(x), x.shape[2], 1, generator=generator)
    return (x @ w)[..., 0] / x.shape[2] ** 0.5


def signs_of_lines(x: Tensor, generator: Generator) -> Tensor:
    return lines(x, generator).sign()


def rbf_process(x: Tensor, generator: Generator) -> Tensor:
    """A draw from a process of length 1.5, with label noise of standard deviation 0.1."""
    kernel = torch.exp(-(torch.cdist(x, x) ** 2) / (2 * 1.5**2)) + 0.1**2 * torch.eye(x.shape[1])
    draws = torch.randn(*x.shape[:2], 1, generator=generator)
    return (torch.linalg.cholesky(kernel) @ draws)[..., 0]


TASKS = {
    "linear": (lines, 5, 12),
    "signs": (signs_of_lines, 4, 20),
    "process": (rbf_process, 3, 20),
}
"""Each net's task, its number of dimensions, and its number of examples."""


class Encoder(nn.Module):
    """A post-norm encoder with one token a point. Every token attends to the examples alone."""

    def __init__(self, n_dims: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(n_dims + 2, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, N_HEADS, 2 * WIDTH, 0, "gelu", batch_first=True)
            for _ in range(N_LAYERS)
        )

    def answer(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        k, n = x.shape[1], x.shape[1] + queries.shape[1]
        examples = torch.cat([x, y[..., None], torch.ones_like(y)[..., None]], dim=-1)
        resid = self.embed(torch.cat([examples, nn.functional.pad(queries, (0, 2))], dim=1))
        is_hidden = (torch.arange(n, device=x.device) >= k).expand(n, n)
        for block in self.blocks:
            resid = block(resid, is_hidden)
        return self.head(resid[:, k:])[..., 0]

    def forward(self, x: Tensor, y: Tensor, query: Tensor) -> Tensor:
        return self.answer(x, y, query[:, None])[:, 0]


def train(name: str) -> Encoder:
    (task, n_dims, k), generator = TASKS[name], torch.manual_seed(0)
    net = Encoder(n_dims)
    matrices = [p for p in net.blocks.parameters() if p.ndim == 2]
    others = [p for p in net.parameters() if all(p is not matrix for matrix in matrices)]
    optimisers = [Muon(matrices, 0.02, 0.01), torch.optim.Adam(others, 0.003)]
    schedules = [torch.optim.lr_scheduler.LinearLR(each, 1, 0, N_STEPS) for each in optimisers]
    for step in range(N_STEPS):
        x = torch.randn(BATCH, k + N_QUERIES, n_dims, generator=generator)
        y = task(x, generator)
        loss = (net.answer(x[:, :k], y[:, :k], x[:, k:]) - y[:, k:]).square().mean()
        net.zero_grad()
        loss.backward()
        for each in (*optimisers, *schedules):
            each.step()
        if step % 500 == 499:
            print(f"Step {step + 1}: the squared error is {loss.item():.3f}.", flush=True)
    return net


def weights_of(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.safetensors")


def wrapped(name: str, k: int | None = None) -> icl_lens.Model:
    """Returns the trained net, for prompts of up to k examples. By default, k is as in training."""
    task, n_dims, trained_k = TASKS[name]
    net = Encoder(n_dims)
    net.load_state_dict(load_file(weights_of(name)))
    layers = ["embed", *(f"blocks.{i}" for i in range(N_LAYERS))]
    sizes = {"n_dims": n_dims, "n_points": (k or trained_k) + 1}
    return icl_lens.wrap(net, layers, **sizes, causal=False, layout="stacked", task=task, name=name)


def linear() -> icl_lens.Model:
    return wrapped("linear")


def signs() -> icl_lens.Model:
    return wrapped("signs")


def process() -> icl_lens.Model:
    return wrapped("process")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        save_file(train(name).half().state_dict(), weights_of(name))
