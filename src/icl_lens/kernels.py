"""Faster matrix products on the CPU, through oneDNN, which torch ships but does not choose.

`torch.backends.mkldnn.enabled = False` turns them off.
"""

import torch
from torch import Tensor

FEWEST_NUMBERS = 2**17
"""Below this, preparing the kernel costs more than it gains."""


def suits_onednn(input: Tensor, weight: Tensor) -> bool:
    """Returns whether `onednn_linear` gives what `F.linear` would, to rounding, and sooner."""
    return bool(
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and input.dtype == weight.dtype == torch.float32
        and input.numel() >= FEWEST_NUMBERS
        and not torch.is_autocast_enabled("cpu")
        and input.is_cpu
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """Returns `F.linear`, with a GELU in the same pass if asked."""
    then, variant = ("gelu", "none") if gelu else ("none", "")
    # The kernel ignores strides, and would read a view's neighbours in their place.
    operands = (None if one is None else one.contiguous() for one in (input, weight, bias))
    output: Tensor = torch.ops.mkldnn._linear_pointwise(*operands, then, [], variant)
    return output
