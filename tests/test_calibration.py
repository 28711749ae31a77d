"""Nets that answer with a distribution: planted calibrated and overconfident ones, and bad ones."""

import math
from types import SimpleNamespace

import pytest
import quotes
import torch
from scipy import stats
from torch import nn
from torch.distributions import MultivariateNormal, Normal, StudentT

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.behaviour.calibration import IS_CALIBRATED
from icl_lens.tasks.forecast import Forecast

TASK = {"kind": "gp", "length": 1, "noise": 0.3}


class Exact(nn.Module):
    """Returns the posterior's mean and standard deviation, for one query or for several."""

    def __init__(self):
        super().__init__()
        self.tokens, self.n_calls = nn.Identity(), 0

    def forward(self, x, y, query):
        self.n_calls += 1
        k, points = x.shape[1], torch.cat([x, query.view(len(x), -1, 1)], dim=1)
        labels = nn.functional.pad(y, (0, points.shape[1] - k))
        points, labels = self.tokens(torch.cat([points, labels[..., None]], dim=-1)).unbind(-1)
        kernel = (-((points[:, :, None] - points[:, None, :k]) ** 2) / 2).exp()
        weights = torch.linalg.solve(kernel[:, :k] + 0.09 * torch.eye(k), kernel[:, k:].mT).mT
        mean, variance = (
            (weights @ labels[:, :k, None])[..., 0],
            1.09 - (weights * kernel[:, k:]).sum(-1),
        )
        return torch.stack([mean, variance.sqrt()], dim=-1).view(*query.shape[:-1], 2)


def wrapped(read):
    return icl_lens.wrap(Exact(), ["tokens"], 1, 7, "stacked", TASK, read=read)


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "calibrated"), (0.6, "overconfident"), (1.5, "underconfident")]
)
def test_coverage_and_likelihood_are_what_the_planted_spread_gives(factor, verdict):
    model = wrapped(lambda out: Normal(out[..., 0], factor * out[..., 1]))
    result = icl_lens.compare(model, to="bayes", k=[1, 3, 6])
    means = result.tables["calibration_means"].set_index(["predictor", "metric"])
    for level in (50, 90):
        expected = 2 * stats.norm.cdf(factor * stats.norm.ppf(0.5 + level / 200)) - 1
        assert means.loc[("model", f"coverage_{level}"), "value"] == pytest.approx(
            expected, abs=0.02
        )
        assert means.loc[("bayes", f"coverage_{level}"), "value"] == pytest.approx(
            level / 100, abs=0.02
        )
    divergence = math.log(factor) + (factor**-2 - 1) / 2
    assert means.loc[("model", "nll"), "gap"] == pytest.approx(divergence, rel=0.1, abs=1e-4)
    assert IS_CALIBRATED.answers(result.tables) == {"model": verdict}
    assert not list(quotes.faults(result))
    assert verdict in result.findings[-1] and result.plot("calibration").axes
    assert result.table.query("metric == 'excess'")["value"].abs().max() < 1e-4
    assert len(result.tables["calibration"]) == 2 * 3 * 3


def test_a_distribution_with_no_cdf_has_its_density_summed():
    labels = torch.tensor([[-9.0], [-0.2], [1.0], [4.0]])
    scored = Forecast.of(StudentT(3.0, torch.ones(4), torch.full([4], 0.5)), labels, "t")
    assert scored.quantile.tolist() == pytest.approx(stats.t.cdf(labels[:, 0], 3, 1, 0.5), abs=1e-3)


def plain(out, **changes):
    """Its moments are methods, as in some libraries."""
    normal = Normal(out[..., 0], out[..., 1])
    members = {"mean": lambda: normal.mean, "variance": lambda: normal.variance}
    return SimpleNamespace(**members | {"log_prob": normal.log_prob} | changes)


def test_any_object_with_the_three_members_will_do():
    prompts = icl_lens.sample(model := wrapped(lambda out: {"extra": out, "p": plain(out)}), 5)
    theirs = wrapped(lambda out: Normal(*out.unbind(-1))).forecast(prompts.x, prompts.y)
    assert torch.allclose(model.forecast(prompts.x, prompts.y).quantile, theirs.quantile, atol=1e-3)
    assert torch.allclose(model.predict(prompts.x, prompts.y)[:, -1].double(), theirs.mean)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda out: Normal(out[..., 0], 0 * out[..., 1]), "has a variance of 0, and it must be"),
        (lambda out: Normal(out[..., 0], -out[..., 1]), "log_prob of nan.*a positive scale"),
        (lambda out: plain(out, variance=-out[..., 1]), "has a variance of -"),
        (
            lambda out: plain(out, variance=out),
            r"one variance for each answer, \[3\], got \[3, 2\]",
        ),
        (lambda out: Normal(out, 1.0), r"must return \[batch\] = \[3\], got Normal of \[3, 2\]"),
        (lambda out: MultivariateNormal(out[:, 0], torch.eye(len(out))), "one log_prob for each"),
        (lambda out: plain(out, log_prob=lambda y: -(y**2)), "sums to 1.77 and not to 1"),
    ],
)
def test_a_bad_distribution_is_refused(read, message):
    with pytest.raises(InputError, match=message):
        wrapped(read)


def test_many_queries_share_one_context_only_where_they_do_not_see_each_other():
    model = wrapped(lambda out: out[..., 0])
    prompts = icl_lens.sample(model, 4)
    asked, before = (prompts.x[:, :3], prompts.y[:, :3], prompts.x[:, 3:]), model.net.n_calls
    together = model.predict_queries(*asked)
    assert model.net.n_calls == before + 1
    assert torch.allclose(together, icl_lens.Model.answer(model, *asked), atol=1e-5)
    mixing = wrapped(lambda out: out[..., 0] + (out.ndim > 2) * 1e-3 * out[..., 0].roll(1, -1))
    assert not mixing.shares_context
    with pytest.raises(InputError, match="answers with a number"):
        model.forecast(prompts.x, prompts.y)


def test_a_causal_model_with_a_variance_is_scored_at_every_k(small):
    model = icl_lens.load(small(variance=True), task=TASK)
    table = icl_lens.compare(model, to="zero", n_prompts=50).tables["calibration"]
    assert sorted(set(table["k"])) == list(range(1, 7)) and table["value"].notna().all()
    prompts = icl_lens.sample(model, 3)
    answers, shares = (
        model.predict(prompts.x, prompts.y),
        model.heads.contributions(prompts.x, prompts.y),
    )
    assert torch.allclose(model.forecast(prompts.x, prompts.y).mean.float(), answers[:, -1])
    assert torch.allclose(sum(shares.values()), answers[:, -1], atol=1e-5)
