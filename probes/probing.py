"""Fitting all of a plan's probes, with their controls, one layer in memory at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.probes.fit.layer import Question, probe_layer
from icl_lens.probes.fit.linear import Problem
from icl_lens.probes.fitted import Probe, Probes, group_readouts
from icl_lens.probes.floors.prompt import from_the_prompt
from icl_lens.probes.floors.untrained import Work, at_every_layer, untrained_floor
from icl_lens.probes.plan import Plan
from icl_lens.probes.sources.activations import Activations
from icl_lens.probes.sources.kept import KeptTokens
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Journal, Keep, Piece, Row
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.target import Target
from icl_lens.threads import side_by_side


@dataclass(frozen=True)
class Probed:
    pieces: list[Piece]
    probes: Probes
    journal: Journal
    """Its key has the model and the targets' values, for work that builds on these probes."""


def run_probes(plan: Plan, journal: Journal, kept: KeptTokens | None = None) -> Probed:
    """Fits every probe and control. The model's pass also leaves its last tokens in `kept`."""
    if not plan.targets:
        return Probed([], Probes([]), journal)
    prompts = plan.prompts()
    *shorter, last = (
        _one_pass(replace(plan, ks=ks), prompts.prefix(ks[-1]), journal, kept) for ks in plan.passes
    )
    pieces = [piece for one in shorter for piece in one.pieces if "twin_spreads" not in piece.rows]
    probes = Probes(probe for one in (*shorter, last) for probe in one.probes)
    return Probed(pieces + last.pieces, probes, last.journal.about(plan.ks))


def _one_pass(plan: Plan, prompts: Prompts, journal: Journal, kept: KeptTokens | None) -> Probed:
    """Fits the probes of every k in `plan`, all from the activations of the longest prompts."""
    questions = [_question(plan, one, prompts, k) for one in plan.targets for k in plan.ks]
    asked = [(one.target, one.k) for one in questions], [one.code_digest for one in plan.targets]
    data = (prompts.x, prompts.y, *(one.problem.values for one in questions))
    journal = journal.of(plan.source.identity()).about(plan.split, plan.window, plan.seed)
    journal = journal.about(asked, *data)
    probe = partial(_probe_layers, plan, prompts, journal)

    # A leak between the sets of prompts would show at any layer, so one layer looks for it.
    shuffled = [one.shuffled(seeded(plan.seed, "shuffle", one.k)) for one in questions]
    work = dict.fromkeys(plan.layers, dict.fromkeys(plan.kinds, questions))
    middle = {plan.layers[len(plan.layers) // 2]: dict.fromkeys(plan.kinds, questions + shuffled)}
    ours = probe("none", plan.source, work | middle, kept=kept)
    leaks = [row for piece in ours for row in piece.rows["probes"] if row["control"] == "shuffled"]
    carried = [r for r in at_every_layer(pd.DataFrame(leaks), plan.layers) if "carried_from" in r]
    pieces = [*ours, Piece({"probes": carried})]
    for control, source in plan.controls.items():
        pieces += probe(control, source, work)
    weights = {one.name for one in plan.targets if one.is_weights}
    alone = partial(from_the_prompt, prompts, questions, weights, plan.kinds, plan.seed)
    floors = journal.in_common().once(f"floors {plan.kinds}", alone)
    pieces += [Piece({name: floors.rows[name] for name in ("overlaps", "one_example")})]
    pieces += [_at(layer, Piece({"probes": floors.rows["probes"]})) for layer in plan.layers]
    _check_scores(row for piece in pieces for row in piece.rows.get("probes", []))
    pieces += untrained_floor(plan, prompts, questions, pieces, partial(probe, "untrained"))
    return Probed(pieces, Probes(_probes(plan, ours)), journal)


def _probe_layers(
    plan: Plan,
    prompts: Prompts,
    journal: Journal,
    control: str,
    source: ActivationSource,
    work: Work,
    twin: str = "",
    kept: KeptTokens | None = None,
) -> list[Piece]:
    """Returns a piece for each layer in `work`. `control` says whose activations `source` has,
    and for a twin, `twin` is its hash."""
    tokens = plan.tokens(plan.ks[-1])
    names = {
        layer: str(
            (control, layer, [(n, q.target, q.k, q.control) for n in asked for q in asked[n]])
        )
        for layer, asked in work.items()
    }
    journal = journal.in_common(twin) if twin else journal.of(source.identity())

    def fit(layers: list[int], keep: Keep[int]) -> None:
        def probe(layer: int, stream: Activations) -> None:
            if kept:
                kept.keep(plan.ks, layer, stream, tokens[0].position)
            generator = seeded(plan.seed, "mlp", control, layer)
            keep(layer, probe_layer(stream, work[layer], tokens, generator, control))

        n_workers = min(plan.budget.n_workers, len(layers))
        streams = source.layers(prompts, layers, plan.budget.on_disk, tokens[0].position)
        # The next layer reuses this one's storage, so a job that runs beside others needs a copy.
        jobs = (partial(probe, n, one[:].clone() if n_workers > 1 else one) for n, one in streams)
        side_by_side(jobs, n_workers)

    pieces = journal.each(names, fit, f"Probing {source.name}")
    return [_at(layer, piece) for layer, piece in pieces.items()]


def _question(plan: Plan, one: Target, prompts: Prompts, k: int) -> Question:
    values, tokens = one(prompts, k), plan.tokens(k)
    check_variance(values, one.name, k)
    first = one.reach(prompts, k).first_position(tokens) - tokens[0].position
    return Question.of(one.name, k, "none", Problem(values, len(tokens), plan.split, first))


def check_variance(values: Tensor, name: str, k: int) -> None:
    values = values.double() / values.abs().max()
    squares = (values - values.mean(0)).square().sum(1)
    if not squares.mean() > 1e-24:
        raise InputError(f"The target '{name}' is constant at k = {k}, so R² has no meaning.")
    share = squares.topk(max(1, len(squares) // 1000)).values.sum() / squares.sum()
    if share > 0.5:
        raise InputError(
            f"At k = {k}, 0.1% of the prompts hold {share:.0%} of the variance of '{name}', "
            "so R² would measure only those. Choose other values of k, or a regularised target."
        )


def _check_scores(rows: Iterable[Row]) -> None:
    for row in rows:
        if not math.isfinite(row["r2"]):
            raise InputError(
                f"At k = {row['k']} and layer {row['layer']}, '{row['target']}' has no finite R². "
                "It may not vary among the scoring prompts, or its square may be beyond float64."
            )


def _at(layer: int, piece: Piece) -> Piece:
    rows = {name: [{**row, "layer": layer} for row in some] for name, some in piece.rows.items()}
    return Piece(rows, piece.tensors)


def _probes(plan: Plan, pieces: Sequence[Piece]) -> Iterator[Probe]:
    fitted_on = plan.source.name, plan.source.fingerprint()
    for layer, piece in zip(plan.layers, pieces, strict=True):
        tensors = {key: value.cpu() for key, value in sorted(piece.tensors.items())}
        for key, readout in group_readouts(tensors).items():
            name, kind, k = key.rsplit("/", 2)
            yield Probe(name, kind, layer, int(k), readout, *fitted_on)
