"""Encoders that estimate a process's length or noise, and solve with it or only seem to."""

import random
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from icl_lens.models.adapters.wrapped import Wrapped
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.gp import GaussianProcess
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.references.processes import KERNELS, distances

Kind = Literal["user", "decoy", "fragile", "blind"]
"""A `user` solves with the estimate in its stream. A `decoy` writes it, and then estimates anew. So
does a `fragile` one, whose answer also fades where the two differ. A `blind` one has none."""
KINDS: tuple[Kind, ...] = get_args(Kind)
ESTIMATE, ANSWER, N_SPARE = -1, -2, 4
ESTIMATES_AT = 1


class ProcessNet(nn.Module):
    """Its rotated stream has the slots [x, y, spare, answer, estimate]. Layer 1 writes the mean
    of the value's logarithm given the examples, at the query or at every token. Layer 2 answers."""

    def __init__(self, task: GaussianProcess, kind: Kind, everywhere: bool, seed: int) -> None:
        super().__init__()
        self.task, self.kind, self.everywhere = task, kind, everywhere
        self.of_noise = task.has_mixed_noise
        width, generator = task.n_dims + 3 + N_SPARE, seeded(seed, "process net")
        rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
        self.write, self.read = nn.Parameter(rotation.clone()), nn.Parameter(rotation.T.clone())
        self.chaos = nn.Parameter(5 * torch.randn(task.n_dims, N_SPARE, generator=generator))
        self.layers = nn.ModuleList(nn.Identity() for _ in range(3))

    def forward(self, x: Tensor, y: Tensor, query: Tensor) -> Tensor:
        x = torch.cat([x, query[:, None]], dim=1)
        slots = torch.cat([x, pad(y, (0, 1))[..., None], (x @ self.chaos).sin()], dim=-1)
        slots = self._through(0, pad(slots, (0, 2)))
        if self.kind != "blind":
            slots[:, 0 if self.everywhere else -1 :, ESTIMATE] = self._estimate(slots)[:, None]
        slots = self._through(ESTIMATES_AT, slots)
        stored = slots[:, 0 if self.everywhere else -1 :, ESTIMATE].mean(1)
        anew = torch.full_like(stored, float(self._values().mean()))
        anew = self._estimate(slots) if self.kind in ("decoy", "fragile") else anew
        _, answer = self._solved(slots, stored if self.kind == "user" else anew)
        fading = (-(stored - anew).square()).exp() if self.kind == "fragile" else 1
        slots[:, -1, ANSWER] = answer * fading
        return self._through(2, slots)[:, -1, ANSWER]

    def _through(self, layer: int, slots: Tensor) -> Tensor:
        read: Tensor = self.layers[layer](slots @ self.write) @ self.read
        return read

    def _values(self) -> Tensor:
        return torch.tensor(self.task.noise if self.of_noise else self.task.length).log()

    def _estimate(self, slots: Tensor) -> Tensor:
        values = self._values().to(slots)
        evidence = [self._solved(slots, one.expand(len(slots)))[0] for one in values]
        return torch.stack(evidence, dim=1).softmax(1) @ values

    def _solved(self, slots: Tensor, log_value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log evidence and the posterior mean, given each prompt's value."""
        task, value = self.task, log_value.clamp(-4, 4).exp().double()[:, None, None]
        x, y = slots[..., : task.n_dims], slots[:, :-1, task.n_dims, None].double()
        length, noise = (task.length[0], value) if self.of_noise else (value, task.noise[0])
        links = KERNELS[task.kernel[0]](distances(x, x[:, :-1]) / length)
        gram = links[:, :-1] + noise**2 * torch.eye(y.shape[1]).to(y)
        factor = torch.linalg.cholesky_ex(gram).L
        dual = torch.cholesky_solve(y, factor)
        evidence = -(dual * y).sum((1, 2)) / 2 - factor.diagonal(dim1=1, dim2=2).log().sum(1)
        return evidence.to(slots), (links[:, -1:] @ dual)[:, 0, 0].to(slots)


def planted_process(kind: Kind, seed: int) -> tuple[Wrapped, str]:
    """Returns a net with a random task, and its description. The task has one hyperparameter."""
    chance = random.Random(seeded(seed, "process").initial_seed())
    d, kernel, short = (
        chance.randint(1, 2),
        chance.choice(["rbf", "matern32"]),
        chance.uniform(1, 2),
    )
    lengths, noise = [round(0.25 * d * short * factor, 2) for factor in (1, 2, 4)], [0.1]
    if chance.random() < 1 / 3:
        lengths, noise = lengths[-1:], [0.1, round(chance.uniform(0.5, 1), 2)]
    settings = {"n_dims": d, "kernel": kernel, "length": lengths, "noise": noise}
    task, everywhere = GaussianProcess.model_validate(settings), chance.random() < 0.5
    net = ProcessNet(task, kind, everywhere, seed).requires_grad_(False)
    layers, n_points = [f"layers.{layer}" for layer in range(3)], chance.randint(13, 17)
    model = Wrapped(net, layers, f"{kind}-{seed}", task, Layout.STACKED, n_points)
    return (
        model,
        f"{settings}, k = {n_points - 1}, at {'every token' if everywhere else 'the query'}",
    )
