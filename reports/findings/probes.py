"""Where each target can be decoded, against its floors."""

from collections.abc import Iterator

import pandas as pd

from icl_lens.analyses.evidence import R2_MARGIN, Tables, decodable
from icl_lens.reports.findings.wording import Finding, fixed, with_interval
from icl_lens.reports.names import label, layer_span, listing
from icl_lens.tasks.iterates import FAMILIES

FLOORS = {
    "untrained": "an untrained model",
    "from_xty": "the true Xᵀy alone",
    "layer 0": "the embedding",
}


def findings(tables: Tables) -> Iterator[Finding]:
    probes = tables["probes"]
    cells = {head: decodable(tables, head) for head in sorted(set(probes["head"]))}
    for target in sorted(set(probes["target"]), key=lambda name: (name != "xty", name)):
        own = {head: table[table["target"] == target] for head, table in cells.items()}
        yield _target(target, own, probes[probes["target"] == target])
    shuffled = probes[probes["control"] == "shuffled"]
    if shuffled["low"].max() > R2_MARGIN:
        evidence = (
            f"Shuffled targets should score about 0, and reach {fixed(shuffled['r2'].max())}."
        )
        yield Finding("Do not trust these probes: something leaks.", evidence)


def where(cells: pd.DataFrame) -> str:
    """layers 1–3 (k = 4 and 8) and layer 2 (k = 16)"""
    ks: dict[str, list[int]] = {}
    for k, rows in cells.groupby("k"):
        ks.setdefault(layer_span(rows["layer"]), []).append(k)
    return "; ".join(f"{layers} (k = {listing(values)})" for layers, values in ks.items())


def _target(target: str, by_head: dict[str, pd.DataFrame], probes: pd.DataFrame) -> Finding:
    name = label(target)
    if any(cells["floor"].isna().any() for cells in by_head.values()):
        best = pd.concat(by_head.values()).sort_values("r2").iloc[-1]
        evidence = f"Its R² reaches {with_interval(best, 'r2')} at layer {best['layer']}."
        return Finding(f"{name} has no floor to be held against.", evidence, _missing(probes))
    found = {head: cells[cells["found"]] for head, cells in by_head.items() if cells["found"].any()}
    evidence = " ".join(_head(head, cells) for head, cells in by_head.items())
    if not found:
        claim = f"{name} does not beat its floor at any layer or k tried."
        limit = "That is no proof of absence."
        if all((c.groupby("k")["floor_r2"].max() > 1 - R2_MARGIN).all() for c in by_head.values()):
            limit = "Its floor is so near 1 that even a perfect probe may fail to beat it."
        return Finding(claim, evidence, f"{limit} {_missing(probes)}".strip())
    head, cells = next(iter(found.items()))
    how = f"{name} can be decoded linearly," if head == "linear" else f"An MLP decodes {name}"
    if head != "linear" and "linear" in by_head:
        how = f"{name} does not beat its floor with the linear head. An MLP decodes it"
    ks = sorted(set(cells["k"]))
    some = "" if len(ks) == probes["k"].nunique() else f" (at k = {listing(ks)} alone)"
    claim = f"{how} first at layer {cells['layer'].min()}{some}"
    single = cells[cells["single"]]
    if single.empty:
        claim += ", but only by pooling tokens."
        limit = f"For the {label(head)} head no token tried holds it: the probe may add it up."
    else:
        claim += f"; from a single token, first at layer {single['layer'].min()}."
        limit = f"A single token holds it at {where(single)}."
    if (doubtful := cells[cells["may_be"].notna()]).size:
        rivals = listing(map(label, sorted(set(doubtful["may_be"]))))
        limit += f" At {where(doubtful)}, {rivals} is decoded better and could account for it."
    if target.partition(":")[0] in FAMILIES:
        limit += " Neighbouring steps decode one another, so this does not place the step."
    if "fixed_w" in set(probes["control"]):
        twin = probes[(probes["control"] == "fixed_w") & (probes["head"] == head)]
        limit += f" A model trained with w fixed reaches {fixed(twin['r2'].max())}."
    return Finding(claim, evidence, f"{limit} {_missing(probes)}".strip())


def _head(head: str, cells: pd.DataFrame) -> str:
    found = cells[cells["found"]]
    best = (found if len(found) else cells).sort_values("r2", kind="stable").iloc[-1]
    start = f"beats its floors at {where(found)}, with at most" if len(found) else "reaches only"
    return (
        f"The {label(head)} head {start} R² = {with_interval(best, 'r2')} (layer {best['layer']}, "
        f"k = {best['k']}), where {FLOORS[best['floor']]} gives {fixed(best['floor_r2'])}."
    )


def _missing(probes: pd.DataFrame) -> str:
    layers, sentences = set(probes["layer"]), []
    if len(layers) <= max(layers):
        sentences.append(
            f"Only {layer_span(layers)} {'were' if len(layers) > 1 else 'was'} probed."
        )
    absent = ["an untrained model"] * ("untrained" not in set(probes["control"]))
    if absent := absent + ["layer 0"] * (0 not in layers):
        sentences.append(f"The floor from {' and from '.join(absent)} is missing.")
    return " ".join(sentences)
