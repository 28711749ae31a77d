"""The published experiments, on few prompts, and the baselines against published figures.

What each experiment finds on those few prompts is pinned. A change that means to alter it records
it again, and says why in its commit:

    python tests/test_reproduce.py
"""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import quotes
import torch

import icl_lens
from icl_lens.analyses.published import probing, selection
from icl_lens.analyses.published.papers import GARG
from icl_lens.analyses.published.trees import GIVEN
from icl_lens.api import reproducing
from icl_lens.probes.fit.splits import Split
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.linear import SparseLinear
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.references.named import algorithm

PINNED = Path(__file__).parent / "golden/published.json"
SMALL = {
    "analyses.published.distances.N_PROMPTS": 100,
    "analyses.published.newton.KS": (40,),
    "analyses.published.probing.KS": (4,),
    "analyses.published.selection.N_PROMPTS": 20,
    "analyses.published.shifts.N_PROMPTS": 10,
    "analyses.published.trees.KS": (100,),
    "analyses.published.trees.N_PROMPTS": 10,
    "analyses.steps.alignment.N_FOR_OWN": 40,
    "analyses.steps.alignment.N_FOR_WEIGHTS": 40,
    "analyses.trees.leaves.N_PROMPTS": 50,
    "analyses.causal.hidden_swaps.N_FOR_DIRECTIONS": 200,
    "analyses.causal.hidden_swaps.N_PAIRS": 20,
    "analyses.noise.shrinkage.N_PROMPTS": 20,
    "probes.fit.splits.Split.around": lambda n_fit: Split(400, 100, 100),
    "probes.fit.mlp.MAX_CHECKS": 1,
    "probes.fit.mlp.STEPS_PER_CHECK": 4,
    "probes.fit.pooling.MAX_STEPS": 4,
}


@pytest.fixture(autouse=True)
def few_prompts(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(f"icl_lens.{name}", value)


def error(name, task, k, n_prompts):
    prompts = task.sample(n_prompts, k + 50, seeded(0, "published"))
    solver = algorithm(name, task, k + 1)
    answers = solver.answer(prompts.x[:, :k], prompts.y[:, :k], prompts.x[:, k:])
    return (answers - prompts.clean[:, k:]).square().mean().item() / task.error_scale


@pytest.mark.parametrize(("name", "figure"), (GIVEN["x"] | GIVEN["sign(x)"]).items())
def test_tree_baselines_meet_gargs_figures(name, figure):
    n_prompts = 200 if "xgboost" in name else 2000
    assert error(name, Tree(n_dims=20), 100, n_prompts) == pytest.approx(figure, abs=0.07)


@pytest.mark.parametrize(("k", "figure"), [(5, 0.62), (10, 0.08)])
def test_lasso_meets_gargs_figures(k, figure):
    ours = error("lasso:0.01", SparseLinear(n_dims=20), k, 1000)
    assert ours == pytest.approx(figure, abs=0.05)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ((0.11, 0.11, 0.11), "agrees"),
        ((0.125, 0.095, 0.155), "agrees"),
        ((0.14, 0.13, 0.15), "differs"),
        ((0.2, 0.09, 0.3), "inconclusive"),
        ((0.1, 0.01, 0.5), "inconclusive"),
        ((0.13, 0.11, 0.15), "inconclusive"),
    ],
)
def test_when_a_figure_agrees(ours, verdict):
    cells = dict(zip(("value", "low", "high"), ours, strict=True))
    assert GARG.figure("linear-d20", "an error", 0.1, cells)["verdict"] == verdict


def means(metric, column, values):
    lowest = min(values.values())
    return pd.DataFrame(
        {"model": "noisy-d20-0.1", "metric": metric, column: name}
        | {"value": value, "low": value - 0.001, "high": value + 0.001, "gap": value - lowest}
        | {"gap_low": value - lowest - 0.001, "gap_high": value - lowest + 0.001}
        for name, value in values.items()
    )


@pytest.mark.parametrize(
    ("to_ols", "verdict"), [(0.05, "agrees"), (0.011, "inconclusive"), (0, "differs")]
)
def test_when_a_model_follows_its_ridge(to_ols, verdict):
    table = means("spd", "reference", {"ridge:0.2": 0.01, "ridge:5": 0.1, "ols": to_ols})
    assert selection._follows(table, 0.1, "ridge:0.2")["verdict"] == verdict


@pytest.mark.parametrize(
    ("ours", "wrong", "verdict"),
    [(0.02, 0.05, "agrees"), (0.03, 0.05, "differs"), (0.02, 0.02, "inconclusive")],
)
def test_when_a_model_selects(ours, wrong, verdict):
    table = means("mse", "predictor", {"model": ours, "ridge:0.2": 0.01, "ridge:5": wrong})
    assert selection._selects(table, 0.1, "ridge:0.2")["verdict"] == verdict


def scores(by_target, **columns):
    return pd.DataFrame(
        {"target": target, "k": 4, "layer": layer, "r2": r2, "low": r2 - 0.01, "high": r2 + 0.01}
        | columns
        for target, values in by_target.items()
        for layer, r2 in enumerate(values)
    )


@pytest.mark.parametrize(
    ("weights", "verdict"),
    [
        ([0.1, 0.1, 0.8, 0.7], "agrees"),  # although it peaks before Xᵀy does
        ([0.1, 0.1, 0.1, 0.1], "not measured"),
        ([0.1, 0.145, 0.8, 0.8], "inconclusive"),
        ([0.1, 0.2, 0.2, 0.9], "differs"),
    ],
)
def test_when_xty_becomes_decodable_before_the_weights(weights, verdict):
    cells = scores({"xty": [0.1, 0.6, 0.7, 0.9], "w_ols": weights}, floor_r2=0.1)
    assert probing._order(cells.assign(found=cells["r2"] > 0.17), 4)["verdict"] == verdict


def test_the_mlp_must_lead_each_rival_at_that_rivals_best_layer():
    probes = [
        scores({"xty": [0.9, 0.1], "w_ols": [0.1, 0.9]}, head="mlp", control="none"),
        scores({"xty": [0.1, 0.88], "w_ols": [0.1, 0.5]}, head="linear", control="none"),
        scores({"xty": [0.2, 0.2], "w_ols": [0.95, 0.1]}, head="mlp", control="fixed_w"),
    ]
    verdicts = [row["verdict"] for row in probing._leads(pd.concat(probes), 4)]
    assert verdicts == ["differs", "agrees", "agrees", "differs"]


def check_claims(name, table):
    pinned = pd.DataFrame(json.loads(PINNED.read_text())[name])
    assert table["claim"].tolist() == pinned["claim"].tolist()
    assert table["verdict"].tolist() == pinned["verdict"].tolist()
    slack = 0.03 if name == "probes" else 1e-6  # fits that stop early move on another processor
    for column in ("value", "low", "high"):
        expected = pytest.approx(pinned[column].astype(float).tolist(), 0.02, slack, nan_ok=True)
        assert table[column].tolist() == expected


def test_the_command_writes_a_folder_that_opens(cli, tmp_path):
    ran = cli("reproduce", "SPD", "-o", "spd")
    result = icl_lens.load_result(tmp_path / "spd")
    assert ran.code == 0 and result.findings[1].partition(" To agree")[0] in ran.out
    assert (tmp_path / "spd/figures/behaviour.png").exists()
    assert result.run["weights_sha256"] == {"linear-d8": icl_lens.load("linear-d8").fingerprint()}
    spd = result.tables["behaviour"].query("metric == 'spd' and reference == 'ols'")
    share, nearest = result.table.itertuples()
    assert share.value == (spd["value"] < 0.01).mean()
    assert nearest.value == pytest.approx(spd["value"].mean()) and nearest.verdict == "agrees"
    check_claims("spd", result.table)


def test_an_unknown_experiment_lists_the_known_ones(cli, tmp_path):
    ran = cli("reproduce", "tree")
    assert ran.code == 1 and "trees" in ran.err and not list(tmp_path.iterdir())
    assert all(name in cli("reproduce", "-h").out for name in reproducing.EXPERIMENTS)


@pytest.mark.parametrize("name", [name for name in reproducing.EXPERIMENTS if name != "spd"])
def test_every_experiment_gives_its_pinned_claims_and_a_figure(name):
    result = icl_lens.reproduce(name)
    check_claims(name, result.table)
    table = result.table.dropna(subset="value")
    assert len(table) and (table["low"] <= table["value"] + 1e-9).all()
    assert (table["value"] <= table["high"] + 1e-9).all()
    agree = sum(map(int, re.findall(r"(\d+) of \d+ results", result.findings[0])))
    assert agree == (result.table["verdict"] == "agrees").sum()
    assert result.plot().axes
    assert not list(quotes.faults(result))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for setting, value in SMALL.items():
        pytest.MonkeyPatch().setattr(f"icl_lens.{setting}", value)
    columns = ["claim", "value", "low", "high", "verdict"]
    tables = {name: icl_lens.reproduce(name).table[columns] for name in reproducing.EXPERIMENTS}
    claims = {name: json.loads(table.to_json(orient="records")) for name, table in tables.items()}
    PINNED.write_text(json.dumps(claims, ensure_ascii=False).replace("}, {", "},\n{") + "\n")
