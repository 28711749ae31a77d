"""Can a program stand in for the model's first layers? The fourth test of a program.

The whole stream at one layer is replaced by the encoding of the program's state, and the rest of
the model runs from there. The yardstick is the same for `none`, the program that takes no step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import entry, share, spd
from icl_lens.analyses.programs.tests.encoders import Encoders, Site
from icl_lens.analyses.programs.tests.traces import Trace
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row
from icl_lens.tasks.prompts import Prompts

NONE = "none"
NEEDED = 0.04
"""A layer needs a program if `none` changes more than this share of the answers' mean square."""


@dataclass(frozen=True)
class Stitched:
    """The model's answers, with each layer from 1 replaced in turn. Before its first step, a
    program is `none`."""

    spd: Estimate
    moved: Estimate
    """How far the answers move, as a share of the intact answers' mean square."""
    by_none: Estimate
    """The same for `none`."""
    stream_r2: list[float]

    @property
    def needed(self) -> list[bool]:
        return [bool(moved > NEEDED) for moved in self.by_none.value]

    @property
    def recovered(self) -> Estimate:
        return self.moved.apply(lambda own, none: 1 - own / (none + 1e-30), self.by_none)

    def rows(self, name: str, layers: Sequence[int]) -> Iterator[Row]:
        for layer in filter(None, layers):
            row = {"program": name, "layer": layer, "stream_r2": self.stream_r2[layer - 1]}
            if self.needed[layer - 1]:
                row |= entry(self.recovered, layer - 1).columns("recovered", "recovered_")[0]
            yield row | entry(self.spd, layer - 1).columns("spd")[0]


class Stitcher:
    """Collects, for one group of prompts after another, what stitching does at every site."""

    def __init__(self, runner: ModelRunner, encoders: Encoders) -> None:
        self.runner, self.encoders, self.intact = runner, encoders, list[Tensor]()
        self.misses = {site: list[Tensor]() for site in encoders.sites}
        self.left, self.whole = (
            dict.fromkeys(encoders.sites, 0.0),
            dict.fromkeys(encoders.sites, 0.0),
        )

    def add(
        self,
        prompts: Prompts,
        traces: Sequence[Trace],
        answers: Float[Tensor, "batch k"],
        streams: Float[Tensor, "layer position batch d_model"],
    ) -> None:
        own, sites = self.encoders.own(traces[0].masked), self.encoders.sites

        def stitched(site: Site) -> tuple[float, Tensor]:
            i, layer = site
            held = {} if i is None else traces[i].after(traces[i].program.layers.index(layer))
            stream = self.encoders.encoded(site, own, held)
            changed = self.runner.resumed(prompts, layer, stream.transpose(0, 1).contiguous())
            return float((stream - streams[layer]).square().sum()), changed

        self.intact.append(answers)
        whole = (streams - streams.mean(2, True)).square().sum((1, 2, 3)).tolist()
        results = self.runner.model.restarts.each(stitched, sites)
        for site, (error, changed) in zip(sites, results, strict=True):
            self.left[site] += error
            self.whole[site] += whole[site[1]]
            self.misses[site].append(changed - answers)

    def of(self, i: int | None) -> Stitched:
        """Returns the result for a program's index, or for `none`."""
        layers, intact = range(1, self.runner.model.n_layers + 1), torch.cat(self.intact)
        sites = [(i if (i, layer) in self.misses else None, layer) for layer in layers]
        own = torch.stack([torch.cat(self.misses[site]) for site in sites])
        none = torch.stack([torch.cat(self.misses[None, layer]) for layer in layers])
        r2 = [1 - self.left[site] / (self.whole[site] + 1e-30) for site in sites]
        moved, by_none = (share(miss, intact[None]) for miss in (own, none))
        return Stitched(spd(own, self.runner), moved, by_none, r2)
