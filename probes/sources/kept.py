"""Tokens that are kept from the probes' pass, so that later fits need no pass of their own."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from icl_lens.memory import GB
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.activations import Activations, gather
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.tasks.prompts import Prompts

PROMPTS_PER_FEATURE, FEWEST_PROMPTS = 40, 4000
"""A fit that reads one token needs fewer prompts than one that pools."""
MOST_BYTES = 0.3 * GB

Positions = tuple[int, ...]


class KeptTokens:
    """Gives any tokens of some of `prompts`. Those that were not kept, as after a run was resumed,
    come from the same pass again, and so are the same to the last digit.

    `passes` has the values of k, grouped by the activations that serve them. It keeps no more than
    `spare` bytes.
    """

    def __init__(
        self,
        source: ActivationSource,
        prompts: Prompts,
        split: Split,
        passes: Sequence[Sequence[int]],
        on_disk: bool = False,
        spare: float = 0,
    ) -> None:
        self._room = min(spare, MOST_BYTES)
        self.source, self.passes, self.on_disk, self._all = source, passes, on_disk, prompts
        fewer = Split.around(max(FEWEST_PROMPTS, PROMPTS_PER_FEATURE * source.d_model))
        self.split = fewer if fewer.n_fit < split.n_fit else split
        sizes = self.split.n_fit, self.split.n_validation, self.split.n_test
        starts = (part.start for part in (split.fit, split.validation, split.test))
        self._rows = torch.cat([at + torch.arange(n) for at, n in zip(starts, sizes, strict=True)])
        self.prompts = prompts[self._rows]
        self._kept: dict[tuple[int, int, Positions], Tensor] = {}

    def keep(self, ks: Sequence[int], layer: int, stream: Activations, first: int) -> None:
        """Keeps the last label and the query for each of `ks`, as far as there is room. `stream`
        begins at the position `first`."""
        for end in (end for k in ks for end in self.source.layout.token_map(k).ends):
            n_bytes = 4 * (len(self._kept) + 1) * len(self._rows) * self.source.d_model
            if n_bytes <= self._room:
                self._kept[ks[-1], layer, (end,)] = gather(stream, [end - first])[self._rows]

    def layers(
        self, ks: Sequence[int], wanted: Mapping[int, Collection[Positions]]
    ) -> Iterator[tuple[int, dict[Positions, Tensor]]]:
        """Yields each layer's `wanted` tokens, as [batch, token, d_model], and lets go of them."""
        k, missing = ks[-1], []
        for layer, groups in wanted.items():
            kept = {at: self._kept.pop((k, layer, at), None) for at in groups}
            if len(found := {at: v for at, v in kept.items() if v is not None}) == len(groups):
                yield layer, found
            else:
                missing.append(layer)
        streams = self.source.layers(self._all.prefix(k), missing, self.on_disk) if missing else ()
        for layer, stream in streams:
            yield layer, {at: gather(stream, at)[self._rows] for at in wanted[layer]}
