"""Where each target can be decoded, against its floors."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.decisions import DECISIONS
from icl_lens.analyses.decoding import probing
from icl_lens.analyses.programs.conclusions import PROGRAM
from icl_lens.analyses.programs.tables import LAYERS
from icl_lens.probes.floors.twins import R2_MARGIN
from icl_lens.reports.finding import SURE, Cell, Finding, Rows, sentences
from icl_lens.reports.lead import COMPUTES, HOW_SURE, RULED_OUT
from icl_lens.reports.names import in_prose, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.decoding import places as words
from icl_lens.reports.sections.decoding.probe_figures import charts, in_order
from icl_lens.reports.wording import fixed, where, with_interval
from icl_lens.storage.tables import Tables
from icl_lens.tasks.references.iterates import FAMILIES


def findings(tables: Tables) -> Iterator[Finding]:
    for target in in_order(probing.PROBES.of(tables)):
        yield _target(tables, target)
    yield from _twins(tables)
    if probing.LEAKS.subjects(tables, "yes"):
        rows = Rows(tables)
        highest = rows.take(probing.PROBES, _shuffled(tables))["r2"]
        evidence = f"Shuffled targets should score about 0, and reach {fixed(highest)}."
        yield Finding(rows, words.LEAKING, evidence, is_doubt=True)


def lead(tables: Tables) -> dict[str, str]:
    """Returns nothing if a program was accepted, which says more, or if the probes leak."""
    places = probing.PROBE_VERDICTS.of(tables)
    if PROGRAM.subjects(tables, "accepted") or probing.LEAKS.subjects(tables, "yes"):
        return {}
    firsts = places[places["found"]].groupby("target")["layer"].min()
    held = [f"{in_prose(target)} from layer {layer}" for target, layer in firsts.items()]
    said = {COMPUTES: f"Probes can read {listing(held)}."} if held else {}
    if held:
        said[HOW_SURE] = "What probes read beats every floor. That alone does not show its use."
    if missing := [in_prose(target) for target in in_order(places) if target not in firsts]:
        said[RULED_OUT] = f"No probe finds {listing(missing)}, which does not prove absence."
    return said


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    probes = probing.PROBES.of(tables)
    n_twins = probing.TWINS.of(tables)["twin"].nunique() if probing.TWINS.name in tables else 0
    twins = f"up to {n_twins} untrained twins" if n_twins else ""
    if n_twins and probes.query("control == 'untrained'")["carried_from"].notna().any():
        is_carried = probes["carried_from"].notna() & (probes["control"] == "untrained")
        fitted = layer_span(set(probes["layer"]) - set(probes[is_carried]["layer"]))
        twins += f" (fitted at {fitted} and where a verdict was open, and carried over elsewhere)"
    twins += ", " if twins else ""
    split = settings.get("prompts")
    sizes = f" ({listing(split.values())} prompts)" if isinstance(split, dict) else ""
    return (
        f"We probed {layer_span(probes['layer'])} for {listing(map(label, in_order(probes)))} at "
        f"k = {listing(sorted(set(probes['k'])))}, with "
        f"{listing(map(label, sorted(set(probes['head']))))} probes that pool positions (Akyürek "
        f"et al., 2023), fitted, chosen and scored on separate sets{sizes}. The controls were "
        f"{twins}the embedding and shuffled targets, with a margin of {R2_MARGIN} in R² and a "
        "Bonferroni correction."
    )


def _twins(tables: Tables) -> Iterator[Finding]:
    health, spreads = probing.TWIN_HEALTH.answers(tables), probing.TWIN_SPREADS.or_empty(tables)
    for fault in dict.fromkeys(word for word in health.values() if word != "sound"):
        rows, faulty = Rows(tables), list(map(int, probing.TWIN_HEALTH.subjects(tables, fault)))
        rows.take(DECISIONS, probing.TWIN_HEALTH.rows(tables))
        claim = f"The activations of {len(faulty)} of {len(health)} untrained twins have {fault}."
        if fault in probing.LEFT_OUT:
            yield Finding(rows, claim, "Those are left out of the floor.")
            continue
        own = spreads[spreads["twin"].isin(faulty) & (spreads["model_spread"] > 0)]
        by_ratio = own.assign(ratio=own["spread"] / own["model_spread"]).sort_values("ratio")
        worst = rows.take(probing.TWIN_SPREADS, by_ratio.iloc[0 if fault == "collapsed" else -1])
        evidence = (
            f"At layer {worst['layer']}, one varies by {worst['spread']:.2g} between prompts, and "
            f"the model by {worst['model_spread']:.2g}. The floor may be too low."
        )
        advice = "For a wrapped net, `untrained=` builds the twins."
        yield Finding(rows, claim, evidence, advice, is_doubt=True)
    if probing.ENOUGH_TWINS.subjects(tables, "no"):
        (rows := Rows(tables)).take(DECISIONS, probing.ENOUGH_TWINS.rows(tables))
        claim = "The untrained floor rests on fewer than three twins."
        evidence = "Its spread over initialisations is unknown, so a small lead may be chance."
        yield Finding(rows, claim, evidence, is_doubt=True)
    untrained = probing.PROBES.of(tables).query("control == 'untrained'")
    if probing.TWINS.name not in tables and len(untrained):
        (rows := Rows(tables)).take(probing.PROBES, untrained)
        claim = "These results were made under weaker controls."
        lacks = "They have one untrained twin, no matched swaps, and no check of what a token sees."
        yield Finding(rows, claim, f"{lacks} Run them again.", is_doubt=True)


def _shuffled(tables: Tables) -> pd.Series:
    """Returns the highest score of shuffled targets."""
    return probing.PROBES.of(tables).query("control == 'shuffled'").sort_values("r2").iloc[-1]


def terms(tables: Tables) -> dict[str, str]:
    return {
        "Probes": "v̂ = f(sᵀH): H is one layer's residual stream up to the query, s ≥ 0 sums to 1, "
        "and f is linear or a two-layer MLP. One set of prompts fits them, a second makes every "
        "choice, and a third gives the score.",
        "Controls": "Untrained is the mean over twins with random weights. From Xᵀy alone gives "
        "the same head the true Xᵀy in place of activations. Best single token forbids pooling. "
        "Shuffled gives each prompt another's target, and must score about 0: its highest R² here "
        f"is {fixed(_shuffled(tables)['r2'])}. A control that was not fitted at a layer repeats "
        "its nearest fit, which the column carried_from of probes.csv names.",
        "Beating the floors": "R² must exceed what a further untrained twin could reach, given "
        "the spread of those tried; that of layer 0; and, for weights, that of Xᵀy alone. It must "
        f"exceed each by {R2_MARGIN}, and by more than both intervals allow after a Bonferroni "
        "correction over the run's places. A single token is held against single tokens.",
    }


def _target(tables: Tables, target: str) -> Finding:
    rows, name, kinds = Rows(tables), in_prose(target), probing.PROBE_VERDICTS
    probes = probing.PROBES.of(tables)[lambda table: table["target"] == target]
    every = kinds.of(tables)[lambda table: table["target"] == target]
    by_kind = dict(list(every.groupby("head")))
    figures = ["probe-maps", *(f"probes-{kind}" for kind in by_kind)]
    said = partial(Finding, rows, figures=figures, own_rule=words.RULE)
    if missing := _missing(probes):
        rows.take(kinds, every.drop_duplicates("layer"))
    if every["floor"].isna().any():
        best = rows.take(kinds, every.loc[every["r2"].idxmax()])
        evidence = f"Its R² reaches {with_interval(best, 'r2')} at layer {best['layer']}."
        return said(f"{name} has no floor to be held against.", evidence, missing)
    bests = [
        rows.take(kinds, own.sort_values(["found", "r2"]).iloc[-1]) for own in by_kind.values()
    ]
    evidence = " ".join(
        f"The {label(best['head'])} head does best at layer {best['layer']}, k = {best['k']}: "
        f"{words.score(best)}."
        for best in bests
    )
    found = dict(list(words.with_verdicts(rows.take(kinds, every[every["found"]])).groupby("head")))
    if not found:
        limit = "That is no proof of absence."
        if all((c.groupby("k")["floor_r2"].max() > 1 - R2_MARGIN).all() for c in by_kind.values()):
            limit = "Its floor is so near 1 that even a perfect probe may fail to beat it."
        claim = f"{name} does not beat its floor at any layer or k tried."
        return said(claim, evidence, sentences(limit, missing))
    kind, places = next(iter(found.items()))
    claim, limit = _first_found(name, kind, places, "linear" in by_kind, every["k"].nunique())
    if target.partition(":")[0] in FAMILIES:
        limit += " Neighbouring steps decode one another, so this does not place the step."
    if len(control := probes[(probes["control"] == "fixed_w") & (probes["head"] == kind)]):
        highest = rows.take(probing.PROBES, control.loc[control["r2"].idxmax()])
        limit += f" A model trained with w fixed reaches {fixed(highest['r2'])}."
    more = [f"The {label(k)} head beats its floors at {where(own)}." for k, own in found.items()]
    more += dict.fromkeys(map(words.one_token, bests))
    cells = list(_cells(tables, found, every["k"].nunique()))
    return said(claim, evidence, sentences(limit, missing), more=sentences(*more), cells=cells)


def _first_found(
    name: str, kind: str, places: pd.DataFrame, tried_linear: bool, n_k: int
) -> tuple[str, str]:
    """Returns the claim and its limit, for the places where one kind of probe finds a target."""
    how = f"{name} can be decoded linearly," if kind == "linear" else f"An MLP decodes {name}"
    if kind != "linear" and tried_linear:
        how = f"{name} does not beat its floor with the linear head, and an MLP decodes it"
    ks = sorted(places[places["layer"] == places["layer"].min()]["k"])
    alone = " alone" if len(ks) == places["k"].nunique() else ""
    some = "" if len(ks) == n_k else f" (at k = {listing(ks)}{alone})"
    claim = f"{how} first at layer {places['layer'].min()}{some}"
    if len(single := places[places["single"]]):
        claim += f"; from a single token, first at layer {single['layer'].min()}."
        limit = f"A single token holds it at {where(single)}."
    else:
        claim += ", but only by pooling tokens."
        limit = f"For the {label(kind)} head no token tried holds it: the probe may add it up."
    if len(doubtful := places.dropna(subset="may_be")):
        limit += f" At {where(doubtful)}, {words.rivals(doubtful)} could account for it."
    return claim, limit


def _cells(tables: Tables, found: dict[str, pd.DataFrame], n_k: int) -> Iterator[Cell]:
    """The linear head's come last, so that an MLP's stand only where it found nothing."""
    if probing.LEAKS.subjects(tables, "yes"):
        return
    for kind in sorted(found, reverse=True):
        for cell in words.cells(found[kind], n_k, "" if kind == "linear" else ", by an MLP"):
            yield cell
            if LAYERS.name not in tables:
                sure = f"Probes find {in_prose(cell.subject)}, which is not shown to be used"
                yield Cell(cell.layer, SURE, sure, cell.subject)


def _missing(probes: pd.DataFrame) -> str:
    layers, sentences = set(probes["layer"]), []
    if len(layers) <= max(layers):
        verb = "were" if len(layers) > 1 else "was"
        sentences.append(f"Only {layer_span(layers)} {verb} probed.")
    present = {"an untrained model": "untrained" in set(probes["control"]), "layer 0": 0 in layers}
    if absent := [floor for floor, is_there in present.items() if not is_there]:
        sentences.append(f"The floor from {' and from '.join(absent)} is missing.")
    return " ".join(sentences)


TITLE = "Where can each quantity be decoded?"
PRESENTER = Presenter(probing.Probing, TITLE, charts, findings, terms, lead, method)
