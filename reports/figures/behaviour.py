"""Figures of what a model does: errors and distances by k, and the training curve."""

from collections import Counter

import pandas as pd

from icl_lens.reports.figures.canvas import Plot, band, legend_below, panels, text
from icl_lens.reports.names import GREY, algorithm_label, colour

SMALLEST = 1e-5
"""Log axes stop here, since exact algorithms reach rounding error."""

TITLES = {
    "mse": "Squared error, against the clean label",
    "spd": "SPD: distance from the model's predictions",
    "ilwd": "ILWD: distance from the model's weights",
}


def by_k(behaviour: pd.DataFrame) -> Plot:
    metrics = [metric for metric in TITLES if metric in set(behaviour["metric"])]
    figure, axes = panels(1, len(metrics), 3.0, sharey=True)
    every_k = pd.DataFrame({"k": sorted(set(behaviour["k"]))})
    for ax, metric in zip(axes[0], metrics, strict=True):
        own, seen = behaviour[behaviour["metric"] == metric], Counter[str]()
        for name, rows in own.groupby("predictor" if metric == "mse" else "reference", sort=False):
            style = ["-", "-.", ":"][seen[colour(name)] % 3]
            seen[colour(name)] += 1
            rows = every_k.merge(rows, how="left")  # a k with no finite mean leaves a gap
            width = 2 if name == "model" else 1.1
            band(
                ax,
                rows,
                "k",
                "value",
                colour(name),
                algorithm_label(name),
                linestyle=style,
                linewidth=width,
            )
        ax.set(title=TITLES[metric], xlabel="examples seen, k", yscale="log")
    positive = behaviour["low"][behaviour["low"] > SMALLEST]
    bottom = max(SMALLEST, positive.min() / 2) if len(positive) else SMALLEST
    axes[0, 0].set(ylabel="divided by the task's scale")
    axes[0, 0].set_ylim(bottom, max(2 * behaviour["high"].max(), 10 * SMALLEST))
    legend_below(figure)
    return figure


def loss_curve(log: pd.DataFrame) -> Plot:
    figure, [[ax]] = panels(1, 1, 3.2)
    reference = log["reference"].iloc[0]
    ax.plot(log["step"], log["train_loss"], color=GREY, label="training batches (with curriculum)")
    ax.plot(log["step"], log["loss"], color=colour("model"), marker=".", label="fixed prompts")
    name = f"{text(reference)} on those prompts"
    ax.axhline(log["reference_loss"].iloc[0], color=colour(reference), linestyle="--", label=name)
    ax.set(xlabel="step", ylabel="loss, averaged over k", ylim=(0, None))
    ax.set_title(text(log["model"].iloc[0]))
    legend_below(figure)
    return figure


def against_ols(predictions: pd.DataFrame) -> Plot:
    figure, [[ax]] = panels(1, 1, 3.2)
    ax.scatter(predictions["ols"], predictions["prediction"], color=colour("model"), s=14)
    ax.axline((0, 0), slope=1, color=colour("ols"), linestyle="--")
    ax.set(xlabel="OLS's answer", ylabel="the model's answer")
    return figure
