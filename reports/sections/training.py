"""A training run's loss."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.models.training.loop import LOSS
from icl_lens.reports.canvas import Chart, Plot, legend_below, panels, text
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.names import GREY, colour, label
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import small
from icl_lens.storage.tables import Tables


def findings(tables: Tables) -> Iterator[Finding]:
    last = (rows := Rows(tables)).take(LOSS, LOSS.of(tables).iloc[-1])
    yield Finding(
        rows,
        f"After {last['step']} steps the loss is {small(last['loss'])}.",
        f"On the same prompts, {label(last['reference'])} has {small(last['reference_loss'])}.",
        figures=["loss"],
    )
    if last["loss"] > 0.95 * last.get("zero_loss", math.nan):
        cause = "It may have diverged, or had too few steps. Lower its rates, or train longer."
        if last["train_loss"] < last["loss"] / 2:
            seen = small(last["train_loss"])
            cause = f"Its loss on the training batches is {seen}, so it may have memorised them."
        evidence = f"Answering 0 has a loss of {small(last['zero_loss'])}."
        rule = "its loss must be 5% below that"
        yield Finding(rows, "The model has not learned its task.", evidence, cause, own_rule=rule)


def charts(tables: Tables) -> Iterator[Chart]:
    caption = "The model has learned the task when its loss meets the dashed line."
    yield Chart("loss", caption, partial(loss_curve, LOSS.of(tables)))


def loss_curve(log: pd.DataFrame) -> Plot:
    figure, [[ax]] = panels(1, 1, 3.2)
    reference = log["reference"].iloc[0]
    ax.plot(log["step"], log["train_loss"], color=GREY, label="training batches (with curriculum)")
    ax.plot(log["step"], log["loss"], color=colour("model"), marker=".", label="fixed prompts")
    name = f"{text(reference)} on those prompts"
    ax.axhline(log["reference_loss"].iloc[0], color=colour(reference), linestyle="--", label=name)
    ax.set(xlabel="step", ylabel="loss, averaged over k", ylim=(0, None))
    ax.set_title(text(log["model"].iloc[0]))
    return legend_below(figure)


PRESENTER = Presenter([LOSS], "Training", charts, findings)
