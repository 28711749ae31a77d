"""Models that are not causal, in the two forms that `wrap` takes."""

import pytest
import quotes
import torch
from torch import nn

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.behaviour.competence import BEATS_CONSTANT
from icl_lens.reports.explorer.state import read_state
from icl_lens.reports.explorer.views.program import view
from icl_lens.reports.explorer.workspace import Workspace

D, N_POINTS, RATE = 3, 9, 0.05


class Step(nn.Module):
    """One step of GD, as von Oswald et al. construct it, on their matrix of tokens."""

    def forward(self, z):
        x, r = z[..., :-1], z[..., -1:]
        return torch.cat([x, r - RATE * x @ x[:, :-1].mT @ r[:, :-1]], dim=-1)


def matrix_net(**options):
    net = nn.Sequential(Step(), Step(), Step())

    def untrained(seed):
        return nn.Sequential(*(nn.Linear(D + 1, D + 1) for _ in range(3)))

    layers = ["input", "0", "1", "2"]
    return icl_lens.wrap(net, layers, D, N_POINTS, "stacked", untrained=untrained, **options)


class Widening(nn.Module):
    """Its second layer is wider than its first, and holds Xᵀy at the query."""

    def __init__(self, works=True):
        super().__init__()
        self.embed, self.gather, self.works = nn.Identity(), nn.Identity(), works

    def forward(self, x, y, query):
        rows = torch.cat([x, y[..., None]], -1), nn.functional.pad(query, (0, 1))[:, None]
        z = self.embed(torch.cat(rows, 1))
        xty = (z[..., :-1] * z[..., -1:]).sum(1, keepdim=True) if self.works else z[..., 1:].sin()
        z = self.gather(torch.cat([z, xty.expand(-1, z.shape[1], -1)], -1))
        return RATE * (z[:, -1, :D] * z[:, -1, -D:]).sum(-1)


def test_the_matrix_form_keeps_the_meaning_of_predict():
    model = matrix_net()
    prompts = icl_lens.sample(model, 5)
    expected = torch.zeros(5, N_POINTS)
    for k in range(1, N_POINTS):
        w, x, y = torch.zeros(5, D, 1), prompts.x[:, :k], prompts.y[:, :k, None]
        for _ in range(3):
            w = w + RATE * x.mT @ (y - x @ w)
        expected[:, k] = (prompts.x[:, k] * w[..., 0]).sum(-1)
    torch.testing.assert_close(model.predict(prompts.x, prompts.y), expected)


def test_gradient_descent_is_extracted_from_an_encoder():
    result = icl_lens.extract(matrix_net(), n_prompts=1000)
    accepted = result.table.query("verdict == 'accepted'")
    assert set(accepted["program"]) == {"gd"}
    assert accepted["rate_y"].tolist() == pytest.approx([RATE] * 3, rel=0.1)
    workspace = Workspace([matrix_net()])
    workspace.add_result(result)
    fitted, other = (view(read_state({"k": k}, workspace)[0], workspace) for k in "84")
    assert fitted.figures and not other.figures and "fitted at k = 8," in other.headline


def test_layers_of_different_widths_get_verdicts():
    model = icl_lens.wrap(
        Widening(), ["embed", "gather"], D, N_POINTS, "stacked", causal=False,
        untrained=lambda seed: Widening(works=False),
    )  # fmt: skip
    result = icl_lens.attribute(model, targets="xty", k=[4, 8], n_prompts=400)
    by_layer = result.table.groupby("layer")["verdict"].agg(set)
    assert by_layer.tolist() == [{"not_found"}, {"used"}]
    assert BEATS_CONSTANT.answers(result.decided) == {"model": "yes"}


def test_a_wrong_form_is_refused_by_its_cause():
    with pytest.raises(InputError, match="needs causal=False"):
        icl_lens.wrap(Widening(), ["embed"], D, N_POINTS, "stacked", causal=True)
    with pytest.raises(InputError, match="causal=False"):
        icl_lens.wrap(Widening(), ["embed"], D, N_POINTS)
    with pytest.raises(InputError, match="Is that the layout"):
        icl_lens.wrap(Widening(), ["embed"], D, N_POINTS, "interleaved", causal=False)


def test_the_shipped_encoder_never_sees_its_querys_label():
    model = icl_lens.load("linear-attention-d8")
    prompts = icl_lens.sample(model, 50)
    hidden = torch.cat([prompts.y[:, :-1], torch.full((50, 1), 9.0)], dim=1)
    ours = model.predict(prompts.x, hidden)[:, -1]
    assert (ours - prompts.y[:, -1]).square().median() < 1e-3


def test_a_recipe_trains_one_and_it_is_compared_with_another(recipe, tmp_path):
    recipe.write_text(recipe.read_text().replace("[model]", '[model]\nlayout = "stacked"'))
    icl_lens.train(recipe, out=tmp_path / "a")
    icl_lens.train(recipe, seed=1, out=tmp_path / "b")
    to = f"model:{tmp_path / 'b'}"
    spd = icl_lens.compare(tmp_path / "a", to=to, n_prompts=20).table.query("metric == 'spd'")
    same = icl_lens.compare(tmp_path / "b", to=to, n_prompts=20).table.query("metric == 'spd'")
    assert not icl_lens.load(tmp_path / "a").layout.is_causal
    assert same["value"].max() < 1e-9 < spd["value"].min()


def test_two_models_findings_stand_side_by_side(cli, tmp_path):
    for name in ("wired-gd", "wired-newton"):
        icl_lens.compare(name, to=["gd:8", "ols", "zero"], n_prompts=50, out=tmp_path / name)
    assert cli("contrast", "wired-gd", "wired-newton", "-o", "both").code == 0
    assert not list(quotes.faults(icl_lens.load_result("both")))
    table = icl_lens.load_result(tmp_path / "both").table.query(
        "section == 'What does it compute?'"
    )
    gd, newton = table["claim"]
    assert "nearest gd:8" in gd and "OLS" not in gd and "OLS" in newton
    assert (tmp_path / "both/report.html").read_text().count('class="abreast"') >= 3
