import os
import subprocess
from functools import partial

import pandas as pd
import pytest

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.across.replication import replication
from icl_lens.models.checkpoint import save_checkpoint
from icl_lens.probes import probing
from icl_lens.sweeps.executors import run_locally
from icl_lens.sweeps.grid import Resources, expand, read_sweep

GRID = """
[grid]
recipes = ["tiny.toml"]
seeds = [0, 1]
checkpoints = [10]
targets = ["xty", "mine.py:mean_label"]
k = [3]
[analysis]
run = ["compare", "attribute"]
to = ["ols", "zero"]
n_prompts = 100
"""
MINE = "def mean_label(x, y):\n    return y.mean(1)\n"


@pytest.fixture
def grid(recipe, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "grid.toml").write_text(GRID)
    return tmp_path / "grid.toml"


def test_a_sweep_trains_analyses_and_then_redoes_only_what_changed(cli, grid, started, tmp_path):
    dry = cli("sweep", grid, "--dry-run")
    assert dry.out.count("to do") == 6 and not (tmp_path / "out").exists()
    assert cli("sweep", grid).code == 0 and len(started) == 6
    result = icl_lens.load_result("out/grid")
    assert result.table[["seed", "step", "final"]].values.tolist() == [
        [0, 10, False],
        [0, 40, True],
        [1, 10, False],
        [1, 40, True],
    ]
    assert set(result.tables["probes"]["model"]) == set(result.table["model"])
    assert set(result.tables["replication"]["n_seeds"]) == {2}
    assert set(result.tables["seed_means"]["n_seeds"]) == {2}
    assert any("too few for an interval" in finding for finding in result.findings)
    assert result.figures == ["spread", "replication", "emergence", "nearest"]
    assert len(set(result.run["weights_sha256"].values())) == 4

    before = (tmp_path / "out/grid/probes.csv").read_text()
    started.clear()
    assert cli("sweep", grid).code == 0 and not started
    assert (tmp_path / "out/grid/probes.csv").read_text() == before
    (tmp_path / "mine.py").write_text(MINE.replace("mean(1)", "sum(1)"))
    assert [line[:5] for line in cli("sweep", grid, "--dry-run").out.splitlines()] == [
        "done "
    ] * 2 + ["to do"] * 4
    (tmp_path / "tiny.toml").write_text((tmp_path / "tiny.toml").read_text() + "muon_lr = 0.02\n")
    assert cli("sweep", grid, "--dry-run").out.count("to do") == 6


def test_models_of_one_architecture_share_their_twins(small, started, tmp_path, monkeypatch):
    controls, probe_layer = [], probing.probe_layer
    monkeypatch.setattr(
        probing, "probe_layer", lambda *a: controls.append(a[-1]) or probe_layer(*a)
    )
    for name, model in {"a": small(seed=1), "b": small(seed=2), "c": small(d_model=8)}.items():
        save_checkpoint(model, tmp_path / name)
    options = {"targets": "xty", "heads": "linear", "k": 4, "n_prompts": 100}
    (tmp_path / "grid.toml").write_text(
        '[grid]\nmodels = ["a", "b", "c"]\ntargets = "xty"\nk = 4\n'
        '[analysis]\nrun = "probe"\nheads = "linear"\nn_prompts = 100'
    )
    twins = icl_lens.sweep(tmp_path / "grid.toml", out=tmp_path / "out").tables["twins"]
    in_the_sweep = controls.count("untrained")
    alone = icl_lens.probe(tmp_path / "b", **options).tables["twins"]
    assert controls.count("untrained") - in_the_sweep == alone.groupby(["twin", "layer"]).ngroups
    assert twins.query("model == 'b'")["r2"].tolist() == pytest.approx(alone["r2"].tolist())
    fits = twins.assign(is_narrow=twins["model"] == "c").groupby(["is_narrow", "twin", "layer"])
    assert in_the_sweep == fits.ngroups < twins.groupby(["model", "twin", "layer"]).ngroups


def test_a_failed_job_is_named_and_retried_alone(cli, started, tmp_path):
    (tmp_path / "mine.py").write_text("def make():\n    raise ValueError('not yet')\n")
    (tmp_path / "grid.toml").write_text(
        '[grid]\nmodels = ["wired-gd", "mine.py:make"]\n[analysis]\nrun = "compare"\nto = "zero"'
    )
    ran = cli("sweep", "grid.toml")
    assert ran.code == 1 and "mine.py:make failed: 'make' raised ValueError: not yet" in ran.err
    assert set(pd.read_csv("out/grid/behaviour.csv")["model"]) == {"wired-gd"}
    (tmp_path / "mine.py").write_text(
        "import icl_lens\ndef make():\n    return icl_lens.load('wired-gd')\n"
    )
    started.clear()
    assert cli("sweep", "grid.toml").code == 0 and started == ["mine.py:make"]


def test_a_worker_that_dies_takes_only_its_own_job():
    jobs = {"dies": partial(os._exit, 1), "raises": partial(int, "x"), "works": os.getpid}
    outcomes = dict(run_locally(jobs, Resources(workers=1)))
    assert (
        "died" in outcomes["dies"]
        and "ValueError" in outcomes["raises"]
        and outcomes["works"] is None
    )


@pytest.mark.parametrize(
    ("n_finished", "n_seeds", "replicates"), [(3, 3, True), (2, 2, False), (3, 4, False)]
)
def test_a_verdict_replicates_only_if_three_seeds_or_more_all_give_it(
    n_finished, n_seeds, replicates
):
    rows = [
        (f"m{seed}", "xty", 4, layer, verdict)
        for layer, verdicts in enumerate(["used used used", "used pooled stored"])
        for seed, verdict in enumerate(verdicts.split()[:n_finished])
    ]
    verdicts = pd.DataFrame(rows, columns=["model", "target", "k", "layer", "verdict"])
    models = verdicts[["model"]].drop_duplicates().assign(variant="m", n_seeds=n_seeds)
    table = replication(verdicts, models)
    assert table[["verdict", "agreeing", "n_seeds", "replicates"]].values.tolist() == [
        ["used", n_finished, n_seeds, replicates],
        ["pooled", 1, n_seeds, False],
    ]


def test_copies_of_a_model_are_not_seeds(cli, small, tmp_path):
    for name in "ab":
        save_checkpoint(small(), tmp_path / name)
    (tmp_path / "grid.toml").write_text('[grid]\ngroups.m = ["a", "b"]')
    assert "m-seed0 and m-seed1 are one model" in cli("sweep", "grid.toml").err


def test_a_failed_seed_stays_in_the_count(cli, small, started, tmp_path):
    for seed in range(2):
        save_checkpoint(small(seed=seed, n_layers=1, n_points=2), tmp_path / f"run{seed}")
    (tmp_path / "mine.py").write_text("def make():\n    raise ValueError('not yet')\n")
    (tmp_path / "grid.toml").write_text(
        '[grid]\ngroups.m = ["run0", "run1", "mine.py:make"]\ntargets = "xty"\nk = 1\n'
        '[analysis]\nrun = "attribute"\nn_prompts = 50'
    )
    assert cli("sweep", "grid.toml").code == 1
    result = icl_lens.load_result("out/grid")
    for name in ("replication", "replicated"):
        table = result.tables[name]
        assert set(table["n_seeds"]) == {3} and not table["replicates"].any()
    words = " ".join(result.findings)
    assert "1 of 3 seeds failed" in words and "the 2 of 3 seeds that finished" in words
    assert "all 2" not in words and "of 2 seeds" not in words


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", r"unknown key 'grid\.seed'.*Did you mean 'seeds'"),
        ("n_prompts", "nprompts", "Did you mean 'n_prompts'"),
        ("[0, 1]", str(list(range(600))), "1,200 models, and the limit is 1,000"),
        ("[0, 1]", "[0, 0]", "repeated"),
        ("[10]", "[50]", "50 is outside steps 0 to 40"),
        ("k = [3]", "k = [9]", "from 1 to 4"),
        ("k = [3]", "widths = [15]", "must divide"),
        ('"xty"', '"xyt"', "Did you mean 'xty'"),
        ('"compare"', '"compere"', "analysis.run.*'compare'"),
    ],
)
def test_bad_files_are_refused_before_anything_starts(grid, tmp_path, old, new, message):
    grid.write_text(GRID.replace(old, new))
    with pytest.raises(InputError, match=message):
        icl_lens.sweep(grid, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "n_jobs"), [("seeds", 6), ("training-time", 10), ("depth", 8)])
def test_the_examples_are_valid(cli, examples, name, n_jobs):
    assert (
        cli("sweep", examples / "sweeps" / f"{name}.toml", "--dry-run").out.count("to do") == n_jobs
    )


# Requeues the first training job once it has saved a checkpoint, as pre-emption does.
PREEMPT = """
"$0" sweep grid.toml --on slurm -o slurm &
until ls slurm/models/tiny-seed0-*/loss.csv >/dev/null 2>&1
do kill -0 $! || exit 1; sleep 0.05; done
job=$(squeue --noheader --array --format %i | sort | head -n 1)
scontrol requeue "$job"
cat slurm/models/tiny-seed0-*/loss.csv > before.csv
until scontrol update JobId="$job" StartTime=now 2>/dev/null; do sleep 0.5; done
until scontrol show job "$job" | grep -q 'JobState=RUNNING'
do kill -0 $! || exit 1; sleep 0.2; done
scontrol show job "$job" > job.txt
wait $!
"""


@pytest.mark.usefixtures("started")
def test_slurm_gives_the_local_tables_despite_preemption(need, command, examples, grid, tmp_path):
    need("sbatch", "slurmctld", "slurmd", "munged", "ip", root=True)
    settings = GRID.replace("checkpoints = [10]", "steps = 800").replace(
        '"compare", "attribute"', '"probe"'
    )
    grid.write_text(
        settings
        + 'heads = "linear"\n[slurm]\npartition = "test"\ntime = 7\nmemory = 2\nuse_srun = false\n'
    )
    with_slurm = examples.parent / ".ci" / "with-slurm"
    subprocess.run(
        [with_slurm, "bash", "-ec", PREEMPT, command], cwd=tmp_path, check=True, timeout=400
    )
    job = (tmp_path / "job.txt").read_text()
    assert all(
        part in job
        for part in ("Restarts=1", "Partition=test", "TimeLimit=00:07:00", "MinMemoryNode=2G")
    )
    before, after = (
        pd.read_csv(path)
        for path in (tmp_path / "before.csv", *tmp_path.glob("slurm/models/tiny-seed0-*/loss.csv"))
    )
    assert len(before) < len(after) and before.equals(
        after[: len(before)]
    )  # the same seconds: it resumed

    icl_lens.sweep(grid, out=tmp_path / "local")
    local, slurm = (
        {p.name: p.read_text() for p in (tmp_path / name).glob("*.csv")}
        for name in ("local", "slurm")
    )
    assert local == slurm and "probes.csv" in local


def test_another_kind_of_task_trains_again(grid, recipe, tmp_path):
    def folders():
        return {point.source for point in expand(read_sweep(grid), tmp_path)}

    linear = folders()
    recipe.write_text(recipe.read_text().replace('"linear"', '"relu_net"'))
    assert linear.isdisjoint(folders())


def test_existing_models_can_be_grouped_as_seeds_and_checkpoints(cli, recipe, started, tmp_path):
    recipe.write_text(recipe.read_text() + "snapshots = [10, 40]\n")
    for seed in (0, 1):
        icl_lens.train(recipe, seed=seed, out=tmp_path / f"run{seed}")
    (tmp_path / "grid.toml").write_text(
        '[grid]\nk = 3\n[grid.groups]\n128 = ["run0/step-10", "run0/step-40", "run1"]\n'
        '[analysis]\nrun = "probe"\nheads = "linear"\nn_prompts = 100'
    )
    assert cli("sweep", "grid.toml").code == 0
    result = icl_lens.load_result("out/grid")
    assert result.table["model"].tolist() == [
        "128-seed0-step10",
        "128-seed0-step40",
        "128-seed1",
    ]
    assert result.table["final"].tolist() == [False, True, True] and "emergence" in result.figures
    assert set(result.table["variant"]) == set(result.table["recipe"]) == {"128"}
