"""What can be decoded with no model at all, from simple functions of the prompt."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from icl_lens.probes.fit.layer import Question, probe_layer
from icl_lens.probes.fit.linear import Problem
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Piece, Row
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references import solvers
from icl_lens.threads import most_workers, side_by_side

MOST_PRODUCTS = 256
"""The most products of two of an example's coordinates to use. Those with y come first."""


def from_the_prompt(
    prompts: Prompts, questions: list[Question], weights: set[str], kinds: list[str], seed: int
) -> Piece:
    """Returns three tables. `probes` gains the control `from_xty` for the targets in `weights`.
    `one_example` holds what a token that knew only its own example could give. `overlaps` holds
    what each target's true value gives of the others, and what Xᵀy does even if it is no target."""
    x, y = prompts.x[:, 0], prompts.y[:, :1]
    point = torch.cat([y, x], dim=1)
    row, column = torch.triu_indices(point.shape[1], point.shape[1])[:, :MOST_PRODUCTS]
    example = torch.cat([point, point[:, row] * point[:, column]], dim=1)
    jobs: list[tuple[str, Row, Callable[[], list[Row]]]] = []
    jobs += [("one_example", {}, partial(_given, example, questions, kinds, seed))]
    for k in sorted({question.k for question in questions}):
        here = [question for question in questions if question.k == k]
        parts = zip(prompts.x[:, :k].split(4096), prompts.y[:, :k].split(4096), strict=True)
        given_xty = partial(_given, torch.cat([solvers.xty(*part).float() for part in parts]))
        rest = [question for question in here if question.target not in weights]
        if rest and all(question.target != "xty" for question in here):
            jobs += [("overlaps", {"given": "xty"}, partial(given_xty, rest, ["linear"], seed))]
        if floored := [question for question in here if question.target in weights]:
            jobs += [("probes", {"control": "from_xty"}, partial(given_xty, floored, kinds, seed))]
        for question in here if len(here) > 1 else []:
            others = [other for other in here if other is not question]
            work = partial(_given, question.problem.standard, others, ["linear"], seed)
            jobs += [("overlaps", {"given": question.target}, work)]
    tables: dict[str, list[Row]] = {"probes": [], "overlaps": [], "one_example": []}
    done = side_by_side((work for *_, work in jobs), most_workers(x.device))
    for (table, names, _), rows in zip(jobs, done, strict=True):
        tables[table] += [row | names for row in rows]
    return Piece(tables)


def _given(values: Tensor, questions: list[Question], kinds: list[str], seed: int) -> list[Row]:
    """Returns the scores of the same probes, with `values` in place of activations."""
    alone = [replace(q, problem=Problem(q.problem.values, 1, q.problem.split)) for q in questions]
    one_token = Layout.SHIFTED.token_map(0)
    asked = dict.fromkeys(kinds, alone)
    piece = probe_layer(values[:, None], asked, one_token, seeded(seed, "floor"), "given")
    rows = piece.rows["probes"]
    return [{name: row[name] for name in row if name not in ("control", "token")} for row in rows]
