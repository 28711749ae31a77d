"""The Dash app, and the one route that answers it.

`assets/explorer.js` owns the state. A reply is a function of the request that it is sent.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from dash import Dash, Input
from dash import State as Held
from flask import Response, request
from plotly.io.json import to_json_plotly

from icl_lens.errors import InputError
from icl_lens.reports.explorer import events, prompt, screen
from icl_lens.reports.explorer.drawing import Json
from icl_lens.reports.explorer.layout import N_GRAPHS, page
from icl_lens.reports.explorer.views.probes import selected
from icl_lens.reports.explorer.workspace import Workspace

NARROW, UPLOAD_MESSAGE = 128, "upload-message.children"


def build_app(workspace: Workspace) -> Dash:
    assets = str(Path(__file__).parent / "assets")
    app = Dash(
        __name__, assets_folder=assets, title="icl-lens", update_title="", add_log_handler=False
    )
    app.server.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1"]
    app.server.config["MAX_CONTENT_LENGTH"] = 4 * prompt.MOST_UPLOAD_BYTES
    app.server.add_url_rule("/alive", "alive", lambda: "yes")
    app.server.add_url_rule("/ask", "ask", partial(_reply, workspace), methods=["POST"])
    app.layout = page(workspace.names)

    def tell(call: str, *values: Any, at_start: bool = False) -> None:
        script = f"function (value, other) {{ lens.{call}; }}"
        app.clientside_callback(script, *values, prevent_initial_call=not at_start)

    tell("start()", Input("body", "id"), at_start=True)
    for field in events.FIELDS:
        tell(f"control('{field}', value)", Input(field, "value"))
    for slot in range(N_GRAPHS):
        tell(f"clicked('graph-{slot}', value)", Input(f"graph-{slot}", "clickData"))
    upload = Input("upload", "contents"), Held("upload", "filename")
    tell(f"file(value, other, {1.4 * prompt.MOST_UPLOAD_BYTES})", *upload)
    return app


def _reply(workspace: Workspace) -> Response:
    """Returns all that the page shows after a request's events.

    It is a plain route, since a Dash callback takes the browser longer than most views take us.
    """
    asked = request.get_json()
    with workspace.lock, torch.no_grad():
        was_fitting = workspace.is_fitting
        outcome = events.replay(asked["base"], asked["events"], workspace)
        props = _frame(outcome, workspace, asked["isQuiet"])
        sources = {event["source"] for event in asked["events"]}
        if sources and sources.isdisjoint(events.UPLOADING) and props.get(UPLOAD_MESSAGE) == "":
            del props[UPLOAD_MESSAGE]  # why a file was refused stays until another is tried
        is_light = (
            sources == {"table"} and not was_fitting and outcome.state.model.d_model <= NARROW
        )
        with _one_thread() if is_light else nullcontext():
            props |= screen.view(outcome.state.view, outcome.state, workspace)
        reply: Json = {"props": props, "once": outcome.once, "query": outcome.query}
        reply["earlier"] = outcome.earlier
        reply["isFitting"] = was_fitting or workspace.is_fitting
    return Response(to_json_plotly(reply), mimetype="application/json")


@contextmanager
def _one_thread() -> Iterator[None]:
    """One prompt through a narrow model gains nothing from more, and they would wait for the core
    on which the browser redraws the table."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


def _frame(outcome: events.Outcome, workspace: Workspace, is_quiet: bool) -> screen.Props:
    """Starts fits and redraws the controls. A quiet request only polls, and keeps messages."""
    for state in outcome.to_fit:
        try:
            workspace.start_fitting(
                state.name, None if state.view == "program" else selected(state)
            )
        except InputError as error:
            outcome.messages["fit"] = str(error)
    if workspace.fitting and workspace.fitting.model == outcome.state.name:
        outcome.messages.setdefault("fit", workspace.fitting.failure)
    props = screen.frame(outcome.state, outcome.query, outcome.messages, workspace)
    if is_quiet:
        props = {k: v for k, v in props.items() if v or not k.endswith("-message.children")}
    return props
