"""From a state to the properties of everything on the page."""

from collections.abc import Callable
from typing import Any

from icl_lens.errors import InputError
from icl_lens.models.heads import components
from icl_lens.reports.explorer import prompt
from icl_lens.reports.explorer.drawing import View, cause
from icl_lens.reports.explorer.layout import FIT, MESSAGES, N_GRAPHS, SHOWN_IN
from icl_lens.reports.explorer.state import Query, State
from icl_lens.reports.explorer.views import (
    activations,
    attention,
    interventions,
    predictions,
    probes,
    program,
)
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.lead import task_in_words
from icl_lens.reports.names import label

Props = dict[str, Any]
"""Values by `id.property`."""

VIEWS: dict[str, Callable[[State, Workspace], View]] = {
    "predictions": predictions.view,
    "activations": activations.view,
    "attention": attention.view,
    "probes": probes.view,
    "interventions": interventions.view,
    "program": program.view,
}
BESIDE = {"file": "upload", "query": "upload", "points": "upload", "edits": "table"}
"""The control that shows the message, for each field that has no control of its own."""


def frame(state: State, query: Query, messages: dict[str, str], workspace: Workspace) -> Props:
    """Returns the controls, the prompt's table, and each message beside what it is about."""
    props = _controls(state, query, workspace)
    texts = dict.fromkeys(MESSAGES, "")
    for key, text in messages.items():
        texts[BESIDE.get(key, key if key in MESSAGES else "view")] += f"{text} "
    try:
        props |= _table(state)
        texts["scale"] = " ".join(prompt.warnings(state, workspace.population(state.name)))
    except InputError as error:
        props |= {"table.rowData": []}
        texts["table"] += str(error)
    return props | {f"{key}-message.children": text.strip() for key, text in texts.items()}


def view(name: str, state: State, workspace: Workspace) -> Props:
    try:
        drawn = VIEWS[name](state, workspace)
    except Exception as error:  # a user's model may raise anything, and the page must go on
        drawn = View(f"This view cannot be drawn. {cause(error)}")
    code = [*prompt.prompt_code(state), *drawn.code] if drawn.code else []
    props: Props = {"how.children": drawn.how_to_read, "headline.children": drawn.headline}
    props |= {"code.children": "\n".join(code), "python.hidden": not code}
    props["above.children"] = list(drawn.above)
    for slot in range(N_GRAPHS):
        props[f"slot-{slot}.hidden"] = slot >= len(drawn.figures)
    for slot, figure in enumerate(drawn.figures):
        props[f"graph-{slot}.figure"] = figure
        props[f"graph-{slot}.style"] = {"height": figure["layout"]["height"]}
    return props


def _controls(state: State, query: Query, workspace: Workspace) -> Props:
    model, fitting = state.model, workspace.fitting
    chosen = ("layer", "token", "hook", "target", "head", "action", "ablate", "register")
    props = {f"{key}.value": getattr(state, key) for key in chosen}
    props |= {f"{key}.value": str(getattr(state, key)) for key in ("seed", "k", "output", "point")}
    props |= {f"{key}.value": query.get(key, "") for key in ("noise", "donor", "weights", "factor")}
    props |= {f"tab-{name}.aria-selected": str(name == state.view).lower() for name in VIEWS}
    here = {state.view, state.action if state.view == "interventions" else ""}
    registers = workspace.registers(state.name)
    here |= {"stepping"} if state.view == "program" and registers else set()
    props |= {f"{key}-control.hidden": here.isdisjoint(views) for key, views in SHOWN_IN.items()}
    is_fitted = probes.selected(state) in workspace.probes[state.name]
    if state.view == "program":
        is_fitted = state.name in workspace.programs or bool(program.obstacle(model))
    every = range(0, model.n_layers + 1, 1 + model.n_layers // 25)
    about = {"task": model.task.model_dump(mode="json"), "n_points": model.n_points}
    about["clean_labels"] = model.task.returns_clean_labels
    title = query.get("query")
    return props | {
        "model.value": state.name,
        "about.children": f"{state.name}: {task_in_words(about)}",
        "layer.max": model.n_layers,
        "layer.marks": {layer: str(layer) for layer in every},
        "token.options": [{"label": token, "value": p} for p, token in enumerate(state.tokens)],
        "hook.options": list(model.hook_dict),
        "target.options": {name: label(name) for name in workspace.targets(state.name)},
        "ablate.options": [component.name for component in components(model)],
        "undo.disabled": not state.edits,
        "register.options": registers,
        "source.children": _source(state, query),
        "queries.hidden": not state.points,
        "query.options": list(
            workspace.uploads.get(query.get("upload", ""), filter(None, [title]))
        ),
        "query.value": title,
        "fit.children": "Extract the program" if state.view == "program" else FIT,
        "fit-control.hidden": state.view not in SHOWN_IN["fit"] or "stepping" in here,
        "fit.disabled": workspace.is_fitting or is_fitted,
        "progress.hidden": not workspace.is_fitting,
        "progress.value": str(fitting.share if fitting else 0),
    }


def _source(state: State, query: Query) -> str:
    if not state.points:
        return "The prompt"
    return f"The prompt, from {query.get('file', 'the address')}"


def _table(state: State) -> Props:
    cell: Props = {"editable": True, "cellDataType": False, "sortable": False, "resizable": False}
    cell |= {"flex": 1, "minWidth": 44, "type": "rightAligned"}
    formatter = "params.value == null ? '?' : d3.format('.2f')(params.value)"
    cell["valueFormatter"] = {"function": formatter}
    cell["valueSetter"] = {"function": "editCell(params)"}
    *xs, y = ({"field": name, "headerName": name, **cell} for name in prompt.columns(state))
    is_example = f"params.node.rowIndex < {state.k}"
    y |= {"editable": {"function": is_example}, "pinned": "right", "width": 56}
    index: Props = {"field": "row", "headerName": "", "pinned": "left", "sortable": False}
    index |= {"width": 30, "minWidth": 30}
    return {
        "table.columnDefs": [index, *xs, y],
        "table.rowData": prompt.rows(state, prompt.prompt_of(state)),
    }
