"""A model that was trained on a data file is scored only on rows that it never saw."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.api.studies import make_study
from icl_lens.models.training.trainer import Trainer
from icl_lens.reports.canvas import Plot
from icl_lens.stats.estimate import Estimate
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.inputs import inputs

VALUES = np.random.default_rng(0).normal(size=(80, 3)) * [1, 10, 3] + [0, 50, 100]
TABLE = pd.DataFrame(VALUES.round(3), columns=["a", "b", "y"])
OLD = Path(__file__).parent / "stored" / "file-trained-v1"


def rows(x):
    return set(map(tuple, np.asarray(x, "float32").reshape(-1, x.shape[-1]).tolist()))


def drawn(model, **options):
    return rows(icl_lens.sample(icl_lens.load(model, **options), 300).x)


@pytest.fixture
def train(recipe, tmp_path, monkeypatch):
    """Trains in `tmp_path`, and returns the result and the rows that its batches held."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Plot, "render", lambda figure, kind: b"")
    TABLE.to_csv("data.csv", index=False)
    seen, advance = set(), Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda t, p: seen.update(rows(p.x)) or advance(t, p))

    def run(source="data.csv:y", out="run", more=""):
        Path("own.toml").write_text(recipe.read_text() + more)
        return icl_lens.train("own.toml", inputs=source, out=out), seen

    return run


@pytest.mark.parametrize("label", [":y", ""])
def test_rows_are_known_by_their_contents(train, label):
    result, seen = train(f"data.csv{label}")
    held_out = rows(TABLE[["a", "b"]]) - seen
    assert len(held_out) == 20 and "20 of the 80 rows" in result.run["notes"][-1]
    TABLE.sample(frac=1, random_state=0).to_csv("shuffled.csv", sep=";", index=False)
    TABLE[["y", "b", "a"]].to_csv("reordered.csv", index=False)
    pd.concat([TABLE, TABLE + 1]).to_csv("longer.csv", index=False)
    (TABLE + 1).to_csv("new_data.csv", index=False)
    others = rows((TABLE + 1)[["a", "b"]])
    for name, wanted in [
        ("data", held_out),
        ("shuffled", held_out),
        ("reordered", held_out),
        ("longer", held_out | others),
        ("new_data", others),
    ]:
        assert drawn("run", inputs=f"{name}.csv{label}") == wanted, name


def test_noise_that_was_memorised_does_not_solve_the_task(train, recipe):
    recipe.write_text(recipe.read_text().replace("= 40", "= 300").replace("= 10", "= 300"))
    TABLE[:24].to_csv("data.csv", index=False)
    result, _ = train("standardised:data.csv:y", more="muon_lr = 0.03\nadam_lr = 0.02")
    assert "may have memorised" in result.findings[1]
    compared = icl_lens.compare("run", inputs="standardised:data.csv:y", to="zero", k=4)
    assert "not shown to do its task" in compared.findings[0]


def test_fine_tuning_and_reference_models_keep_their_rows_out(train, small):
    _, seen = train()
    pd.concat([TABLE[:50], TABLE + 1]).to_csv("more.csv", index=False)
    train("more.csv:y", "tuned", 'start_from = "run"')
    assert not drawn("tuned", inputs="data.csv:y") & seen
    study = make_study("compare", "run", None, inputs="more.csv:y", to="model:tuned")
    [plan] = (one.plan for one in study.analyses.values() if hasattr(one, "plan"))
    assert not rows(plan.task.rows[:, :2]) & seen
    other = small(Linear(n_dims=2), n_points=5)
    for file, message in [("data.csv", "on all but 0"), ("more.csv", "on some rows of")]:
        with pytest.raises(InputError, match=f"was trained {message}"):
            icl_lens.extract(other, inputs=f"{file}:y", to="model:run")


def test_a_rounded_copy_is_refused_and_a_fresh_sample_is_not(train):
    train()
    for digits in ("%.1f", "%.2f", "%.4g"):
        TABLE.to_csv("copy.csv", index=False, float_format=digits)
        with pytest.raises(InputError, match="seems to be a rounded copy"):
            icl_lens.load("run", inputs="copy.csv:y")
    for seed in range(1, 6):
        fresh = np.random.default_rng(seed).normal(size=(80, 3)) * [1, 10, 3] + [0, 50, 100]
        pd.DataFrame(fresh, columns=TABLE.columns).to_csv("fresh.csv", index=False)
        assert len(drawn("run", inputs="fresh.csv:y")) == 80


def test_models_that_take_other_units_are_not_given_the_same_prompts(train):
    train(out="raw")
    train("standardised:data.csv:y", "scaled")
    for model, other in [("raw", "scaled"), ("scaled", "raw")]:
        with pytest.raises(InputError, match="scaled or ordered otherwise"):
            icl_lens.compare(model, inputs="data.csv:y", to=f"model:{other}")


def test_a_column_that_float32_would_flatten_must_be_standardised(tmp_path):
    TABLE.assign(b=TABLE["b"] + 1.7e9).to_csv(tmp_path / "d.csv", index=False)
    with pytest.raises(InputError, match="the column b varies by only"):
        inputs(f"{tmp_path}/d.csv:y", 2)
    wanted = (TABLE - TABLE.mean()) / TABLE.std()
    np.testing.assert_allclose(
        inputs(f"standardised:{tmp_path}/d.csv:y", 2).rows, wanted, atol=1e-5
    )


def test_a_run_resumes_only_on_the_same_rows(train):
    first, _ = train()
    shutil.copy("data.csv", "renamed.csv")
    assert train("renamed.csv:y")[0].table.equals(first.table)
    (TABLE * [1, 1, -1]).to_csv("data.csv", index=False)
    with pytest.raises(InputError, match="holds a run on other data"):
        train()


def test_a_model_that_saw_every_row_needs_another_file(train):
    result, seen = train(more="held_out = 0")
    assert len(seen) == 80 and "is a training error" in result.run["notes"][-1]
    with pytest.raises(InputError, match="trained on 80 of the 80 rows"):
        icl_lens.compare("run", inputs="data.csv:y")


@pytest.mark.parametrize("prefix", ["standardised:", ""])
def test_the_scaling_of_training_applies_to_other_files(train, prefix):
    train("standardised:data.csv:y")
    (other := TABLE * 2 + 7).to_csv("other.csv", index=False)
    model = icl_lens.load("run", inputs=f"{prefix}other.csv:y")
    wanted = ((other - TABLE.mean()) / TABLE.std()).to_numpy()
    np.testing.assert_allclose(model.task.rows, wanted, rtol=1e-5)
    prompt = other[:4].set_axis(["x1", "x2", "y"], axis=1)
    prompt.assign(y=[*prompt["y"][:3], None]).to_csv("prompt.csv", index=False)
    with pytest.warns(UserWarning, match="in the units of the file"):
        [answer] = icl_lens.predict("run", "prompt.csv").table["prediction"]
    scaled = model.predict(wanted[None, :4, :2], wanted[None, :4, 2])[0, -1].item()
    assert answer == pytest.approx(scaled * TABLE["y"].std() + TABLE["y"].mean(), abs=1e-4)


@pytest.mark.parametrize("shift", [None, "scale_w:2"])
def test_probes_are_fitted_and_scored_on_different_rows(small, tmp_path, shift):
    twice = pd.concat([TABLE, TABLE]).assign(c=1.0)  # a row's copy must go with it
    twice.to_csv(tmp_path / "d.csv", index=False)
    study = make_study("probe", small(), None, inputs=f"{tmp_path}/d.csv:y", shift=shift)
    split = study.source.split(200)
    prompts = study.source.split_prompts(split, 4)
    fitting, scoring = rows(prompts.x[: split.test.start]), rows(prompts.x[split.test])
    assert not fitting & scoring and min(len(fitting), len(scoring)) > 25


def test_an_errors_interval_counts_rows_and_not_prompts(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 5)), columns=list("abcdy"))
    table.to_csv(tmp_path / "d.csv", index=False)
    result = icl_lens.compare("wired-gd", inputs=f"{tmp_path}/d.csv:y", to="zero", k=12)
    [row] = result.table.query("metric == 'mse' and predictor == 'zero'").itertuples()
    squares = table["y"] ** 2 / (table["y"] ** 2).mean()
    [over_rows] = Estimate.mean(torch.tensor(squares.to_numpy())).columns("value")
    width = over_rows["high"] - over_rows["low"]
    assert (row.value, row.high - row.low) == pytest.approx((1, width), rel=0.1)
    assert width > 3.92 * squares.sem()


def test_the_keys_of_rows_never_change(tmp_path):
    """Checkpoints store them."""
    (tmp_path / "d.csv").write_text("a,b\n1.5,-0.0\n1.5,0\n-2,0.1\n")
    assert inputs(f"{tmp_path}/d.csv", 2).keys.tolist() == [
        4044543845273965459,
        4044543845273965459,
        -768064912636269520,
    ]


def test_an_older_checkpoint_loads_and_says_that_it_saw_every_row():
    model = icl_lens.load(OLD / "run", inputs=f"standardised:{OLD}/data.csv:y")
    answers = model.predict([[[1.0, -0.5], [0.25, 2.0], [-1.0, 0.5]]], [[0.5, -1.5, 0.0]])
    torch.testing.assert_close(
        answers, torch.tensor([[-0.7265, -0.077, 0.4788]]), atol=1e-4, rtol=0
    )
    assert "has seen every row of data.csv" in icl_lens.compare(model, n_prompts=10).run["notes"][0]


def test_an_older_run_ends_as_it_would_have_and_still_says_so(tmp_path):
    folder = shutil.copytree(OLD, tmp_path / "old")
    with pytest.raises(InputError, match="fewest_examples = 3 is too many"):
        icl_lens.train(folder / "file.toml", out=folder / "run")
    text = (folder / "file.toml").read_text()
    (folder / "file.toml").write_text(text.replace("fewest_examples = 3", "fewest_examples = 2"))
    log = icl_lens.train(folder / "file.toml", out=folder / "run").table
    assert log["train_loss"].tolist()[2:] == pytest.approx([1.298379, 0.985573], abs=1e-4)
    assert json.loads((folder / "run/config.json").read_text())["format_version"] == 2
    assert "has seen every row" in icl_lens.load(folder / "run").notes[0]
