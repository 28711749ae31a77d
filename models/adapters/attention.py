"""Listening for torch's attention functions while a user's net runs."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Asked:
    """The arguments of one call of `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def output(self) -> Tensor:
        """Returns what torch would."""
        return F.scaled_dot_product_attention(**vars(self))

    def for_each_head(self, shared: Tensor) -> Tensor:
        """Returns keys or values with the query's leading axes, where heads share them."""
        if self.enable_gqa:
            shared = shared.repeat_interleave(self.query.shape[-3] // shared.shape[-3], dim=-3)
        return shared.expand(*self.query.shape[:-2], -1, -1)

    def scores(self) -> Tensor:
        """Returns the scores, in float32 at least, with −∞ where a token may not look."""
        kind = torch.promote_types(self.query.dtype, torch.float32)
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = self.query.to(kind) @ self.for_each_head(self.key).to(kind).mT * scale
        if self.is_causal:
            is_later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            scores = scores.masked_fill(is_later, -math.inf)
        if (mask := self.attn_mask) is None:
            return scores
        return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


Attend = Callable[[Asked], Tensor]


class Listening(TorchFunctionMode):
    """Has `attend` answer every attention of this thread, in place of torch."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = lambda *arguments, **named: attend(Asked(*arguments, **named))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.multi_head_attention_forward:
            return self._multi_head(inspect.signature(func).bind(*args, **kwargs or {}).arguments)
        function = self.attend if func is F.scaled_dot_product_attention else func
        return function(*args, **kwargs or {})

    def _multi_head(self, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """A mode does not see the calls inside a function that it handles. So this runs a copy of
        torch's function, in which the name of the inner attention stands for ours."""
        theirs = F.multi_head_attention_forward
        names = {"scaled_dot_product_attention": self.attend, "has_torch_function": lambda _: False}
        ours = FunctionType(theirs.__code__, theirs.__globals__ | names, None, theirs.__defaults__)
        output, _ = ours(**given | {"need_weights": False})
        return output, theirs(**given)[1] if given.get("need_weights", True) else None
