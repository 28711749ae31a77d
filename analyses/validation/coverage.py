"""Do 95% intervals cover? Many samples are drawn from one large set of prompts, on which the true
value is known, and each is scored as the analyses score theirs."""

from collections.abc import Callable, Iterator
from itertools import cycle

import torch
from torch import Tensor

from icl_lens.analyses.behaviour.comparison import DEFAULT_PROMPTS
from icl_lens.analyses.causal.interventions import N_PATCHED, N_SWAPPED
from icl_lens.analyses.causal.swap import N_SCREENED
from icl_lens.analyses.causal.transfer import Pairs, bounded, transfer
from icl_lens.analyses.validation.suite import Bench, Rate, Suite, mark
from icl_lens.models.hooks import overwrite
from icl_lens.models.wired.blueprints import Blueprint
from icl_lens.models.wired.planted import Planted
from icl_lens.probes.fit.linear import LinearFitter, Problem
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.targets.named import target
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.stats.scores import Scorer
from icl_lens.storage.journal import Row
from icl_lens.tasks.references.named import algorithm

N_REPEATS, N_FOR_TRUTH = 42, 20_000
Statistic = Callable[[Tensor], Row]
"""Returns `value`, `low` and `high` for the prompts with these numbers."""


def intervals(bench: Bench) -> Iterator[Row]:
    """Yields, for one planted model, independent repeats of three statistics."""
    model = Planted(Blueprint.draw(bench.seed)).to(bench.device)
    for kind, (prepare, sizes) in MEASURES.items():
        generator = seeded(bench.seed, "coverage", kind)
        statistic = prepare(model, generator)
        truth = statistic(torch.arange(N_FOR_TRUTH))["value"]
        for repeat, n in zip(range(N_REPEATS), cycle(sizes)):
            row = statistic(torch.randint(N_FOR_TRUTH, (n,), generator=generator))
            claim = f"{kind} on {n} prompts, repeat {repeat}"
            found = f"{row['low']:.4g} to {row['high']:.4g}"
            covers = row["low"] <= truth <= row["high"]
            yield mark(model.name, claim, kind, f"{truth:.4g}", found, covers)


def _r2(model: Planted, generator: torch.Generator) -> Statistic:
    """Scores a linear probe for w_OLS, in the layer that first holds Xᵀy."""
    k, split = model.n_points - 1, Split(500, 500, N_FOR_TRUTH)
    prompts = model.task.sample(split.total, k + 1, generator).to(model.device)
    [resid] = model.restarts.residuals(prompts.x, prompts.y, [model.blueprint.jobs.index("gather")])
    values = target("w_ols", model.task, model.n_points)(prompts, k)
    problem = Problem(values, len(model.token_map(k)), split)
    guesses = LinearFitter(resid, [problem]).pooled[problem].readout(resid[split.test])

    def r2(rows: Tensor) -> Row:
        [score] = Scorer(values[split.test][rows])(guesses[rows][None])
        return score | {"value": score["r2"]}

    return r2


def _spd(model: Planted, generator: torch.Generator) -> Statistic:
    """Measures the SPD to `knn:3`, which differs from every planted model."""
    k = model.n_points - 1
    many = model.task.sample(N_FOR_TRUTH, k + 1, generator)
    reference = algorithm("knn:3", model.task, model.n_points)
    theirs = reference.answer(many.x[:, :k], many.y[:, :k], many.x[:, k:])[:, 0]
    squares = (model.predict(many.x, many.y)[:, k].cpu() - theirs).square()
    return lambda rows: Estimate.mean(squares[rows] / model.task.error_scale).columns("value")[0]


def _transfer(model: Planted, generator: torch.Generator) -> Statistic:
    """Measures T when the first label's embedding is patched."""
    k = model.n_points - 1
    pairs = Pairs.draw(model, N_FOR_TRUTH, k, generator, same_query=True)
    [donor] = model.restarts.residuals(pairs.donor.x, pairs.donor.y, [0])
    position = model.token_map(k).labels[0]
    hook = model.layer_hooks[0], overwrite(position, donor[:, position])
    patched = model.run_with_hooks(pairs.receiver.x, pairs.receiver.y, fwd_hooks=[hook])[:, k]
    patched = bounded(patched, pairs.intact)

    def of(rows: Tensor) -> Row:
        estimate = transfer(pairs.intact[rows], pairs.wanted[rows], patched[rows][None])
        return estimate.columns("value")[0]

    return of


MEASURES = {
    "R²": (_r2, (100, 400, 1000)),
    "SPD": (_spd, (150, 500, DEFAULT_PROMPTS)),
    "transfer": (_transfer, (N_SCREENED, N_PATCHED, N_SWAPPED)),
}
"""Each statistic, and the numbers of prompts that the analyses give it, from the fewest up."""
_RATES = [Rate("95% intervals that cover", target=0.93)]
_RATES += [Rate(f"those for {kind}", [kind], target=0.93) for kind in MEASURES]
SUITE = Suite("intervals", intervals, 48, _RATES, table="coverage")
