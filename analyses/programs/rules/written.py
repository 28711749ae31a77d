"""A rule whose step, formula and numpy code all come from one list of assignments."""

import ast
import textwrap
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from icl_lens.analyses.programs.rules import expressions as e
from icl_lens.analyses.programs.rules.family import (
    LAST_STEP,
    SEEN_CODE,
    Constants,
    Family,
    State,
    U,
)
from icl_lens.analyses.programs.rules.masked import MaskedPrompts

Assignment = tuple[e.Expression, e.Expression]
"""A variable and its new value."""
x, u, f, m, r = map(e.variable, "xufmr")
y = replace(e.variable("label"), formula="yᵢ")
s, a = e.variable("s", "ᵢⱼ"), e.variable("a", "ᵢⱼ")


class Rule(Family):
    """Each point has a vector u, from x; and f and its last step m, from 0.

    Any other register starts at 0, and is `e.variable(name)` in the update.
    """

    @abstractmethod
    def update(self, c: Mapping[str, e.Expression]) -> list[Assignment]:
        """Returns a layer's assignments in order. They end by adding m to f.

        `c` holds the constants, with `ZERO` for any that the program lacks. Heads' scores are
        compared with the variable `s`, or if there is none with `a`.
        """

    def begin(self, masked: MaskedPrompts) -> State:
        return super().begin(masked) | {LAST_STEP.name: 0 * masked.y[..., None]}

    def _run(self, masked: MaskedPrompts, state: State, constants: Constants) -> State:
        """Takes one step, and returns every variable's value, with the point i as its last axis."""
        scope: dict[str, Any] = {
            name: value.mT for name, value in state.items() if name != "answer"
        }
        scope |= {"f": state["answer"][:, None], "masked": masked, **masked.transposed, **constants}
        active = (name for name in constants if constants[name] or name in self.rates)
        for target, value in _assignments(self, *active):
            scope[target.code] = value.run(scope)
        return scope

    def step(self, masked: MaskedPrompts, state: State, constants: Constants) -> State:
        after = self._run(masked, state, constants)
        names = (LAST_STEP.name, *(one.name for one in self.registers))
        return {name: after[name].mT for name in names} | {"answer": after["f"][:, 0]}

    def scores(self, masked: MaskedPrompts, state: State, constants: Constants) -> Tensor:
        """Returns what a head that took this step would score, as [batch, point, example]."""
        after = self._run(masked, state, constants)
        return after.get("s", after["a"]).mT

    def formula(self, names: Sequence[str]) -> list[str]:
        lines, known = [], {"f", *(one.name for one in self.registers)}
        for target, value in _assignments(self, *names):
            lines.append(f"{target.formula} {'←' if target.code in known else '='} {value.formula}")
            known.add(target.code)
        return [*lines, *(["The answer is tanh fᵢ."] if self.squashes else [])]

    def code(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        body = []
        for target, value in _assignments(self, *names):
            code = ast.unparse(ast.parse(value.code))  # this drops needless brackets
            line = f"{target.code} = {code if len(code) < 85 else f'({code})'}"
            body += textwrap.wrap(line, 92, subsequent_indent="     ", break_on_hyphens=False)
        body.append(f"answer = {'np.tanh(f)' if self.squashes else 'f'}[..., 0]")
        others = [one.name for one in self.registers if one not in (U, LAST_STEP)]
        before = ["u, label = x, y[..., None]", " = ".join(["f", "m", *others, "0 * label"])]
        needed = {"seen": SEEN_CODE, "asks": "asks = 1.0 * (sees.sum(0) == 0)[:, None]"}
        return [*before, *(line for name, line in needed.items() if name in "".join(body))], body


@cache
def _assignments(rule: Rule, *names: str) -> list[Assignment]:
    """Returns the rule's update with just these constants, less any line that changes nothing."""
    c = defaultdict(lambda: e.ZERO, {name: e.variable(name, "") for name in names})
    return [(target, value) for target, value in rule.update(c) if value is not target]
