"""The parts of extraction, each against an oracle."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from torch import nn

import icl_lens
from icl_lens.analyses.programs.listing import listing, matching_ks
from icl_lens.analyses.programs.rules.builtin import BUILT_IN, built_in
from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.lenses import AnswerLenses
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import score
from icl_lens.analyses.programs.tests import stress
from icl_lens.analyses.programs.tests.heads import head_rows
from icl_lens.models.restarts import Restarts
from icl_lens.models.wired.programs import Learner, PlantedStep, plant
from icl_lens.models.wired.solvers import _paired
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.references.iterates import gd

FAMILIES = {family.name: family for family in reversed(BUILT_IN)}
RICH = [
    "uu/ux product linear crowding decay growth late-query misfit momentum own-query r_weight tanh",
    "uu/1 squared-distance softmax damped decay late-query momentum own-query tanh",
    "cg decay misfit",
    "ridge decay misfit",
    "kernel-ridge distance",
]
"""The longest that a listing can be made."""
EVERY = [*(family.parts for family in BUILT_IN), *RICH]
PROMPTS = Linear(n_dims=5).sample(20, 8, seeded(0, "test"))
X, Y = PROMPTS.x, PROMPTS.y
CAUSAL = MaskedPrompts(X, Y, torch.ones(8, 8).tril(-1))


def answers(name, n_steps, **constants):
    return Program.of(FAMILIES[name], range(n_steps), [constants] * n_steps).answers(CAUSAL)[-1]


def ridge(k, penalty):
    fits = (
        Ridge(penalty, fit_intercept=False).fit(x[:k], y[:k]) for x, y in zip(X, Y, strict=True)
    )
    return np.array([fit.predict(x[k : k + 1])[0] for fit, x in zip(fits, X, strict=True)])


def test_gram_schmidt_ends_at_least_squares_and_one_step_does_not():
    exact = {"rate_x": 1.0, "rate_y": 1.0, "damping": 1e-9}
    oracle = (X[:, 4:5] @ torch.linalg.pinv(X[:, :4]) @ Y[:, :4, None]).flatten()
    assert answers("gram-schmidt", 12, **exact)[:, 4] == pytest.approx(oracle, abs=1e-3)
    assert answers("gram-schmidt", 1, **exact)[:, 4] != pytest.approx(oracle, abs=0.1)


def test_the_solvers_are_what_they_are_called():
    assert answers("ridge", 1, damping=2.0)[:, 7] == pytest.approx(ridge(7, 2.0), abs=1e-3)
    assert answers("cg", 5, rate_y=1.0, damping=2.0)[:, 7] == pytest.approx(ridge(7, 2.0), abs=1e-2)
    w = gd(X[:, :7], Y[:, :7], 0.03, [1, 4])[:, :, None]
    one, four = (w.float() @ X[:, 7, :, None]).flatten(1)
    assert answers("batch-gd", 4, rate_y=0.03)[:, 7] == pytest.approx(four, abs=1e-4)
    assert answers("gd", 1, rate_y=0.03)[:, 7] == pytest.approx(one, abs=1e-4)
    table = [{"rate_x": 0.03, "rate_y": 0.0}, *[{"rate_x": 0.0, "rate_y": 1.0}] * 2]
    newton = Program.of(FAMILIES["newton"], range(3), table).answers(CAUSAL)[-1]
    assert newton[:, 7] == pytest.approx(four, abs=1e-4)


@pytest.mark.parametrize("k", [3, 7])
def test_kernel_ridge_solves_every_prefix(k):
    oracle = KernelRidge(alpha=0.3, kernel="rbf", gamma=1 / (2 * 2.0**2))
    wanted = [oracle.fit(x[:k], y[:k]).predict(x[k : k + 1])[0] for x, y in zip(X, Y, strict=True)]
    assert answers("kernel-ridge", 1, length=2.0, damping=0.3)[:, k] == pytest.approx(
        wanted, abs=1e-4
    )
    assert answers("kernel-ridge", 1, length=1.0, damping=0.3)[:, k] != pytest.approx(
        wanted, abs=0.01
    )


def test_ridge_is_also_held_in_every_token():
    ridge, program = FAMILIES["ridge"], Program.of(FAMILIES["ridge"], [1], [{"damping": 2.0}])
    found = ridge.read(CAUSAL, list(program.states(CAUSAL))[1], ridge.registers[1])[:, 7]
    wanted = 2 * torch.linalg.solve(X[:, :7].mT @ X[:, :7] + 2 * torch.eye(5), X[:, 7])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def started(parts, masked, n_steps):
    family = built_in(parts)
    constants = family.starts(masked) | dict.fromkeys(family.shared, 0.3)
    return [family] * n_steps, [constants] * n_steps


@pytest.mark.parametrize("parts", [*EVERY, "two rules"])
@pytest.mark.parametrize("causal", [True, False])
def test_a_listing_computes_its_program_in_under_60_lines(parts, causal):
    masked = CAUSAL if causal else MaskedPrompts(X, Y, torch.ones(8, 1) * (torch.arange(8) < 7))
    spans = [(parts, 24)] if parts in EVERY else [(RICH[0].replace(" decay", ""), 2), (RICH[1], 22)]
    families, table = (
        list(chain(*part)) for part in zip(*(started(p, masked, n) for p, n in spans), strict=True)
    )
    program, module = Program(families, range(1, 25), table), {}
    source = listing(program, '"""\\', "word " * 50, causal, range(8))
    exec(source, module)
    assert len(source.splitlines()) < 60
    ours = module["predict"](X, Y, layer=3)[:, 7]
    assert ours == pytest.approx(program.answers(masked)[2, :, 7], abs=2e-3)


@pytest.mark.parametrize("layout", [Layout.INTERLEAVED, Layout.SHIFTED, Layout.STACKED])
def test_the_true_program_predicts_every_graft_and_another_does_not(layout):
    """There are more layers than a prompt has grafts, so the two of a pair get different ones."""
    rates, layers = [0.02, 0.06, 0.03, 0.05, 0.04, 0.01], range(1, 7)
    learner = Learner([PlantedStep("x", "x", "1", 0, rate) for rate in rates], Linear(n_dims=3))
    model = plant("m", learner, 7, layout, imperfect=False)
    runner = ModelRunner(model, range(1, 7) if layout.is_causal else [6], 0)
    asking = replace(runner, n_queries=1 if layout.is_causal else 3)
    readings = AnswerLenses.fit(runner, 100).read(asking.pairs("test", 40), layers)
    tables = ([{"rate_y": rate} for rate in order] for order in (rates, rates[::-1]))
    true, other = (score(Program.of(FAMILIES["gd"], layers, t), readings, readings) for t in tables)
    assert true.grafts.value < 1e-8 and other.answers.value < 1e-8 and other.grafts.value > 0.01


def test_resuming_from_a_layer_equals_hooking_it(small):
    model = small(n_layers=3)
    prompts, other = (model.task.sample(4, 7, seeded(seed)) for seed in (0, 1))
    [resid] = model.restarts.residuals(other.x, other.y, [1])
    for restarts in (model.restarts, Restarts(model)):
        resumed = restarts.resume(prompts.x, prompts.y, 1, resid[:, :13])
        assert resumed == pytest.approx(model.predict(other.x, other.y), abs=1e-5)


def test_the_head_that_does_the_step_is_the_one_that_matches():
    wires, example = _paired({})
    wires.attend(1, wires["x"], example, wires["y"], wires["prediction"])
    wires.multiply(1, wires.one, wires.one, wires["w"][0])
    runner = ModelRunner(wires.build("one step", wires["prediction"], 0).float(), range(1, 13), 0)
    program = Program.of(FAMILIES["gd"], [2], [{"rate_y": 0.05}])
    rows = list(head_rows(AnswerLenses.fit(runner, 400), program, 50))
    ablated = {row["site"]: row["ablated"] for row in rows}
    assert ablated["L1H0"] > 0.9 and abs(ablated["L1H1"]) < 0.2
    found = {(row["site"], row["source"]): row["correlation"] for row in rows}
    assert found.pop(("L1H0", "y")) > 0.999 and len(found) == 3
    assert max(map(abs, found.values())) < 0.2


@pytest.mark.parametrize("adapts", [True, False])
def test_a_damping_that_follows_the_noise_is_seen_to(adapts):
    def step(p):
        damping = 1 + adapts * (p.r.square() @ p.sees.T / p.sees.sum(1).clamp(min=1))[..., None] / 4
        a = p.sees * (p.u @ p.u.mT) / (p.u.square().sum(-1)[:, None] + damping)
        return p.corrected(a, 0.5)._replace(u=p.u - 0.5 * a @ p.u)

    steps = [step if adapts else PlantedStep("u", "u", "uu", 0.5, 0.5, 1.0)] * 2
    model = plant("m", Learner(steps, Linear(n_dims=3)), 7, Layout.SHIFTED, False)
    runner = ModelRunner(
        icl_lens.load(model, task=Linear(n_dims=3, noise=(0.1, 4))), range(1, 7), 0
    )
    lenses = AnswerLenses.fit(runner, 600)
    fit, test = (lenses.read(runner.prompts(purpose, 400)) for purpose in "ab")
    start = Program.of(
        FAMILIES["gram-schmidt"], [1, 2], [{"rate_x": 0.5, "rate_y": 0.5, "damping": 2}] * 2
    )
    quiet, loud = stress.noise_rows(start, fit, test)
    assert (loud["low"] > quiet["high"]) == adapts


@pytest.mark.parametrize("parts", EVERY)
@pytest.mark.parametrize("causal", [True, False])
def test_a_missing_label_spoils_only_the_answers_that_see_it(parts, causal):
    (families, table), module = started(parts, CAUSAL, 2), {}
    exec(listing(Program(families, [1, 2], table), "", "", causal, range(8)), module)
    whole = module["predict"](X, Y)
    for point in (3, 7):
        found = module["predict"](X, Y.index_fill(1, torch.tensor(point), torch.nan))
        assert found[:, : point + 1] == pytest.approx(whole[:, : point + 1])
        assert np.isnan(found[:, point + 1 :]).all()


class Descent(nn.Module):
    """One step of GD, whose rate is 0.1 at k = 6, and may fall with k."""

    def __init__(self, causal, falls):
        super().__init__()
        self.causal, self.falls, self.stream = causal, falls, nn.Identity()

    def forward(self, x, y, query=None):
        if not self.causal:
            x, y = torch.cat([x, query[:, None]], 1), nn.functional.pad(y, (0, 1))
        sees = torch.ones(x.shape[1], x.shape[1]).tril(-1)
        rate = 3.6 / sees.sum(1).clamp(min=1) ** 2 if self.falls else 0.1
        answers = self.stream((rate * ((x @ x.mT * sees) @ y[..., None])[..., 0])[..., None])
        return answers[..., 0] if self.causal else answers[:, -1, 0]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("falls", "ks"), [(True, [0, 6]), (False, list(range(7)))])
def test_a_program_answers_only_at_the_k_where_it_matches(causal, falls, ks):
    net, module = Descent(causal, falls), {}
    model = icl_lens.wrap(net, "stream", 5, 8, "shifted" if causal else "stacked")
    program, runner = Program.of(FAMILIES["gd"], [0], [{"rate_y": 0.1}]), ModelRunner(model, [6], 0)
    found = matching_ks(program, AnswerLenses.fit(runner, 20).read(runner.prompts("test", 500)))
    assert found == ks
    exec(listing(program, "", "", causal, found), module)
    for n in (8, 3):
        answers, wanted = module["predict"](X[:, :n], Y[:, :n]), model.predict(X[:, :n], Y[:, :n])
        assert np.isnan(answers).all(0).tolist() == [k not in found for k in range(n)]
        inside = [k for k in ks if k < n]
        assert answers[:, inside] == pytest.approx(wanted[:, inside].numpy(), abs=1e-4)
