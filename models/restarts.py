"""Running a model again from the middle of a pass. Any model can, by hooking a whole pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.models.hooks import overwrite
from icl_lens.models.inputs import with_query

if TYPE_CHECKING:
    from icl_lens.models.interface import Model

Resid = Float[Tensor, "batch position d_model"]
A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Pass:
    """A recorded forward pass, which `Restarts.rerun` can patch."""

    x: Tensor
    y: Tensor
    resid: list[Resid]
    """One entry a layer, from layer 0."""
    answer: Float[Tensor, " batch"]
    """The prediction for the last point."""
    key_values: Sequence[tuple[Tensor, Tensor]] = ()

    def __getitem__(self, rows: Tensor) -> "Pass":
        resid, cached = (
            [r[rows] for r in self.resid],
            [(k[rows], v[rows]) for k, v in self.key_values],
        )
        return Pass(self.x[rows], self.y[rows], resid, self.answer[rows], cached)


class Restarts:
    """Reads and patches layers by running whole passes. A subclass gives the same, but faster."""

    def __init__(self, model: "Model") -> None:
        self.model = model

    def each(self, work: Callable[[A], B], items: Sequence[A]) -> list[B]:
        """Returns `work` of each item, such as a slice of prompts, where `work` runs the model.

        These passes attach hooks, so they take turns. A subclass may run them side by side.
        """
        return list(map(work, items))

    def residuals(
        self, x: Tensor, y: Tensor, layers: Sequence[int], known: tuple[int, Resid] | None = None
    ) -> list[Resid]:
        """Returns the stream at `layers`. `known`, an earlier layer's stream, may save work."""
        return self.watched(x, y, layers)[0]

    def record(self, x: Tensor, y: Tensor) -> Pass:
        x, y = self.model.checked(x, y)
        resid, answers = self.watched(x, y, range(self.model.n_layers + 1))
        return Pass(x, y, resid, answers[:, -1])

    def watched(
        self, x: Tensor, y: Tensor, layers: Sequence[int], known: tuple[int, Resid] | None = None
    ) -> tuple[list[Resid], Tensor]:
        """Like `residuals`, but also returns the answers of the same pass."""
        names = [self.model.layer_hooks[layer] for layer in layers]
        found: dict[str, Tensor] = {}

        def keep(resid: Tensor, hook: Any) -> None:
            found[hook.name] = resid.clone()

        with self.model.hooks(fwd_hooks=[(name, keep) for name in names]):
            answers = self.model(x, y)
        return [found[name] for name in names], answers

    def rerun(
        self, run: Pass, layer: int, position: int, values: Float[Tensor, "variant batch d_model"]
    ) -> Float[Tensor, "variant batch"]:
        """Returns `run`'s answer, had one layer and position held each of `values`."""
        model, answers = self.model, []
        for value in values:
            with model.hooks(fwd_hooks=[(model.layer_hooks[layer], overwrite(position, value))]):
                answers.append(model(run.x, run.y)[:, -1])
        return torch.stack(answers)

    def resume(
        self, x: Tensor, y: Tensor, layer: int, resid: Resid
    ) -> Float[Tensor, "batch point"]:
        """Returns one pass's answers, had the stream at `layer` been `resid`."""

        def replace(old: Tensor, hook: Any) -> Tensor:
            new, n = old.clone(), min(old.shape[1], resid.shape[1])  # the positions that both have
            new[:, :n] = resid[:, :n].reshape(old[:, :n].shape)
            return new

        with self.model.hooks(fwd_hooks=[(self.model.layer_hooks[layer], replace)]):
            answers: Tensor = self.model(x, y)
        return answers

    def at_queries(
        self, x: Tensor, y: Tensor, queries: Tensor
    ) -> Float[Tensor, "layer batch query d_model"]:
        """Returns every layer's stream at each query's token, asked alone after the context."""
        position, layers = self.model.token_map(x.shape[1]).query, range(self.model.n_layers + 1)
        streams = (self.residuals(*with_query(x, y, query), layers) for query in queries.unbind(1))
        return torch.stack([torch.stack([r[:, position] for r in s]) for s in streams], dim=2)
