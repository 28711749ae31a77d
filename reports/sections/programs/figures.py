"""The figures of an extraction."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, NullFormatter

from icl_lens.analyses.programs import conclusions
from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.tests.acceptance import ALIKE
from icl_lens.reports import canvas, grids
from icl_lens.reports.canvas import Chart, Plot
from icl_lens.reports.names import BLUE, GREY, INK, OLIVE, SKY, colour
from icl_lens.storage.tables import Tables

PART_COLOURS = {"answer": INK, "u": BLUE, "w": BLUE, "m": SKY, "p": SKY}
ROW_HEIGHT, SMALLEST = 0.24, 1e-5
SHORT = {"identified": "ident.", "consistent": "consis.", "unexplained": "unexpl.", "idle": "idle"}


def charts(tables: Tables) -> Iterator[Chart]:
    shown = (specs.PROGRAMS, specs.LAYERS, specs.FLOORS, specs.STATES, specs.STITCHING, specs.EDITS)
    drawn = [spec.name for spec in shown if spec.name in tables]
    caption = (
        "Top: each layer's verdict (identified, consistent, unexplained or idle), its step and "
        "constants, and the heads that do it. Then: what each program leaves unexplained of a "
        "layer's answer lens, where none can pass the dotted floor; the program's registers, "
        "decoded from the stream, with untrained twins dashed; how far the answers move when a "
        "program's state replaces the stream, where `none` takes no step; and how alike the model "
        "and the program move when one register is edited."
    )
    yield Chart("program", caption, partial(program_figure, tables), drawn)
    caption = (
        "How far each program's and each reference's answers are from the model's, with 95% "
        "intervals. No program can get below the model's own asymmetry."
    )
    yield Chart("program-answers", caption, partial(answers_figure, tables), [specs.ANSWERS.name])
    caption = (
        "Tries to break the program. Left: the examples are reversed, and the lens's move is "
        "correlated with the program's; a solver that ignores the order has 0. Right: distance "
        "from the model's answers, on prompts unlike those that anything was fitted to."
    )
    drawn = [specs.ORDER.name, specs.SHIFTS.name]
    yield Chart("program-stress", caption, partial(stress_figure, tables), drawn)


def step_grid(tables: Tables, with_constants: bool = True) -> pd.DataFrame:
    """Returns the text of a grid, with a column for each layer. Where no rule
    applies, that is only the verdicts."""
    steps, rates = conclusions.STEP_OF_LAYER.answers(tables), conclusions.rates_of_chosen(tables)
    layers, grid = specs.LAYERS.or_empty(tables).set_index("layer"), {}
    if len(layers):
        grid["verdict"] = layers["verdict"].map(SHORT)
    if conclusions.A_RULE_APPLIES.subjects(tables, "no"):
        return pd.DataFrame(grid).T
    own = specs.constants_by_layer(specs.PROGRAMS.of_chosen(tables))
    refinements = list(specs.REFINEMENTS) if rates else []  # a user's family has neither
    own = own.loc[list(map(int, steps)), own.any() & ~own.columns.isin(refinements)]
    grid["step"] = pd.Series(steps.values(), own.index)
    for name in own if with_constants else ():
        is_rate = name in rates and name.startswith("rate")
        title = f"rate of ${rates[name]}$" if is_rate else canvas.text(name)
        grid[f"its {title}" if title in ("verdict", "step", "heads") else title] = (
            own[name].dropna().map(_short)
        )
    refuted = conclusions.HEAD_IS_NEEDED.subjects(tables, "no")
    matched = {
        s: at for s, at in conclusions.HEAD_DOES_STEP.answers(tables).items() if s not in refuted
    }
    if matched:
        heads = pd.Series([site[site.index("H") :] for site in matched], map(int, matched.values()))
        grid["heads"] = heads.groupby(level=0).agg(lambda h: " ".join(h) if len(h) < 5 else len(h))
    return pd.DataFrame(grid).fillna("").T


def _short(value: float) -> str:
    return f"{value:.0f}" if 10 <= abs(value) < 1e4 else f"{value:.2g}"


def plot_program(ax: Axes, tables: Tables, grid: pd.DataFrame) -> None:
    """Draws a `step_grid`: each layer's verdict, and its step. A step has its rule's colour where
    the tests pass, and is otherwise grey."""
    name = specs.chosen_program(tables)
    is_accepted = bool(conclusions.PROGRAM.subjects(tables, "accepted"))
    layers, size = (
        specs.LAYERS.or_empty(tables).set_index("layer"),
        min(8.5, 90 / (grid.columns.max() + 1)),
    )
    fills = layers["rule"].map(colour).where(layers["verdict"].isin(specs.EXPLAINED), GREY)
    for y, (title, row) in enumerate(grid.iterrows()):
        for layer, words in row[row != ""].items():
            fill = fills.get(layer, colour(name) if is_accepted else GREY)
            fill = colour(layers["verdict"][layer]) if title == "verdict" else fill
            box = Rectangle((layer - 0.48, y - 0.46), 0.96, 0.92, facecolor=fill, linewidth=0)
            ax.add_patch(box).set_alpha(1 if title in ("verdict", "step") else 0.13)
            grids.write(ax, layer, y, words, title == "step" or words == SHORT["identified"], size)
    verdict = "accepted program" if is_accepted else "nearest program, which is not accepted"
    title = f"Each layer's step in the {verdict}: {canvas.text(name)}"
    ax.set_yticks(range(len(grid)), grid.index)
    ax.set(title=title if "step" in grid.index else "No rule applies", ylim=(len(grid) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def program_figure(tables: Tables) -> Plot:
    grid = step_grid(tables)
    figure, axes = canvas.panels(2, 2, 2.3, banner=ROW_HEIGHT * len(grid) + 0.2)
    top, (lenses, state, stitching, edits) = axes[0, 0], axes[1:].flat
    plot_program(top, tables, grid)
    layers = sorted({*specs.PROGRAMS.of(tables)["layer"], *grid.columns})
    top.set(xlim=(layers[0] - 0.5, layers[-1] + 0.5), xlabel="layer")
    top.set_xticks(layers[:: -(-len(layers) // 25)])

    _by_program(lenses, tables, specs.PROGRAMS.of(tables), "distance")
    floors = specs.FLOORS.of(tables)
    floor = floors[["lens_noise", "asymmetry"]].max(axis=1).clip(lower=SMALLEST)
    lenses.plot(floors["layer"], floor, ":", color=INK, label="floor of any program")
    lenses.set(title="Does it predict each layer?", ylabel="share of the lens unexplained")
    _states(state, tables)
    _by_program(stitching, tables, specs.STITCHING.of(tables), "spd")
    stitching.set(title="Can it stand in?", ylabel="SPD, once stitched")
    _edits(edits, tables)
    for ax in (lenses, stitching):
        _log_scale(ax)
    for ax in (lenses, state, stitching, edits):
        ax.set(xlabel="layer", xlim=(layers[0] - 0.3, layers[-1] + 0.3))
    return canvas.legend_below(figure)


def answers_figure(tables: Tables) -> Plot:
    table = specs.ANSWERS.of(tables)
    figure, [[ax]] = canvas.panels(1, 1, 0.6 + 0.17 * len(table))
    canvas.ranked(ax, table.assign(name=table["program"]), "spd", SMALLEST)
    ax.set(xlabel="SPD to the model's answers")
    return figure


def stress_figure(tables: Tables) -> Plot:
    figure, [[order, shifted]] = canvas.panels(1, 2, 2.8)
    _by_program(order, tables, specs.ORDER.of(tables), "correlation")
    order.set(title="With the examples reversed", xlabel="layer", ylabel="correlation of the moves")
    shifts = specs.SHIFTS.of(tables)
    groups, names = list(shifts.groupby("program", sort=False)), shifts["shift"].unique()
    for i, (name, rows) in enumerate(groups):
        xs = [at + 0.6 * ((i + 0.5) / len(groups) - 0.5) for at in range(len(rows))]
        style = {"color": colour(name), **canvas.marker(name)}
        spd, low, high = (rows[column].clip(lower=SMALLEST) for column in ("spd", "low", "high"))
        shifted.plot(xs, spd, linestyle="", label=canvas.text(name), **style)
        shifted.vlines(xs, low, high, color=colour(name))
    shifted.set_xticks(range(len(names)), map(canvas.text, names))
    shifted.set(title="On shifted prompts", xlabel="shift", ylabel="SPD to the model")
    _log_scale(shifted)
    return canvas.legend_below(figure)


def _by_program(ax: Axes, tables: Tables, table: pd.DataFrame, column: str) -> None:
    """Draws the programs that took every test, with the chosen one boldest."""
    chosen = specs.chosen_program(tables)
    for name in specs.STITCHING.of(tables)["program"].unique():
        rows = table[table["program"] == name]
        if rows.empty:
            continue
        if column != "correlation":
            rows = rows.assign(**{c: rows[c].clip(lower=SMALLEST) for c in (column, "low", "high")})
        style: Any = {"linewidth": 2, "zorder": 3} if name == chosen else {"linewidth": 1}
        canvas.band(ax, rows, "layer", column, colour(name), name, **style)


def _ink(part: str) -> str:
    return PART_COLOURS.get(part, OLIVE)


def _register(part: str) -> str:
    return "its answer" if part == "answer" else f"its {part}"


def _states(ax: Axes, tables: Tables) -> None:
    for part, rows in specs.states_at_best_role(tables):
        canvas.band(ax, rows, "layer", "r2", _ink(part), _register(part))
        ax.plot(rows["layer"], rows["untrained"], "--", color=_ink(part), linewidth=0.8)
    canvas.key(ax, "untrained twins", linestyle="--", linewidth=0.8)
    ax.set(title="Is its state there?", ylabel="R², beyond own input", ylim=(-0.05, 1.02))


def _edits(ax: Axes, tables: Tables) -> None:
    edits = specs.EDITS.of_chosen(tables)
    for part, rows in edits.groupby("part", sort=False):
        canvas.band(ax, rows, "layer", "correlation", _ink(part), _register(part))
    if edits.empty:
        words = "It predicts no move." if specs.LAYERS.name in tables else "Edits were not made."
        ax.text(0.5, 0.4, words, ha="center", transform=ax.transAxes)
    ax.axhline(ALIKE, color=GREY, linestyle="-.", linewidth=0.8, label="least correlation to pass")
    ax.set(title="Do edits carry through?", ylabel="correlation of the moves", ylim=(-0.3, 1.02))


def _log_scale(ax: Axes) -> None:
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    minor = plain if high < 12 * low else NullFormatter()
    ax.yaxis.set(major_formatter=plain, minor_formatter=minor)
