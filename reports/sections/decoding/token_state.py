"""What each token holds of its own point, and whether the model uses it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.causal.controls import CANNOT_BE_TESTED
from icl_lens.analyses.decoding import token_verdicts as specs
from icl_lens.analyses.decoding.token_state import TOKEN_PROBES_LEAK, TokenProbing
from icl_lens.analyses.decoding.token_verdicts import TOKEN_PROBES, TOKEN_SWAPS, TOKEN_VERDICTS
from icl_lens.probes.floors.twins import R2_MARGIN
from icl_lens.reports.canvas import Chart, Plot, band, floor, legend_below, panels, text
from icl_lens.reports.finding import HOLDS, Cell, Finding, Rows, sentences
from icl_lens.reports.names import INK, colour, in_prose, layer_span, role_label
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.causal.swaps import controls_of, draw, full_range, why_untestable
from icl_lens.reports.sections.decoding.places import RULE, score
from icl_lens.reports.wording import fixed, with_interval
from icl_lens.storage.tables import Tables

TERMS = {
    "Per-token probes": "A per-token target has a value for each point. One linear probe reads it "
    "from every token of a role, each position centred by itself. It is stored where that beats "
    "the untrained twins, layer 0 and a linear function of the token's own input, and used where "
    "the swap test passes too."
}


def findings(tables: Tables) -> Iterator[Finding]:
    for target in specs.TOKEN_TARGETS.of(tables).to_dict("records"):
        if target["scope"] != "token":
            yield _flattened(tables, target)
        if target["scope"] != "flattened":
            places = TOKEN_VERDICTS.of(tables)
            for _, own in places[places["target"] == target["target"]].groupby("token"):
                yield _at_role(tables, own, target["sees_later"])
    if TOKEN_PROBES_LEAK.subjects(tables, "yes"):
        rows = Rows(tables)
        shuffled = rows.take(TOKEN_PROBES, TOKEN_PROBES.of(tables).query("control == 'shuffled'"))
        claim = "Do not trust the per-token probes: something leaks."
        evidence = (
            f"Shuffled targets should score about 0, and reach {fixed(shuffled['r2'].max())}."
        )
        yield Finding(rows, claim, evidence, is_doubt=True)


def _flattened(tables: Tables, target: Any) -> Finding:
    name = (rows := Rows(tables)).take(specs.TOKEN_TARGETS, target)["target"]
    claim = f"{name} has a value for each example, and was flattened into one vector."
    evidence = (
        "A probe of that vector asks for every example's value from one read-out, so it can fail "
        "where each token holds its own."
    )
    if target["scope"] == "both":
        evidence += " It was also probed token by token."
    limit = f'Set {name}.scope to "token" or "prompt" to say which is meant.'
    return Finding(rows, claim, evidence, limit)


def _at_role(tables: Tables, places: pd.DataFrame, sees_later: bool) -> Finding:
    places = (rows := Rows(tables)).take(TOKEN_VERDICTS, places)
    places = places.assign(found=places["verdict"] != "not_found")
    held, used = places[places["found"]], places[places["verdict"] == "used"]
    best, figures, limits = places.sort_values(["found", "r2"]).iloc[-1], ["token-probes"], []
    name, tokens = in_prose(best["target"]), role_label(best["token"])
    evidence = (
        f"One linear probe for all of them, up to k = {best['k']}, does best at layer "
        f"{best['layer']}: {score(best)}."
    )
    if held.empty:
        claim = f"{name} does not beat its floors in {tokens}."
        if (places["floor_r2"] > 1 - R2_MARGIN)[places["r2"] > 1 - R2_MARGIN].any():
            limits.append("Its floor is so near 1 that even a perfect probe fails to beat it.")
        else:
            limits.append("That is no proof of absence.")
    else:
        claim = f"{name} can be decoded linearly from {tokens} at {layer_span(held['layer'])}"
        claim += f", and is used at {layer_span(used['layer'])}." if len(used) else "."
        limits.append("A quantity that is close to it would be decoded nearly as well.")
        swaps = TOKEN_SWAPS.or_empty(tables).merge(held[[*specs.PLACE, "verdict", "use_test"]])
        untestable = rows.take(TOKEN_SWAPS, swaps[swaps["use_test"] == CANNOT_BE_TESTED])
        tested = swaps.drop(untestable.index).dropna(subset="effect")
        if len(tested := tested[tested["verdict"] == "used"] if len(used) else tested):
            top = rows.take(TOKEN_SWAPS, tested.loc[tested["effect"].idxmax()])
            evidence += f" {_swap(top, len(used) > 0)}"
            figures.append("token-swaps")
        if len(untestable):
            layers = layer_span(untestable["layer"])
            limits += [f"At {layers}, its use {CANNOT_BE_TESTED}.", why_untestable(untestable)]
        if swaps.empty:
            limits.append("No swap shows whether the model uses it there.")
        if len(used):
            limits.append("What is used may be something else that the same directions hold.")
    if sees_later:
        limits.append("Its value depends on later points, which no probe on that token can see.")
    if specs.TOKEN_TWINS.name not in tables:
        limits.append("The floor from an untrained model is missing.")
    if len(places) <= places["layer"].max():
        limits.append(f"Probed: only {layer_span(places['layer'])}.")
    about = f"{name}, in {tokens}"
    cells = [
        Cell(row.layer, HOLDS, f"{about}, and in use" if row.verdict == "used" else about, about)
        for row in held.itertuples()
        if not TOKEN_PROBES_LEAK.subjects(tables, "yes")
    ]
    said = partial(Finding, figures=figures, own_rule=RULE, cells=cells)
    return said(rows, claim, evidence, sentences(*limits))


def _swap(row: pd.Series, passes: bool) -> str:
    how = "at the query, from other examples," if row["donor"] == "inputs" else "from other labels"
    return (
        f"Swapping it {how} {'gives' if passes else 'clears its controls at no layer, with'} at "
        f"most T = {with_interval(row, 'effect')} (layer {row['layer']}; "
        f"{controls_of(row, TOKEN_SWAPS)})."
    )


def charts(tables: Tables) -> Iterator[Chart]:
    if TOKEN_PROBES.name in tables:
        caption = (
            "One linear probe for all tokens of a role, with 95% intervals. A ring marks a layer "
            "where it beats its floors, which are dashed, and a filled ring one where it is used."
        )
        drawing = partial(by_layer, TOKEN_PROBES.of(tables), TOKEN_VERDICTS.of(tables))
        yield Chart("token-probes", caption, drawing, [TOKEN_PROBES.name, TOKEN_VERDICTS.name])
    if TOKEN_SWAPS.name in tables:
        caption = (
            "The probe's subspace is replaced by a donor's, where the target is stored. T = 1 "
            "means that the answer moves as the donor's value should move it, and 0 not at all."
        )
        drawing = partial(swaps_by_layer, TOKEN_SWAPS.of(tables))
        yield Chart("token-swaps", caption, drawing, [TOKEN_SWAPS.name])


def _panels(table: pd.DataFrame, title: str) -> tuple[Plot, list[tuple[Any, str, pd.DataFrame]]]:
    """Returns a figure with a panel for each target and role, and each one's target and rows."""
    groups = list(table.groupby(["target", "token"]))
    n_columns = min(len(groups), 3)
    figure, axes = panels(-(-len(groups) // n_columns), n_columns, 2.3, sharey=True)
    for ax in axes[:, 0]:
        ax.set(ylabel=title)
    for ax, ((target, role), _) in zip(axes.flat, groups, strict=False):
        ax.set(title=f"{text(target)}, in {role_label(role)}", xlabel="layer")
    return figure, [(ax, key[0], rows) for ax, (key, rows) in zip(axes.flat, groups, strict=False)]


def by_layer(probes: pd.DataFrame, verdicts: pd.DataFrame) -> Plot:
    figure, parts = _panels(probes, "held-out R²")
    for ax, target, rows in parts:
        for control, line in rows.groupby("control"):
            if control == "none":
                band(ax, line, "layer", "r2", colour(target), target, linewidth=1.8)
            else:
                dashed = {"linestyle": "--", "marker": "_" if len(line) == 1 else ""}
                band(ax, line, "layer", "r2", colour(control), control, **dashed)
        places = verdicts.merge(rows[["target", "token"]].drop_duplicates())
        floor(ax, places)
        for verdict, fill in {"stored": "none", "used": INK}.items():
            if len(own := places[places["verdict"] == verdict]):
                ring = {"facecolor": fill, "edgecolor": INK, "linewidth": 0.7, "zorder": 3}
                ax.scatter(own["layer"], own["r2"], s=28, label=verdict, **ring)
        ax.set(ylim=(-0.05, 1.05))
    return legend_below(figure)


def swaps_by_layer(swaps: pd.DataFrame) -> Plot:
    figure, parts = _panels(swaps, "transfer T")
    for ax, target, rows in parts:
        draw(ax, rows, TOKEN_SWAPS, target, colour(target))
    full_range(parts[0][0])
    return legend_below(figure)


TITLE = "What does each token hold of its own point?"
PRESENTER = Presenter(TokenProbing, TITLE, charts, findings, lambda tables: TERMS)
