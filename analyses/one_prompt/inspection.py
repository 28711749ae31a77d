"""Looking inside, and interfering with, a model on one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.behaviour.answers import Sizes, usual_sizes
from icl_lens.errors import InputError
from icl_lens.models.heads import components
from icl_lens.models.hooks import Hook
from icl_lens.models.inputs import chunks, drawn_length
from icl_lens.models.interface import Model
from icl_lens.probes.sources.activations import layer_stream
from icl_lens.probes.targets.named import target
from icl_lens.seeds import seeded
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.task import Task

N_MANY, N_FOR_MEANS = 1200, 256
MANY_SEED = 1_000_000
"""The seed of the many prompts behind a PCA, a mean or a subspace."""


def draw(
    model: Model, n_prompts: int, noise: float | None, seed: int, k: int | None = None
) -> Prompts:
    """Returns prompts of k examples; by default, as many as the model takes."""
    k = model.n_points - 1 if k is None else k
    task, n_points = model.task.with_noise(noise), drawn_length(model.n_points, k)
    return task.sample(n_prompts, n_points, seeded(seed, "sample")).prefix(k)


def longest_shown(model: Model) -> int:
    """Returns the most examples that are looked at one by one."""
    return drawn_length(model.n_points, 0) - 1


def relabel(task: Task, x: Tensor, seed: int) -> Prompts:
    return task.label(x.float().cpu(), seeded(seed, "relabel"))


def answers_along(
    model: Model, prompt: Prompts, hooks: Sequence[Hook] = ()
) -> Float[Tensor, " point"]:
    """Returns the answer at every point. With hooks, an encoder answers only the last point, and
    the others are NaN."""
    if not hooks:
        return model.predict(prompt.x, prompt.y)[0]
    answers = model.run_with_hooks(prompt.x, prompt.y, fwd_hooks=list(hooks))[0]
    return torch.nn.functional.pad(answers, (prompt.k + 1 - len(answers), 0), value=torch.nan)


def answers_by_layer(
    model: Model, prompt: Prompts, k: int, hooks: Sequence[Hook] = ()
) -> Float[Tensor, " layer"]:
    """Returns the model's own read-out of each layer, after k examples."""
    if model.is_costly or not model.has_one_width:
        reason = "takes a slow pass for each" if model.is_costly else "cannot read other widths"
        raise InputError(f"Layers are not read out one by one, since {model.name} {reason}.")
    if model.fewest_examples > max(k, 1):
        raise InputError(f"{model.name} has no answer from {k} examples to read out.")
    query, asked = model.token_map(k).query, prompt.prefix(k)
    run = model.restarts.record(*model.checked(asked.x, asked.y))
    with model.hooks(fwd_hooks=list(hooks)):
        streams = model.restarts.record(run.x, run.y).resid if hooks else run.resid
    tokens = torch.stack([resid[:, query] for resid in streams])
    return model.restarts.rerun(run, model.n_layers, query, tokens)[:, 0]


@dataclass(frozen=True)
class Plane:
    """The first two principal axes of one token's stream, over many prompts. Each points along its
    largest entry."""

    mean: Float[Tensor, " d_model"]
    axes: Float[Tensor, "2 d_model"]
    shares: Float[Tensor, " 2"]

    def __call__(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        return (resid.to(self.mean) - self.mean) @ self.axes.T


class Population:
    """A model on many prompts, with caches of what was last computed from them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._streams = lru_cache(maxsize=3)(self._stream)
        self.values = lru_cache(maxsize=16)(self._values)
        self.plane = lru_cache(maxsize=16)(self._plane)
        self.mean = lru_cache(maxsize=32)(self._mean)

    @cached_property
    def prompts(self) -> Prompts:
        if self.model.is_costly:
            name = self.model.name
            raise InputError(f"It needs {N_MANY} prompts, and {name} is too slow for that.")
        drawn = draw(self.model, N_MANY, None, MANY_SEED, longest_shown(self.model))
        return drawn.to(self.model.device)

    @cached_property
    def usual_sizes(self) -> Sizes:
        return usual_sizes(self.model)

    @cached_property
    def step_size(self) -> float:
        return self.model.task.step_size(self.model.n_points - 1)

    def resid(self, layer: int, k: int, position: int) -> Float[Tensor, "batch d_model"]:
        k = longest_shown(self.model) if self.model.layout.is_causal else k  # one pass serves all k
        return self._streams(layer, k)[:, position]

    def _stream(self, layer: int, k: int) -> Float[Tensor, "batch position d_model"]:
        [(_, resid)] = layer_stream(self.model, self.prompts.prefix(k), [layer])
        return resid[:]

    def _values(self, name: str, k: int) -> Float[Tensor, "batch output"]:
        return target(name, self.model.task, self.model.n_points)(self.prompts, k)

    def _plane(self, layer: int, k: int, position: int) -> Plane:
        resid = self.resid(layer, k, position)
        _, sizes, axes = torch.linalg.svd(resid - resid.mean(0), full_matrices=False)
        shares = sizes.square() / sizes.square().sum().clamp(min=1e-30)
        signs = axes[:2].gather(1, axes[:2].abs().argmax(1, keepdim=True)).sign()
        return Plane(resid.mean(0), axes[:2] * signs, shares[:2])

    def _mean(self, hook: str, k: int) -> Tensor:
        some = self.prompts[:N_FOR_MEANS].prefix(k)
        passes = (some[rows] for rows in chunks(len(some), self.model.layout.length(k + 1)))
        caches = (self.model.run_with_cache(p.x, p.y, names_filter=hook)[1] for p in passes)
        return torch.stack([cache[hook].sum(0) for cache in caches]).sum(0) / len(some)


def ablations(many: Population, names: Sequence[str], k: int) -> list[Hook]:
    chosen = [component for component in components(many.model) if component.name in names]
    return [one.replaced_by(many.mean(one.hook, k)) for one in chosen]


def token_of(model: Model, prompt: Prompts, layer: int, position: int) -> Tensor:
    return model.restarts.residuals(*model.checked(prompt.x, prompt.y), [layer])[0][:, position]
