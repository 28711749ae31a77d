"""What each component does: what is lost without it, what it writes, and where heads look."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.attention.ablation import ablate_each
from icl_lens.analyses.attention.kernels import kernel_rows
from icl_lens.analyses.causal.interventions import INTERVENTIONS
from icl_lens.analyses.causal.verdicts import VERDICTS, layers_reaching
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.models.heads import HOW_HEADS_ARE_FOUND, Heads, heads_of
from icl_lens.models.inputs import chunks, last_answer
from icl_lens.models.interface import Model
from icl_lens.probes.floors.twins import R2_MARGIN, ceiling, score_twins
from icl_lens.probes.sources.source import ActivationSource, Live
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.stats.significance import clears, standard_error, threshold
from icl_lens.storage.columns import SHARE, Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec
from icl_lens.tasks.prompts import Prompts

N_PROMPTS, N_FOR_TWINS = 400, 100
HEAD_SCORE, ABOVE_UNTRAINED = 0.8, 0.1
KERNEL = "kernel"
HeadScorer = Callable[[Heads, Prompts], Iterable[Row]]

HEADS = TableSpec(
    "heads",
    "Where each attention head looks",
    "model* score* site* layer k value low high untrained ceiling? "
    "kernel_r2? length? length_low? length_high? power? products_r2?",
    score=Column("text", "`pairing`, `averaging` or `kernel`"),
    kernel_r2=Column(
        "number",
        "The head's `kernel` score, in each of its rows: how much of its departure from even "
        "attention a kernel of the distance between points explains",
        SHARE,
    ),
    length=Column("number", "That kernel's length", "those of x"),
    power=Column("whole or blank", "2 for an RBF kernel, and 1 for an exponential one"),
    products_r2=Column("number", "The same share for a softmax of the products of x", SHARE),
)
NEEDED_FOR_XTY = Decision("needed for xty")
IS_HEAD = Decision("{} head")


class Components(Analysis):
    """Ablates each head and MLP, and scores where heads look, at the largest k."""

    tables = (HEADS, INTERVENTIONS)
    commands = ("attribute", "report")

    def applies(self) -> bool:
        model = self.study.source.model
        if model.heads is None:
            self.study.notes.append(
                f"Ablation and head scores were skipped: {model.name} does not expose its heads. "
                f"{HOW_HEADS_ARE_FOUND}"
            )
        elif model.attention_left_out:
            self.study.notes.append(
                f"The blocks of {model.name} make {model.attention_left_out} further calls of "
                "attention, which are not shown to be between its tokens, and have no heads here."
            )
        return model.heads is not None

    def run(self, journal: Journal) -> Iterator[Piece]:
        heads, probing = heads_of(self.study.source.model), self.study[Probing]
        plan, k = probing.plan, probing.plan.ks[-1]
        first = layers_reaching(VERDICTS.of(self.study.tables), "xty", k, "pooled")[:1]
        yield from ablate_each(heads, plan, probing.probed, [("xty", layer) for layer in first])
        yield journal.once(f"components/{k}", partial(describe_components, heads, k, plan.seed))

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        rows = ablations_where_found(tables, "xty")
        rows = rows[clears(rows["effect"], standard_error(rows), R2_MARGIN, threshold(len(rows)))]
        does = (rows["layer"] == rows["read_layer"]).map({True: "writes", False: "feeds"})
        rule = f"its ablation costs {R2_MARGIN} of R², and a corrected interval, where first found"
        yield NEEDED_FOR_XTY.record(dict(zip(rows["site"], does, strict=True)), rule)
        for score, own in HEADS.of(tables).groupby("score"):
            floor = own[["untrained", "ceiling"]].max(axis=1) + ABOVE_UNTRAINED
            rule = f"an interval above {HEAD_SCORE}, and {ABOVE_UNTRAINED} above the twins' ceiling"
            if score == KERNEL:
                floor, rule = floor.clip(lower=own["products_r2"]), f"{rule}, and above products_r2"
            named = own[own["low"] > floor.clip(lower=HEAD_SCORE)]
            yield IS_HEAD.about(score).record(dict.fromkeys(named["site"], "yes"), rule)


def ablations_where_found(tables: Tables, target: str) -> pd.DataFrame:
    """Returns what each ablation costs `target` at the first layer that has it, the most first."""
    table, k = INTERVENTIONS.of(tables), VERDICTS.of(tables)["k"].max()
    first = layers_reaching(VERDICTS.of(tables), target, k, "pooled")[:1]
    table = table[table["read_layer"].isin(first)].query("kind == 'ablation' and target == @target")
    return table.sort_values("effect", ascending=False, kind="stable")


def describe_components(heads: Heads, k: int, seed: int) -> Piece:
    model = heads.model
    prompts = model.task.scoring.sample(N_PROMPTS, k + 1, seeded(seed, "heads")).to(model.device)
    scores = pd.DataFrame(_scored(heads, prompts))
    floors = attention_floors(model, prompts[:N_FOR_TWINS], seed, _scored, ["score", "site"])
    kernels = scores[scores["score"] == KERNEL].set_index("site").eval("kernel_r2 = value")
    of_head = kernels.drop(columns=["score", "layer", "k", "value", "low", "high"])
    scores = scores.drop(columns=of_head.columns, errors="ignore").join(of_head, on="site")
    rows = scores.join(floors, on=["score", "site"]).to_dict("records")
    return Piece({HEADS.name: rows, INTERVENTIONS.name: _direct_shares(heads, prompts)})


def attention_floors(
    model: Model, prompts: Prompts, seed: int, scored: HeadScorer, keys: list[str]
) -> pd.DataFrame:
    """Returns, by `keys`, the highest `value` that `scored` gives any twin, and their ceiling."""

    def measure(twin: ActivationSource, *_: object) -> Iterable[Row]:
        return scored(heads_of(twin.model), prompts)

    twins = score_twins(Live(model, seed), prompts, [model.n_layers], measure).table
    return twins.groupby(keys)["value"].agg(untrained="max", ceiling=partial(ceiling, n_claims=1))


def _scored(heads: Heads, prompts: Prompts) -> Iterator[Row]:
    scores = {n: Estimate.mean(v).columns("value") for n, v in _head_scores(heads, prompts).items()}
    for score, rows in (scores | {KERNEL: kernel_rows(heads, prompts)}).items():
        for head, value in zip(heads.attention, rows, strict=True):
            yield {"score": score, "site": head.name, "layer": head.layer, "k": prompts.k, **value}


def _direct_shares(heads: Heads, prompts: Prompts) -> list[Row]:
    """Returns each component's covariance with the prediction, over the prediction's variance.

    The prediction comes from an ordinary forward pass, so a sum of 1 is a check, not a definition.
    """
    model, tokens = heads.model, heads.model.token_map(prompts.k)
    passes = chunks(len(prompts), len(tokens))
    parts = [heads.contributions(prompts.x[rows], prompts.y[rows]) for rows in passes]
    if not parts[0]:
        return []
    terms = torch.cat([torch.stack(list(part.values()), dim=1) for part in parts]).double()
    answer = last_answer(model, prompts.x, prompts.y)[:, None].double()
    terms, answer = terms - terms.mean(0), answer - answer.mean()
    shares = Estimate.mean(terms * answer) / Estimate.mean(answer.square())
    layers = {"embedding": 0, "biases": model.n_layers}
    layers |= {component.name: component.layer for component in heads.components}
    place = {"kind": "direct", "target": "prediction", "k": prompts.k, "token": tokens.names[-1]}
    return [
        {**place, "site": name, "layer": layers[name], **share}
        for name, share in zip(parts[0], shares.columns("effect"), strict=True)
    ]


def _head_scores(heads: Heads, prompts: Prompts) -> dict[str, Tensor]:
    """Returns [batch, head] scores from 0 to 1.

    `pairing` is the attention that y tokens pay their own x. `averaging` is the overlap of the
    attention from the query, or from the last y if that is higher, with even weights on the
    tokens that carry labels.
    """
    tokens = heads.model.token_map(prompts.k)
    ys = [token for token in tokens.tokens if token.role == "y"]
    pairs = [y.position for y in ys], [tokens.inputs[y.point] for y in ys]
    even, paired = [], []
    for pattern in heads.patterns(prompts.x, prompts.y):
        ends = pattern[:, :, tokens.ends][..., tokens.labels]
        even.append((ends * ends.sum(-1, keepdim=True).sign()).clamp(0, 1 / prompts.k).sum(-1))
        paired.append(pattern[:, :, *pairs].abs().mean(-1))
    by_end = torch.cat(even)
    better = by_end.mean(0, keepdim=True).argmax(-1, keepdim=True)
    averaging = by_end.gather(-1, better.expand(len(by_end), -1, -1))[..., 0]
    return ({"pairing": torch.cat(paired)} if ys else {}) | {"averaging": averaging}
