"""The task `gp`, against scikit-learn, and users' tasks that return their hidden values."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern

import icl_lens
from icl_lens import InputError
from icl_lens.models.training.recipe import read_recipe
from icl_lens.models.training.trainer import Trainer
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.kinds import described
from icl_lens.tasks.functions.linear import NoisyLinear
from icl_lens.tasks.references.named import algorithm

MIXED = {
    "kind": "gp",
    "n_dims": 2,
    "kernel": ["rbf", "matern12", "matern32"],
    "length": [0.5, 2.0],
    "amplitude": [0.5, 1.5],
    "noise": [0.05, 0.4],
}


def their_kernel(name, length, amplitude):
    shape = RBF(length) if name == "rbf" else Matern(length, nu=int(name[-2]) / 2)
    return ConstantKernel(amplitude**2) * shape


def their_posterior(kernels_and_noises, x, y, queries):
    fits = [
        GaussianProcessRegressor(kernel, alpha=noise**2, optimizer=None).fit(x, y)
        for kernel, noise in kernels_and_noises
    ]
    weights = softmax([fit.log_marginal_likelihood_value_ for fit in fits])
    means, spreads = np.transpose(
        [fit.predict(queries, return_std=True) for fit in fits], (1, 0, 2)
    )
    variances = spreads**2 + np.array([[fit.alpha] for fit in fits])
    return weights @ means, weights @ (variances + means**2) - (weights @ means) ** 2


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"kernel": [one], "length": [0.8], "amplitude": [1.3], "noise": [0.2]}
            for one in MIXED["kernel"]
        ),
        {},
    ],
)
def test_the_posterior_is_scikit_learns(changes):
    settings = MIXED | changes
    task = described(settings)
    prompts = task.sample(3, 11, seeded(0, "test"))
    asked = prompts.x[:, :8], prompts.y[:, :8], prompts.x[:, 8:]
    ours = task.bayes().distribution(*asked)
    every = product(*(settings[name] for name in ("kernel", "length", "amplitude", "noise")))
    prior = [(their_kernel(*one), noise) for *one, noise in every]
    for row in range(3):
        mean, variance = their_posterior(prior, *(part[row].double().numpy() for part in asked))
        np.testing.assert_allclose(ours.mean[row], mean, atol=1e-6)
        np.testing.assert_allclose(ours.variance[row], variance, atol=1e-6)
    assert torch.equal(task.bayes().answer(*asked), ours.mean)
    assert (algorithm("gp:0.1", task, 11).answer(*asked) - ours.mean).abs().max() > 0.05


def test_a_noisy_linear_task_has_the_posterior_of_its_kernel():
    task = NoisyLinear(n_dims=2, noise=(0.1, 0.6))
    prompts = task.sample(1, 7, seeded(0, "test"))
    asked = prompts.x[:, :5], prompts.y[:, :5], prompts.x[:, 5:]
    prior = [(ConstantKernel(0.5) * DotProduct(0), noise) for noise in task.noise]
    with np.errstate(divide="ignore"):
        mean, variance = their_posterior(prior, *(part[0].double().numpy() for part in asked))
    np.testing.assert_allclose(task.bayes().distribution(*asked).variance[0], variance, atol=1e-6)
    np.testing.assert_allclose(task.bayes().answer(*asked)[0], mean, atol=1e-6)


def test_each_prompt_is_drawn_from_the_process_that_it_names():
    task, x = described(MIXED), torch.tensor([[0.0, 0], [0.3, 0.4], [2, 0]])
    prompts = task.label(x.expand(60_000, -1, -1), seeded(0, "test"))
    drawn = prompts.latents
    for index, name in enumerate(["matern12", "matern32", "rbf"]):
        own = (drawn["kernel"] == index) & (drawn["length"] == 2) & (drawn["amplitude"] == 1.5)
        wanted = their_kernel(name, 2, 1.5)(x.numpy())
        np.testing.assert_allclose(prompts.clean[own].T.cov(), wanted, atol=0.13)


def test_the_targets(small):
    settings = MIXED | {"kernel": "matern32", "noise": 0.1}
    model = small(described(settings), layout="stacked")
    prompts = icl_lens.sample(model, 2)
    x, y = prompts.x[0].double().numpy(), prompts.y[0].double().numpy()
    length, amplitude = (float(prompts.latents[name][0]) for name in ("length", "amplitude"))

    def value(name, model=model):
        return icl_lens.target_values(name, model, prompts, 5)[0, ..., 0]

    gram = their_kernel("matern32", length, amplitude)(x[:5]) + 0.3 * np.eye(5)
    np.testing.assert_allclose(value("dual:0.3"), np.linalg.solve(gram, y[:5]), atol=1e-5)
    so_far = [np.linalg.solve(gram[:n, :n], y[:n])[-1] for n in range(1, 6)]
    np.testing.assert_allclose(value("dual:0.3", small(model.task)), so_far, atol=1e-5)
    assert value("length") == pytest.approx(np.log(length))
    prior = [(their_kernel("matern32", *one), 0.1) for one in product([0.5, 2], [0.5, 1.5])]
    assert value("variance") == pytest.approx(their_posterior(prior, x[:5], y[:5], x[5:6])[1][0])
    with pytest.raises(InputError, match="a task whose kernel differs between prompts"):
        value("kernel")


def test_the_smoother_is_a_weighted_mean():
    x, y = torch.tensor([[[0.0], [1.0]]]), torch.tensor([[1.0, 3.0]])
    answer = algorithm("smoother:0.5", described({"kind": "gp", "n_dims": 1}), 3).answer(x, y, x)
    assert answer[0, 0] == pytest.approx((1 + 3 * np.exp(-2)) / (1 + np.exp(-2)))


def test_repeated_points_without_noise_get_the_right_answer():
    task, x = described({"kind": "gp", "n_dims": 1}), torch.tensor([[[0.0], [0], [0], [1]]])
    drawn = task.label(x, seeded(0, "test"))
    assert drawn.y[0, :3].std() < 1e-4
    answers = task.bayes().answer(x, torch.tensor([[1.0, 2, 6, -1]]), x[:, 2:])
    assert answers[0].tolist() == pytest.approx([3, -1], abs=1e-4)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"kind": "gp", "kernel": "periodic"}, "kernel.*'rbf', 'matern12' or 'matern32'.*periodic"),
        ({"kind": "gp", "length": [1, 0]}, "length: Input should be greater than 0"),
        ({"kind": "gp", "lenght": 1}, "unknown key 'task.lenght'.*length"),
        ({"kind": "gp", "length": list(range(1, 1002))}, "1,001 processes"),
        ({"length": 1}, "'task.kind' is missing"),
        ("gpp", "Unknown task 'gpp'"),
    ],
)
def test_a_bad_task_is_refused(small, task, message):
    with pytest.raises(InputError, match=message):
        icl_lens.load(small(), task=task)


def test_a_task_by_name_keeps_the_models_inputs(small):
    model = icl_lens.load(icl_lens.load(small(), inputs="uniform"), task="GP")
    assert (model.task.kind, model.task.inputs) == ("gp", "uniform")
    with pytest.raises(InputError, match="needs a length above 0"):
        icl_lens.compare(model, to="gp:0")


def test_several_queries_train_as_each_would_alone():
    recipe = read_recipe("gp-d3")[1].changed(model={"n_layers": 2}, training={"batch_size": 4})
    trainer = Trainer(recipe, "gp", torch.device("cpu"))
    for _ in range(3):
        trainer.advance(trainer.batch())
    prompts, model = trainer.batch(), trainer.model
    x, y, queries = prompts.x[:, :-12], prompts.y[:, :-12], prompts.x[:, -12:]
    alone = icl_lens.Model.answer(model, x, y, queries)
    error = (alone - prompts.clean[:, -12:]).square().mean()
    assert trainer.advance(prompts) == pytest.approx(float(error), rel=1e-4)
    with pytest.raises(InputError, match="n_queries is for a model that is not causal"):
        recipe.changed(model={"layout": "interleaved"})


def waves(x, generator):
    rate = 0.5 + torch.rand(len(x), generator=generator)
    clean = torch.sin(rate[:, None] * x[..., 0])
    return clean + torch.randn(clean.shape, generator=generator), {"Rate": rate, "clean": clean}


def test_a_users_task_returns_hidden_values_and_clean_labels(small):
    model = icl_lens.load(small(), task=waves)
    prompts = icl_lens.sample(model, 500)
    rate = icl_lens.target_values("rate", model, prompts, 3)
    assert torch.allclose(prompts.clean, torch.sin(rate * prompts.x[..., 0]))
    assert (prompts.y - prompts.clean).std() == pytest.approx(1, abs=0.05)
    assert model.task.default_targets[0] == "rate" and not model.task.hyperparameters
    result = icl_lens.compare(model, to="zero", k=3, n_prompts=200)
    assert result.table.query("predictor == 'zero'")["value"].item() < 0.6
    assert "as they are given" not in result.methods


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        ([1], "y and a dict of hidden values, got y and list"),
        ({"a b": 1}, "hidden value called 'a b'"),
        ({"size": 1.0}, r"for its hidden value size' must return an array of shape \[2\]"),
        ({"clean": torch.zeros(2)}, r"hidden value clean' must return \[2, 7\]"),
    ],
)
def test_bad_hidden_values_are_refused(small, hidden, message):
    with pytest.raises(InputError, match=message):
        icl_lens.sample(icl_lens.load(small(), task=lambda x, generator: (x[..., 0], hidden)), 2)
