"""Per-token targets: their values, their probes and swaps on planted models, and users' own."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.across.replication import combine
from icl_lens.analyses.analysis import Study
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.analyses.decoding.token_state import TokenProbing
from icl_lens.options import Options
from icl_lens.probes.sources.source import Live
from icl_lens.probes.targets.named import target
from icl_lens.probes.targets.per_token import TokenTarget
from icl_lens.reports.sections.decoding import token_state as section
from icl_lens.storage.journal import Journal
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.references import online

# The planted nets bypass their layers on purpose, which `wrap` notices.
pytestmark = pytest.mark.filterwarnings("ignore:The answer does not depend", "ignore:Only part of")

D, N_POINTS, PENALTY = 3, 7, 2.0
QUICK = {"heads": "linear", "k": 4, "layers": [0, 1], "n_prompts": 100}


def test_the_values_are_those_of_ridge_on_the_earlier_examples(small):
    model = small()
    prompts = icl_lens.sample(model, 3, noise=0.5)
    whitened, residual = (
        icl_lens.target_values(f"{name}:0.03", model, prompts, 6)
        for name in ("whitened", "residual")
    )
    assert whitened.shape == (3, 6, 3) and residual.shape == (3, 6, 1)
    for b, i in np.ndindex(3, 6):
        x, y = prompts.x[b].double().numpy(), prompts.y[b].double().numpy()
        inverse = np.linalg.inv(x[:i].T @ x[:i] + 0.03 * np.eye(3))
        assert whitened[b, i].numpy() == pytest.approx(0.03 * inverse @ x[i], abs=1e-5)
        assert residual[b, i] == pytest.approx(y[i] - x[i] @ inverse @ x[:i].T @ y[:i], abs=1e-5)


class OnlineRidge(nn.Module):
    """Layer 1 holds each point whitened, and the last example's residual. A twin has lost both.

    It answers from the one that `reads` names, and the other is a decoy.
    """

    def __init__(self, reads, unit=1.0):
        super().__init__()
        self.reads, self.unit, self.gate = reads, unit, nn.Parameter(torch.ones(()))
        self.embed, self.block = nn.Identity(), nn.Identity()

    def forward(self, x, y):
        tokens = Layout.SHIFTED.tokens(x, y)
        self.embed(nn.functional.pad(tokens, (0, D + 1)))
        u = online.whitened_points(x, PENALTY).float()
        r = nn.functional.pad(online.residuals(x, y, PENALTY).float()[:, :-1], (1, 0))
        state = torch.cat([u, r[..., None]], dim=-1) * (self.gate > 0.5)
        tokens = tokens * self.gate  # so that no two twins are the same
        state = (
            self.block(torch.cat([tokens, self.unit * state], dim=-1))[..., -D - 1 :] / self.unit
        )
        gains = (u / (PENALTY + (u * x).sum(-1, keepdim=True))).roll(1, dims=1)
        if self.reads == "residual":
            return ((state[..., D:] * gains).cumsum(1) * x).sum(-1)
        w = (r[..., None] * gains).cumsum(1)
        return (w * state[..., :D]).sum(-1) + (w * (x - u)).sum(-1)


def planted(reads, unit=1.0):
    net = OnlineRidge(reads, unit)
    return icl_lens.wrap(net, ["embed", "block"], D, N_POINTS, layout="shifted")


def run(model, targets, command="attribute", **options):
    options = Options(targets=targets, **{"k": N_POINTS - 1, "n_prompts": 300} | options)
    study = Study(command, Live(model), options, [Probing, TokenProbing])
    return study.run(Journal())


@pytest.mark.parametrize(("reads", "unit"), [("whitened", 1), ("residual", 1e-9)])
def test_a_planted_state_is_used_and_its_decoy_only_stored(reads, unit):
    tables = run(planted(reads, unit), ["whitened:2", "residual:2"])
    cells = tables["token_verdicts"].set_index(["layer", "target"])
    decoy = {"whitened": "residual", "residual": "whitened"}[reads]
    assert cells.loc[1, "verdict"].to_dict() == {f"{reads}:2": "used", f"{decoy}:2": "stored"}
    assert set(cells.loc[0, "verdict"]) == {"not_found"} and cells.loc[1, "r2"].min() > 0.999
    swaps = tables["token_swaps"].set_index("target")["effect"]
    assert (swaps[f"{reads}:2"], swaps[f"{decoy}:2"]) == pytest.approx((1, 0), abs=0.05)
    assert tables["token_twins"].query("layer == 1").groupby("target").size().min() >= 3
    assert tables["token_probes"].query("control == 'shuffled'")["r2"].abs().max() < 0.05
    claims = [finding.claim for finding in section.findings(tables)]
    assert [claim.startswith(reads) for claim in claims] == ["is used" in c for c in claims]
    assert all(chart.draw().axes for chart in section.charts(tables))


def test_a_state_that_nothing_can_read_cannot_be_tested():
    tables = run(icl_lens.load("wired-gram-schmidt"), "residual:2", k=6)
    verdicts = tables["token_verdicts"].set_index("layer")
    assert verdicts.loc[2, ["verdict", "use_test"]].tolist() == ["used", "tested"]
    assert verdicts.loc[6, ["verdict", "use_test"]].tolist() == ["stored", "cannot be tested here"]
    assert tables["token_swaps"].set_index("layer").loc[6, "whole_move"] == 0
    [finding] = section.findings(tables)
    assert "At layer 6, its use cannot be tested here." in finding.limit


def test_the_score_is_that_of_one_regression_over_a_roles_tokens(small):
    model = small(n_layers=1)
    tables = run(model, "residual:1", "probe", n_prompts=500)
    probes = tables["token_probes"].set_index(["control", "layer"])
    assert set(probes["token"]) == {"y"} and set(tables["token_verdicts"]["verdict"]) == {
        "not_found"
    }
    prompts = icl_lens.sample(model, 4000, seed=1)
    stream = model.run_with_cache(prompts.x, prompts.y)[1]["resid_post", 0][:, 1:12:2]
    values = icl_lens.target_values("residual:1", model, prompts, 6)
    x, y = ((part - part.mean(0)).flatten(0, 1).double().numpy() for part in (stream, values))
    ours, expected = probes.loc["none", 1], LinearRegression().fit(x, y).score(x, y)
    assert ours["low"] - 0.01 < expected < ours["high"] + 0.01
    assert probes.loc[("own_input", 1), "r2"] > probes.loc[("none", 0), "r2"] + 0.05


def declared(function, scope="token"):
    def target(x, y):
        return function(x, y)

    target.scope = scope
    return target


@pytest.mark.parametrize(
    ("function", "nature"),
    [
        (lambda x, y: x.cumsum(1), ("none", False, True)),
        (lambda x, y: x.norm(dim=-1), ("none", False, False)),
        (lambda x, y: y.cumsum(1) - y, ("earlier", False, False)),
        (lambda x, y: 1e-20 * x * y[..., None], ("own", False, False)),
        (lambda x, y: y - y.mean(1, keepdim=True), ("own", True, False)),
        (lambda x, y: x.roll(-1, dims=1), ("none", True, True)),
    ],
)
def test_what_a_users_target_depends_on_is_found(small, function, nature):
    model = small()
    found = TokenTarget.of(target(declared(function), model.task, 7), icl_lens.sample(model, 64), 4)
    assert (found.labels, found.sees_later, found.is_x_like) == nature


def test_a_value_is_read_only_at_tokens_that_can_see_it(small):
    trial, task = icl_lens.sample(small(), 64), small().task
    whitened, residual = (
        TokenTarget.of(target(name, task, 7), trial, 2) for name in ("whitened", "residual")
    )
    assert whitened.sites(Layout.GARG) == {"x": {0: 0, 2: 1, 4: 2}, "y": {1: 0, 3: 1}}
    assert residual.sites(Layout.GARG) == {"y": {1: 0, 3: 1}}
    assert whitened.sites(Layout.SHIFTED) == {"both": {0: 0, 1: 1, 2: 2}}
    assert residual.sites(Layout.SHIFTED) == {"both": {1: 0, 2: 1}}


def test_a_target_that_sees_later_points_is_named(small):
    centred = declared(lambda x, y: y - y.mean(1, keepdim=True))
    with pytest.warns(UserWarning, match="depends on later points"):
        result = icl_lens.probe(small(), targets=centred, **QUICK)
    assert "depends on later points" in result.findings[-1] and result.run["notes"]


def running_sum(x, y):
    return y.cumsum(1)


def as_wide_as_k(x, y):
    return x.sum(1)


def test_an_undeclared_target_is_still_flattened_but_not_in_silence(small):
    with pytest.warns(UserWarning, match=r"'running_sum' has a value for each example") as caught:
        result = icl_lens.probe(small(), targets=[running_sum, as_wide_as_k], **QUICK | {"k": 3})
    assert len(caught) == 1 and len(result.run["notes"]) == 1
    assert result.probes["running_sum", "linear", 1, 3].readout.weight.shape[1] == 3
    assert set(result.tables["token_probes"]["target"]) == {"running_sum"}
    assert any("was flattened into one vector" in finding for finding in result.findings)
    with pytest.warns(UserWarning, match="flattened"):
        values = icl_lens.target_values(running_sum, small(), icl_lens.sample(small(), 2), 7)
    assert values.shape == (2, 7)
    meant = icl_lens.probe(small(), targets=declared(running_sum, "prompt"), **QUICK)
    assert "token_targets" not in meant.tables and not meant.run["notes"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("whitened:0", "needs a penalty of 1e-08 or more"),
        (declared(running_sum, "tokens"), 'scope must be "prompt" or "token", got \'tokens\''),
        (declared(lambda x, y: y.sum(1)), r"must return \[64, 4\], got \[64\]"),
        (declared(lambda x, y: x.sum(1)), r"must return \[64, 4\], got \[64, 3\]"),
        (declared(lambda x, y: torch.ones_like(y).cumsum(1)), "is constant"),
    ],
)
def test_a_bad_target_is_refused(small, asked, message):
    with pytest.raises(InputError, match=message):
        icl_lens.probe(small(), targets=asked, **QUICK)


def test_the_command_writes_a_folder_that_opens(cli, examples, tmp_path):
    model, own = f"{examples}/own_model.py:looped_gd", f"{examples}/own_questions.py:running_xty"
    ran = cli("probe", model, "--targets", own, "--layers", "0,1", "--n-prompts", 100, "-o", "out")
    assert ran.code == 0 and "at layer 1: R² = 1.00 [1.00, 1.00]" in ran.out
    assert "even a perfect probe fails" in ran.out  # a twin's first step is linear in it too
    table = icl_lens.load_result(tmp_path / "out").table
    assert list(table) == ["model", "target", "control", "layer", "token", "r2", "low", "high"]
    assert (tmp_path / "out/figures/token-probes.png").exists()


def test_a_recording_has_them_too(tmp_path):
    model = planted("residual")
    prompts = icl_lens.sample(model, 400)
    _, cache = model.run_with_cache(prompts.x, prompts.y)
    layers = {f"layer_{i}": cache[name] for i, name in enumerate(model.layer_hooks)}
    np.savez(tmp_path / "run.npz", x=prompts.x, y=prompts.y, layout="shifted", **layers)
    finding = icl_lens.probe(tmp_path / "run.npz", targets="whitened:2").findings[-1]
    assert "at layer 1." in finding and "The floor from an untrained model is missing" in finding


def test_a_sweep_counts_the_seeds_that_agree():
    tables = run(planted("residual"), "residual:2", "probe", n_prompts=100)
    names = {"first": 0, "second": 1}
    by_model = {name: {n: t.assign(model=name) for n, t in tables.items()} for name in names}
    axes = {name: {"variant": "pair", "seed": seed, "final": True} for name, seed in names.items()}
    table = combine(by_model, axes)["replication"]
    expected = {"verdict": ["not_found", "stored"], "agreeing": 2, "target": "residual:2 at both"}
    assert table[list(expected)].to_dict("list") == pd.DataFrame(expected).to_dict("list")
