"""Restarting a stack of blocks from a layer, and from cached keys and values of earlier tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.models.inputs import chunks, with_query
from icl_lens.models.restarts import A, B, Pass, Resid, Restarts
from icl_lens.threads import most_workers, side_by_side

if TYPE_CHECKING:
    from icl_lens.models.decoder.stack import Stack

QUERIES_PER_PASS = 64


class CachedRestarts(Restarts):
    model: "Stack"

    def each(self, work: Callable[[A], B], items: Sequence[A]) -> list[B]:
        n_workers = max(1, min(len(items), most_workers(self.model.device)))
        return side_by_side((partial(work, item) for item in items), n_workers)

    def _embedded(self, tokens: Tensor, positions: Tensor | None = None) -> Resid:
        return self.model.embedded(tokens.to(self.model.mask), positions)

    def residuals(
        self, x: Tensor, y: Tensor, layers: Sequence[int], known: tuple[int, Resid] | None = None
    ) -> list[Resid]:
        first, resid = known or (0, self._embedded(self.model.layout.tokens(x, y)))
        mask = self.model.mask_for(resid.shape[1])
        found = {first: resid}
        for layer in range(first, max(layers)):
            resid, _ = self.model.blocks[layer](resid, mask)
            if layer + 1 in layers:
                found[layer + 1] = resid
        return [found[layer] for layer in layers]

    def watched(
        self, x: Tensor, y: Tensor, layers: Sequence[int], known: tuple[int, Resid] | None = None
    ) -> tuple[list[Resid], Tensor]:
        *found, last = self.residuals(x, y, [*layers, self.model.n_layers], known)
        return found, self.resume(x, y, self.model.n_layers, last)

    def record(self, x: Tensor, y: Tensor) -> Pass:
        length = len(self.model.token_map(x.shape[1] - 1))
        resid = [self._embedded(self.model.layout.tokens(x, y)[:, :length])]
        key_values = []
        for block in self.model.blocks:
            output, key_value = block(resid[-1], self.model.mask_for(length))
            resid.append(output)
            key_values.append(key_value)
        return Pass(x, y, resid, self.model.read_out(resid[-1][:, -1:])[:, 0], key_values)

    def rerun(self, run: Pass, layer: int, position: int, values: Tensor) -> Tensor:
        """Recomputes only what the patch can reach: later layers, from its position on."""
        if not self.model.layout.is_causal and position < run.resid[layer].shape[1] - 1:
            resid = run.resid[layer].repeat(len(values), 1, 1)
            resid[:, position] = values.flatten(0, 1)
            return self.resume(run.x, run.y, layer, resid).view(values.shape[:2])
        tails = run.resid[layer][:, None, position:].repeat(1, len(values), 1, 1)
        tails[:, :, 0] = values.transpose(0, 1)
        return self.model.read_out(self._continue(run, layer, position, tails)[-1]).T

    def resume(self, x: Tensor, y: Tensor, layer: int, resid: Resid) -> Tensor:
        known = layer, resid.to(self.model.mask)
        [last] = self.residuals(x, y, [self.model.n_layers], known)
        return self.model.read_out(last)[:, self.model.token_map(x.shape[1] - 1).answers]

    def _continue(
        self, run: Pass, layer: int, position: int, tails: Float[Tensor, "batch tail token d_model"]
    ) -> list[Float[Tensor, "batch tail d_model"]]:
        """Runs several endings side by side, from `layer` on, after `run`'s first tokens.

        Each tail sees the cached context and itself. Returns each tail's last token, by layer.
        """
        _, n_tails, length, _ = tails.shape
        rows = self.model.mask_for(position + length)[position:]
        own = torch.block_diag(*[rows[:, position : position + length].exp()] * n_tails).log()
        mask = torch.cat([rows[:, :position].repeat(n_tails, 1), own], dim=1)
        resid = [tails.flatten(1, 2)]
        for block, (k, v) in zip(self.model.blocks[layer:], run.key_values[layer:], strict=True):
            resid.append(block(resid[-1], mask, (k[:, :, :position], v[:, :, :position]))[0])
        return [tokens[:, length - 1 :: length] for tokens in resid]

    def answer(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        """Runs the context once, and answers all queries from its cached keys and values."""

        def answers(rows: slice) -> Tensor:
            groups = self._ask(x[rows], y[rows], queries[rows])
            return torch.cat([self.model.read_out(layers[-1]) for layers in groups], dim=1)

        n_context = self.model.token_map(x.shape[1]).query
        passes = chunks(len(x), max(n_context, min(queries.shape[1], QUERIES_PER_PASS)))
        return torch.cat(self.each(answers, passes))

    def at_queries(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        return torch.cat([torch.stack(layers) for layers in self._ask(x, y, queries)], dim=2)

    def _ask(self, x: Tensor, y: Tensor, queries: Tensor) -> Iterator[list[Tensor]]:
        """Yields the query tokens' stream by layer, for one group of queries at a time."""
        run = self.record(*with_query(x, y, queries[:, 0]))
        position = self.model.token_map(x.shape[1]).query
        for group in queries.split(QUERIES_PER_PASS, dim=1):
            # A query's token depends on no more than the point before it.
            last_x, last_y = (part[:, -1:].repeat_interleave(group.shape[1], 0) for part in (x, y))
            tokens = self.model.layout.tokens(*with_query(last_x, last_y, group.flatten(0, 1)))
            tokens = tokens[:, self.model.token_map(last_x.shape[1]).query]
            positions = torch.full(group.shape[1:2], position, device=self.model.device)
            resid = self._embedded(tokens.unflatten(0, group.shape[:2]), positions)
            yield self._continue(run, 0, position, resid[:, :, None])
