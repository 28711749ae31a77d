"""What a probe tries to decode: a vector computed from a prompt's first k examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.stats.precision import narrowed
from icl_lens.tasks.prompts import Prompts, in_chunks
from icl_lens.tasks.tokens import TokenMap

Kind = Literal["w_like", "x_like", "y_like"]
KINDS: tuple[Kind, ...] = ("w_like", "x_like", "y_like")

N_FOR_REACH = 256


@dataclass(frozen=True)
class Reach:
    """How many of a prompt's first inputs and first labels a target depends on."""

    n_inputs: int
    n_labels: int

    def first_position(self, tokens: TokenMap) -> int:
        """Returns the first token that can see them all."""
        see_inputs = (token for token in tokens.tokens if token.n_inputs >= self.n_inputs)
        return next(token.position for token in see_inputs if token.n_labels >= self.n_labels)


@dataclass(frozen=True)
class Target:
    """A quantity to decode, and all that the analyses need to know of it."""

    name: str
    of_context: Callable[[Prompts], Tensor]
    symmetry: Kind | None = None
    """Whether it rotates with x (`x_like`), changes sign with y (`y_like`), or both (`w_like`)."""
    scope: Literal["prompt", "token"] = "prompt"
    """Whether it has one value for a context, or one for each point."""
    is_undeclared: bool = False
    """Whether it is a user's function that does not say which scope it has."""
    is_weights: bool = False
    """Whether it estimates w. Xᵀy alone explains much of such a target, which sets a floor."""
    is_latent: bool = False
    """Whether it is a hidden value of the task, which cannot be computed from x and y."""
    is_logarithm: bool = False
    """Whether its values are the logarithm of what its name says."""
    settles_answer: bool = True
    """Whether we know that a model which uses it, given another prompt's value, moves toward that
    prompt's answer. If not, a swap that expects such a move and fails has tested nothing."""
    sees_query: bool = False
    """Whether it depends on the query too. Its context then ends in that point, with a label that
    it must not read."""
    undefined: Mapping[int, str] = field(default_factory=dict)
    """For each k at which its variance is zero or infinite, the message that refuses that k."""
    erratic: Sequence[int] = ()
    """Values of k at which rare prompts may dominate it. The default k avoid them."""
    code_digest: str = ""

    def __call__(self, prompts: Prompts, k: int) -> Float[Tensor, "batch *point output"]:
        """Returns its value after k examples, or for the token scope its value at each of them."""
        context = prompts.prefix(k if self.sees_query else k - 1)
        parts = [self.of_context(context[rows]) for rows in in_chunks(slice(0, len(context)), 4096)]
        values = narrowed(torch.cat(parts).reshape(len(prompts), -1))
        return values.unflatten(1, (k, -1)) if self.scope == "token" else values

    def reach(self, prompts: Prompts, k: int) -> Reach:
        """Finds which inputs and labels it depends on, by exchanging them between `prompts`."""
        if self.is_latent or self.sees_query:
            return Reach(k + self.sees_query, k)
        context = prompts[:N_FOR_REACH].prefix(k - 1)
        values = self.of_context(context)

        def needed(part: str) -> int:
            own = getattr(context, part)
            for n in range(k, 0, -1):
                changed: Any = torch.cat([own[:, : n - 1], own[:, n - 1 :].roll(1, dims=0)], dim=1)
                if not torch.equal(self.of_context(replace(context, **{part: changed})), values):
                    return n
            return 0

        return Reach(needed("x"), needed("y"))
