"""How a prompt's points become tokens."""

from enum import StrEnum

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad


class Layout(StrEnum):
    INTERLEAVED = "interleaved"
    """(0, x), then (y, 0…0): Akyürek et al."""
    GARG = "garg"
    """x, then (y, 0…0): Garg et al."""
    SHIFTED = "shifted"
    """One token a point, (xᵢ, xᵢ₋₁, yᵢ₋₁), and no y token."""

    @property
    def stride(self) -> int:
        """Tokens per point."""
        return 1 if self is Layout.SHIFTED else 2

    def width(self, n_dims: int) -> int:
        return {"interleaved": n_dims + 1, "garg": n_dims, "shifted": 2 * n_dims + 1}[self]

    def query(self, k: int) -> int:
        """The position that predicts after k examples. Prefix k ends there."""
        return k * self.stride

    def token(self, position: int) -> str:
        """A position's name: x1, y1, x2, …"""
        point, is_label = divmod(position, self.stride)
        return f"{'y' if is_label else 'x'}{point + 1}"

    def tokens(
        self, x: Float[Tensor, "batch point dim"], y: Float[Tensor, "batch point"]
    ) -> Float[Tensor, "batch position width"]:
        y = y[..., None]
        if self is Layout.SHIFTED:
            previous = pad(torch.cat([x, y], dim=-1)[:, :-1], (0, 0, 1, 0))
            return torch.cat([x, previous], dim=-1)
        width = self.width(x.shape[-1])
        pairs = [pad(x, (width - x.shape[-1], 0)), pad(y, (0, width - 1))]
        return torch.stack(pairs, dim=2).flatten(1, 2)
