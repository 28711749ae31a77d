"""Which attention head does a program's step?

A head is named if its scores follow the program's, and then tested: without it, the lenses should
move as the program's answers do without that step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.rules.written import Rule
from icl_lens.analyses.programs.search.lenses import AnswerLenses
from icl_lens.analyses.programs.search.objective import centred
from icl_lens.analyses.programs.search.runner import ModelRunner, at_positions
from icl_lens.analyses.programs.search.scores import correlation
from icl_lens.analyses.programs.tests.traces import by_role, for_each_point
from icl_lens.models.heads import Component
from icl_lens.models.inputs import chunks
from icl_lens.storage.journal import Row
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.tokens import Token

HEAD_MATCH = 0.7
"""The correlation at which a head's scores count as the program's: half of their variance."""


def head_rows(lenses: AnswerLenses, program: Program, n_prompts: int) -> Iterator[Row]:
    """Yields a row for each head and `source`, which is the token of example j that it attends to.

    `plain` is the same correlation with xᵢ·xⱼ, which needs no program. Where one head of a layer
    matches, all of that layer's are ablated, so that the others are its control.
    """
    runner, model = lenses.runner, lenses.runner.model
    if (heads := model.heads) is None:
        return
    prompts = runner.prompts("heads", n_prompts)
    masked = runner.masked(prompts)
    sees = masked.sees[runner.ks, :-1]
    plain = _varying((masked.x @ masked.x.mT)[:, runner.ks, :-1], sees)
    pieces = (prompts[rows] for rows in chunks(len(prompts), len(runner.tokens)))
    kept = torch.cat([heads.values(p.x, p.y, "attn_scores")[:, :, runner.queries] for p in pieces])
    is_asked = kept[0].isfinite().any(2).any(1).tolist()  # some heads serve only the examples
    for step, (layer, state) in enumerate(
        zip(program.layers, program.states(masked), strict=False)
    ):
        family, rows = program.families[step], list[tuple[Component, Row]]()
        here = [i for i, one in enumerate(heads.attention) if one.layer == layer and is_asked[i]]
        if not here or program.is_idle(step) or not isinstance(family, Rule):
            continue
        own = _varying(family.scores(masked, state, program.table[step])[:, runner.ks], sees)
        for source, positions in sources(runner).items():
            scores = _varying(kept[:, here][..., positions].float(), sees).transpose(0, 1)
            rivals = correlation(scores, plain.expand_as(scores)).value.tolist()
            matches = correlation(scores, own.expand_as(scores)).columns("correlation")
            for index, row, rival in zip(here, matches, rivals, strict=True):
                rows.append((heads.attention[index], {"source": source, **row, "plain": rival}))
        asked = list(dict.fromkeys(head for head, _ in rows))
        is_named = any(abs(row["correlation"]) > HEAD_MATCH for _, row in rows)
        ablated = _ablated(lenses, program, step, asked, prompts) if is_named else {}
        for component, row in rows:
            where = {"program": program.name, "layer": layer, "site": component.name}
            yield where | row | ablated.get(component, {})


def _ablated(
    lenses: AnswerLenses, program: Program, step: int, heads: Sequence[Component], prompts: Prompts
) -> dict[Component, Row]:
    """Gives each head its mean output, and correlates the moves of that layer's lens and the next
    with the program's, without that step. A step of u shows only in the next."""
    runner, model, masked = lenses.runner, lenses.runner.model, lenses.runner.masked(prompts)
    table, steps = list(program.table), slice(step, step + 2)
    table[step] = {
        n: 0.0 if n in program.families[step].rates else v for n, v in table[step].items()
    }
    moves = replace(program, table=table).answers(masked) - program.answers(masked)
    predicted = centred(torch.cat(list(moves[steps][..., runner.ks]), dim=1))
    layers, passes = list(program.layers[steps]), chunks(len(prompts), len(runner.tokens))

    def read() -> Tensor:
        def stream(piece: Prompts) -> Tensor:
            return at_positions(
                model.restarts.residuals(piece.x, piece.y, range(layers[-1] + 1)), runner.queries
            )

        streams = torch.cat([stream(prompts[rows]) for rows in passes], dim=2)
        values = masked.clip(lenses.at(streams).mean(0)[layers])
        return torch.cat(list(values), dim=1)

    first = prompts[passes[0]]
    _, outputs = model.run_with_cache(first.x, first.y, names_filter={one.hook for one in heads})
    intact, found = read(), {}
    for head in heads:
        with model.hooks(fwd_hooks=[head.replaced_by(outputs[head.hook].mean(0))]):
            alike = correlation(predicted, centred(read() - intact))
        [found[head]] = alike.columns("ablated", "ablated_")
    return found


def sources(runner: ModelRunner) -> dict[str, list[int]]:
    """Returns the position of every example, for each kind of token that holds all of them."""
    kinds: dict[str, Sequence[Token]] = {**by_role(runner.tokens, runner.model.layout)}
    for tokens in for_each_point(runner.tokens, runner.tokens.tokens)[1:]:
        kinds["next"] = tokens
    found = {name: {t.point: t.position for t in tokens} for name, tokens in kinds.items()}
    examples = range(runner.n_points - 1)
    return {
        name: [at[j] for j in examples] for name, at in found.items() if set(examples) <= set(at)
    }


def _varying(values: Float[Tensor, "batch ... k source"], sees: Tensor) -> Tensor:
    """Returns the visible `values`, flattened, less their mean over prompts and each row's mean.

    A softmax ignores a row's mean, and a head that always prefers some position matches no rule.
    """
    values = values.nan_to_num(0, 0, 0) * sees
    values = values - values.mean(0)
    means = values.sum(-1, keepdim=True) / sees.sum(-1, keepdim=True)
    return ((values - means) * sees).flatten(-2)
