"""The page. Each control has the id of the address field that it sets, and a message beside it."""

from typing import Any

import dash_ag_grid
from dash import dcc, html

from icl_lens.reports.explorer.state import VIEWS

N_GRAPHS = 3
GRAPH: Any = {"displaylogo": False, "modeBarButtons": [["toImage", "resetScale2d"]]}

ACTIONS = {"ablate": "Ablate", "patch": "Patch from a second prompt", "write": "Write into a probe"}

SHOWN_IN = {
    "hook": ["activations"],
    "target": ["activations", "probes", "write"],
    "output": ["activations"],
    "head": ["probes"],
    "fit": ["probes"],
    "action": ["interventions"],
    "ablate": ["ablate"],
    "donor": ["patch"],
    "weights": ["write"],
    "reset": ["interventions"],
}
"""The views, or kinds of intervention, that each of a view's own controls belongs to."""

MESSAGES = [
    *SHOWN_IN,
    *("model", "seed", "k", "noise", "layer", "token", "upload", "table", "view"),
]


def _message(key: str) -> html.Div:
    return html.Div(id=f"{key}-message", className="message", role="alert")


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
        html.Button("Download CSV", id="download-button"),
        html.Button("Undo edits", id="undo"),
    ]
    return html.Aside(
        [
            html.H2("The prompt"),
            html.Div(
                [
                    _typed("seed", "Seed"),
                    _typed("k", "Examples, k"),
                    _typed("noise", "Noise σ", "as trained"),
                ],
                className="row",
            ),
            html.P("Click any number to change it. The last row is the query.", className="quiet"),
            table,
            _message("table"),
            html.Div(files, className="row"),
            _message("upload"),
            html.Div(_chosen("query", "Query in the uploaded file"), id="queries", hidden=True),
        ]
    )


def _view_panel() -> html.Main:
    controls = [
        _control("action", "", dcc.RadioItems(ACTIONS, id="action", inline=True)),
        _chosen("hook", "Hook point"),
        _chosen("target", "Target"),
        _typed("output", "Component"),
        _chosen("head", "Head", options={"linear": "linear", "mlp": "MLP"}),
        _control(
            "fit",
            "",
            html.Button("Fit this cell", id="fit"),
            html.Progress(id="progress", hidden=True),
        ),
        _chosen("ablate", "Heads and MLPs", multi=True, clearable=True),
        _typed("donor", "Second prompt's seed", "such as 1"),
        _typed("weights", "Values, with spaces between"),
        _control("reset", "", html.Button("Reset", id="reset")),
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
    return html.Main(
        [
            dcc.Tabs([dcc.Tab(label=view.title(), value=view) for view in VIEWS], id="view"),
            _message("view"),
            html.Div(controls, className="row"),
            html.P(id="headline"),
            html.P(id="how", className="quiet"),
            *graphs,
            html.Details(code),
        ]
    )


def page(model_names: list[str]) -> html.Div:
    header = [
        html.H1("icl-lens"),
        _chosen("model", "Model", options=model_names),
        _control(
            "layer",
            "Layer (0 is the embedding)",
            dcc.Slider(0, 1, 1, id="layer", allow_direct_input=False),
        ),
        _chosen("token", "Token"),
    ]
    hidden = [
        dcc.Location(id="address", refresh=False),
        dcc.Store(id="file"),
        dcc.Store(id="shown", data={}),
        dcc.Download(id="download"),
        dcc.Interval(id="tick", interval=400, disabled=True),
    ]
    return html.Div(
        [*hidden, html.Header(header), html.Div([_prompt_panel(), _view_panel()], id="body")]
    )
