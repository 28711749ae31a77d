"""The settings that fix a transformer's shape."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from icl_lens.config import Config, unset
from icl_lens.tasks.layouts import Layout


class Shape(Config):
    """What training, checkpoints and sweeps ask of any architecture."""

    WIDTH: ClassVar[str]
    """The setting that a sweep over widths changes."""

    n_points: int = Field(ge=2, le=2048)
    """The longest prompt, with its query."""
    n_layers: int = Field(ge=1, le=256)

    @property
    @abstractmethod
    def n_block_parameters(self) -> int: ...

    @abstractmethod
    def n_activations(self, n_dims: int) -> int:
        """Returns about how many numbers one prompt keeps for the backward pass."""


class Architecture(Shape):
    WIDTH: ClassVar[str] = "d_model"

    kind: Literal["decoder"] = Field(default="decoder", exclude=True)
    d_model: int = Field(ge=2, le=16384)
    n_heads: int = Field(default=4, ge=1)
    mlp_ratio: int = Field(default=2, ge=0, le=64)
    """0 leaves out the MLPs."""
    layout: Layout = Layout.INTERLEAVED
    positions: Literal["learned", "sinusoidal", "none"] = "learned"
    attention: Literal["softmax", "linear"] = "softmax"
    """`linear` uses the masked scores as the pattern, with no softmax."""
    activation: Literal["gelu", "gelu_tanh", "square"] = "gelu"
    layer_norm: bool = True
    bottleneck: bool = False
    """An x token sees only itself and the y before it, so the context must fit in one vector."""
    n_levels: int | None = Field(default=None, ge=1, le=63, exclude_if=unset)
    """The embedding also reads which side of this many fixed levels each number lies on."""
    clip: float | None = Field(default=None, gt=0, exclude_if=unset)
    """Each block's output is clipped to this size, as deep linear attention needs."""
    logits: bool | None = Field(default=None, exclude_if=unset)
    """The read-out is the log-odds z of y = 1, and the answer is the mean label, tanh(z / 2)."""
    variance: bool | None = Field(default=None, exclude_if=unset)
    """The model answers with a normal distribution, and is trained on its log-likelihood."""

    @model_validator(mode="before")
    @classmethod
    def _causal_or_not(cls, values: Any) -> Any:
        """Turns `causal = false` into the encoder's form of the layout."""
        if isinstance(values, dict) and isinstance(values.get("causal"), bool):
            values = dict(values)
            values["layout"] = Layout.of(values.get("layout", "interleaved"), values.pop("causal"))
        return values

    @property
    def d_head(self) -> int:
        return self.d_model // self.n_heads

    @property
    def d_mlp(self) -> int:
        return self.d_model * self.mlp_ratio

    @property
    def n_block_parameters(self) -> int:
        return self.n_layers * self.d_model * (4 * self.d_model + 2 * self.d_mlp)

    def n_activations(self, n_dims: int) -> int:
        length = self.layout.length(self.n_points)
        per_token = 12 * self.d_model + 2 * self.d_mlp + 3 * self.n_heads * length
        return length * self.n_layers * per_token

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.d_model % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide d_model ({self.d_model})")
        if self.bottleneck and self.layout not in (Layout.INTERLEAVED, Layout.GARG):
            raise ValueError(f"a bottleneck needs y tokens and a causal mask, not {self.layout}")
        if self.logits and self.variance:
            raise ValueError(
                "logits are for labels of ±1 and variance is for others, so choose one"
            )
        return self
