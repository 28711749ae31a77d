"""The three ways in which a user's net may take a prompt."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from icl_lens.errors import InputError
from icl_lens.tasks.layouts import Layout

INPUT = "input"
"""The name by which `layers` can refer to the matrix that a net of one argument is given."""

Read = Callable[[Any], Any]


@dataclass(frozen=True)
class Calling:
    """A causal net takes (x, y). Any other takes (x, y, query), or its tokens as one matrix."""

    layout: Layout
    takes_matrix: bool = False
    read: Read | None = None
    """The user's function that takes the answers out of the net's output, if one was given."""
    entry: nn.Module = field(default_factory=nn.Identity)
    """The matrix passes through it, so that it can be hooked like a layer."""

    @staticmethod
    def of(net: nn.Module, layout: Layout, read: Read | None) -> "Calling":
        try:
            parameters = list(inspect.signature(net.forward).parameters.values())
        except ValueError:  # TorchScript's has none
            parameters = []
        needed = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        is_one = len(needed) == 1 and needed[0].kind is not needed[0].VAR_POSITIONAL
        calling = Calling(layout, is_one and not layout.is_causal, read)
        calling._check(type(net).__name__, parameters)
        return calling

    def _check(self, name: str, parameters: Sequence[inspect.Parameter]) -> None:
        """Refuses a net that would take our argument for a mask, or needs one that we lack."""
        given = ["x", "y"] if self.layout.is_causal else ["x", "y", "query"]
        given = ["tokens"] if self.takes_matrix else given
        for index, p in enumerate(parameters):
            is_given = index < len(given) and p.kind is not p.KEYWORD_ONLY
            is_needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            is_mask = "mask" in p.name.lower().split("_")
            if is_mask if is_given else is_needed:
                may_be_query = self.layout.is_causal and index == 2 and not is_mask
                raise InputError(
                    f"{name} is called as net({', '.join(given)}), which gives it no '{p.name}'. "
                    f"Wrap a module whose forward takes only those, and makes '{p.name}' itself."
                    + (" A net of x, y and a query needs causal=False." if may_be_query else "")
                )

    def __call__(self, net: nn.Module, x: Tensor, y: Tensor) -> Any:
        """Any points of x that have no label are queries, which share that context."""
        if (k := y.shape[1]) < x.shape[1]:
            output = net(x[:, :k], y, x[:, k:])
        elif self.takes_matrix:
            output = net(self.entry(self.layout.tokens(x, y)))
        else:
            output = net(x, y) if self.layout.is_causal else net(x[:, :-1], y[:, :-1], x[:, -1])
        return output if self.read is None else self.read(output)

    def matrix_shape(self, x: Tensor) -> tuple[int, ...]:
        batch, n, d = x.shape
        return batch, self.layout.length(n), self.layout.width(d)

    def described(self, x: Tensor) -> str:
        batch, n, d = x.shape
        if self.takes_matrix:
            return f"one matrix {list(self.matrix_shape(x))}"
        if self.layout.is_causal:
            return f"x {[batch, n, d]} and y (a net of x, y and a query needs causal=False)"
        return f"x {[batch, n - 1, d]}, y and a query, as causal=False means"

    def answer_shape(self, y: Tensor) -> tuple[int, ...]:
        return tuple(y.shape if self.layout.is_causal else y.shape[:1])

    def wanted(self, y: Tensor) -> str:
        axes = "[batch, points]" if self.layout.is_causal else "[batch]"
        return f"{axes} = {list(self.answer_shape(y))}"
