"""How often the method recovers what was planted."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.analyses.validation.scoring import COVERAGE, ERROR_RATES, VALIDATION
from icl_lens.reports.canvas import Chart, Plot, legend_below, panels
from icl_lens.reports.finding import Finding, Rows, sentences
from icl_lens.reports.names import GREY, INK
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import DOWN, UP, fixed
from icl_lens.storage.tables import Tables

TARGET = {
    "met": "It meets the target of {:.0%}.",
    "inconclusive": "It is below the target of {:.0%}, which its interval holds.",
    "missed": "It misses the target of {:.0%}.",
}


def findings(tables: Tables) -> Iterator[Finding]:
    table = (rows := Rows(tables)).take(VALIDATION, VALIDATION.of(tables))
    claim = f"{table['correct'].sum()} of {len(table)} answers are correct."
    yield Finding(rows, claim, f"They are about {table['model'].nunique()} models.")
    for _, rate in ERROR_RATES.or_empty(tables).iterrows():
        row = (rows := Rows(tables)).take(ERROR_RATES, rate)
        low, high = fixed(100 * row["low"], DOWN, 1), fixed(100 * row["high"], UP, 1)
        claim = f"{row['model'].capitalize()}, {row['rate']}: {row['right']} of {row['n']}."
        target = TARGET.get(row["verdict"], "").format(row["target"])
        evidence = sentences(f"That is {row['value']:.1%} [{low}%, {high}%].", target)
        yield Finding(rows, claim, evidence, figures=["validation"])
    for _, wrong in table[~table["correct"]].iterrows():
        row = (rows := Rows(tables)).take(VALIDATION, wrong)
        evidence = f"Planted {row['planted']}; found {row['found']}."
        yield Finding(rows, f"Wrong, with seed {row['seed']}: {row['claim']}.", evidence)


def charts(tables: Tables) -> Iterator[Chart]:
    caption = (
        "The share of answers that are right, with 95% intervals. Claims about one model are not "
        "independent, so their intervals are on the narrow side."
    )
    if ERROR_RATES.name in tables:
        rates = ERROR_RATES.of(tables)
    else:  # a folder from before the rates were counted
        marks = VALIDATION.of(tables).groupby("model", as_index=False)["correct"]
        rates = marks.agg(right="sum", n="size", value="mean").assign(rate="claims that are right")
    rates = rates.reindex(columns=list(ERROR_RATES.columns))
    yield Chart("validation", caption, partial(shares, rates.iloc[::-1]), [ERROR_RATES.name])


def shares(rates: pd.DataFrame) -> Plot:
    figure, [[ax]] = panels(1, 1, 0.34 * len(rates) + 0.8)
    names = [f"{r.model}:\n{r.rate} ({r.right} of {r.n})" for r in rates.itertuples()]
    ax.hlines(names, rates["low"], rates["high"], color=INK)
    ax.plot(rates["value"], names, "o", color=INK, markersize=4, label="measured")
    ax.plot(rates["target"], names, "|", color=GREY, markersize=12, mew=2, label="target")
    ax.set(xlabel="share that is right")
    return legend_below(figure)


TITLE = "Does the method recover what was planted?"
PRESENTER = Presenter([VALIDATION, COVERAGE, ERROR_RATES], TITLE, charts, findings)
