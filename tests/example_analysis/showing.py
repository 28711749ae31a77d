"""The section of the page for `measuring.py`."""

from functools import partial

from example_analysis.measuring import GROWS, NORMS, Norms
from icl_lens.reports.canvas import Chart, band, panels
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.presenter import Presenter


def draw(table):
    figure, [[ax]] = panels(1, 1, 2.5)
    band(ax, table, "layer", "norm", "black", "norm")
    return figure


def charts(tables):
    yield Chart("norms", "The stream's size, by layer.", partial(draw, NORMS.of(tables)))


def findings(tables):
    for subject, answer in GROWS.answers(tables).items():
        rows = Rows(tables)
        last = rows.take(NORMS, NORMS.of(tables).iloc[-1])
        evidence = f"{answer.capitalize()}. At the last layer its norm is {last['norm']:.2f}."
        yield Finding(rows, f"Does {subject} grow with depth?", evidence, figures=["norms"])


PRESENTER = Presenter(Norms, "How large is the stream?", charts, findings)
