"""A program's state, arranged by the tokens of a model that could hold it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import ANSWER, LAST_STEP, Program, Register
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.tokens import Token, TokenMap

SQUASHED = Register("tanh f", is_carried=False)
FAR = 20
"""A register's coordinates are clipped at this many times its median length."""
Held = Mapping[Register, Float[Tensor, "batch point width"]]
"""The values of some registers after one step."""


class Trace:
    """Every register of a program, its last step and its f, after each step on some prompts."""

    def __init__(self, program: Program, masked: MaskedPrompts) -> None:
        self.program, self.masked, self.states = program, masked, list(program.states(masked))[1:]
        self.values: dict[Register, Float[Tensor, "step batch point width"]] = {}
        for register in (one for one in program.registers if one != LAST_STEP):
            read = program.families[0].read
            values = torch.stack([read(masked, one, register) for one in self.states])
            values.nan_to_num_(0, 0, 0)
            far = FAR * values.norm(dim=-1).median(1).values.amax(1)[:, None, None, None]
            self.values[register] = values.clamp_(-far, far)
        f, squashes = (
            torch.stack([one["answer"] for one in self.states]),
            program.families[0].squashes,
        )
        f = (f.nan_to_num(0, 0, 0) if squashes else masked.clip(f))[..., None]
        self.values |= {LAST_STEP: f.diff(dim=0, prepend=0 * f[:1]), ANSWER: f}
        self.values |= {SQUASHED: f.tanh()} if squashes else {}

    def after(self, step: int) -> Held:
        return {register: values[step] for register, values in self.values.items()}


def at_tokens(
    held: Held, register: Register, tokens: Sequence[Token]
) -> Float[Tensor, "token batch width"]:
    """Returns the register of each token's point, or of the context that the token has seen."""
    owners = [token.n_labels if register.is_per_context else token.point for token in tokens]
    return held[register][:, owners].transpose(0, 1)


def own_input(masked: MaskedPrompts, every: TokenMap, tokens: Sequence[Token]) -> Tensor:
    """Returns [token, batch, width]: the x of each token's points, and each y that is visible."""
    parts = []
    for some in for_each_point(every, tokens):
        points = [token.point for token in some]
        visible = masked.y.new_tensor([token.n_labels > token.point for token in some])
        parts += [masked.x[:, points], (masked.y[:, points] * visible)[..., None]]
    return torch.cat(parts, dim=-1).transpose(0, 1)


def for_each_point(every: TokenMap, tokens: Sequence[Token]) -> list[Sequence[Token]]:
    """Returns `tokens`, once for each point whose state they may hold.

    In a layout whose tokens hold another point's label, a second list has each token renamed to
    that other point. A token that holds no label is repeated as it is.
    """
    if all(token.label_of in (None, token.point) for token in every.tokens):
        return [tokens]
    return [tokens, [t if t.label_of is None else replace(t, point=t.label_of) for t in tokens]]


def by_role(every: TokenMap, layout: Layout) -> dict[str, list[Token]]:
    """Returns the tokens that hold only a label as `y`, and the others as `x`. An encoder's query
    is unlike its examples, and is `query`."""
    found: dict[str, list[Token]] = {}
    for token in every.tokens:
        is_apart = token.role == "y" or (token.role == "query" and not layout.is_causal)
        found.setdefault(token.role if is_apart else "x", []).append(token)
    return found
