"""The grammar against loops that follow its definition, and a rule that is defined only here."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from test_explorer_views import show

import icl_lens
from icl_lens.analyses.programs.rules import expressions as e
from icl_lens.analyses.programs.rules.builtin import BUILT_IN, built_in
from icl_lens.analyses.programs.rules.family import Constant, Program, Register
from icl_lens.analyses.programs.rules.grammar import POWERS, Parts
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.rules.written import Rule, a, f, m, r, x, y
from icl_lens.analyses.programs.tables import constants_by_layer
from icl_lens.models.wired.programs import Learner, plant
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.sections.programs.figures import step_grid
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.layouts import Layout

PROMPTS = Linear(n_dims=3).sample(4, 6, seeded(0))
MASKS = {"causal": torch.ones(6, 6).tril(-1), "encoder": torch.ones(6, 1) * (torch.arange(6) < 5)}


def by_loops(rule, xs, ys, sees, given, n_steps):
    """The update of docs/extraction.md, one point and example at a time."""
    c = defaultdict(float, {"query_rate": 1, "query_length": 1} | given)
    (n, d), g = xs.shape, np.tanh if "tanh" in rule.extras else np.copy
    us, fs, ms, is_query = xs, np.zeros(n), np.zeros(n), ~sees.any(0)
    for _ in range(n_steps):
        vectors, weights = {"x": xs, "u": us}, np.zeros((n, n))
        rs = ys if "labels" in rule.extras else ys - g(fs)
        for i in np.flatnonzero(sees.any(1)):
            seen = np.flatnonzero(sees[i])
            for j in seen:
                p, q = vectors[rule.vectors[0]][i], vectors[rule.vectors[1]][j]
                if rule.link == "linear":
                    norm = (
                        1 if rule.norm == "1" else abs(np.dot(*(vectors[v][j] for v in rule.norm)))
                    )
                    norm += c["r_weight"] * rs[j] ** 2 + c["misfit"] * np.mean(rs[seen] ** 2)
                    norm += c["damping"] * (max(sees[j].sum(), 1) / d) ** c["growth"]
                    weights[i, j] = p @ q / norm
                    continue
                length, power = (
                    c["length"] * c["query_length"] ** is_query[i],
                    POWERS.get(rule.score),
                )
                apart = power and (np.linalg.norm(p - q) / length) ** power / power
                weights[i, j] = np.exp(-apart if power else p @ q / length**2)
            weights[i] /= c["damping"] + weights[i].sum() if rule.link == "softmax" else 1
            weights[i] /= 1 + c["crowding"] * abs(weights[i]).sum()
            weights[i] *= (len(seen) / d) ** -c["decay"] * c["query_rate"] ** is_query[i]
        steps = c["momentum"] * ms + c["rate_y"] * weights @ rs
        if "late-query" in rule.extras and "labels" not in rule.extras:
            late = c["momentum"] * ms + c["rate_y"] * weights @ (ys - g(fs + steps))
            steps = np.where(is_query, late, steps)
        us, fs, ms = us - c["rate_x"] * weights @ us, fs + steps, steps
    return g(fs)


def reachable(masked, n_changes=2):
    """Returns the rules that the search can reach from its starts in so many changes."""
    rules = {one for one in BUILT_IN if isinstance(one, Parts)}
    for _ in range(n_changes):
        rules |= {
            new for one in rules for new in (*one.changes(masked).values(), *one.drops().values())
        }
    return sorted(rules, key=lambda rule: rule.parts)


@pytest.mark.parametrize("mask", MASKS)
def test_every_rule_computes_the_documented_update_in_torch_and_in_numpy(mask):
    xs, ys, sees = PROMPTS.x, PROMPTS.y.sign(), MASKS[mask]
    masked = MaskedPrompts(xs, ys, sees)
    rules = reachable(masked)
    assert len(rules) > 200 and len({rule.name for rule in rules}) == 8
    for rule in rules:
        constants = {name: 0.9 * start or 0.3 for name, start in rule.starts(masked).items()}
        wanted = by_loops(rule, xs[0].numpy(), ys[0].numpy(), sees.numpy() > 0, constants, 3)
        *_, last = Program.of(rule, range(3), [constants] * 3).states(masked)
        found = last["answer"][0].tanh() if rule.squashes else last["answer"][0]
        assert found.numpy() == pytest.approx(wanted, rel=1e-3, abs=1e-3), rule.parts
        before, body = rule.code(list(constants))
        scope = {"np": np, "x": xs[:1].numpy(), "y": ys[:1].numpy(), "d": 3, "sees": sees.numpy()}
        exec("\n".join([*before, *body * 3]), scope := scope | constants)
        assert scope["answer"][0] == pytest.approx(wanted, rel=1e-3, abs=1e-3), rule.parts
        assert built_in(rule.parts) == rule
        assert all(simpler.prices.keys() < rule.prices.keys() for simpler in rule.drops().values())


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ("xx/xx", "gd"),
        ("xx/1 product linear momentum", "momentum"),
        ("ux/1 product linear momentum", "gd++"),
        ("uu/ux", "gram-schmidt"),
        ("uu/uu product linear momentum tanh", "logistic-gd"),
        ("uu/1 distance exp tanh", "kernel-gd"),
        ("xx/1 product softmax momentum", "softmax-gd"),
        ("xx/1 distance softmax labels", "smoother"),
    ],
)
def test_the_first_part_that_applies_gives_the_name(parts, name):
    assert built_in(parts).name == name


def test_solvers_take_the_name_of_the_rule_that_has_their_answers():
    def names(mask, n_steps):
        masked = MaskedPrompts(PROMPTS.x, PROMPTS.y, MASKS[mask])
        return [built_in(one).suited_to(masked, n_steps).name for one in ("batch-gd", "newton")]

    assert names("causal", 3) == ["batch-gd", "newton"]
    assert names("encoder", 3) == names("causal", 1) == ["gd", "gd++"]


def test_a_formula_has_only_the_terms_of_its_constants():
    assert built_in("xx/1").formula(["rate_y"]) == [
        "rᵢ = yᵢ − fᵢ",
        "aᵢⱼ = xᵢ·xⱼ",
        "mᵢ = rate_y Σⱼ aᵢⱼ rⱼ",
        "fᵢ ← fᵢ + mᵢ",
    ]
    every = ["rate_x", "rate_y", "damping", "r_weight", "growth", "misfit", "crowding", "decay"]
    assert built_in("xu/ux").formula(every)[1:5] == [
        "aᵢⱼ = xᵢ·uⱼ / (|uⱼ·xⱼ| + r_weight rⱼ² + damping (j/d)^growth + misfit meanⱼ rⱼ²)",
        "aᵢⱼ ← aᵢⱼ / (1 + crowding Σⱼ |aᵢⱼ|)",
        "aᵢⱼ ← aᵢⱼ (i/d)^−decay",
        "uᵢ ← uᵢ − rate_x Σⱼ aᵢⱼ uⱼ",
    ]


class Integral(Rule):
    """It adds to each residual a sum over the earlier layers, which no built-in rule keeps."""

    name, registers = "integral", (Register("v", acts_later=True),)
    parts, rates = "integral", {"rate": "f"}

    def constants(self, masked):
        return {"rate": Constant(masked.safe_rate, masked.safe_rate / 4)}

    def update(self, c):
        v = e.variable("v")
        step = c["rate"] * e.weighted_sum(a, r + v)
        return [
            (r, y - f),
            (a, e.visible(e.dot(x, x))),
            (m, step),
            (v, v + e.tanh(f)),
            (f, f + m),
        ]


@pytest.fixture
def with_integral():
    """Stands for naming the rule in `BUILT_IN`. Two rivals keep the search quick."""
    before, BUILT_IN[:] = BUILT_IN[:], [Integral(), built_in("xx/1"), built_in("ridge")]
    yield
    BUILT_IN[:] = before


def test_a_rule_with_a_new_register_needs_no_other_file(with_integral):
    def step(p):
        held = p.memory[..., 0]
        after = p._replace(y=p.y + held).corrected(p.x @ p.x.mT, 0.05)
        return p._replace(f=after.f, memory=(held + p.f.tanh())[..., None])

    model, module = (
        plant("m", Learner([step] * 4, Linear(n_dims=2), 1), 7, Layout.STACKED, False),
        {},
    )
    result = icl_lens.extract(model, n_prompts=1000)
    assert set(result.table.query("verdict == 'accepted'")["program"]) == {"integral"}
    stored = constants_by_layer(result.table.query("program == 'integral'"))
    assert stored["rate"].tolist() == pytest.approx([0.05] * 4, rel=0.03)
    assert list(step_grid(result.tables).index) == ["verdict", "step", "rate of $f$"]
    for table in ("program_states", "program_edits"):
        assert set(result.tables[table].query("program == 'integral'")["part"]) == {"v", "answer"}

    assert "vᵢ ← vᵢ + tanh fᵢ" in result.program
    exec(result.program, module)
    prompts = model.task.sample(20, 7, seeded(0))
    truth = model.predict(prompts.x, prompts.y)[:, -1]
    assert module["predict"](prompts.x, prompts.y)[:, -1] == pytest.approx(truth, abs=0.05)

    space = Workspace([model])
    space.add_result(result)
    props = show(space, view="program", layer="2")
    assert f"rate = {stored['rate'][2]:.3g}" in str(props)
    ours, read = (np.array(one["z"]) for one in props["graph-1.figure"]["data"])
    assert ours.shape == (1, 6) and ours == pytest.approx(read, abs=0.05)
