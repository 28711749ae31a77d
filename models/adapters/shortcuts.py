"""Switching off the ways in which torch saves time or memory, where they would get past hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributions import Distribution
from torch.utils import checkpoint


def _call(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
    return function(*arguments)


def _nothing_around(*arguments: Any, **keywords: Any) -> Iterator[None]:
    yield


_WITHOUT_CHECKPOINTS = {
    "CheckpointFunction": SimpleNamespace(apply=_call),
    "_checkpoint_without_reentrant_generator": _nothing_around,
}
"""What `torch.utils.checkpoint.checkpoint` hands its work to, if it is reentrant and if not."""


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Runs checkpointed blocks as plain calls, and torch's transformer layers as in training.

    A checkpoint runs its block again in the backward pass, when our hooks and the evaluation mode
    are gone. torch has no switch for that, so two of its names are replaced. Should they change,
    `run_with_cache` refuses the net, as it does for any other kind of checkpoint.

    The fast path of `nn.TransformerEncoder` drops the tokens that a key-padding mask hides, and is
    taken only without gradients or hooks, so one net would have two answers.

    A distribution does not check its arguments here. A patch that makes a net overflow must give
    NaN, as it does with plain answers, and a scale that is not positive is refused elsewhere.

    These changes hold for the whole process.
    """
    with ExitStack() as stack:
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        for name in _WITHOUT_CHECKPOINTS.keys() & vars(checkpoint).keys():
            stack.callback(setattr, checkpoint, name, getattr(checkpoint, name))
            setattr(checkpoint, name, _WITHOUT_CHECKPOINTS[name])
        yield
