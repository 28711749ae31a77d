"""The one interface that every analysis sees, whatever kind of model is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.errors import InputError, in_range
from icl_lens.models import inputs
from icl_lens.models.heads import Heads
from icl_lens.models.hooks import Hooked
from icl_lens.models.inputs import TRIAL_POINTS, Array, last_answer, with_query
from icl_lens.models.restarts import Restarts
from icl_lens.seeds import seeded
from icl_lens.storage.journal import digest
from icl_lens.tasks.forecast import Forecast
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.task import Task
from icl_lens.tasks.tokens import TokenMap


class Model(Hooked, ABC):
    """An in-context learner with a residual stream at layers 0 … `n_layers`.

    A subclass defines `untrained`, and either `answer` or `compute`, with which a causal model
    answers every prefix in one pass. It may also offer `heads`, and faster `restarts`.
    """

    d_model: int
    layer_hooks: list[str]
    """The hook point that carries each layer's residual stream."""
    d_cell = 0
    """If not 0, the stream begins with one cell of this width for each coordinate of x."""
    has_one_width = True
    """Whether all layers are equally wide. Narrower ones are padded, and cannot replace others."""
    is_costly = False
    """Whether a pass is so slow that analyses say what they will cost before they start."""
    has_distribution = False
    """Whether it answers with a distribution. It then defines `distribution`."""
    attention_left_out = 0
    """How many of its blocks' calls of attention are not among its `heads`."""
    fewest_examples = 1
    """The shortest context that it can answer. The default values of k leave out shorter ones."""
    loaded_by: str | None = None
    """The arguments of `load` that give this model again, as Python."""

    def __init__(self, name: str, task: Task, layout: Layout, n_points: int) -> None:
        super().__init__()
        if type(self).answer is Model.answer and type(self).compute is Model.compute:
            raise TypeError(f"{type(self).__name__} must define `answer` or `compute`.")
        self.name: str = name
        self.task, self.layout, self.n_points = task, layout, n_points
        self.notes: list[str] = []
        """Warnings about this model, which every result repeats."""
        self._like: Tensor
        self.register_buffer("_like", torch.zeros(0), persistent=False)

    def answer(self, x: Tensor, y: Tensor, queries: Tensor) -> Float[Tensor, "batch query"]:
        """Returns the answer to each query, asked alone after the context. Input is not checked."""
        answers = [last_answer(self, *with_query(x, y, query)) for query in queries.unbind(1)]
        return torch.stack(answers, dim=1)

    def compute(self, x: Tensor, y: Tensor) -> Float[Tensor, "batch point"]:
        """Returns what one pass answers: each point, from the examples before it, or only the last
        if the model is not causal. Input is not checked."""
        ks = range(x.shape[1])[0 if self.layout.is_causal else -1 :]
        answers = [self.answer(x[:, :k], y[:, :k], x[:, k : k + 1]) for k in ks]
        return torch.cat(answers, dim=1)

    def distribution(self, x: Tensor, y: Tensor) -> Any:
        """Like `compute`, but returns the distribution whose mean that is."""
        raise InputError(f"{self.name} answers with a number, and not with a distribution.")

    @property
    def shares_context(self) -> bool:
        """Whether `answer` runs the context only once for all of its queries."""
        return type(self).answer is not Model.answer

    @abstractmethod
    def untrained(self, seed: int) -> Self:
        """Returns a twin: the same architecture, with random weights."""

    def token_map(self, k: int) -> TokenMap:
        return self.layout.token_map(k)

    @property
    def heads(self) -> Heads | None:
        """Its attention heads and MLPs, if it exposes them."""
        return None

    @property
    def restarts(self) -> Restarts:
        return Restarts(self)

    @property
    def n_layers(self) -> int:
        return len(self.layer_hooks) - 1

    @property
    def n_dims(self) -> int:
        return self.task.n_dims

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    def checked(self, x: Array, y: Array) -> tuple[Tensor, Tensor]:
        return inputs.checked(self, x, y)

    def as_tokens(self, x: Array, y: Array) -> Float[Tensor, "batch point dim_and_y position"]:
        """Returns x and y as one tensor, for TransformerLens's helpers that take `tokens`.

        They count positions along its last axis, over which it only repeats.
        """
        x, y = self.checked(x, y)
        [resid] = self.restarts.residuals(x[:1], y[:1], [0])
        return torch.cat([x, y[..., None]], dim=-1)[..., None].expand(-1, -1, -1, resid.shape[1])

    @property
    def cfg(self) -> SimpleNamespace:
        """What TransformerLens's cache and helpers ask of any model."""
        n_heads = len(self.heads.of_block(0)) if self.heads else 0
        sizes = {"n_layers": self.n_layers, "d_model": self.d_model, "n_heads": n_heads}
        return SimpleNamespace(**sizes, n_key_value_heads=None, device=self.device)

    def fingerprint(self) -> str:
        """Returns the SHA-256 of the weights, which ties probes and results to this model."""
        return digest(*(part for item in sorted(self.state_dict().items()) for part in item))

    def identity(self) -> str:
        """Returns a hash of all that results depend on: the weights, task, device and hooks."""
        described = self.task.model_dump_json(), self.task.code_digest, self.layout, self.n_points
        attached = digest_of_outputs(self) if self.has_hooks() else ""
        return digest(self.fingerprint(), *described, self.device.type, self.dtype, attached)

    def forward(self, x: Array, y: Array) -> Float[Tensor, "batch point"]:
        return self.compute(*self.checked(x, y))

    @torch.no_grad()
    def predict(self, x: Array, y: Array) -> Float[Tensor, "batch point"]:
        """Answers x [batch, n, d] and y [batch, n] at every point. Column k has seen k examples.

        The last label may be NaN, since no answer sees it. A column is NaN if the model has no
        answer from so few examples.
        """
        x, y = self.checked(x, inputs.with_last_label(self, y))
        if not self.layout.is_causal:
            return torch.stack([self._column(x, y, k) for k in range(x.shape[1])], dim=1)
        return inputs.in_passes(self, x, y)

    def _column(self, x: Tensor, y: Tensor, k: int) -> Float[Tensor, " batch"]:
        try:
            return last_answer(self, x[:, : k + 1], y[:, : k + 1])
        except InputError:
            if not 0 < k < self.fewest_examples:
                raise
            return torch.full_like(y[:, k], torch.nan)

    @torch.no_grad()
    def forecast(self, x: Array, y: Array) -> Forecast:
        """Returns the `mean` and `variance` that it predicts for each prompt's last label, which it
        does not see, and that label's `log_density` and `quantile` in the prediction."""
        x, y = self.checked(x, y)
        labels = y if self.layout.is_causal else y[:, -1:]
        passes = inputs.chunks(len(x), self.layout.length(x.shape[1]))

        def scored(rows: slice) -> Forecast:
            return Forecast.of(self.distribution(x[rows], y[rows]), labels[rows], self.name)

        each = [slice(None)] if self.has_hooks() else passes  # a hook expects the whole batch
        return Forecast.joined(self.restarts.each(scored, each))

    def checked_ks(self, ks: Iterable[int], longest: int) -> list[int]:
        """Returns `ks` in order, once each is a context up to `longest` that it can answer."""
        ks = in_range("k", ks, 1, longest)
        if ks[0] < self.fewest_examples:
            raise InputError(
                f"k = {ks[0]} is too few: {self.name} needs at least {self.fewest_examples} "
                "examples to answer."
            )
        return ks

    @torch.no_grad()
    def predict_queries(self, x: Array, y: Array, queries: Array) -> Float[Tensor, "batch query"]:
        """Returns answers to queries [batch, m, d], each asked alone after the context x, y."""
        return self.answer(*inputs.checked_queries(self, x, y, queries))


@torch.no_grad()
def digest_of_outputs(model: Model) -> str:
    """Returns a hash of what the model computes on a few fixed prompts."""
    generator, n = seeded(0, "identity"), min(model.n_points, TRIAL_POINTS)
    x = torch.randn(2, n, model.n_dims, generator=generator)
    y = torch.randn(2, n, generator=generator)
    return digest(model.predict(x, y), *model.restarts.residuals(x, y, range(model.n_layers + 1)))
