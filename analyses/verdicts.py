"""From probes and swaps to one word for each target, layer and k."""

import pandas as pd

from icl_lens.analyses.evidence import (
    CELL,
    R2_MARGIN,
    TESTS_PER_CELL,
    TRANSFER_MARGIN,
    Tables,
    clears,
    decodable,
    holds,
    standard_error,
    threshold,
)

VERDICTS = ("not_found", "pooled", "stored", "used")


def verdicts(tables: Tables) -> pd.DataFrame:
    """Each rung needs the one below: `used` needs the swapped token itself to beat the floors."""
    probes, interventions = tables["probes"], tables["interventions"]
    swaps = interventions[interventions["kind"] == "swap"].astype({"layer": int})
    n_cells = len(probes[(probes["head"] == "linear") & (probes["control"] == "none")])
    z = threshold(TESTS_PER_CELL * n_cells)
    cells = decodable(tables)

    tokens = tables["single_positions"]
    holding = tokens[holds(tokens, tables, "linear", z)]
    error = standard_error(swaps["low"], swaps["high"])
    error += standard_error(swaps["random_low"], swaps["random_high"])
    gap = swaps["effect"] - swaps["random_effect"].clip(lower=0)
    used = swaps[clears(gap, error, TRANSFER_MARGIN, z)].merge(holding[[*CELL, "token"]])
    used = used.sort_values("effect", kind="stable").groupby(CELL, as_index=False).last()
    used = used[[*CELL, "token", "effect"]].rename(columns={"effect": "transfer"})
    cells = cells.merge(used, on=CELL, how="left", suffixes=("_best", ""))

    cells["verdict"] = "not_found"
    cells.loc[cells["found"], "verdict"] = "pooled"
    cells.loc[cells["single"], "verdict"] = "stored"
    cells.loc[cells["transfer"].notna(), "verdict"] = "used"
    cells["token"] = cells["token"].where(cells["verdict"] == "used", cells["token_best"])
    cells["token"] = cells["token"].where(cells["verdict"].isin(["stored", "used"]))
    cells["may_be"] = _may_be(cells, tables.get("overlaps"))
    evidence = ["r2", "single_r2", "floor", "floor_r2", "transfer", "may_be"]
    return cells[["model", *CELL, "token", "verdict", *evidence]]


def _may_be(cells: pd.DataFrame, overlaps: pd.DataFrame | None) -> pd.Series:
    """Another target that is decoded better in the same cell, and that alone would beat the floors.

    Xᵀy can be read from w_OLS, for one, so a layer that holds only w_OLS seems to hold both.
    """
    if overlaps is None:
        return pd.Series(None, index=cells.index, dtype=object)
    found = cells[cells["verdict"] != "not_found"].reset_index(names="row")
    pairs = found.merge(overlaps, on=["target", "k"], suffixes=("", "_alone"))
    other = found[[*CELL, "r2"]].rename(columns={"target": "given", "r2": "r2_given"})
    pairs = pairs.merge(other, on=["given", "k", "layer"])
    explained = (pairs["r2_alone"] > pairs["floor_r2"] + R2_MARGIN) & (
        pairs["r2_given"] > pairs["r2"]
    )
    return pairs[explained].groupby("row")["given"].agg(", ".join).reindex(cells.index)
