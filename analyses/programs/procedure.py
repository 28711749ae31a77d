"""One extraction from start to finish: search, test, try to break, and write the program."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from timeit import repeat

import torch

from icl_lens.analyses.programs import rows as write
from icl_lens.analyses.programs.listing import N_FOR_OTHER_KS, text_row
from icl_lens.analyses.programs.rules.builtin import BUILT_IN, built_in
from icl_lens.analyses.programs.rules.family import ANSWER, Family, Program
from icl_lens.analyses.programs.search.fitting import intervals
from icl_lens.analyses.programs.search.lenses import MOST_GRAFTS, AnswerLenses, LensReadings
from icl_lens.analyses.programs.search.rounds import Search, first_size
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import score
from icl_lens.analyses.programs.tests import acceptance, heads, stress
from icl_lens.analyses.programs.tests.acceptance import Entry
from icl_lens.analyses.programs.tests.choosing import worth_examining, yardstick
from icl_lens.analyses.programs.tests.encoders import MOST_WAVES
from icl_lens.analyses.programs.tests.inside import Inside, examine
from icl_lens.analyses.programs.tests.layers import LayerJudge
from icl_lens.analyses.programs.tests.state import StateTest
from icl_lens.analyses.programs.tests.stitching import NONE
from icl_lens.models.inputs import TRIAL_POINTS
from icl_lens.models.interface import Model
from icl_lens.storage.journal import Row
from icl_lens.tasks.references.algorithm import Algorithm

TableRows = dict[str, list[Row]]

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
class SearchAndTests:
    """Fits every family to one model, and tests the programs that result."""

    runner: ModelRunner
    n_prompts: int
    """How many prompts fit the lenses. Every other set of prompts is a fraction of this."""
    own: Sequence[Family] = ()
    twins: Sequence[Model] = ()
    references: Sequence[Algorithm] = ()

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

    def count(self, share: float, fewest: int, is_asking: bool = False) -> int:
        """Returns the size of a set of prompts. An encoder gives one answer a pass, so it needs
        more of them, unless it `is_asking` several queries of each context."""
        wanted = max(fewest, share * self.n_prompts)
        if not self.runner.is_causal:
            wanted = max(fewest, wanted / 3) if is_asking else 4 * wanted
        return round(min(wanted, max(fewest // 2, MOST_PAIRS / self.asking.n_points**2)))

    def n_to_fit(self, n_layers: int) -> int:
        affordable = MOST_WORK // (n_layers * (n_layers + 1) * len(self.asking.asked))
        return self.count(min(0.4, affordable / self.n_prompts), 600, is_asking=True)

    def n_passes(self) -> float:
        """Returns about how many prompts it takes through the whole model."""
        n_layers, asking = self.runner.model.n_layers, self.asking
        searched = self.n_to_fit(max(1, n_layers)) + self.count(0.26, 800, is_asking=True)
        inside = self.count(0.02, 200) * 5 * n_layers
        k = self.runner.ks[-1]
        other_ks = (
            0 if self.runner.is_causal else N_FOR_OTHER_KS * min(k, TRIAL_POINTS) ** 2 / (2 * k)
        )
        return (
            1.8 * self.n_prompts + other_ks + searched * (asking.n_queries + MOST_GRAFTS) + inside
        )

    def seconds_to_search(self) -> float:
        """Returns about how long the search takes, from the time of one step of a softmax."""
        runner, family = self.asking, built_in("xx/1 squared-distance softmax")
        masked = runner.masked(runner.prompts("cost", first_size(len(runner.asked))))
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
        n_largest = max(self.count(0.2, 500), self.n_to_fit(model.n_layers or 1))
        axes, pairs = (n_largest * n_points * n for n in (32 * model.n_dims**2, 48 * n_points))
        return max((model.n_layers + 1) * per_layer + axes, pairs)

    @torch.no_grad()
    def run(self, in_full: bool = True) -> TableRows:
        """Returns every table's rows. Without `in_full`, it does only what the verdicts need."""
        runner, lenses = self.runner, AnswerLenses.fit(self.runner, self.n_prompts)
        layers = lenses.read(runner.prompts("layers", self.count(0.02, 200))).informative_layers()

        def read(purpose: str, n_prompts: int) -> LensReadings:
            return lenses.read(self.asking.pairs(purpose, n_prompts, purpose == "test"), layers)

        fit = read("fit", self.n_to_fit(len(layers)))
        choose, test = (
            read("choose", self.count(0.06, 300, is_asking=True)),
            read("test", self.count(0.2, 500, is_asking=True)),
        )
        shifted = stress.shifted(runner, "choose", self.count(0.01, 100)).values()
        search = Search(
            fit, choose, [(runner.masked(p), runner.answers(p)) for p in shifted], layers
        )
        for_mixes = fit.first(1000)
        scores = [score(program, for_mixes, test) for program in search.run([*BUILT_IN, *self.own])]
        scores.sort(key=lambda each: float(each.loss.value))
        entries = [Entry(one, acceptance.predicts(one)) for one in scores]
        by_none, stepping = self._examine(entries, fit)
        rivals = [one for one in entries if not one.is_ruled_out]
        for one in entries:
            one.outcomes.append(acceptance.no_rival_is_better(one, rivals))

        by_standing = sorted(entries, key=lambda one: one.standing)
        of_each_name = {one.name: one for one in reversed(by_standing)}
        named = [one for one in entries if one is of_each_name[one.name]]
        verdicts = acceptance.verdicts(named)
        chosen = next(
            (one for one in named if verdicts[one.name] == "accepted"), of_each_name[rivals[0].name]
        )
        rows = write.of_entries(named, verdicts)
        rows["stitching"] += by_none
        rows["program_layers"] = list(
            LayerJudge(chosen, entries, stepping, test.first(200).masked).rows()
        )
        for program in (one.score.program for one in named):
            is_polished = program in search.polished
            bounds = intervals(program, search.last) if is_polished else ()
            rows["program_constants"] += write.constant_rows(program, bounds)
        if not in_full:
            return rows
        passed = chosen.outcomes if verdicts[chosen.name] == "accepted" else None
        rows["program_text"] = [text_row(chosen.score, passed, test)]
        return rows | self._further(lenses, fit, test, named, chosen)

    def _examine(self, entries: list[Entry], fit: LensReadings) -> tuple[list[Row], Inside | None]:
        """Runs the last three tests on the programs that are worth it, until ruling some out has
        promoted no other. Returns the rows of `none`, and the nearest program that predicts moves
        when an example's answer is edited."""
        model, states = (
            self.runner.model,
            StateTest(self.runner, self.twins, self.count(0.075, 600, is_asking=True)),
        )
        n_fit = max(self.count(0.15, 600, is_asking=True), self.count(0, 300), 100 * model.n_dims)
        n_test = max(self.count(0.02, 200), 8 * model.n_dims)
        spare = yardstick(entries, fit)
        while wanted := [
            one for one in dict.fromkeys([*spare, *worth_examining(entries)]) if not one.inside
        ]:
            programs = [one.score.program for one in wanted[:MOST_EXAMINED]]
            found, none = examine(self.runner, programs, states, n_fit, n_test)
            for one, inside in zip(wanted, found, strict=False):
                one.inside = inside
            insides = [one.inside for one in (*spare, *entries) if one.inside]
            stepping = next(
                (one for one in insides if any(part == ANSWER for part, _ in one.edits)), None
            )
            for one in entries:
                later = acceptance.last_three_tests(one.inside, stepping) if one.inside else ()
                one.outcomes = [*acceptance.predicts(one.score), *later]
        return list(none.rows(NONE, range(model.n_layers + 1))), stepping

    def _further(
        self,
        lenses: AnswerLenses,
        fit: LensReadings,
        test: LensReadings,
        entries: Sequence[Entry],
        chosen: Entry,
    ) -> TableRows:
        """Returns the evidence on which no verdict rests."""
        runner, program = self.runner, chosen.score.program
        examined = [one.score.program for one in entries if one.inside]
        apart = test.plain(slice(0, 2000, 2))
        references = list(stress.reference_rows(test.first(1000), self.references))
        nearest = min(references, key=lambda row: row["spd"])["program"]
        shown = [one for one in self.references if one.name in ("ols", nearest)]
        floors, asymmetry = stress.floor_rows(lenses, apart, program.layers)
        answers = [{"program": one.name, **one.score.spd.columns("spd")[0]} for one in entries]
        return {
            "program_answers": [*answers, *references, *asymmetry],
            "lens_floors": floors,
            "program_order": list(stress.order_rows(lenses, apart, examined)),
            "program_shifts": list(
                stress.shift_rows(runner, examined, shown, self.count(0.03, 200))
            ),
            "program_heads": list(heads.head_rows(lenses, program, self.count(0.02, 100))),
            "program_noise": list(stress.noise_rows(program, fit, test)),
        }
