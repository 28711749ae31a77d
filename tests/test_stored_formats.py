"""What users have stored must go on opening. Never regenerate the files in `stored/`: add a folder
for a new version, and a migration for the old."""

import shutil
from pathlib import Path

import pytest
import quotes

import icl_lens
from icl_lens.analyses.programs.rules.builtin import built_in
from icl_lens.models.catalogue import read_card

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


def test_a_half_finished_run_ends_as_the_release_would_have_ended_it(tmp_path):
    stored = STORED.parent / "half-trained-v1"
    shutil.copytree(stored / "run", tmp_path / "run")
    log = icl_lens.train(stored / "half.toml", out=tmp_path / "run").table
    assert log["loss"].tolist() == pytest.approx([1.03294, 1.01491, 1.01564, 0.99952], abs=1e-4)
    assert log["train_loss"].tolist()[2:] == pytest.approx([0.83974, 1.09208], abs=1e-4)


def test_a_model_card_opens():
    card = read_card(STORED.parent / "card-v1")
    assert card["training"]["start_from"] == "linear-d20" and "d = 20" in card["description"]
    assert all(row["low"] < row["value"] < row["high"] for row in card["quality"])


def test_a_sweep_folder_opens_whole_and_is_not_trained_again(cli):
    stored = STORED.parent / "sweep-v1"
    result = icl_lens.load_result(stored / "out")
    assert set(result.tables) == {path.stem for path in (stored / "out").glob("*.csv")}
    assert result.table["step"].tolist() == [10, 20, 10, 20] and result.findings
    assert result.plot("replication").axes and "emergence" in result.figures
    jobs = cli("sweep", stored / "grid.toml", "--dry-run", "-o", stored / "out").out.splitlines()
    assert [line.split()[0] for line in jobs if "train" in line] == ["done", "done"]


@pytest.mark.parametrize(
    ("name", "answers", "is_causal"),
    [
        ("tied", [0.056670, 0.066787, -0.025491], True),
        ("stacked", [0.010063, -0.022319, -0.194453], False),
    ],
)
def test_other_architectures_load_and_are_not_trained_again(tmp_path, name, answers, is_causal):
    stored = STORED.parent / f"{name}-v1"
    model = icl_lens.load(stored / "run")
    assert model.predict(X, Y)[0].tolist() == pytest.approx(answers, abs=1e-5)
    assert model.layout.is_causal == is_causal
    shutil.copytree(stored / "run", tmp_path / "run")
    icl_lens.train(stored / f"{name}.toml", out=tmp_path / "run")
    assert icl_lens.load(tmp_path / "run").fingerprint() == model.fingerprint()


SHOWN = {
    "program": (
        ["program", "program-answers", "program-stress", "bounds", "registers"],
        ["accepted program is GD", "0.001 [0.00063, 0.0016]", "0.00094 [0.00049, 0.0016]"],
    ),
    "tokens": (
        ["token-probes", "token-swaps", "swaps", "erasures", "distance-maps"],
        ["residual:2 can be decoded linearly", "is used at layer 1", "T = 1.00 [1.00, 1.01]"],
    ),
    "noise": (
        ["behaviour", "nearest", "shrinkage", "noise-swaps"],
        ["rises from σ = 0.1 to 1.5", "both ways, at layer 1", "T = 1.00 [0.99, 1.00] (layer 1"],
    ),
    "cells": (
        ["probe-maps", "single-tokens", "cells", "cell-tests", "algorithm-map", "patching"],
        ["0.95 [0.94, 0.96]", "nearer Bayes's", "0.49 [0.38, 0.62]", "exactly equal labels"],
    ),
}
"""For each stored folder, figures that it had, and words and numbers from its findings."""


@pytest.mark.parametrize("name", SHOWN)
def test_a_later_result_folder_opens_whole_and_says_what_it_said(name):
    folder, (figures, phrases) = STORED.parent / f"{name}-v1", SHOWN[name]
    result = icl_lens.load_result(folder)
    assert set(result.tables) == {path.stem for path in folder.glob("*.csv")}
    findings = " ".join(result.findings)
    assert [phrase for phrase in phrases if phrase not in findings] == []
    assert result.summary and result.methods
    assert not list(quotes.faults(result))
    assert set(figures) <= set(result.figures)
    assert all(result.plot(figure).axes for figure in result.figures)


def test_a_stored_program_gets_the_parts_that_its_name_stood_for():
    table = icl_lens.load_result(STORED.parent / "program-v1").table.set_index("program")
    for name, now in {
        "gd": "gd",
        "gram-schmidt-ux": "gram-schmidt",
        "xu/1": "gd++",
        "cg": "cg",
    }.items():
        assert built_in(table["parts"][name]).name == now
    assert table["parts"]["xx/uu"] == "xx/uu product linear"


def test_a_stored_program_gives_the_answers_that_it_and_its_model_gave():
    folder, module = STORED.parent / "program-v1", {}
    result, model = icl_lens.load_result(folder), icl_lens.load(STORED.parent / "stacked-v1/run")
    assert result.program == (folder / "program.py").read_text()
    assert result.run["model"]["weights_sha256"] == model.fingerprint()
    exec(result.program, module)
    x, y = [[*X[0], *X[0], [0.5, 1.0]]], [[*Y[0], *Y[0], 0.0]]
    assert module["predict"](x, y)[0, -1] == pytest.approx(-0.7161675)
    assert model.predict(x, y)[0, -1] == pytest.approx(-0.716, abs=0.05)
