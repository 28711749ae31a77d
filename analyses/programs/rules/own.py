"""A user's own family: one layer's update, as a function."""

import ast
import inspect
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import torch

from icl_lens.analyses.programs.rules.family import Constant, Constants, Family, Program, State
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.errors import InputError
from icl_lens.user_code import UserFunction

SIGNATURE = "def step(x, u, r, sees, rate=0.1, …): return u, r"
EXPLODED, MOST_EXPLODED = 1e3, 0.1
"""A family diverges if its answers exceed the labels by that factor on this share of prompts."""


class UserFamily(Family):
    """`step(x, u, r, sees, *constants) -> (u, r)`, whose defaults are where the search begins."""

    rates: Mapping[str, str] = {}
    """Any of its constants may move something, so none of its layers counts as idle."""

    def __init__(self, function: UserFunction, ours: Iterable[str] = ()) -> None:
        """`ours` are the names that it must not be taken for."""
        self.function, self._name = function, function.name_beside(ours)
        parameters = list(inspect.signature(function.function).parameters.values())[4:]
        self.defaults = {parameter.name: parameter.default for parameter in parameters}
        are_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        finite = (
            isinstance(at, int | float) and math.isfinite(at) for at in self.defaults.values()
        )
        if not (parameters and are_plain and all(finite)):
            raise InputError(
                f"The family '{self.name}' must take x, u, r and sees, and then one or more "
                f"constants that each have a number as their default: {SIGNATURE}."
            )

    @property
    def name(self) -> str:
        return self._name

    def constants(self, masked: MaskedPrompts) -> dict[str, Constant]:
        """Each may take either sign, except that a `damping` which starts above 0 stays so."""
        return {
            name: Constant(at, None if name == self.damping and at > 0 else abs(at) / 4 or 0.1)
            for name, at in self.defaults.items()
        }

    def step(self, masked: MaskedPrompts, state: State, constants: Constants) -> State:
        values = (masked.x.new_tensor(constants[name]) for name in self.defaults)
        r = masked.y - state["answer"]
        result = self.function(masked.x, state["u"], r, masked.sees, *values)
        parts = result if isinstance(result, tuple | list) else [result]
        got = [list(p.shape) if isinstance(p, torch.Tensor) else type(p).__name__ for p in parts]
        if got != (wanted := [list(masked.x.shape), list(masked.y.shape)]):
            raise InputError(
                f"The family '{self.name}' must return the tensors u and r, of shapes {wanted}, "
                f"got {got}."
            )
        u, r = (part.detach().to(masked.x) for part in parts)
        return {"u": u, "answer": masked.y - r}

    def check(self, masked: MaskedPrompts, n_layers: int) -> None:
        """Refuses a family that diverges from its defaults, or reads what a point cannot see."""
        program = Program.of(self, range(n_layers), [self.defaults] * n_layers)
        states = list(program.states(masked))
        for step, state in enumerate(states):
            tame = state["answer"].abs().amax(1) < EXPLODED * masked.y.square().mean().sqrt()
            if (wild := 1 - float(tame.float().mean())) > MOST_EXPLODED:
                raise InputError(
                    f"The family '{self.name}' diverges: from its default constants, its answers "
                    f"are huge or not finite on {wild:.0%} of prompts at step {step}. Choose "
                    f"defaults at which {n_layers} steps are stable."
                )
        # A constant whose default is 0 may open the way to a label, once it is fitted.
        off = {name: at or 0.01 for name, at in self.defaults.items()}
        program = Program.of(self, range(n_layers), [off] * n_layers)
        states = list(program.states(masked))
        for point in {len(masked.sees) // 2, len(masked.sees) - 1}:
            changed = MaskedPrompts(masked.x, masked.y + (1 - masked.sees[point]), masked.sees)
            for state, other in zip(states, program.states(changed), strict=True):
                moves = ((state[n] - other[n])[:, point].abs().nanmedian() for n in state)
                if max(moves) > 1e-4 * (1 + masked.y.abs().mean()):
                    raise InputError(
                        f"The family '{self.name}' reads labels that a point cannot see: its u or "
                        f"its answer y − r for point {point + 1} changes with them. Multiply the "
                        "weights by `sees`. A point's r contains its own label, so what is "
                        "subtracted from it may use only the r of the examples that it sees."
                    )

    def formula(self, names: Sequence[str]) -> list[str]:
        return [f"u, r ← {self.function.name}(x, u, r, sees, {', '.join(names)})"]

    def code(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns the function's source with numpy's names for torch's, which may not run."""
        tree = ast.parse(textwrap.dedent(inspect.getsource(self.function.function)))
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id == "torch":
                node.id = "np"
            elif isinstance(node, ast.keyword) and node.arg:
                node.arg = {"dim": "axis", "keepdim": "keepdims"}.get(node.arg, node.arg)
            elif isinstance(node, ast.arg):
                node.annotation = None
            elif isinstance(node, ast.FunctionDef):
                node.returns = None
        call = f"u, r = {self.function.name}(x, u, y - answer, sees, {', '.join(names)})"
        return [*ast.unparse(tree).splitlines(), "u = x"], [call, "answer = y - r"]
