"""Across a sweep's models: which verdicts replicate, when quantities appear, what is nearest."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd

from icl_lens.analyses.across.seeds import REPLICATED, SEED_MEANS, over_seeds, replicates, seeds_of
from icl_lens.analyses.analysis import joined
from icl_lens.analyses.behaviour.nearest import BEHAVIOUR_MEANS, NEAREST_BY
from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.analyses.decoding.decodability import PLACE
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS
from icl_lens.analyses.decoding.token_verdicts import TOKEN_VERDICTS
from icl_lens.analyses.programs.tables import EXPLAINED, LAYERS
from icl_lens.storage.columns import Column
from icl_lens.storage.tables import Tables, TableSpec

MODELS = TableSpec(
    "models",
    "Each model's place in a sweep's grid",
    "model* recipe variant depth width pool? seed step final n_seeds?",
    recipe=Column("text", "Its recipe, or its group"),
    variant=Column("text", "The recipe at one size"),
    depth=Column("whole or blank", "Its number of layers"),
    width=Column("whole or blank", "Its d_model"),
    pool=Column("whole or blank", "The size of its task's pool, if the grid sets one"),
    seed=Column("whole or blank", "Its training seed, or its place in its group"),
    step=Column("whole or blank", "Its training step"),
    final=Column("flag", "Whether that is its run's last"),
    n_seeds=Column("whole or blank", "The seeds of its variant in the grid, with any that failed"),
)
REPLICATION = TableSpec(
    "replication",
    "How many seeds of a variant, which `model` names, gave each verdict",
    f"model* target* k* layer* {' '.join(RUNGS)} verdict agreeing n_seeds replicates",
    **{rung: Column("whole", f"Seeds whose verdict is `{rung}`") for rung in RUNGS},
    agreeing=Column("whole", "Seeds with the most common verdict"),
    n_seeds=REPLICATED.columns["n_seeds"],
    replicates=REPLICATED.columns["replicates"],
)
LAYER_REPLICATION = TableSpec(
    "layer_replication",
    "How many seeds of a variant, which `model` names, gave a layer each rule and verdict",
    "model* layer* rule* verdict* agreeing n_seeds replicates",
    **{name: LAYERS.columns[name] for name in ("rule", "verdict")},
    **{name: REPLICATED.columns[name] for name in ("agreeing", "n_seeds", "replicates")},
)
DECODABLE = TableSpec(
    "decodable",
    "Each model's probes against their floors: the linear ones, if they were fitted",
    "model* target* k* layer* r2 low high found floor floor_r2 head",
)
EMERGENCE = TableSpec(
    "emergence",
    "Each model's best layer for each target",
    "model* target* k* layer head r2 low high floor_r2 above_floor found first_layer",
    above_floor=Column("number", "R² less its highest floor"),
    first_layer=Column("whole or blank", "The first layer where it is found"),
)
NEAREST = TableSpec(
    "nearest",
    "Each model's mean SPD to each algorithm",
    "model* reference* value low high nearest",
    nearest=Column("flag", "Whether it is the nearest, or ties with that"),
)
ACROSS_MODELS = (
    MODELS,
    REPLICATION,
    LAYER_REPLICATION,
    DECODABLE,
    EMERGENCE,
    NEAREST,
    SEED_MEANS,
    REPLICATED,
)


def combine(
    by_model: Mapping[str, Tables], axes: Mapping[str, Mapping[str, object]]
) -> dict[str, pd.DataFrame]:
    """Returns every model's tables end to end, with the tables that compare them.

    `axes` has every model of the grid, and `by_model` those whose jobs did not fail.
    """
    n_seeds = Counter(one["variant"] for one in axes.values() if one["final"])
    rows = [{"model": n, **axes[n], "n_seeds": n_seeds[axes[n]["variant"]]} for n in by_model]
    models = MODELS.make(pd.DataFrame(rows))
    combined = joined({**tables, **_summaries(tables)} for tables in by_model.values())
    verdicts = [VERDICTS.of(combined)] if VERDICTS.name in combined else []
    if TOKEN_VERDICTS.name in combined:
        own = TOKEN_VERDICTS.of(combined)
        verdicts.append(own.assign(target=own["target"] + " at " + own["token"]))
    final = models[models["final"]]
    if verdicts and len(final):
        combined[REPLICATION.name] = replication(pd.concat(verdicts), final)
    if LAYERS.name in combined and len(layers := LAYERS.of(combined).merge(final)):
        combined[LAYER_REPLICATION.name] = _layer_replication(layers)
    return {MODELS.name: models, **combined, **over_seeds(combined, final)}


def _layer_replication(layers: pd.DataFrame) -> pd.DataFrame:
    """A layer that is not explained has no rule, whichever program came nearest."""
    layers = layers.assign(rule=layers["rule"].where(layers["verdict"].isin(EXPLAINED), "none"))
    counts = layers.groupby(["variant", "layer", "rule", "verdict"]).size().rename("agreeing")
    counts = counts.reset_index().rename(columns={"variant": "model"})
    counts["n_seeds"] = counts["model"].map(seeds_of(layers))
    return LAYER_REPLICATION.make(counts.assign(replicates=replicates(counts)))


def _summaries(tables: Tables) -> dict[str, pd.DataFrame]:
    summaries = {}
    if PROBE_VERDICTS.name in tables:
        places = PROBE_VERDICTS.of(tables)
        places = places[places["head"] == places["head"].min()]
        summaries[DECODABLE] = places
        places = places.assign(above_floor=places["r2"] - places["floor_r2"].clip(lower=0))
        keys = ["target", "k"]
        first = places[places["found"]].groupby(keys)["layer"].min().rename("first_layer")
        best = places.sort_values(["found", "above_floor"], kind="stable").groupby(keys).tail(1)
        summaries[EMERGENCE] = best.join(first, keys).sort_values(keys)
    if BEHAVIOUR_MEANS.name in tables:
        spd = BEHAVIOUR_MEANS.of(tables).query("metric == 'spd'")
        nearest = NEAREST_BY.about("spd").subjects(tables, "nearest", "ties")
        summaries[NEAREST] = spd.assign(nearest=spd["reference"].isin(nearest))
    return {spec.name: spec.make(rows[list(spec.columns)]) for spec, rows in summaries.items()}


def replication(verdicts: pd.DataFrame, models: pd.DataFrame) -> pd.DataFrame:
    """Returns, for each variant and place, how many seeds gave each verdict.

    A tie for the most common goes to the weaker verdict.
    """
    table = verdicts.merge(models[["model", "variant"]])
    counts = table.groupby(["variant", *PLACE])["verdict"].value_counts().unstack(fill_value=0)
    counts = counts.reindex(columns=list(RUNGS), fill_value=0).rename_axis(columns=None)
    n_seeds = counts.index.get_level_values("variant").map(seeds_of(models))
    summary = {"verdict": counts.idxmax(axis=1), "agreeing": counts.max(axis=1), "n_seeds": n_seeds}
    counts = counts.assign(**summary).assign(replicates=replicates)
    return REPLICATION.make(counts.reset_index().rename(columns={"variant": "model"}))
