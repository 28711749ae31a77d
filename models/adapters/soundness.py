"""What a wrapped net must be for its analyses to mean anything, checked by intervening."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.models.adapters.randomness import from_seed
from icl_lens.models.adapters.streams import Call
from icl_lens.models.inputs import last_answer
from icl_lens.models.interface import Model
from icl_lens.seeds import seeded

LEAK = 0.01
"""A layer is the whole stream if less than this share of the answer's variation bypasses it."""
N_QUERIES = 7
MANY_REPEATS = 20
"""This many passes of a random net will not all agree, even if it draws only one bit."""


def tolerance(calls: Iterable[Call]) -> float:
    """Returns the relative difference that rounding can explain."""
    return max(1e-3, *(8 * call.eps for call in calls))


class Trial:
    """A model with no hooks attached, on a few prompts."""

    def __init__(self, model: Model, x: Tensor, y: Tensor, rounding: float) -> None:
        self.model, self.x, self.y, self.rounding = model, x, y, rounding

    def check(self, shortest: int, generators: Sequence[str]) -> None:
        """Refuses a net whose work on a point depends on anything but the prompt up to that point.

        It answers from `shortest` examples on, and uses these libraries' global `generators`.
        """
        self._check_repeats(generators, MANY_REPEATS if generators else 1)
        try:
            self._check_batches()
            if self.model.layout.is_causal:
                self._check_causal(shortest, generators)
        except InputError:
            self._check_repeats(generators, MANY_REPEATS)  # randomness fails these checks too
            raise

    def _everything(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Returns the answers, followed by each layer's stream."""
        answers, cache = self.model.run_with_cache(x, y, names_filter=self.model.layer_hooks)
        return [answers, *(cache[name] for name in self.model.layer_hooks)]

    @cached_property
    def _whole(self) -> list[Tensor]:
        return self._everything(self.x, self.y)

    def _differ(self, before: Tensor, after: Tensor, n: int | None = None) -> bool:
        """Returns whether the first n columns differ by more than rounding.

        Early columns may hold only rounding errors, or be huge in a net that standardises. So a
        column's scale is the largest value from it on, and at least that of the second half.
        """
        sizes = before.nan_to_num(0, 0, 0).abs().transpose(0, 1).flatten(1).amax(1)
        sizes[-1] = sizes[len(sizes) // 2 :].max()
        scale = sizes.flip(0).cummax(0).values.flip(0)[:n].view(-1, *[1] * (before.ndim - 2))
        before, after = before[:, :n], after[:, :n]
        if before.shape != after.shape or not torch.equal(before.isfinite(), after.isfinite()):
            return True
        return bool(((before - after).abs() > self.rounding * scale).any())

    def _check_repeats(self, generators: Sequence[str], n_repeats: int) -> None:
        for seed in range(n_repeats):
            with from_seed(seed, "repeat"):
                again = self._everything(self.x, self.y)
            if any(map(self._differ, self._whole, again)):
                source = f"from the global generator of {' and '.join(generators)}"
                raise InputError(
                    f"{self.model.name} gives different results for the same prompt, even in "
                    "evaluation mode. It draws random numbers "
                    f"{source if generators else 'of its own, or keeps state between calls'}. "
                    "Seed them at the start of forward, with one draw for the whole batch, and "
                    "give functional dropout training=self.training."
                )

    def _check_batches(self) -> None:
        x, y, name, last = self.x, self.y, self.model.name, len(self.x) - 1

        def moved(rows: list[int], others: Iterable[Tensor]) -> bool:
            return any(map(self._differ, (part[rows] for part in self._whole), others))

        for row in (0, last):
            shift = torch.ones_like(y)
            shift[row] = 0
            others = self._everything(x + shift[..., None], y + shift)
            if moved([row], (part[[row]] for part in others)):
                raise InputError(
                    f"{name} mixes the prompts of a batch: its work on one changes with the "
                    "others. Look for a wrong `batch_first`, or statistics over the batch."
                )
        longer = [last, *range(last + 1)]
        has_moved = moved(longer, self._everything(x[longer], y[longer]))
        with suppress(InputError):  # a net that squeezes may raise on one prompt, and say so then
            has_moved |= moved([last], self._everything(x[[last]], y[[last]]))
        if has_moved:
            raise InputError(
                f"The work of {name} on a prompt changes with the size of the batch, or with the "
                "prompt's place in it. If it draws random numbers, draw one set for all prompts."
            )

    def _check_causal(self, shortest: int, generators: Sequence[str]) -> None:
        model, n = self.model, self.x.shape[1]
        for k in sorted({0, shortest, n // 2, n - 1}):
            x, y = self.x.clone(), self.y.clone()
            x[:, k + 1 :] += 1
            y[:, k:] += 1
            kept = k + 1 if k >= shortest else n
            stops = [k + 1] + [model.layout.up_to_query(k)] * (model.n_layers + 1)
            parts = self._everything(x[:, :kept], y[:, :kept])
            if any(map(self._differ, self._whole, parts, stops)):
                drawn = ", or draws random numbers that change with the prompt's length"
                raise InputError(
                    f"{model.name} is not causal in the {model.layout} layout: what it computes "
                    f"up to x{k + 1} changes with y{k + 1} or with later points. So it sees its "
                    "query's label, has another layout, lacks its mask, or standardises by the "
                    f"whole prompt{drawn if generators else ''}. An encoder needs causal=False."
                )

    def _changed(self, layer: int, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        hook = (self.model.layer_hooks[layer], lambda resid, hook: change(resid))
        with self.model.hooks(fwd_hooks=[hook]):
            return self._everything(self.x, self.y)

    def _answers(self, everything: Sequence[Tensor]) -> Tensor:
        """Returns the answers, without the points that the net cannot answer."""
        return everything[0][:, self._whole[0].isfinite().all(0)]

    def reach(self, layer: int) -> tuple[bool, list[bool]]:
        """Adds loud noise to a layer. Returns whether the answers move, and which layers do."""

        def drown(resid: Tensor) -> Tensor:
            noise = torch.randn(resid.shape, generator=torch.Generator().manual_seed(0))
            return resid + noise.to(resid) * (resid.abs().max() or 1)

        before, after = self._whole, self._changed(layer, drown)
        moved = [not torch.equal(a, b) for a, b in zip(before[1:], after[1:], strict=True)]
        return not torch.equal(self._answers(before), self._answers(after)), moved

    def is_whole(self, layer: int) -> bool:
        """Returns whether two prompts that exchange this layer also exchange their answers."""
        own = self._answers(self._whole)
        theirs = own.roll(1, dims=0)
        patched = self._answers(self._changed(layer, lambda resid: resid.roll(1, dims=0)))
        return bool((patched - theirs).norm() <= max(LEAK, self.rounding) * (own - theirs).norm())


def agree(own: Tensor, other: Tensor, rounding: float) -> bool:
    """Returns whether two ways of running a net give the same answers."""
    own, other = own.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return own.shape == other.shape and bool((own - other).norm() <= rounding * own.norm())


def shares_context(model: Model, at_once: Callable[..., Tensor], x: Tensor, y: Tensor) -> bool:
    """Returns whether `at_once(x, y, queries)` answers each query as the model does alone, and
    whatever the other queries are."""
    x, y, queries = x[:, :-1], y[:, :-1], x[:, -1:].repeat(1, N_QUERIES, 1)
    queries = queries + torch.arange(N_QUERIES).to(x)[:, None] * x.std() / N_QUERIES
    moved = torch.cat([queries[:, :1], -3 * queries[:, 1:]], dim=1)
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        together, alone = at_once(x, y, queries), Model.answer(model, x, y, queries)
        is_apart = agree(together[:, 0], at_once(x, y, moved)[:, 0], 1e-6)
        return is_apart and agree(alone, together, 1e-4)
    return False


def is_negated(model: Model, n_points: int) -> bool:
    """Returns whether its answers oppose the labels, as when a matrix is read with a wrong sign."""
    prompts = model.task.sample(64, n_points, seeded(0, "sign"))
    answers = last_answer(model, prompts.x, prompts.y).cpu()
    return bool(torch.cosine_similarity(answers, prompts.clean[:, -1], dim=0) < -0.6)


def layer_notes(
    unread: Sequence[str], partial: Sequence[str], summed: Sequence[str], gapped: Sequence[str]
) -> list[str]:
    """Returns a note for each kind of layer that a reader of the results should know about."""
    kinds = {
        "The answer does not depend on {}: noise there changes nothing. What a probe finds there "
        "is not used.": unread,
        "Only part of the stream passes through {}: with another prompt's values there, the net "
        "does not give that prompt's answer. Probes and swaps there miss the rest.": partial,
        "The first output of {} is only part of the stream, so the layer is read and patched as "
        "the sum of its parts.": summed,
        "The net keeps NaN or infinity at some places in {}. Hooks and probes read 0 there, and "
        "patches leave those places alone.": gapped,
    }
    return [
        words.format(", ".join(f"'{name}'" for name in dict.fromkeys(names)))
        for words, names in kinds.items()
        if names
    ]
