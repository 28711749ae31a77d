"""Which attention head does a program's step? Correlates its scores with the program's aᵢⱼ."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.rules.grammar import Rule
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import correlation
from icl_lens.analyses.programs.tests.traces import by_role, for_each_point
from icl_lens.models.heads import Component
from icl_lens.models.inputs import chunks
from icl_lens.storage.journal import Row
from icl_lens.tasks.tokens import Token


def head_rows(runner: ModelRunner, program: Program, n_prompts: int) -> Iterator[Row]:
    """Yields a row for each head and `source`, which is the token of example j that it attends to.

    `plain` is the same correlation with xᵢ·xⱼ, which needs no program.
    """
    family, model = program.family, runner.model
    hooks = {i: scores_hook(i) for i in program.layers if i}
    if not isinstance(family, Rule) or not set(hooks.values()) <= set(model.hook_dict):
        return
    prompts = runner.prompts("heads", n_prompts)
    masked = runner.masked(prompts)
    sees = masked.sees[runner.ks, :-1]
    plain = _varying((masked.x @ masked.x.mT)[:, runner.ks, :-1], sees)
    states = program.states(masked)
    kept: dict[int, list[Tensor]] = {layer: [] for layer in hooks}
    for piece in (prompts[rows] for rows in chunks(len(prompts), len(runner.tokens))):
        _, cache = model.run_with_cache(piece.x, piece.y, names_filter=list(hooks.values()))
        for layer, hook in hooks.items():
            kept[layer].append(cache[hook][:, :, runner.queries].float())
    for layer, state, constants in zip(program.layers, states, program.table, strict=False):
        if layer not in hooks or not any(map(constants.get, family.rates)):
            continue
        a = _varying(family.weights(masked, state, constants)[:, runner.ks, :-1], sees)
        for source, positions in sources(runner).items():
            scores = _varying(torch.cat(kept[layer])[..., positions], sees).transpose(0, 1)
            rivals = correlation(scores, plain.expand_as(scores)).value.tolist()
            matches = correlation(scores, a.expand_as(scores)).columns("correlation")
            for head, (row, rival) in enumerate(zip(matches, rivals, strict=True)):
                where = {"layer": layer, "site": Component(layer - 1, head).name, "source": source}
                yield {"program": program.name, **where, **row, "plain": rival}


def scores_hook(layer: int) -> str:
    return f"blocks.{layer - 1}.attn.hook_attn_scores"


def sources(runner: ModelRunner) -> dict[str, list[int]]:
    """Returns the position of every example, for each kind of token that holds all of them."""
    kinds: dict[str, Sequence[Token]] = {**by_role(runner.tokens)}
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
