import errno
import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import icl_lens
from icl_lens import InputError
from icl_lens.analyses.causal import verdicts
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.models.checkpoint import save_checkpoint
from icl_lens.probes import probing
from icl_lens.sweeps import running
from icl_lens.threads import side_by_side, stop_if_asked

QUICK = {"heads": "linear", "k": 4, "n_prompts": 200}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".work" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def tables(folder):
    return {path.name: path.read_text() for path in folder.glob("*.csv")}


@pytest.fixture
def layers_probed(monkeypatch):
    calls, probe_layer = [], probing.probe_layer
    monkeypatch.setattr(
        probing, "probe_layer", lambda *args: calls.append(args[-1]) or probe_layer(*args)
    )
    return calls


def test_after_kill_9_the_same_command_does_only_the_rest(command, cli, tmp_path, layers_probed):
    arguments = ["probe", "bottleneck-d4", "--k", "2", "--targets", "xty", "--heads", "linear"]
    arguments += ["--layers", "0-4", "--n-prompts", "500"]
    process = subprocess.Popen([command, *arguments, "-o", "broken"], cwd=tmp_path)
    while len(list(tmp_path.glob("broken/.work/*.safetensors"))) < 4:
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(
        signal.SIGSTOP
    )  # stopped, so that it still holds the folder however slow this test is
    second = cli(*arguments, "-o", "broken")
    process.kill()
    process.wait()
    assert second.code == 1 and "Another run is writing" in second.err
    done = len(list(tmp_path.glob("broken/.work/*.safetensors")))
    assert cli(*arguments, "-o", "broken").code == 0
    the_rest = len(layers_probed)
    assert cli(*arguments, "-o", "whole").code == 0
    assert 0 < done - 2 <= len(layers_probed) - 2 * the_rest <= done  # two pieces are no layer's
    assert tables(tmp_path / "broken") == tables(tmp_path / "whole") != {}


@pytest.mark.usefixtures("unrendered")
def test_an_interrupted_attribution_resumes(small, tmp_path, monkeypatch, layers_probed):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(icl_lens.Result, "save", lambda *arguments: None)
    whole = icl_lens.attribute(small(), k=4, n_prompts=200)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(verdicts, "patch_everywhere", interrupt)
        icl_lens.attribute(small(), k=4, n_prompts=200, out=tmp_path)
    layers_probed.clear()
    monkeypatch.setattr(verdicts, "swap_and_erase", interrupt)
    resumed = icl_lens.attribute(small(), k=4, n_prompts=200, out=tmp_path)
    assert not layers_probed and resumed.tables.keys() == whole.tables.keys()
    assert all(resumed.tables[name].equals(table) for name, table in whole.tables.items())


@pytest.mark.usefixtures("unrendered")
def test_nothing_stale_is_reused(small, tmp_path, layers_probed):
    def work(model, scale=1, **changes):
        layers_probed.clear()
        icl_lens.probe(
            model, targets=lambda x, y: y.sum(1) ** scale, out=tmp_path, **QUICK | changes
        )
        return len(layers_probed)

    whole = 6  # three layers of the model and of its first twin
    assert work(small()) >= whole and work(small()) == 0
    assert work(small(seed=1)) >= 3  # its twins are the same, and only they may be reused
    assert layers_probed.count("none") == 3 and work(small(activation="square")) >= whole
    assert min(work(small(), seed=1), work(small(), n_prompts=201), work(small(), scale=3)) >= whole


def test_a_full_disk_leaves_the_earlier_result_whole(cli, tmp_path, monkeypatch):
    arguments = ["compare", "wired-gd", "--k", 4, "--n-prompts", 20, "-o", "o"]
    assert cli(*arguments).code == 0
    before, room = contents(tmp_path / "o"), iter(range(7))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    ran = cli(*arguments, "--seed", 1)
    assert ran.code == 1 and "No space left" in ran.err and "o/figures" in ran.err
    assert contents(tmp_path / "o") == before


def test_files_of_an_earlier_command_keep_their_record(small, tmp_path):
    icl_lens.probe(small(), out=tmp_path, seed=3, **QUICK)
    icl_lens.compare(small(), out=tmp_path, k=4, n_prompts=20)
    run = json.loads((tmp_path / "run.json").read_text())
    [earlier] = run["earlier"]
    assert (run["command"], earlier["command"], earlier["seed"]) == ("compare", "probe", 3)
    assert "probes.csv" in earlier["files"] and (tmp_path / "probes.csv").exists()


def test_someone_elses_run_json_is_not_replaced(small, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(InputError, match="did not write it"):
        icl_lens.probe(small(), out=tmp_path, **QUICK)
    assert (tmp_path / "run.json").read_text() == "{}"


@pytest.mark.usefixtures("unrendered")
def test_a_changed_closure_or_an_attached_hook_is_not_stale(small, tmp_path):
    def errors(model, value):
        def constant(x, y, queries):
            return 0 * queries[..., 0] + value

        table = icl_lens.compare(model, to=constant, k=2, n_prompts=20, out=tmp_path).table
        return table.query("metric == 'mse'").set_index("predictor")["value"]

    model = small()
    first = errors(model, 0)
    assert errors(model, 10)["constant"] > 10 * first["constant"]
    with model.hooks(fwd_hooks=[("hook_embed", lambda value, hook: -value)]):
        assert errors(model, 0)["model"] != first["model"]


def test_a_report_opens_early_and_redoes_only_what_an_option_touches(
    small, tmp_path, layers_probed, monkeypatch
):
    pages, run = [], Probing.run
    monkeypatch.setattr(
        Probing,
        "run",
        lambda *a: pages.append(list(map(Path.read_text, tmp_path.glob("*.html")))) or run(*a),
    )
    monkeypatch.setattr(icl_lens.Result, "_charts", lambda self: {})
    options = {"targets": "xty", "out": tmp_path, **QUICK}
    icl_lens.report(small(n_layers=1), to="zero", **options)
    [[early]] = pages
    assert "Still to come: Where can each" in early and "Does the model do it?" in early
    layers_probed.clear()
    monkeypatch.setattr(verdicts, "swap_and_erase", lambda *a: pytest.fail("swapped again"))
    icl_lens.report(small(n_layers=1), to="ols", **options)
    assert not layers_probed
    assert sorted("Still to come" in page for page in pages[1]) == [False, True]
    [page] = tmp_path.glob("*.html")
    assert "Still to come" not in page.read_text()


@pytest.mark.usefixtures("unrendered")
def test_a_default_folder_never_replaces_another_models_results(cli, small, tmp_path):
    for seed, name in enumerate(["a/step-400", "b/step-400", "模型", "对照"]):
        save_checkpoint(small(seed=seed), tmp_path / name)
    for name in ["a/step-400", "b/step-400", "模型", "对照", "b/step-400"]:
        assert cli("compare", name, "--k", 2, "--n-prompts", 10, "--to", "zero").code == 0
    runs = [icl_lens.load_result(folder).run for folder in (tmp_path / "out").iterdir()]
    assert len({run["model"]["weights_sha256"] for run in runs}) == len(runs) == 4


def test_a_folder_never_shows_two_models_as_one(small, tmp_path):
    first = icl_lens.probe(small(), out=tmp_path, **QUICK)
    icl_lens.compare(small(seed=1), out=tmp_path, k=4, n_prompts=20)
    assert not (tmp_path / "probes.csv").exists()
    [aside] = (tmp_path / "other-models").iterdir()
    pd.testing.assert_frame_equal(icl_lens.load_result(aside).table, first.table)


@pytest.mark.usefixtures("unrendered")
def test_damaged_work_is_redone_and_a_damaged_table_is_named(small, tmp_path):
    first = icl_lens.probe(small(), out=tmp_path, **QUICK)
    for path in tmp_path.glob(".work/*.safetensors"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    assert icl_lens.probe(small(), out=tmp_path, **QUICK).table.equals(first.table)

    path, text = tmp_path / "probes.csv", (tmp_path / "probes.csv").read_text()
    saved_again = text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    path.write_bytes(saved_again.encode("utf-8-sig"))
    with pytest.warns(UserWarning, match="has changed"):
        pd.testing.assert_frame_equal(icl_lens.load_result(tmp_path).table, first.table)
    path.write_text(text[: text.index("\n", len(text) // 2) + 1])
    with pytest.raises(InputError, match=r"probes\.csv has been cut short"):
        icl_lens.load_result(tmp_path)


def test_a_damaged_compressed_archive_is_named(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3, 2))
    np.savez_compressed(tmp_path / "a.npz", x=x, y=x[..., 0], layer_0=x.repeat(2, 1))
    arguments = ["probe", "a.npz", "--targets", "xty", "--heads", "linear"]
    assert cli(*arguments).code == 0
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[-2000:-1990] = bytes(10)
    (tmp_path / "a.npz").write_bytes(data)
    ran = cli(*arguments)
    assert ran.code == 1 and "a.npz" in ran.err and "damaged" in ran.err


def test_a_sweep_redoes_damaged_jobs_and_survives_a_move(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "run_locally", lambda jobs, **_: ((n, jobs[n]()) for n in jobs))
    (tmp_path / "grid.toml").write_text(
        '[grid]\nrecipes = "tiny.toml"\nseeds = [0, 1]\nk = 1\ntargets = "xty"\n'
        '[analysis]\nrun = "probe"\nheads = "linear"\nn_prompts = 50'
    )
    first = icl_lens.sweep(tmp_path / "grid.toml", out=tmp_path / "out")
    for pattern in ("jobs/tiny-seed0/probe/probes.csv", "models/tiny-seed1-*/model.safetensors"):
        [path] = (tmp_path / "out").glob(pattern)
        path.write_bytes(path.read_bytes()[:200])
    again = icl_lens.sweep(tmp_path / "grid.toml", out=tmp_path / "out")
    assert again.tables["probes"].equals(first.tables["probes"])
    assert not any(str(tmp_path).encode() in data for data in contents(tmp_path / "out").values())
    (tmp_path / "moved").mkdir()
    for name in ("out", "grid.toml", "tiny.toml"):
        (tmp_path / name).rename(tmp_path / "moved" / name)
    jobs = running.list_jobs(tmp_path / "moved/grid.toml", "cpu", tmp_path / "moved/out")
    assert [is_done for *_, is_done in jobs] == [True] * 4


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('models = "linear-d9"', "Did you mean 'linear-d8'"),
        ('recipes = "tiny.toml"\n[analysis]\nn_prompts = 1000000000', "GB"),
        ('recipes = "tiny.toml"\nk = 9', "k = 9 is out of range"),
    ],
)
def test_a_sweep_checks_everything_before_it_trains(cli, recipe, tmp_path, lines, message):
    (tmp_path / "grid.toml").write_text(f"[grid]\n{lines}")
    for flags in (["--dry-run"], []):
        ran = cli("sweep", "grid.toml", *flags)
        assert ran.code == 1 and message in ran.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('kind = "linear"', 'kind = "sparse_linear"\nsparsity = 10', "exceeds n_dims = 2"),
        ('kind = "linear"', "", "kind"),
        ("steps = 40", "steps = 40\nmuon_lr = 1e6\nadam_lr = 1e6", "NaN or infinite by step"),
    ],
)
def test_a_recipe_that_cannot_work_says_why(cli, recipe, old, new, message):
    recipe.write_text(recipe.read_text().replace(old, new))
    ran = cli("train", recipe)
    assert ran.code == 1 and message in ran.err


def test_limits_are_refused_by_their_cause(cli):
    assert "longer than any model's" in cli("probe", "wired-gd", "--k", "1-999999999").err
    assert "Python and torch alone" in cli("probe", "wired-gd", "--max-memory", 0.1).err


def test_an_interrupt_stops_the_work_that_is_in_progress():
    started, ended = threading.Event(), []

    def endless():
        started.set()
        try:
            for _ in range(6000):
                stop_if_asked()
                time.sleep(0.01)
        except CancelledError:
            ended.append("early")

    def jobs():
        yield endless
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        side_by_side(jobs(), 2)
    assert ended == ["early"]
