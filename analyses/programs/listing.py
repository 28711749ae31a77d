"""Writes an accepted program as `program.py`, a short numpy module."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.rules.own import UserFamily
from icl_lens.analyses.programs.search.lenses import LensReadings
from icl_lens.analyses.programs.search.scores import Score, share
from icl_lens.analyses.programs.tests.acceptance import ANSWERS, Outcome
from icl_lens.errors import InputError
from icl_lens.models.inputs import TRIAL_POINTS
from icl_lens.storage.journal import Row

MOST_LINES, N_FOR_OTHER_KS = 59, 500

_CAUSAL = """    rows = np.arange(KS[-1] + 1).clip(max=x.shape[1] - 1)  # the length at fitting
    sees = np.tri(len(rows), k=-1)  # point i sees the examples before it
    answers[:, ks] = run(x[:, rows], known[:, rows], sees, layer)[:, ks]
"""
_ONE_CONTEXT = """    for k in ks:  # every row sees all k examples, and none sees the query
        sees = np.ones((k + 1, 1)) * (np.arange(k + 1) < k)
        answers[:, k] = run(x[:, : k + 1], known[:, : k + 1], sees, layer)[:, k]
"""
_MODULE = '''"""{title}

{formula}{evidence}
"""

import numpy as np

{tables}{shared}
KS = {ks}  # the numbers of examples at which it was shown to match the model


def run(x, y, sees, layer):
    answer, d = np.zeros_like(y), x.shape[2]
{before}
{loops}
    return answer


def predict(x, y, layer=None):
    """Answers for x [batch, n, d] and y [batch, n]. Column k has seen k examples. It is
    NaN if k is not in KS, or if one of those examples has no label."""
    x, y, layer = np.asarray(x, float), np.asarray(y, float), {last} if layer is None else layer
    if layer not in range({last} + 1):
        raise ValueError(f"layer must be from 0 to {last}, got {{layer}}.")
    ks, missing = [k for k in KS if k < x.shape[1]], ~np.isfinite(y)
    answers, known = np.full(y.shape, np.nan), np.where(missing, 0, y)
{ask}    return np.where(missing.cumsum(1) > missing, np.nan, answers)
'''


def text_row(chosen: Score, passed: Sequence[Outcome] | None, test: LensReadings) -> Row:
    """Returns a program's formula, and its module if it `passed` the tests and numpy can run it."""
    program, runner = chosen.program, test.runner
    formula = "\n".join(_formula(program))
    row = {"program": program.name, "formula": formula, "code": None}
    if passed is None:
        return row
    value = {outcome.test: float(outcome.value.value) for outcome in passed}
    first, last = chosen.lenses.value[[0, -1]].tolist()
    least, most = runner.ks[0], runner.ks[-1]
    fitted = f"with k from {least} to {most}" if least < most else f"at k = {most}"
    evidence = (
        f"On {len(test)} held-out prompts, {fitted}, its SPD to "
        f"the model is {float(chosen.spd.value):.2g}. It leaves {first:.2g} of the lens "
        f"unexplained at layer {program.layers[0]}, and {last:.2g} at layer {program.layers[-1]}. "
        f"Stitched in, it recovers {value['stitching']:.2f} of what a layer holds, in the mean."
    )
    about = runner.model.name, evidence, runner.is_causal, matching_ks(program, test)
    if not isinstance(program.families[0], UserFamily):
        return row | {"code": listing(program, *about)}
    with suppress(Exception):  # whatever the user's function does that numpy cannot
        source = listing(program, *about)
        row["code"] = source if reproduces(source, program, test.plain(slice(100))) else None
    return row


def matching_ks(program: Program, test: LensReadings) -> list[int]:
    """Returns the k that it was fitted at, and each smaller k at which it predicts the model too.

    Constants that suit one context need not suit another: a model may divide by k. So each other
    k must pass the test of the answers by itself, even at the top of its interval.
    """
    runner, ks = replace(test.runner, n_queries=1), list(test.runner.ks)
    prompts = runner.prompts("other k", N_FOR_OTHER_KS)
    tried = {0, *range(runner.model.fewest_examples, min(ks[-1], TRIAL_POINTS))}
    for k in sorted(tried - set(ks)):
        there, asked = replace(runner, ks=[k]), prompts.prefix(k)
        try:
            answers = there.answers(asked)
        except InputError:  # a model need not answer without examples
            continue
        miss = program.answers(there.masked(asked))[-1][:, [k]] - answers
        # Without examples the answers are near 0, so they give no scale.
        whole = answers if k else test.answers[: len(miss)]
        if share(miss, whole).columns("value")[0]["high"] <= ANSWERS:
            ks.append(k)
    return sorted(ks)


def _formula(program: Program) -> list[str]:
    lines = []
    for family, steps in program.spans:
        lines += [f"From layer {program.layers[steps[0]]}:"] * (len(program.spans) > 1)
        lines += family.formula(list(program.table[steps[0]]))
    return lines


def listing(
    program: Program, model_name: str, evidence: str, causal: bool, ks: Sequence[int]
) -> str:
    """Returns the module. To keep it short, its tables are packed, and then its formula goes."""
    every = {name: value for constants in program.table for name, value in constants.items()}
    shared = ", ".join(program.shared), ", ".join(f"{every[n]:.5g}" for n in program.shared)
    formula = _indented(_formula(program), 4) + "\n\n"
    for words, n_lines in ((formula, 8), (formula, 4), ("", 4), ("", 0)):
        tables, before, loops = _by_rule(program, n_lines)
        source = _MODULE.format(
            title=_plain(f"{program.name}: the program that icl-lens accepted for {model_name}."),
            formula=words,
            evidence=textwrap.fill(_plain(evidence), 100),
            tables="\n".join(tables),
            shared="\n{} = {}".format(*shared) if program.shared else "",
            before=_indented(list(dict.fromkeys(before)) if len(tables) > 1 else before, 4),
            loops=_indented(loops, 4),
            ks=f"range({ks[0]}, {ks[-1] + 1})" if ks[-1] - ks[0] + 1 == len(ks) > 2 else list(ks),
            last=program.layers[-1],
            ask=_CAUSAL if causal else _ONE_CONTEXT,
        )
        if source.count("\n") <= MOST_LINES:
            break
    return source


def _by_rule(program: Program, n_lines: int) -> tuple[list[str], list[str], list[str]]:
    """Returns each rule's table of constants, with `n_lines` lines between its braces; the lines
    of code before the loops; and those of the loops."""
    tables, before, loops = [], [], []
    for title, (family, steps) in zip(("STEPS", "LATER_STEPS"), program.spans, strict=False):
        names = [name for name in program.table[steps[0]] if name not in family.shared]
        comma = "," if len(names) == 1 else ""
        values = (", ".join(f"{program.table[step][n]:.5g}" for n in names) for step in steps)
        rows = [
            f"{program.layers[i]}: ({one}{comma})," for i, one in zip(steps, values, strict=True)
        ]
        abreast = -(-len(rows) // max(1, n_lines))
        packed = [" ".join(rows[i : i + abreast]) for i in range(0, len(rows), abreast)]
        about = f"  # layer: ({', '.join(names)})"
        long = f"{{{about}\n{_indented(packed, 4)}\n}}"
        tables.append(f"{title} = " + (long if n_lines else f"{{{packed[0]}}}{about}"))
        first, body = family.code(list(program.table[steps[0]]))
        each = f"(step for at, step in {title}.items() if at <= layer)"
        before += first
        loops += [f"for {', '.join(names)}{comma} in {each}:", _indented(body, 4)]
    return tables, before, loops


def reproduces(source: str, program: Program, readings: LensReadings) -> bool:
    """Returns whether the module, when it is run, gives the program's answers."""
    module: dict[str, Any] = {}
    exec(compile(source, "program.py", "exec"), module)
    masked, ks = readings.masked, list(readings.runner.ks)
    with np.errstate(all="ignore"):
        answers = module["predict"](masked.x.cpu().numpy(), masked.y.cpu().numpy())[:, ks]
    wanted = program.answers(masked)[-1][:, ks].cpu().numpy()
    return bool(np.quantile(abs(answers - wanted), 0.9) < 0.01 * wanted.std())


def _indented(lines: Sequence[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), " " * depth)


def _plain(text: str) -> str:
    """Returns text that cannot end a docstring, whatever a model is called."""
    return "".join(c for c in text.replace('"', "'").replace("\\", "/") if c.isprintable())
