"""What holds across the seeds, sizes and checkpoints of a sweep."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from icl_lens.analyses.across.replication import (
    ACROSS_MODELS,
    EMERGENCE,
    LAYER_REPLICATION,
    MODELS,
    NEAREST,
    REPLICATION,
)
from icl_lens.analyses.across.seeds import FEWEST_SEEDS, REPLICATED, SEED_MEANS, replicates
from icl_lens.analyses.behaviour.competence import BEATS_CONSTANT
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.reports.names import algorithm_label, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.across.replication_figures import charts
from icl_lens.reports.wording import Finding, precise, small, some_of, where
from icl_lens.storage.tables import Tables


def findings(tables: Tables) -> Iterator[Finding]:
    yield from _not_learnt(tables)
    for variant, models in MODELS.of(tables).groupby("variant", sort=False):
        final = models[models["final"]]
        n_seeds = int(models["n_seeds"].max())
        if len(final) < n_seeds:
            claim = f"In {variant}, {_seeds(n_seeds - len(final), n_seeds)} failed."
            yield Finding(claim, "A seed that failed agrees with no other, so nothing replicates.")
        if NEAREST.name in tables and len(final):
            yield _nearest(variant, NEAREST.of(tables).merge(final), n_seeds)
        if REPLICATION.name in tables and len(final) > 1:
            yield _replicates(variant, REPLICATION.of(tables).query("model == @variant"))
        if len(layers := LAYER_REPLICATION.or_empty(tables).query("model == @variant")):
            yield _layers(variant, layers).shown_in("", LAYER_REPLICATION.name, model=variant)
        if SEED_MEANS.name in tables and len(final) > 1:
            yield _on_average(variant, SEED_MEANS.of(tables).query("model == @variant"), n_seeds)
        if REPLICATED.name in tables and len(final) > 1:
            yield _decisions(variant, REPLICATED.of(tables).query("model == @variant"))
        if EMERGENCE.name in tables:
            yield from _appears(variant, EMERGENCE.of(tables).merge(models), n_seeds)


def _not_learnt(tables: Tables) -> Iterator[Finding]:
    names = MODELS.of(tables)["model"]
    answers = {name: BEATS_CONSTANT.answers(tables, name).get("model") for name in names}
    if failing := [name for name, answer in answers.items() if answer == "no"]:
        claim = f"{len(failing)} of {len(names)} models are not shown to do their task."
        limit = "What is found in them says little about in-context learning."
        yield Finding(claim, f"No better than a constant answer: {some_of(failing)}.", limit)


def _on_average(variant: str, means: pd.DataFrame, n_seeds: int) -> Finding:
    n_measured = means["n_seeds"].max()
    means = means[means["n_seeds"] == n_measured].dropna(subset="low")
    seeds = f"{n_seeds} seeds" if n_measured == n_seeds else _seeds(n_measured, n_seeds)
    if means.empty:
        claim = f"{variant} has {seeds}, too few for an interval across them."
        return Finding(claim, "A claim about the recipe needs at least three.")

    def mean(row: pd.Series) -> str:
        return precise(row["value"], row["low"], row["high"], 2)

    errors, spds = (
        means[means["measure"] == one].nsmallest(1, "value") for one in ("error", "spd")
    )
    parts = [f"the squared error is {mean(row)}" for _, row in errors.iterrows()]
    for _, row in spds.iterrows():
        parts.append(f"the least SPD is {mean(row)}, to {algorithm_label(row['reference'])}")
    for target, own in means.query("control == 'none'").groupby("target"):
        row = own.loc[own["value"].idxmax()]
        place = f"{label(row['head'])} head, layer {row['layer']}, k = {row['k']}"
        parts.append(f"the highest R² for {label(target)} is {mean(row)} ({place})")
    limit = "These are 95% t-intervals, and the highest and least were chosen on the same seeds."
    return Finding(f"Across {seeds} of {variant}, {'; '.join(parts)}.", "", limit)


def _decisions(variant: str, table: pd.DataFrame) -> Finding:
    n_seeds, split = table["n_seeds"].max(), table[table["agreeing"] < table["n_seeds"]]
    claim = (
        f"In {variant}, {replicates(table).sum()} of {len(table)} decisions replicate in all "
        f"{n_seeds} seeds."
    )
    if n_seeds < FEWEST_SEEDS:
        shared = len(table) - len(split)
        claim = f"In {variant}, {shared} of {len(table)} decisions are the same in both seeds."
    others = [
        f"“{row.question}: {row.subject}, {row.answer}” ({_seeds(row.agreeing, n_seeds)})"
        for row in split.sort_values("agreeing", ascending=False, kind="stable").itertuples()
    ]
    return Finding(claim, f"The others are {some_of(others)}." if others else "", _too_few(n_seeds))


def _layers(variant: str, table: pd.DataFrame) -> Finding:
    """Gives each layer's most common verdict. A tie goes to the weaker one."""
    n_seeds, weakest_first = (
        table["n_seeds"].max(),
        ["unexplained", "idle", "consistent", "identified"],
    )
    table = table.assign(strength=table["verdict"].map(weakest_first.index))
    usual = (
        table.sort_values(["agreeing", "strength"], ascending=[False, True])
        .groupby("layer")
        .head(1)
    )
    words, parts = {"identified": "identified as {}", "consistent": "consistent with {}"}, []
    groups = usual.sort_values("layer").groupby(["verdict", "rule", "agreeing"], sort=False)
    for (verdict, rule, n), rows in groups:
        said = words.get(verdict, verdict).format(label(rule))
        parts.append(f"{layer_span(rows['layer'])}, {said} ({_seeds(n, n_seeds)})")
    n_replicated = usual["replicates"].sum()
    claim = f"In {variant}, the verdicts of {n_replicated} of {len(usual)} layers replicate."
    return Finding(claim, f"The most common verdicts are {'; '.join(parts)}.", _too_few(n_seeds))


def _too_few(n_seeds: int) -> str:
    is_enough = n_seeds >= FEWEST_SEEDS
    return "" if is_enough else f"That is no replication, which takes {FEWEST_SEEDS} seeds or more."


def _nearest(variant: str, table: pd.DataFrame, n_seeds: int) -> Finding:
    chosen = table[table["nearest"]].sort_values("value", kind="stable")
    nearest = chosen.groupby("model")["reference"].agg(
        lambda names: " or ".join(sorted(map(algorithm_label, names)))
    )
    parts = [f"{name} ({_seeds(n, n_seeds)})" for name, n in Counter(nearest).most_common()]
    least = chosen.groupby("model")["value"].min()
    span = " to ".join(dict.fromkeys([small(least.min()), small(least.max())]))
    return Finding(f"{variant} is nearest {listing(parts)}.", f"The mean SPD to it is {span}.")


def _replicates(variant: str, places: pd.DataFrame) -> Finding:
    n_seeds, n_finished = places["n_seeds"].max(), places[list(RUNGS)].sum(axis=1)
    positive = places[places["not_found"] < n_finished]
    finished = f"the {n_finished.max()} of {n_seeds} seeds that finished"
    is_whole = n_finished.max() == n_seeds
    if positive.empty:
        seeds = f"{n_seeds} seeds" if is_whole else finished
        return Finding(f"In {variant}, nothing is found in any of {seeds}.", "")
    agreed = positive[positive["agreeing"] == n_finished.max()]
    everyone = f"all {n_seeds} seeds" if n_seeds >= FEWEST_SEEDS else "both seeds"
    claim = (
        f"In {variant}, {everyone if is_whole else finished} agree on {len(agreed)} of the "
        f"{len(positive)} places where any seed finds something."
    )
    evidence = " ".join(
        f"{label(target)} is {verdict} at {where(rows)}."
        for (target, verdict), rows in agreed.groupby(["target", "verdict"])
    )
    limit = "A verdict that only some seeds give belongs to those models alone."
    return Finding(claim, evidence, _too_few(n_seeds) or limit)


def _appears(variant: str, table: pd.DataFrame, n_seeds: int) -> Iterator[Finding]:
    k = table["k"].max()
    for target, rows in table[table["k"] == k].groupby("target"):
        found = rows[rows["found"]]
        name = f"In {variant}, by the {label(rows['head'].iloc[0])} head, {label(target)}"
        if found.empty:
            claim = f"{name} never beats its floors at k = {k}."
            yield Finding(claim, "", "That is no proof of absence.")
        elif rows["step"].nunique() > 1 and found["step"].notna().any():
            first = found.groupby("seed")["step"].min().dropna()
            steps = [f"{step} ({_seeds(n, n_seeds)})" for step, n in sorted(Counter(first).items())]
            analysed = listing(sorted(set(rows["step"].dropna())))
            evidence = f"The steps analysed were {analysed}, at k = {k}."
            yield Finding(f"{name} first beats its floors at step {listing(steps)}.", evidence)
        else:
            counts = sorted(Counter(found.groupby("seed")["first_layer"].last()).items())
            layers = [f"{layer} ({_seeds(n, n_seeds)})" for layer, n in counts]
            claim = f"{name} is first found at layer {listing(layers)}."
            yield Finding(claim, f"That is at k = {k}.")


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    models = MODELS.of(tables)
    return (
        f"The sweep has {len(models)} models or checkpoints, of {models['variant'].nunique()} "
        "variants. Intervals across seeds are t-intervals, and need three seeds."
    )


def _seeds(n: int, total: int) -> str:
    return "one seed" if total == 1 else f"{n} of {total} seeds"


PRESENTER = Presenter(
    ACROSS_MODELS, "Across models", charts, findings, method=method, across_models=True
)
