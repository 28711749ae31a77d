"""The floor from untrained twins: the one loop that scores them, and the one rule that follows.

A twin has the model's architecture and random weights, so it shows what a score would be if the
model had learnt nothing. One twin is only a draw, so the floor is the `ceiling` of several.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from statistics import fmean, stdev
from typing import Any, NamedTuple

import pandas as pd

from icl_lens.errors import InputError
from icl_lens.probes.sources.activations import Overflow
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.stats.significance import ALPHA
from icl_lens.storage.journal import Row, digest
from icl_lens.tasks.prompts import Prompts

R2_MARGIN = 0.05
"""What an R² must exceed a floor by."""
FEWEST_FOR_A_FINDING = 3
N_FOR_SPREAD = 128

Place = tuple[Any, ...]
"""The values of the columns that say what was scored, such as a target, a layer and k."""
Scores = Mapping[Place, Sequence[float]]
"""The twins' scores so far. A place that has none gives an empty list."""
Measure = Callable[[ActivationSource, str, Collection[Place]], Iterable[Row]]
"""Returns the scores of a twin at the places where it is needed. The text is a hash of the twin,
under which its work can be stored."""
Round = Callable[[Scores, set[Place]], set[Place]]
"""Given the scores so far and the places where a twin was tried, returns where it is wanted."""


class TwinScores(NamedTuple):
    table: pd.DataFrame
    """The rows of every twin that counts, with its number in the column `twin`."""
    spreads: list[list[float]]
    """For every twin, how much each layer varies. It is infinite for one that overflowed."""


def score_twins(
    source: ActivationSource,
    prompts: Prompts,
    layers: Sequence[int],
    measure: Measure,
    rounds: Sequence[Round] = (lambda scores, tried: {()},),
    columns: Sequence[str] = (),
) -> TwinScores:
    """Scores the twins of `source` in turn, once for each of `rounds`. By default, every twin is
    scored everywhere. `columns` name the parts of a place in the twins' rows, and then the score.

    A twin is left out if its activations or any of its scores are not finite. So is one whose
    `layers` vary over `prompts` exactly as an earlier twin's do, since that is no further draw.
    """
    spreads, tried = list[list[float]](), defaultdict[int, set[Place]](set)
    rows, keys = dict[int, list[Row]](), dict[int, str]()

    def wanted_of(index: int, wanted: Round) -> set[Place]:
        if index not in rows:
            return set()
        scores = defaultdict[Place, list[float]](list)
        for row in chain.from_iterable(rows.values()) if columns else ():
            scores[tuple(row[name] for name in columns[:-1])].append(row[columns[-1]])
        return wanted(scores, tried[index]) - tried[index]

    for wanted in rounds:
        if spreads and not any(wanted_of(index, wanted) for index in rows):
            continue  # building the twins again would be wasted
        for index, twin in enumerate(source.twins()):
            if index == len(spreads):
                spread = spread_by_layer(twin, prompts, layers)
                if math.isfinite(sum(spread)) and spread not in spreads:
                    rows[index], keys[index] = [], digest(twin.identity(), index, spread)
                spreads.append(spread)
            while places := wanted_of(index, wanted):
                tried[index] |= places
                try:
                    rows[index] += _finite(measure(twin, keys[index], places))
                except Overflow:
                    spreads[index] = [math.inf] * len(layers)
                    del rows[index]
    if spreads and not rows:
        raise InputError(
            f"Every untrained twin of {source.name} has NaN or infinity, so there is no floor. "
            "For a wrapped net, `untrained=` takes a function that builds a sound twin."
        )
    table = pd.DataFrame({**row, "twin": index} for index in rows for row in rows[index])
    return TwinScores(table, spreads)


def where_open(ours: Mapping[Place, float], n_claims: int) -> Round:
    """Returns a round that wants the first twin at all places of the model's scores `ours`, and
    the others only where they could still change a verdict."""
    return lambda scores, _: {
        place for place, own in ours.items() if needs_another(own, scores[place], n_claims)
    }


def _finite(rows: Iterable[Row]) -> list[Row]:
    rows = list(rows)
    if any(isinstance(v, float) and not math.isfinite(v) for row in rows for v in row.values()):
        raise Overflow("A twin has a score that is not a finite number.")
    return rows


def ceiling(scores: Collection[float], n_claims: int) -> float:
    """Returns the score that another twin would exceed with a chance of ALPHA / `n_claims`.

    Scores are shares from 0 to 1, such as R². The ceiling is a one-sided t prediction bound on
    Fisher's scale, artanh √score, where the spread depends little on the level. It is never below
    the best of `scores`, and with fewer than three it is simply the best.
    """
    if (n := len(scores)) < FEWEST_FOR_A_FINDING:
        return max(scores)
    z = list(map(fisher, scores))
    bound = fmean(z) + t_threshold(n_claims, n) * stdev(z) * math.sqrt(1 + 1 / n)
    return max(math.tanh(bound) ** 2, *scores)


def fisher(score: float) -> float:
    return math.atanh(math.sqrt(min(max(score, 0), 1 - 1e-9)))


@cache
def t_threshold(n_claims: int, n_twins: int) -> float:
    """Returns the deviations to allow for, when `n_twins` are all that is known of their size."""
    from scipy.special import stdtrit  # slow to import, and few commands need it

    return float(stdtrit(n_twins - 1, 1 - ALPHA / n_claims))


def needs_another(ours: float, scores: Sequence[float], n_claims: int) -> bool:
    """Returns whether the twins' `scores` so far leave it open whether `ours` beats the floor.

    Once any twin comes within the margin of the model, no further twin can change the answer.
    """
    if not scores:
        return True
    if ours <= max(0, *scores) + R2_MARGIN:
        return False
    return len(scores) < FEWEST_FOR_A_FINDING or ours <= ceiling(scores, n_claims) + 2 * R2_MARGIN


def spread_by_layer(
    source: ActivationSource, prompts: Prompts, layers: Sequence[int]
) -> list[float]:
    """Returns each layer's root mean square deviation between prompts, or ∞ if any overflows."""
    try:
        found = source.layers(prompts[:N_FOR_SPREAD], layers)
        return [float(stream[:].double().var(0).mean().sqrt()) for _, stream in found]
    except Overflow:
        return [math.inf] * len(layers)
