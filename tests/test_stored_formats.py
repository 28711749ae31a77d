"""What users have stored must go on opening. Never regenerate the files in `stored/`: add a folder
for a new version, and a migration for the old."""

import shutil
from pathlib import Path

import pytest

import icl_lens

STORED = Path(__file__).parent / "stored" / "v1"
X, Y = [[[1.0, -0.5], [0.25, 2.0], [-1.0, 0.5]]], [[0.5, -1.5, 0.0]]


def test_a_checkpoint_gives_the_answers_that_it_gave():
    answers = icl_lens.load(STORED / "run").predict(X, Y)
    assert answers[0].tolist() == pytest.approx([0.019481, 0.180286, 0.135717], abs=1e-5)


def test_an_unfinished_run_resumes(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    log = icl_lens.train(STORED / "stored.toml", out=tmp_path / "run").table
    assert log["step"].tolist() == [10, 20, 30] and log["loss"][0] == 0.9919459819793701


def test_a_result_folder_opens_whole():
    result = icl_lens.load_result(STORED / "result")
    assert set(result.tables) == {path.stem for path in (STORED / "result").glob("*.csv")}
    assert result.findings and all(result.plot(name).axes for name in result.figures[:3])
    decoded = result.probes["xty", "mlp", 1, 2].apply(icl_lens.load(STORED / "run"), X, Y)
    assert decoded[0].tolist() == pytest.approx([0.642213, -0.098248], abs=1e-4)
