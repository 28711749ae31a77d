"""The page. Each control has the id of the address field that it sets, and a message beside it."""

from typing import Any

import dash_ag_grid
from dash import dcc, html

from icl_lens.reports.explorer.state import ACTIONS, VIEWS

N_GRAPHS = 3
# Plotly's "reset" would go back to the ranges of the first figure that a slot held.
GRAPH: Any = {
    "displaylogo": False,
    "modeBarButtons": [["toImage", "autoScale2d"]],
    "doubleClick": "autosize",
}

FIT = "Fit this probe"
INTRO = (
    "This page runs it on one prompt. Try changing a label in the table, and see the answer "
    "follow. Then open Program, to step through what each layer computes."
)
GONE = (
    "The server has gone, so what is shown may be out of date. Start it again on the same port, "
    "and your changes will be sent."
)

SHOWN_IN = {
    "hook": ["activations"],
    "target": ["activations", "probes", "write"],
    "output": ["activations"],
    "head": ["probes"],
    "fit": ["probes", "program"],
    "action": ["interventions"],
    "ablate": ["ablate"],
    "donor": ["patch"],
    "weights": ["write"],
    **{key: ["stepping"] for key in ("register", "point", "factor")},
    "reset": ["interventions", "stepping"],
}
"""The views, or kinds of intervention, that each of a view's own controls belongs to. `stepping` is
the Program view, once it has a program."""

SHARED_CONTROLS = ("model", "seed", "k", "noise", "layer", "token", "upload", "table")
ABOVE_THE_VIEW = ("view", "notice", "scale")
MESSAGES = [*SHOWN_IN, *SHARED_CONTROLS, *ABOVE_THE_VIEW]


def _message(key: str) -> html.Div:
    return html.Div(id=f"{key}-message", className="message", role="alert")


def _button(title: str, key: str, source: str = "", **others: Any) -> html.Button:
    """Returns a button whose clicks the page's script sends as events from `source`."""
    others["data-source"] = source or key
    return html.Button(title, id=key, **others)


def _control(key: str, title: str, *children: Any) -> html.Div:
    parts = [html.Label(title, htmlFor=key), *children, _message(key)]
    return html.Div(parts, id=f"{key}-control", className="control")


def _typed(key: str, title: str, placeholder: str = "") -> html.Div:
    return _control(key, title, dcc.Input(id=key, debounce=True, placeholder=placeholder))


def _chosen(key: str, title: str, **options: Any) -> html.Div:
    options.setdefault("clearable", False)
    return _control(key, title, dcc.Dropdown(id=key, **options))


def _prompt_panel() -> html.Aside:
    table = dash_ag_grid.AgGrid(
        id="table",
        getRowId="params.data.row",
        eventListeners={"cellEditingStarted": ["editing(params)"]},
        dashGridOptions={
            "rowHeight": 24,
            "headerHeight": 26,
            "singleClickEdit": True,
            "stopEditingWhenCellsLoseFocus": True,
            "suppressMovableColumns": True,
            "animateRows": False,
        },
        style={"height": "452px"},
    )
    files = [
        dcc.Upload(html.Button("Upload CSV"), id="upload"),
        _button("Download CSV", "download-button", "download"),
        _button("Undo edits", "undo"),
    ]
    uploaded = [
        _chosen("query", "The uploaded query", placeholder="from the address"),
        _control("leave", "", _button("Draw prompts again", "leave")),
    ]
    seed, k = _typed("seed", "Seed"), _typed("k", "Examples, k")
    return html.Aside(
        [
            html.H2(id="source"),
            html.Div([seed, k, _typed("noise", "Noise σ", "as trained")], className="row"),
            html.Div(files, className="row"),
            html.Div(uploaded, id="queries", className="row", hidden=True),
            html.P("Click any number to change it. The last row is the query.", className="quiet"),
            table,
            html.Div([_message("table"), _message("upload")], id="refusals"),
        ]
    )


def _view_panel() -> html.Main:
    controls = [
        _control("action", "", dcc.RadioItems(ACTIONS, id="action", inline=True)),
        _chosen("hook", "Hook point"),
        _chosen("target", "Target"),
        _typed("output", "Component"),
        _chosen("head", "Head", options={"linear": "linear", "mlp": "MLP"}),
        _control("fit", "", _button(FIT, "fit"), html.Progress(id="progress", hidden=True)),
        _chosen("ablate", "Heads and MLPs", multi=True, clearable=True),
        _typed("donor", "Second prompt's seed", "such as 1"),
        _typed("weights", "Values, with spaces between"),
        _chosen("register", "Register"),
        _typed("point", "Of the point"),
        _typed("factor", "Multiply it by", "such as 0.5"),
        _control("reset", "", _button("Reset", "reset")),
    ]
    graphs = [
        html.Div(dcc.Graph(id=f"graph-{i}", config=GRAPH, style={}), id=f"slot-{i}", hidden=True)
        for i in range(N_GRAPHS)
    ]
    code = [
        html.Summary("The Python for this view"),
        dcc.Clipboard(target_id="code"),
        html.Pre(id="code"),
    ]
    tabs = [
        _button(view.title(), f"tab-{view}", "view", role="tab", **{"data-value": view})
        for view in VIEWS
    ]
    return html.Main(
        [
            html.Div(tabs, id="view", role="tablist"),
            *map(_message, ABOVE_THE_VIEW),
            html.Div(id="above"),
            html.Div(controls, className="row"),
            html.P(id="headline"),
            html.P(id="how", className="quiet"),
            *graphs,
            html.Details(code, id="python"),
        ]
    )


def page(model_names: list[str]) -> html.Div:
    slider = dcc.Slider(0, 1, 1, id="layer", allow_direct_input=False)
    header = [
        html.H1("icl-lens"),
        _chosen("model", "Model", options=model_names),
        _control("layer", "Layer (0 is the embedding)", slider),
        _chosen("token", "Token"),
        html.Div("Working…", id="busy", role="status"),
        html.Div(GONE, id="gone", role="alert"),
        html.Div(id="failure", role="alert"),
    ]
    intro = html.P([html.Strong(id="about"), " ", INTRO], id="intro")
    body = html.Div([_prompt_panel(), _view_panel()], id="body")
    return html.Div([dcc.Download(id="download"), html.Header(header), intro, body])
