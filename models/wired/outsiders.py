"""Learners that no program of the grammar describes, though most are one change away from one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from icl_lens.models.wired.learners import Draw, moments, times
from icl_lens.models.wired.programs import Learner, Points, Step


def _mean(p: Points, weights: Tensor, rate: float) -> Points:
    return p.corrected(weights / p.sees.sum(1, keepdim=True).clamp(min=1), rate)


def _gradient(p: Points, r: Tensor) -> Tensor:
    """The mean of rⱼxⱼ over the examples that each point sees."""
    return p.sees @ (r[..., None] * p.x) / p.sees.sum(1, keepdim=True).clamp(min=1)


def _along(p: Points, direction: Tensor) -> Points:
    return p._replace(f=p.f + (p.x * direction).sum(-1))


def _largest(values: Tensor) -> Tensor:
    return (values == values.amax(-1, keepdim=True)).to(values)


def _squared_distances(p: Points) -> Tensor:
    return (p.x[:, :, None] - p.x[:, None]).square().sum(-1)


def sign_votes(p: Points) -> Points:
    return _mean(p, (p.x @ p.x.mT).sign(), 0.5)


def sign_residuals(p: Points) -> Points:
    return _along(p, _gradient(p, p.r.sign()) / 2)


def sign_gradient(p: Points) -> Points:
    return _along(p, _gradient(p, p.r).sign() / 4)


def nearest_neighbour(p: Points) -> Points:
    return p.corrected(_largest(p.sees / (1 + _squared_distances(p))), 0.5)


def cubic_kernel(p: Points) -> Points:
    directions = normalize(p.x, dim=-1)
    return p.corrected((directions @ directions.mT) ** 3, 1 / 3)


def recent_examples(p: Points) -> Points:
    are_last = p.sees.flip(1).cumsum(1).flip(1) <= 2
    return p.corrected(are_last * (p.x @ p.x.mT) / (p.x.square().sum(-1) + 1)[:, None], 0.5)


def half_the_coordinates(p: Points) -> Points:
    return _mean(p, p.x[..., ::2] @ p.x[..., ::2].mT, 1 / 3)


def matching_pursuit(p: Points) -> Points:
    gradient = _gradient(p, p.r)
    return _along(p, gradient * _largest(gradient.abs()) / 3)


def relu_attention(p: Points) -> Points:
    return _mean(p, (p.x @ p.x.mT).relu(), 0.5)


def clipped_residuals(p: Points) -> Points:
    return _along(p, _gradient(p, p.r.clamp(-1, 1)) / 2)


def cauchy_kernel(p: Points) -> Points:
    return p.corrected(1 / (1 + _squared_distances(p)), 0.4)


def weight_decay(p: Points) -> Points:
    after = p.corrected(p.x @ p.x.mT, 0.04)
    return after._replace(f=after.f - 0.3 * p.f)


def nesterov(p: Points) -> Points:
    ahead = p._replace(f=p.f + 0.6 * p.memory[..., 0]).corrected(p.x @ p.x.mT, 0.03)
    return ahead._replace(memory=(ahead.f - p.f)[..., None].expand_as(p.memory))


def line_search(p: Points) -> Points:
    """Steepest descent on w, as far as lowers the error most."""
    (gram, xty), w = moments(p), p.memory
    gradient = xty - times(gram, w)
    size = gradient.square().sum(-1) / ((gradient * times(gram, gradient)).sum(-1) + 1e-9)
    w = w + size[..., None] * gradient
    return p._replace(f=(w * p.x).sum(-1), memory=w)


def jacobi(p: Points) -> Points:
    """Gradient descent on w, with each coordinate divided by its own entry of XᵀX."""
    (gram, xty), w = moments(p), p.memory
    w = w + 0.5 * (xty - times(gram, w)) / (gram.diagonal(dim1=-2, dim2=-1) + 1)
    return p._replace(f=(w * p.x).sum(-1), memory=w)


def iterated_ridge(p: Points) -> Points:
    """Each layer adds the ridge regression of what the last w leaves. It is near ridge afresh."""
    (gram, xty), w = moments(p), p.memory
    w = w + torch.linalg.solve(gram + 6 * torch.eye(w.shape[2]).to(w), xty - times(gram, w))
    return p._replace(f=(w * p.x).sum(-1), memory=w)


@dataclass(frozen=True)
class Outsider:
    step: Step
    kin: tuple[str, ...] = ()
    """The names of which it is a variant, so that they would not mislead. Any other is wrong."""

    def __call__(self, draw: Draw) -> Learner:
        return Learner([self.step] * draw.n_layers, draw.lines, draw.n_dims)


OUTSIDERS = {
    "sign-votes": Outsider(sign_votes),
    "sign-residuals": Outsider(sign_residuals),
    "sign-gradient": Outsider(sign_gradient),
    "nearest-neighbour": Outsider(nearest_neighbour, ("softmax-gd",)),
    "cubic-kernel": Outsider(cubic_kernel),
    "recent-examples": Outsider(recent_examples),
    "half-the-coordinates": Outsider(half_the_coordinates),
    "matching-pursuit": Outsider(matching_pursuit),
    "relu-attention": Outsider(relu_attention),
    "clipped-residuals": Outsider(clipped_residuals),
    "cauchy-kernel": Outsider(cauchy_kernel, ("kernel-gd",)),
    "weight-decay": Outsider(weight_decay, ("gd",)),
    "nesterov": Outsider(nesterov, ("momentum",)),
    "line-search": Outsider(line_search),
    "jacobi": Outsider(jacobi),
    "iterated-ridge": Outsider(iterated_ridge),
}
