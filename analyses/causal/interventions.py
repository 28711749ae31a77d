"""The rows of `interventions.csv`: swapping and erasing targets, and patching whole tokens."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from icl_lens.analyses.causal.controls import Streams, SwapTable, Tokens
from icl_lens.analyses.causal.sites import Fitted, Site
from icl_lens.analyses.causal.swap import N_SCREENED, Swap, intervene, random_axes, screened, swap
from icl_lens.analyses.causal.transfer import Pairs
from icl_lens.models.interface import Model
from icl_lens.probes.plan import Plan
from icl_lens.seeds import seeded
from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Piece, Row

N_SWAPPED, N_PATCHED, N_FIRST_PATCHED = 800, 160, 50
FAINT = 0.05
"""A patch gets no more pairs once the interval of its transfer lies within this of 0."""
LONG, SAMPLED = 90, 16
"""In a prompt of more than `LONG` tokens, only about `SAMPLED` of them are patched."""

INTERVENTIONS = SwapTable(
    "interventions",
    "What happens when the model is interfered with",
    "model* kind* target* site* layer* k* token* effect low high "
    "random_effect random_low random_high read_layer* "
    "matched_effect? matched_low? matched_high? matched_variance? donor? settles_answer?",
    kind=Column("text", "The [kind of intervention](method.md#other-interventions)"),
    target=Column("text", "What is swapped, erased or read afterwards; `all` is a whole vector"),
    read_layer=Column("whole or blank", "For an ablation, the layer where the target is read"),
    donor=Column("text", "What a swap's donor has of its own: `labels`, or `inputs` too"),
    settles_answer=Column(
        "flag or blank",
        "Whether the swapped target is known to bring the donor's answer, where it is used. If "
        "not, as for a hidden value or a user's own target, a swap that fails is no test",
    ),
)


def swap_and_erase(model: Model, fitted: Fitted, plan: Plan, k: int) -> Piece:
    """Returns each swap's transfer, and each erasure's added error, at the sites of one k.

    Other labels cannot change a target that depends on X alone, so its donor has other inputs too.
    """
    generator, sites = seeded(plan.seed, "swap", k), [one for one in fitted.sites if one.k == k]
    n_pairs = N_SWAPPED if any(site.holds for site in sites) else N_SCREENED
    pairs = Pairs.draw(model, n_pairs, k, generator, same_query=False)
    axes = random_axes(model.d_model, model.d_model, generator)
    of_inputs = [one.name for one in plan.targets if not one.reach(fitted.prompts, k).n_labels]
    of_labels = [one.name for one in plan.targets if one.name not in of_inputs]
    settles = {one.name: one.settles_answer for one in plan.targets}

    def swapped(pairs: Pairs, donor: str, names: Sequence[str]) -> Iterator[Row]:
        swaps = [
            Swap(
                _row(model, "swap", n, site), site.tokens, fitted.subspace(site, n), n in site.holds
            )
            for site in sites
            for n in names
        ]
        for row in swap(pairs, swaps, INTERVENTIONS, axes):
            yield {**row, "donor": donor, "settles_answer": settles[row["target"]]}

    rows = list(swapped(pairs, "labels", of_labels))
    if of_inputs:
        rows += swapped(pairs.with_other_inputs(generator), "inputs", of_inputs)
    return INTERVENTIONS.piece([*_whole_swaps(rows), *rows, *_erasures(pairs, fitted, sites)])


def _row(model: Model, kind: str, target: str, site: Site) -> Row:
    place = {"site": model.layer_hooks[site.layer], "layer": site.layer, "k": site.k}
    return {"kind": kind, "target": target, **place, "token": site.name}


def _whole_swaps(swaps: Sequence[Row]) -> list[Row]:
    """Returns the whole stream's transfer at each site, as a row of its own."""
    rows: dict[tuple[int, str], Row] = {}
    for one in swaps:
        row = {name: one[name] for name in ("site", "layer", "k", "token", "donor", "n_prompts")}
        row |= {name: one[f"whole_{name}"] for name in ("effect", "low", "high")}
        rows.setdefault((one["layer"], one["token"]), row)
    return [{"kind": "whole_swap", "target": "all", **row} for row in rows.values()]


def _erasures(pairs: Pairs, fitted: Fitted, sites: Sequence[Site]) -> Iterator[Row]:
    """Erases each target only from the tokens that hold it.

    Anywhere else its eraser removes chance directions, as the control's does. The two would then
    differ by luck, and by far more than their intervals.
    """
    holding = {site.tokens: site for site in sites if site.holds}

    def erased(tokens: Tokens, streams: Streams) -> Iterator[Tensor]:
        for name in holding[tokens].holds:
            yield from fitted.erased(streams.own, holding[tokens], name)

    for tokens, answers in intervene(pairs, list(holding), erased, slice(0, len(pairs))).items():
        for name, both in zip(holding[tokens].holds, answers.split(2), strict=True):
            effect, control = pairs.added_error(both).columns("effect")
            row = _row(pairs.model, "erasure", name, holding[tokens]) | effect
            row["n_prompts"] = len(pairs)
            yield row | {f"random_{column}": value for column, value in control.items()}


def patch_everywhere(model: Model, k: int, seed: int) -> Piece:
    """Returns the transfer of each token's whole vector, from the same points with other labels.

    That shows where, by layer and position, the labels' information travels.
    """
    pairs = Pairs.draw(model, N_PATCHED, k, seeded(seed, "patch", k), same_query=True)
    tokens = model.token_map(k)
    every = 1 if len(tokens) <= LONG else -(-len(tokens) // SAMPLED)
    sites = [
        Site(k, layer, tokens.names[position], (position,))
        for layer in range(model.n_layers + 1)
        for position in sorted({*tokens.ends, *range(0, len(tokens), every)})
    ]

    def measured(answers: Tensor) -> Row:
        [row] = pairs.first(answers.shape[1]).transfer(answers).columns("effect")
        return row | {"n_prompts": answers.shape[1]}

    def is_open(_: Tokens, answers: Tensor) -> bool:
        row = measured(answers)
        return bool(row["low"] < -FAINT or row["high"] > FAINT)

    where = [one.tokens for one in sites]
    answers = screened(pairs, N_FIRST_PATCHED, where, lambda _, one: iter([one.donor]), is_open)
    return INTERVENTIONS.piece(
        _row(model, "patch", "all", one) | measured(answers[one.tokens]) for one in sites
    )
