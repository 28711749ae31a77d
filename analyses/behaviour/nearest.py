"""Whether the model does its task, and which algorithm it is nearest."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import pandas as pd

from icl_lens.analyses.analysis import Analysis, Study
from icl_lens.analyses.behaviour.comparison import Comparison, compare_behaviour
from icl_lens.analyses.behaviour.competence import COMPETENCE, Competence, does_its_task
from icl_lens.analyses.decisions import Decision
from icl_lens.stats.significance import clears, error_below, threshold
from icl_lens.storage.columns import ERROR, Column
from icl_lens.storage.journal import Journal, Piece
from icl_lens.storage.tables import Tables, TableSpec

SOLVED = 0.05
"""Solving the task means an error below this share of a constant answer's."""
NEAR_BEST = 0.05
"""Matching the best reference means an excess below this share of that reference's own error."""

_OWN = {
    "metric": Column(
        "text",
        "`mse`, `spd`, `ilwd`, or the share that is `misclassified`. `excess` is the model's mse "
        "less the best reference's at that k, and `excess_over_zero` less `zero`'s, both paired",
    ),
    "value": Column("number", "The metric's mean over prompts", ERROR),
    "fit_r2": Column("number", "For ILWD, how well a linear function fits the model's answers"),
    "gap": Column("number", "The paired excess over the metric's lowest row", ERROR),
    "n_k": Column("whole", "How many values of k are averaged"),
}
_WHAT = "model* metric* predictor* reference* shift*"
_BY_K = f"{_WHAT} k* value low high fit_r2 noise*"
_OVER_K = f"{_WHAT} value low high gap gap_low gap_high n_k"
BEHAVIOUR = TableSpec("behaviour", "Errors and distances, by k", _BY_K, **_OWN)
BEHAVIOUR_MEANS = TableSpec("behaviour_means", "The same, averaged over k", _OVER_K, **_OWN)
DOES_TASK = Decision("does the task")
NEAREST_BY = Decision("nearest by {}")


class Behaviour(Analysis):
    tables = (BEHAVIOUR, BEHAVIOUR_MEANS)
    commands = ("compare", "report")
    takes = ("to", "shift", "noise", "k", "n_prompts", "step_size", "max_memory")
    is_quick = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        alone = study.command == "compare"  # in a report, k and n_prompts are the probes'
        options = self.options if alone else self.options.only("to", "max_memory")
        if not alone and study.source.task.is_costly:
            longest = study.source.n_points - 1
            ks = sorted({max(1, longest * tenths // 10) for tenths in (1, 2, 3, 5, 7, 10)})
            options = options.model_copy(update={"k": ks, "n_prompts": 1000})
        plan = replace(Comparison.of(study.source.model, options), is_judged=True)
        self.measure = cache(lambda journal: compare_behaviour(self.plan, journal))
        is_plain = plan.shift.kind == "none" and plan.task.noise == plan.model.task.noise
        if is_plain and Competence in study.analyses and study[Competence].k in plan.ks:
            plan = replace(plan, competence_k=study[Competence].k)
            study[Competence].measured_by = self.measure
        self.plan: Comparison = plan
        study.settings |= self.plan.settings() if alone else {"compare": self.plan.settings()}
        study.notes += self.plan.notes()

    def n_points_run(self) -> float:
        return self.plan.n_points_run()

    def run(self, journal: Journal) -> list[Piece]:
        return [spec.piece(self.measure(journal).rows[spec.name]) for spec in self.tables]

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        if has_many_conditions(BEHAVIOUR.of(tables)):
            return
        yield _solves(tables)
        for metric in ("spd", "ilwd") if BEHAVIOUR_MEANS.name in tables else ():
            rule = "the lowest mean over k; a tie unless the paired gap clears a corrected interval"
            yield NEAREST_BY.about(metric).record(ranking(BEHAVIOUR_MEANS.of(tables), metric), rule)


def has_many_conditions(behaviour: pd.DataFrame) -> bool:
    return len(behaviour[["model", "shift", "noise"]].drop_duplicates()) > 1


def at_largest_k(behaviour: pd.DataFrame, metric: str = "mse") -> pd.DataFrame:
    """Returns a metric's rows at the largest k, by predictor, the lowest first."""
    last = behaviour[(behaviour["metric"] == metric) & (behaviour["k"] == behaviour["k"].max())]
    return last.set_index("predictor").sort_values("value", kind="stable")


def _excess(behaviour: pd.DataFrame, metric: str, reference: str) -> pd.Series:
    """Returns the model's error less a reference's. Older tables lack the paired row, so their
    interval is made from the ends of the two errors' intervals."""
    if len(paired := at_largest_k(behaviour, metric)):
        return paired.iloc[0]
    ours, theirs = (at_largest_k(behaviour).loc[name] for name in ("model", reference))
    ends = {"low": ours["low"] - theirs["high"], "high": ours["high"] - theirs["low"]}
    return pd.Series({"value": ours["value"] - theirs["value"], **ends})


def _solves(tables: Tables) -> Piece:
    """Decides how well the model does the task. The decision's subject is the best reference.

    If the labels' mean is not 0, a constant beats zero, and errors are held against the constant's.
    """
    errors, constant = at_largest_k(BEHAVIOUR.of(tables)), math.inf
    if COMPETENCE.name in tables and set(errors["shift"]) == {"none"}:
        constant = COMPETENCE.of(tables)["constant"].iloc[0]
    model, others = errors.loc["model"], errors.drop("model")
    if "zero" not in others.index:
        answer = "no verdict"
    elif not _excess(BEHAVIOUR.of(tables), "excess_over_zero", "zero")["high"] < 0:
        answer = "not shown to beat zero"
    elif not does_its_task(tables):
        answer = "no verdict"
    elif model["high"] <= SOLVED * min(constant, others.loc["zero", "value"]):
        answer = "solves"
    else:
        answer = _against_the_best(others, _excess(BEHAVIOUR.of(tables), "excess", others.index[0]))
    rule = (
        f"at the largest k, solving the task takes an error that is surely below {SOLVED:.0%} of a "
        "constant answer's, and matching the best reference takes an excess over that one's error "
        f"that is surely below {NEAR_BEST:.0%} of it"
    )
    return DOES_TASK.record({next(iter(others.index), "none"): answer}, rule)


def _against_the_best(others: pd.DataFrame, excess: pd.Series) -> str:
    """The best reference is chosen and scored on the same prompts, so it looks better than it is.
    The interval that shows the model to be worse is thus widened for the number of references."""
    if excess["high"] <= NEAR_BEST * others["value"].iloc[0]:
        return "matches it"
    is_short = clears(excess["value"], error_below(excess, "value"), 0, threshold(2 * len(others)))
    return "beats zero" if is_short else "may match it"


def ranking(means: pd.DataFrame, metric: str) -> dict[str, str]:
    """Returns the references in order, each as `nearest`, `ties` or `further`."""
    own = means[means["metric"] == metric].sort_values("value", kind="stable")
    further = clears(own["gap"], error_below(own, "gap", "gap_"), 0, threshold(len(own) ** 2))
    words = ["nearest", *("further" if is_further else "ties" for is_further in further.iloc[1:])]
    return dict(zip(own["reference"], words, strict=False))


def nearest_algorithms(means: pd.DataFrame, metric: str) -> list[str]:
    return [name for name, word in ranking(means, metric).items() if word != "further"]
