import numpy as np
import pandas as pd
import pytest
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.causal.transfer import bounded, transfer
from icl_lens.analyses.causal.verdicts import layers_reaching
from icl_lens.analyses.decoding import decodability
from icl_lens.analyses.steps.alignment import own_read_out
from icl_lens.analyses.steps.growth import GROWTH, growth, shapes_of_growth
from icl_lens.analyses.steps.matching import Match, Matcher
from icl_lens.models.wired.solvers import ETA, WIRED
from icl_lens.probes.sources import kept
from icl_lens.probes.sources.source import Live
from icl_lens.seeds import seeded
from icl_lens.tasks.references.iterates import gd


def numpy_gd(x, y, steps):
    w = np.zeros(4)
    for _ in range(steps):
        w = w + ETA * x.T @ (y - x @ w)
    return w


def numpy_newton(x, y, steps):
    m = ETA * np.eye(4)
    for _ in range(steps):
        m = 2 * m - m @ x.T @ x @ m
    return m @ x.T @ y


@pytest.mark.parametrize("rotation", [0, 1])
@pytest.mark.parametrize(
    ("name", "oracle", "steps_by_layer"),
    [
        ("wired-gd", numpy_gd, {t + 1: t for t in range(9)}),
        ("wired-newton", numpy_newton, {t + 3: t for t in range(6)}),
        ("wired-decoy", numpy_gd, {9: 0, 10: 1}),
    ],
)
def test_wired_models_match_numpy(name, oracle, steps_by_layer, rotation):
    model = WIRED[name](rotation).requires_grad_(False)
    prompts = icl_lens.sample(model, 1)
    _, cache = model.run_with_cache(prompts.x, prompts.y)
    x, y = prompts.x[0].double().numpy(), prompts.y[0].double().numpy()
    for layer, steps in steps_by_layer.items():
        expected = [x[k] @ oracle(x[:k], y[:k], steps) for k in range(13)]
        np.testing.assert_allclose(
            model.read_out(cache["resid_post", layer - 1])[0, ::2], expected, atol=1e-9
        )
    assert model.unembed.weight.abs().max() < 0.9  # the slot lies on no axis


@pytest.fixture(scope="module")
def result(bottleneck):
    return icl_lens.attribute(bottleneck, k=12, n_prompts=1500)


def test_the_bottleneck_finds_xty_before_it_uses_w(result):
    found, used = (
        layers_reaching(result.table, t, 12, v) for t, v in [("xty", "pooled"), ("w_ols", "used")]
    )
    assert found[0] < used[0] and 8 not in used
    assert result.findings[0].startswith("The model does better than any constant")
    assert any("uses w_OLS" in finding for finding in result.findings)


def test_tables_follow_the_contract(result):
    for name, columns in {
        "verdicts": "target k layer token verdict",
        "alignment": "layer algorithm steps low high distance",
        "interventions": "kind target site layer k token effect low high random_effect",
    }.items():
        assert list(result.tables[name])[: len(columns.split()) + 1] == ["model", *columns.split()]
    alignment = result.tables["alignment"]
    assert not alignment.duplicated(["layer", "algorithm"]).any()
    assert alignment.query("layer == 0")["steps"].isna().all()


def test_interventions_have_their_known_values(result):
    by_kind = dict(list(result.tables["interventions"].groupby("kind")))
    assert by_kind["direct"]["effect"].sum() == pytest.approx(1, abs=1e-4)
    patch = by_kind["patch"].set_index(["layer", "token"])["effect"]
    assert (
        patch[8, "x13"] == pytest.approx(1)
        and abs(patch[8, "y12"]) < 1e-4
        and abs(patch[0, "x5"]) < 1e-4
    )
    assert by_kind["swap"]["random_effect"].abs().max() < 0.1
    erasure = by_kind["erasure"].set_index(["target", "layer", "token"]).loc["w_ols", 5, "y12"]
    assert erasure["low"] > 3 * erasure["random_high"]
    assert by_kind["ablation"]["site"].nunique() == 8 * 5
    assert by_kind["ablation"].groupby("site").size().tolist()[::5] == list(range(17, 2, -2))


def test_lenses_from_kept_tokens_are_those_from_a_pass_of_their_own(small, monkeypatch):
    passes, layers = [], Live.layers
    monkeypatch.setattr(Live, "layers", lambda *a: passes.append(len(a[1])) or layers(*a))
    options = {"targets": "xty", "k": [2, 4], "n_prompts": 200}
    shared = icl_lens.attribute(small(), **options).tables
    n_shared = passes.count(1700)
    monkeypatch.setattr(kept, "MOST_BYTES", 0)
    apart = icl_lens.attribute(small(), **options).tables
    assert passes.count(1700) == 2 * n_shared + 1
    assert all(shared[name].equals(apart[name]) for name in ("lens", "interventions"))


def test_the_last_layers_own_read_out_is_the_output(bottleneck):
    prompts = icl_lens.sample(bottleneck, 20, k=5)
    answers = own_read_out(bottleneck, prompts)
    assert torch.allclose(answers[-1], bottleneck.predict(prompts.x, prompts.y)[:, -1], atol=1e-4)
    assert not torch.allclose(answers[2], answers[-1], atol=0.1)


def test_transfer_is_zero_for_mere_destruction():
    clean, wanted, other = torch.randn(3, 2000, generator=seeded(0))
    overflowed = bounded(clean.where(other < 2.5, torch.nan), clean)
    patched = torch.stack([wanted, 0.7 * clean + 0.3 * wanted, 0 * clean, other, clean, overflowed])
    effects = transfer(clean, wanted, patched).value.tolist()
    assert effects == pytest.approx([1, 0.3, 0, 0, 0, 0], abs=0.05)
    assert np.isnan(transfer(clean, clean, patched).value[0])


def test_matching_ignores_scale_and_gives_noise_no_step(bottleneck):
    prompts = icl_lens.sample(bottleneck, 1000)
    matcher = Matcher(prompts, [12], ETA, 500, as_weights=False)
    fifth = (gd(prompts.x[:, :12], prompts.y[:, :12], ETA, [5])[0] * prompts.x[:, 12]).sum(-1)
    best = matcher((3 * fifth + 7)[:, None, None]).best[0]
    assert (best["algorithm"], best["steps"], best["low"], best["high"]) == ("gd", 5, 5, 5)
    for nothing in (torch.randn(1000, generator=seeded(0)), torch.ones(1000)):
        assert all(row["steps"] is None for row in matcher(nothing[:, None, None]).best)


def scores(n_layers, r2, half_width):
    rows = [
        {
            "target": "t",
            "k": 1,
            "layer": layer,
            "head": "linear",
            "control": control,
            "token": "y1",
            "model": "m",
        }
        | {"r2": value, "low": value - half_width, "high": value + half_width}
        for layer in range(n_layers)
        for control, value in {
            "none": r2 * (layer == 1),
            "single_position": 0,
            "untrained": 0.2,
        }.items()
    ]
    table = pd.DataFrame(rows)
    return {
        "probes": table,
        "one_example": table.query("layer == 0 and control == 'none'").drop(columns="layer"),
    }


@pytest.mark.parametrize(
    ("n_layers", "r2", "half_width", "found"),
    [(2, 0.4, 0.06, True), (500, 0.4, 0.06, False), (2, 0.24, 0.001, False), (2, 0.4, 0.1, False)],
    ids=["clear", "many comparisons", "within the margin", "within the interval"],
)
def test_a_cell_must_clear_margin_and_corrected_interval(n_layers, r2, half_width, found):
    assert decodability.decodable(scores(n_layers, r2, half_width))["found"].sum() == found


def test_an_untrained_model_gets_no_verdict_and_no_step(small):
    result = icl_lens.attribute(small().untrained(0), k=6, n_prompts=300)
    assert result.findings[0].startswith("The model is not shown to do its task.")
    assert set(result.table["verdict"]) == {"not_found"}
    assert result.tables["alignment"]["steps"].isna().all()


def test_bad_input_gives_a_cause_and_no_verdict(small):
    with pytest.raises(InputError, match=r"step size 0\.5 diverges"):
        icl_lens.attribute(small(), step_size=0.5)
    model = small()
    model.unembed.bias.fill_(torch.nan)
    with pytest.raises(InputError, match="small returned NaN"):
        icl_lens.attribute(model, k=2, n_prompts=100)


class ClosedForm(torch.nn.Module):
    """Holds half of w_OLS at layer 1 and all of it at layer 2, with no Xᵀy and no iteration."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, y):
        before = torch.ones(x.shape[1], x.shape[1]).tril(-1)
        w = (torch.linalg.pinv(before[..., None] * x[:, None]) @ y[:, None, :, None])[..., 0]
        w = w if self.gain == 1 else 0 * w
        answer = (w * x).sum(-1, keepdim=True)
        self.layers[0](torch.cat([x, 0 * w, 0 * answer], -1))
        self.layers[1](torch.cat([x, w * torch.tensor([1, 0]), 0 * answer], -1))
        return self.layers[2](torch.cat([x, w, answer], -1))[..., -1]


def test_neither_an_order_nor_steps_are_read_into_a_closed_form_solver():
    layers = [f"layers.{i}" for i in range(3)]
    model = icl_lens.wrap(ClosedForm(), layers, n_dims=2, n_points=7, layout="shifted")
    text = " ".join(icl_lens.attribute(model, k=6, n_prompts=1500).findings)
    assert "does not show whether Xᵀy or w_OLS comes first" in text
    assert "No run of steps is seen" in text


def test_matching_leaves_out_a_prompt_on_which_gd_diverges(bottleneck):
    prompts = icl_lens.sample(bottleneck, 100)
    prompts.x[3] *= 5
    assert (
        Matcher(prompts, [12], ETA, 50, as_weights=False)(prompts.y[:, 12:, None]).best[0]["steps"]
        > 8
    )


def test_only_an_algorithm_that_reaches_ols_is_called_converged(bottleneck):
    prompts = icl_lens.sample(bottleneck, 400)
    matcher = Matcher(prompts, [12], ETA, 200, as_weights=False)
    best = {row["algorithm"]: row for row in matcher(prompts.y[:, 12:, None]).best}
    assert best["sgd"]["steps"] == 12 and not best["sgd"]["at_limit"]
    assert best["gd"]["at_limit"] and best["cg"]["at_limit"]


@pytest.mark.parametrize(
    ("counts", "shape"),
    [
        ([1, 2, 4, 8], None),
        ([1, 2, 4, 8, 16], "exponential"),
        ([0, 1, 2, 4, 8], "exponential"),
        ([0, 1, 2, 3, 4], "linear"),
    ],
)
def test_a_growth_law_needs_five_layers_and_a_rival(counts, shape):
    def match(steps):
        row = {"steps": steps, "distance": 0, "at_limit": False}
        return Match([row], [], {"gd": torch.full([10], float(steps))})

    rows = growth(list(map(match, counts)))
    assert (
        shapes_of_growth(GROWTH.make(pd.DataFrame(rows).assign(readout="lens"))).get("gd") == shape
    )
