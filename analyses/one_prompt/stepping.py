"""An extracted program beside its model, on one prompt, one layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.rules.builtin import built_in
from icl_lens.analyses.programs.rules.family import ANSWER, Program, Register
from icl_lens.analyses.programs.rules.written import Rule
from icl_lens.analyses.programs.search.lenses import AnswerLenses
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.tests.heads import sources
from icl_lens.analyses.programs.tests.traces import Trace, at_tokens, by_role
from icl_lens.errors import InputError
from icl_lens.models.heads import components
from icl_lens.models.interface import Model
from icl_lens.probes.fit.ridge import Affine, Ridge
from icl_lens.storage.tables import Tables
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.tokens import Token

N_FOR_LENSES, N_FOR_STATE = 1500, 500


@dataclass(frozen=True)
class Pair:
    """One quantity, as the program has it and as the model does."""

    program: Tensor
    model: Tensor
    about: str = ""
    columns: Sequence[str | int] = ()
    has_one_unit: bool = True


class _Probe(NamedTuple):
    tokens: list[Token]
    read: Affine
    r2: float


def shown_registers(program: Program) -> list[Register]:
    """Returns a program's registers, or its answer if it keeps nothing else."""
    return program.registers or [ANSWER]


class Stepper:
    """Compares a stored program with its model. Lenses and probes are fitted once, on demand."""

    def __init__(self, model: Model, tables: Tables, ks: Sequence[int]) -> None:
        self.ks = ks
        """The values of k that the program was fitted at."""
        self.model, self.tables, self.rows = model, tables, specs.PROGRAMS.of_chosen(tables)
        self._lenses = lru_cache(4)(lambda k: AnswerLenses.fit(self._runner(k), N_FOR_LENSES))
        self._programs: dict[int, Program] = {}
        self._probes = lru_cache(4)(self._fit_probes)

    def _runner(self, k: int) -> ModelRunner:
        fewest = self.model.fewest_examples if self.model.layout.is_causal else k
        return ModelRunner(self.model, range(fewest, k + 1), 0)

    def obstacle(self, prompt_k: int, k: int) -> str:
        """Returns why the program says nothing of the answer after k of a prompt's examples."""
        if k in self.ks and prompt_k <= self.ks[-1]:
            return ""
        first, last = self.ks[0], self.ks[-1]
        is_run = last - first + 1 == len(self.ks) > 2
        fitted = f"{first} to {last}" if is_run else ", ".join(map(str, self.ks))
        asked = f"k = {prompt_k if k in self.ks else k}"
        return f"The program was fitted at k = {fitted}, and its constants may not hold at {asked}."

    def program(self, prompt: Prompts) -> Program:
        if prompt.k not in self._programs:
            self._programs[prompt.k] = self._stored_program(prompt)
        return self._programs[prompt.k]

    def _stored_program(self, prompt: Prompts) -> Program:
        if self.rows["parts"].isna().any():
            name = self.rows["program"].iloc[0]
            raise InputError(f"'{name}' is a user's own family, and a result's code is never run.")
        masked, stored = self._runner(prompt.k).masked(prompt), specs.constants_by_layer(self.rows)
        families, layers = list(map(built_in, self.rows["parts"])), self.rows["layer"].tolist()
        table = [
            {name: float(stored[name][layer]) for name in family.starts(masked)}
            for family, layer in zip(families, layers, strict=True)
        ]
        return Program(families, layers, table)

    def answers(self, prompt: Prompts, k: int) -> Pair:
        """Returns the answer after k examples at each of the program's layers, and each lens."""
        readings, runner = self._lenses(prompt.k).read(prompt), self._runner(prompt.k)
        lens = readings.lenses[:, 0, list(runner.ks).index(k)]
        return Pair(self.program(prompt).answers(readings.masked)[:, 0, k], lens)

    def register(self, prompt: Prompts, register: Register, step: int) -> Pair:
        """Returns a register [width, token], at the role of token where it decodes best."""
        runner, program = self._runner(prompt.k), self.program(prompt)
        tokens, read, r2 = self._probes(prompt.k)[register, step]
        own = at_tokens(Trace(program, runner.masked(prompt)).after(step), register, tokens)[:, 0]
        resid = runner.streams(prompt, [t.position for t in tokens])[program.layers[step]][:, 0]
        return Pair(own.T, read(resid).T, f"held-out R² {r2:.2f}", [t.name for t in tokens])

    def _fit_probes(self, k: int) -> dict[tuple[Register, int], _Probe]:
        runner, n_fit = self._runner(k), 4 * N_FOR_STATE // 5
        prompts = runner.prompts("stepping", N_FOR_STATE)
        trace = Trace(program := self.program(prompts), runner.masked(prompts))
        streams = runner.streams(prompts, range(len(runner.tokens)))

        def probe(tokens: list[Token], register: Register, step: int) -> _Probe:
            resid = streams[program.layers[step]][[token.position for token in tokens]]
            truth = at_tokens(trace.after(step), register, tokens)
            read = Ridge().add(*(one[:, :n_fit].flatten(0, 1) for one in (resid, truth))).solve()
            left = (read(resid[:, n_fit:]) - truth[:, n_fit:]).square().mean()
            return _Probe(tokens, read, 1 - float(left / truth[:, n_fit:].var(1).mean()))

        roles = [
            some for some in by_role(runner.tokens, self.model.layout).values() if len(some) > 1
        ]
        roles = roles or [list(runner.tokens.tokens)]
        return {
            key: max((probe(tokens, *key) for tokens in roles), key=lambda one: one.r2)
            for key in product(shown_registers(program), range(len(program.layers)))
        }

    def weights(self, prompt: Prompts, step: int) -> Pair:
        """Returns its scores [point, example] and the best-matching head's, each row less its mean
        (which a softmax ignores), and NaN where i cannot see j."""
        program, runner = self.program(prompt), self._runner(prompt.k)
        family, layer, masked = program.families[step], program.layers[step], runner.masked(prompt)
        if not isinstance(family, Rule):
            raise InputError("This program gives no example a score to compare with a head.")
        heads = self.tables.get(specs.HEADS.name)
        if heads is None or (heads := heads[heads["layer"] == layer]).empty:
            raise InputError("No head is shown: this step does nothing, or heads are not exposed.")
        best = heads.loc[heads["correlation"].abs().idxmax()]
        head = next(one for one in components(self.model) if one.name == best["site"])
        hook = head.hook_of("attn_scores")
        scores = self.model.run_with_cache(prompt.x, prompt.y, names_filter=hook)[1][hook]
        scores = scores[0, head.index, runner.tokens.inputs]
        scores = scores[:, sources(runner)[best["source"]]] * (1 if best["correlation"] > 0 else -1)
        before, sees = list(program.states(masked))[step], masked.sees[:, :-1]
        a = family.scores(masked, before, program.table[step])[0]
        about = f"{best['site']} (correlation {best['correlation']:+.2f} over many prompts)"
        examples = range(1, prompt.k + 1)
        return Pair(_centred(a, sees), _centred(scores, sees), about, examples, has_one_unit=False)


def _centred(values: Float[Tensor, "point example"], sees: Tensor) -> Tensor:
    values = values.where(sees > 0, torch.nan)
    return values - values.nanmean(1, keepdim=True)
