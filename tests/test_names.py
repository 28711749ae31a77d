"""Planted learners get their own names, layer by layer, and look-alikes do not."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

import icl_lens
from icl_lens.analyses.steps.alignment import Steps
from icl_lens.analyses.validation.programs import accepted, searched
from icl_lens.analyses.validation.suite import Bench
from icl_lens.api.studies import make_study
from icl_lens.models.wired import learners
from icl_lens.models.wired.learners import LEARNERS, MIXED, Draw
from icl_lens.models.wired.outsiders import iterated_ridge
from icl_lens.models.wired.programs import Learner, PlantedStep, plant
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.layouts import Layout

LINES = Linear(n_dims=3)
DESCENT = PlantedStep("x", "x", "1", 0, 0.07)


def drawn(make, layout, n_layers=3):
    return make(Draw(4, 7, n_layers, layout.is_causal, seeded(0, "test")))


@torch.no_grad()
def found(learner, layout, imperfect=True, n_prompts=2000):
    model = plant("m", learner, 8, layout, imperfect)
    return searched(model, Bench(None, torch.device("cpu"), 0), n_prompts)


def verdicts(tables):
    return tables["program_layers"]["verdict"].tolist()


def test_the_planted_solvers_are_what_they_are_called():
    prompts = LINES.sample(5, 8, seeded(0))
    x, y = prompts.x.double().numpy(), prompts.y.double().numpy()

    def answers(learner):
        model = plant("m", learner, 8, Layout.GARG, imperfect=False)
        return model.predict(prompts.x[..., : model.n_dims], prompts.y)[:, -1].numpy()

    def ridge(penalty):
        grams = x[:, :7].swapaxes(1, 2) @ x[:, :7] + penalty * np.eye(3)
        w = np.linalg.solve(grams, x[:, :7].swapaxes(1, 2) @ y[:, :7, None])
        return (x[:, 7:] @ w).flatten()

    def draw(n_dims, n_layers):
        return Draw(n_dims, 7, n_layers, True, seeded(1))

    assert answers(learners.newton(draw(3, 14))) == pytest.approx(ridge(0), abs=0.02)
    assert answers(learners.cg(draw(3, 3))) == pytest.approx(
        ridge(draw(3, 3).uniform(0.1, 1)), abs=0.01
    )
    last = (learner := learners.ridge(draw(3, 3))).steps[-1]
    assert answers(learner) == pytest.approx(ridge(last.keywords["penalty"]), abs=1e-3)
    learner, same = learners.kernel_ridge(draw(4, 3)), draw(4, 3)
    length, power = same.uniform(1, 2), same.choice(1, 2)
    oracle = KernelRidge(alpha=learner.steps[-1].keywords["penalty"], kernel="precomputed")
    apart = np.linalg.norm(x[:, :, None, :2] - x[:, None, :, :2], axis=-1) / length
    kernels = np.exp(-(apart**power) / power)
    wanted = [
        oracle.fit(k[:7, :7], b[:7]).predict(k[7:, :7])[0] for k, b in zip(kernels, y, strict=True)
    ]
    assert answers(learner) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("momentum", [0.5, 0])
def test_momentum_is_told_from_plain_steps_whose_last_one_is_kept(momentum):
    """Plain steps of other sizes give exactly the same answers, and the same span at each layer."""
    step = partial(learners._heavy_ball, rate=0.05, momentum=momentum)
    tables = found(Learner([step] * 3, LINES, 1), Layout.STACKED, imperfect=False, n_prompts=4000)
    name = "momentum" if momentum else "gd"
    assert accepted(tables) == name and "ties" not in set(tables["programs"]["verdict"])
    own = tables["programs"].query("program == @name")
    assert own["rate_y"].tolist() == pytest.approx([0.05] * 3, rel=0.02)
    if momentum:
        assert own["momentum"].tolist() == pytest.approx([0, 0.5, 0.5], abs=0.02)
    else:  # the rules that have it as a special case have become it, and are not its rivals
        assert not {"momentum", "gd++", "gram-schmidt"} & set(tables["programs"]["program"])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("ridge", Layout.GARG),
        ("logistic-gd", Layout.SHIFTED),
        ("smoother", Layout.GARG_ENCODER),
        ("gd++ + gd", Layout.INTERLEAVED),
    ],
)
def test_a_planted_learner_gets_its_name(name, layout):
    learner = drawn((LEARNERS | MIXED)[name], layout)
    tables = found(learner, layout)
    assert accepted(tables) == name and "unexplained" not in verdicts(tables)
    assert tables["program_layers"]["rule"].tolist() == list(learner.rules or [name] * 3)


def test_layers_that_start_again_from_the_prompt_fail_only_their_edits():
    """Each holds the state of gradient descent and adds the right step to it, but works the step
    out from x and y alone."""

    def afresh(p, n_earlier):
        before = p._replace(f=0 * p.f)
        for _ in range(n_earlier):
            before = DESCENT(before)
        return p._replace(f=p.f + DESCENT(before).f - before.f)

    tables = found(Learner([partial(afresh, n_earlier=n) for n in range(3)], LINES), Layout.GARG)
    tests = tables["acceptance"].query("program == 'gd'").set_index("test")["passed"]
    assert not accepted(tables) and set(tests.index[~tests]) == {"edits", "edit_slope"}
    assert verdicts(tables)[0] == "unexplained"


def test_a_model_that_carries_a_w_along_is_not_ridge_afresh():
    tables = found(Learner([iterated_ridge] * 3, LINES, 3), Layout.GARG)
    tests = tables["acceptance"].query("program == 'ridge'").set_index("test")["passed"]
    assert tests["answers"] and tests["no_move"] and not tests["grafts"]
    assert accepted(tables) != "ridge"


def test_an_idle_layer_is_idle_and_a_strange_one_spoils_no_earlier_layer():
    tables = found(Learner([DESCENT, lambda p: p, DESCENT, DESCENT], LINES), Layout.GARG)
    assert accepted(tables) == "gd" and verdicts(tables)[1] == "idle"
    assert tables["program_layers"]["rule"].tolist() == ["gd", "none", "gd", "gd"]

    def strange(p):
        return (after := DESCENT(p))._replace(f=after.f + 0.6 * after.f.abs())

    tables = found(Learner([DESCENT, DESCENT, strange], LINES), Layout.GARG)
    assert not accepted(tables) and verdicts(tables)[2] == "unexplained"
    first = tables["program_layers"].iloc[0]
    assert first["verdict"] != "unexplained" and "gd" in [
        first["rule"],
        *str(first["ties"]).split(", "),
    ]


@pytest.mark.usefixtures("unrendered")
def test_a_trained_encoder_of_a_process_runs_softmax_gd(examples):
    model = icl_lens.load(f"{examples}/encoders/encoders.py:process")
    result = icl_lens.extract(model, n_prompts=2000)
    assert accepted(result.tables) == "softmax-gd" and "identified" in verdicts(result.tables)
    lengths = result.tables["program_constants"].query(
        "program == 'softmax-gd' and constant == 'length'"
    )
    assert lengths["value"].iloc[0] == pytest.approx(1.1, rel=0.1) and lengths["low"].notna().all()
    assert "nearest reference, knn:3," in result.findings[0]


@pytest.mark.parametrize(("name", "is_linear"), [("process", False), ("linear", True)])
def test_only_a_linear_model_gets_implicit_weights_and_steps_of_descent(examples, name, is_linear):
    model = icl_lens.load(f"{examples}/encoders/encoders.py:{name}")
    compared = icl_lens.compare(model, to="ols", k=12, n_prompts=50)
    assert ("ilwd" in set(compared.table["metric"])) == is_linear
    study = make_study("attribute", model, None, k=12, n_prompts=200)
    assert (Steps in study.analyses) == is_linear
    for notes in (compared.run["notes"], study.notes):
        assert ("a linear function of the query explains" in " ".join(notes)) != is_linear
