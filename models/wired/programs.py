"""Models that run a given program in a rotated, noisy stream, to check extraction against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from icl_lens.models.adapters.wrapped import Wrapped
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.task import Task


class Points(NamedTuple):
    """What a layer reads: each point's input and label, and what it has worked out so far."""

    x: Float[Tensor, "batch point dim"]
    y: Float[Tensor, "batch point"]
    sees: Float[Tensor, "point point"]
    u: Float[Tensor, "batch point dim"]
    f: Float[Tensor, "batch point"]
    memory: Float[Tensor, "batch point width"]
    """Whatever else the algorithm keeps. It starts at 0."""

    def corrected(self, weights: Float[Tensor, "batch point point"], rate: float) -> "Points":
        """Adds to each f the weighted sum of the residuals of the examples that it sees."""
        return self._replace(f=self.f + rate * ((self.sees * weights) @ self.r[..., None])[..., 0])

    @property
    def r(self) -> Float[Tensor, "batch point"]:
        return self.y - self.f


Step = Callable[[Points], Points]

GRAM_SCHMIDT = [(0.3, 1.0), (0.5, 0.6), (0.6, 0.4), (0.7, 0.2), (0.8, 0.1), (0.8, 0.05)]
"""The rate and the damping at each layer of `wired-gram-schmidt`."""
N_SPARE = 4
"""Two slots that hide the answer from a linear reader, and two of plain noise."""


@dataclass(frozen=True)
class PlantedStep:
    """One layer of a program of the grammar, written apart from the code that searches for it."""

    query: str
    key: str
    norm: str
    rate_x: float
    rate_y: float
    damping: float = 0.0

    def __call__(self, p: Points) -> Points:
        query, key = (p.x if name == "x" else p.u for name in (self.query, self.key))
        norms = {
            "1": torch.ones_like(p.f),
            "uu": (p.u * p.u).sum(-1),
            "ux": (p.u * p.x).sum(-1).abs(),
        }
        a = p.sees * (query @ (key / (norms[self.norm] + self.damping)[..., None]).mT)
        return p.corrected(a, self.rate_y)._replace(u=p.u - self.rate_x * a @ p.u)


class Layer(nn.Module):
    """Writes each token's slots [x, u, answer, spare, memory, label] into the rotated stream.

    `blur` is the share of the answer that a linear reader cannot get: the answer's slot also holds
    the product of two others, which the next layer takes off again. `noise` is the share of the
    state that is lost for good. Both are fixed, chaotic functions of the token's own x.
    """

    def __init__(self, rotation: Tensor, n_dims: int, blur: float, noise: float, seed: int) -> None:
        super().__init__()
        self.n_dims, self.write = n_dims, nn.Parameter(rotation.clone())
        self.blur, self.noise = (blur / (1 - blur)) ** 0.5, noise**0.5
        shape = (n_dims, n_dims + 1 + N_SPARE)
        self.chaos: Tensor
        self.register_buffer("chaos", 5 * torch.randn(shape, generator=seeded(seed, "chaos")))

    def forward(self, p: Points, size: Float[Tensor, "point 1"], layout: Layout) -> Tensor:
        """Every token of a point gets its state, and a label goes where the layout puts it.

        `size` is the typical size of each point's answer.
        """
        draws = torch.sin(p.x @ self.chaos).mul_(2**0.5)
        in_u, in_answer, first, others = draws.split([self.n_dims, 1, 1, N_SPARE - 1], dim=-1)
        u = p.u.addcmul(in_u, p.u.norm(dim=-1, keepdim=True), value=self.noise / self.n_dims**0.5)
        first, memory = first * (self.blur * size), p.memory * (1 + self.noise * others[..., -1:])
        answer = p.f[..., None] + self.noise * size * in_answer + first * others[..., :1]
        written = torch.cat([p.x, u, answer, first, others, memory], dim=-1) @ self.write[:-1]
        n = p.y.shape[1]
        tokens = (
            layout.token_map(n).tokens[:-1] if layout.is_causal else layout.token_map(n - 1).tokens
        )
        labels = pad(p.y, (0, 1))[:, [-1 if t.label_of is None else t.label_of for t in tokens]]
        points = torch.tensor([token.point for token in tokens], device=p.y.device)
        return written.index_select(1, points).addcmul_(labels[..., None], self.write[-1])


@dataclass(frozen=True)
class Learner:
    """An algorithm to plant, with one step for each layer."""

    steps: Sequence[Step]
    task: Task
    memory: int = 0
    """The width of its `Points.memory`."""
    answer: Callable[[Tensor], Tensor] = torch.clone
    """Makes its answers from its last f."""
    rules: Sequence[str] = ()
    """The name of each step's rule, if they differ."""


class ProgramNet(nn.Module):
    """A causal model whose layer ℓ + 1 applies step ℓ to what it reads from layer ℓ."""

    def __init__(
        self, learner: Learner, n_points: int, layout: Layout, imperfect: bool, seed: int
    ) -> None:
        super().__init__()
        self.learner, self.layout, d = learner, layout, learner.task.n_dims
        width = 2 * d + 2 + N_SPARE + learner.memory
        rotation = torch.linalg.qr(torch.randn(width, width, generator=seeded(seed, "turn"))).Q
        self.read = nn.Parameter(rotation.T.clone())
        blurs = [0.0] + [0.1 / 2**step for step in range(len(learner.steps))]
        self.layers = nn.ModuleList(
            Layer(
                rotation, d, blur * imperfect, 0.002 * imperfect * (blur > 0), seed * 1000 + layer
            )
            for layer, blur in enumerate(blurs)
        )
        self.sizes: Tensor
        self.register_buffer("sizes", self._typical_sizes(n_points, seed))

    def _begun(self, x: Tensor, y: Tensor) -> Points:
        n = y.shape[1]
        sees = (
            torch.ones(n, n).tril(-1)
            if self.layout.is_causal
            else pad(torch.ones(n, n - 1), (0, 1))
        )
        return Points(
            x, y, sees.to(x), x, torch.zeros_like(y), y.new_zeros(*y.shape, self.learner.memory)
        )

    def _typical_sizes(self, n_points: int, seed: int) -> Tensor:
        """Returns [layer, point]: the root mean square of the answers on ordinary prompts."""
        prompts = self.learner.task.sample(256, n_points, seeded(seed, "sizes"))
        states = [self._begun(prompts.x, prompts.y)]
        for step in self.learner.steps:
            states.append(step(states[-1]))
        return torch.stack([state.f for state in states]).square().mean(1).sqrt()

    def answers(self, x: Tensor, y: Tensor) -> Tensor:
        points, sizes = self._begun(x, y), self.sizes[:, : y.shape[1], None]
        for layer, size, step in zip(self.layers, sizes, [None, *self.learner.steps], strict=True):
            points = self._read(
                layer(step(points) if step else points, size, self.layout), points.sees
            )
        return self.learner.answer(points.f)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.answers(x, y)

    def _read(self, resid: Tensor, sees: Tensor) -> Points:
        tokens, d = self.layout.token_map(len(sees) - 1), self.learner.task.n_dims
        slots = resid.index_select(1, torch.tensor(tokens.inputs, device=resid.device)) @ self.read
        x, u, rest, memory, _ = slots.split([d, d, 1 + N_SPARE, self.learner.memory, 1], dim=-1)
        y = pad((resid @ self.read[:, -1])[:, tokens.labels], (0, 1))
        return Points(x, y, sees, u, rest[..., 0] - rest[..., 1] * rest[..., 2], memory)


class ProgramEncoder(ProgramNet):
    """The same, with every point seeing every example."""

    def forward(self, x: Tensor, y: Tensor, query: Tensor) -> Tensor:  # type: ignore[override]
        return self.answers(torch.cat([x, query[:, None]], dim=1), pad(y, (0, 1)))[:, -1]


def plant(
    name: str,
    learner: Learner,
    n_points: int,
    layout: Layout = Layout.INTERLEAVED,
    imperfect: bool = True,
    seed: int = 0,
) -> Wrapped:
    """Returns a model that takes the learner's steps, one at each layer.

    An imperfect one leaves a tenth of its first f unreadable, and half as much at each later
    layer. Each of its layers also loses 0.2% of its state.
    """
    kind = ProgramNet if layout.is_causal else ProgramEncoder
    net = kind(learner, n_points, layout, imperfect, seed).requires_grad_(False)
    layers = [f"layers.{layer}" for layer in range(len(learner.steps) + 1)]
    return Wrapped(net, layers, name, learner.task, layout, n_points)


def wired_gram_schmidt(rotation: int = 0) -> Wrapped:
    """Layer t holds step t of a parallel Gram–Schmidt, whose damping falls with depth."""
    steps = [PlantedStep("u", "u", "uu", rate, rate, damping) for rate, damping in GRAM_SCHMIDT]
    learner = Learner(steps, Linear(n_dims=4))
    return plant("wired-gram-schmidt", learner, 13, imperfect=False, seed=rotation)
