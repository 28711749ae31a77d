"""The untrained floor of the probes that pool tokens or read one: the twins' scores, as tables."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import pandas as pd

from icl_lens.probes.fit.layer import SINGLE, Question
from icl_lens.probes.floors.depths import PLACE, ByDepth
from icl_lens.probes.floors.twins import R2_MARGIN, Place, score_twins, spread_by_layer
from icl_lens.probes.plan import Plan
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.storage.journal import Piece, Row
from icl_lens.tasks.prompts import Prompts

PROBE = ["target", "head", "k", "layer"]

Work = Mapping[int, Mapping[str, Sequence[Question]]]
"""The questions to ask, by layer and by kind of probe."""
Prober = Callable[[ActivationSource, Work, str], Iterable[Piece]]


def untrained_floor(
    plan: Plan, prompts: Prompts, questions: Sequence[Question], own: Sequence[Piece], probe: Prober
) -> list[Piece]:
    """Returns rows of `twins` and `twin_spreads`, and the twins' mean score as rows of `probes`.

    `own` has the model's scores and its other floors, and `probe` fits the probes of one twin.
    """

    def measure(twin: ActivationSource, key: str, places: Collection[Place]) -> list[Row]:
        wanted, work = {place[1:] for place in places}, {}
        for layer in sorted({layer for *_, layer in wanted}):
            work[layer] = {
                kind: [one for one in questions if (one.target, kind, one.k, layer) in wanted]
                for kind in plan.kinds
            }
        rows = (row for piece in probe(twin, work, key) for row in piece.rows["probes"])
        return [{**row, "reads": _reads(row)} for row in rows if _place(row) in places]

    by_depth = ByDepth(_scores_to_beat(own, plan.kinds), len(plan.targets) * len(plan.kinds))
    rounds = by_depth.survey, by_depth.refine
    twins = score_twins(plan.source, prompts, plan.layers, measure, rounds, [*PLACE, "r2"])
    if twins.table.empty:
        return []
    pooled = twins.table.query("reads == 'pooled'").groupby(PROBE, as_index=False)
    means = pooled[["r2", "low", "high", "mse"]].mean().assign(control="untrained")
    each = twins.table[[*PLACE, "twin", "r2", "low", "high"]].to_dict("records")
    of_model = spread_by_layer(plan.source, prompts, plan.layers)
    spreads = [
        {"twin": index, "layer": layer, "spread": spread, "model_spread": model_spread}
        for index, of_twin in enumerate(twins.spreads)
        for layer, spread, model_spread in zip(plan.layers, of_twin, of_model, strict=True)
    ]
    scores = Piece({"twins": each, "probes": at_every_layer(means, plan.layers)})
    return [scores, Piece({"twin_spreads": spreads})]


def at_every_layer(measured: pd.DataFrame, layers: Sequence[int]) -> list[Row]:
    """Returns one control's rows of `probes` at all of `layers`. A layer where it was not measured
    gets the row of the nearest where it was, and names that one in `carried_from`."""
    rows = []
    for _, own in measured.groupby(PROBE[:-1]):
        by_layer = {row["layer"]: row for row in own.to_dict("records")}
        for layer in layers:
            _, nearest = min((abs(one - layer), one) for one in by_layer)
            carried = {"layer": layer, "carried_from": nearest} if nearest != layer else {}
            rows.append(by_layer[nearest] | carried)
    return rows


def _scores_to_beat(pieces: Sequence[Piece], kinds: Sequence[str]) -> dict[Place, float]:
    """Returns the model's best R² for each probe, by whether it pools or reads a single token.

    It is −∞ where the model does not even beat layer 0 or Xᵀy alone, since no twin matters there.
    """
    probes = [row for piece in pieces for row in piece.rows.get("probes", [])]
    tokens = [row for piece in pieces for row in piece.rows.get("single_positions", [])]
    tokens = [{**row, "head": "linear", "control": SINGLE} for row in tokens if row["sees_all"]]
    from_xty = {_place(row)[1:]: row["r2"] for row in probes if row["control"] == "from_xty"}
    real = [row for row in probes if row["control"] == "none" or _reads(row) == "single"]
    embedding = {_place(row): row["r2"] for row in real if row["layer"] == 0}
    best: dict[Place, float] = {}
    for row in tokens + probes:
        if row["control"] in ("none", SINGLE) and row["head"] in kinds:
            place, at_layer_0 = _place(row), _place({**row, "layer": 0})
            floor = max(from_xty.get(place[1:], 0), embedding.get(at_layer_0, 0))
            score = row["r2"] if row["r2"] > floor + R2_MARGIN else -math.inf
            best[place] = max(score, best.get(place, score))
    return best


def _place(row: Row) -> Place:
    return _reads(row), *(row[name] for name in PROBE)


def _reads(row: Row) -> str:
    """An MLP always counts as `pooled`, since twins are given no MLP on a single token."""
    return "single" if row["control"] == SINGLE and row["head"] == "linear" else "pooled"
