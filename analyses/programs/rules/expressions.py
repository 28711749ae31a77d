"""Expressions that are written once, and then run in torch, printed, and listed in numpy.

In numpy, a value of each point i is [batch, i, width], and one of each pair is [batch, i, j].
In torch the last two axes are swapped, because products of tiny matrices are then quickest, and
j runs over the examples alone.
Terms that `ZERO` or `ONE` makes idle are dropped from all three forms.
"""

import operator as op
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
SUM, PRODUCT, ATOM = range(3)


@dataclass(frozen=True, eq=False)
class Expression:
    formula: str
    code: str
    run: Callable[[Mapping[str, Any]], Any]
    """Computes it in torch, from the value of each variable."""
    precedence: int = ATOM

    def __add__(self, other: "Expression") -> "Expression":
        if self is ZERO or other is ZERO:
            return other if self is ZERO else self
        return call(op.add, "{} + {}", "{} + {}", self, other, at=SUM)

    def __sub__(self, other: "Expression") -> "Expression":
        return self if other is ZERO else call(op.sub, "{} − {}", "{} - {}", self, other, at=SUM)

    def __mul__(self, other: "Expression") -> "Expression":
        if self is ZERO or other is ONE:
            return self
        return other if self is ONE else call(op.mul, "{} {}", "{} * {}", self, other, at=PRODUCT)

    def __truediv__(self, by: "Expression") -> "Expression":
        return self if by is ONE else call(op.truediv, "{} / {}", "{} / {}", self, by, at=PRODUCT)

    def __pow__(self, other: "Expression") -> "Expression":
        return ONE if other is ZERO else call(op.pow, "{}^{}", "{} ** {}", self, other)

    def __neg__(self) -> "Expression":
        return self if self is ZERO else call(op.neg, "−{}", "-{}", self)

    def run_as(self, f: Function, *parts: "Expression") -> "Expression":
        """Returns the same expression, which torch computes more quickly as `f` of `parts`."""
        return replace(self, run=call(f, "", "", *parts).run)


def call(f: Function, formula: str, code: str, *parts: Expression, at: int = ATOM) -> Expression:
    """Returns `f` of `parts`. The two templates write it out, and `at` is its precedence."""
    texts = [
        part.formula if part.precedence >= min(at + i, ATOM) else f"({part.formula})"
        for i, part in enumerate(parts)
    ]
    formula, code = formula.format(*texts), code.format(*(f"({part.code})" for part in parts))
    return Expression(formula, code, lambda scope: f(*[part.run(scope) for part in parts]), at)


def variable(name: str, subscript: str = "ᵢ") -> Expression:
    return Expression(name + subscript, name, op.itemgetter(name))


ZERO, ONE = Expression("0", "0", lambda _: 0), Expression("1", "1", lambda _: 1)
TWO = Expression("2", "2", lambda _: 2)
_SEES, _SEEN = variable("sees"), variable("seen")
IS_QUERY = replace(variable("asks"), formula="[i is a query]")
STEEPEST = 60
"""An exponent is kept within this of 0, so that nothing overflows."""
I_OVER_D = replace(_SEEN / variable("d"), formula="(i/d)", precedence=ATOM)


def at_j(value: Expression) -> Expression:
    """Returns a value of the point i, taken at the example j instead."""
    formula = value.formula.replace("ᵢ", "ⱼ").replace("i/d", "j/d")
    run = call(lambda v, sees: v[..., : len(sees)].mT, "", "", value, _SEES).run
    return Expression(formula, f"({value.code}).mT", run, value.precedence)


def visible(pairs: Expression) -> Expression:
    """Returns `pairs` with 0 wherever i cannot see j, which formulas leave unsaid. It overwrites
    `pairs`, so that must be a new value and not a variable."""
    masked = (_SEES * pairs).run_as(op.imul, pairs, _SEES)
    return replace(masked, formula=pairs.formula, precedence=pairs.precedence)


def dot(query: Expression, key: Expression, over: Expression = ONE) -> Expression:
    """Returns queryᵢ·keyⱼ / over."""

    def divided(q: Tensor, k: Tensor, by: Tensor) -> Tensor:
        return (k / by).bmm(q) if by.shape[-1] == 1 else k.bmm(q).div_(by)

    pairs = call(lambda q, k: k.bmm(q), "{}·{}", "{} @ {}", query, at_j(key))
    return pairs if over is ONE else (pairs / over).run_as(divided, query, at_j(key), over)


def distance(p: Expression, q: Expression, power: int) -> Expression:
    """Returns ‖pᵢ − qⱼ‖ to the power 1 or 2."""
    code = f"np.linalg.norm({p.code}[:, :, None] - {q.code}[:, None], axis=-1)"
    # The quick way is too rough near 0 for a root, and not for a square.
    way = "donot_use_mm_for_euclid_dist" if power == 1 else "use_mm_for_euclid_dist"
    apart = call(lambda p, q: torch.cdist(q, p.mT, compute_mode=way), "‖{} − {}‖", "", p, at_j(q))
    if p.code == q.code == "x":
        apart = replace(apart, run=lambda scope: scope["masked"].distances)
    return replace(apart, code=code) if power == 1 else square(replace(apart, code=code))


def exp(pairs: Expression) -> Expression:
    code = f"np.exp({{}}.clip(-{STEEPEST}, {STEEPEST}))"
    return call(lambda s: s.clamp(-STEEPEST, STEEPEST).exp_(), "exp {}", code, pairs)


def normalised(pairs: Expression, damping: Expression) -> Expression:
    """Divides each row by its sum and `damping`. A point that sees no example keeps its zeros."""
    total = sum_over_j(pairs) + damping
    least = call(lambda t: t + 1e-30, "", "{} + 1e-30", total)
    return pairs / replace(least, formula=total.formula, precedence=min(total.precedence, PRODUCT))


def own_dot(p: Expression, q: Expression) -> Expression:
    """Returns the product of two vectors of the same point."""
    formula = "‖{}‖²" if p is q else "{}·{}"
    return call(lambda p, q: (p * q).sum(1, True), formula, "({} * {}).sum(-1)[..., None]", p, q)


def weighted_sum(pairs: Expression, value: Expression) -> Expression:
    total = call(lambda a, v: v[..., : a.shape[-2]] @ a, "", "{} @ {}", pairs, value)
    return replace(total, formula=f"Σⱼ {(pairs * at_j(value)).formula}")


def less_weighted_sum(value: Expression, rate: Expression, pairs: Expression) -> Expression:
    """Returns valueᵢ − rate Σⱼ pairsᵢⱼ valueⱼ."""
    less = value - rate * weighted_sum(pairs, value)

    def fused(v: Tensor, c: float, a: Tensor) -> Tensor:
        return v.baddbmm(v[..., : a.shape[-2]], a, alpha=-c)

    return value if rate is ZERO else less.run_as(fused, value, rate, pairs)


def mean_seen(value: Expression) -> Expression:
    """Returns the mean of `value` over the examples that i sees."""
    mean = weighted_sum(_SEES, value) / _SEEN
    return replace(mean, formula=f"meanⱼ {at_j(value).formula}", precedence=ATOM)


absolute = partial(call, abs, "|{}|", "abs({})")
square = partial(call, lambda v: v * v, "{}²", "{} ** 2")
tanh = partial(call, torch.tanh, "tanh {}", "np.tanh({})")
sum_over_j = partial(call, lambda a: a.sum(1, True), "Σⱼ {}", "{}.sum(-1)[..., None]")
