"""`extract` as a user meets it, on models whose program was planted."""

import base64
import html
import re
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens.hook_points import HookPoint

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.analysis import Study
from icl_lens.analyses.programs.extraction import Extraction
from icl_lens.models.wired.outsiders import sign_votes
from icl_lens.models.wired.programs import GRAM_SCHMIDT, Learner, plant
from icl_lens.options import Options
from icl_lens.probes.sources.source import Live
from icl_lens.reports.sections.programs.figures import step_grid
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Journal
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.layouts import Layout

FEW = {"n_prompts": 1000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extract")
    icl_lens.extract("wired-gram-schmidt", out=folder, **FEW)
    return folder


@pytest.fixture
def earlier(folder, tmp_path):
    """A folder in which an earlier run accepted a program."""
    return shutil.copytree(folder, tmp_path / "earlier")


def voter(seed=0):
    return plant(
        "voter",
        Learner([sign_votes] * 2, Linear(n_dims=2)),
        7,
        Layout.SHIFTED,
        imperfect=False,
        seed=seed,
    )


def test_the_planted_program_comes_back_with_its_constants(folder):
    table = pd.read_csv(folder / "programs.csv")
    accepted = table.query("verdict == 'accepted'")
    assert set(accepted["program"]) == {"gram-schmidt"} and set(table["layer"]) == {*range(1, 7)}
    rates, dampings = zip(*GRAM_SCHMIDT, strict=True)
    assert accepted["rate_y"].tolist() == pytest.approx(rates, rel=0.02)
    assert accepted["rate_x"].tolist() == pytest.approx([*rates[:-1], 0], rel=0.02)
    assert accepted["damping"].tolist() == pytest.approx(dampings, rel=0.05)
    assert (table.query("program == 'ridge'")["gap_low"] > 0).all()
    constants = pd.read_csv(folder / "program_constants.csv").query("program == 'gram-schmidt'")
    own = constants.query("constant == 'rate_y'")
    assert own["value"].tolist() == pytest.approx(accepted["rate_y"].tolist())
    assert (own["low"] < own["value"]).all() and (own["high"] < 1.05 * own["value"]).all()


def test_linear_d8_runs_gram_schmidt():
    """The README's headline, on the fewest prompts that `extract` takes. Lenses that are fitted on
    a tenth of the default are noisier, so the early distances are above those in the docs."""
    source = Live(icl_lens.load("linear-d8"))  # the command would add the slow symmetry scan
    tables = Study("extract", source, Options(**FEW), [Extraction]).run(Journal())
    accepted = tables["programs"].query("verdict == 'accepted'").set_index("layer")
    [name] = set(accepted["program"])
    assert name == "gram-schmidt" and list(accepted.index) == [*range(2, 13)]
    distances = accepted.loc[[2, 4, 6, 12], "distance"].tolist()
    assert distances == pytest.approx([0.139, 0.052, 0.0143, 0.0028], rel=0.1)
    spd = tables["program_answers"].set_index("program")
    assert spd.loc[[name, "ols"], "spd"].tolist() == pytest.approx([0.0020, 0.0041], rel=0.1)
    assert spd.loc[name, "high"] < spd.loc["ols", "spd"]  # OLS's own interval is wide on so few
    layers = tables["program_layers"].set_index("layer")
    assert layers["verdict"][[1, 3, 12]].tolist() == ["idle", "identified", "consistent"]
    assert (layers["edit_correlation"][[2, 3, 4]] > 0.7).all() and "ridge" in layers["ties"][12]
    failed = tables["acceptance"].query("program == 'ridge' and not passed")
    assert "no_move" in set(failed["test"])


def test_ridge_stands_in_nearly_as_well_and_only_edits_rule_it_out(folder):
    tables = icl_lens.load_result(folder).tables
    tests = tables["acceptance"].set_index(["program", "test"])
    assert tests["passed"]["gram-schmidt"].all() and tests["passed"]["ridge", "stitching"]
    assert (
        tests["value"]["gram-schmidt", "edits"] > 0.95 and tests["value"]["ridge", "no_move"] > 0.8
    )
    stitching = tables["stitching"].set_index(["program", "layer"])
    recovered = 1 - stitching["spd"]["gram-schmidt"] / stitching["spd"]["none"]
    assert stitching["recovered"]["gram-schmidt"].tolist() == pytest.approx(recovered.tolist())
    order = tables["program_order"].groupby("program")["correlation"]
    assert order.max()["gram-schmidt"] > 0.99 and order.max()["ridge"] == 0


def test_program_py_is_short_numpy_that_predicts_the_model(folder):
    source, model = (folder / "program.py").read_text(), icl_lens.load("wired-gram-schmidt")
    assert len(source.splitlines()) < 60 and source == icl_lens.load_result(folder).program
    assert [line for line in source.splitlines() if "import" in line] == ["import numpy as np"]
    predict, prompts = runpy.run_path(folder / "program.py")["predict"], icl_lens.sample(model, 50)
    truth = model.predict(prompts.x, prompts.y).numpy()
    misses = [np.mean((predict(prompts.x, prompts.y, at) - truth) ** 2) for at in (0, 2, None)]
    assert misses[0] > 1 and misses[1] > 0.05 and misses[2] < 1e-3


def test_the_page_opens_with_the_program(folder):
    page = (folder / "report.html").read_text()
    opening = re.sub("<.*?>", "", page.split('<div class="finding"')[1])
    assert "accepted program is parallel Gram–Schmidt, with a step at layers 1–6" in opening
    assert "uᵢ ← uᵢ − rate_x" in opening and "def run(" in opening and "Ridge " in opening
    source, lead = (folder / "program.py").read_text(), page.partition("</dl>")[0]
    assert (
        base64.b64decode(re.search(r'"program.py" href="[^,]*,([^"]*)', lead)[1]).decode() == source
    )
    assert [html.unescape(code) for code in re.findall(r"(?s)<pre.*?>(.*?)</pre>", page)] == [
        source
    ]


def test_the_table_of_layers_has_each_step_and_a_plain_verdict(folder):
    result = icl_lens.load_result(folder)
    layers, sure = result.layers[1:], result.summary["How sure is that?"]
    assert list(layers["update"]) == [f"Step {n} of parallel Gram–Schmidt" for n in range(1, 7)]
    verdicts = layers["how_sure"].str.extract(r"^(\w+)")[0].str.lower()
    assert list(verdicts) == list(result.tables["program_layers"]["verdict"])
    assert sure.startswith("Supported in part") and "does as well" in sure
    assert not re.search(r"\d\.\d", sure)


@pytest.mark.usefixtures("unrendered")
def test_a_rerun_that_accepts_nothing_says_why_and_leaves_no_program(earlier):
    result = icl_lens.extract(voter(), out=earlier, **FEW)
    assert set(result.table["verdict"]) == {"rejected"} and result.program is None
    assert "No program is accepted" in result.findings[0]
    assert (
        "of the answers' mean square unexplained, where at most 0.03 passes" in result.findings[0]
    )
    assert not (earlier / "program.py").exists()
    assert "program.py" not in (earlier / "run.json").read_text()


def votes(x, u, r, sees, rate=0.2):
    weights = sees * torch.sign(x @ x.mT) / sees.sum(1, keepdim=True).clip(1, None)
    return u, r - rate * (weights @ r[..., None])[..., 0]


def knn(x, y, queries):
    return 0.75 * (torch.sign(queries @ x.mT) @ y[..., None])[..., 0] / x.shape[1]


def test_a_users_family_can_win():
    model, module = voter(), {}
    result = icl_lens.extract(model, families=votes, to=[knn, "gd"], **FEW)
    accepted = result.table.query("verdict == 'accepted'")
    assert set(accepted["program"]) == {"votes"}
    assert accepted["rate"].tolist() == pytest.approx([0.5, 0.5], rel=0.02)
    assert accepted[["rate_x", "rate_y", "other_constants"]].isna().all(axis=None)
    own = result.tables["program_constants"].query("program == 'votes'")
    assert (
        own["constant"].tolist() == ["rate"] * 2
        and (own["high"] - own["low"]).between(0, 0.05).all()
    )
    assert step_grid(result.tables).loc["rate"].tolist() == ["0.5", "0.5"]
    assert result.tables["program_layers"]["verdict"].tolist() == ["identified"] * 2
    answers = result.tables["program_answers"].set_index("program")["spd"]
    assert (
        answers["your knn"] < answers["ols"]
        and "nearest reference, your knn," in result.findings[0]
    )
    assert "gd (reference)" in answers
    exec(result.program, module)
    prompts = icl_lens.sample(model, 20)
    truth = model.predict(prompts.x, prompts.y)
    assert module["predict"](prompts.x, prompts.y) == pytest.approx(truth, abs=0.05)


class AllAtOnce(icl_lens.Model):
    """Two steps of GD++ in which every row sees every example."""

    def __init__(self, works=True):
        super().__init__("all at once", Linear(n_dims=2), Layout.STACKED, 7)
        self.points, self.works = torch.nn.ModuleList(HookPoint() for _ in range(3)), works
        self.layer_hooks, self.d_model = [f"points.{i}" for i in range(3)], 4
        self.setup()

    def answer(self, x, y, queries):
        labels = torch.nn.functional.pad(y, (0, 1))[..., None]
        rows = self.points[0](torch.cat([torch.cat([x, queries], 1), labels, 0 * labels], -1))
        for point, (rate_x, rate_y) in zip(self.points[1:], [(0.04, 0.08), (0, 0.15)], strict=True):
            u, label, answer = rows.split([2, 1, 1], -1)
            a = self.works * u @ u[:, :-1].mT
            answer = answer + rate_y * a @ (label - answer)[:, :-1]
            rows = point(torch.cat([u - rate_x * a @ u[:, :-1], label, answer], -1))
        return rows[:, -1:, -1]

    def untrained(self, seed):
        return AllAtOnce(works=False)


def test_a_model_that_is_not_causal_gets_a_program_that_is_not():
    model, module = AllAtOnce(), {}
    result = icl_lens.extract(model, **FEW)
    assert result.table.query("verdict == 'accepted'")["rate_x"].iloc[0] == pytest.approx(
        0.04, 0.05
    )
    exec(result.program, module)
    prompts = model.task.sample(20, 7, seeded(0))
    truth = model.predict(prompts.x, prompts.y)
    assert module["predict"](prompts.x, prompts.y) == pytest.approx(truth, abs=0.03)


def explodes(x, u, r, sees, rate=50.0):
    return u, r - rate * ((sees * (x @ x.mT)) @ r[..., None])[..., 0]


def peeks(x, u, r, sees, rate=0.1):
    return u, r * (1 - rate)


def may_peek(x, u, r, sees, shrink=0.0):
    return peeks(x, u, r, sees, shrink)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_prompts": 100}, "100 prompts are too few for a stream of width 14"),
        ({"families": explodes}, "'explodes' diverges"),
        ({"untrained": True}, "does not do its task"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(earlier, options, message):
    before = {path: path.read_bytes() for path in earlier.rglob("*") if path.is_file()}
    model = icl_lens.load("wired-gram-schmidt")
    model = model.untrained(0) if options.pop("untrained", False) else model
    with pytest.raises(InputError, match=message):
        icl_lens.extract(model, out=earlier, **options)
    assert {path: path.read_bytes() for path in earlier.rglob("*") if path.is_file()} == before
    assert "def predict" in (earlier / "program.py").read_text()


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (peeks, "reads labels that a point cannot see"),
        (may_peek, "reads labels that a point cannot see"),
        (lambda x, u, r, sees: (u, r), "constants that each have a number as their default"),
        (lambda x, u, r, sees, rate=1: r, "must return the tensors u and r"),
        ("ridge", "must be a function or FILE.py:NAME"),
    ],
)
def test_a_malformed_family_is_refused(family, message):
    with pytest.raises(InputError, match=message):
        icl_lens.extract("wired-gram-schmidt", families=family)


def test_the_command_refuses_without_a_traceback(cli, tmp_path):
    ran = cli("extract", "wired-gram-schmidt", "--k", "13")
    assert ran.code == 1 and "from 1 to 12" in ran.err and not list(tmp_path.iterdir())


def test_a_report_skips_it_with_a_note_where_it_does_not_apply(small):
    for model, reason in [
        (small(), "does not do its task"),
        (small(Tree(n_dims=3)), "slow on a tree task"),
    ]:
        study = Study("report", Live(model), Options(), [Extraction])
        assert not study.analyses and reason in study.notes[0]
    assert Study("report", Live(voter()), Options(), [Extraction]).analyses


class Sidelined(torch.nn.Module):
    """It shows a stream, and answers by least squares without reading that."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Identity() for _ in range(2))

    def forward(self, x, y, query):
        for layer in self.layers:
            layer(torch.cat([x, query[:, None]], dim=1))
        return (query[:, None] @ torch.linalg.pinv(x) @ y[..., None])[:, 0, 0]


@pytest.mark.filterwarnings("ignore:The answer does not depend")
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["layers.0", "layers.1"], "cannot be written to at layer 1"),
        (["layers.0"], "only a layer 0"),
    ],
)
def test_a_stream_that_cannot_be_tested_gets_no_program(layers, message):
    model = icl_lens.wrap(Sidelined(), layers, 2, 7, "stacked", causal=False)
    with pytest.raises(InputError, match=message):
        icl_lens.extract(model, **FEW)


def smoother(x, u, r, sees, low=0.2):
    return votes(x, u, r, sees, low)


@pytest.mark.usefixtures("unrendered")
def test_a_sweep_counts_the_seeds_in_which_a_layer_gets_its_verdict(started, tmp_path):
    """The user's rule is named like one of ours, and its constant like a column."""
    seeds = [f"{__file__}:voter_{i}" for i in range(2)]
    (tmp_path / "grid.toml").write_text(
        f"[grid]\ngroups.voters = {seeds}\n[analysis]\nrun = 'extract'\nn_prompts = 1000\n"
        f"families = '{__file__}:smoother'\n[resources]\nworkers = 1\n"
    )
    result = icl_lens.sweep(tmp_path / "grid.toml", out=tmp_path / "out")
    counts = result.tables["layer_replication"]
    assert counts[["layer", "rule", "verdict", "agreeing", "replicates"]].values.tolist() == [
        [layer, "your smoother", "identified", 2, False] for layer in (1, 2)
    ]
    assert "layers 1–2, identified as your smoother (2 of 2 seeds)" in " ".join(result.findings)
    own = result.tables["programs"].query("program == 'your smoother'")
    assert own["other_constants"].str.startswith("low = 0.").all() and (own["low"] < 0.1).all()


def voter_0():
    return voter()


def voter_1():
    return voter(seed=1)
