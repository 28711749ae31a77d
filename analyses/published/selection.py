"""Bai et al.: a model trained on mixed noise picks the right ridge for each prompt.

Their released model trains on five levels of noise and is judged on two. Ours train on those two.
"""

from functools import partial

import pandas as pd

from icl_lens.analyses.analysis import joined
from icl_lens.analyses.behaviour.nearest import nearest_algorithms
from icl_lens.analyses.causal.hidden_swaps import HiddenSwaps, swap_hidden
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.analyses.noise.shrinkage import SHRINKAGE, best_penalties, noise_grid
from icl_lens.analyses.published.lab import Lab
from icl_lens.analyses.published.papers import BAI, BAI_MIXED, published
from icl_lens.storage.journal import Row
from icl_lens.storage.tables import Tables, assemble
from icl_lens.tasks.functions.linear import LinearFamily

MIXED, K, N_PROMPTS, N_QUERIES = "noisy-d20-mixed", 40, 1000, 16
TIED = "noisy-d20-mixed-tied"
RIVALS = ("ridge:1", "ols")
"""Without these, a model that runs OLS would seem to follow the ridge of the low noise."""
NEARLY = 0.015
JUDGED_AT = 20
"""The k at which Bai et al. set the mixed model against the two ridges."""


def run(lab: Lab) -> Tables:
    mixed = lab.model(MIXED)
    task = mixed.task
    assert isinstance(task, LinearFamily)
    ridges = dict(zip(task.noise, task.best_ridges, strict=True))
    trained_on = {f"noisy-d20-{sigma}": sigma for sigma in task.noise} | {MIXED: None}
    compare = partial(lab.compare, n_prompts=N_PROMPTS, n_queries=N_QUERIES)

    def selects(name: str, sigma: float) -> Row:
        judged = compare(name, list(ridges.values()), noise=sigma, k=[JUDGED_AT])
        return _selects(judged["behaviour_means"], sigma, ridges[sigma])

    rows, curves, fits = [], [], []
    for name, own in trained_on.items():
        for sigma in ridges:
            ks = range(5, K + 1, 5)
            curves.append(compare(name, [*ridges.values(), *RIVALS], noise=sigma, k=ks))
            if own is None:
                rows.append(selects(name, sigma))
            else:
                rows.append(_follows(curves[-1]["behaviour_means"], sigma, ridges[own]))
        fit = best_penalties(lab.model(name), noise_grid(task.noise), K, lab.seed)
        fits.append(assemble(name, [fit], [SHRINKAGE]))
    rows += [selects(TIED, sigma) for sigma in ridges]
    return {
        **published(rows),
        "behaviour": joined(curves)["behaviour"],
        **joined(fits),
        **lab.study(Probing, MIXED, targets=["noise_level", "w_bayes"], heads="linear", k=K),
        **assemble(MIXED, [swap_hidden(mixed, "noise_level", K, lab.seed)], HiddenSwaps.tables),
    }


def _follows(means: pd.DataFrame, sigma: float, own: str) -> Row:
    ours = means[(means["metric"] == "spd") & (means["reference"] == own)].iloc[0]
    return BAI.claim(
        ours["model"],
        f"mean SPD of {ours['model']} to its own {own}, on prompts with σ = {sigma}",
        "follows the ridge of its training noise",
        dict(ours),
        f"the other task's ridge, {' and '.join(RIVALS)} are all shown to be further",
        holds=nearest_algorithms(means, "spd") == [own],
        fails=own not in nearest_algorithms(means, "spd"),
    )


def _selects(means: pd.DataFrame, sigma: float, right: str) -> Row:
    """Judges the model's error by its paired gap to the lowest, which is the right ridge's."""
    gaps = means[means["metric"] == "mse"].set_index("predictor")
    ours, wrong = gaps.loc["model"], gaps.drop(["model", right]).iloc[0]
    return BAI_MIXED.claim(
        ours["model"],
        f"squared error of {ours['model']} above {right}'s at k = {JUDGED_AT}, "
        f"on prompts with σ = {sigma}",
        "nearly matches the better ridge",
        {"value": ours["gap"], "low": ours["gap_low"], "high": ours["gap_high"]},
        f"at most {NEARLY} above it, and below the other ridge",
        holds=ours["gap_high"] <= NEARLY and ours["gap_high"] < wrong["gap_low"],
        fails=ours["gap_low"] > min(NEARLY, wrong["gap_high"]),
    )
