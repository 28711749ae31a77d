"""Rendering takes shortcuts, and must give the picture that matplotlib gives without them."""

import io

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.image import imread

from icl_lens.reports import canvas, grids


def drawing():
    figure, [[tiny, cells]] = canvas.panels(1, 2, 1.5)
    tiny.plot([1e-9, 2e-9])  # its "1e-9" pushes the title up
    tiny.set(title="A title that is long enough to reach the number above the axis of this panel")
    grids.heat(cells, pd.DataFrame(np.eye(2)), Normalize(0, 1), grids.R2_COLOURS)
    cells.set(title="A map")
    canvas.colour_bar(figure, [cells], "share")
    return figure


def test_each_format_is_drawn_once_and_looks_as_matplotlib_draws_it():
    chart, usual, draws = canvas.Chart("both", "", drawing), io.BytesIO(), []
    with canvas.theme():
        chart.draw().savefig(usual, format="png", dpi=canvas.DPI)
    figure = chart.draw()
    figure.canvas.mpl_connect("draw_event", draws.append)
    png, pdf = figure.render("png"), figure.render("pdf")
    assert np.array_equal(imread(io.BytesIO(png)), imread(io.BytesIO(usual.getvalue())))
    assert len(draws) == 2
    assert b"/FontFile2" in pdf
    assert "GPOS" not in canvas.subset.Options().drop_tables
