"""MLP probes, started from the linear solution and trained together as one batch.

The input is whitened and the hidden layer's output starts at zero, so training begins at the
linear probe and only has to learn what that misses. Validation prompts decide when to stop, and
whether the result beats the linear probe at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu

from icl_lens.probes.linear import Fit, LinearFitter, Problem, best_of, by_width
from icl_lens.probes.readout import Readout, pool, stack_weights
from icl_lens.probes.ridge import principal_axes

HIDDEN = 256
BATCH = 256
LEARNING_RATE = 0.01
POOLING_PACE = 5.0
"""How much faster the logits of s move than the weights."""
WHITENING_FLOOR = 0.2
"""Directions with less of the standardised variance than this are not scaled all the way up."""
AVERAGING = 0.05
"""The weights that are scored are a running average, which stands in for a decaying rate."""
STEPS_PER_CHECK, MAX_CHECKS, PATIENCE = 40, 20, 2
MIN_GAIN = 0.004
"""A probe stops once its validation R² gains less than this over `PATIENCE` checks."""
FAINT = 0.3
"""Below this R², the linear probe says little of where an MLP should look, so the start moves
toward even weights."""


@dataclass(frozen=True, eq=False)
class Start:
    problem: Problem
    linear: Fit
    movable: bool = True
    """Whether s is trained too, or stays where the linear probe has it."""


def fit_mlps(
    fitter: LinearFitter, starts: Sequence[Start], generator: torch.Generator
) -> list[Fit]:
    fits: dict[Start, Fit] = {}
    for group in by_width(starts, lambda start: start.problem.width):
        fits.update(zip(group, _Batch(fitter, group, generator).train(), strict=True))
    return [best_of([start.linear, fits[start]]) for start in starts]


class _Batch:
    """Each probe's parameters are one flat vector, so that finished probes simply drop out."""

    def __init__(self, fitter: LinearFitter, starts: list[Start], generator: torch.Generator):
        self.fitter, self.generator = fitter, generator
        self.problems = [start.problem for start in starts]
        s = stack_weights([self._first_weights(start) for start in starts])
        self.log_s, self.mean = s.log(), fitter.moments.mean[: s.shape[1]]
        self.width, d_model = self.problems[0].width, self.mean.shape[1]
        self.targets = torch.stack([p.standard for p in self.problems]) * self.width**0.5
        self.shapes = [(1, s.shape[1]), (d_model, HIDDEN), (1, HIDDEN), (HIDDEN, self.width)]
        self.shapes += [(d_model, self.width), (1, self.width)]
        whiteners, self.parameters = [], []
        heads, grams = fitter.heads(self.problems, s), fitter.moments.grams(s)
        w_in = torch.randn(d_model, HIDDEN, generator=generator).to(s) / d_model**0.5
        for problem, head, gram in zip(self.problems, heads, grams, strict=True):
            eigenvalues, axes = principal_axes(gram)
            whiteners.append(axes * (eigenvalues + WHITENING_FLOOR).rsqrt())
            weight = head.readout.weight * self.width**0.5 / problem.scale
            parts = [s.new_zeros(shape) for shape in self.shapes]
            parts[1], parts[4] = w_in, torch.linalg.solve(whiteners[-1], weight.double()).float()
            self.parameters.append(torch.cat([p.flatten() for p in parts]).requires_grad_())
        self.whiteners = torch.stack(whiteners).float()

    @staticmethod
    def _first_weights(start: Start) -> Tensor:
        s = start.linear.readout.position_weights
        if not start.movable:
            return s
        doubt = (1 - start.linear.validation_r2.float() / FAINT).clamp(0.02, 1)
        return s.lerp(torch.full_like(s, 1 / len(s)), doubt)

    def _unpack(self, flat: Tensor, rows: list[int]) -> list[Tensor]:
        """s, and the weights on raw activations."""
        parts = flat.split([a * b for a, b in self.shapes], dim=1)
        logits, w_in, b_in, w_out, weight, bias = (
            part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)
        )
        s = (self.log_s[rows] + POOLING_PACE * logits[:, 0]).softmax(1)
        whiten = self.whiteners[rows]
        return [s, whiten @ w_in, b_in, w_out, whiten @ weight, bias]

    def _loss(self, flat: Tensor, rows: list[int], centred: Tensor, prompts: slice) -> Tensor:
        s, w_in, b_in, w_out, weight, bias = self._unpack(flat, rows)
        z = pool(s, centred).contiguous()
        output = torch.baddbmm(bias, z, weight).baddbmm(gelu(torch.baddbmm(b_in, z, w_in)), w_out)
        errors: Tensor = output - self.targets[:, prompts][rows]
        return errors.square().mean((1, 2))

    def train(self) -> list[Fit]:
        split, stream = self.fitter.split, self.fitter.stream
        optimiser = torch.optim.Adam(self.parameters, LEARNING_RATE, betas=(0.9, 0.99), fused=True)
        best = torch.stack(self.parameters).detach()
        active, average = list(range(len(best))), best.clone()
        total = self.targets[:, split.validation].square().mean((1, 2))
        history = [1 - self._validate(best, active) / total]
        size = min(BATCH, split.n_fit)
        while active and len(history) <= MAX_CHECKS:
            # Prompts are independent, so a run of them from a random offset is a random batch.
            offsets = torch.randint(
                split.n_fit - size + 1, (STEPS_PER_CHECK,), generator=self.generator
            )
            running = average[active]
            for offset in offsets.tolist():
                prompts = slice(offset, offset + size)
                centred = stream[prompts][:, : len(self.mean)] - self.mean
                optimiser.zero_grad()
                with torch.enable_grad():
                    flat = torch.stack([self.parameters[i] for i in active])
                    torch.autograd.backward(self._loss(flat, active, centred, prompts).sum())
                optimiser.step()
                running.lerp_(flat.detach(), AVERAGING)
            average[active] = running
            r2 = history[-1].clone()
            r2[active] = 1 - self._validate(running, active) / total[active]
            best = torch.where((r2 > history[-1])[:, None], average, best)
            history.append(torch.fmax(r2, history[-1]))
            if len(history) > PATIENCE:
                gains = (history[-1] - history[-1 - PATIENCE]).tolist()
                active = [i for i in active if gains[i] > MIN_GAIN]
        return [self._fit(best, i, r2) for i, r2 in enumerate(history[-1])]

    def _validate(self, flat: Tensor, rows: list[int]) -> Tensor:
        return self._loss(flat, rows, self.fitter.validation, self.fitter.split.validation)

    def _fit(self, flat: Tensor, row: int, r2: Tensor) -> Fit:
        problem = self.problems[row]
        s, w_in, b_in, w_out, weight, bias = (p[0] for p in self._unpack(flat[[row]], [row]))
        scale = problem.scale / self.width**0.5
        linear = (weight * scale, bias[0] * scale + problem.mean)
        hidden = (w_in, b_in[0].clone(), w_out * scale)
        return Fit(Readout(s[: problem.n_positions], s @ self.mean, *linear, *hidden), r2)
