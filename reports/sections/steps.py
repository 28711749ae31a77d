"""Which step of which algorithm each layer has reached."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.colors import LogNorm

from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.analyses.programs.conclusions import PROGRAM
from icl_lens.analyses.steps.alignment import (
    ALIGNMENT,
    ALIGNMENTS,
    CLOSE_TO_GD,
    DISTANCES,
    RUNS_THROUGH_STEPS,
    SHAPE_OF_GROWTH,
    Steps,
)
from icl_lens.analyses.steps.growth import GROWTH
from icl_lens.analyses.steps.matching import CLOSE
from icl_lens.reports.canvas import Chart, Plot, colour_bar, legend_below, panels, text
from icl_lens.reports.finding import HOLDS, Cell, Finding, Rows, sentences
from icl_lens.reports.grids import heat
from icl_lens.reports.names import label, layer_span
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.causal.algorithm_map import CLOSEST, plot_distances, plot_steps
from icl_lens.reports.wording import small, span, with_interval
from icl_lens.storage.tables import Tables

READOUTS = {"lens": "fitted lens", "own": "the model's own read-out", "weights": "implicit weights"}


def findings(tables: Tables) -> Iterator[Finding]:
    rows, figures = Rows(tables), ["algorithm-map" if VERDICTS.name in tables else "steps"]
    every = rows.take(ALIGNMENT, ALIGNMENT.of(tables).query("algorithm in ('gd', 'newton')"))
    if ALIGNMENT.of(tables)["steps"].isna().all():
        claim = "No layer matches a step of any algorithm tried."
        far = "No layer's read-out is nearer to any iterate than to a constant."
        yield Finding(rows, claim, far, figures=figures)
        return
    matched = every.dropna(subset="steps")
    partway, converged = (
        [int(layer) for layer in CLOSE_TO_GD.subjects(tables, stage)]
        for stage in ("partway", "converged")
    )
    steps = matched[matched["algorithm"] == "gd"].set_index("layer")["steps"]
    like = {layer: f"step {steps[layer]} of GD" for layer in partway}
    like |= dict.fromkeys(converged, "GD's limit, OLS")
    claim = "No layer's read-out is close to a step of GD or Newton's iteration."
    if RUNS_THROUGH_STEPS.subjects(tables, "yes"):
        claim = f"At {layer_span(partway)}, read-outs are close to unfinished solvers."
    elif layers := partway or converged:
        claim = (
            f"No run of steps is seen: at {layer_span(layers)}, the read-out is close to "
            f"{like[layers[0]]}."
        )
    evidence = []
    for name, own in matched.groupby("algorithm"):
        counts = ["converged" if row.at_limit else str(row.steps) for row in own.itertuples()]
        evidence.append(
            f"{label(name)} steps at {layer_span(own['layer'])}: {', '.join(counts)} "
            f"(distance {span(own['distance'], small)})."
        )
    cells = [Cell(at, HOLDS, f"an answer like {step}", "step") for at, step in like.items()]
    limit = (
        "A match shows a rate of convergence, not a mechanism: from M = ηI, t Newton steps equal "
        f"2ᵗ GD steps exactly. The counts are for η = {every['step_size'].iloc[0]:.3g}."
    )
    yield Finding(
        rows,
        claim,
        sentences(*evidence),
        limit,
        more=sentences(*(_growth(rows, name) for name in matched["algorithm"].unique())),
        figures=figures,
        own_rule=f"close means a distance below {CLOSE}",
        cells=[] if PROGRAM.subjects(tables, "accepted") else cells,  # its own steps say more
    )


def _growth(rows: Rows, name: str) -> str:
    if not (shape := SHAPE_OF_GROWTH.answers(rows.tables).get(name)):
        return ""
    unit = "steps" if shape == "linear" else "doublings"
    every = GROWTH.of(rows.tables).set_index(["readout", "algorithm", "unit"], drop=False)
    row = rows.take(GROWTH, every.loc["lens", name, unit])
    layers = layer_span(range(int(row["first_layer"]), int(row["last_layer"]) + 1))
    rate = f"{with_interval(row, 'per_layer')} {unit} a layer"
    return f"Over {layers}, the steps of {label(name)} grow {shape}ly, by {rate}."


def charts(tables: Tables) -> Iterator[Chart]:
    if VERDICTS.name not in tables:  # otherwise the algorithm map shows this
        caption = (
            "The step whose predictions best match a linear read-out of each layer; a triangle "
            "marks the converged algorithm. Trust a step only where its distance is small. A match "
            "shows a rate of convergence, not a mechanism: t Newton steps do the work of 2ᵗ of GD."
        )
        yield Chart("steps", caption, partial(newton_and_gd, ALIGNMENT.of(tables)))
    caption = (
        "Every layer against every step. A narrow dark valley pins the step down, and a broad "
        "one does not."
    )
    draw = partial(distance_maps, DISTANCES.of(tables))
    yield Chart("distance-maps", caption, draw, [DISTANCES.name])
    caption = (
        "The same match from three ways of reading a layer. Where they disagree, the step "
        "count depends on the reading, and is not a property of the layer alone."
    )
    drawn = [spec.name for spec in ALIGNMENTS.values()]
    yield Chart("read-outs", caption, partial(by_readout, tables), drawn)


def newton_and_gd(alignment: pd.DataFrame) -> Plot:
    """Draws Newton's steps on a linear axis, GD's on a logarithmic one, and their distances."""
    figure, [[newton, gd, distance]] = panels(1, 3, 2.8, sharex=True)
    own = alignment[alignment["algorithm"].isin(["newton", "newton-fu", "gd"])]
    plot_steps(newton, own[own["algorithm"] != "gd"])
    newton.set(title="Newton's iteration", ylabel="best-matching step", yscale="linear")
    newton.autoscale(axis="y")
    plot_steps(gd, own[own["algorithm"] == "gd"])
    gd.set(title="Gradient descent")
    plot_distances(distance, own)
    for ax in (newton, gd, distance):
        ax.set(xlabel="layer")
    return legend_below(figure)


def by_readout(tables: Tables) -> Plot:
    titles = {name: title for name, title in READOUTS.items() if ALIGNMENTS[name].name in tables}
    figure, axes = panels(1, len(titles), 2.8, sharex=True)
    for ax, (readout, title) in zip(axes[0], titles.items(), strict=True):
        table = ALIGNMENTS[readout].of(tables)
        plot_steps(ax, table)
        ax.set(title=title, xlabel="layer", xlim=(-0.5, table["layer"].max() + 0.5))
    axes[0, 0].set(ylabel="best-matching step")
    return legend_below(figure)


def distance_maps(distances: pd.DataFrame) -> Plot:
    own = distances[(distances["readout"] == "lens") & (distances["algorithm"] != "zero")]
    groups = list(own.groupby("algorithm", sort=False))
    figure, axes = panels(-(-len(groups) // 4), 4, 2.4)
    for ax, (name, rows) in zip(axes.flat, groups, strict=False):
        grid = rows.pivot(index="steps", columns="layer", values="distance").clip(CLOSEST, 1)
        heat(ax, grid, LogNorm(CLOSEST, 1), "mako", words=False)
        ax.set_yticks(ax.get_yticks()[::2], [one.get_text() for one in ax.get_yticklabels()[::2]])
        ax.set(title=text(name))
    colour_bar(figure, axes, "distance (zero has 1)")
    return figure


METHOD = "We matched each layer's read-out to the steps of iterative solvers (Fu et al., 2024)."
TITLE = "Which layer does which step?"
PRESENTER = Presenter(Steps, TITLE, charts, findings, method=lambda tables, settings: METHOD)
