"""What else is found of an accepted program: its state, its edits, its limits and its heads."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.programs import conclusions
from icl_lens.analyses.programs import tables as specs
from icl_lens.reports.finding import BY_HEADS, Cell, Finding, Rows, sentences
from icl_lens.reports.names import algorithm_label, label, layer_span, listing, role_label
from icl_lens.reports.sections.attention import head_cells
from icl_lens.reports.wording import UP, fixed, small, some_of, span, with_interval
from icl_lens.storage.tables import Tables

NO_HEAD, NO_STEP = "No head matches", "a program that takes no step"

ABLATION = {"yes": "; ablation confirms", "no": "; ablation does not confirm"}


def findings(tables: Tables) -> Iterator[Finding]:
    yield _inside(Rows(tables))
    if len(specs.EDITS.of_chosen(tables)):
        yield _edits(Rows(tables))
    yield _stress(Rows(tables))
    if specs.HEADS.name in tables:
        yield heads(Rows(tables))
    if rises := conclusions.DAMPING_RISES.answers(tables):
        yield _noise(Rows(tables), "yes" in rises.values())


def positive(row: pd.Series, column: str) -> str:
    """Writes an error, a distance or a factor with its interval."""
    return with_interval({**row, "value": row[column]}, "value")


def register_name(part: str) -> str:
    return "the answer" if part == "answer" else part


def decoded(row: pd.Series) -> str:
    """Returns a clause on a row of `program_states`."""
    return (
        f"{with_interval(row, 'r2')} for {register_name(row['part'])} (layer {row['layer']}, "
        f"{role_label(row['token'])}; untrained twins, {fixed(row['untrained'])})"
    )


def _inside(rows: Rows) -> Finding:
    states = [own for _, own in specs.states_at_best_role(rows.tables)]
    best, weakest = (
        [decoded(rows.take(specs.STATES, own.sort_values("r2").iloc[end])) for own in states]
        for end in (-1, 0)
    )
    stitched, every = specs.STITCHING.of_chosen(rows.tables), specs.STITCHING.of(rows.tables)
    worst = rows.take(specs.STITCHING, stitched.loc[stitched["spd"].idxmax()])
    others = every[(every["layer"] == worst["layer"]) & (every["program"] != worst["program"])]
    rivals = [
        f"{small(row.spd)} for {NO_STEP if row.program == 'none' else label(row.program)}"
        for row in rows.take(specs.STITCHING, others).itertuples()
    ]
    evidence = (
        f"Beyond what a token's own input gives, R² reaches {listing(best)}. With a layer's stream "
        "replaced by a linear encoding of that state, the SPD to the intact model is at most "
        f"{positive(worst, 'spd')} (layer {worst['layer']})."
    )
    more = sentences(
        f"There it is {some_of(rivals)}." if rivals else "",
        f"The lowest R² at any layer is {listing(weakest)}." if weakest != best else "",
    )
    limit = "The encoding also holds x and y, from which later layers could start afresh."
    claim = "On average over the layers, its state is in the stream, and can stand in for it."
    return Finding(rows, claim, evidence, limit, more=more, figures=["program"])


def edited(row: pd.Series) -> str:
    """Returns a clause on a row of `program_edits`."""
    place = f"{register_name(row['part'])} at layer {row['layer']}"
    return f"{with_interval(row, 'correlation')} for {place}"


def _edits(rows: Rows) -> Finding:
    by_part = specs.EDITS.of_chosen(rows.tables).groupby("part", sort=False)
    first, last = ([rows.take(specs.EDITS, own.iloc[end]) for _, own in by_part] for end in (0, -1))
    evidence = f"The model's moves correlate with the program's by {listing(map(edited, first))}."
    if (later := list(map(edited, last))) != list(map(edited, first)):
        evidence += f" The last edits give {listing(later)}."
    slopes = listing(fixed(row["slope"]) for row in first)
    return Finding(
        rows,
        "Pooled over the layers, edits of its state carry through as the program predicts.",
        evidence,
        "A layer counts by the size of its moves, so the last few are hardly tested.",
        more=f"In the first edits, the model's moves are {slopes} times the program's.",
        figures=["program"],
    )


def broken_by_shifts(tables: Tables) -> str:
    """Returns a clause on the shifts under which a reference does better, if there are any."""
    best = specs.references(tables)["program"].iloc[0]
    shifts = conclusions.against_when_shifted(best).subjects(tables, "further")
    does = f"{algorithm_label(best)} predicts the model better than the program does"
    return f"under {listing(shifts)}, {does}" if shifts else ""


def _stress(rows: Rows) -> Finding:
    tables, decision = rows.tables, conclusions.MOVES_WITH_ORDER
    order = rows.take(specs.ORDER, specs.ORDER.of_chosen(tables))
    claim = "Reversing the examples does not move any layer clearly as it moves the program."
    if alike := list(map(int, decision.answers(tables))):
        claim = f"Reversing the examples moves {layer_span(alike)} as it moves the program."
    groups = dict(list(order.groupby(order["layer"].isin(alike))))
    spans = [
        f"{span(groups[is_named]['correlation'])}{where * (len(groups) > 1)}"
        for is_named, where in ((True, " there"), (False, " at the other layers"))
        if is_named in groups
    ]
    evidence = [f"The moves correlate by {', and by '.join(spans)}."]
    if not order["correlation"].any():
        claim, evidence = "The program does not depend on the examples' order.", []
    chosen, best = order["program"].iloc[0], specs.references(tables)["program"].iloc[0]
    shifts = specs.SHIFTS.of(tables)[lambda table: table["program"].isin([chosen, best])]
    spd = rows.take(specs.SHIFTS, shifts).set_index(["shift", "program"])["spd"]
    name = algorithm_label(best)
    parts = [
        f"{small(spd[shift, chosen])} under {shift} ({name}: {small(spd[shift, best])})"
        for shift in spd.index.unique("shift")
    ]
    evidence.append(f"Its SPD to the model is {listing(parts)}.")
    more = f"Reversing them moves at most {small(order['moved'].max(), UP)} of a lens's variance."
    limit = (broken := broken_by_shifts(tables)) and f"U{broken[1:]}."
    said = partial(Finding, figures=["program-stress"], decision=decision)
    return said(rows, claim, sentences(*evidence), limit, more=more)


def strongest_heads(tables: Tables) -> pd.DataFrame:
    """Returns each head's row of `program_heads` at the tokens where it matches best, with
    `matches` set if its scores are shown to follow the program's."""
    table = specs.HEADS.or_empty(tables)
    best = table.loc[table["correlation"].abs().groupby(table["site"], sort=False).idxmax()]
    return best.assign(matches=best["site"].isin(conclusions.HEAD_DOES_STEP.answers(tables)))


def standing(tables: Tables, head: pd.Series) -> str:
    """Returns what is known of a head whose scores match."""
    plain = ", as they do plain xᵢ·xⱼ" if _is_plain(head) else ""
    ablation = ABLATION.get(conclusions.HEAD_IS_NEEDED.answers(tables).get(head["site"], ""), "")
    return f"scores match {_whose(tables)}{plain}{ablation}"


def _is_plain(heads: Any) -> Any:
    """Returns whether the products of x, which need no program, match a head at least as well."""
    return abs(heads["plain"]) >= abs(heads["correlation"])


def _whose(tables: Tables) -> str:
    is_accepted = conclusions.PROGRAM.subjects(tables, "accepted")
    return "the program's" if is_accepted else "the nearest program's"


def heads(rows: Rows) -> Finding:
    tables, said = rows.tables, partial(Finding, rows, decision=conclusions.HEAD_DOES_STEP)
    every = rows.take(specs.HEADS, strongest_heads(tables))
    named, others = every[every["matches"]], every[~every["matches"]]
    cells = [Cell(at, BY_HEADS, NO_HEAD) for at in set(others["layer"]) - set(named["layer"])]
    for words, own in named.groupby(named.index.map(lambda i: standing(tables, named.loc[i]))):
        cells += head_cells(own, words)
    if named.empty:
        evidence = f"The largest correlation is ±{fixed(every['correlation'].abs().max())}."
        claim = f"No head's scores are shown to follow {_whose(tables)}."
        return said(claim, evidence, cells=cells)
    claim = f"At {layer_span(named['layer'])}, heads' scores follow {_whose(tables)}."
    parts = [f"{with_interval(r, 'correlation')} for {r['site']}" for _, r in named.iterrows()]
    least, most = (fixed(size) for size in named["correlation"].abs().agg(["min", "max"]))
    evidence = f"They correlate by ±{least}{f' to ±{most}' if most != least else ''}"
    plain = list(named[_is_plain(named)]["site"])
    evidence += f", and plain xᵢ·xⱼ matches {listing(plain)} as well." if plain else "."
    more = (
        f"The correlations are {listing(parts)}. With plain xᵢ·xⱼ, they are "
        f"{listing(map(fixed, named['plain']))}."
    )
    if (ablated := named.dropna(subset="ablated")).empty:
        limit = "This matches scores only, and not what a head writes."
        return said(claim, evidence, limit, more=more, cells=cells)
    confirmed = conclusions.HEAD_IS_NEEDED.subjects(tables, "yes")
    evidence += f" Ablation confirms {listing(confirmed) if confirmed else 'none of them'}."
    parts = [f"{fixed(row.ablated)} for {row.site}" for row in ablated.itertuples()]
    more += (
        " Without a head, the lenses move as the program does without that step, with a "
        f"correlation of {listing(parts)}."
    )
    if len(controls := others["ablated"].dropna()):
        more += f" For the other heads of those layers it is at most {fixed(controls.max(), UP)}."
    limit = "Heads that share a step may each do only a part of it."
    return said(claim, evidence, limit, more=more, cells=cells)


def _noise(rows: Rows, rises: bool) -> Finding:
    levels = rows.take(specs.NOISE, specs.NOISE.of_chosen(rows.tables))
    claim = f"The damping {'rises' if rises else 'is not seen to rise'} with the prompt's noise."
    parts = [f"{positive(r, 'damping_factor')} at σ = {r['noise']:g}" for _, r in levels.iterrows()]
    evidence = f"As a multiple of one damping for all prompts, the best is {listing(parts)}."
    return Finding(rows, claim, evidence, decision=conclusions.DAMPING_RISES)
