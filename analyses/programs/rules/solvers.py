"""The rivals that keep a w for each context. They run along the axes of XᵀX, which is cheaper.

They get the same freedoms as the grammar: one constant may depend on the position (`decay`), and a
damping may grow with the mean squared residual (`misfit`).
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules import family
from icl_lens.analyses.programs.rules.family import Constant, Constants, Family, Register, State, W
from icl_lens.analyses.programs.rules.masked import MaskedPrompts

_MOMENTS = (
    'S = np.einsum("ij,bjd,bje->bide", sees, x, x)  # XᵀX of the examples that each point sees',
    'b = np.einsum("ij,bjd,bj->bid", sees, x, y)[..., None]  # Xᵀy',
    "w, I = np.zeros_like(b), np.eye(d)",
    family.SEEN_CODE,
)
_MISFIT = (
    "(sees * (y[:, None] - w[..., 0] @ x.swapaxes(1, 2)) ** 2 / seen).sum(-1)[..., None, None]"
)
INVERSE = Register("M", is_per_context=True)
DIRECTION = Register("p", is_per_context=True, acts_later=True)


@dataclass(frozen=True)
class Solver(Family):
    """It keeps w, and perhaps a working value M or p, along the axes of XᵀX."""

    own_name: ClassVar[str]
    in_tokens: ClassVar[str] = ""
    """The rule of the grammar that gives the same answers in an encoder, or in a single step."""
    refined: ClassVar[str]
    """The name of the constant that refinements act on."""
    lines: ClassVar[tuple[str, ...]]
    """The update as mathematics, with `{}` for that constant."""
    body: ClassVar[tuple[str, ...]]
    """The update in numpy, likewise."""
    before: ClassVar[tuple[str, ...]] = ()

    refinements: frozenset[str] = frozenset()
    is_like_tokens: bool = False

    @abstractmethod
    def update(self, s: Tensor, b: Tensor, state: State, refined: Tensor, c: Constants) -> State:
        """Returns w and any working value one layer later, from XᵀX's eigenvalues s and b = Xᵀy."""

    @abstractmethod
    def by_layer(self, rate: float) -> dict[str, Constant]:
        """Returns the constants of a layer, given a rate at which gradient descent is stable."""

    @property
    def name(self) -> str:
        return (self.is_like_tokens and self.in_tokens) or self.own_name

    @property
    def parts(self) -> str:
        return " ".join([self.own_name, *self.shared])

    @property
    def registers(self) -> Sequence[Register]:
        return (W,)

    @property
    def shared(self) -> Sequence[str]:
        return sorted(self.refinements)

    def suited_to(self, masked: MaskedPrompts, n_steps: int) -> Self | None:
        return replace(self, is_like_tokens=n_steps == 1 or not masked.is_causal)

    def drops(self) -> Mapping[str, Family]:
        return {name: replace(self, refinements=self.refinements - {name}) for name in self.shared}

    def changes(self, masked: MaskedPrompts) -> Mapping[str, Family]:
        offered = [*["decay"] * masked.is_causal, *["misfit"] * (self.refined == "damping")]
        lacking = (name for name in offered if name not in self.refinements)
        return {name: replace(self, refinements=self.refinements | {name}) for name in lacking}

    def constants(self, masked: MaskedPrompts) -> dict[str, Constant]:
        optional = {"decay": family.EXPONENT, "misfit": family.residual_weight(masked)}
        return self.by_layer(masked.safe_rate) | {name: optional[name] for name in self.shared}

    def begin(self, masked: MaskedPrompts) -> State:
        names = (register.name for register in self.registers)
        return super().begin(masked) | dict.fromkeys(names, torch.zeros_like(masked.x))

    def step(self, masked: MaskedPrompts, state: State, constants: Constants) -> State:
        (s, _, b, own), w, seen = masked.spectrum, state["w"], masked.seen
        refined = constants[self.refined] * (seen / b.shape[2]) ** -constants.get("decay", 0.0)
        if "misfit" in constants:
            whole = (masked.y.square() @ masked.sees.T)[..., None] / seen
            explained = (w * (2 * b - s * w)).sum(-1, keepdim=True) / seen
            refined = refined + constants["misfit"] * (whole - explained).clamp(min=0)
        state = self.update(s, b, state, refined, constants)
        return state | {"answer": (state["w"] * own).sum(-1)}

    def read(self, masked: MaskedPrompts, state: State, register: Register) -> Tensor:
        axes = masked.spectrum[1]
        along = axes * state[register.name][..., None, :]
        if register != INVERSE:
            return along.sum(-1)
        rows, columns = torch.triu_indices(*axes.shape[2:], device=axes.device)
        return (along @ axes.mT)[..., rows, columns]

    def formula(self, names: Sequence[str]) -> list[str]:
        term = self.refined + (" (i/d)^−decay" if "decay" in names else "")
        term = f"({term} + misfit × mean (y − Xw)²)" if "misfit" in names else term
        return [line.format(term) for line in self.lines]

    def code(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        term = self.refined + (" * (seen[..., None] / d) ** -decay" if "decay" in names else "")
        term = f"({term} + misfit * error)" if "misfit" in names else term
        body = [f"error = {_MISFIT}"] if "misfit" in names else []
        body += [*(line.format(term) for line in self.body), "answer = (w[..., 0] * x).sum(-1)"]
        return [*_MOMENTS, *self.before], body


class GradientDescent(Solver):
    own_name, in_tokens, refined = "batch-gd", "gd", "rate_y"
    lines = ("w ← w + {} Xᵀ(y − Xw)",)
    body = ("w = w + {} * (b - S @ w)",)

    def by_layer(self, rate: float) -> dict[str, Constant]:
        return {"rate_y": Constant(rate, rate / 4, 0)}

    def update(self, s: Tensor, b: Tensor, state: State, refined: Tensor, c: Constants) -> State:
        return {"w": state["w"] + refined * (b - s * state["w"])}


class Newton(Solver):
    """`rate_x` starts M off at a multiple of I, and a `rate_y` of 1 is then Newton's own step."""

    own_name, in_tokens, refined = "newton", "gd++", "rate_x"
    lines = ("M ← M + (I − M XᵀX)({} I + rate_y M)", "w = M Xᵀy")
    body = ("M = M + (I - M @ S) @ ({} * I + rate_y * M)", "w = M @ b")
    before = ("M = np.zeros_like(S)",)

    @property
    def registers(self) -> Sequence[Register]:
        return INVERSE, replace(W, is_carried=False)

    @property
    def prices(self) -> Mapping[str, float]:
        return {**super().prices, "M": family.NAMING_PART}

    def drops(self) -> Mapping[str, Family]:
        return {**super().drops(), "M": GradientDescent(self.refinements, self.is_like_tokens)}

    def by_layer(self, rate: float) -> dict[str, Constant]:
        return {"rate_x": Constant(rate / 2, rate / 4), "rate_y": Constant(0.7, 0.5)}

    def update(self, s: Tensor, b: Tensor, state: State, refined: Tensor, c: Constants) -> State:
        m = state["M"] + (1 - state["M"] * s) * (refined + c["rate_y"] * state["M"])
        return {"w": m * b, "M": m}


class ConjugateGradients(Solver):
    """Each direction is made conjugate to the last explicitly, so any `rate_y` is sound."""

    own_name, refined = "cg", "damping"
    lines = (
        "A = XᵀX + {} I,  g = Xᵀy − Aw",
        "p ← g − p (gᵀAp) / (pᵀAp)",
        "w ← w + rate_y p (gᵀp) / (pᵀAp)",
    )
    body = (
        "A = S + {} * I",
        "g = b - A @ w",
        "p = g - p * dot(g, A @ p) / (dot(p, A @ p) + 1e-9)",
        "w = w + rate_y * p * dot(g, p) / (dot(p, A @ p) + 1e-9)",
    )
    before = ("p, dot = np.zeros_like(b), lambda v, z: v.swapaxes(2, 3) @ z",)

    @property
    def registers(self) -> Sequence[Register]:
        return W, DIRECTION

    def by_layer(self, rate: float) -> dict[str, Constant]:
        return {"rate_y": Constant(1.0, 0.5), "damping": Constant(0.01 / rate)}

    def update(self, s: Tensor, b: Tensor, state: State, refined: Tensor, c: Constants) -> State:
        w, p, a = state["w"], state["p"], s + refined
        g = b - a * w
        p = g - p * (g * a * p).sum(-1, True) / ((p * a * p).sum(-1, True) + 1e-9)
        length = (g * p).sum(-1, True) / ((p * a * p).sum(-1, True) + 1e-9)
        return {"w": w + c["rate_y"] * length * p, "p": p}


class Ridge(Solver):
    """Each layer solves the problem afresh, with a λ of its own. A model may hold the solution as
    w, or in every token, as u = λ(XᵀX + λI)⁻¹x and a residual."""

    own_name, refined, solves = "ridge", "damping", True
    lines = ("w = (XᵀX + {} I)⁻¹ Xᵀy",)
    body = ("w = np.linalg.solve(S + {} * I, b)",)

    @property
    def registers(self) -> Sequence[Register]:
        return replace(W, is_carried=False), Register("u", is_carried=False)

    def by_layer(self, rate: float) -> dict[str, Constant]:
        return {"damping": Constant(0.03 / rate)}

    def update(self, s: Tensor, b: Tensor, state: State, refined: Tensor, c: Constants) -> State:
        return {"w": b / (s + refined + 1e-20), "u": refined / (s + refined + 1e-20)}

    def read(self, masked: MaskedPrompts, state: State, register: Register) -> Tensor:
        """The state's `u` is only the factor by which x shrinks along each axis."""
        return super().read(masked, state | {"u": state["u"] * masked.spectrum[3]}, register)


SOLVERS = [GradientDescent(), Newton(), ConjugateGradients(), Ridge()]
