import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.options import Options
from icl_lens.probes import budget, plan
from icl_lens.probes.budget import Budget
from icl_lens.probes.sources import activations
from icl_lens.probes.sources.source import Live
from icl_lens.probes.targets.named import target
from icl_lens.tasks.functions.linear import Linear, NoisyLinear
from icl_lens.tasks.functions.tree import Tree

QUICK = {"heads": "linear", "k": [2, 6], "n_prompts": 300}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("probes")


@pytest.fixture(scope="module")
def result(bottleneck, folder):
    return icl_lens.probe(bottleneck, k=[3, 12], layers=[0, 6], n_prompts=1500, out=folder)


def test_tables_follow_the_contract(result):
    table, positions = result.table, result.tables["positions"]
    assert list(table)[:10] == [
        "model",
        "target",
        "head",
        "control",
        "layer",
        "k",
        "r2",
        "low",
        "high",
        "mse",
    ]
    assert list(positions) == [
        "model",
        "target",
        "head",
        "layer",
        "k",
        "position",
        "token",
        "weight",
    ]
    controls = table.groupby("target")["control"].agg(set)
    assert controls["xty"] == {"none", "shuffled", "untrained", "single_position"}
    assert controls["w_ols"] == controls["xty"] | {"from_xty"}
    assert len(table) == 9 * 2 * 2 * 2 and not table.duplicated(list(table)[:6]).any()
    assert ((table["low"] <= table["r2"]) & (table["r2"] <= table["high"])).all()
    assert (positions.groupby("k")["token"].last() == ["x4", "x13"]).all()
    assert np.allclose(positions.groupby(["target", "head", "layer", "k"])["weight"].sum(), 1)


def test_controls_score_as_theory_says(result):
    r2 = result.table.set_index(["control", "head", "target", "layer", "k"])["r2"].sort_index()
    for k in (3, 12):
        assert r2["from_xty", "linear", "w_ols", 6, k] == pytest.approx(
            max(k, 4) / (k + 5), abs=0.04
        )
    assert r2["shuffled"].abs().max() < 0.02 and r2["none", "linear", :, 0].abs().max() < 0.02
    assert (
        r2["none", "linear", "w_ols", 6, 12]
        > 0.95
        > 0.5
        > r2["untrained", "linear", "w_ols", 6, 12]
    )
    assert (r2["none", "mlp"] > r2["none", "linear"] - 0.01).all()


@pytest.mark.parametrize("head", ["linear", "mlp"])
def test_saved_probes_apply_to_new_prompts(result, folder, bottleneck, head):
    loaded, prompts = icl_lens.load_result(folder), icl_lens.sample(bottleneck, 500, seed=5)
    probe = loaded.probes["w_ols", head, 6, 12]
    decoded = probe.apply(bottleneck, prompts.x, prompts.y)
    assert (decoded - prompts.latents["w"]).square().mean() < 0.05
    _, cache = bottleneck.run_with_cache(prompts.x, prompts.y)
    assert torch.allclose(result.probes["w_ols", head, 6, 12](cache), decoded, atol=1e-3)
    for name, table in result.tables.items():
        pd.testing.assert_frame_equal(
            loaded.tables[name], table, check_dtype=False, check_exact=True
        )


def test_a_probe_refuses_another_model(result, bottleneck):
    probe, other = result.probes["xty", "linear", 6, 12], bottleneck.untrained(0)
    prompts = icl_lens.sample(other)
    with pytest.raises(InputError, match="fitted on bottleneck-d4"):
        probe.apply(other, prompts.x, prompts.y)
    with pytest.raises(InputError, match="fitted on bottleneck-d4"):
        probe(other.run_with_cache(prompts.x, prompts.y)[1])
    with pytest.raises(InputError, match="13 points"):
        probe.apply(bottleneck, prompts.x[:, :5], prompts.y[:, :5])


def test_a_layer_does_not_depend_on_which_others_were_asked_for(small, monkeypatch):
    whole = icl_lens.probe(small(), **QUICK).table
    monkeypatch.setattr(activations, "MOST_BYTES_AT_ONCE", 0)
    some = icl_lens.probe(small(), layers=[0, 2], **QUICK).table
    whole, some = (table.query("control != 'shuffled' and layer != 1") for table in (whole, some))
    assert some.reset_index(drop=True).equals(whole.reset_index(drop=True))


def test_a_scratch_file_gives_the_same_tables_and_is_gone_afterwards(small, monkeypatch, tmp_path):
    monkeypatch.setattr("icl_lens.probes.fit.mlp.MAX_CHECKS", 2)
    options = QUICK | {"heads": None, "k": 6, "layers": [0, 2]}
    in_memory = icl_lens.probe(small(), **options).table
    monkeypatch.setattr(plan, "budget", lambda *arguments: Budget(on_disk=True, n_workers=1))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    pd.testing.assert_frame_equal(icl_lens.probe(small(), **options).table, in_memory, atol=1e-4)
    assert not list(tmp_path.iterdir())


def test_layers_side_by_side_give_the_same_tables(small, monkeypatch):
    monkeypatch.setattr("icl_lens.probes.fit.mlp.MAX_CHECKS", 2)
    options = QUICK | {"heads": None, "k": 6}
    in_turn = icl_lens.probe(small(), **options).table
    monkeypatch.setattr(activations, "MOST_BYTES_AT_ONCE", 0)  # so that storage is reused
    monkeypatch.setattr(budget, "most_workers", lambda device: 3)
    assert icl_lens.probe(small(), **options).table.equals(in_turn)


def test_less_memory_means_fewer_workers_and_then_a_scratch_file(monkeypatch):
    monkeypatch.setattr(budget, "most_workers", lambda device: 4)
    source = Live(icl_lens.load("linear-d8"))
    chosen = [plan.Plan.of(source, Options(max_memory=gb)).budget for gb in (4, 2, 1.3)]
    assert [(one.on_disk, one.n_workers) for one in chosen] == [(False, 4), (False, 1), (True, 1)]


def test_a_fixed_w_twin_is_one_more_control(small):
    table = icl_lens.probe(small(), fixed_w=small(seed=1), **QUICK).table.set_index("control")
    assert len(table.loc["fixed_w"]) == len(table.loc["none"])
    assert not np.allclose(table.loc["fixed_w", "r2"], table.loc["none", "r2"])
    with pytest.raises(InputError, match="n_layers = 2"):
        icl_lens.probe(small(), fixed_w=small(n_layers=1))


def test_targets_match_numpy(small):
    model = small(NoisyLinear(n_dims=3, noise=0.3))
    prompts = icl_lens.sample(model, 2)
    x, y = prompts.x[1, :5].double().numpy(), prompts.y[1, :5].double().numpy()
    inverse, upper, eta = (
        np.linalg.inv(x.T @ x + 2 * np.eye(3)),
        np.triu_indices(3),
        (6**0.5 + 3**0.5) ** -2,
    )
    for name, expected in {
        "xty": x.T @ y,
        "xtx": (x.T @ x)[upper],
        "xtx_inverse:2": inverse[upper],
        "w_ridge:2": inverse @ x.T @ y,
        "w_ols": np.linalg.lstsq(x, y)[0],
        "residuals": y - x @ np.linalg.lstsq(x, y)[0],
        "residuals:gd": y - x @ (eta * x.T @ y),
        "newton:1": (2 * eta * np.eye(3) - eta**2 * x.T @ x) @ x.T @ y,
    }.items():
        np.testing.assert_allclose(
            icl_lens.target_values(name, model, prompts, 5)[1], expected, atol=1e-5
        )
    trees = icl_lens.sample(small(Tree(n_dims=30)), 5)
    root, relevant = (
        target(name, Tree(n_dims=30), 7)(trees, 3) for name in ("root_split", "relevant")
    )
    assert torch.equal(root.argmax(1), trees.latents["splits"][:, 0])
    assert set(relevant[0].nonzero()[:, 0].tolist()) == set(trees.latents["splits"][0].tolist())


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (None, {"targets": "wols"}, "Did you mean 'w_ols'.*Choices: xty"),
        (None, {"heads": "deep"}, "Choices: linear, mlp"),
        (None, {"k": 7}, "k = 7 is out of range: choose from 1 to 6"),
        (None, {"k": 0}, "from 1 to 6"),
        (None, {"layers": [0, 3]}, "layer = 3 is out of range: choose from 0 to 2"),
        (None, {"n_prompts": 31}, "too few.*at least 32"),
        (None, {"n_prompts": 10**10}, "needs about .* GB.*Lower --n-prompts"),
        (None, {"max_memory": 0.1}, "is 0.1 GB, and Python and torch alone take"),
        (None, {"targets": "noise_level"}, "no meaning here.*noise differs"),
        (None, {"targets": "residuals"}, "OLS fits all"),
        (None, {"targets": "gd:0"}, "constant"),
        (None, {"device": "cuda:99"}, "not available here"),
        (Tree(n_dims=3), {"targets": "w_ols"}, "no meaning here.*linear task"),
        (Linear(n_dims=3, noise=0.5), {"targets": "w_ols", "k": 4}, "no finite variance at k = 4"),
    ],
)
def test_bad_requests(small, task, options, message):
    with pytest.raises(InputError, match=message):
        icl_lens.probe(small(task), **options)


@pytest.fixture
def recording(examples, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["recorded.py", str(tmp_path / "recorded.npz")])
    runpy.run_path(str(examples / "recorded.py"))
    return tmp_path / "recorded.npz"


def test_recorded_activations(recording):
    result = icl_lens.probe(recording, targets="xty", heads="linear", k=8)
    r2 = result.table.set_index(["control", "layer"])["r2"]
    assert r2["none", 1] > 0.999 and abs(r2["none", 0]) < 0.02
    assert "only by pooling" in result.findings[0] and "untrained" in result.findings[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a.pop("y"), "lacks 'y'"),
        (lambda a: a.update(layer_3=a["layer_1"]), "lacks 'layer_2'"),
        (lambda a: a.update(layer_1=a["layer_1"][..., :2]), r"'layer_1' must be \[3000, 18, 7\]"),
        (lambda a: a.update(layout="shifted"), "make 9 positions"),
        (lambda a: a.update(y=a["y"] * np.nan), "'y' must hold finite"),
        (lambda a: a.update(x=a["x"].astype(object)), "'x' must hold finite float"),
        (lambda a: a.update(x=a["x"] * 0, y=a["y"] * 0), "repeats a prompt"),
    ],
)
def test_bad_recordings(recording, change, message):
    arrays = dict(np.load(recording))
    change(arrays)
    np.savez(recording, **arrays)
    with pytest.raises(InputError, match=message):
        icl_lens.probe(recording, heads="linear", k=8)


def test_a_shipped_model_brings_its_fixed_w_twin():
    table = icl_lens.probe(
        "linear-d4", targets="xty", heads="linear", k=2, layers=1, n_prompts=400
    ).table
    r2 = table.set_index("control")["r2"]
    assert r2["none"] > r2["fixed_w"] + 0.1
