"""Where each target can be decoded, against its floors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from icl_lens.analyses.decoding import probing
from icl_lens.analyses.programs.conclusions import PROGRAM
from icl_lens.probes.floors.twins import R2_MARGIN
from icl_lens.reports.lead import COMPUTES, HOW_SURE, RULED_OUT
from icl_lens.reports.names import label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.decoding.probe_figures import charts, in_order
from icl_lens.reports.wording import Finding, fixed, where, with_interval
from icl_lens.storage.tables import Tables
from icl_lens.tasks.references.iterates import FAMILIES

RULE = f"The rule: R² must exceed every floor by {R2_MARGIN}, and by the corrected intervals."
FLOOR_NAMES = {
    "untrained": "an untrained model could reach",
    "from_xty": "the true Xᵀy alone gives",
    "layer 0": "the embedding gives",
}


def findings(tables: Tables) -> Iterator[Finding]:
    probes, places = probing.PROBES.of(tables), probing.PROBE_VERDICTS.of(tables)
    for target in in_order(probes):
        by_kind = dict(list(places[places["target"] == target].groupby("head")))
        found = replace(_target(target, by_kind, probes[probes["target"] == target]), rule=RULE)
        yield found.shown_in("probe-maps", probing.PROBE_VERDICTS.name, target=target)
    yield from _twins(tables)
    if probing.LEAKS.subjects(tables, "yes"):
        evidence = f"Shuffled targets should score about 0, and reach {fixed(_shuffled(tables))}."
        yield Finding("Do not trust these probes: something leaks.", evidence)


def lead(tables: Tables) -> dict[str, str]:
    """Returns nothing if a program was accepted, which says more, or if the probes leak."""
    places = probing.PROBE_VERDICTS.of(tables)
    if PROGRAM.subjects(tables, "accepted") or probing.LEAKS.subjects(tables, "yes"):
        return {}
    firsts = places[places["found"]].groupby("target")["layer"].min()
    held = [f"{label(target)} from layer {layer}" for target, layer in firsts.items()]
    said = {COMPUTES: f"Probes can read {listing(held)}."} if held else {}
    if held:
        said[HOW_SURE] = "What probes read beats every floor. That alone does not show its use."
    if missing := [label(target) for target in in_order(places) if target not in firsts]:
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
    health = probing.TWIN_HEALTH.answers(tables)
    for fault in dict.fromkeys(word for word in health.values() if word != "sound"):
        faulty = list(map(int, probing.TWIN_HEALTH.subjects(tables, fault)))
        claim = f"The activations of {len(faulty)} of {len(health)} untrained twins have {fault}."
        if fault in probing.LEFT_OUT:
            yield Finding(claim, "Those are left out of the floor.")
            continue
        own = probing.TWIN_SPREADS.of(tables).query("twin in @faulty and model_spread > 0")
        ratios = own.set_index("layer").eval("spread / model_spread").sort_values()
        layer, ratio = list(ratios.items())[0 if fault == "collapsed" else -1]
        evidence = f"At layer {layer}, one varies {ratio:.1g} times as much as the model does."
        limit = "The floor may be too low. For a wrapped net, `untrained=` builds the twins."
        yield Finding(claim, evidence, limit)
    if probing.ENOUGH_TWINS.subjects(tables, "no"):
        limit = "Its spread over initialisations is unknown, so a small lead may be chance."
        yield Finding("The untrained floor rests on fewer than three twins.", "", limit)
    controls = set(probing.PROBES.of(tables)["control"])
    if probing.TWINS.name not in tables and "untrained" in controls:
        lacks = "They have one untrained twin, no matched swaps, and no check of what a token sees."
        yield Finding("These results were made under weaker controls.", lacks, "Run them again.")


def _shuffled(tables: Tables) -> float:
    return float(probing.PROBES.of(tables).query("control == 'shuffled'")["r2"].max())


def terms(tables: Tables) -> dict[str, str]:
    return {
        "Probes": "v̂ = f(sᵀH): H is one layer's residual stream up to the query, s ≥ 0 sums to 1, "
        "and f is linear or a two-layer MLP. One set of prompts fits them, a second makes every "
        "choice, and a third gives the score.",
        "Controls": "Untrained is the mean over twins with random weights. From Xᵀy alone gives "
        "the same head the true Xᵀy in place of activations. Best single token forbids pooling. "
        "Shuffled gives each prompt another's target, and must score about 0: its highest R² here "
        f"is {fixed(_shuffled(tables))}. A control that was not fitted at a layer repeats its "
        "nearest fit, which the column carried_from of probes.csv names.",
        "Beating the floors": "R² must exceed what a further untrained twin could reach, given "
        "the spread of those tried; that of layer 0; and, for weights, that of Xᵀy alone. It must "
        f"exceed each by {R2_MARGIN}, and by more than both intervals allow after a Bonferroni "
        "correction over the run's places. A single token is held against single tokens.",
    }


def _target(target: str, by_kind: dict[str, pd.DataFrame], probes: pd.DataFrame) -> Finding:
    name = label(target)
    if any(places["floor"].isna().any() for places in by_kind.values()):
        best = pd.concat(by_kind.values()).sort_values("r2").iloc[-1]
        evidence = f"Its R² reaches {with_interval(best, 'r2')} at layer {best['layer']}."
        return Finding(f"{name} has no floor to be held against.", evidence, _missing(probes))
    found = {kind: own[own["found"]] for kind, own in by_kind.items() if own["found"].any()}
    evidence = " ".join(_by_one_kind(kind, places) for kind, places in by_kind.items())
    if not found:
        claim = f"{name} does not beat its floor at any layer or k tried."
        limit = "That is no proof of absence."
        if all((c.groupby("k")["floor_r2"].max() > 1 - R2_MARGIN).all() for c in by_kind.values()):
            limit = "Its floor is so near 1 that even a perfect probe may fail to beat it."
        return Finding(claim, evidence, f"{limit} {_missing(probes)}".strip())
    kind, places = next(iter(found.items()))
    how = f"{name} can be decoded linearly," if kind == "linear" else f"An MLP decodes {name}"
    if kind != "linear" and "linear" in by_kind:
        how = f"{name} does not beat its floor with the linear head. An MLP decodes it"
    ks = sorted(set(places["k"]))
    some = "" if len(ks) == probes["k"].nunique() else f" (at k = {listing(ks)} alone)"
    claim = f"{how} first at layer {places['layer'].min()}{some}"
    single = places[places["single"]]
    if single.empty:
        claim += ", but only by pooling tokens."
        limit = f"For the {label(kind)} head no token tried holds it: the probe may add it up."
    else:
        claim += f"; from a single token, first at layer {single['layer'].min()}."
        limit = f"A single token holds it at {where(single)}."
    if (doubtful := places[places["may_be"].notna()]).size:
        rivals = listing(map(label, sorted(set(doubtful["may_be"]))))
        limit += f" At {where(doubtful)}, {rivals} could account for it."
    if target.partition(":")[0] in FAMILIES:
        limit += " Neighbouring steps decode one another, so this does not place the step."
    if "fixed_w" in set(probes["control"]):
        control = probes[(probes["control"] == "fixed_w") & (probes["head"] == kind)]
        limit += f" A model trained with w fixed reaches {fixed(control['r2'].max())}."
    return Finding(claim, evidence, f"{limit} {_missing(probes)}".strip())


def _by_one_kind(kind: str, places: pd.DataFrame) -> str:
    found = places[places["found"]]
    best = (found if len(found) else places).sort_values("r2", kind="stable").iloc[-1]
    start = f"beats its floors at {where(found)}, with at most" if len(found) else "reaches only"
    sentence = (
        f"The {label(kind)} head {start} R² = {with_interval(best, 'r2')} (layer {best['layer']}, "
        f"k = {best['k']}), where {FLOOR_NAMES[best['floor']]} {fixed(best['floor_r2'])}."
    )
    if best["single"] and best["single_floor_r2"] < best["floor_r2"]:
        ours, floor = fixed(best["single_r2"]), fixed(best["single_floor_r2"])
        sentence += f" The token {best['token']} alone gives {ours}, against a floor of {floor}."
    return sentence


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
