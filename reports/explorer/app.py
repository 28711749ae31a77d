"""The Dash app. One callback takes whatever the user did, and sends back what has changed."""

import json
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import torch
from dash import Dash, Input, Output, ctx, no_update, set_props
from dash import State as Held

from icl_lens.errors import InputError
from icl_lens.reports.explorer import events, prompt
from icl_lens.reports.explorer.layout import MESSAGES, N_GRAPHS, page
from icl_lens.reports.explorer.screen import Props, screen
from icl_lens.reports.explorer.state import Query, State, read_state
from icl_lens.reports.explorer.views.probes import selected
from icl_lens.reports.explorer.workspace import Workspace

SYNCED = ["address.search", "query.value", *(f"{field}.value" for field in events.FIELDS)]
"""Set by the user, and by the callback too."""
SIGNALS = [
    *(f"{button}.n_clicks" for button in ("reset", "undo", "fit", "download-button")),
    *(f"graph-{slot}.clickData" for slot in range(N_GRAPHS)),
    *("table.cellValueChanged", "file.data", "tick.n_intervals"),
]
CLEARED_BY = {"reset": ("ablate", "donor", "weights"), "undo": ("edits",)}
BESIDE = {"file": "upload", "query": "upload", "points": "upload", "edits": "table"}
"""Where the message goes, for what has no place of its own."""

# A file past the limit is never sent. Clearing the control lets the same file be chosen again.
READ_FILE = f"""function (contents, name) {{
    if (!contents) return [dash_clientside.no_update, dash_clientside.no_update];
    const fits = contents.length <= {1.4 * prompt.MOST_UPLOAD_BYTES};
    return [{{name, contents: fits ? contents : null, at: Date.now()}}, null];
}}"""


def build_app(workspace: Workspace) -> Dash:
    assets = str(Path(__file__).parent / "assets")
    app = Dash(
        __name__, assets_folder=assets, title="icl-lens", update_title="", add_log_handler=False
    )
    app.server.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1"]
    app.server.config["MAX_CONTENT_LENGTH"] = 4 * prompt.MOST_UPLOAD_BYTES
    app.layout = page(workspace.names)
    upload = Input("upload", "contents"), Held("upload", "filename")
    app.clientside_callback(
        READ_FILE, Output("file", "data"), Output("upload", "contents"), *upload
    )

    @app.callback(
        output={key: Output(*_parts(key)) for key in [*SYNCED, "shown.data"]},
        inputs={"given": {key: Input(*_parts(key)) for key in [*SYNCED, *SIGNALS]}},
        state={"shown": Held("shown", "data")},
    )
    def respond(given: Props, shown: dict[str, Any]) -> Props:
        with workspace.lock, torch.no_grad():
            props = _respond(workspace, given, list(ctx.triggered_prop_ids), shown)
        for key in props.keys() - {*SYNCED, "shown.data"}:
            component, name = _parts(key)
            set_props(component, {name: props[key]})
        synced = {
            key: props[key] if props.get(key, given[key]) != given[key] else no_update
            for key in SYNCED
        }
        return synced | {"shown.data": props["shown.data"]}

    return app


def _respond(
    workspace: Workspace, given: Props, triggers: list[str], shown: dict[str, Any]
) -> Props:
    """`shown` is this tab's note of what it has on screen, so that only changes are sent."""
    query = dict(parse_qsl((given["address.search"] or "").lstrip("?")))
    state, problems = read_state(query, workspace)
    query = {key: value for key, value in query.items() if key not in problems}
    messages = {_place(key): f"Ignored in the address: {text}" for key, text in problems.items()}
    once: Props = {}
    if not shown:  # the page has just loaded, and its controls hold nothing yet
        triggers = []
    for trigger in triggers:
        source = trigger.partition(".")[0]
        try:
            changes = _act(workspace, state, source, given[trigger], shown, once)
            query = events.changed(query, changes, workspace)
            state, _ = read_state(query, workspace)
        except InputError as error:
            messages[_place(source)] = str(error)
    if (fitting := workspace.fitting) and (fitting.model, fitting.key) == (
        state.name,
        selected(state),
    ):
        messages.setdefault("fit", fitting.failure)

    props = screen(state, query, messages, workspace)
    props |= {
        "address.search": f"?{urlencode(query)}" if query else "",
        "query.value": query.get("points"),
    }
    sums = {key: zlib.crc32(json.dumps(value).encode()) for key, value in props.items()}
    stale = {key for key, value in sums.items() if shown.get("sums", {}).get(key) != value}
    stale |= {*SYNCED, *(["table.rowData"] if "table" in messages else [])}
    figures = (props.get(f"graph-{slot}.figure") for slot in range(N_GRAPHS))
    note = {"sums": sums, "selects": [figure and figure["layout"]["meta"] for figure in figures]}
    return (
        {key: value for key, value in props.items() if key in stale} | once | {"shown.data": note}
    )


def _act(
    workspace: Workspace, state: State, source: str, value: Any, shown: dict[str, Any], once: Props
) -> Query:
    """The changes to the address. Effects that are no part of the state are added to `once`."""
    if source in events.FIELDS:
        return events.from_control(source, value)
    if source in CLEARED_BY:
        return dict.fromkeys(CLEARED_BY[source], "")
    if source == "table":
        return events.from_cells(state, value)
    if source == "query" and value:
        return {"points": value}
    if source.startswith("graph-") and value:
        return events.from_click(state, shown["selects"][int(source[6:])] or "", value["points"][0])
    if source == "file" and value:
        queries = prompt.read_upload(value["name"], value["contents"], state)
        once["query.options"] = [{"label": title, "value": text} for title, text in queries.items()]
        once["queries.hidden"] = False
        return {"points": next(iter(queries.values()))}
    if source == "download-button":
        once["download.data"] = {
            "content": prompt.as_file(prompt.prompt_of(state)),
            "filename": "prompt.csv",
        }
    if source == "fit":
        workspace.start_fitting(state.name, selected(state))
    return {}


def _parts(key: str) -> tuple[str, str]:
    component, _, name = key.partition(".")
    return component, name


def _place(key: str) -> str:
    return BESIDE.get(key, key if key in MESSAGES else "view")
