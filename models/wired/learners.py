"""A learner of every name that extraction can give, with random constants at which it is stable.

They are written from the algorithms' definitions, and share no code with the search for them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.models.wired.programs import Learner, PlantedStep, Points, Step
from icl_lens.tasks.functions.custom import Custom
from icl_lens.tasks.functions.linear import Linear, LinearClassification
from icl_lens.tasks.references.iterates import stable_step_size
from icl_lens.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class Draw:
    """The sizes of one planted model, and the source of its random choices."""

    n_dims: int
    k: int
    n_layers: int
    is_causal: bool
    generator: torch.Generator

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.generator))

    def choice(self, *options: T) -> T:
        return options[int(self.uniform(0, len(options)))]

    def falling(self, first: float, last: float) -> list[float]:
        """Returns a value for each layer, each about a fixed fraction of the one before."""
        ratios = (i / (self.n_layers - 1) for i in range(self.n_layers))
        return [first * (last / first) ** ratio * self.uniform(0.8, 1.25) for ratio in ratios]

    def rate(self, low: float, high: float) -> float:
        """Returns a multiple of the rate at which gradient descent is surely stable."""
        return self.uniform(low, high) * stable_step_size(self.k, self.n_dims)

    def each(self, make: Callable[[], Step]) -> list[Step]:
        return [make() for _ in range(self.n_layers)]

    @property
    def lines(self) -> Task:
        return Linear(n_dims=self.n_dims)

    @property
    def process(self) -> Task:
        return Custom(n_dims=self.n_dims - 2, function="rbf_process").bind(rbf_process)


def rbf_process(x: Tensor, generator: torch.Generator) -> Tensor:
    covariance = kernel(x, 1.5, 2) + 0.01 * torch.eye(x.shape[1])
    draws = torch.randn(*x.shape[:2], 1, generator=generator)
    labels: Tensor = (torch.linalg.cholesky(covariance) @ draws)[..., 0]
    return labels


def kernel(x: Tensor, length: float, power: int) -> Float[Tensor, "batch point point"]:
    """Returns a kernel of the distances or, if `power` is 0, of the products."""
    if not power:
        return torch.exp(x @ x.mT / (2 + length) ** 2)
    apart = (x[:, :, None] - x[:, None]).square().sum(-1).sqrt() / length
    return torch.exp(-(apart**power) / power)


def moments(p: Points) -> tuple[Float[Tensor, "batch point dim dim"], Tensor]:
    """Returns XᵀX and Xᵀy, of the examples that each point sees."""
    products = torch.einsum("ij,bjde->bide", p.sees, p.x[..., None] * p.x[..., None, :])
    return products, p.sees @ (p.x * p.y[..., None])


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(-1)


def _heavy_ball(p: Points, rate: float, momentum: float, power: int = 0) -> Points:
    """`power` is that of the number of examples, by which the gradient is divided."""
    count = p.sees.sum(1, keepdim=True).clamp(min=1)
    step = p.corrected(p.x @ p.x.mT / count**power, rate).f - p.f + momentum * p.memory[..., 0]
    return p._replace(f=p.f + step, memory=step[..., None])


def gd(draw: Draw) -> Learner:
    """Some also keep their last step, which nothing reads, and some of those divide by k."""
    if (kind := draw.choice("plain", "keeps", "divides")) == "plain":
        return Learner(
            draw.each(lambda: PlantedStep("x", "x", "1", 0, draw.rate(1, 2))), draw.lines
        )
    power = int(kind == "divides")
    steps = draw.each(
        lambda: partial(
            _heavy_ball, rate=draw.rate(1, 2) * (0.5 * draw.k) ** power, momentum=0, power=power
        )
    )
    return Learner(steps, draw.lines, 1)


def momentum(draw: Draw) -> Learner:
    def step() -> Step:
        return partial(_heavy_ball, rate=draw.rate(0.7, 1.4), momentum=draw.uniform(0.3, 0.7))

    return Learner(draw.each(step), draw.lines, 1)


def _whitening(draw: Draw, query: str = "u", key: str = "u") -> Step:
    rate_x = draw.rate(1, 2) if draw.is_causal else draw.rate(0.5, 1)
    return PlantedStep(query, key, "1", rate_x, draw.rate(1, 2))


def gd_plus_plus(draw: Draw) -> Learner:
    return Learner(draw.each(partial(_whitening, draw, *draw.choice("uu", "ux", "xu"))), draw.lines)


def gram_schmidt(draw: Draw) -> Learner:
    norm, unit = draw.choice("uu", "ux"), 0.5 if draw.is_causal else 0.25

    def step() -> Step:
        rates = unit * draw.uniform(0.5, 1), unit * draw.uniform(0.5, 1.2)
        return PlantedStep("u", "u", norm, *rates, draw.n_dims * draw.uniform(0.1, 0.4))

    return Learner(draw.each(step), draw.lines)


def logistic_gd(draw: Draw) -> Learner:
    def step(p: Points, rate: float) -> Points:
        gradient = p.sees @ (p.x * (p.y - p.f.tanh())[..., None])
        return p._replace(f=p.f + rate * (gradient * p.x).sum(-1))

    steps = draw.each(lambda: partial(step, rate=draw.rate(2, 5)))
    return Learner(steps, LinearClassification(n_dims=draw.n_dims), answer=torch.tanh)


def _kernel_step(draw: Draw, power: int = 2) -> Step:
    length, rate = draw.uniform(0.7, 1.4), draw.uniform(0.15, 0.3) * (1 + draw.is_causal)
    rate /= 1 if power else 4
    return lambda p: p.corrected(kernel(p.x, length, power), rate)


def kernel_gd(draw: Draw) -> Learner:
    return Learner(draw.each(partial(_kernel_step, draw, draw.choice(0, 1, 2))), draw.process)


def _shares(p: Points, length: float, power: int, damping: float) -> Tensor:
    weights = p.sees * kernel(p.x, length, power)
    return weights / (weights.sum(-1, keepdim=True) + damping + 1e-30)


def _softmax_step(draw: Draw, power: int = 2, damping: float = 0) -> Step:
    length, rate = draw.uniform(0.6, 1.2), draw.uniform(0.6, 1.3)
    return lambda p: p.corrected(_shares(p, length, power, damping), rate)


def softmax_gd(draw: Draw) -> Learner:
    kind = draw.choice(0, 1, 2), draw.choice(0, draw.uniform(0.1, 0.5))
    return Learner(draw.each(partial(_softmax_step, draw, *kind)), draw.process)


def smoother(draw: Draw) -> Learner:
    def step(p: Points, length: float, rate: float) -> Points:
        is_query = p.sees.sum(0) == 0
        return p._replace(f=p.f + is_query * rate * times(_shares(p, length, power, 0), p.y))

    power, lengths = draw.choice(1, 2), draw.falling(1.2, 0.4)
    steps = [partial(step, length=one, rate=draw.uniform(0.2, 0.4)) for one in lengths]
    return Learner(steps, draw.process)


def ridge(draw: Draw) -> Learner:
    """It keeps either w, or in every token λ(XᵀX + λI)⁻¹x."""

    def step(p: Points, penalty: float) -> Points:
        gram, xty = moments(p)
        inverse = torch.linalg.inv(gram + penalty * torch.eye(draw.n_dims).to(gram))
        w = times(inverse, xty)
        held = w if keeps_w else penalty * times(inverse, p.x)
        return p._replace(f=(w * p.x).sum(-1), memory=held)

    keeps_w, steps = (
        draw.choice(True, False),
        [partial(step, penalty=one) for one in draw.falling(15, 0.3)],
    )
    return Learner(steps, draw.lines, draw.n_dims)


def kernel_ridge(draw: Draw) -> Learner:
    def step(p: Points, penalty: float) -> Points:
        similar, f = kernel(p.x, length, power), torch.zeros_like(p.f)
        for n in set(counts := p.sees.sum(1).int().tolist()) - {0}:
            dual = torch.linalg.solve(similar[:, :n, :n] + penalty * torch.eye(n).to(f), p.y[:, :n])
            points = [i for i, count in enumerate(counts) if count == n]
            f[:, points] = times(similar[:, points, :n], dual)
        return p._replace(f=f)

    length, power = draw.uniform(1, 2), draw.choice(1, 2)
    return Learner([partial(step, penalty=one) for one in draw.falling(3, 0.05)], draw.process)


def batch_gd(draw: Draw) -> Learner:
    """Half of them descend the mean of the squared errors, and not their sum."""

    def step(p: Points, rate: float) -> Points:
        (gram, xty), count = moments(p), p.sees.sum(1, keepdim=True).clamp(min=1)
        scale = 0.4 * draw.k / count if averages else 1
        w = p.memory - rate * scale * (times(gram, p.memory) - xty)
        return p._replace(f=(w * p.x).sum(-1), memory=w)

    averages = draw.choice(True, False)
    return Learner(
        draw.each(lambda: partial(step, rate=draw.rate(1, 1.8))), draw.lines, draw.n_dims
    )


def newton(draw: Draw) -> Learner:
    def step(p: Points, start: float = 0) -> Points:
        (gram, xty), d = moments(p), draw.n_dims
        old = p.memory.unflatten(-1, (d, d))
        new = start * torch.eye(d).to(old).expand_as(old) if start else 2 * old - old @ gram @ old
        return p._replace(f=(times(new, xty) * p.x).sum(-1), memory=new.flatten(-2))

    steps: list[Step] = [partial(step, start=draw.rate(0.7, 1.2)), *[step] * (draw.n_layers - 1)]
    return Learner(steps, draw.lines, draw.n_dims**2)


def cg(draw: Draw) -> Learner:
    """It takes three steps, since more would all but solve a problem of so few dimensions."""

    def step(p: Points) -> Points:
        (gram, xty), (w, last) = moments(p), p.memory.chunk(2, dim=-1)
        gram = gram + penalty * torch.eye(draw.n_dims).to(gram)

        def along(a: Tensor, b: Tensor) -> Tensor:
            return (a * times(gram, b)).sum(-1, keepdim=True)

        gradient = xty - times(gram, w)
        direction = gradient - last * along(gradient, last) / (along(last, last) + 1e-9)
        size = (gradient * direction).sum(-1, keepdim=True) / (along(direction, direction) + 1e-9)
        w = w + size * direction
        return p._replace(f=(w * p.x).sum(-1), memory=torch.cat([w, direction], dim=-1))

    penalty = draw.uniform(0.1, 1)
    return Learner([step] * 3, draw.lines, 2 * draw.n_dims)


def whitening_then_gd(draw: Draw) -> Learner:
    plain = [PlantedStep("x", "x", "1", 0, draw.rate(1, 2)) for _ in range(2)]
    return Learner(
        [*(_whitening(draw) for _ in range(3)), *plain], draw.lines, rules=["gd++"] * 3 + ["gd"] * 2
    )


def softmax_then_kernel(draw: Draw) -> Learner:
    makers = (_softmax_step, _softmax_step, _kernel_step, _kernel_step)
    return Learner(
        [make(draw) for make in makers], draw.process, rules=["softmax-gd"] * 2 + ["kernel-gd"] * 2
    )


LEARNERS: dict[str, Callable[[Draw], Learner]] = {
    **{"gd": gd, "momentum": momentum, "gd++": gd_plus_plus, "gram-schmidt": gram_schmidt},
    **{"logistic-gd": logistic_gd, "kernel-gd": kernel_gd, "softmax-gd": softmax_gd},
    **{"smoother": smoother, "ridge": ridge, "kernel-ridge": kernel_ridge},
    **{"batch-gd": batch_gd, "newton": newton, "cg": cg},
}
MIXED = {"gd++ + gd": whitening_then_gd, "softmax-gd + kernel-gd": softmax_then_kernel}
"""Learners whose later layers take another rule than their first."""
CAUSAL_ONLY, ENCODER_ONLY = ("batch-gd", "newton"), ("smoother",)
"""In the other layouts, these have the answers of a rule of another name."""
