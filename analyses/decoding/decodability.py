"""The ladder's lower rungs for targets of a whole prompt: where each can be decoded."""

from itertools import product

import pandas as pd

from icl_lens.analyses.decoding import ladder
from icl_lens.probes.fit.layer import SINGLE
from icl_lens.probes.floors import depths
from icl_lens.probes.floors.twins import R2_MARGIN
from icl_lens.stats.significance import threshold
from icl_lens.storage.tables import Tables

POOLING_ADDS_NOTHING = 0.01
TESTS_PER_PLACE = 8
"""Each kind of probe is tested pooled and on its best token. Two tokens are read and swapped."""
PLACE = ["target", "k", "layer"]


def corrected_z(tables: Tables, kind: str = "linear") -> float:
    """Returns the standard errors by which a difference must lead, given all of the run's tests."""
    return threshold(TESTS_PER_PLACE * len(_scores(tables, kind, "none")))


def _scores(tables: Tables, kind: str, control: str) -> pd.DataFrame:
    probes = tables["probes"]
    return probes[(probes["head"] == kind) & (probes["control"] == control)]


def _floors(tables: Tables, kind: str, reads: str = "pooled") -> pd.DataFrame:
    """A linear probe that reads a `single` token is held against single tokens.

    A folder from before `twins.csv` has the pooled score of one twin, among its probes.
    """
    reads = reads if kind == "linear" and "twins" in tables else "pooled"
    real = _scores(tables, kind, SINGLE if reads == "single" else "none")
    twins = _scores(tables, kind, "untrained")
    if "twins" in tables:
        ceilings = tables["twin_floors"] if "twin_floors" in tables else twin_floors(tables)
        own = ceilings[(ceilings["head"] == kind) & (ceilings["reads"] == reads)]
        twins = own.rename(columns={"ceiling": "r2"})
    return ladder.floors(real, _scores(tables, kind, "from_xty"), twins, PLACE, 1)


def twin_floors(tables: Tables) -> pd.DataFrame:
    """Returns the twins' ceiling at every place, whether or not they were fitted there."""
    probes, by_place = tables["probes"], tables["twins"].groupby(depths.PLACE)
    n_claims, scores = len(probes.groupby(["target", "head"])), by_place["r2"].agg(list).to_dict()
    floors, rows = depths.Floors(scores, n_claims), []
    intervals = by_place[["low", "high"]].mean().to_dict("index")
    for question, layer in product(floors.by_question, sorted(set(probes["layer"]))):
        floor = floors[place := (*question, layer)]
        nearest = min(floor.depths, key=lambda depth: abs(depth - layer))
        row = dict(zip(depths.PLACE, place, strict=True)) | intervals[(*question, nearest)]
        row |= {"ceiling": floor.ceiling, "n_twins": len(scores.get(place, ()))}
        rows.append(row | {"from_layers": " ".join(map(str, floor.depths))})
    return pd.DataFrame(rows)


def _holds(scores: pd.DataFrame, tables: Tables, kind: str) -> pd.Series:
    """Returns, for each single token's score, whether that token holds the target by itself.

    It must see all that defines the target, and clear the floors. A token with only its own xᵢyᵢ
    can do that for Xᵀy, so it must also clear what one example gives, unless pooling adds nothing.
    """
    real, z = _scores(tables, kind, "none"), corrected_z(tables, kind)
    example = real[PLACE].merge(tables["one_example"].query("head == @kind"), on=["target", "k"])
    pooled = scores[PLACE].merge(real, on=PLACE, how="left")["r2"].to_numpy()
    enough = ladder.beats(scores, example, PLACE, z)
    enough |= scores["r2"] >= pooled - POOLING_ADDS_NOTHING
    sees_all = scores["sees_all"].fillna(True).astype(bool) if "sees_all" in scores else True
    return ladder.beats(scores, _floors(tables, kind, "single"), PLACE, z) & enough & sees_all


def tokens_that_hold(tables: Tables) -> pd.DataFrame:
    """Returns the rows of `single_positions` whose token holds the target for a linear probe.

    A token that is like the others of its role has the role's name in `token`.
    """
    singles = tables["single_positions"]
    holding = singles[_holds(singles, tables, "linear")]
    return holding.assign(token=holding["role"].fillna(holding["token"]))


def decodable(tables: Tables, kind: str = "linear") -> pd.DataFrame:
    """Returns each place's R² and highest floor, whether the target is `found` there, and whether
    the best token holds it by itself (`single`)."""
    real, single = (_scores(tables, kind, control) for control in ("none", SINGLE))
    floors = _floors(tables, kind)
    real = real.assign(found=ladder.beats(real, floors, PLACE, corrected_z(tables, kind)))
    single = single.assign(single=_holds(single, tables, kind), single_r2=single["r2"])
    places = real[["model", *PLACE, *ladder.SCORE, "found"]]
    places = places.merge(single[[*PLACE, "single", "single_r2", "token"]], on=PLACE)
    places["found"] |= places["single"]
    for_single = _floors(tables, kind, "single").groupby(PLACE)["r2"].max()
    places = places.join(for_single.rename("single_floor_r2"), on=PLACE)
    places = ladder.with_highest(places, floors, PLACE).sort_values(PLACE, ignore_index=True)
    return places.assign(may_be=_may_be(places, tables.get("overlaps")))


def _may_be(places: pd.DataFrame, overlaps: pd.DataFrame | None) -> pd.Series:
    """Returns other targets that are decoded better at a place, and alone would beat its floors.

    Xᵀy can be read from w_OLS, for one, so a layer that holds only w_OLS seems to hold both. The
    other target need not be found itself, since its own floor may be far higher. Where Xᵀy was not
    probed, it is named if it would give as high an R².
    """
    if overlaps is None:
        return pd.Series(None, index=places.index, dtype=object)
    found = places[places["found"]].reset_index(names="row")
    pairs = found.merge(overlaps, on=["target", "k"], suffixes=("", "_alone"))
    other = places[[*PLACE, "r2"]].rename(columns={"target": "given", "r2": "r2_given"})
    pairs = pairs.merge(other, on=["given", "k", "layer"], how="left")
    enough = pairs["r2_alone"] > pairs["floor_r2"] + R2_MARGIN
    as_good = pairs["r2_given"].isna() & (pairs["r2_alone"] > pairs["r2"] - R2_MARGIN)
    rivals = pairs[enough & ((pairs["r2_given"] > pairs["r2"]) | as_good)]
    return rivals.groupby("row")["given"].agg(", ".join).reindex(places.index)
