"""The one swap: copy a subspace from donor prompts at some tokens, and see how the answer moves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from icl_lens.analyses.causal.controls import Copier, Streams, SwapTable, Tokens
from icl_lens.analyses.causal.transfer import Answers, Pairs, bounded
from icl_lens.models.inputs import prompts_per_pass
from icl_lens.models.restarts import Pass, Restarts
from icl_lens.probes.subspace import Subspace
from icl_lens.progress import track
from icl_lens.stats.estimate import Estimate
from icl_lens.stats.significance import threshold
from icl_lens.storage.journal import Row
from icl_lens.tasks.prompts import Prompts, in_chunks

N_RANDOM_SUBSPACES = 16
N_SCREENED = 100
"""The pairs of a swap's first look."""

Score = Callable[[Pairs, Tensor], Estimate]
Variants = Callable[[Tokens, Streams], Iterator[Tensor]]


@dataclass(frozen=True)
class Swap:
    names: Row
    """The columns that say which swap its row is about."""
    tokens: Tokens
    subspace: Subspace
    decides: bool = True
    """Whether a verdict rests on it. If not, it gets only the first look."""


def random_axes(d_model: int, rank: int, generator: torch.Generator) -> Tensor:
    """Returns random orthonormal directions. A swap's control takes as many as it copies."""
    draws = torch.randn(N_RANDOM_SUBSPACES, d_model, rank, generator=generator)
    axes: Tensor = torch.linalg.qr(draws).Q
    return axes[:, None]


def swap(
    pairs: Pairs, swaps: list[Swap], table: SwapTable, axes: Tensor, score: Score = Pairs.transfer
) -> Iterator[Row]:
    """Yields each swap's row of `table`: its effect, its controls', and the whole stream's.

    `axes` come from `random_axes`, and `score` turns the changed answers into the effect.
    A swap gets more than the first few pairs only if it could still pass. It never passes on
    those alone, so looking twice adds no false finding. The chance that it loses a true one is
    held to ALPHA, over all of `swaps`.
    """
    by_tokens: dict[Tokens, list[Swap]] = {}
    for one in swaps:
        by_tokens.setdefault(one.tokens, []).append(one)

    def variants(tokens: Tokens, streams: Streams) -> Iterator[Tensor]:
        yield streams.donor
        for one in by_tokens[tokens]:
            copier = Copier(streams, one.subspace, axes, len(pairs))
            yield copier.copy(streams.donor, one.subspace.basis)
            yield from (control.tokens(copier) for control in table.controls)

    def rows_at(tokens: Tokens, answers: Tensor) -> Iterator[tuple[Swap, Row]]:
        prefixes = ["whole_", "", *(f"{control.name}_" for control in table.controls)]
        seen, whole = pairs.first(answers.shape[1]), answers[:1]
        each = answers[1:].split(1 + len(table.controls))
        for one, changed in zip(by_tokens[tokens], each, strict=True):
            effects = score(seen, torch.cat([whole, changed]))
            row = {"whole_move": seen.share_moved(whole[0]), **_lead(effects)}
            row |= {
                "matched_variance": float(one.subspace.matched_variance),
                "n_prompts": len(seen),
            }
            for prefix, effect in zip(prefixes, effects.columns("effect"), strict=True):
                row |= {prefix + column: value for column, value in effect.items()}
            yield one, row

    def is_open(tokens: Tokens, answers: Tensor) -> bool:
        z = threshold(sum(one.decides for one in swaps))
        is_at_stake = any(one.decides for one in by_tokens[tokens])
        rows = rows_at(tokens, answers) if is_at_stake else ()
        return any(one.decides and table.is_open(row, z) for one, row in rows)

    for found in screened(pairs, N_SCREENED, list(by_tokens), variants, is_open).items():
        for one, row in rows_at(*found):
            yield one.names | {name: row[name] for name in row if name in table.columns}


def _lead(effects: Estimate) -> Row:
    """Returns the paired gap between the swap, which is second, and its highest control."""
    highest = 2 + int(effects.value[2:].argmax())
    return effects.apply(lambda one: one[..., 1] - one[..., highest]).columns("gap", "gap_")[0]


def screened(
    pairs: Pairs,
    n_first: int,
    where: Sequence[Tokens],
    variants: Variants,
    is_open: Callable[[Tokens, Tensor], bool],
) -> dict[Tokens, Answers]:
    """Returns `intervene`'s answers for the first pairs, or for all where those leave it open."""
    n_first = min(n_first, len(pairs))
    answers = intervene(pairs, where, variants, slice(0, n_first))
    still_open = [at for at in where if n_first < len(pairs) and is_open(at, answers[at])]
    for at, more in intervene(pairs, still_open, variants, slice(n_first, len(pairs))).items():
        answers[at] = torch.cat([answers[at], more], dim=1)
    return answers


def intervene(
    pairs: Pairs, where: Sequence[Tokens], variants: Variants, some: slice
) -> dict[Tokens, Answers]:
    """Returns `some` receivers' answers, had each entry of `where` held each of its `variants`."""
    model, layers = pairs.model, sorted({layer for layer, _ in where})
    restarts = model.restarts

    def streams(prompts: Prompts, rows: slice) -> dict[int, Tensor]:
        found = restarts.residuals(prompts.x[rows], prompts.y[rows], layers)
        return dict(zip(layers, found, strict=True))

    def one_pass(rows: slice) -> list[Tensor]:
        run = restarts.record(pairs.receiver.x[rows], pairs.receiver.y[rows])
        donor, unrelated = (
            cache(partial(streams, p, rows)) for p in (pairs.donor, pairs.unrelated)
        )

        def changed(tokens: Tokens) -> Tensor:
            these = Streams(tokens, run.resid, donor, unrelated, rows)
            return _rerun(restarts, run, tokens, [v.to(these.own) for v in variants(tokens, these)])

        return restarts.each(changed, where)

    k = pairs.receiver.k
    passes = in_chunks(some, prompts_per_pass(len(model.token_map(k)))) if where else []
    by_pass = map(one_pass, track(passes, f"Intervening at k = {k}"))
    answers = dict(zip(where, zip(*by_pass, strict=True), strict=True))
    return {at: bounded(torch.cat(parts, dim=1), pairs.intact) for at, parts in answers.items()}


def _rerun(restarts: Restarts, run: Pass, tokens: Tokens, values: list[Tensor]) -> Tensor:
    layer, positions = tokens
    if len(positions) == 1:  # this is quicker, since what comes before the token is kept
        return restarts.rerun(run, layer, positions[0], torch.stack(values)[:, :, 0])
    index = torch.tensor(positions, device=run.x.device)
    streams = (run.resid[layer].index_copy(1, index, value) for value in values)
    return torch.stack([restarts.resume(run.x, run.y, layer, resid)[:, -1] for resid in streams])
