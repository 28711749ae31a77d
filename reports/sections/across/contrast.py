"""Two models' findings, side by side."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.reports.canvas import Chart, Plot, band, legend_below, panels
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.names import BLUE, VERMILION
from icl_lens.reports.presenter import Presenter
from icl_lens.storage.columns import ERROR, Column
from icl_lens.storage.tables import Tables, TableSpec

CONTRAST = TableSpec(
    "contrast",
    "The sentences of two models' reports",
    "model* section* rank* claim evidence limit",
    section=Column("text", "The question that it answers"),
    rank=Column("whole", "Its place within the section, from 1"),
    claim=Column("text", "What was found"),
    evidence=Column("text", "The numbers behind that"),
    limit=Column("text", "Further evidence, what it does not show, and the rule"),
)
ERRORS = TableSpec(
    "contrast_errors",
    "Each model's error, on its own task",
    "model* k* value low high",
    value=Column("number", "The squared error", ERROR),
)


def _stored(tables: Tables, row: pd.Series, before: str = "") -> Finding:
    row = (rows := Rows(tables)).take(CONTRAST, row)
    return Finding(rows, before + row["claim"], row["evidence"], row["limit"])


def abreast(tables: Tables) -> dict[str, dict[str, list[Finding]]]:
    table = CONTRAST.of(tables).fillna("")
    return {
        section: {
            model: [_stored(tables, row) for _, row in own[own["model"] == model].iterrows()]
            for model in table["model"].unique()
        }
        for section, own in table.groupby("section", sort=False)
    }


def findings(tables: Tables) -> Iterator[Finding]:
    for _, own in CONTRAST.of(tables).fillna("").groupby("section", sort=False):
        yield from (_stored(tables, row, f"{row['model']}: ") for _, row in own.iterrows())


def charts(tables: Tables) -> Iterator[Chart]:
    caption = "Each model on its own task, under any shift that its run had, with 95% intervals."
    if ERRORS.name in tables:
        yield Chart("errors", caption, partial(by_k, ERRORS.of(tables)), [ERRORS.name])


def by_k(errors: pd.DataFrame) -> Plot:
    figure, [[ax]] = panels(1, 1, 2.8)
    for (model, rows), ink in zip(
        errors.groupby("model", sort=False), (BLUE, VERMILION), strict=False
    ):
        band(ax, rows.assign(low=rows["low"].clip(lower=1e-9)), "k", "value", ink, model)
    ax.set(xlabel="examples seen, k", ylabel="squared error", yscale="log")
    return legend_below(figure)


PRESENTER = Presenter([CONTRAST, ERRORS], "Side by side", charts, findings, abreast=abreast)
