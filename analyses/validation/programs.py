"""Scoring extraction: on planted learners of every name, on near misses, and on untrained nets.

A planted model has 3 to 5 layers and random constants. A tenth of its first answer cannot be read
linearly, half as much at each later layer, and each layer loses 0.2% of its state for good.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import pandas as pd

from icl_lens.analyses.programs.procedure import SearchAndTests
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.sizes import Sizes
from icl_lens.analyses.validation.suite import Bench, Rate, Suite, mark
from icl_lens.models.adapters.wrapped import Wrapped
from icl_lens.models.interface import Model
from icl_lens.models.wired.fresh import fresh
from icl_lens.models.wired.learners import CAUSAL_ONLY, ENCODER_ONLY, LEARNERS, MIXED, Draw
from icl_lens.models.wired.outsiders import OUTSIDERS
from icl_lens.models.wired.programs import Learner, PlantedStep, ProgramNet, plant
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Row
from icl_lens.tasks.layouts import Layout

K, TOLERANCE = 10, 0.1
SIZES = (2000, 4000, 10_000)
"""The numbers of prompts at which a name must be the same. Other suites use the second."""
Found = dict[str, pd.DataFrame]


def drawn(name: str, make: Callable[[Draw], Learner], seed: int, turn: int) -> Model:
    """Returns an imperfect model of a learner. Its `turn` goes round the layouts that suit it,
    with a causal one and an encoder in alternation."""
    causal, others = ([one for one in Layout if one.is_causal == flag] for flag in (True, False))
    both = [layout for pair in zip(causal, others, strict=True) for layout in pair]
    layouts = causal if name in CAUSAL_ONLY else others if name in ENCODER_ONLY else both
    layout, generator = layouts[turn % len(layouts)], seeded(seed, "planted program")
    draw = Draw(4 + seed % 2, K, 3 + seed // 2 % 3, layout.is_causal, generator)
    return plant(f"{name} {seed}", make(draw), K + 1, layout, seed=seed)


def _learner(model: Model) -> Learner:
    return cast(ProgramNet, cast(Wrapped, model).net).learner


def _in_turn(names: Sequence[str], seed: int) -> tuple[str, int]:
    """Returns a draw's name and its turn. Consecutive draws go through every name."""
    rounds, index = divmod(seed, len(names))
    return names[index], rounds + index


def searched(model: Model, bench: Bench, n_prompts: int = SIZES[1]) -> Found:
    """Returns the search's tables. Unlike `extract`, it tries a model that does not do its task,
    so that only the five tests stand between that model and a program."""
    ks, model = range(1, model.n_points), model.to(bench.device)
    runner = ModelRunner(model, ks if model.layout.is_causal else ks[-1:], bench.seed)
    rows = SearchAndTests(Sizes(runner, n_prompts), twins=[model.untrained(bench.seed + 1)]).run(
        False
    )
    return {name: pd.DataFrame(some) for name, some in rows.items()}


def accepted(found: Found) -> str:
    return "".join(found["programs"].query("verdict == 'accepted'")["program"][:1])


def _about(model: Model, found: Found) -> Row:
    nearest = found["acceptance"][lambda rows: rows["program"] == rows["program"].iloc[0]]
    tests = [
        f"{r.test} {r.value:.3g}{'' if r.passed else ' (failed)'}" for r in nearest.itertuples()
    ]
    shape = f"d = {model.n_dims}, {model.n_layers} layers, {model.layout}"
    return {"about": f"{shape}; {nearest['program'].iloc[0]} is nearest: {', '.join(tests)}"}


def _wrong_names(model: Model, found: Found, right: Sequence[str]) -> Iterator[Row]:
    """Yields the claims that no name but those in `right` is accepted, or identified at a layer."""
    name, own = accepted(found), _learner(model).rules
    row = mark(model.name, "a wrong name", "absent", "", "" if name in right else name)
    yield row | _about(model, found)
    rows = found["program_layers"].query("verdict == 'identified'").itertuples()
    wrong = [
        f"{r.rule} at layer {r.layer}"
        for r in rows
        if r.rule not in (own[r.layer - 1 : r.layer] or right)
    ]
    yield mark(model.name, "a wrong name of a layer", "absent", "", ", ".join(wrong)) | {
        "kind": "layer"
    }


def planted_claims(
    learners: Mapping[str, Callable[[Draw], Learner]], bench: Bench
) -> Iterator[Row]:
    name, turn = _in_turn(list(learners), bench.seed)
    model = drawn(name, learners[name], bench.seed, turn)
    found = searched(model, bench)
    yield mark(model.name, "its name", "present", name, accepted(found))
    yield from _wrong_names(model, found, [name])
    yield from _rates(model, found) if accepted(found) == name else ()


def _rates(model: Model, found: Found) -> Iterator[Row]:
    """Yields claims on each rate of the answer's step, for the learners that state theirs."""
    steps = _learner(model).steps
    rows = found["program_constants"].query("constant == 'rate_y'")
    for row in rows[rows["program"] == accepted(found)].itertuples():
        if isinstance(step := steps[row.layer - 1], PlantedStep):
            value, claim = f"{step.rate_y:.4g}", f"rate_y at layer {row.layer}"
            is_near, is_inside = (
                abs(row.value / step.rate_y - 1) <= TOLERANCE,
                row.low <= step.rate_y <= row.high,
            )
            yield mark(model.name, claim, "rate", value, f"{row.value:.4g}", is_near)
            bounds = f"{row.low:.4g} to {row.high:.4g}"
            yield mark(model.name, f"the interval of {claim}", "interval", value, bounds, is_inside)


def size_claims(bench: Bench) -> Iterator[Row]:
    """The models are the first of `planted_claims`, which has the size between these two."""
    name, turn = _in_turn(list(LEARNERS), bench.seed)
    model = drawn(name, LEARNERS[name], bench.seed, turn)
    names = [accepted(searched(model, bench, size)) or None for size in SIZES[::2]]
    is_steady = set(names) <= {name, None}
    yield mark(model.name, f"its names at {SIZES[::2]} prompts", "absent", name, names, is_steady)


def near_miss_claims(bench: Bench) -> Iterator[Row]:
    name, turn = _in_turn(list(OUTSIDERS), bench.seed)
    model = drawn(name, OUTSIDERS[name], bench.seed, turn)
    found = searched(model, bench)
    yield mark(model.name, "any name", "value", "", accepted(found))
    yield from _wrong_names(model, found, OUTSIDERS[name].kin)


def untrained_claims(bench: Bench) -> Iterator[Row]:
    model = fresh(bench.seed)[0]
    found = searched(model, bench, SIZES[0])
    yield mark(model.name, "any program", "absent", "", accepted(found)) | _about(model, found)


_OF_LAYERS = Rate("models with no layer identified by a wrong name", ["layer"])
_PLANTED = [
    Rate("the right name", ["present"], 0.9),
    Rate("no wrong name", ["absent"], 58 / 60),
    _OF_LAYERS,
    Rate(f"rates within {TOLERANCE:.0%}", ["rate"]),
    Rate("rates inside their 95% interval", ["interval"]),
]
_NEAR = [Rate("no wrong name", ["absent"], 30 / 32), Rate("no name at all", ["value"]), _OF_LAYERS]
SUITES = [
    Suite("planted programs", partial(planted_claims, LEARNERS), 60, _PLANTED),
    Suite(
        "planted programs of two rules",
        partial(planted_claims, MIXED),
        12,
        [replace(one, target=None) for one in _PLANTED],
        0,
    ),
    Suite(
        "planted programs at other sizes",
        size_claims,
        len(LEARNERS),
        [Rate("the same name, or none", target=1.0)],
        0,
    ),
    Suite("algorithms outside the grammar", near_miss_claims, 2 * len(OUTSIDERS), _NEAR),
    Suite(
        "untrained nets, for a program",
        untrained_claims,
        6,
        [Rate("models with no program accepted", target=1.0)],
    ),
]
