"""What is said of each layer's rule."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from icl_lens.analyses.programs import conclusions
from icl_lens.analyses.programs import tables as specs
from icl_lens.reports.finding import HOLDS, SURE, UPDATE, Cell, Finding, Rows, sentences
from icl_lens.reports.names import label, layer_span, listing
from icl_lens.reports.sections.programs.tests import faults
from icl_lens.reports.wording import some_of, span
from icl_lens.storage.tables import Tables

VERDICTS = ("identified", "consistent", "unexplained", "idle")


def by_layer(table: pd.DataFrame) -> str:
    """Returns one sentence that gives every layer's verdict, the surest first."""
    parts = []
    for verdict in VERDICTS:
        rows = table[table["verdict"] == verdict]
        for rule, own in rows.groupby(
            "rule" if verdict in specs.EXPLAINED else "verdict", sort=False
        ):
            name, verb = label(rule), "are" if len(own) > 1 else "is"
            how = {"identified": f" as {name}", "consistent": f" with {name} and with other rules"}
            parts.append(f"{layer_span(own['layer'])} {verb} {verdict}{how.get(verdict, '')}")
    sentence = "; ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _fault(row: Any) -> str:
    is_early = row["rule"] == "none"
    return "takes no step, and one is needed" if is_early else faults(row["failed"].split(", "))


def shortfalls(table: pd.DataFrame) -> list[str]:
    """Returns a clause for each way in which the program fails at some layers."""
    failing = table[table["verdict"] == "unexplained"]
    by_fault = failing.groupby(
        [_fault(row) for _, row in failing.iterrows()] or "layer", sort=False
    )
    return [f"at {layer_span(own['layer'])} it {fault}" for fault, own in by_fault]


def ties(table: pd.DataFrame) -> list[str]:
    """Returns a clause for each rule that is the nearest to do as well at some layers."""
    tied = table[table["verdict"] == "consistent"]
    nearest = tied.groupby(tied["ties"].map(lambda names: names.split(", ")[0]), sort=False)
    return [f"at {layer_span(own['layer'])} {label(name)} does as well" for name, own in nearest]


def _is_untested(row: Any) -> bool:
    counts = row.get("edits_count")
    return row["verdict"] in specs.EXPLAINED and pd.notna(counts) and not counts


def untested(table: pd.DataFrame) -> list[str]:
    """Returns a clause on the layers that pass without the test of edits, if there are any."""
    layers = [row["layer"] for _, row in table.iterrows() if _is_untested(row)]
    return [f"at {layer_span(layers)} edits move too little to test it"] if layers else []


def finding(tables: Tables) -> Finding:
    table = (rows := Rows(tables)).take(specs.LAYERS, specs.LAYERS.of(tables))
    named, evidence, more = table[table["verdict"] == "identified"], [], []
    if short := shortfalls(table):
        evidence.append(f"The program falls short: {'; '.join(short)}.")
    if tied := "; ".join([*ties(table), *untested(table)]):
        evidence.append(f"A{tied[1:]}.")
    if len(edits := named["edit_correlation"].dropna()):
        more.append(f"Where a rule is identified, edits correlate by {span(edits)}.")
    for names, own in table[table["verdict"] == "consistent"].groupby("ties", sort=False):
        rivals = listing(map(label, names.split(", ")))
        more.append(f"At {layer_span(own['layer'])}, the tests cannot tell it from {rivals}.")
    limit = "A rule is identified among those tried, and one that was not tried could do as well."
    return Finding(
        rows,
        by_layer(table),
        sentences(*evidence),
        limit if len(named) else "",
        more=sentences(*more),
        figures=["program"],
        cells=[cell for _, row in table.iterrows() for cell in _cells(rows, row)],
    )


def how_sure(row: Any) -> str:
    """Returns the verdict of a row of `program_layers`, with its reason."""
    caveat = "; edits move too little here to test it" if _is_untested(row) else ""
    if row["verdict"] == "consistent":
        rivals = some_of(list(map(label, row["ties"].split(", "))), 2)
        return f"Consistent, but not told from {rivals}{caveat}"
    if row["verdict"] == "unexplained":
        return f"Unexplained: the program {_fault(row)}"
    if row["verdict"] == "identified":
        return f"Identified: every other rule tried does worse{caveat}"
    return "Idle: no step is taken, and none is needed"


def _cells(rows: Rows, row: pd.Series) -> Iterator[Cell]:
    layer, tables = row["layer"], rows.tables
    yield Cell(layer, SURE, how_sure(row))
    is_accepted = conclusions.PROGRAM.subjects(tables, "accepted")
    step = conclusions.STEP_OF_LAYER.answers(tables).get(str(layer))
    if row["verdict"] == "unexplained" and is_accepted and row["rule"] != "none":
        yield Cell(layer, UPDATE, f"Step {step} of {label(row['rule'])} is not confirmed")
        return
    if row["verdict"] not in specs.EXPLAINED:
        yield Cell(
            layer, UPDATE, "No step of the program" if row["verdict"] == "idle" else "Not found"
        )
        return
    whole = "" if is_accepted else ", in a program that is not accepted"
    yield Cell(layer, UPDATE, f"Step {step} of {label(row['rule'])}{whole}")
    # A layer passes only if each register that the program carries on is decoded there.
    carried = {"answer", *specs.EDITS.of_chosen(tables)["part"]}
    states = specs.STATES.of_chosen(tables)
    there = rows.take(
        specs.STATES, states[states["part"].isin(carried) & (states["layer"] == layer)]
    )
    if len(there):
        state = f"{'' if is_accepted else 'nearest '}program's state"
        yield Cell(layer, HOLDS, f"the {state} ({listing(there['part'].unique())})", "state")
