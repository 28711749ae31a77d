"""What the symmetry scan finds in each token, and what it rules out."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.artist import setp
from matplotlib.colors import Normalize

from icl_lens.analyses.decoding.registers import (
    ABOVE_TWINS,
    BOUNDS,
    LOW_BOUND,
    REGISTER,
    REGISTER_COUNTS,
    REGISTERS,
    WEIGHTS_RULED_OUT,
    SymmetryScan,
    highest_bounds,
)
from icl_lens.probes.symmetry.scanning import N_RANKS
from icl_lens.reports import canvas, grids
from icl_lens.reports.finding import HOLDS, Cell, Finding, Rows, sentences
from icl_lens.reports.lead import RULED_OUT
from icl_lens.reports.names import BLUE, GREEN, GREY, ORANGE, layer_span, listing, role_label
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import UP, fixed, with_interval
from icl_lens.storage.tables import Tables

KINDS = {
    "w_like": ("weight-like", BLUE),
    "x_like": ("point-like", ORANGE),
    "y_like": ("label-like", GREEN),
}
RULE = f"a consistency surely above {REGISTER}, and {ABOVE_TWINS} above the twins'"
TERMS = {
    "The symmetry scan": "Each prompt is run in copies whose x is turned by a random rotation Q "
    "and whose y is multiplied by a random sign s. A weight-like quantity v becomes sQv, as Xᵀy, "
    "w_OLS and every ridge or iterate do. A point-like one becomes Qv, and a label-like one sv. A "
    "read-out's consistency is the share of its variance that does so, and a register is a "
    f"read-out whose interval lies above {REGISTER}. The highest consistency at a token bounds the "
    "R² of every linear probe on that token alone, for every target of the kind."
}


def findings(tables: Tables) -> Iterator[Finding]:
    yield _ruled_out(tables)
    if REGISTER_COUNTS.name in tables:
        yield _registers(tables)


def lead(tables: Tables) -> dict[str, str]:
    k = BOUNDS.of(tables)["k"].max()
    layers = [int(n) for n in WEIGHTS_RULED_OUT.about(k).subjects(tables, "yes") if int(n)]
    rows = highest_bounds(tables).query("k == @k and layer in @layers")
    if rows.empty:
        return {}
    return {
        RULED_OUT: f"The last tokens keep no clear weight vector at "
        f"{layer_span(layers)}: after {k} examples, no linear probe on {rows['token'].iloc[0]} "
        f"could read one with an R² above {fixed(rows['bound'].max(), UP)}."
    }


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    return (
        "We bounded the R² of every linear probe on single tokens, for every weight-like target, "
        "by the top eigenvalue of their agreement between prompts and randomly rotated copies."
    )


def _ruled_out(tables: Tables) -> Finding:
    """Layer 0 holds the prompt and nothing else, so a low bound there alone is no finding."""
    limit = (
        "This covers linear probes on one of the tokens named. It says nothing of other tokens, "
        "of probes that pool tokens, or of non-linear codes."
    )
    if "tested" in set(BOUNDS.of(tables)["symmetry"]):
        limit += " It needs the task's symmetry, which passed a test that cannot prove it."
    rows, bounds, parts = Rows(tables), highest_bounds(tables).query("layer > 0"), []
    decision = WEIGHTS_RULED_OUT.about(BOUNDS.of(tables)["k"].max())
    said = partial(Finding, rows, figures=["bounds"], decision=decision)
    for k, own in list(bounds.groupby("k"))[::-1]:
        layers = map(int, WEIGHTS_RULED_OUT.about(k).subjects(tables, "yes"))
        if len(here := own[own["layer"].isin(list(layers))]):
            low = rows.take(BOUNDS, BOUNDS.of(tables).merge(here[["k", "layer"]]))
            most, token = fixed(low["bound"].max(), UP), here["token"].iloc[0]
            parts.append(f"{most} from {token} at {layer_span(here['layer'])} (k = {k})")
    if not parts:
        rows.take(BOUNDS, bounds[["k", "layer"]])
        claim = "The symmetry scan does not rule out a weight vector in a single token."
        evidence = (
            "Past the embedding, no layer's bound on R² is low. A high bound is no finding, since "
            "it also comes from too few prompts."
        )
        return said(claim, evidence)
    claim = f"No weight-like target can be decoded linearly with an R² above {parts[0]}."
    evidence = "That holds for Xᵀy, w_OLS and every ridge or iterate, whether probed for or not."
    scanned = BOUNDS.of(tables).query("layer > 0")
    if (top := scanned.loc[scanned["bound"].idxmax()])["bound"] >= LOW_BOUND:
        place = f"layer {rows.take(BOUNDS, top)['layer']}, k = {top['k']}"
        evidence += f" Elsewhere the bound reaches {fixed(top['bound'], UP)} ({place})."
    more = f"Also ruled out is an R² above {'; '.join(parts[1:])}." if parts[1:] else ""
    return said(claim, evidence, limit, more=more)


def _registers(tables: Tables) -> Finding:
    rows, more, cells = Rows(tables), [], []
    learned = rows.take(REGISTER_COUNTS, REGISTER_COUNTS.of(tables).query("n_learned > 0"))
    for (kind, role), own in learned.groupby(["kind", "token"]):
        name, most = KINDS[kind][0].capitalize(), own["n_learned"].max()
        count = "one" if most == 1 else f"up to {most}"
        more.append(f"{name}, in {role_label(role)}: {count} at {layer_span(own['layer'])}.")
    for layer in learned.query("kind == 'w_like'")["layer"].unique():
        cells.append(Cell(layer, HOLDS, "a weight-like register", "register"))
    every = REGISTERS.of(tables)
    weights, evidence = every[every["kind"] == "w_like"], []
    if len(own := every[every["low"] > REGISTER].merge(learned[["layer", "token", "kind"]])):
        clearest = own.loc[(own["consistency"] - own["untrained"]).idxmax()]
        evidence.append(
            f"The clearest, a {KINDS[clearest['kind']][0]} one, {_has(rows, clearest)}."
        )
    best = weights.loc[weights["consistency"].idxmax()]
    evidence.append(f"The best weight-like read-out {_has(rows, best)}.")
    kinds = [name for kind, (name, _) in KINDS.items() if kind in set(learned["kind"])]
    claim = "The scan finds no register beyond those of untrained twins."
    if kinds:
        claim = f"Tokens hold {listing(kinds)} registers beyond those of untrained twins."
    limit = (
        "A register's kind does not say which quantity it holds, or that the model uses it. The "
        "last few tokens of a role share one read-out, so a code that changes with position is "
        "missed."
    )
    rule = f"{RULE}; at most {N_RANKS} of a kind are sought"
    said = partial(Finding, figures=["registers"], own_rule=rule, cells=cells)
    return said(rows, claim, sentences(*evidence), limit, more=sentences(*more))


def _has(rows: Rows, read_out: pd.Series) -> str:
    row = rows.take(REGISTERS, read_out)
    return (
        f"has a consistency of {with_interval(row, 'consistency')} (layer {row['layer']}, "
        f"{role_label(row['token'])}; untrained, {fixed(row['untrained'])})"
    )


def charts(tables: Tables) -> Iterator[canvas.Chart]:
    yield canvas.Chart(
        "bounds",
        "The R² that no linear probe on one token can exceed, for any weight-like target. A pale "
        "tile rules such targets out there; a dark one finds nothing. Pooled probes are not "
        "bounded.",
        partial(bounds_map, BOUNDS.of(tables)),
    )
    if REGISTERS.name in tables:
        yield canvas.Chart(
            "registers",
            f"The held-out consistency of the {N_RANKS} best read-outs of each kind, the strongest "
            f"darkest. Each line above {REGISTER} is a register. Dashed lines are the untrained "
            "twins' means, rank by rank: a register that they have too is not learned.",
            partial(by_layer, REGISTERS.of(tables)),
            [REGISTERS.name],
        )


def bounds_map(bounds: pd.DataFrame) -> canvas.Plot:
    names = bounds["token"] + ", k = " + bounds["k"].astype(str)
    grid = bounds.assign(name=names).pivot(index="name", columns="layer", values="bound")
    grid = grid.loc[names.unique()].map(lambda bound: math.ceil(100 * bound) / 100)
    figure, [[ax]] = canvas.panels(1, 1, 0.7 + 0.24 * len(grid))
    grids.heat(ax, grid, Normalize(0, 1), grids.R2_COLOURS)
    canvas.colour_bar(figure, ax, "bound on R²")
    ax.set(ylabel="token")
    return figure


def by_layer(registers: pd.DataFrame) -> canvas.Plot:
    roles = list(registers.groupby("token"))
    figure, axes = canvas.panels(len(roles), len(KINDS), 2.0, sharex=True, sharey=True)
    for row, (role, own) in zip(axes, roles, strict=True):
        for ax, (kind, (name, colour)) in zip(row, KINDS.items(), strict=True):
            for rank, line in own[own["kind"] == kind].groupby("rank"):
                fade = 1 - 0.13 * (rank - 1)
                floor = {"color": GREY, "linestyle": "--", "linewidth": 0.8, "alpha": fade}
                ax.plot(line["layer"], line["untrained"], label="untrained", **floor)
                canvas.band(ax, line, "layer", "consistency", colour, name, alpha=fade)
            ax.set(title=f"{name}, in {role_label(role)}", ylim=(-0.05, 1.03))
        row[0].set(ylabel="consistency")
    setp(axes[-1], xlabel="layer")
    return canvas.legend_below(figure)


TITLE = "What could a single token hold at all?"
PRESENTER = Presenter(SymmetryScan, TITLE, charts, findings, lambda tables: TERMS, lead, method)
