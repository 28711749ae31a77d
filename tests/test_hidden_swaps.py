"""Verdicts on a hidden value, on planted nets that solve with it and on nets that only hold it."""

import pytest
import torch

import icl_lens
from icl_lens.models.adapters.wrapped import Wrapped
from icl_lens.models.wired.processes import ProcessNet
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.gp import GaussianProcess
from icl_lens.tasks.layouts import Layout

K, TASK = 10, GaussianProcess(n_dims=1, length=(0.3, 1.2), noise=0.1)


@pytest.fixture(autouse=True)
def fewer_pairs(monkeypatch):
    monkeypatch.setattr("icl_lens.analyses.causal.hidden_swaps.N_FOR_DIRECTIONS", 1000)


def planted(kind, everywhere=False):
    net = ProcessNet(TASK, kind, everywhere, 0).requires_grad_(False)
    return Wrapped(net, ["layers.0", "layers.1", "layers.2"], kind, TASK, Layout.STACKED, K + 1)


def attributed(model, target="length"):
    result = icl_lens.attribute(model, targets=target, k=K, n_prompts=400)
    return result, result.table.set_index("layer").loc[1], " ".join(result.findings)


def test_the_planted_solver_is_the_posterior_at_its_estimate():
    prompts = TASK.model_copy(update={"length": (0.3,)}).sample(50, K + 1, seeded(0, "test"))
    asked = prompts.x[:, :K], prompts.y[:, :K], prompts.x[:, K:]
    gaps = planted("user").predict_queries(*asked) - TASK.bayes().answer(*asked)
    assert gaps.abs().median() < 1e-3


@pytest.mark.parametrize(
    ("kind", "everywhere", "verdict"),
    [
        ("user", False, "used"),
        ("user", True, "used"),
        ("decoy", True, "stored"),
        ("fragile", False, "stored"),
    ],
)
def test_a_length_is_used_only_where_the_net_solves_with_it(kind, everywhere, verdict):
    result, place, words = attributed(planted(kind, everywhere))
    assert (place["verdict"], place["use_test"]) == (verdict, "tested")
    assert ("moves the model's answer toward" in words) == (verdict == "used")
    if verdict == "used":
        assert place["transfer"] == pytest.approx(1, abs=0.15)
        assert place["token"] == "all" or not everywhere
        assert "Swaps show that it uses the length at layer 1" in " ".join(result.summary.values())
        assert result.plot("length-swaps").axes


def process(x, generator):
    prompts = TASK.label(x, generator)
    return prompts.y, {"scale": prompts.latents["length"].log(), "clean": prompts.clean}


def with_answer(x, generator):
    return process(x, generator)


def solve(x, y, queries, hidden):
    points = torch.cat([x, queries], dim=1) / hidden["scale"].exp()[:, None, None]
    kernel = (-torch.cdist(points, points[:, :K]).square() / 2).exp()
    return (kernel[:, K:] @ torch.linalg.solve(kernel[:, :K] + 0.01 * torch.eye(K), y[..., None]))[
        ..., 0
    ]


with_answer.answer = solve


def test_a_users_hidden_value_is_tested_only_if_its_answer_is_known():
    _, place, words = attributed(icl_lens.load(planted("user"), task=process), "scale")
    assert (place["verdict"], place["use_test"]) == ("stored", "not tested")
    assert (
        "Whether the model uses scale was not tested." in words
        and "No target is shown" not in words
    )
    _, place, _ = attributed(icl_lens.load(planted("user"), task=with_answer), "scale")
    assert (place["verdict"], place["transfer"]) == ("used", pytest.approx(1, abs=0.15))


def test_a_users_own_target_that_fails_the_swap_of_labels_was_not_tested():
    model = planted("user")

    def estimate(x, y):
        slots = torch.nn.functional.pad(torch.cat([x, y[..., None]], dim=-1), (0, 0, 0, 1))
        return model.net._estimate(slots)

    _, place, _ = attributed(model, estimate)
    assert (place["verdict"], place["use_test"]) == ("stored", "not tested")
