"""How many prompts each part of an extraction gets, and what that costs."""

from dataclasses import dataclass, replace
from timeit import repeat

from icl_lens.analyses.programs.listing import N_FOR_OTHER_KS
from icl_lens.analyses.programs.rules.builtin import built_in
from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.board import round_size
from icl_lens.analyses.programs.search.lenses import MOST_GRAFTS
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.tests.encoders import MOST_WAVES
from icl_lens.models.inputs import TRIAL_POINTS

MOST_EXAMINED = 4
"""The most programs whose encoders are held in memory at once."""
MOST_WORK, MOST_PAIRS = 3_000_000, 10_000_000
"""Bound the last round of the search, whose time grows as answers × layers², and the memory of any
set of prompts, which grows as the pairs of points in them."""
N_QUERIES, EXAMPLES_PER_QUERY = 8, 8
"""Where programs are fitted and scored, so many queries follow each context of an encoder, or one
for so many examples if that is more."""
STEPS_PER_SEARCH = 800
"""About how many steps on the first round's prompts a search takes, over its layers squared."""


@dataclass(frozen=True)
class Sizes:
    runner: ModelRunner
    n_prompts: int
    """How many prompts fit the lenses. Every other set of prompts is a fraction of this."""

    @property
    def asking(self) -> ModelRunner:
        """The runner for the search. A data file must have rows for its queries."""
        task, k = self.runner.model.task, self.runner.ks[-1]
        if self.runner.is_causal or task.scoring.has_own_query:
            return self.runner
        sources = filter(None, (task.source_of_x, task.scoring.source_of_x))
        spare = [source.n_rows - k for source in sources if source.n_rows]
        return replace(
            self.runner, n_queries=min([max(N_QUERIES, k // EXAMPLES_PER_QUERY), *spare])
        )

    def of_answers(self, share: float, fewest: int) -> int:
        """Returns the size of a set that is there for its answers. An encoder gives only one a
        pass, and so needs more prompts."""
        wanted = max(fewest, share * self.n_prompts)
        return self._within_memory(wanted if self.runner.is_causal else 4 * wanted, fewest)

    def of_contexts(self, share: float, fewest: int) -> int:
        """Returns the size of a set in which an encoder is asked several queries of a context, or
        pools its tokens, and so needs fewer prompts."""
        wanted = share * self.n_prompts / (1 if self.runner.is_causal else 3)
        return self._within_memory(max(fewest, wanted), fewest)

    def _within_memory(self, wanted: float, fewest: int) -> int:
        return round(min(wanted, max(fewest // 2, MOST_PAIRS / self.asking.n_points**2)))

    def to_fit(self, n_steps: int) -> int:
        affordable = MOST_WORK // (n_steps * (n_steps + 1) * len(self.asking.asked))
        return self.of_contexts(min(0.4, affordable / self.n_prompts), 600)

    @property
    def to_choose(self) -> int:
        return self.of_contexts(0.06, 300)

    @property
    def to_score(self) -> int:
        return self.of_contexts(0.2, 500)

    @property
    def for_encoders(self) -> int:
        fewest = max(self.of_answers(0, 300), 100 * self.runner.model.n_dims)
        return max(self.of_contexts(0.15, 600), fewest)

    @property
    def to_stitch_and_edit(self) -> int:
        return max(self.of_answers(0.02, 200), 8 * self.runner.model.n_dims)

    def n_passes(self) -> float:
        """Returns about how many prompts an extraction takes through the whole model."""
        n_layers, k = self.runner.model.n_layers, self.runner.ks[-1]
        searched = self.to_fit(n_layers) + self.to_choose + self.to_score
        n_passes = 1.8 * self.n_prompts + 5 * n_layers * self.to_stitch_and_edit
        if not self.runner.is_causal:
            n_passes += N_FOR_OTHER_KS * min(k, TRIAL_POINTS) ** 2 / (2 * k)
        return n_passes + searched * (self.asking.n_queries + MOST_GRAFTS)

    def seconds_to_search(self) -> float:
        """Returns about how long the search takes, from the time of one step of a softmax."""
        runner, family = self.asking, built_in("xx/1 squared-distance softmax")
        masked = runner.masked(runner.prompts("cost", round_size(len(runner.asked))))
        program = Program.of(family, [1], [family.starts(masked)])
        seconds = min(repeat(lambda: program.answers(masked), number=1, repeat=3))
        return STEPS_PER_SEARCH * runner.model.n_layers**2 * seconds

    def bytes_needed(self) -> int:
        """Returns the memory for the moments of lenses and encoders, the streams kept, and each
        context's XᵀX; or, if that is more, for the aᵢⱼ of long prompts."""
        model, n_ks, n_points = self.runner.model, len(self.runner.ks), self.asking.n_points
        width = 4 * model.n_dims + MOST_WAVES // 4
        per_layer = 28 * n_ks * model.d_model**2 + self.n_prompts * (24 * n_ks + 30 * model.d_model)
        per_layer += 8 * (MOST_EXAMINED + 1) * width * (width + model.d_model) * n_points
        n_largest = max(self.to_score, self.to_fit(model.n_layers or 1))
        axes, pairs = (n_largest * n_points * n for n in (32 * model.n_dims**2, 48 * n_points))
        return max((model.n_layers + 1) * per_layer + axes, pairs)
