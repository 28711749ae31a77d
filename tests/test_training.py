import re
from pathlib import Path

import pandas as pd
import pytest
import quotes
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.models.catalogue import cards
from icl_lens.models.training.muon import orthogonalise
from icl_lens.models.training.recipe import RECIPES, read_recipe
from icl_lens.models.training.trainer import Trainer
from icl_lens.sweeps.grid import Trainee


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def fail_at(monkeypatch, step, failure):
    advance = Trainer.advance

    def failing(trainer, prompts):
        if trainer.step == step:
            failure(trainer)
        return advance(trainer, prompts)

    monkeypatch.setattr(Trainer, "advance", failing)


def interrupt(trainer):
    raise KeyboardInterrupt


def test_it_learns_and_logs(recipe, cli, tmp_path):
    edit(recipe, "steps = 40", "steps = 500\nmuon_lr = 0.02\nadam_lr = 0.005")
    edit(recipe, "n_layers = 1", "n_layers = 2")
    edit(recipe, "_every = 10", "_every = 50")
    ran = cli("train", recipe)
    assert ran.code == 0 and "OLS" in ran.out
    log = (result := icl_lens.load_result("out/tiny")).table
    assert not list(quotes.faults(result))
    assert log["loss"].iloc[0] > 0.85 and log["loss"].iloc[-1] < 0.7
    assert log["reference_loss"].iloc[0] == pytest.approx(1.5 / 5, abs=0.06)
    assert (tmp_path / "out/tiny/figures/loss.png").stat().st_size > 1000


@pytest.mark.parametrize("extra", ["", "bottleneck = true"])
def test_a_resumed_run_ends_with_the_same_weights(recipe, tmp_path, monkeypatch, extra):
    edit(recipe, "n_heads = 2", f"n_heads = 2\n{extra}")
    whole = icl_lens.train(recipe, out=tmp_path / "whole")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        fail_at(patched, 17, interrupt)
        icl_lens.train(recipe, out=tmp_path / "broken")
    halfway = icl_lens.load(tmp_path / "broken").fingerprint()
    fail_at(monkeypatch, 9, interrupt)  # the steps before the checkpoint must not run again
    resumed = icl_lens.train(recipe, out=tmp_path / "broken")
    assert halfway != resumed.run["model"]["weights_sha256"] == whole.run["model"]["weights_sha256"]
    assert resumed.table.drop(columns="seconds").equals(whole.table.drop(columns="seconds"))


@pytest.mark.parametrize("in_hardware", [True, False])
def test_bfloat16_is_used_only_where_the_processor_has_it(recipe, monkeypatch, in_hardware):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"avx512_bf16": in_hardware}, raising=False
    )
    plain, losses = read_recipe(recipe)[1], []
    for bfloat16 in (False, True):
        trainer = Trainer(plain.changed(training={"bfloat16": bfloat16}), "", torch.device("cpu"))
        losses.append([trainer.advance(trainer.batch()).item() for _ in range(5)])
        assert all(weights.dtype is torch.float32 for weights in trainer.model.parameters())
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert (losses[1] != losses[0]) == in_hardware


def test_a_nan_loss_keeps_the_last_good_checkpoint(recipe, cli, monkeypatch):
    fail_at(monkeypatch, 25, lambda trainer: trainer.model.embed.bias.data.fill_(torch.nan))
    ran = cli("train", recipe)
    assert ran.code == 1 and "NaN" in ran.err and "from step 20" in ran.err
    model = icl_lens.load("out/tiny")
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_another_recipe_does_not_overwrite_a_run(recipe, tmp_path):
    icl_lens.train(recipe, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"training\.seed was 0 and is now 1"):
        icl_lens.train(recipe, seed=1, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n_layers", "n_layer", r"unknown key 'model\.n_layer'\. Did you mean 'n_layers'"),
        ("n_dims", "n_dim", r"unknown key 'task\.n_dim'\. Did you mean 'n_dims'"),
        ("[training]", "[traning]", "Did you mean 'training'"),
        ("n_heads = 2", "n_heads = 3", r"n_heads \(3\) must divide d_model \(16\)"),
        ("steps = 40", "steps = -1", r"training\.steps.*got -1"),
        ("steps = 40", "steps = ", "not valid TOML.*line 11"),
        ('"linear"', '"lineal"', "lineal.*'linear'"),
        ("steps = 40", "steps = 40\nbatch_size = 1000000000", "needs about .* GB.*batch_size"),
    ],
)
def test_bad_recipes(recipe, tmp_path, old, new, message):
    edit(recipe, old, new)
    with pytest.raises(InputError, match=message):
        icl_lens.train(recipe, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_curriculum_keeps_the_variance_of_y():
    recipe = read_recipe("linear-d8")[1].changed(
        training={"batch_size": 4000}, model={"n_layers": 1}
    )
    prompts = Trainer(recipe, "name", torch.device("cpu")).batch()
    assert prompts.x[..., :2].all() and not prompts.x[..., 2:].any()
    assert prompts.y.var() == pytest.approx(8, rel=0.07)


@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8)])
def test_muon_orthogonalises(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices) - u @ vh, ord=2).max() < 0.35
    assert torch.linalg.matrix_norm(matrices - u @ vh, ord=2).min() > 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"junk"), "model.safetensors is damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is damaged"),
        (
            lambda f: edit(f / "config.json", '"d_model": 16', '"d_model": 8'),
            r"should be \[.*8.*got",
        ),
        (lambda f: edit(f / "config.json", '"n_layers": 1', '"n_layers": 2'), "'blocks.1.*missing"),
        (
            lambda f: edit(f / "config.json", '"format_version": 1', '"format_version": 9'),
            "Upgrade",
        ),
    ],
)
def test_damaged_checkpoints(recipe, tmp_path, damage, message):
    icl_lens.train(recipe, out=tmp_path / "run")
    damage(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        icl_lens.load(tmp_path / "run")


@pytest.mark.parametrize("name", cards())
def test_a_shipped_model_matches_its_recipe_and_its_card(name):
    model, card = icl_lens.load(name), cards()[name]
    recipe = read_recipe(RECIPES / f"{name}.toml")[1]
    assert (model.arch, model.task) == (recipe.model, recipe.task)
    assert card["training"]["steps"] == recipe.training.steps
    assert card["training"].get("start_from") == recipe.training.start_from
    last = f"(.*, )?mse at k = {model.n_points - 1}$"
    on_card = pd.DataFrame(row for row in card["quality"] if re.match(last, row["measure"]))
    # One prompt's spread follows from the card's interval. This sample's own would not do, since
    # it grows with any huge error. Four standard errors are at most 30%, if 1500 prompts allow.
    value, width = on_card["value"].mean(), (on_card["high"] - on_card["low"]).mean()
    spread = width / (2 * 1.96) * int(card["method"].split()[0]) ** 0.5
    prompts = icl_lens.sample(model, min(1500, round((4 * spread / (0.3 * value)) ** 2)), seed=7)
    answers = model.predict_queries(prompts.x[:, :-1], prompts.y[:, :-1], prompts.x[:, -1:])
    error = (answers - prompts.clean[:, -1:]).square().mean().item() / model.task.error_scale
    assert error == pytest.approx(value, abs=4 * spread / len(prompts) ** 0.5)


def measured(name):
    return {row["measure"]: row["value"] for row in cards()[name]["quality"]}


def test_the_models_of_twenty_dimensions_are_as_good_as_promised():
    assert measured("linear-d20")["mse at k = 40"] <= 0.01
    for sigma, right, wrong in [(0.1, "ridge:0.2", "ridge:5"), (0.5, "ridge:5", "ridge:0.2")]:
        own, mixed, on = measured(f"noisy-d20-{sigma}"), measured("noisy-d20-mixed"), f"σ = {sigma}"
        assert own[f"{on}, SPD to {right} at k = 40"] < own[f"{on}, SPD to {wrong} at k = 40"] / 4
        error = mixed[f"{on}, mse at k = 40"]
        assert error <= mixed[f"{on}, {right}'s mse at k = 40"] + 0.015
        assert error < mixed[f"{on}, {wrong}'s mse at k = 40"]
    assert measured("tree-d20")["mse at k = 100"] < 0.62


def test_fine_tuning_starts_from_the_parent_in_the_new_tasks_units(recipe, tmp_path):
    icl_lens.train(recipe, out=tmp_path / "parent")
    edit(recipe, 'kind = "linear"', 'kind = "noisy_linear"\nnoise = 0.1')
    edit(recipe, "steps = 40", 'steps = 10\nsnapshots = [0]\nstart_from = "parent"')
    icl_lens.train(recipe, out=tmp_path / "child")
    parent, first, last = (icl_lens.load(tmp_path / f) for f in ("parent", "child/step-0", "child"))
    prompts, scale = icl_lens.sample(parent, 8), 2**-0.5  # y's variance falls from d to 1
    expected = parent.predict(prompts.x, prompts.y) * scale
    torch.testing.assert_close(first.predict(prompts.x, prompts.y * scale), expected)
    assert last.fingerprint() != first.fingerprint()

    edit(recipe, 'start_from = "parent"', "")
    with pytest.raises(InputError, match=r"start_from was .*parent.* and is now None"):
        icl_lens.train(recipe, out=tmp_path / "child")
    edit(recipe, "steps = 10", 'steps = 10\nstart_from = "parent"')
    edit(recipe, "d_model = 16", "d_model = 8")
    with pytest.raises(InputError, match="d_model was 16 and is now 8"):
        icl_lens.train(recipe, out=tmp_path / "narrow")


def test_trees_deepen_with_the_curriculum(recipe):
    recipe.write_text(recipe.read_text() + "[curriculum]\nstart_depth = 1\nfraction = 0.5\n")
    with pytest.raises(InputError, match="start_depth is for trees"):
        read_recipe(recipe)
    edit(recipe, 'kind = "linear"\nn_dims = 2', 'kind = "tree"\ndepth = 3\nn_dims = 2')
    edit(recipe, "n_points = 5", "n_points = 50")
    trainer, n_leaves = Trainer(read_recipe(recipe)[1], "tree", torch.device("cpu")), []
    for trainer.step in (0, 10):
        n_leaves.append(max(len(y.unique()) for y in trainer.batch().y))
    assert n_leaves == [2, 4]


def test_settings_that_are_not_used_leave_a_sweeps_folders_where_they_were():
    folder = Trainee("quick", "quick", {}).folder(read_recipe("quick")[1], None, Path())
    assert folder.name == "quick-30011d7e"


def test_linear_d8_is_as_near_ols_as_promised():
    model = icl_lens.load("linear-d8")
    prompts = icl_lens.sample(model, 4000, seed=1)
    ols = icl_lens.reference("ols", model, prompts.x, prompts.y)
    spd = (model.predict(prompts.x, prompts.y) - ols).square().mean(0) / 8
    assert spd[1:].mean() <= 0.004 and spd[16] <= 0.001


def test_a_recipe_as_people_type_it(recipe):
    edit(recipe, "n_heads = 2", 'n_heads = 2\nlayout = "garg"\npositions = "sinusoidal"')
    clean, text = read_recipe(recipe), recipe.read_text()
    for word in ("linear", "garg", "sinusoidal"):
        text = text.replace(word, word.title())
    recipe.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_recipe(recipe) == clean
