"""Algorithm selection and attention to leaves, on models whose answer was planted."""

import pytest
import torch
from torch import nn

import icl_lens
from icl_lens.analyses.analysis import Study
from icl_lens.analyses.causal.hidden_swaps import SWAP_WORKS, HiddenSwaps, swap_hidden
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS
from icl_lens.analyses.noise.shrinkage import SHRINKAGE, best_penalties, noise_grid
from icl_lens.analyses.trees.leaves import FAVOURS_LEAF, LEAVES, attention_to_leaves
from icl_lens.models.heads import Heads
from icl_lens.options import Options
from icl_lens.probes.sources.source import Live
from icl_lens.reports import registry
from icl_lens.storage.tables import assemble
from icl_lens.tasks.functions.linear import NoisyLinear
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.prompts import Prompts

D, K, QUIET, NOISY = 3, 14, 0.1, 1.5
MIXED = NoisyLinear(n_dims=D, noise=(QUIET, NOISY))


def ridge_by_prefix(resid, penalty):
    """Weights and the sum of squared residuals, from tokens (x, last x, last y, σ, answer)."""
    _, x, y, _, _ = resid.split([D, D, 1, 1, 1], dim=-1)
    gram, cross = (x[..., None] * x[..., None, :]).cumsum(1), (x * y).cumsum(1)
    w = torch.linalg.solve(gram + penalty[..., None] * torch.eye(D), cross)
    return w, y.square().cumsum(1) - (w * cross).sum(-1, keepdim=True)


def guess_noise(resid):
    _, squares = ridge_by_prefix(resid, torch.tensor([1e-3]))
    freedom = (torch.arange(resid.shape[1])[:, None] - D).clamp(min=1)
    return torch.where(squares / freedom > 0.1, NOISY, QUIET)


class Estimate(nn.Module):
    def forward(self, resid):
        return torch.cat([resid[..., :-2], guess_noise(resid), resid[..., -1:]], dim=-1)


class Selector(nn.Module):
    """Layer 1 stores σ. The answer is the ridge for whichever σ `source` gives."""

    def __init__(self, source):
        super().__init__()
        self.embed, self.estimate, self.source = nn.Identity(), Estimate(), source

    def forward(self, x, y):
        previous = nn.functional.pad(torch.cat([x, y[..., None]], dim=-1)[:, :-1], (0, 2, 1, 0))
        resid = self.estimate(self.embed(torch.cat([x, previous], dim=-1)))
        w, _ = ridge_by_prefix(resid, D * self.source(resid) ** 2 + 1e-6)
        return (w * x).sum(-1)


def selector(source, task=MIXED):
    return icl_lens.wrap(Selector(source), ["embed", "estimate"], D, K + 1, "shifted", task)


def shown(*pieces):
    specs = [SHRINKAGE, *HiddenSwaps.tables, LEAVES, PROBE_VERDICTS]
    return icl_lens.Result(assemble("planted", pieces, specs), {})


def swap_noise(model, k, seed):
    return swap_hidden(model, "noise_level", k, seed)


def noise_probes(*r2_by_layer):
    probe = {"target": "noise_level", "head": "linear", "k": K, "found": False, "single": False}
    return PROBE_VERDICTS.piece(
        probe | {"layer": layer, "r2": r2, "low": r2 - 0.01, "high": r2 + 0.01}
        for layer, r2 in enumerate(r2_by_layer)
    )


def stored(resid):
    return resid[..., -2:-1]


def fixed(resid):
    return torch.tensor([1.0])


def test_a_fixed_ridge_is_recovered_whatever_the_noise_and_the_gain():
    model = selector(fixed)
    model.net.register_forward_hook(lambda net, inputs, answers: 0.9 * answers)
    result = shown(best_penalties(model, [QUIET, 0.5, NOISY], K, 0))
    table = result.tables["shrinkage"]
    ours, bayes = (table[table["predictor"] == name] for name in ("model", "bayes"))
    assert ours["penalty"].tolist() == pytest.approx([D] * 3, rel=0.03)
    assert ours["gain"].tolist() == pytest.approx([0.9] * 3, abs=0.01)
    assert ours["spd"].max() < 1e-4 and ours["seen"].tolist() == [True, False, True]
    assert bayes["penalty"].iloc[[0, 2]].tolist() == pytest.approx([0.03, 6.75], rel=0.1)
    [finding] = result.findings
    assert "is not shown to rise from σ = 0.1 to 1.5" in finding


@pytest.mark.parametrize(("source", "is_read"), [(stored, True), (guess_noise, False)])
def test_the_noise_swap_tells_a_level_that_is_read_from_one_that_is_only_stored(source, is_read):
    model = selector(source)
    result = shown(best_penalties(model, noise_grid(MIXED.noise), K, 0), swap_noise(model, K, 0))
    swaps = result.tables["noise_swaps"]
    planted = swaps[swaps["layer"] == 1]
    assert planted["effect"].tolist() == pytest.approx([float(is_read)] * 4, abs=0.05)
    control = planted["same_noise_effect"]
    assert (control.abs() < 0.02 + planted["same_noise_high"] - control).all()
    assert planted["whole_move"].min() > 0.1 and planted["matched_effect"].notna().all()
    working = SWAP_WORKS.about("noise").answers(result.decided)
    assert all("layer 1" in name for name in working)
    assert ("both ways" in working.values()) == is_read
    swapped, adapts = result.findings
    assert "rises" in adapts and ("moves" in swapped) == is_read


def test_a_swap_that_works_one_way_may_be_damage():
    result = shown(swap_noise(selector(stored), K, 0))
    swaps = result.tables["hidden_swaps"]
    swaps.loc[swaps["own"] == str(NOISY), "effect"] = 0.0
    [finding] = result.findings
    assert "at no site both ways" in finding


def test_a_noise_swap_where_nothing_moves_cannot_be_tested():
    model = selector(stored)
    bypass = Selector(stored)
    model.net.register_forward_hook(lambda net, inputs, answers: bypass(*inputs))
    swaps = swap_noise(model, K, 0)
    for probes in ([], [noise_probes(0, 0.9)]):
        [finding] = shown(swaps, *probes).findings
        assert finding.startswith("Whether the model uses the noise level cannot be tested here.")


def test_a_noise_swap_does_not_count_where_the_level_is_not_decoded():
    [finding] = shown(swap_noise(selector(stored), K, 0), noise_probes(0, 0)).findings
    assert "is not shown to change" in finding and "so no swap counts" in finding


def test_each_task_gets_its_own_analyses(small):
    def study(model):
        return Study("report", Live(model), Options(), registry.analyses("report"))

    def names(model):
        return {kind.__name__ for kind in study(model).analyses} & {
            "Shrinkage",
            "HiddenSwaps",
            "Leaves",
        }

    assert names(small()) == set()
    assert names(small(NoisyLinear(n_dims=3, noise=0.5))) == {"Shrinkage"}
    assert names(small(Tree(n_dims=3))) == {"Leaves"}
    headless = selector(fixed, Tree(n_dims=D))
    assert not names(headless) and "does not expose its heads" in " ".join(study(headless).notes)


@pytest.mark.parametrize("layout", ["interleaved", "shifted"])
def test_a_head_that_knows_the_tree_is_told_from_ones_that_do_not(small, monkeypatch, layout):
    k, task = 40, Tree(n_dims=4, depth=2, thresholds="normal")
    model = small(task, n_points=k + 1, n_layers=1, d_model=12, n_heads=4, layout=layout)
    labels = [i + 1 if layout == "shifted" else 2 * i + 1 for i in range(k)]

    def planted(heads, x, y):
        one, prompts = heads.model, Prompts(x, y, y)
        mates = prompts.clean[:, :k] == prompts.clean[:, k:]
        alike = (prompts.x[:, :k].sign() * prompts.x[:, k:].sign()).sum(-1)
        common = (prompts.y[:, :k, None] == prompts.y[:, None, :k]).sum(-1)
        scores = torch.stack([20.0 * mates, alike, common, 0 * alike], dim=1) * (one is model)
        pattern = torch.zeros(len(prompts), 4, 1, labels[-1] + 2)
        pattern[:, :, 0, labels] = scores.softmax(-1)
        return [pattern.expand(-1, -1, pattern.shape[-1], -1)]

    monkeypatch.setattr(Heads, "patterns", planted)
    result = shown(attention_to_leaves(model, k, 0))
    table = result.tables["leaves"]
    knows, similar, common, even = table.itertuples()
    assert knows.value > 0.97 and even.value == pytest.approx(even.chance)
    assert min(similar.low, common.low) > even.chance + 0.05
    assert list(FAVOURS_LEAF.answers(result.decided)) == ["L0H0"]


def test_a_twin_that_is_not_finite_is_left_out_and_the_others_keep_the_floor(small, monkeypatch):
    model = small(Tree(n_dims=3, depth=2), n_layers=1)
    sound = shown(attention_to_leaves(model, 6, 0)).tables["leaves"]
    untrained = type(model).untrained

    def with_one_broken(self, seed):
        twin = untrained(self, seed)
        for weight in twin.parameters() if seed == 1000 else ():
            weight.data.fill_(torch.nan)
        return twin

    monkeypatch.setattr(type(model), "untrained", with_one_broken)
    table = shown(attention_to_leaves(model, 6, 0)).tables["leaves"]
    assert table["untrained"].tolist() == pytest.approx(sound["untrained"].tolist(), abs=0.01)
    assert (table["ceiling"] >= table["untrained"]).all() and table["untrained"].min() > 0.1


@pytest.mark.parametrize(
    ("task", "figures"),
    [(MIXED, {"shrinkage", "noise-swaps"}), (Tree(n_dims=3, depth=2), {"leaves"})],
)
def test_the_report_shows_them(small, task, figures):
    model = small(task, n_layers=1, n_points=4)
    result = icl_lens.report(model, heads="linear", k=3, to="zero", n_prompts=200)
    assert figures <= set(result.figures)
    assert all(result.plot(name).axes for name in figures)
    assert any(word in " ".join(result.findings) for word in ("decoded noise level", "own leaf"))
