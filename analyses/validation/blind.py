"""Blind suites: models drawn at random, with claims that follow from the draw alone.

Where the draw leaves the answer open, such as whether a half-converged iterate is w_OLS, no claim
is made. That is settled before the model runs. An iterate counts as w_OLS only once it leaves under
5% of it, and a sum that later steps partly repair may be `stored` or `used`. Planted solvers are
code, and not weights, so their twins are random MLPs that also average over earlier tokens.
"""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.analyses.behaviour.competence import does_its_task
from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS
from icl_lens.analyses.steps.alignment import ALIGNMENT
from icl_lens.analyses.validation.suite import ERRORS, Bench, Rate, Suite, mark
from icl_lens.models.wired.blueprints import Blueprint
from icl_lens.models.wired.fresh import fresh
from icl_lens.models.wired.planted import Planted
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Row
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.references.iterates import FAMILIES, stable_step_size

TARGETS = ["xty", "xtx", "w_ols"]
N_PROMPTS, N_FOR_UNTRAINED = 1000, 500
CONVERGED = 0.05
"""An iterate is w_OLS if it leaves less than this share of it."""

NOTHING, HELD = ("not_found",), ("stored", "used")
Allowed = tuple[str, ...]
"""The verdicts that are right. Empty where the draw leaves it open."""


def planted_verdicts(plan: Blueprint, layer: int) -> dict[str, Allowed]:
    jobs, steps = plan.jobs[: layer + 1], plan.steps_so_far[layer]
    solves, is_last = "update" in plan.jobs, "answer" in jobs
    if "gather" not in jobs:
        sums = ("pooled",) if "multiply" in jobs else NOTHING
        return {"xty": sums, "xtx": sums if solves else NOTHING, "w_ols": NOTHING}
    feeds_answer = solves and not plan.is_decoy
    # Sums are read in full before the first update, and not at all after the last.
    read = {0: ("used",), plan.steps_so_far[-1]: ("stored",)}.get(steps, HELD)
    xty = read if feeds_answer else ("used",)
    xtx = read if feeds_answer else ("stored",) if solves else NOTHING
    w: Allowed = NOTHING if not steps or (plan.algorithm, steps) == ("gd", 1) else ()
    if steps and _is_converged(plan, steps):
        is_final = steps == plan.steps_so_far[-1]
        w = ("stored",) if plan.is_decoy else ("used",) if is_final else HELD
    verdicts = {"xty": xty, "xtx": xtx, "w_ols": w}
    if is_last:  # only the answer is read from it
        return {name: ("stored",) if "used" in one else one for name, one in verdicts.items()}
    return verdicts


def _is_converged(plan: Blueprint, steps: int) -> bool:
    if plan.algorithm == "solve":
        return True
    prompts = Linear(n_dims=plan.n_dims).sample(500, plan.k, seeded(0, "converged"))
    eta, w = stable_step_size(plan.k, plan.n_dims), prompts.latents["w"]
    [iterate] = FAMILIES[plan.algorithm].iterates(prompts.x, prompts.y, eta, [steps])
    return bool((iterate - w).square().mean() < CONVERGED * w.square().mean())


def planted_step(plan: Blueprint, layer: int) -> tuple[str, int | str | None]:
    """Returns the algorithm and the step that the layer's answer has reached."""
    steps = plan.steps_so_far[layer]
    if plan.jobs[layer] == "answer" and (plan.is_decoy or not steps):
        return "gd", 1
    if not steps:
        return "gd", None
    return ("gd", "converged") if plan.algorithm == "solve" else (plan.algorithm, steps)


def solver_claims(bench: Bench) -> Iterator[Row]:
    plan = Blueprint.draw(bench.seed)
    model = Planted(plan)
    tables = bench.run("attribute", model, targets=TARGETS, k=plan.k, n_prompts=N_PROMPTS)
    verdicts = VERDICTS.of(tables).set_index(["target", "layer"])
    alignment = ALIGNMENT.of(tables).set_index(["algorithm", "layer"])
    rows = []
    for layer in range(1, len(plan.jobs)):  # layer 0 is its own floor, so it cannot be wrong
        for target, allowed in planted_verdicts(plan, layer).items():
            found = verdicts.loc[(target, layer), "verdict"]
            claim = f"verdict on {target} at layer {layer}"
            rows += [verdict_mark(model.name, claim, allowed, found)] if allowed else []
        algorithm, step = planted_step(plan, layer)
        row = alignment.loc[algorithm, layer]
        found = "converged" if row["at_limit"] else None if pd.isna(row["steps"]) else row["steps"]
        kind = "absent" if step is None else "value"
        rows.append(mark(model.name, f"{algorithm} steps at layer {layer}", kind, step, found))
    tokens = model.token_map(plan.k)
    home = tokens.names[tokens.labels[-1] if plan.home == "y" else tokens.query]
    token = verdicts.loc[("xty", plan.jobs.index("gather")), "token"]
    rows.append(mark(model.name, "the token that gathers xty", "value", home, str(token)))
    return ({**row, "about": str(plan)} for row in rows)


def verdict_mark(model: str, claim: str, allowed: Allowed, found: str) -> Row:
    kind = "absent" if allowed == NOTHING else "present"
    row = mark(model, claim, kind, " or ".join(allowed), found, found in allowed)
    is_too_high = RUNGS.index(found) > RUNGS.index(allowed[-1])
    return {**row, "error": ERRORS["absent"]} if is_too_high else row


def untrained_claims(bench: Bench, with_factory: bool = True, n_blocks: int = 2) -> Iterator[Row]:
    """Claims that nothing is found in an untrained net. Every tenth net gets MLP probes too."""
    model, about = fresh(bench.seed, with_factory, n_blocks)
    kinds = ["linear", "mlp"] if bench.seed % 10 == 9 else ["linear"]
    tables = bench.run("probe", model, targets=TARGETS, heads=kinds, k=4, n_prompts=N_FOR_UNTRAINED)
    places = PROBE_VERDICTS.of(tables).query("found").itertuples()
    found = [f"{one.target} at layer {one.layer} ({one.head})" for one in places]
    found += ["does its task"] if does_its_task(tables) else []
    claim = "any finding" if with_factory else "any finding, without its factory"
    yield {**mark(model.name, claim, "absent", "", "; ".join(found)), "about": about}


_RATES = [
    Rate("claims that are right", target=0.97),
    Rate("planted facts that are not missed", ["present"], error="miss"),
    Rate("claims with no false finding", ["present", "absent"], error="false finding"),
    Rate("steps and tokens that are exact", ["value"]),
]
_CLEAN = "models with no false finding"
_without_factory = partial(untrained_claims, with_factory=False)
_deep = partial(untrained_claims, n_blocks=10)
"""Most layers of these nets have a floor that is carried over from other depths."""
SOLVERS = Suite("planted solvers", solver_claims, 16, _RATES)
UNTRAINED = Suite("untrained nets", untrained_claims, 100, [Rate(_CLEAN, target=0.95)], n_quick=3)
WITHOUT_FACTORY = Suite("untrained nets, without a factory", _without_factory, 30, [Rate(_CLEAN)])
DEEP = Suite("deep untrained nets", _deep, 60, [Rate(_CLEAN, target=0.95)])
SUITES = [SOLVERS, UNTRAINED, DEEP, WITHOUT_FACTORY]
