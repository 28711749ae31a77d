"""The heads, on synthetic activations where the answer is planted."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from icl_lens.probes.fit import mlp
from icl_lens.probes.fit.layer import Question, probe_layer
from icl_lens.probes.fit.linear import LinearFitter, Problem
from icl_lens.probes.fit.moments import Sample, TokenMoments, pooled_grams
from icl_lens.probes.fit.ridge import PENALTIES
from icl_lens.probes.fit.splits import Split
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.stats.scores import Scorer
from icl_lens.tasks.layouts import Layout

SPLIT = Split(3000, 600, 1000)
P, D = 7, 10


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=seeded(seed, shape))


@pytest.fixture(scope="module")
def resid():
    """Independent between positions, and with offsets and scales as uneven as a real stream's."""
    return noise(SPLIT.total, P, D) * torch.logspace(-1, 1, D) + 5 * noise(P, D)


def unit(resid):
    return (resid - resid.mean(0)) / torch.logspace(-1, 1, D)


def run(resid, values, n_positions=P):
    cell = Question.of("planted", n_positions // 2, "none", Problem(values, n_positions, SPLIT))
    cells = [cell, cell.shuffled(seeded(0))]
    rows = probe_layer(
        resid, {"linear": cells, "mlp": cells}, Layout.INTERLEAVED.token_map(3), seeded(0)
    ).rows
    r2 = {(row["head"], row["control"]): row["r2"] for row in rows["probes"]}
    heads = ("linear", "mlp")
    s = {
        head: [row["weight"] for row in rows["positions"] if row["head"] == head] for head in heads
    }
    assert all(sum(w) == pytest.approx(1, abs=1e-5) and min(w) >= 0 for w in s.values())
    assert abs(r2["linear", "shuffled"]) < 0.02 and abs(r2["mlp", "shuffled"]) < 0.02
    assert r2["mlp", "none"] > r2["linear", "none"] - 0.005
    return r2, s


def test_a_linear_target_is_recovered_with_its_weights(resid):
    planted = torch.tensor([0, 0.5, 0, 0.3, 0, 0.2, 0])
    r2, s = run(resid, (planted @ unit(resid)) @ noise(D, 3))
    assert r2["linear", "none"] > 0.999
    assert s["linear"] == pytest.approx(planted.tolist(), abs=0.005)
    assert r2["linear", "single_position"] == pytest.approx(0.25 / 0.38, abs=0.04)


@pytest.mark.parametrize("position", [2, 5])
def test_a_product_is_found_by_the_mlp_only(resid, position):
    token = unit(resid)[:, position]
    r2, s = run(resid, token[:, :3] * token[:, 7:])
    assert r2["linear", "none"] < 0.02
    assert r2["mlp", "none"] > 0.9 and r2["mlp", "single_position"] > 0.9
    assert s["mlp"][position] > 0.8


@pytest.mark.parametrize("size", [0.3, 0.4, 0.6])
def test_a_product_is_found_beside_a_weak_linear_signal_elsewhere(resid, size):
    tokens, product_share = unit(resid), 1 / (1 + size**2)
    r2, _ = run(resid, tokens[:, 5, :3] * tokens[:, 5, 7:] + size * tokens[:, 1, 3:6])
    assert r2["linear", "none"] < 1.03 - product_share and r2["mlp", "none"] > 0.9 * product_share


def test_an_absent_target_scores_zero(resid):
    r2, _ = run(resid, noise(SPLIT.total, 3, seed=1))
    assert max(map(abs, r2.values())) < 0.02


def test_tokens_after_the_prefix_are_never_read(resid):
    r2, s = run(resid, unit(resid)[:, 5, :3], n_positions=5)
    assert max(r2.values()) < 0.02 and len(s["linear"]) == len(s["mlp"]) == 5


def test_constant_activations_score_zero():
    r2, _ = run(torch.ones(SPLIT.total, P, D), noise(SPLIT.total, 3))
    assert max(map(abs, r2.values())) < 0.02


@pytest.fixture(scope="module")
def tangled(resid):
    """Correlated positions and a noisy target, so that the optimum is not obvious."""
    mixed = noise(P, P, seed=2).abs() @ resid + noise(SPLIT.total, P, D, seed=3)
    return mixed, unit(resid)[:, 1:4].flatten(1) @ noise(3 * D, 2) + noise(SPLIT.total, 2)


def test_the_linear_head_reaches_the_optimum_of_a_general_solver(tangled):
    h, v = (part[SPLIT.fit].double().numpy() for part in tangled)
    h, v = h - h.mean(0), v - v.mean(0)

    def unexplained(s):
        return np.linalg.lstsq(s @ h, v)[1].sum() / np.square(v).sum()

    starts = np.random.default_rng(0).dirichlet(np.ones(P), 6)
    best = min(minimize(unexplained, s, bounds=[(1e-9, 1)] * P).fun for s in starts)
    problem = Problem(tangled[1], P, SPLIT)
    ours = LinearFitter(tangled[0], [problem]).pooled[problem].readout.position_weights
    assert unexplained(ours.double().numpy()) < best + 1e-3
    assert unexplained(np.ones(P)) > best + 0.02


def test_single_positions_match_scikit_learn(tangled):
    h, v = tangled
    problem = Problem(v, P, SPLIT)
    for position, fit in enumerate(LinearFitter(h, [problem]).single[problem]):
        x = (h[:, position] / h[SPLIT.fit, position].std(0)).double()
        fits = [
            Ridge(SPLIT.n_fit * penalty).fit(x[SPLIT.fit], v[SPLIT.fit]) for penalty in PENALTIES
        ]
        errors = [
            np.square(f.predict(x[SPLIT.validation]) - v[SPLIT.validation].numpy()).sum()
            for f in fits
        ]
        theirs = fits[np.argmin(errors)].predict(x[SPLIT.test])
        np.testing.assert_allclose(fit.readout(h[SPLIT.test]), theirs, atol=5e-3)


def test_moments_give_the_pooled_covariance_and_its_gradient(tangled):
    h, v = tangled
    s, weight, ridge = noise(2, 5).abs().requires_grad_(), noise(2, D, 3), noise(2, D).abs()
    grams = torch.stack([torch.cov((row @ h[SPLIT.fit, :5]).T, correction=0) for row in s])
    [gradient] = torch.autograd.grad((grams * (weight @ weight.mT + ridge.diag_embed())).sum(), s)
    with torch.no_grad():
        on_sample, slopes = Sample(h, SPLIT.n_fit, 5).grams(s)
        assert torch.allclose(on_sample, grams, rtol=1e-3, atol=1e-2)
        assert torch.allclose(slopes(weight, ridge), gradient, rtol=1e-3, atol=1)
        on_all = pooled_grams(h, TokenMoments(h, v, SPLIT), SPLIT, s)
        assert torch.allclose(on_all, grams, rtol=1e-3, atol=1e-2)


def test_the_mlps_gradient_is_autograds(tangled):
    problem, rows = Problem(tangled[1], P, SPLIT), slice(100, 200)
    fitter = LinearFitter(tangled[0], [problem])
    batch = mlp._Batch(fitter, [mlp.Start(problem, fitter.pooled[problem])], seeded(0))
    weights = mlp._Weights(*(0.1 * noise(*part.shape) for part in batch.first))
    ours = batch._gradient(weights, batch.fixed, rows, moves_s=True)
    w_in, b_in, w_out, linear, bias, logits = leaves = [w[0].requires_grad_() for w in weights]
    s = (batch.fixed.log_s[0] + mlp.POOLING_PACE * logits).softmax(0)
    z = batch.fixed.whitener[0] @ (s @ (tangled[0][rows] - batch.mean)).T
    output = w_out @ torch.nn.functional.gelu(w_in @ z + b_in) + linear @ z + bias
    theirs = torch.autograd.grad((output - batch.fixed.targets[0, :, rows]).square().mean(), leaves)
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one[0], other, rtol=1e-3, atol=1e-4)


def test_r2_matches_scikit_learn_and_its_interval_covers_the_truth():
    covered = 0
    for seed in range(200):
        truth = noise(400, 2, seed=seed) * torch.tensor([1, 2])
        guess = truth + noise(2, 400, seed=seed).T
        [score] = Scorer(truth)(guess[None])
        covered += score["low"] < 1 - 2 / 5 < score["high"]
    assert 180 <= covered <= 198
    assert score["r2"] == pytest.approx(
        r2_score(truth.numpy(), guess.numpy(), multioutput="variance_weighted")
    )
    assert score["mse"] == pytest.approx((truth - guess).square().mean())


@pytest.mark.parametrize("n", [1000, 60_001])
def test_the_interval_of_a_mean_has_the_textbook_width(n):
    [mean] = Estimate.mean(noise(n)).columns("value")
    assert mean["high"] - mean["low"] == pytest.approx(2 * 1.96 / n**0.5, rel=0.1)
    assert mean["low"] < mean["value"] < mean["high"]


def test_the_interval_of_a_skewed_mean_is_the_studentised_bootstraps():
    rng = np.random.default_rng(0)
    values = rng.normal(size=200) ** 4
    draws, error = rng.choice(values, (20_000, 200)), values.std() / 200**0.5
    t = (draws.mean(1) - values.mean()) / (draws.std(1) / 200**0.5)
    [ours] = Estimate.mean(torch.tensor(values)).columns("value")
    assert (ours["high"] - ours["value"]) / error == pytest.approx(-np.quantile(t, 0.025), rel=0.15)
    assert ours["high"] > np.quantile(draws.mean(1), 0.975) + 0.3 * error  # not the percentile


def test_an_interval_stays_where_a_sample_could_be():
    one_error = torch.zeros(400).index_fill(0, torch.tensor(7), 1)
    [rate] = Estimate.mean(one_error).columns("value")
    assert rate["low"] == 0 and 3 / 400 <= rate["high"] <= 8 / 400  # the exact limit is 5.6 / 400
    assert Estimate.mean(torch.ones(50)).columns("v") == [{"v": 1, "low": 1, "high": 1}]


def test_batches_of_different_sizes_add_their_variances():
    [gap] = (Estimate.mean(noise(100)) - Estimate.mean(noise(300))).columns("value")
    assert gap["high"] - gap["low"] == pytest.approx(3.92 * (1 / 100 + 1 / 300) ** 0.5, rel=0.2)


def test_the_single_token_mlp_is_not_misled_by_the_linear_heads_token(resid):
    tokens = unit(resid)
    r2, _ = run(resid, tokens[:, 5, :3] * tokens[:, 5, 7:] + 0.8 * tokens[:, 1, 3:6])
    assert r2["linear", "single_position"] < 0.45 and r2["mlp", "single_position"] > 0.5
