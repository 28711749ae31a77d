"""Whether the model does the task, and which algorithm it is nearest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.artist import setp
from matplotlib.axes import Axes

from icl_lens.analyses.behaviour.nearest import (
    BEHAVIOUR,
    BEHAVIOUR_MEANS,
    DOES_TASK,
    NEAREST_BY,
    Behaviour,
    at_largest_k,
    has_many_conditions,
)
from icl_lens.analyses.programs.conclusions import PROGRAM
from icl_lens.analyses.published.papers import PUBLISHED
from icl_lens.reports.canvas import Chart, Plot, band, legend_below, panels, ranked, text
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.lead import COMPUTES, DOES_IT
from icl_lens.reports.names import GREY, algorithm_label, colour, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import DOWN, fixed, precise, small, with_interval
from icl_lens.storage.tables import Tables

SMALLEST = 1e-5
"""Log axes stop here, since exact algorithms reach rounding error."""
LARGEST = 1e3
"""A curve that diverges leaves its panel here, so that the others can be read."""

TITLES = {
    "mse": "Squared error",
    "misclassified": "Share of queries misclassified",
    "spd": "SPD: distance from the model's predictions",
    "ilwd": "ILWD: distance from the model's weights",
}
CLAIMS = {
    "no verdict": "The model's error gets no verdict, which needs the error of predicting zero, "
    "and a model that beats a constant.",
    "not shown to beat zero": "The model is not shown to beat predicting zero.",
    "solves": "The model solves the task.",
    "matches it": "The model does about as well as the best reference, or better.",
    "beats zero": "The model beats predicting zero, but falls short of the best reference.",
    "may match it": "The model beats predicting zero, and this run cannot tell whether it matches "
    "the best reference.",
}
PLAINLY = {
    "no verdict": "This run cannot say.",
    "not shown to beat zero": "It is not shown to do better than answering 0.",
    "solves": "Yes.",
    "matches it": "Yes, about as well as the best algorithm tried, or better.",
    "beats zero": "In part.",
    "may match it": "At least in part.",
}


def findings(tables: Tables) -> Iterator[Finding]:
    for best, answer in DOES_TASK.answers(tables).items():
        yield _solves(tables, best, answer)
    if _tied(tables, "spd"):
        yield _nearest(tables)


def lead(tables: Tables) -> dict[str, str]:
    said = {}
    for best, answer in DOES_TASK.answers(tables).items():
        said[DOES_IT] = f"{PLAINLY[answer]} {_solves(tables, best, answer).evidence}"
    if (tied := _tied(tables, "spd")) and not PROGRAM.subjects(tables, "accepted"):
        said[COMPUTES] = f"Of the usual algorithms, its answers are nearest {listing(tied)}."
    return said


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    table = BEHAVIOUR.of(tables)
    names = table[table["metric"] == "mse"]["predictor"].unique()
    others = listing([algorithm_label(name) for name in names if name != "model"] or ["nothing"])
    n_prompts = settings.get("compare", settings).get("n_prompts")
    ks = " to ".join(map(str, sorted({table["k"].min(), table["k"].max()})))
    weights = " and implicit linear weights (ILWD)" if "ilwd" in set(table["metric"]) else ""
    return (
        f"On {f'{n_prompts} ' if n_prompts else ''}fresh prompts (Garg et al., 2022) with "
        f"{ks} examples, we compared the model with {others}, "
        f"by error, squared prediction difference (SPD){weights} (Akyürek et al., 2023)."
    )


def _tied(tables: Tables, metric: str) -> list[str]:
    return list(map(algorithm_label, NEAREST_BY.about(metric).subjects(tables, "nearest", "ties")))


def _under(behaviour: pd.DataFrame) -> str:
    row = behaviour.iloc[0]
    changes = [] if row["shift"] == "none" else [f"the shift {row['shift']}"]
    changes += [f"label noise of {row['noise']:g}"] if pd.notna(row["noise"]) else []
    return f" under {listing(changes)}" if changes else ""


def _solves(tables: Tables, best: str, answer: str) -> Finding:
    rows, behaviour = Rows(tables), BEHAVIOUR.of(tables)
    errors = at_largest_k(behaviour).reset_index()
    errors = rows.take(BEHAVIOUR, errors[errors["predictor"].isin(["model", best, "zero"])])
    errors, k = errors.set_index("predictor"), errors["k"].max()
    ours, others = with_interval(errors.loc["model"], "value"), []
    if best in errors.index:
        theirs = with_interval(errors.loc[best], "value")
        others.append(f"the best reference, {algorithm_label(best)}, has {theirs}")
    if best != "zero" and "zero" in errors.index:
        others.append(f"predicting zero gives {small(errors.loc['zero', 'value'])}")
    evidence = f"After {k} examples{_under(errors)}, its squared error is {ours}."
    evidence += f" On the same prompts, {', and '.join(others)}." if others else ""
    more = ""
    for excess in rows.take(BEHAVIOUR, at_largest_k(behaviour, "excess")).itertuples():
        gap = precise(excess.value, excess.low, excess.high, 2)
        more = f"Paired over prompts, the model's error less that reference's is {gap}."
    limit = "Anything decoded from it says little about in-context learning."
    return Finding(
        rows,
        CLAIMS[answer],
        evidence,
        limit if answer == "not shown to beat zero" else "",
        more=more,
        figures=["errors" if has_many_conditions(behaviour) else "behaviour"],
        decision=DOES_TASK,
    )


def _nearest(tables: Tables) -> Finding:
    rows, tied = Rows(tables), _tied(tables, "spd")
    means, behaviour = BEHAVIOUR_MEANS.of(tables), BEHAVIOUR.of(tables)
    spd = means[means["metric"] == "spd"].sort_values("value", kind="stable")
    if len(spd) == 1:
        claim = f"Its distance from {tied[0]}."
    elif len(tied) == 1:
        claim = f"Of the algorithms tried, its predictions are nearest {tied[0]}."
    else:
        claim = f"Its predictions are nearest {listing(tied)}, which this run cannot tell apart."
    is_tied = spd["reference"].map(algorithm_label).isin(tied)
    shown = rows.take(BEHAVIOUR_MEANS, pd.concat([spd[is_tied], spd[~is_tied].head(1)]))
    parts = [
        f"{with_interval(row, 'value')} to {algorithm_label(row['reference'])}"
        for row in shown.to_dict("records")
    ]
    n_k = shown["n_k"].iloc[0]
    over = f"Averaged over {n_k} values of k" if n_k > 1 else "At one value of k"
    evidence, limit = f"{over}{_under(behaviour)}, the SPD is {listing(parts)}.", ""
    if len(spd) > 1 and (by_weights := _tied(tables, "ilwd")):
        is_named = means["reference"].map(algorithm_label).isin(by_weights)
        rows.take(BEHAVIOUR_MEANS, means[is_named & (means["metric"] == "ilwd")])
        evidence += f" By implicit weights (ILWD) it is nearest {listing(by_weights)}."
    if behaviour["fit_r2"].notna().any():
        worst = rows.take(BEHAVIOUR, behaviour.loc[behaviour["fit_r2"].idxmin()])
        least = fixed(worst["fit_r2"], DOWN, 3)
        limit = f"A linear function of the query fits its answers with R² of {least} or more."
    figures = [] if has_many_conditions(behaviour) else ["nearest"]
    return Finding(rows, claim, evidence, limit, figures=figures, decision=NEAREST_BY.about("spd"))


def charts(tables: Tables) -> Iterator[Chart]:
    table = BEHAVIOUR.of(tables)
    reading = "Bands are 95% intervals. A line that leaves by the bottom is exact there."
    if has_many_conditions(table):
        if table["shift"].str.startswith("scale").any():
            reading += " Errors under a scale are divided by its square, so that zero scores 1."
        drawing = partial(by_condition, table, PUBLISHED.of(tables))
        yield Chart("errors", f"Lower is better. {reading}", drawing)
    else:
        nearest = "Beside it: the lowest line is the algorithm that the model is nearest."
        caption = f"Left: lower is better. {nearest} {reading}"
        yield Chart("behaviour", caption, partial(by_k, table))
        if _tied(tables, "spd"):
            caption = "The same distances, averaged over k, with 95% intervals."
            drawing = partial(averages, BEHAVIOUR_MEANS.of(tables))
            yield Chart("nearest", caption, drawing, [BEHAVIOUR_MEANS.name])


def averages(means: pd.DataFrame) -> Plot:
    groups = [(m, rows) for m in ("spd", "ilwd") if len(rows := means[means["metric"] == m])]
    figure, axes = panels(1, len(groups), 0.7 + 0.22 * len(groups[0][1]))
    for ax, (metric, rows) in zip(axes[0], groups, strict=True):
        ranked(ax, rows.assign(name=rows["reference"].map(algorithm_label)), "value", SMALLEST)
        ax.set(xlabel=f"{metric.upper()} to the model, averaged over k")
    return figure


def by_k(behaviour: pd.DataFrame) -> Plot:
    behaviour = behaviour[behaviour["metric"].isin(TITLES)]
    metrics = [metric for metric in TITLES if metric in set(behaviour["metric"])]
    figure, axes = panels(1, len(metrics), 3.0, sharey=True)
    for ax, metric in zip(axes[0], metrics, strict=True):
        own = behaviour[behaviour["metric"] == metric]
        names = own["predictor" if metric in ("mse", "misclassified") else "reference"]
        _curves(ax, own.assign(name=names), names.unique())
        ax.set(title=TITLES[metric], xlabel="examples seen, k", yscale="log")
    positive = behaviour["low"][behaviour["low"] > SMALLEST]
    bottom = max(SMALLEST, positive.min() / 2) if len(positive) else SMALLEST
    axes[0, 0].set(ylabel="squared, over the task's scale")
    axes[0, 0].set_ylim(bottom, max(2 * behaviour["high"].max(), 10 * SMALLEST))
    return legend_below(figure)


def _curves(ax: Axes, table: pd.DataFrame, names: Iterable[str]) -> None:
    """Draws a line for each name. Names that share a colour get different dashes."""
    every_k, seen = pd.DataFrame({"k": sorted(set(table["k"]))}), Counter[str]()
    for name in names:
        dashes = ["-", "-.", ":"][seen[colour(name)] % 3]
        style: dict[str, Any] = {"linestyle": dashes, "linewidth": 2 if name == "model" else 1.1}
        seen[colour(name)] += 1
        if len(rows := table[table["name"] == name]):
            rows = every_k.merge(rows, how="left")  # a k with no finite mean leaves a gap
            band(ax, rows, "k", "value", colour(name), algorithm_label(name), **style)


def by_condition(behaviour: pd.DataFrame, published: pd.DataFrame) -> Plot:
    """Draws the errors by k, with a panel for each model, shift and noise."""
    errors = behaviour[behaviour["metric"] == "mse"]
    groups = list(errors.groupby(["model", "shift", "noise"], sort=False, dropna=False))
    columns = 2 if len(groups) in (1, 2, 4) else 3 if len(groups) <= 6 else 5
    rows = -(-len(groups) // columns)
    figure, axes = panels(rows, columns, 3.4 / rows**0.5, sharex=True, sharey=True)
    several = errors["model"].nunique() > 1
    marks = published.dropna(subset="k")
    for ax, ((model, shift, noise), own) in zip(axes.T.flat, groups, strict=False):
        _curves(ax, own.assign(name=own["predictor"]), errors["predictor"].unique())
        here = marks[(marks["model"] == model) & (marks["shift"] == shift) & pd.isna(noise)]
        for mark in here.itertuples():
            place = (mark.k, float(mark.published))
            ax.plot(*place, "*", color=colour(mark.predictor), markersize=9, mec="white", mew=0.4)
            ax.plot([], [], "*", color=GREY, markersize=7, label="published")
        sigma = pd.notna(noise) and f"σ = {noise:g}"
        parts = [several and text(model), shift != "none" and text(shift), sigma]
        ax.set(title=", ".join(filter(None, parts)) or "no shift", yscale="log")
    top = min(1.2 * errors["high"].max(), 4 * errors[errors["predictor"] == "model"]["high"].max())
    axes[0, 0].set_ylim(max(SMALLEST / 10, errors["low"].min() / 1.5), min(top, LARGEST))
    setp(axes[:, 0], ylabel="squared error")
    setp(axes[-1], xlabel="examples seen, k")
    return legend_below(figure)


TITLE = "Does the model solve the task, and which algorithm is it nearest?"
PRESENTER = Presenter(Behaviour, TITLE, charts, findings, lead=lead, method=method)
