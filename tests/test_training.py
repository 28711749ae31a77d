import json

import pytest
import torch

import icl_lens
from icl_lens import InputError
from icl_lens.models.catalogue import cards
from icl_lens.models.muon import orthogonalise
from icl_lens.models.recipe import RECIPES, read_recipe
from icl_lens.models.trainer import Trainer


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
    log = icl_lens.load_result("out/tiny").table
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
    prompts = icl_lens.sample(model, 1500, seed=7)
    errors = (model.predict(prompts.x, prompts.y) - prompts.clean)[
        :, -1
    ].square() / model.task.error_scale
    assert errors.mean() == pytest.approx(card["quality"][-1]["value"], rel=0.3, abs=2e-5), (
        json.dumps(card)
    )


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
