"""Whether the model is as unsure as it should be."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.behaviour.calibration import IS_CALIBRATED, Calibration, surely_off
from icl_lens.analyses.behaviour.forecasts import CALIBRATION, CALIBRATION_MEANS, LEVELS
from icl_lens.reports.canvas import Chart, Plot, band, key, legend_below, panels
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.lead import DOES_IT
from icl_lens.reports.names import GREY, colour, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import precise
from icl_lens.storage.tables import Tables

CLAIMS = {
    "calibrated": "The model's intervals are calibrated.",
    "overconfident": "The model is overconfident: its intervals hold too few labels.",
    "underconfident": "The model is underconfident: its intervals hold too many labels.",
    "off both ways": "The model's intervals hold too few labels in places, and too many in others.",
    "undecided": "This run cannot tell whether the model's intervals are calibrated.",
}
TITLES = {"nll": "Negative log-likelihood"}
TITLES |= {name: f"Labels in the central {level:.0%} interval" for name, level in LEVELS.items()}


def _quoted(row: pd.Series, column: str = "value", prefix: str = "", digits: int = 3) -> str:
    return precise(row[column], row[f"{prefix}low"], row[f"{prefix}high"], digits)


def findings(tables: Tables) -> Iterator[Finding]:
    rows, answer = Rows(tables), IS_CALIBRATED.answers(tables)["model"]
    means = rows.take(CALIBRATION_MEANS, CALIBRATION_MEANS.of(tables))
    means = means.set_index(["predictor", "metric"])
    ours, more = means.loc["model"], ""
    likelihood = f"Its negative log-likelihood is {_quoted(ours.loc['nll'])}"
    limit = "Wide intervals can be calibrated too, and this task has no posterior to set beside it."
    if pd.notna(ours.loc["nll", "gap"]):
        likelihood += f", and the exact posterior's is {_quoted(means.loc['bayes', 'nll'])}"
        gap, limit = _quoted(ours.loc["nll"], "gap", "gap_", 2), ""
        more = f"Paired over prompts, it exceeds the exact posterior's by {gap}."
    said = partial(Finding, figures=["calibration"], decision=IS_CALIBRATED, more=more)
    yield said(rows, CLAIMS[answer], f"{_coverage(rows)} {likelihood}.", limit)


def _coverage(rows: Rows) -> str:
    """Returns a sentence on the mean coverage, and on each k where it is surely off."""
    means = rows.take(CALIBRATION_MEANS, CALIBRATION_MEANS.of(rows.tables))
    ours = means[means["predictor"] == "model"].set_index("metric")
    off = rows.take(CALIBRATION, surely_off(rows.tables).dropna(subset="k"))
    ways = [
        f"too {'many' if is_over else 'few'} at k = {listing(sorted(set(own['k'].astype(int))))}"
        for is_over, own in off.groupby(off["excess"] > 0)
    ]
    return (
        f"Averaged over k, its central {listing(f'{level:.0%}' for level in LEVELS.values())} "
        f"intervals hold {listing(_quoted(ours.loc[name]) for name in LEVELS)} of the labels"
        f"{'; they hold ' + ', and '.join(ways) if ways else ''}."
    )


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    return (
        "On the same prompts, we scored the predicted distributions by the negative log-likelihood "
        "of the noisy labels, and by the coverage of their central intervals."
    )


def charts(tables: Tables) -> Iterator[Chart]:
    caption = (
        "Left: lower is better, and no predictor can beat Bayes on the task's own prompts. Beside "
        "it: a calibrated predictor lies on the dashed line, and an overconfident one below it. "
        "Bands and bars are 95% intervals, and the points at the right are means over k."
    )
    drawing = partial(by_k, CALIBRATION.of(tables), CALIBRATION_MEANS.of(tables))
    yield Chart("calibration", caption, drawing, [CALIBRATION.name, CALIBRATION_MEANS.name])


def by_k(table: pd.DataFrame, means: pd.DataFrame) -> Plot:
    figure, axes = panels(1, len(TITLES), 2.6)
    for ax, (metric, title) in zip(axes[0], TITLES.items(), strict=True):
        own = table[table["metric"] == metric]
        for name, rows in own.groupby("predictor", sort=False):
            band(ax, rows, "k", "value", colour(name), name)
        for i, mean in enumerate(means[means["metric"] == metric].itertuples()):
            at, ink = table["k"].max() * (1.08 + 0.04 * i), colour(mean.predictor)
            ax.vlines(at, mean.low, mean.high, color=ink)
            ax.plot(at, mean.value, "d", color=ink, markersize=3.5)
        key(ax, "mean over k", marker="d", markersize=3.5)
        ax.set(
            title=title, xlabel="examples seen, k", ylabel="share" if metric in LEVELS else "nats"
        )
        if level := LEVELS.get(metric):
            ax.axhline(level, color=GREY, linestyle="--", label="calibrated")
            ax.set_ylim(min(level - 0.1, own["low"].min()), max(level + 0.1, own["high"].max()))
    return legend_below(figure)


def lead(tables: Tables) -> dict[str, str]:
    return {DOES_IT: f"{CLAIMS[IS_CALIBRATED.answers(tables)['model']]} {_coverage(Rows(tables))}"}


PRESENTER = Presenter(Calibration, "Is it calibrated?", charts, findings, lead=lead, method=method)
