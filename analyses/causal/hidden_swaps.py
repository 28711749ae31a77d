"""Does a model solve with the length or the noise level that a probe reads? Swap it, and see."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.causal.controls import CANNOT_BE_TESTED, SwapTable
from icl_lens.analyses.causal.swap import Swap, random_axes, swap
from icl_lens.analyses.causal.transfer import Pairs, finite, of_other_pairs
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding import ladder
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS, Probing
from icl_lens.models.inputs import last_answer
from icl_lens.models.interface import Model
from icl_lens.probes.sources.activations import gather, layer_stream
from icl_lens.probes.subspace import Subspace
from icl_lens.probes.targets.named import target
from icl_lens.seeds import seeded
from icl_lens.stats.significance import threshold
from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.migrations import AS_NOISE_SWAPS, NOISE
from icl_lens.storage.tables import Tables
from icl_lens.tasks.hyperparameters import Listed

N_FOR_DIRECTIONS, N_PAIRS = 4000, 400
TOKENS_AT_ONCE = 8
ONE_WAY, BOTH_WAYS = "one way", "both ways"

_SCORES = (
    "effect low high same_{0}_effect same_{0}_low same_{0}_high random_effect random_low "
    "random_high matched_variance?"
)
_TOKENS = Column("text", "Where it is swapped: `query` or `all`")
HIDDEN_SWAPS = SwapTable(
    "hidden_swaps",
    "How far a swap of a decoded hidden value moves the answer toward the one that it implies",
    f"model* target* own* donor* tokens* layer* k {_SCORES.format('value')}",
    {"unrelated": ("same_value", "a donor of the same value")},
    own=Column("text", "The receiver's value. For a user's task, its third: `low` or `high`"),
    donor=Column("text", "The donor's"),
    tokens=_TOKENS,
)
NOISE_SWAPS = SwapTable(
    "noise_swaps",
    "The rows of `hidden_swaps.csv` for the noise level",
    f"model* noise* donor_noise* tokens* layer* k {_SCORES.format('noise')}",
    {"unrelated": ("same_noise", "a donor of equal noise")},
    donor_noise=Column("number", "The donor's label noise", "σ"),
    tokens=_TOKENS,
)
SWAP_WORKS = Decision("{} swap works")


class HiddenSwaps(Analysis):
    """Swaps, at the largest k, each hidden value for which the task knows the implied answer."""

    tables = (HIDDEN_SWAPS, NOISE_SWAPS)
    commands = ("attribute", "report")

    def applies(self) -> bool:
        task, asked = self.study.source.task, [one.name for one in self.study[Probing].plan.targets]
        asked += task.default_targets if self.study.command == "report" else []
        self.names = [name for name in task.hyperparameters if name in asked]
        return bool(self.names)

    def run(self, journal: Journal) -> Iterator[Piece]:
        plan, model = self.study[Probing].plan, self.study.source.model
        k, on_disk = plan.ks[-1], plan.budget.is_tight(N_FOR_DIRECTIONS / plan.split.total)
        for name in self.names:
            work = partial(swap_hidden, model, name, k, self.options.seed, on_disk)
            drawn = model.task.hyperparameters[name].extremes(4, k + 1, seeded(0, "trial"))
            # A user's function can change with its file untouched, so its answers are in the key.
            implied = [model.task.hyperparameters[name].answer(p, v, p) for v, p in drawn.items()]
            yield journal.about(*implied).once(f"hidden swaps/{name}/{k}", work)

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        counted = swaps_that_count(tables)
        for name in HIDDEN_SWAPS.of(tables)["target"].unique():
            own = counted[counted["target"] == name]
            passed = own[own["passed"]]
            ways = passed["both_ways"].map({True: BOTH_WAYS, False: ONE_WAY})
            words = dict(zip(named(passed), ways, strict=True))
            untestable = named(own[own["use_test"] == CANNOT_BE_TESTED])
            words |= dict.fromkeys(untestable, CANNOT_BE_TESTED)
            yield SWAP_WORKS.about(short_name(name)).record(words, HIDDEN_SWAPS.rule)


def short_name(name: str) -> str:
    return "noise" if name == NOISE else name


def symbol(name: str) -> str:
    return "σ" if name == NOISE else name


def named(swaps: pd.DataFrame) -> pd.Series:
    """Returns each swap's name as the subject of a decision."""
    names = [
        f"{symbol(r.target)} = {r.own}, layer {r.layer}, {r.tokens}" for r in swaps.itertuples()
    ]
    return pd.Series(names, swaps.index, dtype=str)


def swaps_that_count(tables: Tables) -> pd.DataFrame:
    """Returns the judged swaps, except where the probes read the value no better than at layer 0.

    Mere damage can pass one way, since a solver that stops early looks like a stronger ridge.
    `both_ways` marks the swaps that pass, and whose reverse passes too.
    """
    table, keys = HIDDEN_SWAPS.or_empty(tables), ["target", "head", "layer"]
    table = HIDDEN_SWAPS.judged(table, z := threshold(len(table)))
    both = table.groupby(["target", "layer", "tokens"])["passed"].transform("all")
    probed = PROBE_VERDICTS.or_empty(tables).merge(table[["target", "k"]].drop_duplicates())
    floors = ladder.floors(probed, probed[:0], probed[:0], keys, 1)
    found = ladder.beats(probed, floors, keys, z).groupby([probed["target"], probed["layer"]]).any()
    is_absent = table.set_index(["target", "layer"]).index.isin(found.index[~found])
    return table.assign(both_ways=both.astype(bool))[~is_absent]


def swap_hidden(model: Model, name: str, k: int, seed: int, on_disk: bool = False) -> Piece:
    """Returns the swaps between the prompts with the lowest and the highest value, both ways.

    T is 1 if the answer moves as far as the donor's value would move the best answer to the
    receiver's own examples. Merely scaling the answer down scores 0. The donor has another query,
    so that its answer cannot leak. The swap is made at the query alone, and at every token, since
    each may keep an estimate of its own.
    """
    hidden, rows = model.task.hyperparameters[name], list[Row]()
    swaps = list(_swaps(model, name, k, seed, on_disk))
    rank = max(one.subspace.basis.shape[-1] for one in swaps)
    axes = random_axes(model.d_model, rank, seeded(seed, "hidden axes"))
    drawn = hidden.extremes(N_PAIRS, k + 1, seeded(seed, "hidden swap", name))
    for own, other in permutations(drawn):
        receiver, donor = drawn[own], drawn[other]
        before, after = (hidden.answer(receiver, value, drawn[value]) for value in (own, other))
        donor = replace(donor, x=torch.cat([donor.x[:, :k], donor.x[:, k:].roll(1, 0)], dim=1))
        prompts = [one.to(model.device) for one in (receiver, donor, of_other_pairs(receiver))]
        intact = finite(model, last_answer(model, receiver.x, receiver.y))
        wanted = intact + (after - before).to(intact)
        pairs = Pairs(model, prompts[0], prompts[1], prompts[2], intact, wanted)
        names = {"target": name, "own": own, "donor": other, "k": k}
        rows += [names | row for row in swap(pairs, swaps, HIDDEN_SWAPS, axes)]
    of_noise = [row for row in rows if name == NOISE and isinstance(hidden, Listed)]
    renamed = pd.DataFrame(of_noise).drop(columns="target", errors="ignore")
    return Piece(
        {
            HIDDEN_SWAPS.name: rows,
            NOISE_SWAPS.name: renamed.rename(columns=AS_NOISE_SWAPS).to_dict("records"),
        }
    )


def _swaps(model: Model, name: str, k: int, seed: int, on_disk: bool) -> Iterator[Swap]:
    """Yields each layer's two swaps, along the directions that decode the value at each token."""
    generator, layers = seeded(seed, "hidden directions"), range(model.n_layers + 1)
    prompts = model.task.sample(N_FOR_DIRECTIONS, k + 1, generator).to(model.device)
    values = target(name, model.task, model.n_points)(prompts, k)
    positions = tuple(range(len(model.token_map(k))))
    for layer, resid in layer_stream(model, prompts, layers, on_disk):
        groups = torch.tensor(positions).split(TOKENS_AT_ONCE)
        tokens = (one for some in groups for one in gather(resid, some.tolist()).unbind(1))
        each = [Subspace.fit(token, values, generator) for token in tokens]
        yield Swap({"tokens": "query", "layer": layer}, (layer, positions[-1:]), each[-1])
        yield Swap({"tokens": "all", "layer": layer}, (layer, positions), _side_by_side(each))


def _side_by_side(each: list[Subspace]) -> Subspace:
    """Returns one subspace for all tokens. A token with fewer directions gets some of length 0."""
    rank = max(1, *(one.basis.shape[-1] for one in each))

    def joined(bases: Iterator[Tensor]) -> Tensor:
        return torch.cat([pad(one, (0, rank - one.shape[-1])) for one in bases], dim=1)

    units = torch.cat([one.units for one in each])
    variance = torch.stack([one.matched_variance for one in each]).nanmedian()
    bases = joined(one.basis for one in each), joined(one.matched for one in each)
    return Subspace(units, *bases, variance)
