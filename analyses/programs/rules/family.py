"""A family is an update rule with named registers and constants. A program gives those values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.masked import MaskedPrompts

State = dict[str, Tensor]
"""What a program has between layers, by name. It always has f, as `answer` [batch, point]."""
Constants = Mapping[str, float]

PART, NAMING_PART = 0.01, 0.05
"""The fall in the mean log distance that a part must earn, and one that can change a program's
name. A change of rule between layers is such a part."""


@dataclass(frozen=True)
class Register:
    """A named part of the state, which the tests look for in the model's stream."""

    name: str
    is_per_context: bool = False
    """Whether it belongs to the examples seen so far, as w does, and not to one point."""
    acts_later: bool = False
    """Whether it changes only later layers' answers, so that its last value cannot be fitted."""
    is_carried: bool = True
    """Whether the next layer reads it. If not, a model may hold it, and need not."""


U, W = Register("u", acts_later=True), Register("w", is_per_context=True)
LAST_STEP, ANSWER = Register("m", acts_later=True), Register("answer")


@dataclass(frozen=True)
class Constant:
    """How the search treats one of a family's numbers."""

    start: float
    unit: float | None = None
    """A size that counts as small, for a constant that may be 0. Without it, it stays positive."""
    least: float = -math.inf


class Family(ABC):
    """One update, which a layer applies with constants of its own."""

    rates: Mapping[str, str] = {"rate_x": "u", "rate_y": "f", "momentum": "m"}
    """The constants that size a step, and what each moves. With all at 0, a layer is idle."""
    damping, noise_weight = "damping", "misfit"
    """The names of its regulariser, and of the refinement that raises that on noisy prompts."""
    solves = False
    """Whether each layer solves the problem afresh from x and y, and carries nothing on."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What it does. Families of one name are variants of one answer, and never rivals."""

    @property
    def parts(self) -> str:
        """The words from which `built_in` makes it again."""
        return ""

    @property
    def registers(self) -> Sequence[Register]:
        """What it keeps beside the answer."""
        return (U,)

    @property
    def form(self) -> str:
        """What only the tests inside a model can tell from other variants of its name."""
        return " ".join(register.name for register in self.registers)

    @property
    def shared(self) -> Sequence[str]:
        """Its refinements: constants that are the same at every layer, and at 0 change nothing."""
        return ()

    @property
    def squashes(self) -> bool:
        """Whether it answers tanh f, and not f."""
        return False

    @property
    def prices(self) -> Mapping[str, float]:
        """What each of its parts must earn."""
        return dict.fromkeys(self.shared, PART)

    def suited_to(self, masked: MaskedPrompts, n_steps: int) -> Self | None:
        """Returns the family as it is tried on such prompts, or None if it is not."""
        return self

    def drops(self) -> Mapping[str, "Family"]:
        """Returns the special cases of this family that lack one part, by the name of that part."""
        return {}

    def changes(self, masked: MaskedPrompts) -> Mapping[str, "Family"]:
        """Returns the families that have one more part, or another in the place of one."""
        return {}

    @abstractmethod
    def constants(self, masked: MaskedPrompts) -> dict[str, Constant]:
        """Returns the constants of a layer, on the scale of these prompts."""

    def starts(self, masked: MaskedPrompts) -> dict[str, float]:
        return {name: kind.start for name, kind in self.constants(masked).items()}

    def begin(self, masked: MaskedPrompts) -> State:
        """Returns the state before the first step, in which u is x and all else is 0."""
        zeros = torch.zeros_like(masked.y)
        state = {one.name: masked.x if one == U else zeros[..., None] for one in self.registers}
        return state | {"answer": zeros}

    @abstractmethod
    def step(self, masked: MaskedPrompts, state: State, constants: Constants) -> State:
        """Returns the state one layer later."""

    def read(self, masked: MaskedPrompts, state: State, register: Register) -> Tensor:
        """Returns a register's values [batch, point, width], as the model might hold them."""
        return state[register.name]

    @abstractmethod
    def formula(self, names: Sequence[str]) -> list[str]:
        """Returns the update with the constants `names`, as lines of mathematics."""

    @abstractmethod
    def code(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns lines of numpy: those before the loop over layers, and the loop's body.

        They are given `x`, `y`, `d`, `sees` and the constants, and they set `answer`.
        """


@dataclass(frozen=True)
class Program:
    families: Sequence[Family]
    """The rule of each step. Only rules of the grammar can follow one another."""
    layers: Sequence[int]
    """The model's layers that each take a step."""
    table: Sequence[Constants]
    """The constants of each of those layers."""

    @classmethod
    def of(cls, family: Family, layers: Sequence[int], table: Sequence[Constants]) -> Self:
        return cls([family] * len(layers), layers, table)

    @property
    def spans(self) -> list[tuple[Family, list[int]]]:
        """Each rule in turn, with the steps that apply it."""
        runs = groupby(range(len(self.layers)), self.families.__getitem__)
        return [(family, list(steps)) for family, steps in runs]

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(family.name for family in self.families))

    @property
    def registers(self) -> list[Register]:
        return list(dict.fromkeys(one for family, _ in self.spans for one in family.registers))

    @property
    def keeps_w(self) -> bool:
        return any(register.is_per_context for register in self.registers)

    @property
    def solves(self) -> bool:
        return self.families[0].solves

    @property
    def shared(self) -> list[str]:
        return list(dict.fromkeys(name for family, _ in self.spans for name in family.shared))

    @property
    def price(self) -> float:
        parts = {part: price for family in self.families for part, price in family.prices.items()}
        return sum(parts.values()) + NAMING_PART * (len(self.spans) - 1)

    @property
    def n_constants(self) -> int:
        return sum(len(set(row) - set(self.shared)) for row in self.table) + len(self.shared)

    def is_idle(self, step: int) -> bool:
        rates = [
            value for name, value in self.table[step].items() if name in self.families[step].rates
        ]
        return bool(rates) and not any(rates)

    def states(
        self, masked: MaskedPrompts, first: State | None = None, start: int = 0
    ) -> Iterator[State]:
        """Yields the state before the step `start`, which may be given, and after each step."""
        state = first or {n: v for one, _ in self.spans for n, v in one.begin(masked).items()}
        yield state
        for step in range(start, len(self.table)):
            after = self.families[step].step(masked, state, self.table[step])
            yield (state := masked.grafted(state | after, step))

    def output(self, f: Tensor) -> Tensor:
        """Returns what the program answers, given its register f."""
        return f.tanh() if self.families[-1].squashes else f

    def answers(self, masked: MaskedPrompts) -> Float[Tensor, "layer batch point"]:
        f = torch.stack([state["answer"] for state in self.states(masked)][1:])
        return masked.clip(self.output(f))


def residual_weight(masked: MaskedPrompts) -> Constant:
    """Returns a refinement that weighs a squared residual against a squared length of x."""
    return Constant(0.0, 0.2 * masked.size / float(masked.y.square().mean()), 0)


EXPONENT = Constant(0.0, 1.0)
SEEN_CODE = "seen = np.maximum(sees.sum(1), 1)[:, None]"
