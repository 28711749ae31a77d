"""What the Program view takes from the report: its table of layers, the rule with its terms, and
what it says of one layer."""

from typing import Any, NamedTuple

from dash import html

from icl_lens.analyses.one_prompt.stepping import Stepper
from icl_lens.analyses.programs import conclusions
from icl_lens.analyses.programs import tables as specs
from icl_lens.reports.finding import sentences
from icl_lens.reports.layers import NOTHING, TITLES, LayerTable
from icl_lens.reports.names import label
from icl_lens.reports.sections.programs import evidence
from icl_lens.reports.sections.programs.findings import STEP, formula, plainly, symbols
from icl_lens.reports.wording import with_interval
from icl_lens.storage.tables import Tables


def layer_table(table: LayerTable, selected: int) -> list[Any]:
    """Returns the table, in which a click on a row selects its layer."""
    if not table.rows:
        return []
    rows = []
    for layer, row in enumerate(table.rows):
        cells = [html.Td([html.Div(e.words) for e in row[c]] or NOTHING) for c in table.columns]
        marks: Any = {"data-source": "layer", "data-value": layer}
        marks["aria-selected"] = str(layer == selected).lower()
        rows.append(html.Tr([html.Th(str(layer)), *cells], **marks))
    titles = html.Tr([html.Th(title) for title in ("Layer", *map(TITLES.get, table.columns))])
    return [html.Div(html.Table([html.Thead(titles), html.Tbody(rows)]), id="layers")]


def rule(tables: Tables, layer: int) -> list[Any]:
    name = specs.chosen_program(tables)
    opening = f"The accepted program is {label(name)}."
    if not conclusions.PROGRAM.subjects(tables, "accepted"):
        opening = f"No program is accepted. What is shown is the nearest, {label(name)}."
    constants = specs.constants_by_layer(specs.PROGRAMS.of_chosen(tables))
    values = constants.loc[layer].dropna() if layer in constants.index else {}
    meanings = symbols(tables)
    meanings |= {one: "A constant of this rule" for one in dict(values) if one not in meanings}
    terms = [
        html.Div(
            [html.Strong(f"{one} = {values[one]:.3g}" if one in values else one), f": {words}"]
        )
        for one, words in meanings.items()
    ]
    sides = [html.Div(formula(tables), className="formula"), html.Div(terms, className="terms")]
    summary = html.Summary(f"The rule, and its terms at layer {layer}")
    return [
        html.P([html.Strong(opening), " ", sentences(plainly(name), STEP)]),
        html.Details([summary, html.Div(sides, className="row")], open=True),
    ]


class Reported(NamedTuple):
    """Sentences on one layer and register, from the rows that the report quotes."""

    of_register: str
    of_edits: str
    of_head: str
    head: str = ""
    """The head whose scores match best, if any does."""


def reported(stepper: Stepper, layer: int, register: str) -> Reported:
    tables, here = stepper.tables, "layer == @layer and part == @register"
    of_register, of_edits = f"Its {register} was not tested at this layer.", ""
    for _, row in specs.STATES.of_chosen(tables).query(here).iterrows():
        if row["token"] == stepper.role(register):
            of_register = f"Beyond what a token's own input gives, R² is {evidence.decoded(row)}."
    for _, row in specs.EDITS.of_chosen(tables).query(here).iterrows():
        of_edits = f"In the report's edits, the moves correlate by {evidence.edited(row)}."
    if (heads := evidence.strongest_heads(tables).query("layer == @layer")).empty:
        return Reported(of_register, of_edits, "No head was compared with this layer's step.")
    if (matching := heads[heads["matches"]]).empty:
        return Reported(of_register, of_edits, "No head matches this step, so none is shown.")
    best = matching.loc[matching["correlation"].abs().idxmax()]
    sign = ", so its colours are the opposite" if best["correlation"] < 0 else ""
    of_head = (
        f"{best['site']}'s {evidence.standing(tables, best)}. They correlate by "
        f"{with_interval(best, 'correlation')}{sign}."
    )
    return Reported(of_register, of_edits, of_head, best["site"])
