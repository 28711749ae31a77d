"""Which ridge explains the model, at each level of noise."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.analyses.noise.shrinkage import PENALTY_RISES, SHRINKAGE, Shrinkage
from icl_lens.reports.canvas import Chart, Plot, band, legend_below, panels, text
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.names import GREY, colour, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import precise, small
from icl_lens.storage.tables import Tables

METHOD = "At each level of noise, we found the ridge nearest its answers (Bai et al., 2023)."


def findings(tables: Tables) -> Iterator[Finding]:
    for model, own in SHRINKAGE.of(tables).groupby("model", sort=False):
        for span, answer in PENALTY_RISES.answers(tables, model).items():
            yield _penalties(Rows(tables), own, span, answer)


def _penalties(rows: Rows, table: pd.DataFrame, span: str, answer: str) -> Finding:
    by_noise = rows.take(SHRINKAGE, table).set_index(["predictor", "noise"]).sort_index()
    ours, bayes = by_noise.loc["model"], by_noise.loc["bayes"]
    does = "rises" if answer == "yes" else "is not shown to rise"
    claim = f"The λ that best explains {table['model'].iloc[0]} {does} {span}."
    sigmas = sorted({*ours[ours["seen"]].index, ours.index[0], ours.index[-1]})
    parts = [
        f"{precise(row['penalty'], row['low'], row['high'], 2)} at σ = {sigma:g}"
        f"{'' if row['seen'] else ' (outside its task)'}"
        for sigma, row in ours.loc[sigmas].iterrows()
    ]
    evidence = (
        f"At k = {table['k'].iloc[0]}, it is {listing(parts)}. Bayes for its task has "
        f"{listing(map(small, bayes.loc[sigmas, 'penalty']))} there, and knowing σ would give "
        f"{listing(map(small, ours.loc[sigmas, 'ideal']))}."
    )
    least, most = small(ours["spd"].min()), small(ours["spd"].max())
    limit = f"The nearest ridge need not be near: its SPD is {least} to {most}."
    if ours["seen"].sum() == 1:
        limit += " Its task has one σ, so a rise is no sign of a learned choice between ridges."
    figures = ["shrinkage"] if sigmas[0] > 0 else []  # its axis of σ is logarithmic
    return Finding(rows, claim, evidence, limit, figures=figures, decision=PENALTY_RISES)


def charts(tables: Tables) -> Iterator[Chart]:
    caption = (
        "Top: the ridge nearest the model's answers, up to scale. A model that selects its "
        "algorithm follows Bayes between its task's σ. Bottom: trust a λ only where its ridge "
        "is near. Under unfamiliar noise a model may fail in a way that reads as a larger λ."
    )
    yield Chart("shrinkage", caption, partial(penalties, SHRINKAGE.of(tables)))


def penalties(shrinkage: pd.DataFrame) -> Plot:
    by_model = list(shrinkage[shrinkage["noise"] > 0].groupby("model", sort=False))
    figure, axes = panels(2, len(by_model), 2.0, sharex=True, sharey="row", height_ratios=[2, 1])
    for (top, bottom), (model, rows) in zip(axes.T, by_model, strict=True):
        for name, line in rows.groupby("predictor"):
            band(top, line, "noise", "penalty", colour(name), name)
        ours = rows[rows["predictor"] == "model"]
        top.plot(ours["noise"], ours["ideal"], "--", color=GREY, label="best for a known σ")
        band(bottom, ours, "noise", "spd", colour("model"), "model", prefix="spd_")
        for sigma in ours[ours["seen"]]["noise"]:
            top.axvline(sigma, color=GREY, linestyle=":", label="σ of the training task")
        top.set(title=text(model), xscale="log", yscale="log")
        bottom.set(xlabel="noise in the prompt, σ", yscale="log")
        bottom.set_xticks(ours["noise"])
        bottom.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    axes[0, 0].set(ylabel="λ of the nearest ridge")
    axes[1, 0].set(ylabel="SPD to that ridge")
    return legend_below(figure)


TITLE = "Does it choose its algorithm by the noise?"
PRESENTER = Presenter(Shrinkage, TITLE, charts, findings, method=lambda tables, settings: METHOD)
