"""`validate`: its generators against numpy, its marks, and that a broken method fails it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import quotes
import torch
from scipy.stats import beta

import icl_lens
from icl_lens.analyses.causal import transfer as pairs
from icl_lens.analyses.causal.transfer import transfer
from icl_lens.analyses.validation import blind, coverage, hidden, scoring, wired
from icl_lens.analyses.validation.suite import Rate, Suite, mark
from icl_lens.models.restarts import Restarts
from icl_lens.models.wired.blueprints import Blueprint
from icl_lens.models.wired.planted import Planted
from icl_lens.stats.estimate import Estimate


def oracle(plan, x, y, eta):
    w, inverse, gram = np.zeros(plan.n_dims), eta * np.eye(plan.n_dims), x.T @ x
    if plan.is_decoy or plan.algorithm == "one step":
        return eta * x.T @ y
    for _ in range(sum(plan.steps)):
        w, inverse = w + eta * x.T @ (y - x @ w), 2 * inverse - inverse @ gram @ inverse
    return {"gd": w, "newton": inverse @ x.T @ y, "solve": np.linalg.pinv(x) @ y}[plan.algorithm]


@pytest.mark.parametrize("seed", range(16))
def test_a_planted_solver_runs_what_was_drawn(seed):
    plan = Blueprint.draw(seed)
    model = Planted(plan)
    prompts = icl_lens.sample(model, 3)
    x, y = prompts.x.double().numpy(), prompts.y.double().numpy()
    expected = [a[-1] @ oracle(plan, a[:-1], b[:-1], model.eta) for a, b in zip(x, y, strict=True)]
    through_the_stream, _ = model.run_with_cache(prompts.x, prompts.y)
    np.testing.assert_allclose(through_the_stream[:, -1], expected, atol=0.02)
    run = model.restarts.record(prompts.x, prompts.y)
    for layer in range(model.n_layers + 1):
        for position in (1, *model.token_map(plan.k).ends):
            patch = (run, layer, position, run.resid[layer][:, position].roll(1, 0)[None])
            if not plan.outlier:  # whose rounding a solver would amplify
                fast, plain = model.restarts.rerun(*patch), Restarts(model).rerun(*patch)
                assert torch.allclose(fast, plain, rtol=0.01, atol=0.01)


def test_a_quick_run_marks_every_claim_and_counts_them(cli, monkeypatch):
    monkeypatch.setattr(wired, "N_PROMPTS", 800)
    monkeypatch.setattr(hidden, "N_PROMPTS", 400)
    monkeypatch.setattr("icl_lens.analyses.causal.hidden_swaps.N_FOR_DIRECTIONS", 1000)
    ran = cli("validate", "--quick")
    result = icl_lens.load_result("out/validate")
    table, rates = result.table, result.tables["error_rates"]
    assert ran.code == 0, ran.out
    assert not list(quotes.faults(result))
    assert list(table)[:6] == ["model", "claim", "seed", "planted", "found", "correct"]
    assert set(rates["model"]) == {suite.name for suite in scoring.SUITES if suite.n_quick}
    assert table["correct"].mean() > 0.95 and result.tables["coverage"]["correct"].mean() > 0.85
    [gram] = table[table["claim"].str.match("wired-newton: .* xtx")].itertuples()
    assert gram.correct and gram.found == "2"


def test_a_wrong_claim_stays_in_the_table_and_in_the_rate(cli, monkeypatch):
    def draw(bench):
        kind, found = ("present", "absent")[bench.seed % 2], "b" if bench.seed < 9 else "a"
        yield mark(f"m{bench.seed}", "it", kind, "a", found)

    rates = [Rate("far", target=0.99), Rate("near", target=0.8), Rate("misses", error="miss")]
    monkeypatch.setattr(scoring, "SUITES", [Suite("made up", draw, 40, rates)])
    ran = cli("validate")
    counted = pd.read_csv("out/validate/error_rates.csv")
    assert ran.code == 1 and len(pd.read_csv("out/validate/validation.csv")) == 40
    assert counted["right"].tolist() == [31, 31, 35]
    assert counted["verdict"].tolist()[:2] == ["missed", "inconclusive"]
    exact = [beta.ppf(0.025, 31, 10), beta.ppf(0.975, 32, 9)]
    assert counted.loc[0, ["low", "high"]].tolist() == pytest.approx(exact)


def only(monkeypatch, suite):
    monkeypatch.setattr(scoring, "SUITES", [suite, Suite("one", one_claim, 1, [])])
    return icl_lens.validate(quick=True).tables["error_rates"].iloc[0]


def one_claim(bench):
    return [mark("m", "it", "value", 1, 1)]


def test_a_swap_that_confuses_its_answers_misses_the_target(monkeypatch):
    small = Blueprint.draw(0)
    small = replace(small, n_dims=2, jobs=("embed", "gather", "answer"), steps=(0, 0, 0))
    monkeypatch.setattr(Blueprint, "draw", lambda seed: replace(small, algorithm="one step"))
    monkeypatch.setattr(pairs, "transfer", lambda a, b, patched: transfer(b, a, patched))
    rate = only(monkeypatch, blind.SOLVERS)
    assert rate["right"] < rate["n"] and rate["verdict"] != "met"


def test_intervals_that_are_too_narrow_miss_the_target(monkeypatch):
    columns = Estimate.columns

    def narrower(self, *names):
        return columns(self.apply(lambda one: one.lerp(self.value, 0.7)), *names)

    monkeypatch.setattr(Estimate, "columns", narrower)
    monkeypatch.setattr(coverage, "N_REPEATS", 6)
    monkeypatch.setattr(coverage, "N_FOR_TRUTH", 4000)
    assert only(monkeypatch, coverage.SUITE)["verdict"] == "missed"
