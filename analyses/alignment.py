"""Which step of which algorithm each layer has reached, by three ways of reading a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from icl_lens.analyses.behaviour import implicit_weights
from icl_lens.analyses.matching import CLOSE, Match, Matcher
from icl_lens.analyses.sites import Fitted
from icl_lens.analyses.transfer import finite
from icl_lens.journal import Piece, Row
from icl_lens.models.interface import Model, chunks
from icl_lens.probes.intervals import summary
from icl_lens.probes.splits import Split
from icl_lens.progress import track
from icl_lens.tasks.prompts import Prompts, stream

N_FOR_OWN, N_FOR_WEIGHTS = 600, 300
QUERIES_PER_DIM = 4
FEWEST_LAYERS = 3
"""To say how steps grow."""

TABLES = {"lens": "alignment", "own": "alignment_own", "weights": "alignment_weights"}


def align(
    model: Model,
    fitted: Fitted,
    prompts: Prompts,
    split: Split,
    ks: Sequence[int],
    eta: float,
    seed: int,
) -> Piece:
    """`lens` is a fitted read-out of y, `own` the model's read-out applied early, and `weights`
    the lens's implicit weights."""
    layers = range(model.n_layers + 1)
    held_out = prompts[split.n_fit :]
    for_own, for_weights = prompts[split.test][:N_FOR_OWN], prompts[split.test][:N_FOR_WEIGHTS]
    lens = [fitted.held_out_answers(layer).to(model.device)[..., None] for layer in layers]
    own = torch.stack([own_read_out(model, for_own.prefix(k)) for k in ks], dim=2)[..., None]
    weights = [_lens_weights(model, fitted, for_weights, k, seed) for k in track(ks, "Aligning")]
    readings = {
        "lens": (lens, held_out, split.n_validation),
        "own": (list(own), for_own, N_FOR_OWN // 2),
        "weights": (list(torch.stack(weights, dim=2)), for_weights, N_FOR_WEIGHTS // 2),
    }
    rows: dict[str, list[Row]] = {"distances": [], "growth": []}
    for readout, (observed, asked, n_choose) in readings.items():
        matcher = Matcher(asked, ks, eta, n_choose, as_weights=readout == "weights")
        matches = [matcher(values) for values in observed]
        rows[TABLES[readout]] = [{"layer": i, **row} for i in layers for row in matches[i].best]
        rows["distances"] += [
            {"readout": readout, "layer": i, **row} for i in layers for row in matches[i].distances
        ]
        rows["growth"] += [{"readout": readout, **row} for row in growth(matches)]
    return Piece(rows)


def own_read_out(model: Model, prompts: Prompts) -> Tensor:
    """[layer, batch]: the last answer, with each layer's query token sent to the read-out."""
    query = model.layout.query(prompts.x.shape[1] - 1)
    answers = []
    for rows in chunks(len(prompts), query + 1):
        run = model.record(prompts.x[rows], prompts.y[rows])
        tokens = torch.stack([resid[:, query] for resid in run.resid])
        answers.append(model.rerun(run, model.n_layers, query, tokens))
    return finite(model, torch.cat(answers, dim=1))


def _lens_weights(model: Model, fitted: Fitted, prompts: Prompts, k: int, seed: int) -> Tensor:
    """[layer, batch, dim]: the slope of each layer's lens in the query.

    A least-squares fit over Gaussian queries estimates the mean gradient (Stein's lemma), and needs
    no backward pass through a user's model.
    """
    shape = (len(prompts), QUERIES_PER_DIM * model.n_dims, model.n_dims)
    queries = torch.randn(shape, generator=stream(seed, "lens queries", k)).to(model.device)
    layers = range(model.n_layers + 1)
    lenses = torch.stack([fitted.lens(layer, k).to(model.device) for layer in layers])
    answers = []
    for rows in chunks(len(prompts), max(shape[1], model.layout.query(k))):
        resid = model.query_residuals(prompts.x[rows, :k], prompts.y[rows, :k], queries[rows])
        answers.append(torch.einsum("lbqm,lm->lbq", resid.double(), lenses))
    return implicit_weights(queries - queries.mean(1, keepdim=True), torch.cat(answers, dim=1))


def growth(matches: Sequence[Match]) -> list[Row]:
    """Lines through steps, and through log₂ steps, against depth.

    They run from the first layer that is close to a step to the first that reaches the most. A
    layer that matches the converged algorithm has no step count to speak of, and is left out.
    """
    rows = []
    for index, name in enumerate(matches[0].resampled_steps):
        best = {layer: match.best[index] for layer, match in enumerate(matches)}
        steps = {
            i: r["steps"]
            for i, r in best.items()
            if r["steps"] is not None and r["distance"] < CLOSE and not r["at_limit"]
        }
        layers = [layer for layer in steps if layer <= max(steps, key=lambda i: steps[i])]
        if len(layers) < FEWEST_LAYERS:
            continue
        draws = torch.stack([matches[layer].resampled_steps[name].cpu() for layer in layers], dim=1)
        counts = torch.cat([draws.new_tensor([[steps[layer] for layer in layers]]), draws])
        depth = counts.new_tensor(layers) - sum(layers) / len(layers)
        scales = {"steps": counts} | (
            {"doublings": counts.clamp(min=1).log2()} if counts[0].all() else {}
        )
        for unit, values in scales.items():
            slopes = values @ depth / depth.square().sum()
            r2 = (
                slopes[0] ** 2
                * depth.square().sum()
                / (values[0] - values[0].mean()).square().sum()
            )
            span = {"first_layer": layers[0], "last_layer": layers[-1]}
            [cells] = summary("per_layer", slopes[0], slopes[1:])
            rows.append({"algorithm": name, "unit": unit, **span, **cells, "r2": float(r2)})
    return rows
