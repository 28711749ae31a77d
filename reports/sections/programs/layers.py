"""What is said of each layer's rule."""

import pandas as pd

from icl_lens.analyses.programs import tables as specs
from icl_lens.reports.names import label, layer_span, listing
from icl_lens.reports.sections.programs.tests import faults
from icl_lens.reports.wording import Finding, fixed
from icl_lens.storage.tables import Tables

VERDICTS = ("identified", "consistent", "unexplained", "idle")


def by_layer(tables: Tables) -> str:
    """Returns one sentence that gives every layer's verdict, the surest first."""
    table, parts = specs.LAYERS.of(tables), []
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


def finding(tables: Tables) -> Finding:
    table, said = specs.LAYERS.of(tables), []
    named = table[table["verdict"] == "identified"]
    if len(edited := named.dropna(subset="edit_correlation")):
        said.append(
            f"Where a rule is identified, edits correlate by {_span(edited['edit_correlation'])}."
        )
    for ties, rows in table[table["verdict"] == "consistent"].groupby("ties", sort=False):
        rivals = listing(map(label, ties.split(", ")))
        said.append(f"At {layer_span(rows['layer'])}, the tests cannot tell it from {rivals}.")
    failing = table[table["verdict"] == "unexplained"]
    reasons = [
        f"at {layer_span(rows['layer'])} it {faults(failed.split(', '))}"
        for failed, rows in failing[failing["rule"] != "none"].groupby("failed", sort=False)
    ]
    if len(early := failing[failing["rule"] == "none"]):
        reasons.insert(0, f"at {layer_span(early['layer'])} it takes no step, and one is needed")
    if reasons:
        said.append(f"The program falls short: {'; '.join(reasons)}.")
    limit = "A rule is identified among those tried, and one that was not tried could do as well."
    return Finding(by_layer(tables), " ".join(said), limit if len(named) else "")


def _span(values: pd.Series) -> str:
    return " to ".join(dict.fromkeys([fixed(values.min()), fixed(values.max())]))
