"""Can a program stand in for the model's first layers? The fourth test of a program.

The whole stream at one layer is replaced by a linear encoding of the program's state, and the rest
of the model runs from there. Each position has its own encoder, which reads every register.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import share, spd
from icl_lens.analyses.programs.tests.traces import Trace, for_each_point, own_input
from icl_lens.models.inputs import chunks
from icl_lens.probes.fit.ridge import Ridge
from icl_lens.progress import track
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row
from icl_lens.tasks.tokens import TokenMap
from icl_lens.threads import most_workers, side_by_side

SOFTENING = 0.25
"""This share of its mean is added to a squared length before anything is divided by it."""


@dataclass(frozen=True)
class Stitch:
    row: Row
    """Its row of the table `stitching`."""
    share: Estimate
    """How far the answers move, as a share of the intact answers' mean square."""


def stitch(
    runner: ModelRunner, programs: Sequence[Program], n_fit: int, n_test: int
) -> list[list[Stitch]]:
    """Returns one `Stitch` for each program and each of its layers."""
    prompts, layers = runner.prompts("stitch", n_fit + n_test, n_test), programs[0].layers
    traces = [Trace(program, runner.masked(prompts)) for program in programs]
    positions = list(range(len(runner.tokens)))

    def features(i: int, step: int, rows: slice) -> Tensor:
        return _features(traces[i], runner.tokens, step, rows, n_fit)

    fits = {pair: Ridge() for pair in product(range(len(programs)), range(len(layers)))}
    n_workers = most_workers(runner.model.device)

    def fit(pair: tuple[int, int], rows: slice, streams: Tensor) -> None:
        fits[pair].add(features(*pair, rows), streams[layers[pair[1]]])

    for rows in track(chunks(n_fit, len(positions)), "Fitting encoders"):
        _, streams = runner.run(prompts[rows], positions)
        side_by_side((partial(fit, pair, rows, streams) for pair in fits), n_workers)
    pairs = list(fits)
    encoders = dict(
        zip(pairs, side_by_side((fits.pop(p).solve for p in pairs), n_workers), strict=True)
    )

    def stitched(rows: slice, streams: Tensor, pair: tuple[int, int]) -> tuple[float, Tensor]:
        """Returns the encoding's squared error, and the answers with it in place."""
        stream, layer = encoders[pair](features(*pair, rows)), layers[pair[1]]
        answers = runner.resumed(prompts[rows], layer, stream.transpose(0, 1).contiguous())
        return float((stream - streams[layer]).square().sum()), answers

    intact, misses = [], {pair: list[Tensor]() for pair in encoders}
    left, whole = torch.zeros(len(programs), len(layers)), torch.zeros(len(layers))
    for some in track(chunks(n_test, len(positions)), "Stitching"):
        rows = slice(n_fit + some.start, n_fit + some.stop)
        answers, streams = runner.run(prompts[rows], positions)
        intact.append(answers)
        whole += (streams - streams.mean(2, True)).square().sum((1, 2, 3))[layers].cpu()
        results = runner.model.restarts.each(partial(stitched, rows, streams), pairs)
        for pair, (error, changed) in zip(pairs, results, strict=True):
            left[pair] += error
            misses[pair].append(changed - answers)

    def result(i: int, step: int) -> Stitch:
        miss, r2 = torch.cat(misses[i, step]), 1 - float(left[i, step] / whole[step])
        row = {"program": programs[i].name, "layer": layers[step], "stream_r2": r2}
        return Stitch(row | spd(miss, runner).columns("spd")[0], share(miss, torch.cat(intact)))

    return [[result(i, step) for step in range(len(layers))] for i in range(len(programs))]


def _features(trace: Trace, every: TokenMap, step: int, rows: slice, n_fit: int) -> Tensor:
    """Returns [token, batch, width]: each token's own input and registers, the same divided by
    the length of the main vector, and the same divided by its square."""
    parts, vectors = [], next(iter(trace.values.values()))
    soft = SOFTENING * vectors[step, :n_fit].square().sum(-1).mean() + 1e-12
    for tokens in for_each_point(every, every.tokens):
        values = [trace.at(register, step, tokens, rows) for register in trace.values]
        inverse = (1 + values[0].square().sum(-1, keepdim=True) / soft).rsqrt()
        known = own_input(trace.masked, tokens, rows)
        state = torch.cat([known, *values, torch.ones_like(inverse)], dim=-1)
        parts += [state[..., :-1], state * inverse, state * inverse.square()]
    return torch.cat(parts, dim=-1)
