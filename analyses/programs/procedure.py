"""One extraction from start to finish: search, test, try to break, and write the program."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from icl_lens.analyses.programs import rows as write
from icl_lens.analyses.programs.listing import text_row
from icl_lens.analyses.programs.rules.builtin import BUILT_IN
from icl_lens.analyses.programs.rules.family import ANSWER, Family
from icl_lens.analyses.programs.search.board import Board
from icl_lens.analyses.programs.search.fitting import intervals
from icl_lens.analyses.programs.search.lenses import AnswerLenses, LensReadings
from icl_lens.analyses.programs.search.rounds import search
from icl_lens.analyses.programs.search.scores import score
from icl_lens.analyses.programs.sizes import MOST_EXAMINED, Sizes
from icl_lens.analyses.programs.tests import acceptance, heads, stress
from icl_lens.analyses.programs.tests.acceptance import Entry
from icl_lens.analyses.programs.tests.choosing import worth_examining, yardstick
from icl_lens.analyses.programs.tests.inside import Inside, examine
from icl_lens.analyses.programs.tests.layers import LayerJudge
from icl_lens.analyses.programs.tests.state import StateTest
from icl_lens.analyses.programs.tests.stitching import NONE
from icl_lens.models.interface import Model
from icl_lens.storage.journal import Row
from icl_lens.tasks.references.algorithm import Algorithm

TableRows = dict[str, list[Row]]


@dataclass(frozen=True)
class SearchAndTests:
    """Fits every family to one model, and tests the programs that result."""

    sizes: Sizes
    own: Sequence[Family] = ()
    twins: Sequence[Model] = ()
    references: Sequence[Algorithm] = ()

    @torch.no_grad()
    def run(self, in_full: bool = True) -> TableRows:
        """Returns every table's rows. Without `in_full`, it does only what the verdicts need."""
        sizes, runner = self.sizes, self.sizes.runner
        lenses = AnswerLenses.fit(runner, sizes.n_prompts)
        first = lenses.read(runner.prompts("layers", sizes.of_answers(0.02, 200)))
        layers = first.informative_layers()

        def read(purpose: str, n_prompts: int) -> LensReadings:
            return lenses.read(sizes.asking.pairs(purpose, n_prompts, purpose == "test"), layers)

        fit, test = read("fit", sizes.to_fit(len(layers))), read("test", sizes.to_score)
        shifted = stress.shifted(runner, "choose", sizes.of_answers(0.01, 100)).values()
        answered = [(runner.masked(prompts), runner.answers(prompts)) for prompts in shifted]
        board = Board(fit, read("choose", sizes.to_choose), answered, layers)
        (programs, polished), for_mixes = search(board, [*BUILT_IN, *self.own]), fit.first(1000)
        scores = [score(program, for_mixes, test) for program in programs]
        scores.sort(key=lambda each: float(each.loss.value))
        entries = [Entry(one, acceptance.predicts(one)) for one in scores]
        by_none, stepping = self._examine(entries, fit)
        verdicts, chosen = acceptance.decide(entries)

        rows = write.of_entries(verdicts)
        rows["stitching"] += by_none
        judge = LayerJudge(chosen, entries, stepping, test.first(200).masked)
        rows["program_layers"] = list(judge.rows())
        for program in (one.score.program for one in verdicts):
            bounds = intervals(program, board.last) if program in polished else ()
            rows["program_constants"] += write.constant_rows(program, bounds)
        if not in_full:
            return rows
        passed = chosen.outcomes if verdicts[chosen] == "accepted" else None
        rows["program_text"] = [text_row(chosen.score, passed, test)]
        return rows | self._further(lenses, fit, test, list(verdicts), chosen)

    def _examine(self, entries: list[Entry], fit: LensReadings) -> tuple[list[Row], Inside | None]:
        """Runs the last three tests on the programs that are worth it, until ruling some out has
        promoted no other. Returns the rows of `none`, and the nearest program that predicts moves
        when an example's answer is edited."""
        sizes, runner, spare = self.sizes, self.sizes.runner, yardstick(entries, fit)
        states = StateTest(runner, self.twins, sizes.of_contexts(0.075, 600))
        n_prompts = sizes.for_encoders, sizes.to_stitch_and_edit
        while wanted := [one for one in (*spare, *worth_examining(entries)) if not one.inside]:
            group = list(dict.fromkeys(wanted))[:MOST_EXAMINED]
            found, none = examine(runner, [one.score.program for one in group], states, *n_prompts)
            for one, inside in zip(group, found, strict=True):
                one.inside = inside
            insides = [one.inside for one in (*spare, *entries) if one.inside]
            stepping = next((one for one in insides if ANSWER in one.edited), None)
            for one in entries:
                later = acceptance.last_three_tests(one.inside, stepping) if one.inside else ()
                one.outcomes = [*acceptance.predicts(one.score), *later]
        return list(none.rows(NONE, range(runner.model.n_layers + 1))), stepping

    def _further(
        self,
        lenses: AnswerLenses,
        fit: LensReadings,
        test: LensReadings,
        entries: Sequence[Entry],
        chosen: Entry,
    ) -> TableRows:
        """Returns the evidence on which no verdict rests."""
        sizes, program, apart = self.sizes, chosen.score.program, test.plain(slice(0, 2000, 2))
        examined = [one.score.program for one in entries if one.inside]
        references = list(stress.reference_rows(test.first(1000), self.references))
        nearest = min(references, key=lambda row: row["spd"])["program"]
        shown = [one for one in self.references if one.name in ("ols", nearest)]
        shifts = stress.shift_rows(sizes.runner, examined, shown, sizes.of_answers(0.03, 200))
        floors, asymmetry = stress.floor_rows(lenses, apart, program.layers)
        answers = [{"program": one.name, **one.score.spd.columns("spd")[0]} for one in entries]
        return {
            "program_answers": [*answers, *references, *asymmetry],
            "lens_floors": floors,
            "program_order": list(stress.order_rows(lenses, apart, examined)),
            "program_shifts": list(shifts),
            "program_heads": list(heads.head_rows(lenses, program, sizes.of_answers(0.02, 100))),
            "program_noise": list(stress.noise_rows(program, fit, test)),
        }
