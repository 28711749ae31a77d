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
from icl_lens.models.wired.processes import planted_process
from icl_lens.reports.explorer.events import changed, from_click, replay
from icl_lens.reports.explorer.layout import N_GRAPHS
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.screen import frame, view
from icl_lens.reports.explorer.state import read_state
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.sections.decoding.places import in_words, score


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
WRITING = {"view": "interventions", "action": "write", "target": "w_ols", "weights": "1, 2, 0, -1"}


def series(props):
    """Yields the numbers of every curve, bar, map and cloud that a view shows."""
    for slot in range(N_GRAPHS):
        for one in () if props[f"slot-{slot}.hidden"] else props[f"graph-{slot}.figure"]["data"]:
            if one["type"] == "heatmap" and one.get("colorscale", [[0, ""]])[0][1] != "#f3f3f3":
                yield one["z"]
            elif one["type"] != "heatmap" and one.get("hoverinfo") != "skip":
                yield one["y"]
                if isinstance(one["marker"].get("color"), list):
                    yield from (one["x"], one["marker"]["color"])


def check_its_python_prints_what_it_draws(props, **names):
    """Each series must be a run, a column or a part of something that is printed, in order."""
    printed = []

    def keep(*values):
        for value in (value for value in values if not isinstance(value, str)):
            value = np.array(value.tolist() if torch.is_tensor(value) else value, dtype=float)
            printed.extend([value.ravel(), value.T.ravel()])

    exec(props["code.children"], {"print": keep, **names})
    drawn = [np.array(values, dtype=float).ravel() for values in series(props)]
    assert drawn and "cannot be drawn" not in props["how.children"]
    for ours in (values[np.isfinite(values)] for values in drawn):
        ours, near = (
            ours[: 1 if len(set(ours)) == 1 else None],
            2e-3 * (1 + np.abs(ours).max(initial=0)),
        )

        def has_in_order(theirs, ours=ours, near=near):
            rest = iter(theirs)
            return all(any(abs(one - other) < near for other in rest) for one in ours)

        assert any(map(has_in_order, printed)), ours


@pytest.mark.parametrize(
    "query",
    [
        PROMPT,
        UPLOADED,
        {"model": "Looped"},
        PROMPT | {"view": "activations"},
        PROMPT | {"view": "activations", "hook": "blocks.1.attn.hook_pattern", "output": "2"},
        PROMPT | {"view": "attention"},
        PROMPT | {"view": "probes", "target": "w_ols"},
        PROMPT | {"view": "interventions"},
        PROMPT | {"view": "interventions", "ablate": "L0H2,L3MLP"},
        PROMPT | {"view": "interventions", "action": "patch", "donor": "1"},
        PROMPT | WRITING,
        PROMPT | WRITING | {"layer": "0"},
        PROMPT | WRITING | {"weights": ""},
        {"model": "Looped", "view": "interventions", "donor": "1"},
        {"model": "linear-attention-d8", "at": "5"},
        {"model": "linear-attention-d8", "view": "interventions", "ablate": "L1H0"},
    ],
)
def test_each_views_python_prints_what_it_draws(workspace, query):
    check_its_python_prints_what_it_draws(props := show(workspace, **query))
    if "→" in props["headline.children"]:
        assert np.nanmax(np.abs(trace(props, 0, "after") - trace(props, 0, "before"))) > 0.05


def test_python_that_prints_something_else_is_caught(workspace):
    props = show(workspace, **PROMPT)
    props["code.children"] = props["code.children"].replace("seed=3", "seed=4")
    with pytest.raises(AssertionError):
        check_its_python_prints_what_it_draws(props)


def test_every_map_of_attention_has_the_scale_of_the_colour_bars(workspace):
    props = show(workspace, view="attention", **PROMPT)
    maps = [one for slot in (0, 1) for one in props[f"graph-{slot}.figure"]["data"]]
    assert len({(one["zmin"], one["zmax"]) for one in maps}) == 1 and maps[0]["showscale"]


def test_a_probes_verdict_has_the_reports_words(workspace):
    one = workspace.probes["bottleneck-d4"]["w_ols", "linear", 5, 5]
    props = show(workspace, view="probes", target="w_ols", **PROMPT)
    assert score(one.scores) in props["headline.children"]
    assert "by 0.05" in props["how.children"]
    close = one.scores | {"r2": 0.24, "floor_r2": 0.199, "found": False, "single": False}
    assert "leads its floors, but not surely by the margin" in in_words({}, close)
    doubtful = one.scores | {"target": "xty", "found": True, "may_be": "w_ols"}
    assert "(may be w_OLS)" in in_words({}, doubtful)


def test_an_overflow_is_never_shown_as_nan(workspace):
    for name in ("predictions", "activations", "attention", "interventions"):
        edits = "0 0 1000000.0_1 1 -1000000.0_2 4 1000000.0"
        props = show(workspace, model="wired-newton", k="4", view=name, edits=edits)
        assert "overflows" in props["scale-message.children"]
        texts = props["headline.children"] + props["how.children"]
        assert not re.search(r"\b(nan|inf)\b|cannot be drawn", texts), texts


def test_a_click_leaves_an_encoders_prompt_whole(workspace):
    base = {"model": "linear-attention-d8"}
    now = replay(base, [{"source": "click", "value": {"selects": "k", "x": 3, "y": 0}}], workspace)
    assert (now.state.k, now.state.picked_k) == (16, 3)
    assert (
        "after 3 examples"
        in show(workspace, **now.query)["graph-1.figure"]["layout"]["title"]["text"]
    )


def test_write_keeps_the_layer_and_token_that_were_picked(workspace):
    base = {"view": "interventions", "layer": "2", "token": "3"}
    state = replay(base, [{"source": "action", "value": "write"}], workspace).state
    assert (state.layer, state.token) == (2, 3)


@pytest.mark.parametrize("change", [("model", "wired-gd"), ("model", "linear-d8"), ("seed", "5")])
def test_an_edit_belongs_to_the_prompt_that_it_was_made_in(workspace, change):
    base, cell = {"model": "bottleneck-d4"}, [{"rowIndex": 1, "colId": "x4", "value": "3"}]
    events = [{"source": s, "value": value, "seen": base} for s, value in (change, ("table", cell))]
    now = replay(base, events, workspace)
    assert now.query == base | dict([change]) and now.earlier == base | {"edits": "1 3 3.0"}
    assert "Back shows it" in now.messages["notice"]


def test_an_event_that_fails_in_any_way_becomes_a_message(workspace):
    cell = [{"rowIndex": 1, "colId": "x9", "value": "3"}]
    now = replay({}, [{"source": "table", "value": cell}], workspace)
    assert "x9" in now.messages["table"] and "edits" not in now.query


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
    assert (
        "A wrapped net has heads only"
        in show(workspace, model="Looped", view="attention")["how.children"]
    )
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
    assert "R² = 1.00 " in props["headline.children"]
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
    assert "Try layer" in at_layer_0["how.children"]
    assert "should move" not in at_layer_0["headline.children"]
    assert "should move" in show(workspace, **query)["headline.children"]
    np.testing.assert_allclose(
        trace(show(workspace, **query), 2, "once written"), [2, -1, 0.5, 1], atol=1e-3
    )


def test_writing_a_hidden_value_is_not_scored_against_the_donors_labels():
    model, _ = planted_process("user", 0)
    [name] = model.task.hyperparameters
    shown = show(Workspace([model]), view="interventions", action="write", target=name)
    assert "not tested here" in shown["how.children"] and "T = " not in shown["how.children"]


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
    exec(result.program, program := {})
    seen = []
    for edits in ("", "2 4 3.0_1 0 -1.5"):
        props = show(space, view="program", layer="3", edits=edits)
        prompt = prompt_of(read_state({"edits": edits}, space)[0])
        ours, lens = trace(props, 0, "the program"), trace(props, 0, "the model's lens")[1:]
        listed = [program["predict"](prompt.x, prompt.y, at + 1)[0, -1] for at in range(len(ours))]
        np.testing.assert_allclose(ours, listed, atol=1e-3)
        np.testing.assert_allclose(ours[2:], lens[2:], atol=0.15)
        state, decoded = (np.array(one["z"]) for one in props["graph-1.figure"]["data"])
        np.testing.assert_allclose(state, decoded, atol=0.05)
        seen.append(state)
    assert np.abs(seen[0] - seen[1]).max() > 0.5
    opening = str(props["above.children"])
    assert all(words in opening for words in result.layers["how_sure"][1:])
    assert "A step is" in opening and "A vector that point i keeps" in opening
    assert "No head was compared" in props["how.children"]

    for register in ("u", "answer"):
        props = show(space, view="program", layer="2", register=register, point="3", factor="0.5")
        predicted, found = (trace(props, 0, name) for name in ("the program", "the model"))
        assert not predicted[0] and np.abs(predicted).max() > 0.01
        np.testing.assert_allclose(found, predicted, atol=0.1 * np.abs(predicted).max())
    for shown in (props, show(space, view="program", layer="2")):
        check_its_python_prints_what_it_draws(shown, result=result)
    assert (
        "Nothing was edited" in show(space, view="program", layer="6", factor="2")["how.children"]
    )


def test_a_head_is_shown_only_if_it_matches_and_with_its_own_sign(examples):
    result = icl_lens.load_result(examples.parent / "tests/stored/program-v1")
    model = icl_lens.load(examples.parent / "tests/stored/stacked-v1/run")

    def shown(correlation):
        heads = result.tables["program_heads"]
        heads[["correlation", "low", "high"]] = correlation, correlation - 0.01, correlation + 0.01
        result.tables.pop("decisions", None)
        space = Workspace([model])
        space.add_result(result)
        return show(space, view="program", layer="1")

    weak, same, opposite = map(shown, (-0.07, 0.9, -0.9))
    assert "No head matches" in weak["how.children"] and weak["slot-2.hidden"]
    assert "opposite" in opposite["how.children"] and "opposite" not in same["how.children"]
    assert same["graph-2.figure"]["data"] == opposite["graph-2.figure"]["data"]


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
