"""One pass through a user's net, which leaves the net and the process as they were."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from icl_lens.models.adapters.attention import Attend, Listening
from icl_lens.models.adapters.calling import INPUT, Calling
from icl_lens.models.adapters.randomness import Borrowed
from icl_lens.models.adapters.shells import plainly, submodules
from icl_lens.models.adapters.shortcuts import without_shortcuts
from icl_lens.torch_state import creating
from icl_lens.user_code import blaming

Tap = Callable[[Any], Any]
"""Given a submodule's output, returns the output to go on with, or None to keep it."""

_ONE_AT_A_TIME = RLock()
"""A pass changes switches and generators that all threads share."""


@dataclass(frozen=True)
class Net:
    """A user's module, and how it is called."""

    module: nn.Module
    name: str
    default: torch.dtype
    """The default dtype that its code was written for."""
    calling: Calling
    is_random: bool = False
    """Whether it seeds or draws from a global generator, which must then be put back."""

    def submodules(self) -> dict[str, nn.Module]:
        entry = {INPUT: self.calling.entry} if self.calling.takes_matrix else {}
        return entry | submodules(self.module)

    @property
    def like(self) -> Tensor:
        """A tensor with the type and the device of its weights."""
        weights = (t for source in (self.module.parameters, self.module.buffers) for t in source())
        floats = (t for t in weights if t.is_floating_point())
        return next(floats, torch.zeros(0, dtype=self.default))

    def run(
        self, x: Tensor, y: Tensor, taps: Mapping[nn.Module, Tap], attend: Attend | None = None
    ) -> Any:
        """Returns the net's output on copies of x and y. For this one pass `taps` are attached,
        and `attend` stands in for torch's attention."""
        x, y = (part.to(self.like.dtype, copy=True) for part in (x, y))
        culprit = f"{self.name}, given {self.calling.described(x)},"
        with _ONE_AT_A_TIME, ExitStack() as stack, blaming(culprit):
            stack.enter_context(plainly(self.module))
            stack.enter_context(without_shortcuts())
            stack.enter_context(creating(self.default))
            if attend:
                stack.enter_context(Listening(attend))
            if self.is_random:
                generators = stack.enter_context(Borrowed())
                taps = {key: partial(generators.handed_back, tap) for key, tap in taps.items()}
            for module, tap in taps.items():
                # A TorchScript block overrides this method to refuse, yet its hooks do run.
                handle = nn.Module.register_forward_hook(
                    module, lambda module, inputs, output, tap=tap: tap(output)
                )
                stack.callback(handle.remove)
            return self.calling(self.module, x, y)
