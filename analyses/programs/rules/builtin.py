"""The families from which the search starts on every model."""

from dataclasses import replace

from icl_lens.analyses.programs.rules.family import Family
from icl_lens.analyses.programs.rules.grammar import Parts
from icl_lens.analyses.programs.rules.kernel_ridge import KernelRidge
from icl_lens.analyses.programs.rules.solvers import SOLVERS

_OF_THE_GRAMMAR = (
    "xx/1",
    "xx/1 product linear momentum",
    "xx/1 product linear tanh",
    "uu/1",
    "ux/1",
    "xu/1",
    "uu/uu",
    "xx/1 squared-distance exp",
    "xx/1 squared-distance softmax",
    "xx/1 squared-distance softmax damped",
    "xx/1 distance softmax damped",
    "xx/1 product softmax",
    "xx/1 squared-distance softmax labels",
)
BUILT_IN: list[Family] = [*map(Parts.of, _OF_THE_GRAMMAR), *SOLVERS, KernelRidge()]


def built_in(parts: str) -> Family:
    """Returns the family whose `parts` are these words."""
    first, *rest = parts.split()
    for family in BUILT_IN:
        if family.parts == parts:
            return family
    for solver in SOLVERS:
        if solver.own_name == first:
            return replace(solver, refinements=frozenset(rest))
    return KernelRidge(*rest) if first == KernelRidge().name else Parts.of(parts)
