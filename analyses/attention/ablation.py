"""Mean ablation of each head and MLP: its cost to the prediction, and to decoding each target.

An ablation is screened with a head that is fitted to what the intact probe decodes, and scored
against the true target. That needs few prompts, since it has none of the target's noise, and it
errs toward a loss. Where a verdict is made, a loss that may reach the margin is measured again,
with a head that is fitted to the target itself.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from icl_lens.analyses.causal.interventions import INTERVENTIONS
from icl_lens.analyses.causal.transfer import bounded, finite
from icl_lens.models.heads import Component, Heads
from icl_lens.models.inputs import chunks
from icl_lens.probes.fit.readout import pool
from icl_lens.probes.fit.ridge import fit_affine
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.fitted import Probes
from icl_lens.probes.floors.twins import R2_MARGIN
from icl_lens.probes.plan import Plan
from icl_lens.probes.probing import Probed
from icl_lens.probes.sources.activations import Activations, layer_stream
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.stats.scores import Scorer
from icl_lens.stats.significance import at_most, threshold
from icl_lens.storage.journal import Keep, Piece, Row
from icl_lens.tasks.target import Target
from icl_lens.threads import most_workers, side_by_side

N_FOR_MEANS = 256
Seen = dict[tuple[str, int], Tensor]
"""By its name and layer: the prediction, or a target's pooled activations."""


def ablate_each(
    heads: Heads, plan: Plan, probed: Probed, deciding: Collection[tuple[str, int]]
) -> Iterable[Piece]:
    """Ablates every component at the largest k, and returns one piece for each block.

    Each is screened on few prompts. A verdict rests on the targets and layers in `deciding`, and
    there a loss that may reach the margin is measured again, on more prompts.
    """
    model, on_disk = heads.model, plan.budget.on_disk

    def ablate(blocks: list[int], keep: Keep[int]) -> None:
        ablations = partial(_Ablations, heads, plan.targets, probed.probes, plan.ks[-1], plan.seed)
        screen, in_full = ablations(is_screen=True), cache(partial(ablations, is_screen=False))
        z = threshold(len(heads.components))
        for block, resid in layer_stream(model, screen.prompts, blocks, on_disk):
            rows: list[Row] = []
            for component in (one for one in heads.components if one.block == block):
                found = screen.ablate(component, screen.readings(component.layer), resid)
                highest = {at: at_most(row, "effect", z) for at, row in found.items()}
                if open_at := [at for at in deciding if highest.get(at, 0) >= R2_MARGIN]:
                    for _, more in layer_stream(model, in_full().prompts, [block], on_disk):
                        found |= in_full().ablate(component, open_at, more)
                rows += found.values()
            keep(block, INTERVENTIONS.piece(rows))

    names = {block: f"ablation/{block}/{sorted(deciding)}" for block in range(model.n_layers)}
    return probed.journal.each(names, ablate, "Ablating").values()


class _Ablations:
    """Measures decodability with the probe's position weights and a map that is fitted afresh,
    since the frozen map would also fail where the target is still there and has merely moved.

    A screen fits that map to what the intact probe decodes. That has none of the target's noise, so
    far fewer prompts will do. It misses what the probe had not found, and so errs toward a loss.
    """

    def __init__(
        self,
        heads: Heads,
        targets: Sequence[Target],
        probes: Probes,
        k: int,
        seed: int,
        is_screen: bool,
    ) -> None:
        self.model = model = heads.model
        self.k, self.length = k, len(model.token_map(k))
        self.restarts = model.restarts  # taken before our hooks, which suit any part of a pass
        few, many = Split(max(100, 2 * model.d_model), 30, 100), max(500, 5 * model.d_model)
        self.split = few if is_screen else Split(many, 100, 300)
        generator = seeded(seed, "ablate", is_screen)
        prompts = model.task.sample(self.split.total, k + 1, generator).to(model.device)
        self.prompts = model.task.held_out(prompts, self.split.n_test, generator)
        self.scored = slice(None) if model.task.scoring is model.task else self.split.test
        self.values = {one.name: one(self.prompts, k) for one in targets}
        self.scorers = {name: Scorer(value[self.split.test]) for name, value in self.values.items()}
        self.readouts = {
            (name, layer): probes[name, "linear", layer, k].readout.to(model.device)
            for name, layer in product(self.values, range(1, model.n_layers + 1))
        }
        hooks = sorted({component.hook for component in heads.components})
        some = model.task.sample(N_FOR_MEANS, k + 1, seeded(seed, "means")).to(model.device)
        _, activations = model.run_with_cache(some.x, some.y, names_filter=hooks)
        self.means = {hook: activations[hook].mean(0)[: self.length] for hook in hooks}
        self.intact = self._observe(self.readings(1), None)
        finite(model, self.intact["prediction", model.n_layers])
        self.wanted = {
            at: readout.decode(self.intact[at]) if is_screen else self.values[at[0]]
            for at, readout in self.readouts.items()
        }
        self.intact_errors = cache(lambda at: self._errors(at, self.intact[at]))

    def readings(self, first: int) -> list[tuple[str, int]]:
        """Returns the prediction, and each target at each layer from `first` on."""
        return [
            ("prediction", self.model.n_layers),
            *(at for at in self.readouts if at[1] >= first),
        ]

    def ablate(
        self, component: Component, readings: Sequence[tuple[str, int]], resid: Activations
    ) -> dict[tuple[str, int], Row]:
        """Returns the error added to the prediction, and the R² that each target loses. `resid` is
        the stream that the component's block reads."""
        with self.model.hooks(fwd_hooks=[component.replaced_by(self.means[component.hook])]):
            observed = self._observe(readings, (component.block, resid))
        place = {"kind": "ablation", "site": component.name, "layer": component.layer, "k": self.k}

        def row(at: tuple[str, int]) -> Row:
            name, layer = at
            added = self._errors(at, bounded(observed[at], self.intact[at])) - self.intact_errors(
                at
            )
            if name == "prediction":
                effect = Estimate.mean(added / self.model.task.error_scale)
            else:
                effect = Estimate.mean(added[:, None]) / self.scorers[name].variance
            names = {"target": name, "read_layer": layer, "n_prompts": len(added)}
            return names | place | effect.columns("effect")[0]

        rows = side_by_side((partial(row, at) for at in readings), most_workers(self.model.device))
        return dict(zip(readings, rows, strict=True))

    def _observe(
        self, readings: Sequence[tuple[str, int]], before: tuple[int, Activations] | None
    ) -> Seen:
        prompts, layers = self.prompts, sorted({layer for _, layer in readings})

        def one_pass(rows: slice) -> list[Tensor]:
            known = None if before is None else (before[0], before[1][rows])
            x, y = prompts.x[rows], prompts.y[rows]
            if all(at in self.readouts for at in readings):  # the later layers need not run
                streams, answers = self.restarts.residuals(x, y, layers, known), y
            else:
                streams, answers = self.restarts.watched(x, y, layers, known)
            return [self._read(at, streams[layers.index(at[1])], answers) for at in readings]

        parts = self.restarts.each(one_pass, chunks(len(prompts), self.length))
        return dict(zip(readings, map(torch.cat, zip(*parts, strict=True)), strict=True))

    def _read(self, at: tuple[str, int], resid: Tensor, answers: Tensor) -> Tensor:
        if at in self.readouts:
            return pool(self.readouts[at].position_weights, resid)
        return answers[:, -1]

    def _errors(self, at: tuple[str, int], seen: Tensor) -> Tensor:
        """Returns each scoring prompt's squared error."""
        if at not in self.readouts:
            return (seen - self.prompts.clean[:, self.k])[self.scored].square()
        read = fit_affine(seen, self.wanted[at], self.split.fit, self.split.validation)
        return self.scorers[at[0]].errors(read(seen[self.split.test])[None])[:, 0]
