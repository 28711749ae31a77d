"""The one ladder of verdicts, for any kind of place that a target may be held in.

A place is a row of a table, and `keys` are the columns that tell places apart. They always include
`layer`. Each rung needs the one below it: a probe must beat the place's floors, then do so at one
token or role, and then a swap there must beat its controls.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from icl_lens.analyses.causal.controls import CANNOT_BE_TESTED, NOT_TESTED, TESTED
from icl_lens.probes.floors.twins import R2_MARGIN, ceiling
from icl_lens.stats.significance import clears, standard_error
from icl_lens.storage.columns import Column

RUNGS = ("not_found", "pooled", "stored", "used")
SCORE = ["r2", "low", "high"]
COLUMNS = {
    "transfer": Column("number", "T, where the target is used"),
    "use_test": Column(
        "text",
        f"`{TESTED}`; `{CANNOT_BE_TESTED}` if even the whole stream of the tokens that hold the "
        f"target moves nothing; or `{NOT_TESTED}` if no token holds it, or we do not know what "
        "answer a swap of it should bring",
    ),
}


def floors(
    real: pd.DataFrame, controls: pd.DataFrame, twins: pd.DataFrame, keys: list[str], n_claims: int
) -> pd.DataFrame:
    """Returns one row for each place and floor, with the floor's name in the column `control`.

    The floors are the rows of `controls`, the ceiling of the `twins`, and the model's own score at
    layer 0, which is among the scores in `real`.
    """
    untrained = twins.groupby(keys, as_index=False).agg(
        r2=("r2", partial(ceiling, n_claims=n_claims)), low=("low", "mean"), high=("high", "mean")
    )
    embedding = real[keys].merge(real[real["layer"] == 0][[*keys, *SCORE]].drop(columns="layer"))
    parts = [controls, untrained.assign(control="untrained"), embedding.assign(control="layer 0")]
    return pd.concat(part.reindex(columns=[*keys, "control", *SCORE]) for part in parts)


def beats(scores: pd.DataFrame, floors: pd.DataFrame, keys: list[str], z: float) -> pd.Series:
    """Returns, for each row of `scores`, whether its R² clears every floor of its place."""
    floors = floors[[*keys, *SCORE]].rename(columns={name: f"floor_{name}" for name in SCORE})
    pairs = scores[[*keys, *SCORE]].reset_index(names="row").merge(floors, on=keys)
    error = standard_error(pairs) + standard_error(pairs, "floor_")
    cleared = clears(pairs["r2"] - pairs["floor_r2"].clip(lower=0), error, R2_MARGIN, z)
    return cleared.groupby(pairs["row"]).all().reindex(scores.index, fill_value=False).astype(bool)


def with_highest(places: pd.DataFrame, floors: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Returns `places` with the name and the R² of each one's highest floor."""
    highest = floors.sort_values("r2", kind="stable").groupby(keys).last()[["control", "r2"]]
    return places.join(highest.set_axis(["floor", "floor_r2"], axis=1), on=keys)


def climb(places: pd.DataFrame, swaps: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Returns `places` with their `verdict` and `use_test`, and where used, the swap that shows it.

    `places` has the flags `found`, and `single` where no pooling is needed. `swaps` come from
    `SwapTable.judged`, and must be at tokens that hold their place's target. Of those that pass at
    a place, the last gives its effect as `transfer` and its token as `used_at`.
    """
    tested = swaps["use_test"].eq(TESTED).groupby([swaps[key] for key in keys]).any()
    use_test = tested.map({True: TESTED, False: CANNOT_BE_TESTED}).rename("use_test")
    best = swaps[swaps["passed"]].drop_duplicates(keys, keep="last")
    best = best.assign(transfer=best["effect"], used_at=best["token"])
    places = places.join(use_test, on=keys).merge(best[[*keys, "transfer", "used_at"]], how="left")
    reached = [places["transfer"].notna(), places["single"], places["found"]]
    verdict = np.select(reached, RUNGS[:0:-1], RUNGS[0])
    return places.assign(verdict=verdict, use_test=places["use_test"].fillna(NOT_TESTED))
