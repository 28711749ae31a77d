"""Across a sweep's models: which verdicts replicate, when quantities appear, what is nearest."""

from collections.abc import Mapping

import pandas as pd

from icl_lens.analyses.claims import nearest_algorithms
from icl_lens.analyses.evidence import CELL, Tables, decodable
from icl_lens.analyses.verdicts import VERDICTS

AXES = ["recipe", "variant", "depth", "width", "seed", "step"]


def combine(
    by_model: Mapping[str, Tables], axes: Mapping[str, Mapping[str, object]]
) -> dict[str, pd.DataFrame]:
    """Every model's tables end to end, `models` to place each in the grid, and three summaries."""
    models = pd.DataFrame([{"model": name, **axes[name]} for name in by_model])
    models = models.reindex(columns=["model", *AXES, "final"])
    models = models.astype(dict.fromkeys(AXES[2:], "Int64"))
    parts: dict[str, list[pd.DataFrame]] = {}
    for name, tables in by_model.items():
        for table, rows in {**tables, **_summaries(tables)}.items():
            parts.setdefault(table, []).append(rows.assign(model=name))
    combined = {table: pd.concat(rows, ignore_index=True) for table, rows in parts.items()}
    if "verdicts" in combined and models["final"].any():
        combined["replication"] = replication(combined["verdicts"], models[models["final"]])
    return {"models": models, **combined}


def _summaries(tables: Tables) -> dict[str, pd.DataFrame]:
    summaries = {}
    if "probes" in tables:
        head = min(tables["probes"]["head"])  # linear, if it was fitted
        cells = decodable(tables, head).assign(head=head)
        summaries["decodable"] = cells.drop(columns=["single", "single_r2", "token", "may_be"])
        cells = cells.assign(above_floor=cells["r2"] - cells["floor_r2"].clip(lower=0))
        first = cells[cells["found"]].groupby(["target", "k"])["layer"].min().rename("first_layer")
        best = (
            cells.sort_values(["found", "above_floor"], kind="stable")
            .groupby(["target", "k"])
            .tail(1)
        )
        best = best[
            ["model", *CELL, "head", "r2", "low", "high", "floor_r2", "above_floor", "found"]
        ]
        best = best.join(first.astype("Int64"), on=["target", "k"])
        summaries["emergence"] = best.sort_values(["target", "k"])
    if "behaviour_means" in tables:
        means = tables["behaviour_means"]
        spd = means[means["metric"] == "spd"][["model", "reference", "value", "low", "high"]]
        summaries["nearest"] = spd.assign(
            nearest=spd["reference"].isin(nearest_algorithms(means, "spd"))
        )
    return summaries


def replication(verdicts: pd.DataFrame, models: pd.DataFrame) -> pd.DataFrame:
    """For each variant and cell, how many seeds gave each verdict. `model` names the variant.

    A tie for the most common goes to the weaker verdict. One seed replicates nothing.
    """
    table = verdicts.merge(models[["model", "variant"]])
    counts = table.groupby(["variant", *CELL])["verdict"].value_counts().unstack(fill_value=0)
    counts = counts.reindex(columns=list(VERDICTS), fill_value=0).rename_axis(columns=None)
    n_seeds, agreeing = counts.sum(axis=1), counts.max(axis=1)
    summary = {"verdict": counts.idxmax(axis=1), "agreeing": agreeing, "n_seeds": n_seeds}
    counts = counts.assign(**summary, replicates=(agreeing == n_seeds) & (n_seeds > 1))
    return counts.reset_index().rename(columns={"variant": "model"})
