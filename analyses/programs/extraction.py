"""The analysis: which program does the model run? It checks its options and states conclusions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from icl_lens.analyses.analysis import Analysis, Study
from icl_lens.analyses.behaviour.competence import is_competent
from icl_lens.analyses.behaviour.references import as_reference, named_apart, other_model, unseen_by
from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.conclusions import conclusions
from icl_lens.analyses.programs.procedure import SearchAndTests
from icl_lens.analyses.programs.rules.builtin import BUILT_IN
from icl_lens.analyses.programs.rules.own import UserFamily
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.sizes import Sizes
from icl_lens.analyses.programs.tests.inside import unwritable_layer
from icl_lens.errors import InputError, in_range
from icl_lens.memory import GB, require
from icl_lens.models.interface import Model
from icl_lens.probes.budget import DEFAULT_LIMIT_GB, LIBRARIES
from icl_lens.probes.floors.twins import N_FOR_SPREAD, score_twins
from icl_lens.probes.sources.source import DEFAULT_PROMPTS, ActivationSource
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.references.named import algorithm
from icl_lens.user_code import Named, is_user_code, user_function

FEWEST_PROMPTS, PROMPTS_PER_WIDTH = 1000, 10
MOST_TWINS = 3
MOST_KS = 40
"""By default, longer prompts are compared at so many evenly spaced values of k."""
RESERVED = ("ols", "asymmetry", "none")


class Extraction(Analysis):
    tables = specs.ALL
    commands = ("extract", "report")
    takes = ("k", "families", "to", "n_prompts", "max_memory")

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        if not study.source.has_model:
            return
        model, options = study.source.model, self.options
        last = model.task.scoring.longest_context(model.n_points)
        every = range(last, min(model.fewest_examples, last) - 1, last // -MOST_KS)
        ks = model.checked_ks(every if options.k is None else options.k, last)
        self.runner = ModelRunner(model, ks, options.seed)
        if not self.runner.is_causal or model.task.scoring.has_own_query:
            self.runner = replace(self.runner, ks=ks[-1:])
        wanted = DEFAULT_PROMPTS if options.n_prompts is None else options.n_prompts
        [self.n_prompts] = in_range("n_prompts", [wanted], 1, 10**9)
        self.sizes = Sizes(self.runner, self.n_prompts)
        names = [*RESERVED, *(family.name for family in BUILT_IN)]
        self.own = [_own(family, names) for family in options.families or ()]
        names += [family.name for family in self.own]
        self.references = self._references(names)
        for family in self.own:
            if names.count(family.name) > 1:
                raise InputError(f"There is already a program named '{family.name}'.")
            if not self._lack_of_memory():
                family.check(self.runner.masked(self.runner.prompts("check", 200)), model.n_layers)

    def _references(self, taken: Sequence[str]) -> list[Algorithm]:
        """Returns OLS and the others to set the program beside. One that is called like a program
        is marked as a reference. In a report, `to` is for `compare` alone."""
        model, task, k = self.runner.model, self.runner.model.task, self.runner.ks[-1]
        usual = [task.best_reference] * (not task.is_costly) + ["knn:3"] * (not task.is_linear)
        given = self.options.to if self.study.command == "extract" else None
        limit, found = self.options.max_memory or DEFAULT_LIMIT_GB, []
        for name in dict.fromkeys(["ols", *(usual if given is None else given)]):
            if other := other_model(name, model, k, limit):
                _refuse_seen_rows(other, model)
            one = as_reference(other) if other else algorithm(name, task, model.n_points)
            is_taken = one.name in taken and one.name != "ols"
            found.append(replace(one, name=f"{one.name} (reference)") if is_taken else one)
        return list(named_apart(found))

    def applies(self) -> bool:
        """Where there is an obstacle, `extract` raises an error and `report` only leaves a note."""
        obstacle = self._obstacle()
        if obstacle and self.study.command == "extract":
            raise InputError(f"No program can be extracted: {obstacle}")
        if obstacle:
            self.study.notes.append(f"Extraction was skipped: {obstacle}")
            return False
        trial, k = self.runner.prompts("trial", 4), self.runner.ks[-1]
        for one in self.references:  # one that does not suit the task is refused here
            one.answer(trial.x[:, :k], trial.y[:, :k], trial.x[:, k:])
        families = {family.name: family.function.digest for family in self.own}
        ks = list(self.runner.ks)
        to = {one.name: one.code_digest for one in self.references}
        self.settings = {"k": ks, "n_prompts": self.n_prompts, "families": families, "to": to}
        self.study.settings["extraction"] = self.settings
        return True

    def _obstacle(self) -> str | None:
        if not self.study.source.has_model:
            return "it needs a live model, and a recording holds only activations."
        model = self.runner.model
        if not model.n_layers:
            return f"{model.name} has only a layer 0. Name its embedding and its blocks as layers."
        if model.task.is_costly and self.study.command != "extract":
            return f"it is slow on a {model.task.kind} task, so only the command `extract` runs it."
        if self.n_prompts < (fewest := max(FEWEST_PROMPTS, PROMPTS_PER_WIDTH * model.d_model)):
            return (
                f"{self.n_prompts} prompts are too few for a stream of width {model.d_model}. "
                f"n_prompts must be at least {fewest}."
            )
        if lack := self._lack_of_memory():
            return lack
        if not is_competent(model, self.options):
            return f"{model.name} does not do its task: it is not shown to beat a constant answer."
        if (layer := unwritable_layer(self.runner)) is not None:
            return (
                f"the stream of {model.name} cannot be written to at layer {layer}: its answers "
                "stay the same when another prompt's stream is put there. Name layers whose "
                "outputs the rest of the net reads."
            )
        return None

    def _lack_of_memory(self) -> str | None:
        try:
            advice = "Ask for fewer or smaller values of k or fewer prompts, or raise --max-memory."
            needed = LIBRARIES + self.sizes.bytes_needed()
            require(needed, "it", advice, (self.options.max_memory or DEFAULT_LIMIT_GB) * GB)
        except InputError as error:
            return str(error)
        return None

    def n_points_run(self) -> float:
        return self.sizes.n_passes() * self.runner.n_points

    def other_seconds(self) -> float:
        return self.sizes.seconds_to_search()

    def run(self, journal: Journal) -> Iterator[Piece]:
        piece = journal.about(self.settings).once("programs", self._extract)
        [text] = piece.rows[specs.TEXT.name]
        if not text["code"] and any(r["verdict"] == "accepted" for r in piece.rows["programs"]):
            self.study.notes.append(
                f"'{text['program']}' was accepted, but numpy cannot run it as it is written, so "
                f"there is no {specs.PROGRAM_FILE}. Its constants are in programs.csv."
            )
        yield piece

    def _extract(self) -> Piece:
        source, floors = self.study.source, list[Model]()

        def keep(twin: ActivationSource, *_: object) -> list[Row]:
            """A twin can be scored only once the programs are known, so it is kept until then."""
            # A twin that does the task has its algorithm in its code, and is no floor.
            if len(floors) < MOST_TWINS and not is_competent(twin.model, self.options):
                floors.append(twin.model)
            return []

        score_twins(source, self.runner.prompts("twins", N_FOR_SPREAD), [source.n_layers], keep)
        work = SearchAndTests(self.sizes, self.own, floors, self.references)
        return Piece(dict(work.run()))

    decide = staticmethod(conclusions)


def _refuse_seen_rows(other: Model, model: Model) -> None:
    """A reference model must pass the checks of `compare`, and have seen none of a file's rows.
    The programs are scored on the same prompts, so those rows cannot be left out for it alone."""
    for task in (model.task, model.task.scoring):
        source, unseen = task.source_of_x, unseen_by(other, task, model.n_points).source_of_x
        if source and unseen and unseen.n_rows != source.n_rows:
            raise InputError(
                f"{other.name} was trained on some rows of {source.name}, so it cannot be a "
                "reference here. Use `compare`, which leaves them out, or a file of other rows."
            )


def _own(family: Named, ours: Sequence[str]) -> UserFamily:
    if not is_user_code(family):
        raise InputError(
            f"A family must be a function or FILE.py:NAME, got '{family}'. "
            "The built-in families always compete."
        )
    return UserFamily(user_function(family), ours)
