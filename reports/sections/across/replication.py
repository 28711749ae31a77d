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
from icl_lens.analyses.decisions import DECISIONS
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.reports.finding import Finding, Rows, sentences
from icl_lens.reports.names import algorithm_label, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.across.replication_figures import charts
from icl_lens.reports.wording import precise, small, some_of, span, where
from icl_lens.storage.tables import Tables, TableSpec


def findings(tables: Tables) -> Iterator[Finding]:
    yield from _not_learnt(tables)
    for variant, models in MODELS.of(tables).groupby("variant", sort=False):
        yield from _of_variant(tables, variant, models)


def _of_variant(tables: Tables, variant: str, models: pd.DataFrame) -> Iterator[Finding]:
    final, n_seeds = models[models["final"]], int(models["n_seeds"].max())

    def own(spec: TableSpec) -> tuple[Rows, pd.DataFrame]:
        rows, table = Rows(tables), spec.of(tables)
        return rows, rows.take(spec, table[table["model"] == variant])

    if len(final) < n_seeds:
        (rows := Rows(tables)).take(MODELS, models)
        claim = f"In {variant}, {_seeds(n_seeds - len(final), n_seeds)} failed."
        yield Finding(
            rows, claim, "A seed that failed agrees with no other, so nothing replicates."
        )
    if NEAREST.name in tables and len(final):
        yield _nearest(Rows(tables), variant, final, n_seeds)
    if REPLICATION.name in tables and len(final) > 1:
        yield _replicates(variant, *own(REPLICATION))
    if variant in set(LAYER_REPLICATION.or_empty(tables)["model"]):
        yield _layers(variant, *own(LAYER_REPLICATION))
    if SEED_MEANS.name in tables and len(final) > 1:
        yield _on_average(Rows(tables), variant, final, n_seeds)
    if REPLICATED.name in tables and len(final) > 1:
        yield _decisions(variant, *own(REPLICATED))
    if EMERGENCE.name in tables:
        yield from _appears(tables, variant, models, n_seeds)


def _not_learnt(tables: Tables) -> Iterator[Finding]:
    names = MODELS.of(tables)["model"]
    answers = {name: BEATS_CONSTANT.answers(tables, name).get("model") for name in names}
    if failing := [name for name, answer in answers.items() if answer == "no"]:
        claim = f"{len(failing)} of {len(names)} models are not shown to do their task."
        limit = "What is found in them says little about in-context learning."
        (rows := Rows(tables)).take(DECISIONS, BEATS_CONSTANT.rows(tables))
        yield Finding(rows, claim, f"No better than a constant answer: {some_of(failing)}.", limit)


def _on_average(rows: Rows, variant: str, models: pd.DataFrame, n_seeds: int) -> Finding:
    rows.take(MODELS, models)
    means = SEED_MEANS.of(rows.tables).query("model == @variant")
    n_measured = means["n_seeds"].max()
    means = means[means["n_seeds"] == n_measured].dropna(subset="low")
    seeds = f"{n_seeds} seeds" if n_measured == n_seeds else _seeds(n_measured, n_seeds)
    if means.empty:
        claim = f"{variant} has {seeds}, too few for an interval across them."
        return Finding(rows, claim, "A claim about the recipe needs at least three.")

    def mean(row: pd.Series) -> str:
        return precise(rows.take(SEED_MEANS, row)["value"], row["low"], row["high"], 2)

    errors, spds = (
        means[means["measure"] == one].nsmallest(1, "value") for one in ("error", "spd")
    )
    parts = [f"the squared error is {mean(row)}" for _, row in errors.iterrows()]
    for _, row in spds.iterrows():
        parts.append(f"the least SPD is {mean(row)}, to {algorithm_label(row['reference'])}")
    highest = []
    for target, own in means.query("control == 'none'").groupby("target"):
        row = own.loc[own["value"].idxmax()]
        place = f"{label(row['head'])} head, layer {row['layer']}, k = {row['k']}"
        highest.append(f"{mean(row)} for {label(target)} ({place})")
    parts += [f"the highest R² is {listing(highest)}"] if highest else []
    first, *others = parts or ["no error, SPD or R² was measured"]
    evidence = sentences(*(f"T{part[1:]}." for part in others))
    limit = "These are t-intervals, and the highest and least were chosen on the same seeds."
    return Finding(rows, f"Across {seeds} of {variant}, {first}.", evidence, limit)


def _decisions(variant: str, rows: Rows, table: pd.DataFrame) -> Finding:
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
    evidence = f"The others are {some_of(others)}." if others else ""
    return Finding(rows, claim, sentences(evidence, _too_few(n_seeds)))


def _layers(variant: str, rows: Rows, table: pd.DataFrame) -> Finding:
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
    for (verdict, rule, n), own in groups:
        said = words.get(verdict, verdict).format(label(rule))
        parts.append(f"{layer_span(own['layer'])}, {said} ({_seeds(n, n_seeds)})")
    n_replicated = usual["replicates"].sum()
    claim = f"In {variant}, the verdicts of {n_replicated} of {len(usual)} layers replicate."
    evidence = f"The most common verdicts are {'; '.join(parts)}."
    return Finding(rows, claim, sentences(evidence, _too_few(n_seeds)))


def _too_few(n_seeds: int) -> str:
    return "" if n_seeds >= FEWEST_SEEDS else "That is no replication, which takes more seeds."


def _nearest(rows: Rows, variant: str, models: pd.DataFrame, n_seeds: int) -> Finding:
    table = NEAREST.of(rows.tables).merge(rows.take(MODELS, models))
    chosen = rows.take(NEAREST, table[table["nearest"]]).sort_values("value", kind="stable")
    nearest = chosen.groupby("model")["reference"].agg(
        lambda names: " or ".join(sorted(map(algorithm_label, names)))
    )
    parts = [f"{name} ({_seeds(n, n_seeds)})" for name, n in Counter(nearest).most_common()]
    least = chosen.groupby("model")["value"].min()
    claim = f"{variant} is nearest {listing(parts)}."
    return Finding(rows, claim, f"The mean SPD to it is {span(least, small)}.")


def _replicates(variant: str, rows: Rows, places: pd.DataFrame) -> Finding:
    n_seeds, n_finished = places["n_seeds"].max(), places[list(RUNGS)].sum(axis=1)
    positive = places[places["not_found"] < n_finished]
    finished = f"the {n_finished.max()} of {n_seeds} seeds that finished"
    is_whole = n_finished.max() == n_seeds
    if positive.empty:
        seeds = f"{n_seeds} seeds" if is_whole else finished
        return Finding(rows, f"In {variant}, nothing is found in any of {seeds}.")
    agreed = positive[positive["agreeing"] == n_finished.max()]
    everyone = f"all {n_seeds} seeds" if n_seeds >= FEWEST_SEEDS else "both seeds"
    claim = (
        f"In {variant}, {everyone if is_whole else finished} agree on {len(agreed)} of the "
        f"{len(positive)} places where any seed finds something."
    )
    shared = [
        f"{label(target)} is {verdict} at {where(own)}."
        for (target, verdict), own in agreed.groupby(["target", "verdict"])
    ]
    limit = "A verdict that only some seeds give belongs to those models alone."
    first = [*filter(None, [_too_few(n_seeds)]), *shared]
    return Finding(rows, claim, sentences(*first[:2]), limit, more=sentences(*first[2:]))


def _appears(tables: Tables, variant: str, models: pd.DataFrame, n_seeds: int) -> Iterator[Finding]:
    table = EMERGENCE.of(tables).merge(models)
    k = table["k"].max()
    for target, own in table[table["k"] == k].groupby("target"):
        (rows := Rows(tables)).take(MODELS, models)
        found = rows.take(EMERGENCE, own)[own["found"]]
        name = f"In {variant}, by the {label(own['head'].iloc[0])} head, {label(target)}"
        if found.empty:
            claim = f"{name} never beats its floors at k = {k}."
            yield Finding(rows, claim, "That is no proof of absence.")
        elif own["step"].nunique() > 1 and found["step"].notna().any():
            first = found.groupby("seed")["step"].min().dropna()
            steps = [f"{step} ({_seeds(n, n_seeds)})" for step, n in sorted(Counter(first).items())]
            analysed = listing(sorted(set(own["step"].dropna())))
            evidence = f"The steps analysed were {analysed}, at k = {k}."
            claim = f"{name} first beats its floors at step {listing(steps)}."
            yield Finding(rows, claim, evidence)
        else:
            counts = sorted(Counter(found.groupby("seed")["first_layer"].last()).items())
            layers = [f"{layer} ({_seeds(n, n_seeds)})" for layer, n in counts]
            claim = f"{name} is first found at layer {listing(layers)}."
            yield Finding(rows, claim, f"That is at k = {k}.")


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
