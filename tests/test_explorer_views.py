"""The explorer without a browser: each view's Python, the address, and the server's guards."""

import re
import socket
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.reports.explorer.events import changed, from_click, replay
from icl_lens.reports.explorer.screen import frame, view
from icl_lens.reports.explorer.state import read_state
from icl_lens.reports.explorer.workspace import Workspace


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, examples):
    space = Workspace(
        [icl_lens.load("bottleneck-d4"), icl_lens.load(f"{examples}/own_model.py:looped_gd")]
    )
    folder = tmp_path_factory.mktemp("probes")
    icl_lens.probe("bottleneck-d4", heads="linear", k=5, layers=[0, 5], n_prompts=300, out=folder)
    space.add_result(icl_lens.load_result(folder))
    return space


def show(workspace, **query):
    state, problems = read_state(query, workspace)
    assert not problems
    with torch.no_grad():
        return frame(state, query, {}, workspace) | view(state.view, state, workspace)


def trace(props, slot, name=None, axis="y"):
    traces = props[f"graph-{slot}.figure"]["data"]
    return np.array(next(t for t in traces if name in (None, t.get("name")))[axis], dtype=float)


PROMPT = {
    "seed": "3",
    "k": "7",
    "noise": "0.1",
    "edits": "1 4 2.5_2 0 -1.0",
    "layer": "5",
    "token": "9",
}
UPLOADED = {"points": "1 0 0 2 3_0 1 1 0 -1_1 1 0 0 0", "edits": "0 1 0.5"}
AFTER = {"after": (0, "after", "y"), "before": (0, "before", "y")}


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        (
            PROMPT,
            {
                "predictions": (0, "model", "y"),
                "reference": (0, "OLS", "y"),
                "by_layer": (1, "model", "y"),
            }
            | {"gd": (1, "GD", "y"), "newton": (1, "Newton", "y")},
        ),
        (UPLOADED, {"predictions": (0, "model", "y")}),
        ({"model": "Looped"}, {"by_layer": (1, "model", "y")}),
        (
            PROMPT | {"view": "activations"},
            {
                "norms": (0, None, "z"),
                "activation[:15].T": (1, None, "z"),
                "plane[:400, 0]": (2, None, "x"),
            },
        ),
        (PROMPT | {"view": "attention"}, {"patterns[0]": (0, None, "z")}),
        (PROMPT | {"view": "probes", "target": "w_ols"}, {"decoded": (2, "decoded", "y")}),
        (PROMPT | {"view": "interventions", "ablate": "L0H2,L3MLP"}, AFTER),
        (PROMPT | {"view": "interventions", "action": "patch", "donor": "1"}, AFTER),
        (
            PROMPT
            | {
                "view": "interventions",
                "action": "write",
                "target": "w_ols",
                "weights": "1, 2, 0, -1",
            },
            AFTER,
        ),
        ({"model": "Looped", "view": "interventions", "donor": "1"}, AFTER),
    ],
)
def test_each_views_python_reproduces_it(workspace, query, shown, capsys):
    props, values = show(workspace, **query), {}
    with torch.no_grad():
        exec(props["code.children"], values)
    assert capsys.readouterr().out
    for expression, place in shown.items():
        ours, theirs = (
            trace(props, *place),
            np.array(torch.as_tensor(eval(expression, values)).tolist()).squeeze(),
        )
        sign = np.sign(ours @ theirs) if "plane" in expression else 1
        np.testing.assert_allclose(ours, sign * theirs, atol=5e-3)
    if shown is AFTER:
        assert np.abs(trace(props, 0, "after") - trace(props, 0, "before")).max() > 0.05


def test_every_hook_point_draws(workspace):
    hooks = [
        name
        for name in workspace.model("bottleneck-d4").hook_dict
        if not name.startswith("blocks.") or ".1." in name
    ]
    for hook in hooks:
        assert (
            trace(show(workspace, view="activations", hook=hook, k="2"), 1, axis="z").shape[1] == 5
        )


def test_views_that_a_model_lacks_say_why(workspace):
    assert "wrapped module" in show(workspace, model="Looped", view="attention")["how.children"]
    assert (
        "does not expose"
        in show(workspace, model="Looped", view="interventions", action="ablate")["how.children"]
    )


def test_a_cell_is_fitted_on_demand(workspace):
    query = {"model": "Looped", "view": "probes", "layer": "1"}
    assert "no probe yet" in show(workspace, **query)["headline.children"]
    workspace.start_fitting("Looped", ("xty", "linear", 1, 9))
    while workspace.fitting.running:
        time.sleep(0.05)
    props = show(workspace, **query)
    assert "R² = 1.000" in props["headline.children"]
    np.testing.assert_allclose(trace(props, 2, "decoded"), trace(props, 2, "true"), atol=0.01)


def test_the_address_names_no_file_and_no_code(workspace, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(): pass\n")
    bad = dict.fromkeys(
        ["model", "target", "hook", "view", "ablate", "k", "noise", "edits", "points"],
        f"{tmp_path}/trap.py:f",
    )
    state, problems = read_state(bad | {"seed": "4", "layer": "99"}, workspace)
    assert set(problems) == {*bad, "layer"} and (state.seed, state.name) == (4, "bottleneck-d4")
    assert not (tmp_path / "ran").exists()


def test_changes_keep_what_still_has_a_meaning(workspace):
    assert changed(PROMPT, {"seed": "4"}, workspace).keys() == PROMPT.keys() - {"edits"}
    assert changed(PROMPT, {"model": "wired-gd"}, workspace)["edits"] == PROMPT["edits"]
    assert "edits" not in changed(PROMPT | {"edits": "0 0 1.0"}, {"model": "Looped"}, workspace)
    with pytest.raises(InputError, match="k must be a whole number from 1 to 12"):
        changed(PROMPT, {"k": "13"}, workspace)
    click = from_click(read_state(PROMPT, workspace)[0], "layer k", {"x": 2, "y": 10})
    assert click == {"layer": "2", "k": "10", "token": "20"}


def test_the_server_guards(bottleneck, small):
    explorer = icl_lens.explore(bottleneck)
    port = int(explorer.url.rstrip("/").rpartition(":")[2])

    def status(path="", **options):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(urllib.request.Request(explorer.url + path, **options)).status
        except urllib.error.HTTPError as error:
            return error.code

    try:
        assert explorer._server.socket.getsockname()[0] == "127.0.0.1"
        assert status() == status(headers={"Host": f"localhost:{port}"}) == 200
        assert (
            status(headers={"Host": "elsewhere.example"})
            == status("_dash-layout", headers={"Host": "elsewhere.example"})
            == 400
        )
        too_long = {"Content-Type": "application/json", "Content-Length": "9000000"}
        assert status("_dash-update-component", data=b"{}", headers=too_long) == 413
        assert status("ask", data=b"{}", headers=too_long) == 413
        assert status("ask", data=b"{}", headers={"Content-Type": "text/plain"}) == 415
        with pytest.raises(InputError, match=f"Port {port} is in use"):
            icl_lens.explore(bottleneck, port=port)
        with pytest.raises(InputError, match="not among the models"):
            icl_lens.explore(
                bottleneck, results=icl_lens.probe(small(), heads="linear", k=1, n_prompts=40)
            )
    finally:
        explorer.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    "model", ["linear-attention-d8", "linear-d20-tied", "tree-d20", "tree-d20-tied", "tiny-lm"]
)
def test_every_view_draws_or_says_why_for_every_kind_of_model(model, language_model):
    space = Workspace([language_model if model == "tiny-lm" else icl_lens.load(model)])
    queries = [{"view": name} for name in ("predictions", "activations", "attention", "probes")]
    queries += [{"view": "interventions", "action": "patch", "donor": "1"}]
    queries += [] if model == "tiny-lm" else [{"view": "interventions", "ablate": "L0H0"}]
    for query in queries:
        props = show(space, k="5", **query)
        assert "cannot be drawn" not in props["how.children"], props["how.children"]
        assert "graph-0.figure" in props or "no attention to show" in props["how.children"]
    names = {one["name"] for one in show(space, k="5")["graph-0.figure"]["data"]}
    assert ("OLS" in names) != model.startswith("tree")
    assert show(space, view="program")["how.children"].count(".") >= 1


def test_a_large_x_is_warned_of_and_still_drawn(workspace):
    assert not show(workspace, edits="0 0 0.5")["scale-message.children"]
    props = show(workspace, edits="0 0 5000.0")
    assert "the scale of x is" in props["scale-message.children"]
    assert np.isfinite(trace(props, 0, "model")).all() and "left out" in props["how.children"]
    for one in props["graph-1.figure"]["data"]:
        assert all(abs(value) < 1e4 for value in one["y"] if value is not None)


def test_writing_starts_where_w_is_kept_and_moves_the_answer(workspace):
    query = {"view": "interventions", "action": "write", "weights": "2 -1 0.5 1"}
    state = read_state(query, workspace)[0]
    assert (state.target, state.tokens[state.token]) == ("w_ols", "y12")

    says = show(workspace, **query)["how.children"]
    effect, unrelated = re.search(r"T = (\S+) .* (\S+) for an unrelated donor", says).groups()
    assert float(effect) > 0.7 and abs(float(unrelated)) < 0.1
    at_layer_0 = show(workspace, **query, layer="0")
    assert "This token is not found to hold w_OLS" in at_layer_0["how.children"]
    assert "should move" not in at_layer_0["headline.children"]
    assert "should move" in show(workspace, **query)["headline.children"]
    np.testing.assert_allclose(
        trace(show(workspace, **query), 2, "once written"), [2, -1, 0.5, 1], atol=1e-3
    )


def test_writing_says_so_where_no_token_holds_the_target(small):
    query = {"view": "interventions", "action": "write", "weights": "2 -1 0.5"}
    shown = show(Workspace([small()]), **query)
    assert "No token at any layer is found to hold w_OLS" in shown["how.children"]
    assert "T = " not in shown["how.children"] and "should move" not in shown["headline.children"]


def test_an_upload_or_an_edit_is_never_dropped_in_silence(workspace):
    for source, value in [("seed", "2"), ("k", "3"), ("noise", "1"), ("model", "linear-d8")]:
        now = replay(UPLOADED, [{"source": source, "value": value}], workspace)
        assert now.query["points"] == UPLOADED["points"] and "uploaded" in now.messages[source]
    assert "points" not in replay(UPLOADED, [{"source": "leave"}], workspace).query
    now = replay(PROMPT, [{"source": "seed", "value": "5"}], workspace)
    assert "your edits" in now.messages["notice"] and now.query["model"] == "bottleneck-d4"


def test_the_program_is_stepped_through_beside_the_model():
    space = Workspace([icl_lens.load("wired-gram-schmidt")])
    space.add_result(result := icl_lens.extract("wired-gram-schmidt", n_prompts=1000))
    seen = []
    for edits in ("", "2 4 3.0_1 0 -1.5"):
        props, values = show(space, view="program", layer="3", edits=edits), {"result": result}
        exec(props["code.children"], values)
        ours, lens = trace(props, 0, "the program"), trace(props, 0, "the model's lens")[1:]
        np.testing.assert_allclose(ours, values["answers"], atol=1e-3)
        np.testing.assert_allclose(ours[2:], lens[2:], atol=0.15)
        state, decoded = (np.array(one["z"]) for one in props["graph-1.figure"]["data"])
        np.testing.assert_allclose(state, decoded, atol=0.05)
        seen.append(state)
    assert np.abs(seen[0] - seen[1]).max() > 0.5


def test_results_of_another_task_or_other_code_are_refused():
    model = icl_lens.load("wired-gd")
    result = icl_lens.probe(model, targets="xty", heads="linear", k=5, layers=[0, 3], n_prompts=300)
    Workspace([model]).add_result(result)
    with pytest.raises(InputError, match="another task: its inputs"):
        Workspace([icl_lens.load("wired-gd", inputs="uniform")]).add_result(result)
    other = Workspace([model])
    other.model("wired-gd").add_hook(model.layer_hooks[3], lambda resid, hook: resid.flip(-1))
    with pytest.raises(InputError, match="other code"):
        other.add_result(result)
