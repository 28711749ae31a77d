"""The twins' floor at every layer, from twins that are fitted at a few.

A twin's score changes little with depth, so fitting five twins at every layer would measure one
number many times. Instead, three twins at one shallow layer give the spread, and one twin at a few
deeper layers gives the level. Twins are fitted at a place itself only where those disagree and the
verdict is open.

1. One twin is fitted at layers 0, 1 and 2, and then at the last layer, half of it, a quarter and so
   on, down to 5. It goes no deeper than the last place whose R² leads half of the twin's by the
   margin.
2. If anything could be found, two more are fitted at layer 2. They give the spread, which for each
   place is the higher of its own and the median over all targets and heads at its k.
3. A place's level is the highest at layer 2 and at the measured depths on either side of it. So one
   twin may show that the floor rises with depth, but not that it falls.
4. The floor is narrow if that level plus two spreads is within the margin of the lower neighbour's,
   and the level is within the margin of layer 2's. The ceiling then takes the spread as known,
   since the margin covers its error. Otherwise it is a t bound with two degrees of freedom.
5. Where the floor is not narrow, twins are fitted at the place itself, unless the model is within
   the margin of the lower neighbour's score or leads the ceiling by 0.1.

Once three twins have been fitted at another layer, the nearest such layer takes the part of layer
2. If layers 1 and 2 are not probed, the first layer after them does.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from icl_lens.probes.floors.twins import (
    FEWEST_FOR_A_FINDING,
    R2_MARGIN,
    Place,
    Scores,
    ceiling,
    fisher,
    needs_another,
    t_threshold,
)
from icl_lens.stats.significance import threshold

PLACE = ["reads", "target", "head", "k", "layer"]
"""The parts of a place. All but the layer make up its question."""
SHALLOW = 2
"""Scores change fastest over the first layers, so every layer up to this one is measured."""


class Floor(NamedTuple):
    ceiling: float
    lowest: float
    """The least that twins at the place itself would plausibly score."""
    is_narrow: bool
    """Whether twins and depths agree so well that more twins could hardly move it."""
    n_twins: int
    """How many twins give its spread."""
    depths: list[int]
    """The layers whose scores it rests on."""


class Floors:
    """What the twins' `scores` so far say of any place."""

    def __init__(self, scores: Scores, n_claims: int) -> None:
        self.n_claims, self.by_question = n_claims, defaultdict[Place, dict[int, list[float]]](dict)
        for place, values in sorted(scores.items()):
            if values:
                self.by_question[place[:-1]][place[-1]] = list(values)
        # Spreads are pooled within one k, since an encoder's values of k are fitted one by one.
        spreads = defaultdict[tuple[str, int], list[float]](list)
        for (reads, *_, k), by_layer in self.by_question.items():
            spreads[reads, k] += [_spread(by_layer[layer]) for layer in _well_measured(by_layer)]
        self.typical = {kind: median(some) for kind, some in spreads.items() if some}

    def __getitem__(self, place: Place) -> Floor:
        by_layer, layer = self.by_question[place[:-1]], place[-1]
        own = by_layer.get(layer, [])
        if len(own) >= FEWEST_FOR_A_FINDING or (layer == 0 and own):
            return Floor(ceiling(own, self.n_claims), max(own), False, len(own), [layer])
        base = min(_well_measured(by_layer), key=lambda one: abs(one - layer), default=layer)
        around = _around([one for one in by_layer if one] or [0], layer)
        depths = sorted({*around, base} & by_layer.keys())
        levels = {depth: fmean(map(fisher, by_layer[depth])) for depth in depths}
        level, is_beyond = max(levels.values()), layer > around[-1]
        lowest = _score(min(levels[depth] for depth in around)) / (2 if is_beyond else 1)
        if len(others := by_layer.get(base, [])) < FEWEST_FOR_A_FINDING:
            return Floor(max([_score(level), *own]), lowest, False, len(others), depths)
        spread = max(_spread(others), self.typical[place[0], place[-2]])
        band, drift = _score(level + 2 * spread) - lowest, _score(level) - _score(levels[base])
        is_narrow = not is_beyond and max(band, drift) <= R2_MARGIN
        # Where the floor is narrow, the margin covers an error in the spread. Elsewhere the bound
        # must, and it counts the spread as that of one place, since all places share the twins.
        z = threshold(self.n_claims) if is_narrow else t_threshold(self.n_claims, len(others))
        # `base` is among the depths: one twin may show that the floor rises, but not that it falls.
        bounds = (levels[n] + z * spread * math.sqrt(1 + 1 / len(by_layer[n])) for n in depths)
        return Floor(max([_score(max(bounds)), *own]), lowest, is_narrow, len(others), depths)


def _score(z: float) -> float:
    return math.tanh(z) ** 2


def _spread(scores: Sequence[float]) -> float:
    return stdev(map(fisher, scores))


def _well_measured(by_layer: Mapping[int, Sequence[float]]) -> list[int]:
    return [layer for layer, scores in by_layer.items() if len(scores) >= FEWEST_FOR_A_FINDING]


def _around(measured: list[int], layer: int) -> list[int]:
    """Returns the nearest of `measured` at or below `layer`, and the nearest at or above it."""
    below, above = [n for n in measured if n <= layer], [n for n in measured if n >= layer]
    return below[-1:] + above[:1]


class ByDepth:
    """Two rounds of `score_twins`, for the model's scores `ours`.

    The first asks every question at each layer that it visits. Its work is therefore the same for
    every model of one architecture, and a sweep's models share it.
    """

    def __init__(self, ours: Mapping[Place, float], n_claims: int) -> None:
        self.ours, self.n_claims = ours, n_claims
        layers = sorted({place[-1] for place in ours})
        first = min(filter(None, layers), default=0)
        self.shallow = {one for one in layers if one <= max(SHALLOW, first)}
        self.base, self.deep, depth = max(self.shallow), set[int](), layers[-1]
        while depth > self.base and (not self.deep or depth > 2 * self.base):
            self.deep.add(depth)
            depth = max((one for one in layers if one <= depth / 2), default=0)

    def survey(self, scores: Scores, tried: set[Place]) -> set[Place]:
        """Wants the first twin at a few depths, and the next two at the last shallow one."""
        if not any(scores.values()):
            return self._at(self.shallow)
        floors = Floors(scores, self.n_claims)
        hopeful = {at[-1] for at, own in self.ours.items() if own > floors[at].lowest + R2_MARGIN}
        n_twins = min(len(scores[place]) for place in self._at({self.base}))
        if not hopeful:
            return set()
        if not tried:
            return self._at({self.base}) if n_twins < FEWEST_FOR_A_FINDING else set()
        if n_twins > 1 or max(hopeful) <= self.base:
            return set()
        deepest = min(one for one in self.deep if one >= max(hopeful))
        return self._at({one for one in self.deep if one <= deepest})

    def refine(self, scores: Scores, tried: set[Place]) -> set[Place]:
        """Wants a twin at each place whose verdict is still open."""
        if not any(scores.values()):
            return set(self.ours)
        floors = Floors(scores, self.n_claims)

        def is_open(place: Place, own: float) -> bool:
            floor, here = floors[place], scores[place]
            if floor.is_narrow or own <= floor.lowest + R2_MARGIN:
                return False
            is_carried = len(here) < FEWEST_FOR_A_FINDING <= floor.n_twins
            is_clear = is_carried and own > floor.ceiling + 2 * R2_MARGIN
            return not is_clear and needs_another(own, here, self.n_claims)

        return {place for place, own in self.ours.items() if is_open(place, own)}

    def _at(self, layers: set[int]) -> set[Place]:
        return {place for place in self.ours if place[-1] in layers}
