"""The heads of a user's net: its calls of attention between tokens, and their hook points."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformer_lens.hook_points import HookPoint

from icl_lens.models.adapters.attention import Asked
from icl_lens.models.decoder.blocks import is_watched
from icl_lens.models.heads import Component
from icl_lens.models.hooks import Hook
from icl_lens.tasks.layouts import Layout

Span = Literal["all", "examples", "query"]
"""The tokens that attend, or that are attended to."""
Place = tuple[int, int]
"""A block, and which of its calls of attention is meant, from 0."""
Overhear = Callable[[Tensor, Tensor, Sequence[Hook]], dict[Place, Asked]]
"""Runs the net on x and y with some hooks, and returns its calls of attention."""
POINTS = ("hook_attn_scores", "hook_pattern", "hook_z")


@dataclass(frozen=True)
class Attention:
    """One call of attention between tokens. Its hook points cover all tokens, and are blank for
    those that take no part.

    Where each cell of a token attends apart, a head's scores and pattern are the mean over cells,
    and a hook that changes one of their entries sets it in every cell.
    """

    prefix: str
    rows: Span
    sources: Span
    n_heads: int

    @property
    def hooks(self) -> list[str]:
        return [f"{self.prefix}.{point}" for point in POINTS]

    def hooked(self, asked: Asked, points: Mapping[str, HookPoint], batch: int, n: int) -> Tensor:
        """Returns the call's output, once its hook points have had their say. The stream has n
        positions up to the query."""
        on_scores, on_pattern, on_z = (points[name] for name in self.hooks)
        rows, sources = _margins(self.rows, n), _margins(self.sources, n)

        def through(point: HookPoint, own: Tensor, blank: float) -> Tensor:
            cells = _by_cell(own, batch)
            shown = _cut(point(pad(cells.mean(1), sources + rows, value=blank)), rows, sources)
            if cells.shape[1] > 1:
                shown = cells.where((shown == cells.mean(1))[:, None], shown[:, None])
            return shown.reshape(own.shape)

        if is_watched(on_scores, on_pattern):
            scores = through(on_scores, asked.scores(), -math.inf)
            is_empty = scores.isneginf().all(-1, keepdim=True)
            pattern = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
            z = through(on_pattern, pattern, 0) @ asked.for_each_head(asked.value).to(pattern)
        else:
            z = asked.output()
        cells = _by_cell(z.to(torch.promote_types(z.dtype, torch.float32)), batch)
        by_head = cells.permute(0, 2, 3, 1, 4)
        shown = on_z(pad(by_head.flatten(3), (0, 0, *rows)).transpose(1, 2)).transpose(1, 2)
        cells = _cut(shown, rows, (0, 0)).reshape(by_head.shape).permute(0, 3, 1, 2, 4)
        return cells.reshape(z.shape).to(asked.query.dtype).contiguous()


def _margins(span: Span, n: int) -> tuple[int, int]:
    """Returns how many of the stream's positions come before and after these tokens."""
    return {"all": (0, 0), "examples": (0, 1), "query": (n - 1, 0)}[span]


def _cut(values: Tensor, rows: tuple[int, int], columns: tuple[int, int]) -> Tensor:
    return values[..., rows[0] : -rows[1] or None, columns[0] : -columns[1] or None]


def _by_cell(values: Tensor, batch: int) -> Tensor:
    """Returns [batch, cell, head, row, column]. With three axes, the first has the heads too."""
    n_heads = values.shape[-3] if values.ndim > 3 else len(values) // batch
    return values.reshape(batch, -1, n_heads, *values.shape[-2:])


def components_of(found: Mapping[Place, Attention]) -> Iterator[Component]:
    """Numbers the heads of a block in the order in which they run."""
    for (block, call), one in found.items():
        earlier = (other for (b, c), other in found.items() if b == block and c < call)
        first = sum(other.n_heads for other in earlier)
        for index in range(one.n_heads):
            yield Component(block, first + index, one.prefix.rpartition(".")[2], first)


def find_attention(
    overhear: Overhear, layers: Sequence[str], layout: Layout, x: Tensor, y: Tensor
) -> tuple[dict[Place, Attention], int]:
    """Returns the calls that are shown to be between tokens, and how many others the blocks make.

    Such a call has the length of the tokens on prompts of two lengths. And when one token of one
    prompt is changed, it is that token's query, key and value that change the most.
    """
    heard, n = overhear(x, y, ()), layout.up_to_query(x.shape[1] - 1)
    fewer = overhear(x[:, :-1], y[:, :-1], ()) if x.shape[1] > 2 else {}
    found: dict[Place, Attention] = {}
    changed: dict[tuple[int, int], dict[Place, Asked]] = {}
    for place, asked in heard.items():
        block, spans = place[0], _spans(asked, layout, x.shape)
        shorter = (len(x), x.shape[1] - 1)
        if spans is None or (fewer and spans != _spans(fewer.get(place), layout, shorter)):
            continue
        positions = sorted({0, max(0, n - 2), n - 1})
        for at in (at for at in product([block], positions) if at not in changed):
            changed[at] = overhear(x, y, [(layers[block], _exchanging(at[1]))])
        if all(_follows(asked, changed[block, p][place], spans, p, n, len(x)) for p in positions):
            n_before = sum(other == block for other, _ in found)
            prefix = f"blocks.{block}.attn{n_before + 1 if n_before else ''}"
            found[place] = Attention(prefix, *spans, _by_cell(asked.query, len(x)).shape[2])
    return found, len(heard) - len(found)


def _spans(asked: Asked | None, layout: Layout, shape: Sequence[int]) -> tuple[Span, Span] | None:
    if (
        asked is None
        or asked.query.ndim < 3
        or asked.query.is_nested
        or len(asked.query) % shape[0]
    ):
        return None
    n = layout.up_to_query(shape[1] - 1)
    by_length: dict[int, Span] = {} if layout.is_causal else {1: "query", n - 1: "examples"}
    by_length |= {n: "all", layout.length(shape[1]): "all"}
    rows, sources = (by_length.get(one.shape[-2]) for one in (asked.query, asked.key))
    return (rows, sources) if rows and sources and sources != "query" else None


def _exchanging(position: int) -> Callable[..., Tensor]:
    """Returns a hook that gives the second prompt the first one's token."""

    def hook_function(resid: Tensor, hook: Any) -> Tensor:
        resid = resid.clone()
        resid[1, position] = resid[0, position]
        return resid

    return hook_function


def _follows(
    before: Asked, after: Asked, spans: tuple[Span, Span], position: int, n: int, batch: int
) -> bool:
    """Returns whether the exchange at `position` shows at that token of the second prompt."""

    def parts(one: Asked) -> tuple[Tensor, Tensor]:
        return one.query, torch.cat([one.for_each_head(one.key), one.for_each_head(one.value)], -1)

    for span, old, new in zip(spans, parts(before), parts(after), strict=True):
        moves = _by_cell((new - old).double().nan_to_num(0), batch).square().sum((1, 2, 4))
        own, must_move = position - _margins(span, n)[0], old is not before.query
        is_checked = 0 <= own < moves.shape[1] and (must_move or moves.any())
        if is_checked and not moves[1, own] == moves.max() > 0:
            return False
    return True
