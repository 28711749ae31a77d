"""The answer that opens the page: which program the model runs, and how sure that is."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.programs import conclusions
from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.extraction import Extraction
from icl_lens.analyses.programs.search.objective import RESOLUTION
from icl_lens.reports.canvas import Chart
from icl_lens.reports.lead import COMPUTES, HOW_SURE, RULED_OUT
from icl_lens.reports.names import algorithm_label, label, layer_span, listing, role_label
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.programs import layers
from icl_lens.reports.sections.programs.figures import answers_figure, program_figure, stress_figure
from icl_lens.reports.sections.programs.tests import faults, in_words, outcomes, requirements
from icl_lens.reports.wording import UP, Finding, fixed, small, some_of, with_interval
from icl_lens.storage.tables import Tables

STARTS = {
    "fᵢ ←": "for all i at once, over the examples j that i sees, from uᵢ = xᵢ and fᵢ = 0.",
    "rᵢ ←": "from (uᵢ, rᵢ) = (xᵢ, yᵢ), over the examples j that i sees. The answer is yᵢ − rᵢ.",
}
"""What completes a formula that has this in it. Only stored folders have the second."""
PLAINLY = {
    "gram-schmidt": "From each example's input and label, it subtracts their overlap with the "
    "other examples.",
    "gd": "Each point's answer is corrected by the errors of the examples that resemble it.",
    "momentum": "Each step corrects the answers by the examples' errors, and repeats part of the "
    "step before.",
    "gd++": "That is gradient descent on points which each step also makes less correlated.",
    "logistic-gd": "It corrects each point's log-odds by the errors of the examples that "
    "resemble it.",
    "kernel-gd": "Each point's answer is corrected by a sum of the errors of the nearby examples.",
    "softmax-gd": "Each point's answer is corrected by a mean of the errors of the examples that "
    "it attends to.",
    "smoother": "It adds up weighted means of the labels, and never corrects an error.",
    "batch-gd": "It keeps a weight vector, and improves it by gradient descent.",
    "newton": "It improves an estimate of the inverse of XᵀX, and answers through that.",
    "cg": "It keeps a weight vector, and improves it along conjugate directions.",
    "ridge": "Each layer solves a ridge regression afresh.",
    "kernel-ridge": "Each layer solves a kernel regression afresh.",
}


def findings(tables: Tables) -> Iterator[Finding]:
    chosen, found = specs.chosen_program(tables), _answer(tables).decided_by(conclusions.PROGRAM)
    yield found.shown_in("", specs.ACCEPTANCE.name, program=chosen)
    if conclusions.A_RULE_APPLIES.subjects(tables, "no"):
        return
    if specs.LAYERS.name in tables:
        yield layers.finding(tables).shown_in("", specs.LAYERS.name)
    if not conclusions.PROGRAM.subjects(tables, "accepted"):
        return
    yield _inside(tables).shown_in("", specs.STITCHING.name)
    if len(specs.EDITS.of_chosen(tables)):
        yield _edits(tables).shown_in("", specs.EDITS.name, program=chosen)
    found = _stress(tables).decided_by(conclusions.MOVES_WITH_ORDER)
    yield found.shown_in("program-stress", specs.ORDER.name, program=chosen)
    if specs.HEADS.name in tables:
        yield _heads(tables).decided_by(conclusions.HEAD_DOES_STEP).shown_in("", specs.HEADS.name)
    if rises := conclusions.DAMPING_RISES.answers(tables):
        found = _noise(specs.NOISE.of_chosen(tables), "yes" in rises.values())
        yield found.decided_by(conclusions.DAMPING_RISES).shown_in("", specs.NOISE.name)


def lead(tables: Tables) -> dict[str, str]:
    chosen, ranked = specs.chosen_program(tables), conclusions.PROGRAM.answers(tables)
    by_layer = layers.by_layer(tables) if specs.LAYERS.name in tables else ""
    if ranked[chosen] != "accepted":
        nearest = f"No program passes our tests. The nearest is {label(chosen)}. {by_layer}"
        is_far = conclusions.A_RULE_APPLIES.subjects(tables, "no")
        return {
            COMPUTES: "No rule that we tried applies to it." if is_far else nearest.strip(),
            RULED_OUT: f"All {len(ranked)}, as fitted here. {_failures(tables, 'The nearest')}",
        }
    steps = layer_span(map(int, conclusions.STEP_OF_LAYER.answers(tables)))
    ties = [label(name) for name in conclusions.PROGRAM.subjects(tables, "ties")]
    described = f"It is best described by {label(chosen)}, with a step at {steps}."
    plainly = PLAINLY.get(chosen.removesuffix("-ux"), "")
    shown = outcomes(tables, chosen).drop(["rivals", "state"], errors="ignore")
    said = {
        COMPUTES: " ".join(filter(None, [described, plainly, by_layer])),
        HOW_SURE: f"On held-out prompts, {'; '.join(in_words(shown, with_limits=False))}."
        + (f" These tests cannot tell it from {listing(ties)}." if ties else ""),
    }
    return said | ({RULED_OUT: rivals} if (rivals := _ruled_out(tables)) else {})


def _ruled_out(tables: Tables) -> str:
    """Says why each rival fails, if it took every test, and then names the rest."""
    rejected, sentences = conclusions.PROGRAM.subjects(tables, "rejected"), []
    examined = [name for name in rejected if name in set(specs.STITCHING.of(tables)["program"])]
    for name in examined:
        rows = outcomes(tables, name)
        sentence = f"{label(name)} {faults(list(rows.index[~rows['passed']]))}."
        sentences.append(sentence[0].upper() + sentence[1:])
    if rest := [label(name) for name in rejected if name not in examined]:
        sentences.append(f"These fit it worse, and were not tested further: {listing(rest)}.")
    return " ".join(sentences)


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    return (
        "We fitted programs from a grammar of update rules, which has GD++ (von Oswald et al., "
        "2023), and solvers such as Newton's iteration (Fu et al., 2024), to linear read-outs of "
        "every layer. We scored them on other prompts, and tested them inside the model, among "
        "other ways by stitching (Bansal et al., 2021). A program was accepted only if: "
        f"{requirements(tables)}."
    )


def _answer(tables: Tables) -> Finding:
    [text] = specs.TEXT.of(tables).itertuples()
    name, ranked = label(text.program), conclusions.PROGRAM.answers(tables)
    evidence = f"{_nearness(tables, text.program)} {_rivals(tables, text.program)}".strip()
    formula = "\n".join([text.formula, *(STARTS[one] for one in STARTS if one in text.formula)])
    if conclusions.A_RULE_APPLIES.subjects(tables, "no"):
        claim = f"No rule applies: none of {len(ranked)} programs comes near the model."
        return Finding(claim, f"{_failures(tables, f'The nearest, {name},')} {evidence}")
    if ranked[text.program] != "accepted":
        claim = f"No program is accepted. Of {len(ranked)}, {name} comes nearest."
        return Finding(claim, f"{_failures(tables)} {evidence}", "", [formula])
    steps = layer_span(map(int, conclusions.STEP_OF_LAYER.answers(tables)))
    limit = f"Of {len(ranked)} programs, it is the simplest that passes every test."
    if ties := [label(program) for program in conclusions.PROGRAM.subjects(tables, "ties")]:
        limit += f" Those tests cannot tell it from {listing(ties)}."
    listings = [formula]
    if source := specs.source_of(tables):
        listings.append(source[source.index("\nSTEPS = ") : source.rindex("def predict")].strip())
    claim = f"The accepted program is {name}, with a step at {steps}."
    return Finding(claim, evidence, limit, listings)


def _nearness(tables: Tables, chosen: str) -> str:
    spd, own = specs.ANSWERS.of(tables).set_index("program"), specs.PROGRAMS.of_chosen(tables)
    best = specs.references(tables).iloc[0]
    nearest = algorithm_label(best["program"])
    baselines = f"that of the nearest reference, {nearest}, is {small(best['spd'])}"
    if "asymmetry" in spd.index:
        baselines += f", and the model's own asymmetry {small(spd['spd']['asymmetry'])}"
    first, last = own.iloc[0], own.iloc[-1]
    end = f", and {small(last['distance'])} at layer {last['layer']}" if len(own) > 1 else ""
    return (
        f"Its SPD to the model is {_interval(spd.loc[chosen], 'spd')}; {baselines}. It leaves "
        f"{small(first['distance'])} of the lens unexplained at layer {first['layer']}{end}."
    )


def _rivals(tables: Tables, chosen: str) -> str:
    """Returns a sentence on the rivals that took every test, beginning with the nearest."""
    table, examined = specs.PROGRAMS.of(tables), set(specs.STITCHING.of(tables)["program"])
    logs = (
        (table["distance"] + RESOLUTION).map(math.log).groupby(table["program"], sort=False).mean()
    )
    ratios = (
        (logs - logs[chosen])
        .map(math.exp)[lambda r: r.index.isin(examined - {chosen})]
        .sort_values()
    )
    if ratios.empty:
        return ""
    others = [f"{ratio:.2f} for {label(name)}" for name, ratio in ratios.iloc[1:].items()]
    return (
        f"The nearest rival to take every test is {label(ratios.index[0])}, whose distances from "
        f"the lenses are {ratios.iloc[0]:.2f} times its own, in the geometric mean."
        + (f" That ratio is {some_of(others)}." if others else "")
    )


def _failures(tables: Tables, subject: str = "It") -> str:
    rows = outcomes(tables, specs.chosen_program(tables))
    reasons = in_words(rows[~rows["passed"]]) or ["it changes no part of its state"]
    return f"{subject} fails because {'; and '.join(reasons)}."


def _inside(tables: Tables) -> Finding:
    stitched, parts = specs.STITCHING.of_chosen(tables), []
    for part, rows in specs.states_at_best_role(tables):
        own, token = rows.set_index("layer"), rows["token"].iloc[0]
        ends = (f"{fixed(own['r2'][at])} at layer {at}" for at in own.index[[0, -1]].unique())
        name = "the answer" if part == "answer" else part
        twins = f"untrained twins: {fixed(own['untrained'].mean())} in the mean"
        parts.append(f"{' and '.join(ends)} for {name}, at {role_label(token)} ({twins})")
    first, every = stitched.iloc[0], specs.STITCHING.of(tables)
    others = every[(every["layer"] == first["layer"]) & (every["program"] != first["program"])]
    names = others["program"].replace("none", "a program that takes no step").map(label)
    rivals = [f"{small(spd)} for {name}" for name, spd in zip(names, others["spd"], strict=True)]
    evidence = (
        f"Beyond what a token's own input gives, R² is {'; and '.join(parts)}. With the stream at "
        f"layer {first['layer']} replaced by a linear encoding of that state, the SPD to the "
        f"intact model is {_interval(first, 'spd')}; it is {some_of(rivals)}. Its largest at any "
        f"layer is {small(stitched['spd'].max(), UP)}."
    )
    limit = "The encoding also holds x and y, from which later layers could start afresh."
    claim = "The program's state is in the stream, and can stand in for it."
    return Finding(claim, evidence, limit)


def _edits(tables: Tables) -> Finding:
    parts = []
    for part, rows in specs.EDITS.of_chosen(tables).groupby("part", sort=False):
        ends = rows.iloc[[0, -1]].drop_duplicates("layer")
        values = [
            f"{with_interval(r, 'correlation')} at layer {r['layer']} (slope {fixed(r['slope'])})"
            for _, r in ends.iterrows()
        ]
        parts.append(f"{' and '.join(values)} for {'the answer' if part == 'answer' else part}")
    claim = "Pooled over the layers, edits of its state carry through as the program predicts."
    evidence = f"The model's moves correlate with the program's by {'; and by '.join(parts)}."
    limit = "A layer counts by the size of its moves, so the last few are hardly tested."
    return Finding(claim, evidence, limit)


def _stress(tables: Tables) -> Finding:
    order = specs.ORDER.of_chosen(tables)
    alike = [int(layer) for layer in conclusions.MOVES_WITH_ORDER.answers(tables)]
    claim = "Reversing the examples does not move any layer clearly as it moves the program."
    if alike:
        claim = f"Reversing the examples moves {layer_span(alike)} as it moves the program."
    least, most = fixed(order["correlation"].min()), fixed(order["correlation"].max())
    moved = f"at most {small(order['moved'].max(), UP)} of a lens's variance"
    evidence = f"The moves correlate by {least} to {most}, and are {moved}."
    if not order["correlation"].any():
        claim = "The program does not depend on the examples' order."
        evidence = f"Reversing them moves {moved}."
    shifts = specs.SHIFTS.of(tables).set_index(["shift", "program"])["spd"]
    chosen, best = order["program"].iloc[0], specs.references(tables)["program"].iloc[0]
    name = algorithm_label(best)
    parts = [
        f"{small(shifts[shift, chosen])} under {shift} ({name}: {small(shifts[shift, best])})"
        for shift in shifts.index.unique("shift")
    ]
    limit = ""
    if broken := conclusions.against_when_shifted(best).subjects(tables, "further"):
        limit = f"Under {listing(broken)}, {name} predicts the model better than the program does."
    return Finding(claim, f"{evidence} Its SPD to the model is {listing(parts)}.", limit)


def _heads(tables: Tables) -> Finding:
    heads, matched = specs.HEADS.of(tables), conclusions.HEAD_DOES_STEP.answers(tables)
    strongest = heads.loc[heads["correlation"].abs().groupby(heads["site"], sort=False).idxmax()]
    if not matched:
        largest = fixed(strongest["correlation"].abs().max())
        evidence = f"The largest correlation is ±{largest}."
        return Finding("No head's scores are shown to follow the program's.", evidence)
    named = strongest[strongest["site"].isin(matched)]
    parts = [f"{row.site} {row.correlation:+.2f} ({row.plain:+.2f})" for row in named.itertuples()]
    claim = f"At {layer_span(map(int, matched.values()))}, heads' scores follow the program's."
    evidence = f"Their correlations with those, and with plain xᵢ·xⱼ, are {listing(parts)}."
    if named["ablated"].isna().all():
        return Finding(claim, evidence, "This matches scores only, and not what a head writes.")
    confirmed = conclusions.HEAD_IS_NEEDED.subjects(tables, "yes")
    claim += f" Ablation confirms {listing(confirmed) if confirmed else 'none of them'}."
    parts = [
        f"{fixed(row.ablated)} for {row.site}"
        for row in named.dropna(subset="ablated").itertuples()
    ]
    evidence += (
        " Without a head, the lenses move as the program does without that step, with a "
        f"correlation of {listing(parts)}."
    )
    if len(controls := strongest[~strongest["site"].isin(matched)]["ablated"].dropna()):
        evidence += (
            f" For the other heads of those layers it is at most {fixed(controls.max(), UP)}."
        )
    return Finding(claim, evidence, "Heads that share a step may each do only a part of it.")


def _noise(rows: pd.DataFrame, rises: bool) -> Finding:
    claim = f"The damping {'rises' if rises else 'is not seen to rise'} with the prompt's noise."
    parts = [f"{_interval(r, 'damping_factor')} at σ = {r['noise']:g}" for _, r in rows.iterrows()]
    evidence = f"As a multiple of one damping for all prompts, the best is {listing(parts)}."
    return Finding(claim, evidence)


def _interval(row: pd.Series, column: str) -> str:
    return with_interval({**row, "value": row[column]}, "value")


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


def terms(tables: Tables) -> dict[str, str]:
    return {
        "Program": "An update that each layer applies, with constants of its own. Its name says "
        "what it does once its idle parts are dropped. Under a causal mask GD is online GD, and "
        "batch GD keeps a w.",
        "Accepted": f"A program is accepted only if: {requirements(tables)}. The lens here is the "
        "answer lens, a linear read-out of the model's own answer.",
        "Identified": "The program passes its tests at that layer, and every rule of another name "
        "surely does worse there. A layer is consistent if another rule does as well, unexplained "
        "if a test fails, and idle if no step is taken or needed.",
    }


TITLE = "Which program does it run?"
PRESENTER = Presenter(Extraction, TITLE, charts, findings, terms, lead, method)
