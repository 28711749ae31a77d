"""Looking inside, and interfering with, a model on one prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.models.components import components
from icl_lens.models.interface import Model, overwrite
from icl_lens.probes.activations import layer_stream
from icl_lens.probes.intervals import Scorer
from icl_lens.probes.subspace import decoder
from icl_lens.probes.targets import target
from icl_lens.tasks.functions import Task
from icl_lens.tasks.prompts import Prompts, stream

Hook = tuple[str, Callable[..., Tensor]]

N_MANY, N_FOR_FITTING, N_FOR_MEANS = 1200, 1000, 256
MANY_SEED = 1_000_000
"""Of the many prompts behind a PCA, a mean or a subspace."""


def draw(model: Model, n_prompts: int, noise: float | None, seed: int) -> Prompts:
    return model.task.with_noise(noise).sample(n_prompts, model.n_points, stream(seed, "sample"))


def relabel(task: Task, x: Tensor, seed: int) -> Prompts:
    return task.label(x.float().cpu(), stream(seed, "relabel"))


@dataclass(frozen=True)
class Trace:
    predictions: Float[Tensor, " point"]
    by_layer: Float[Tensor, " layer"]
    """The model's own read-out of each layer, at one query."""


def trace(model: Model, prompt: Prompts, k: int, hooks: Sequence[Hook] = ()) -> Trace:
    query = model.layout.query(k)
    with model.hooks(fwd_hooks=list(hooks)):
        predictions, cache = model.run_with_cache(
            prompt.x, prompt.y, names_filter=model.layer_hooks
        )
    run = model.record(*model.checked(prompt.x[:, : k + 1], prompt.y[:, : k + 1]))
    tokens = torch.stack([cache[name][:, query] for name in model.layer_hooks])
    return Trace(predictions[0], model.rerun(run, model.n_layers, query, tokens)[:, 0])


@lru_cache(maxsize=4)
def many(model: Model) -> Prompts:
    return draw(model, N_MANY, None, MANY_SEED).to(model.device)


@lru_cache(maxsize=3)
def many_streams(model: Model, layer: int) -> Float[Tensor, "batch position d_model"]:
    [(_, resid)] = layer_stream(model, many(model), [layer])
    return resid[:]


@lru_cache(maxsize=16)
def many_values(model: Model, name: str, k: int) -> Float[Tensor, "batch output"]:
    return target(name, model.task, model.n_points)(many(model), k)


@dataclass(frozen=True)
class Plane:
    """The first two principal axes of one token's stream, over many prompts."""

    mean: Float[Tensor, " d_model"]
    axes: Float[Tensor, "2 d_model"]
    shares: Float[Tensor, " 2"]

    def __call__(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        return (resid.to(self.mean) - self.mean) @ self.axes.T


@lru_cache(maxsize=16)
def principal_plane(model: Model, layer: int, position: int) -> Plane:
    resid = many_streams(model, layer)[:, position]
    _, sizes, axes = torch.linalg.svd(resid - resid.mean(0), full_matrices=False)
    shares = sizes.square() / sizes.square().sum().clamp(min=1e-30)
    return Plane(resid.mean(0), axes[:2], shares[:2])


@lru_cache(maxsize=32)
def _mean(model: Model, hook: str) -> Tensor:
    some = many(model)[:N_FOR_MEANS]
    return model.run_with_cache(some.x, some.y, names_filter=hook)[1][hook].mean(0)


def ablations(model: Model, names: Sequence[str], n_points: int) -> list[Hook]:
    length = n_points * model.layout.stride
    chosen = [component for component in components(model) if component.name in names]
    return [one.replaced_by(_mean(model, one.hook)[:length]) for one in chosen]


def patch(model: Model, donor: Prompts, layer: int, position: int) -> Hook:
    [resid] = model.residuals(*model.checked(donor.x, donor.y), [layer])
    return model.layer_hooks[layer], overwrite(position, resid[:, position])


def write(
    model: Model, prompt: Prompts, layer: int, position: int, truth: Tensor, wanted: Tensor
) -> tuple[Hook, float]:
    """The smallest change to one token that makes its probe decode `wanted`, and the probe's R².

    `truth` is the target's value on `many(model)`.
    """
    resid, truth = many_streams(model, layer)[:, position].double(), truth.double()
    fit, test = slice(0, N_FOR_FITTING), slice(N_FOR_FITTING, None)
    weight = decoder(resid[fit], truth[fit])
    bias = truth[fit].mean(0) - resid[fit].mean(0) @ weight
    [score] = Scorer(truth[test])((resid[test] @ weight + bias)[None])
    own = model.residuals(*model.checked(prompt.x, prompt.y), [layer])[0][:, position].double()
    changed = own + (wanted.to(own) - own @ weight - bias) @ torch.linalg.pinv(weight, rtol=1e-6)
    return (model.layer_hooks[layer], overwrite(position, changed)), score["r2"]
