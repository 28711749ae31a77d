"""Writing values into a probe at one token, and what the swap test says of that token."""

from dataclasses import dataclass, replace
from functools import lru_cache

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.analysis import Study
from icl_lens.analyses.causal.interventions import INTERVENTIONS, N_SWAPPED
from icl_lens.analyses.causal.swap import Swap, random_axes, swap
from icl_lens.analyses.causal.transfer import Pairs
from icl_lens.analyses.decoding.decodability import tokens_that_hold
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.analyses.one_prompt.inspection import MANY_SEED, Population
from icl_lens.options import Options
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.source import Live
from icl_lens.probes.subspace import Subspace, decoder
from icl_lens.probes.targets.named import target
from icl_lens.seeds import seeded
from icl_lens.stats.scores import Scorer
from icl_lens.stats.significance import threshold
from icl_lens.storage.journal import Journal
from icl_lens.storage.tables import Tables

N_FOR_FITTING = 1000
FIT, TEST = slice(0, N_FOR_FITTING), slice(N_FOR_FITTING, None)


@dataclass(frozen=True)
class TokenProbe:
    """A linear probe on one token, fitted as the swap test fits its own."""

    weight: Float[Tensor, "d_model output"]
    bias: Float[Tensor, " output"]
    r2: float
    pattern: Float[Tensor, "output d_model"]
    """How the token moves, over many prompts, as each decoded number rises by 1."""

    def __call__(self, resid: Tensor) -> Tensor:
        return resid.double() @ self.weight + self.bias

    def written(self, resid: Tensor, wanted: Tensor) -> Tensor:
        """Returns `resid`, moved as tokens usually move, until it decodes as `wanted`.

        The shortest such change would go where the probe is most sensitive, which is where the
        stream hardly varies and the model hardly looks.
        """
        return (resid + (wanted.to(self.bias) - self(resid)) @ self.pattern).to(resid)


class Writer:
    """Fits probes to write into, and tests them. `results` are loaded runs on the same model."""

    def __init__(self, many: Population, results: list[Tables]) -> None:
        self.many, self.model, self.results = many, many.model, results
        self.probe = lru_cache(maxsize=64)(self._probe)
        self.swaps = lru_cache(maxsize=16)(self._swaps)

    def _probe(self, name: str, layer: int, k: int, position: int) -> TokenProbe:
        n_seen = max(1, self.model.token_map(k)[position].n_labels)
        resid = self.many.resid(layer, k, position).double()
        truth = self.many.values(name, n_seen).double()
        weight = decoder(resid[FIT], truth[FIT])
        bias = truth[FIT].mean(0) - resid[FIT].mean(0) @ weight
        [score] = Scorer(truth[TEST])((resid[TEST] @ weight + bias)[None])
        centred = resid[FIT] - resid[FIT].mean(0)
        return TokenProbe(weight, bias, score["r2"], torch.linalg.pinv(centred @ weight) @ centred)

    def _swaps(self, name: str, k: int) -> pd.DataFrame:
        """Returns a swap at each layer and position that holds the target, the strongest first.

        It copies the directions that writing moves, so its transfer says how well writing works.
        A target that does not settle the answer has no such transfer, and gets only its places.
        """
        holding = tokens_that_hold(self._probed(name, k)).query("target == @name and k == @k")
        if holding.empty or not target(name, self.model.task, self.model.n_points).settles_answer:
            return holding.sort_values("r2", ascending=False, kind="stable")
        values, generator, swaps = self.many.values(name, k), seeded(MANY_SEED, "write"), []
        for layer, position in zip(holding["layer"], holding["position"], strict=True):
            resid, probe = self.many.resid(layer, k, position), self.probe(name, layer, k, position)
            subspace = Subspace.fit(resid[FIT], values[FIT], generator, probe.pattern.T)
            names = {"layer": layer, "position": position}
            swaps.append(Swap(names, (layer, (position,)), subspace))
        pairs = Pairs.draw(self.model, N_SWAPPED, k, generator, same_query=False)
        axes = random_axes(self.model.d_model, values.shape[1], generator)
        rows = swap(pairs, swaps, INTERVENTIONS, axes)
        table = INTERVENTIONS.judged(pd.DataFrame(rows), threshold(len(swaps)))
        return table.sort_values("effect", ascending=False, kind="stable")

    def _probed(self, name: str, k: int) -> Tables:
        """Returns a loaded result that probed the target at every layer, or else runs the probes.

        To be quick they then get few prompts. In a causal model they also read only the last
        tokens, since no other token has seen every example.
        """
        for tables in self.results:
            linear = tables["probes"].query("target == @name and k == @k and head == 'linear'")
            if linear["layer"].nunique() > self.model.n_layers:
                return tables
        split = Split(max(len(self.many.prompts) // 2, 2 * self.model.d_model), 100, 300)
        options = Options(targets=[name], heads=["linear"], k=[k], n_prompts=split.n_fit)
        study = Study("attribute", Live(self.model), options, [Probing])
        window = len(self.model.token_map(k).ends) if self.model.layout.is_causal else None
        study[Probing].plan = replace(study[Probing].plan, split=split, window=window)
        return study.run(Journal())
