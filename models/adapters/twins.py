"""An untrained copy of a user's net, initialised as far as possible as the net itself was."""

import inspect
import math
from collections.abc import Callable

import torch
from torch import nn

from icl_lens.models.adapters.shells import core, duplicate

SMALL = 0.02
SMALLER = 0.5
"""Training seldom shrinks a matrix to this share of its first size, so it must have begun small."""
INITIALISERS = ("reset_parameters", "_reset_parameters", "_init_weights")
"""The methods that draw a module's weights: two of torch's, and the one that minGPT uses."""


@torch.no_grad()
def reinitialised(net: nn.Module, small: bool = False) -> nn.Module:
    """Returns a copy on the CPU, whose weights each module's own initialiser has drawn afresh.

    A parameter that has none is drawn with the mean and spread of its present values, so a gain
    stays near 1 and a matrix keeps its scale; with `small`, a matrix is N(0, 0.02²) instead. So
    is a lone number, such as a step size, unless it is a norm's gain.

    A matrix that is far smaller in the net than its initialiser makes it keeps the net's scale,
    since a net with small weights can show a probe more than one with the usual weights does.
    """
    twin = duplicate(net).cpu()
    for module in twin.modules():
        vars(module).pop("_is_hf_initialized", None)
        is_norm = "norm" in type(module).__name__.lower()
        for parameter in module.parameters(recurse=False):
            vars(parameter).pop("_is_hf_initialized", None)
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            spread, mean = map(float, torch.std_mean(parameter.double(), correction=0))
            if (parameter.numel() == 1 and not is_norm) or (small and parameter.ndim > 1):
                spread, mean = SMALL, 0
            parameter.normal_(mean, spread)
    twin.apply(_initialise)  # children first, so that a parent has the last word
    for drawn, own in zip(twin.parameters(), net.parameters(), strict=False):
        # A matrix with exact zeros was built or pruned, so its size says nothing of its start.
        if drawn.ndim > 1 and drawn.numel() > 1 and drawn.is_floating_point() and own.all():
            share = float(own.double().std()) / (float(drawn.double().std()) or math.inf)
            drawn.mul_(share if 0 < share < SMALLER else 1)
    return twin


@torch.no_grad()
def redraw_zeros(twin: nn.Module, net: nn.Module) -> list[str]:
    """Draws each matrix that starts at zero, and is not zero in the trained `net`, as the matrix
    before it is drawn. Returns their names.

    With its output projections at zero, a twin would mix no tokens, and be too low a floor.
    """
    trained = dict(core(net).named_parameters())
    matrices = {
        name: one
        for name, one in core(twin).named_parameters()
        if one.ndim > 1 and one.is_floating_point() and min(one.shape[-2:]) > 1
    }
    spread, redrawn = next((float(one.std()) for one in matrices.values() if one.any()), SMALL), []
    for name, matrix in matrices.items():
        if matrix.any():
            spread = float(matrix.std())
        elif name in trained and trained[name].any():
            matrix.normal_(0, spread)
            redrawn.append(name)
    return redrawn


def _initialise(module: nn.Module) -> None:
    if core(module) is not module:
        return
    if hasattr(module, "config") and (hugging_face := _method(module, "initialize_weights")):
        hugging_face()
        return
    for initialiser in filter(None, (_method(module, name) for name in INITIALISERS)):
        arguments = inspect.signature(initialiser).parameters.values()
        needed = [argument for argument in arguments if argument.default is argument.empty]
        if not needed:
            initialiser()
        elif len(needed) == 1 and initialiser.__name__ == "_init_weights":
            module.apply(initialiser)


def _method(module: nn.Module, name: str) -> Callable[..., None] | None:
    method = getattr(module, name, None)
    return method if inspect.isroutine(method) else None
