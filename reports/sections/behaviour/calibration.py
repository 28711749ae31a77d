"""Whether the model is as unsure as it should be."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.behaviour.calibration import IS_CALIBRATED, Calibration, surely_off
from icl_lens.analyses.behaviour.forecasts import CALIBRATION, CALIBRATION_MEANS, LEVELS
from icl_lens.reports.canvas import Chart, Plot, band, legend_below, panels
from icl_lens.reports.lead import DOES_IT
from icl_lens.reports.names import GREY, colour, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import Finding, precise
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
    means = CALIBRATION_MEANS.of(tables).set_index(["predictor", "metric"])
    ours, answer = means.loc["model"], IS_CALIBRATED.answers(tables)["model"]
    levels = listing(f"{level:.0%}" for level in LEVELS.values())
    evidence = (
        f"Averaged over k, its central {levels} intervals hold "
        f"{listing(_quoted(ours.loc[name]) for name in LEVELS)} of the labels. Its negative "
        f"log-likelihood is {_quoted(ours.loc['nll'])}"
    )
    limit = "Wide intervals can be calibrated too, and this task has no posterior to set beside it."
    if pd.notna(ours.loc["nll", "gap"]):
        gap = _quoted(ours.loc["nll"], "gap", "gap_", 2)
        evidence += f", which exceeds the exact posterior's by {gap}"
        limit = ""
    if ks := sorted(set(surely_off(tables)["k"].dropna().astype(int))):
        limit = f"Its coverage is off at k = {listing(ks)}. {limit}".strip()
    found = Finding(CLAIMS[answer], f"{evidence}.", limit).decided_by(IS_CALIBRATED)
    yield found.shown_in("calibration", CALIBRATION_MEANS.name)


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    return (
        "On the same prompts, we scored the predicted distributions by the negative log-likelihood "
        "of the noisy labels, and by the coverage of their central intervals."
    )


def charts(tables: Tables) -> Iterator[Chart]:
    caption = (
        "Left: lower is better, and no predictor can beat Bayes on the task's own prompts. Beside "
        "it: a calibrated predictor lies on the dashed line, and an overconfident one below it. "
        "Bands are 95% intervals."
    )
    yield Chart("calibration", caption, partial(by_k, CALIBRATION.of(tables)))


def by_k(table: pd.DataFrame) -> Plot:
    figure, axes = panels(1, len(TITLES), 2.6)
    for ax, (metric, title) in zip(axes[0], TITLES.items(), strict=True):
        own = table[table["metric"] == metric]
        for name, rows in own.groupby("predictor", sort=False):
            band(ax, rows, "k", "value", colour(name), name)
        ax.set(
            title=title, xlabel="examples seen, k", ylabel="share" if metric in LEVELS else "nats"
        )
        if level := LEVELS.get(metric):
            ax.axhline(level, color=GREY, linestyle="--", label="calibrated")
            ax.set_ylim(min(level - 0.1, own["low"].min()), max(level + 0.1, own["high"].max()))
    return legend_below(figure)


def lead(tables: Tables) -> dict[str, str]:
    return {DOES_IT: CLAIMS[IS_CALIBRATED.answers(tables)["model"]]}


PRESENTER = Presenter(Calibration, "Is it calibrated?", charts, findings, lead=lead, method=method)
