"""References give the right answers under the right names, and the model is judged against them."""

import numpy as np
import pytest
import torch
from transformer_lens.hook_points import HookPoint

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.behaviour.linearity import implicit_weights
from icl_lens.api import studies
from icl_lens.kernels import onednn_linear
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.linear import Linear, LinearClassification, NoisyLinear
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.references import solvers

NOISY = NoisyLinear(n_dims=3, noise=1)
UNITS = torch.tensor([1e9, 1.0, 1e-6, 40.0])


class Planted(icl_lens.Model):
    """Bayes's ridge for `NOISY`, plus an error that is unrelated to the label."""

    def __init__(self, error=0.0, task=NOISY, n_points=9):
        super().__init__("planted", task, Layout.STACKED, n_points)
        self.hook_w, self.layer_hooks, self.d_model = HookPoint(), ["hook_w"], 3
        self.error, self.longest = error, 0
        self.setup()

    def answer(self, x, y, queries):
        self.longest = max(self.longest, x.shape[1])
        w = torch.linalg.solve(x.mT @ x + 3 * torch.eye(3), x.mT @ y[..., None])
        return (queries @ w)[..., 0] + self.error * (1000 * queries[..., 0]).sin().sign()

    def untrained(self, seed):
        return self


@pytest.mark.parametrize("k", [4, 9, 3000])
def test_ols_and_implicit_weights_are_the_same_in_any_units(k):
    x, y = torch.randn(20, k, 4, generator=seeded(0)), torch.randn(20, k, generator=seeded(1))
    wanted = np.array([np.linalg.lstsq(a, b)[0] for a, b in zip(x.double(), y, strict=True)])
    for fit in (solvers.ols, implicit_weights):
        np.testing.assert_allclose(fit(x * UNITS, y) * UNITS, wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("k", [1, 2, 9])
def test_without_full_rank_ols_is_the_shortest_solution(k):
    x = torch.randn(20, k, 4, generator=seeded(0)) * torch.tensor([1e4, 1, 1e-2, 0])
    x, y = torch.cat([x, 2 * x[..., 1:2]], dim=-1), torch.randn(20, k, generator=seeded(1))
    wanted = np.linalg.pinv(x.double().numpy(), rtol=1e-12) @ y.double().numpy()[..., None]
    np.testing.assert_allclose(solvers.ols(x, y), wanted[..., 0], rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("name", ["logistic", "lda"])
def test_a_classifier_checks_its_labels(small, name):
    model = small(LinearClassification(n_dims=3))
    prompts = icl_lens.sample(model, 4)
    assert icl_lens.reference(name, model, prompts.x, prompts.y).abs().max() <= 1
    for refused in (
        lambda: icl_lens.reference(name, model, prompts.x, (prompts.y + 1) / 2),
        lambda: icl_lens.compare(small(), to=name),
        lambda: icl_lens.probe(small(), targets=f"w_{name}"),
    ):
        with pytest.raises(InputError, match="labels of −1 and 1"):
            refused()
    with pytest.raises(InputError, match="must be ±1"):
        icl_lens.compare(model, shift="scale_w:2")


@pytest.mark.parametrize(
    ("error", "n_prompts", "claim"),
    [(0, 2000, "about as well as"), (0.2, 2000, "falls short of"), (0.13, 100, "cannot tell")],
)
def test_the_model_is_judged_by_its_paired_excess(error, n_prompts, claim):
    """Bayes's error is 0.33, so 0.2² is 12% of it, though under 5% of a constant's. 0.13² is at
    the margin."""
    result = icl_lens.compare(Planted(error), to="bayes", k=8, n_prompts=n_prompts)
    [excess] = result.table.query("metric == 'excess'").itertuples()
    assert excess.reference == "bayes" and excess.low - 1e-6 <= error**2 <= excess.high + 1e-6
    assert claim in result.findings[0]
    assert set(result.table.query("metric == 'spd'")["reference"]) == {"bayes"}


def test_beating_zero_is_judged_on_paired_errors():
    result = icl_lens.compare("linear-attention-d8-single", k=16, n_prompts=50, to="zero")
    errors = result.table.query("metric == 'mse'").set_index("predictor")
    assert errors.loc["model", "high"] > errors.loc["zero", "low"]
    assert result.table.query("metric == 'excess_over_zero'")["high"].item() < 0
    assert "not shown" not in " ".join(result.findings)


def test_one_k_has_one_error():
    tables = icl_lens.compare(Planted(), to="bayes", n_prompts=100).tables
    ours = tables["behaviour"].query("metric == 'mse' and predictor == 'model' and k == 8")
    columns = ["k", "value", "low", "high"]
    assert ours[columns].values.tolist() == tables["competence"][columns].values.tolist()


def test_a_users_function_is_never_taken_for_ours(small):
    def ols(x, y, queries):
        return 0 * queries[..., 0]

    def _mine(x, y, queries):
        return queries[..., 0]

    def xty(x, y):
        return y.mean(1)

    result = icl_lens.compare(small(), to=[ols, "ols", _mine], k=6, n_prompts=100)
    errors = result.table.query("metric == 'mse'").set_index("predictor")["value"]
    assert errors["your ols"] == errors["zero"] > 0.5 > 1e-9 > errors["ols"]
    names = [text.get_text() for text in result.plot("behaviour").legends[0].get_texts()]
    assert names == ["model", "your ols", "OLS", "\N{ZERO WIDTH SPACE}_mine", "zero"]
    probed = icl_lens.probe(small(), targets=xty, heads="linear", k=2, layers=0, n_prompts=100)
    assert set(probed.table["target"]) == {"your xty"}


def test_models_of_one_name_are_numbered_in_order(small):
    table = icl_lens.compare(small(), to=[small(seed=1), small()], k=2, n_prompts=10).table
    spd = table.query("metric == 'spd'").set_index("reference")["value"]
    assert spd["model:small (1)"] > 1e-3 and spd["model:small (2)"] < 1e-10


def test_a_custom_tasks_labels_are_not_called_clean(small):
    def noisy(x, generator):
        return x[..., 0] + torch.randn(x.shape[:2], generator=generator)

    result = icl_lens.compare(icl_lens.load(small(), task=noisy), to="zero", k=2, n_prompts=10)
    assert "with any noise that they have" in result.methods
    assert result.panels("behaviour")[0] == "Squared error"


def test_variances_may_be_zero_and_ols_is_erratic_near_their_rank(small):
    model = icl_lens.load(small(Linear(n_dims=4, noise=0.5)), inputs="covariance:1,1,0,0")
    x = icl_lens.sample(model, 500).x
    assert x.square().mean((0, 1)).tolist() == pytest.approx([1, 1, 0, 0], rel=0.1)
    table = icl_lens.compare(model, to="ols", n_prompts=10).table
    assert table.query("predictor == 'ols'")["k"].tolist() == [4, 5, 6]
    with pytest.raises(InputError, match="not all 0"):
        icl_lens.load(model, inputs="covariance:0,0,0,0")


def test_onednn_takes_views():
    x, w, b = (torch.randn(size, generator=seeded(0)) for size in [(600, 256), (128, 16), (32,)])
    x, w, b = x[:, ::2], w.T, b[::2]
    torch.testing.assert_close(onednn_linear(x, w, b), x @ w.T + b, atol=1e-4, rtol=1e-4)


def test_compare_does_only_the_work_that_is_asked_and_refuses_the_rest():
    model = Planted(n_points=60_000)
    icl_lens.compare(model, to="ols", k=4, n_prompts=10, inputs="uniform")
    icl_lens.compare(model, to="ols", k=4, n_prompts=10)
    assert model.longest == 6
    for options in ({}, {"k": 59_999, "n_prompts": 10}, {"k": 8, "max_memory": 0.801}):
        with pytest.raises(InputError, match=r"This comparison needs.*raise --max-memory"):
            icl_lens.compare(model, **options)


def test_large_work_is_estimated_before_it_starts(monkeypatch, capsys):
    monkeypatch.setattr(studies, "into", lambda *arguments: None)
    icl_lens.compare(Planted(n_points=400), k=4)
    assert not capsys.readouterr().err
    icl_lens.compare(Planted(n_points=400))
    assert "Estimated cost" in capsys.readouterr().err
