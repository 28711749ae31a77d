"""A task that is defined in one file, and named in one table, works everywhere."""

import pytest

import icl_lens
from example_task.levels import Levels
from icl_lens import InputError, config
from icl_lens.models import checkpoint
from icl_lens.models.training.recipe import Recipe
from icl_lens.reports.lead import task_in_words
from icl_lens.tasks.functions.kinds import TASKS
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.references.named import algorithm


def read_the_kinds_again():
    """Pydantic reads `TASKS` on import, when a line in its source would already be there."""
    for settings in (Recipe, checkpoint._Stored):
        settings.model_rebuild(force=True)
    config._schema.cache_clear()


@pytest.fixture
def registered():
    TASKS["levels"] = Levels
    read_the_kinds_again()
    yield
    del TASKS["levels"]
    read_the_kinds_again()


def test_a_file_and_a_line_join_recipes_training_compare_probe_and_the_page(
    registered, recipe, tmp_path
):
    task = 'kind = "levels"\nspread = 1.5\nnoise = 0.75'
    recipe.write_text(recipe.read_text().replace('kind = "linear"', task))
    icl_lens.train(recipe, out=tmp_path / "model")
    assert "bayes" in (tmp_path / "model/loss.csv").read_text()
    model = icl_lens.load(tmp_path / "model")
    assert model.task == Levels(n_dims=2, spread=1.5, noise=0.75)

    icl_lens.compare(model, k=4, n_prompts=400, out=tmp_path / "compared")
    compared = icl_lens.load_result(tmp_path / "compared")
    errors = compared.table.query("metric == 'mse'").set_index("predictor")["value"]
    assert list(errors.index) == ["model", "bayes", "mean:9", "zero"]
    posterior_variance = 1 / (1 / 1.5**2 + 4 / 0.75**2)
    assert errors["bayes"] == pytest.approx(posterior_variance, rel=0.2)
    assert errors["bayes"] < errors["mean:9"] < errors["zero"]
    assert "of a constant with a standard deviation of 1.5" in compared.summary["The task"]

    probes = icl_lens.probe(model, k=4, layers=1, heads="linear", n_prompts=400).table
    assert set(probes["target"]) == {"level"}
    assert probes.query("control == 'none'")["r2"].item() > 0.8


def test_messages_know_a_new_tasks_names(registered):
    with pytest.raises(InputError, match="'mean:1' needs a levels task, and this is linear"):
        algorithm("mean:1", Linear(n_dims=2), 5)
    with pytest.raises(InputError, match=r"Did you mean 'mean:λ'"):
        algorithm("meen:λ", Levels(n_dims=2), 5)


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"kind": "custom", "function": "gone.py:f"}, "of the function gone.py:f, in 2"),
        ({"kind": "file_labels", "inputs": "gone.csv:y"}, "The function is the same"),
        ({"kind": "newer"}, "of newer, in 2"),
    ],
)
def test_a_description_needs_only_the_stored_settings(stored, words):
    assert words in task_in_words({"task": stored | {"n_dims": 2}, "n_points": 5})
