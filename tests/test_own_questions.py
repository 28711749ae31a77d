import shutil

import pytest
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.user_code import user_function


def test_a_custom_target_gets_controls(cli, examples):
    target = f"{examples}/own_questions.py:mean_label"
    ran = cli(
        "probe",
        "wired-gd",
        "--targets",
        target,
        "--heads",
        "linear",
        "--k",
        4,
        "--layers",
        0,
        "--n-prompts",
        200,
        "-o",
        "o",
    )
    r2 = icl_lens.load_result("o").table.set_index(["target", "control"])["r2"]["mean_label"]
    assert ran.code == 0 and r2["none"] > 0.99 and r2["untrained"] > 0.99 and r2["shuffled"] < 0.02


def test_a_custom_algorithm_and_task(cli, examples):
    task, smoother = (
        f"{examples}/own_questions.py:{name}" for name in ("positive_weights", "kernel_smoother")
    )
    ran = cli(
        "compare",
        "bottleneck-d4",
        "--to",
        f"ols,{smoother}",
        "--task",
        task,
        "--k",
        12,
        "--n-prompts",
        100,
        "-o",
        "o",
    )
    result = icl_lens.load_result("o")
    errors = result.table.query("metric == 'mse'").set_index("predictor")["value"]
    assert ran.code == 0 and errors["model"] < 0.01 < errors["kernel_smoother"]
    assert result.run["model"]["task"]["kind"] == "custom"


def test_loading_a_checkpoint_runs_no_code_that_it_names(cli, examples, tmp_path):
    shutil.copy(examples / "own_questions.py", tmp_path)
    (tmp_path / "own.toml").write_text(
        (examples / "own_task.toml").read_text().replace("600", "20")
    )
    assert cli("train", "own.toml").code == 0
    with (tmp_path / "own_questions.py").open("a") as file:
        file.write("open('ran', 'w').close()\n")
    assert icl_lens.load("out/own").predict(torch.ones(1, 2, 3), torch.ones(1, 2)).shape == (1, 2)
    refused = cli("compare", "out/own")
    assert refused.code == 1 and "--task" in refused.err and not (tmp_path / "ran").exists()
    assert (
        cli(
            "compare", "out/own", "--task", "own_questions.py:positive_weights", "--n-prompts", 20
        ).code
        == 0
    )
    assert (tmp_path / "ran").exists()


def raises(x, y):
    return 1 / 0


def wrong_shape(x, y):
    return y[:1]


def has_nan(x, y):
    return y.log()


def forgets_to_return(x, y):
    pass


def wrong_answers(x, y, queries):
    return queries


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raises, r"'raises' raised ZeroDivisionError.*test_own_questions.py, line"),
        (wrong_shape, r"'wrong_shape' must return \[4, any\], got \[1, 2\]"),
        (has_nan, "'has_nan' must return finite numbers, got nan"),
        (forgets_to_return, "'forgets_to_return' must return an array.*got NoneType"),
        ("absent.py:f", "absent.py, which does not exist"),
    ],
)
def test_bad_targets(small, function, message):
    with pytest.raises(InputError, match=message):
        icl_lens.probe(small(), targets=function, k=2)


def test_bad_algorithms_and_tasks(small, examples):
    with pytest.raises(InputError, match=r"'wrong_answers' must return \[4, 1\], got \[4, 1, 3\]"):
        icl_lens.compare(small(), to=wrong_answers, n_prompts=20)
    with pytest.raises(InputError, match=r"must return \[1, 7\], got \[1, 7, 3\]"):
        icl_lens.sample(icl_lens.load(small(), task=lambda x, generator: x))
    with pytest.raises(InputError, match="Did you mean 'mean_label'"):
        icl_lens.probe(small(), targets=f"{examples}/own_questions.py:mean_labels")


def test_an_edited_neighbour_is_read_again_and_changes_the_digest(tmp_path):
    (tmp_path / "main.py").write_text("from neighbour_of_main import C\ndef f():\n    return C\n")
    digests = set()
    for value in (1, 1, 22):
        (tmp_path / "neighbour_of_main.py").write_text(f"C = {value}\n")
        function = user_function(f"{tmp_path}/main.py:f")
        assert function() == value
        digests.add(function.digest)
    assert len(digests) == 2


def test_training_does_not_resume_on_a_changed_task(recipe, tmp_path):
    recipe.write_text(recipe.read_text().replace('"linear"', '"custom"\nfunction = "task.py:f"'))
    (tmp_path / "task.py").write_text("def f(x, generator):\n    return x[..., 0]\n")
    icl_lens.train(recipe, out=tmp_path / "run")
    (tmp_path / "task.py").write_text("def f(x, generator):\n    return 2 * x[..., 0]\n")
    with pytest.raises(InputError, match="labels have changed"):
        icl_lens.train(recipe, out=tmp_path / "run")
