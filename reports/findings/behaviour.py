"""Whether the model does the task, and which algorithm it is nearest."""

from collections.abc import Iterator

import pandas as pd

from icl_lens.analyses.claims import nearest_algorithms
from icl_lens.analyses.evidence import Tables
from icl_lens.reports.findings.wording import Finding, small, with_interval
from icl_lens.reports.names import algorithm_label, listing

NEAR_BEST = 0.05
"""Solving the task means an error this close to the best reference's, as a share of `zero`'s."""


def findings(tables: Tables) -> Iterator[Finding]:
    yield _solves(tables["behaviour"])
    if "behaviour_means" in tables and "spd" in set(tables["behaviour_means"]["metric"]):
        yield _nearest(tables["behaviour_means"], tables["behaviour"])


def _under(behaviour: pd.DataFrame) -> str:
    row = behaviour.iloc[0]
    changes = [f"the shift {row['shift']}"] * (row["shift"] != "none")
    changes += [f"label noise of {row['noise']:g}"] if pd.notna(row["noise"]) else []
    return f" under {listing(changes)}" if changes else ""


def _solves(behaviour: pd.DataFrame) -> Finding:
    k, under = behaviour["k"].max(), _under(behaviour)
    errors = behaviour[(behaviour["metric"] == "mse") & (behaviour["k"] == k)].set_index(
        "predictor"
    )
    model, others = errors.loc["model"], errors.drop("model").sort_values("value", kind="stable")
    evidence = f"After {k} examples{under}, its squared error is {with_interval(model, 'value')}."
    if len(others):
        best = others.iloc[0]
        name = algorithm_label(best.name)
        evidence += f" The best reference, {name}, has {with_interval(best, 'value')}."
    if "zero" not in others.index:
        return Finding(
            "The model's error, with no verdict, since zero was not a reference.", evidence
        )
    zero = others.loc["zero"]
    if best.name != "zero":
        evidence += f" Predicting zero gives {small(zero['value'])}."
    if model["high"] >= zero["low"]:
        limit = "Anything decoded from it says little about in-context learning."
        return Finding("The model is not shown to beat predicting zero.", evidence, limit)
    if model["value"] <= NEAR_BEST * zero["value"]:
        return Finding("The model solves the task.", evidence)
    if model["value"] <= best["value"] + NEAR_BEST * zero["value"]:
        return Finding("The model does about as well as the best reference, or better.", evidence)
    return Finding(
        "The model beats predicting zero, but falls short of the best reference.", evidence
    )


def _nearest(means: pd.DataFrame, behaviour: pd.DataFrame) -> Finding:
    spd = means[means["metric"] == "spd"].sort_values("value", kind="stable")
    tied = [algorithm_label(name) for name in nearest_algorithms(means, "spd")]
    if len(spd) == 1:
        claim = f"Its distance from {tied[0]}."
    elif len(tied) == 1:
        claim = f"Of the algorithms tried, its predictions are nearest {tied[0]}."
    else:
        claim = f"Its predictions are nearest {listing(tied)}, which this run cannot tell apart."
    shown = spd.head(len(tied) + 1).iterrows()
    parts = [
        f"{with_interval(row, 'value')} to {algorithm_label(row['reference'])}" for _, row in shown
    ]
    n_k = spd["n_k"].iloc[0]
    over = f"Averaged over {n_k} values of k" if n_k > 1 else "At one value of k"
    evidence = f"{over}{_under(behaviour)}, the SPD is {listing(parts)}."
    if len(spd) > 1:
        by_weights = [algorithm_label(name) for name in nearest_algorithms(means, "ilwd")]
        evidence += f" By implicit weights (ILWD) it is nearest {listing(by_weights)}."
    worst = behaviour["fit_r2"].min()
    limit = f"A linear function of the query fits its answers with R² of {worst:.3f} or more."
    return Finding(claim, evidence, "" if pd.isna(worst) else limit)
