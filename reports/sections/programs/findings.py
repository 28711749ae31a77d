"""The answer that opens the page: which program the model runs, and how sure that is."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from icl_lens.analyses.decisions import DECISIONS
from icl_lens.analyses.programs import conclusions
from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.extraction import Extraction
from icl_lens.reports.finding import Finding, Rows, sentences
from icl_lens.reports.lead import COMPUTES, HOW_SURE, RULED_OUT
from icl_lens.reports.names import algorithm_label, label, layer_span, listing
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.sections.programs import evidence, layers
from icl_lens.reports.sections.programs.figures import charts
from icl_lens.reports.sections.programs.tests import faults, in_words, outcomes, requirements
from icl_lens.reports.wording import small
from icl_lens.storage.tables import Tables

STARTS = {
    "fᵢ ←": "for all i at once, over the examples j that i sees, from uᵢ = xᵢ and fᵢ = 0.",
    "rᵢ ←": "from (uᵢ, rᵢ) = (xᵢ, yᵢ), over the examples j that i sees. The answer is yᵢ − rᵢ.",
}
"""What completes a formula that has this in it. Only stored folders have the second."""
SYMBOLS = {
    "uᵢ": "A vector that point i keeps, which starts as its x",
    "fᵢ": "Point i's answer so far",
    "rᵢ": "Its label less that answer",
    "sᵢⱼ": "The score that point i gives example j",
    "aᵢⱼ": "The weight that point i gives example j",
    "mᵢ": "What this step adds to the answer",
}
STEP = "A step is one application of the rule, by one layer, with constants of its own."
IDLE = "changes no part of its state"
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
    yield _answer(tables)
    if specs.LAYERS.name in tables:
        yield layers.finding(tables)
    if conclusions.PROGRAM.subjects(tables, "accepted"):
        yield from evidence.findings(tables)
    elif specs.HEADS.name in tables and conclusions.A_RULE_APPLIES.subjects(tables, "yes"):
        yield evidence.heads(Rows(tables))


def lead(tables: Tables) -> dict[str, str]:
    chosen, ranked = specs.chosen_program(tables), conclusions.PROGRAM.answers(tables)
    table = specs.LAYERS.or_empty(tables)
    if ranked[chosen] != "accepted":
        nearest = f"No program passes our tests. The nearest is {label(chosen)}."
        is_far = conclusions.A_RULE_APPLIES.subjects(tables, "no")
        return {
            COMPUTES: "No rule that we tried applies to it." if is_far else nearest,
            HOW_SURE: f"No program is supported: the nearest {_faults(tables, chosen)}.",
            RULED_OUT: f"All {len(ranked)} programs, as they were fitted here.",
        }
    steps = layer_span(map(int, conclusions.STEP_OF_LAYER.answers(tables)))
    described = f"It is best described by {label(chosen)}, with a step at {steps}."
    said = {COMPUTES: sentences(described, plainly(chosen)), HOW_SURE: _how_sure(tables, table)}
    return said | ({RULED_OUT: rivals} if (rivals := _ruled_out(tables)) else {})


def plainly(program: str) -> str:
    """Returns a sentence on what one step does, if it is a rule of ours."""
    return PLAINLY.get(program.removesuffix("-ux"), "")


def formula(tables: Tables) -> str:
    """Returns one layer's update as mathematics, with where it starts from."""
    text = specs.TEXT.of(tables)["formula"].iloc[0]
    return "\n".join([text, *(STARTS[one] for one in STARTS if one in text)])


def symbols(tables: Tables) -> dict[str, str]:
    """Returns what each symbol and constant of the program's formula means."""
    text, columns = formula(tables), specs.PROGRAMS.columns
    constants = specs.constants_by_layer(specs.PROGRAMS.of_chosen(tables))
    own = {name: columns[name].meaning.split(". ")[0] for name in constants if name in columns}
    return {name: meaning for name, meaning in (SYMBOLS | own).items() if name in text}


def _how_sure(tables: Tables, table: pd.DataFrame) -> str:
    """Returns a verdict on an accepted program, and every way in which it is known to fail."""
    named = table[table["verdict"] == "identified"]["layer"]
    failures = [*layers.shortfalls(table), *layers.ties(table), *layers.untested(table)]
    if tied := [label(name) for name in conclusions.PROGRAM.subjects(tables, "ties")]:
        failures.append(f"the tests cannot tell it from {listing(tied)}")
    if as_near := conclusions.AGAINST_REFERENCE.subjects(tables, "ties", "further"):
        names = listing(map(algorithm_label, as_near))
        failures.append(f"it predicts the final answers no better than {names}")
    failures += filter(None, [evidence.broken_by_shifts(tables)])
    verdict = "The program as a whole passes every test, on held-out prompts"
    if len(table):
        apart = layer_span(named) if len(named) else "no single layer"
        verdict += f", and it is told from every other rule at {apart}"
    known = f"Known failures: {'; '.join(failures)}." if failures else "It has no known failure."
    return f"{'Supported in part' if failures else 'Supported'}. {verdict}. {known}"


def _faults(tables: Tables, program: str) -> str:
    rows = outcomes(tables, program)
    return faults(list(rows.index[~rows["passed"]])) if not rows["passed"].all() else IDLE


def _examined(tables: Tables) -> list[str]:
    """Returns the rejected programs that took every test."""
    stitched = set(specs.STITCHING.of(tables)["program"])
    return [name for name in conclusions.PROGRAM.subjects(tables, "rejected") if name in stitched]


def _why_not(tables: Tables, programs: list[str]) -> str:
    clauses = (f"{label(name)} {_faults(tables, name)}." for name in programs)
    return sentences(*(clause[0].upper() + clause[1:] for clause in clauses))


def _ruled_out(tables: Tables) -> str:
    """Says why each rival fails, if it took every test, and then names the rest."""
    examined = _examined(tables)
    rest = [label(n) for n in conclusions.PROGRAM.subjects(tables, "rejected") if n not in examined]
    worse = f"These fit it worse, and were not tested further: {listing(rest)}." if rest else ""
    return sentences(_why_not(tables, examined), worse)


def method(tables: Tables, settings: Mapping[str, Any]) -> str:
    return (
        "We fitted programs from a grammar of update rules, which has GD++ (von Oswald et al., "
        "2023), and solvers such as Newton's iteration (Fu et al., 2024), to linear read-outs of "
        "every layer. We scored them on other prompts, and tested them inside the model, among "
        "other ways by stitching (Bansal et al., 2021). A program was accepted only if: "
        f"{requirements(tables)}."
    )


def _answer(tables: Tables) -> Finding:
    rows, chosen = Rows(tables), specs.chosen_program(tables)
    ranked = rows.take(DECISIONS, conclusions.PROGRAM.rows(tables)).set_index("subject")["answer"]
    name, tests = label(chosen), outcomes(tables, chosen)
    rows.take(specs.ACCEPTANCE, specs.ACCEPTANCE.of_chosen(tables))
    answers, lenses, asymmetry = _nearness(rows, chosen)
    rivals = [other for other in _examined(tables) if other != chosen]
    rows.take(specs.ACCEPTANCE, specs.ACCEPTANCE.of(tables).query("program in @rivals and ~passed"))
    said = partial(
        Finding, rows, figures=["program-answers", "program"], decision=conclusions.PROGRAM
    )
    if ranked[chosen] != "accepted":
        reasons = in_words(tests[~tests["passed"]]) or [f"it {IDLE}"]
        failure = f"It fails because {'; and '.join(reasons)}."
        more = sentences(failure, lenses, asymmetry, _why_not(tables, rivals))
        if conclusions.A_RULE_APPLIES.subjects(tables, "no"):
            claim = f"No rule applies: none of {len(ranked)} programs comes near the model."
            return said(
                claim, f"The nearest, {name}, {_faults(tables, chosen)}. {answers}", more=more
            )
        claim = f"No program is accepted, and of {len(ranked)}, {name} comes nearest."
        shown = f"It {_faults(tables, chosen)}. {answers}"
        return said(claim, shown, more=more, formula=formula(tables))
    steps = layer_span(map(int, conclusions.STEP_OF_LAYER.answers(tables)))
    limit = f"Of {len(ranked)} programs, it is the simplest that passes every test."
    if ties := [label(program) for program in conclusions.PROGRAM.subjects(tables, "ties")]:
        limit += f" Those tests cannot tell it from {listing(ties)}."
    passed = f"On held-out prompts, {'; '.join(in_words(tests))}."
    return said(
        f"The accepted program is {name}, with a step at {steps}.",
        f"{answers} {lenses}",
        limit,
        more=sentences(passed, asymmetry, _why_not(tables, rivals)),
        formula=formula(tables),
        code=specs.source_of(tables) or "",
    )


def _nearness(rows: Rows, chosen: str) -> tuple[str, str, str]:
    """Returns sentences on its distance from the answers and from the lenses, and on the least
    distance that any program could have."""
    every, best = specs.ANSWERS.of(rows.tables), specs.references(rows.tables)["program"].iloc[0]
    spd = rows.take(specs.ANSWERS, every[every["program"].isin([chosen, best, "asymmetry"])])
    spd = spd.set_index("program")
    ours, theirs = (evidence.positive(spd.loc[name], "spd") for name in (chosen, best))
    own = rows.take(specs.PROGRAMS, specs.PROGRAMS.of_chosen(rows.tables))
    first, last = own.iloc[0], own.iloc[-1]
    end = f", and {small(last['distance'])} at layer {last['layer']}" if len(own) > 1 else ""
    floor = small(spd["spd"]["asymmetry"]) if "asymmetry" in spd.index else ""
    return (
        f"Its SPD to the model is {ours}, and that of the nearest reference, "
        f"{algorithm_label(best)}, is {theirs}.",
        f"It leaves {small(first['distance'])} of the lens unexplained at layer "
        f"{first['layer']}{end}.",
        floor and f"No program can have an SPD below the model's own asymmetry, {floor}.",
    )


def terms(tables: Tables) -> dict[str, str]:
    return {
        "Program": "An update that each layer applies, with constants of its own. Its name says "
        "what it does once its idle parts are dropped. Under a causal mask GD is online GD, and "
        "batch GD keeps a w.",
        "Step": STEP + "".join(f" {name}: {words}." for name, words in symbols(tables).items()),
        "Accepted": f"A program is accepted only if: {requirements(tables)}. The lens here is the "
        "answer lens, a linear read-out of the model's own answer.",
        "Identified": "The program passes its tests at that layer, and every rule of another name "
        "surely does worse there. A layer is consistent if another rule does as well, unexplained "
        "if a test fails, and idle if no step is taken or needed.",
    }


TITLE = "Which program does it run?"
PRESENTER = Presenter(Extraction, TITLE, charts, findings, terms, lead, method)
