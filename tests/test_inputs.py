"""Other distributions of x, shifts, pools of tasks and classification."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

import icl_lens
from icl_lens import InputError
from icl_lens.seeds import seeded
from icl_lens.tasks.files.data import read_data
from icl_lens.tasks.functions.linear import Linear, LinearClassification
from icl_lens.tasks.references import classifiers
from icl_lens.tasks.references.named import algorithm

ROWS = np.random.default_rng(0).normal(size=(40, 5)).round(3)
CLEAN = "age,bmi,dose,rate,cost\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)


def laplace(shape, generator):
    return torch.empty(shape).exponential_(generator=generator) - 1


@pytest.mark.parametrize(
    ("inputs", "variances"),
    [("uniform", [1 / 3] * 4), ("covariance:25,4,1,0.1", [25, 4, 1, 0.1]), (laplace, [1] * 4)],
)
def test_scales_and_step_sizes_follow_the_inputs(small, inputs, variances):
    model = icl_lens.load(small(Linear(n_dims=4), n_points=13), inputs=inputs)
    x = icl_lens.sample(model, 2000).x
    assert x.square().mean((0, 1)).tolist() == pytest.approx(variances, rel=0.1)
    table = icl_lens.compare(
        model, to=["zero", "gd:64"], k=model.n_points - 1, n_prompts=2000
    ).table
    errors = table.query("metric == 'mse'").set_index("predictor")["value"]
    assert errors["zero"] == pytest.approx(1, abs=0.2) and errors["gd:64"] < 0.1


def test_a_files_rows_come_with_their_own_labels(tmp_path):
    (tmp_path / "d.csv").write_text(CLEAN)
    prompts = icl_lens.sample(icl_lens.load("wired-gd", inputs=f"{tmp_path}/d.csv:cost"), 20)
    for drawn in torch.cat([prompts.x, prompts.y[..., None]], -1).double().numpy():
        rows = {tuple(row) for row in drawn.round(3)}
        assert len(rows) == 13 and rows <= set(map(tuple, ROWS))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").upper(),
        "\ufeffMy data\n\n" + CLEAN.replace("\n", "\r\n") + ",,,,\n",
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    (tmp_path / "d.csv").write_bytes(text.encode())
    np.testing.assert_allclose(read_data(tmp_path / "d.csv", 4, "cost"), ROWS)


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        (CLEAN[: CLEAN.index("\n", 300)], ":cost", "too few rows"),
        (CLEAN.replace(f"{ROWS[6, 1]},", "n/a,"), ":cost", "line 8: the column bmi is not numeric"),
        (CLEAN, ":cots", "Did you mean 'cost'"),
        (CLEAN, "", "5 input columns"),
    ],
)
def test_a_bad_data_file_is_refused_by_its_cause(cli, tmp_path, text, label, message):
    (tmp_path / "d.csv").write_text(text)
    ran = cli("compare", "wired-gd", "--inputs", f"d.csv{label}")
    assert ran.code == 1 and message in ran.err


def test_a_model_trained_on_a_file_never_opens_it_unasked(recipe, tmp_path):
    (tmp_path / "d.csv").write_text("".join(f"{a},{b}\n" for a, b in ROWS[:, :2]))
    icl_lens.train(recipe, inputs=tmp_path / "d.csv", out=tmp_path / "run")
    assert str(tmp_path) not in (tmp_path / "run/config.json").read_text()
    with pytest.raises(InputError, match="Name it yourself"):
        icl_lens.compare(tmp_path / "run")
    assert len(icl_lens.compare(tmp_path / "run", inputs=tmp_path / "d.csv", n_prompts=10).table)


def test_a_shift_scores_outside_what_was_fitted():
    def r2(**options):
        def size(x, y):
            return (x * y[..., None]).sum(1).tanh()

        given = {"targets": [size, "xty"], "heads": "linear", "k": 8, "layers": 2, "n_prompts": 400}
        table = icl_lens.probe("wired-gd", **given, **options).table
        return table.query("control == 'none'").set_index("target")["r2"]

    plain, shifted = r2(), r2(shift="scale_w:4")
    assert min(plain["xty"], shifted["xty"]) > 0.99 and shifted["size"] < 0 < 0.4 < plain["size"]


def test_extraction_is_scored_under_a_shift():
    result = icl_lens.extract("wired-gram-schmidt", shift="skewed", k=[6, 12], n_prompts=1000)
    assert "parallel Gram–Schmidt" in result.findings[0] and "skewed" in result.run["notes"][-1]


def test_dmmse_is_the_posterior_mean_over_the_pool():
    task = Linear(n_dims=3, noise=0.5, pool=5)
    prompts, pool = task.sample(4, 3, seeded(0)), task.pool_weights().double().numpy()
    assert len(task.sample(200, 2, seeded(1)).latents["w"].unique(dim=0)) == 5
    ours = algorithm("dmmse", task, 3).weights(prompts.x, prompts.y)
    for x, y, w in zip(prompts.x.numpy(), prompts.y.numpy(), ours, strict=True):
        likelihood = np.array([multivariate_normal(x @ one, 0.25).pdf(y) for one in pool])
        np.testing.assert_allclose(w, likelihood @ pool / likelihood.sum(), atol=1e-5)


def test_the_classifiers_are_scikit_learns():
    prompts = LinearClassification(n_dims=3, noise=0.5).sample(4, 40, seeded(0))
    logistic, _ = classifiers.logistic(prompts.x, prompts.y, 0.5)
    lda, intercept = classifiers.lda(prompts.x, prompts.y, 1e-9)
    for i, (x, y) in enumerate(zip(prompts.x.double(), prompts.y, strict=True)):
        theirs = LogisticRegression(C=2, fit_intercept=False, tol=1e-9).fit(x, y)
        np.testing.assert_allclose(logistic[i], theirs.coef_[0], atol=1e-4)
        theirs = LinearDiscriminantAnalysis(priors=[0.5, 0.5]).fit(x, y)
        scale = float(lda[i, 0]) / theirs.coef_[0, 0]  # they may divide the scatter by k − 2
        assert scale == pytest.approx(1, abs=0.06)
        ours = [*lda[i], intercept[i]]
        np.testing.assert_allclose(
            ours, scale * np.r_[theirs.coef_[0], theirs.intercept_], atol=1e-4
        )


@pytest.mark.parametrize(
    ("task", "reference", "target"),
    [
        (LinearClassification(n_dims=3), "logistic:0.1", "w_lda"),
        (Linear(n_dims=3, noise=0.5, pool=8), "dmmse", "w_dmmse"),
    ],
)
def test_a_report_holds_a_model_against_its_tasks_own_references(small, task, reference, target):
    result = icl_lens.report(small(task, n_layers=1), heads="linear", k=6, n_prompts=100)
    errors = result.tables["behaviour"].query("metric == 'mse' and k == 6")
    errors = errors.set_index("predictor")["value"]
    assert errors[reference] < 0.7 * errors["zero"] and target in set(result.table["target"])
    assert "not shown to do its task" in result.summary["Does the model do it?"]


def test_answering_the_labels_mean_does_not_solve_a_task(small, tmp_path):
    rows = np.column_stack([ROWS[:, :3], 50 + ROWS[:, 3] / ROWS[:, 3].std()])
    np.savetxt(tmp_path / "d.csv", rows, delimiter=",", header="a,b,c,price")
    model = icl_lens.load(small(), inputs=f"{tmp_path}/d.csv:price")
    model.answer = lambda x, y, queries: 0 * queries[..., 0] + 50
    model.compute = lambda x, y: 0 * y + 50
    result = icl_lens.compare(model, to="zero", k=6, n_prompts=100)
    assert result.table.query("metric == 'mse' and predictor == 'model'")["value"].item() < 0.001
    assert "not shown to do its task" in result.findings[0]
    assert "solves" not in " ".join(result.findings) and "Yes" not in str(result.summary)
    assert "x is drawn from “d.csv:price”" in result.methods
    assert "drawn from 40 rows of d.csv:price" in result.run["notes"][-1]


def test_the_methods_name_a_shift_and_added_noise():
    plain, changed = (
        icl_lens.compare("wired-gd", to="zero", k=4, n_prompts=20, **options).methods
        for options in ({}, {"shift": "skewed", "noise": 0.5})
    )
    for words in ("under the shift skewed", "σ = 0.5"):
        assert words in changed and words not in plain


@pytest.mark.parametrize("index", [True, False])
def test_pandas_own_column_numbers_are_no_point_and_a_constant_column_is_zero(tmp_path, index):
    rows = np.column_stack([ROWS[:, :3], np.full(len(ROWS), 0.1)])
    pd.DataFrame(rows).to_csv(tmp_path / "d.csv", index=index)
    np.testing.assert_allclose(read_data(tmp_path / "d.csv", 4), rows)
    model = icl_lens.load("wired-gd", inputs=f"standardised:{tmp_path}/d.csv")
    assert not icl_lens.sample(model, 5).x[..., 3].any()


def test_denoised_targets_hold_for_inputs_of_any_size():
    task = icl_lens.load("linear-d20-tied", inputs="uniform:100000").task
    prompts = task.sample(8, 41, torch.Generator().manual_seed(0))
    miss = task.knowable(prompts)[:, -1] - prompts.clean[:, -1]
    assert miss.norm() < 1e-3 * prompts.clean[:, -1].norm()
