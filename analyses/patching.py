"""Activation patching: where, by layer and position, the labels' information travels."""

import torch

from icl_lens.analyses.transfer import Pairs, bounded, transfer
from icl_lens.journal import Piece
from icl_lens.models.interface import Model, chunks
from icl_lens.progress import track
from icl_lens.tasks.prompts import stream

N_PAIRS = 160


def patch_everywhere(model: Model, k: int, seed: int) -> Piece:
    """T for one whole vector taken from a donor with the same points and other labels."""
    pairs = Pairs.draw(model, N_PAIRS, k, stream(seed, "patch", k), same_query=True)
    layers, length = range(model.n_layers + 1), model.layout.query(k) + 1
    sites = [(layer, position) for layer in layers for position in range(length)]
    answers = []
    for rows in chunks(N_PAIRS, length):
        run = model.record(pairs.receiver.x[rows], pairs.receiver.y[rows])
        donor = model.residuals(pairs.donor.x[rows], pairs.donor.y[rows], layers)
        patched = [
            model.rerun(run, layer, position, donor[layer][None, :, position])
            for layer, position in track(sites, "Patching")
        ]
        answers.append(torch.cat(patched))
    effects = transfer(pairs.clean, pairs.wanted, bounded(torch.cat(answers, dim=1), pairs.clean))
    rows_out = [
        {"kind": "patch", "target": "all", "site": model.layer_hooks[layer], "layer": layer, "k": k}
        | {"token": model.layout.token(position), **effect}
        for (layer, position), effect in zip(sites, effects, strict=True)
    ]
    return Piece({"interventions": rows_out})
