"""MLP probes, started from the linear solution and trained together as one batch.

The input is whitened and the hidden layer's output starts at zero, so training begins at the
linear probe and only has to learn what that misses. Validation prompts decide when to stop, and
whether the result beats the linear probe at all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import gelu
from torch.optim.adam import adam

from icl_lens.probes.fit.linear import Fit, LinearFitter, Problem, batches, best_of
from icl_lens.probes.fit.readout import Readout, pool, stack_weights
from icl_lens.probes.fit.ridge import principal_axes
from icl_lens.tasks.prompts import in_chunks
from icl_lens.threads import stop_if_asked

HIDDEN = 256
BATCH = 256
ADAM: dict[str, Any] = {"lr": 0.01, "beta1": 0.8, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.0}
ADAM |= {"amsgrad": False, "maximize": False}
POOLING_PACE = 10.0
"""How much faster the logits of s move than the weights."""
POOLING_EVERY = 4
"""s moves only once in so many steps, since its gradient costs as much as all the others."""
POOLING_WAITS = 40
"""Steps before s moves. Otherwise it can settle on a weak linear signal before the hidden layer
has noticed a stronger one at another token."""
WHITENING_FLOOR = 0.2
"""Directions with less of the standardised variance than this are not scaled all the way up."""
AVERAGING = 0.05
"""The weights that are scored are a running average, which stands in for a decaying rate."""
STEPS_PER_CHECK, MAX_CHECKS, PATIENCE = 40, 20, 2
MIN_GAIN, SHARE_OF_GAIN = 0.004, 0.15
"""A probe stops once its validation R² gains, over `PATIENCE` checks, less than `MIN_GAIN` plus
this share of all that it has gained, times what it leaves unexplained."""
FAINT = 0.3
"""Below this R², the linear probe says little of where an MLP should look, so s starts even."""


@dataclass(frozen=True, eq=False)
class Start:
    problem: Problem
    linear: Fit
    movable: bool = True
    """Whether s is trained too, or stays on the linear probe's single token."""

    @property
    def pools(self) -> bool:
        return self.movable and self.problem.n_positions > 1


def fit_mlps(fitter: LinearFitter, starts: list[Start], generator: torch.Generator) -> list[Fit]:
    fits: dict[Start, Fit] = {}
    for group in batches(starts, lambda start: (start.problem.width, start.pools)):
        fits.update(zip(group, _Batch(fitter, group, generator).train(), strict=True))
    return [best_of([start.linear, fits[start]]) for start in starts]


class _Weights(NamedTuple):
    """The parameters of several probes, on whitened activations. Each is [probe, out, in]."""

    w_in: Tensor
    b_in: Tensor
    w_out: Tensor
    linear: Tensor
    bias: Tensor
    logits: Tensor

    def of(self, rows: Tensor) -> Self:
        return type(self)(*(part[rows] for part in self))


class _Fixed(NamedTuple):
    """What each of several probes keeps while it is trained."""

    log_s: Float[Tensor, "probe position"]
    whitener: Float[Tensor, "probe d_model d_model"]
    targets: Float[Tensor, "probe output batch"]

    def of(self, rows: Tensor) -> Self:
        return type(self)(*(part[rows] for part in self))

    def s(self, weights: _Weights) -> Float[Tensor, "probe position"]:
        return (self.log_s + POOLING_PACE * weights.logits).softmax(1)


class _Batch:
    """Probes that take the same prompts at each step. Those that have finished drop out.

    Gradients are written out, since that is quicker than autograd on such small products. Prompts
    run along the last axis, since thin products are slow.
    """

    def __init__(self, fitter: LinearFitter, starts: list[Start], generator: torch.Generator):
        self.fitter, self.generator, self.pools = fitter, generator, starts[0].pools
        self.problems = [start.problem for start in starts]
        s = stack_weights([self._first_weights(start) for start in starts])
        self.mean, self.width = fitter.moments.mean[: s.shape[1]], self.problems[0].width
        grams = fitter.grams(s) if self.pools else fitter.moments.gram[s.argmax(1)]
        whiteners, linears = [], []
        for problem, start, gram in zip(
            self.problems, fitter.on_poolings(self.problems, s, grams), grams, strict=True
        ):
            eigenvalues, axes = principal_axes(gram)
            whiteners.append(axes * (eigenvalues + WHITENING_FLOOR).rsqrt())
            weight = start.readout.weight * self.width**0.5 / problem.scale
            linears.append(torch.linalg.solve(whiteners[-1], weight.double()).T)
        targets = torch.stack([p.standard.T for p in self.problems]) * self.width**0.5
        self.fixed = _Fixed(s.log(), torch.stack(whiteners).float().mT.contiguous(), targets)
        n, d_model = len(s), self.mean.shape[1]
        w_in = torch.randn(HIDDEN, d_model, generator=generator).to(s) / d_model**0.5
        self.first = _Weights(
            w_in.repeat(n, 1, 1),
            s.new_zeros(n, HIDDEN, 1),
            s.new_zeros(n, self.width, HIDDEN),
            torch.stack(linears).float(),
            s.new_zeros(n, self.width, 1),
            torch.zeros_like(s),
        )

    @staticmethod
    def _first_weights(start: Start) -> Tensor:
        s = start.linear.readout.position_weights
        if not start.movable:
            return s
        doubt = torch.where(start.linear.validation_r2 < FAINT, 1, 0.02)
        return s.lerp(torch.full_like(s, 1 / len(s)), doubt)

    def _forward(
        self, weights: _Weights, fixed: _Fixed, prompts: slice
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Returns the errors, the hidden layer after and before its GELU, the whitened input and
        the prompts' activations."""
        resid, s = self.fitter.stream[prompts][:, : len(self.mean)], fixed.s(weights)
        pooled = pool(s, resid) if self.pools else resid[:, s.argmax(1)].transpose(0, 1)
        z = fixed.whitener @ pooled.sub_((s @ self.mean)[:, None]).mT
        before = torch.baddbmm(weights.b_in, weights.w_in, z)
        hidden = gelu(before)
        errors = torch.baddbmm(weights.bias - fixed.targets[..., prompts], weights.linear, z)
        return errors.baddbmm_(weights.w_out, hidden), hidden, before, z, resid

    def _gradient(
        self, weights: _Weights, fixed: _Fixed, prompts: slice, moves_s: bool
    ) -> list[Tensor]:
        """Returns the gradient of the mean squared error, in the order of `weights`. That of the
        logits comes last, and only if `moves_s`."""
        errors, hidden, before, z, resid = self._forward(weights, fixed, prompts)
        errors *= 2 / errors[0].numel()
        inner = torch.ops.aten.gelu_backward(weights.w_out.mT @ errors, before)
        first = [inner @ z.mT, inner.sum(2, True)]
        last = [errors @ hidden.mT, errors @ z.mT, errors.sum(2, True)]
        if not moves_s:
            return first + last
        pull = (inner.mT @ weights.w_in).baddbmm_(errors.mT, weights.linear) @ fixed.whitener
        slopes = (pull.transpose(0, 1) @ resid.mT).sum(0) - pull.sum(1) @ self.mean.T
        s = fixed.s(weights)
        return [*first, *last, POOLING_PACE * s * (slopes - (s * slopes).sum(1, keepdim=True))]

    def train(self) -> list[Fit]:
        best, fixed = self.first, self.fixed
        rows = torch.arange(len(self.problems), device=self.mean.device)
        at_rest = _Weights(*map(torch.zeros_like, best))
        state = [one.of(rows) for one in (best, best, at_rest, at_rest)]
        history = [self._validate(best, fixed)]
        while len(rows) and len(history) <= MAX_CHECKS:
            average = self._advance(state, fixed, (len(history) - 1) * STEPS_PER_CHECK)
            r2 = history[-1].index_copy(0, rows, self._validate(average, fixed))
            is_better = (r2 > history[-1])[rows]
            for kept, new in zip(best, average, strict=True):
                kept[rows[is_better]] = new[is_better]
            history.append(torch.fmax(r2, history[-1]))
            if len(history) > PATIENCE:
                lately, in_all = ((history[-1] - history[i])[rows] for i in (-1 - PATIENCE, 0))
                gaining = lately > MIN_GAIN + SHARE_OF_GAIN * in_all * (1 - history[-1][rows])
                rows, fixed = rows[gaining], fixed.of(gaining)
                state = [one.of(gaining) for one in state]
        return [self._fit(best, i, r2) for i, r2 in enumerate(history[-1])]

    def _advance(self, state: list[_Weights], fixed: _Fixed, done: int) -> _Weights:
        """Trains until the next check, in place, and returns the averaged parameters."""
        weights, average, momentum, variance = state
        n_fit, size = self.fitter.split.n_fit, min(BATCH, self.fitter.split.n_fit)
        n_moves = max(0, done - POOLING_WAITS) // POOLING_EVERY
        counts = [self.mean.new_tensor(n) for n in [done] * (len(weights) - 1) + [n_moves]]
        # Prompts are independent, so a run of them from a random offset is a random batch.
        offsets = torch.randint(n_fit - size + 1, (STEPS_PER_CHECK,), generator=self.generator)
        for step, offset in enumerate(offsets.tolist(), start=done):
            stop_if_asked()
            moves_s = self.pools and step >= POOLING_WAITS and step % POOLING_EVERY == 0
            gradient = self._gradient(weights, fixed, slice(offset, offset + size), moves_s)
            moving = (list(one[: len(gradient)]) for one in (weights, momentum, variance, counts))
            values, momenta, variances, steps = moving
            adam(values, gradient, momenta, variances, [], steps, fused=True, **ADAM)
            for mean, now in zip(average, weights, strict=True):
                mean.lerp_(now, AVERAGING)
        return average

    def _validate(self, weights: _Weights, fixed: _Fixed) -> Float[Tensor, " probe"]:
        """Returns R² on the validation prompts."""
        validation = self.fitter.split.validation
        parts = (self._forward(weights, fixed, rows)[0] for rows in in_chunks(validation, BATCH))
        left = torch.stack([errors.square().sum((1, 2)) for errors in parts]).sum(0)
        return 1 - left / fixed.targets[..., validation].square().sum((1, 2))

    def _fit(self, weights: _Weights, row: int, r2: Tensor) -> Fit:
        problem, s = self.problems[row], self.fixed.s(weights)[row]
        w_in, b_in, w_out, weight, bias, _ = (part[row].to(problem.values) for part in weights)
        whiten = self.fixed.whitener[row].T.to(problem.values)
        scale = problem.scale / self.width**0.5
        linear = (whiten @ weight.T * scale, bias[:, 0] * scale + problem.mean)
        hidden = (whiten @ w_in.T, b_in[:, 0].clone(), w_out.T.contiguous() * scale)
        return Fit(Readout(s[: problem.n_positions].clone(), s @ self.mean, *linear, *hidden), r2)
