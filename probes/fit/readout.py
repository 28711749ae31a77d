"""v̂ = f(sᵀH): the function that a fitted probe computes."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import gelu


@dataclass(frozen=True)
class Readout:
    """f(z) = zW + b, plus GELU(z W_in + b_in) W_out for an MLP, with z centred.

    GELU(a) − GELU(−a) = a, so the MLP is a plain two-layer network with two more hidden
    units for each output.
    """

    position_weights: Float[Tensor, " position"]
    centre: Float[Tensor, " d_model"]
    weight: Float[Tensor, "d_model output"]
    bias: Float[Tensor, " output"]
    w_in: Float[Tensor, "d_model hidden"] | None = None
    b_in: Float[Tensor, " hidden"] | None = None
    w_out: Float[Tensor, "hidden output"] | None = None

    def __call__(self, resid: Float[Tensor, "batch position d_model"]) -> Tensor:
        return self.decode(pool(self.position_weights, resid))

    def decode(self, pooled: Float[Tensor, "batch d_model"]) -> Float[Tensor, "batch output"]:
        z = (pooled - self.centre).to(self.weight.dtype)
        output = z @ self.weight + self.bias
        if self.w_in is not None and self.b_in is not None and self.w_out is not None:
            output = output + gelu(z @ self.w_in + self.b_in) @ self.w_out
        return output

    def for_units(self, units: Float[Tensor, " d_model"]) -> Self:
        """Returns the same function in float64, for features that are `units` times larger."""
        changed = {n: v.double() for n, v in self.tensors().items() if n != "position_weights"}
        changed["centre"] = changed["centre"] * units
        changed |= {n: changed[n] / units[:, None] for n in ("weight", "w_in") if n in changed}
        return replace(self, **changed)

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: value.to(device) for name, value in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def pool(
    s: Float[Tensor, "*probe position"], resid: Tensor
) -> Float[Tensor, "*probe batch d_model"]:
    """Returns sᵀH over the first positions. The rows of s share one pass over the activations."""
    rows = s.reshape(-1, s.shape[-1])
    pooled = torch.bmm(rows.expand(len(resid), -1, -1), resid[:, : s.shape[-1]].to(s))
    return pooled.transpose(0, 1).reshape(*s.shape[:-1], len(resid), -1)


def stack_weights(weights: list[Tensor]) -> Float[Tensor, "probe position"]:
    """Returns the position weights of different prefixes, padded with zeros to one length."""
    return torch.nn.utils.rnn.pad_sequence(weights, batch_first=True)
