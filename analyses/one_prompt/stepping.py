"""An extracted program beside its model, on one prompt, one layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.rules.builtin import built_in
from icl_lens.analyses.programs.rules.family import ANSWER, Program, Register
from icl_lens.analyses.programs.rules.written import Rule
from icl_lens.analyses.programs.search.lenses import AnswerLenses
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.tests.edits import edit, editable
from icl_lens.analyses.programs.tests.encoders import Encoders
from icl_lens.analyses.programs.tests.heads import sources
from icl_lens.analyses.programs.tests.traces import Trace, at_tokens, by_role
from icl_lens.errors import InputError, in_range, unknown
from icl_lens.models.heads import components
from icl_lens.models.inputs import Array, with_last_label
from icl_lens.models.interface import Model
from icl_lens.probes.fit.ridge import Affine, Ridge
from icl_lens.storage.tables import Tables
from icl_lens.tasks.prompts import Prompts

N_FOR_LENSES, N_FOR_STATE, N_FOR_ENCODERS = 1500, 400, 1000


@dataclass(frozen=True)
class Pair:
    """One quantity, as the program has it and as the model does."""

    program: Tensor
    model: Tensor
    columns: Sequence[str | int] = ()
    """What the last axis counts."""


class Stepper:
    """Compares a stored program with its model, on one prompt x [1, n, d], y [1, n]. Lenses,
    probes and encoders are fitted once, on demand."""

    def __init__(self, model: Model, tables: Tables, ks: Sequence[int]) -> None:
        self.ks = ks
        """The values of k that the program was fitted at."""
        self.model, self.tables, self.rows = model, tables, specs.PROGRAMS.of_chosen(tables)
        self.layers: list[int] = self.rows["layer"].tolist()
        self.program = lru_cache(4)(self._stored_program)
        self._lenses = lru_cache(4)(lambda k: AnswerLenses.fit(self._runner(k), N_FOR_LENSES))
        self._probes = lru_cache(4)(self._fit_probes)
        self._encoders = lru_cache(2)(
            lambda k: Encoders(self._runner(k), [self.program(k)], N_FOR_ENCODERS)
        )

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

    def _stored_program(self, k: int) -> Program:
        if self.rows["parts"].isna().any():
            name = self.rows["program"].iloc[0]
            raise InputError(f"'{name}' is a user's own family, and a result's code is never run.")
        runner, stored = self._runner(k), specs.constants_by_layer(self.rows)
        masked = runner.masked(runner.prompts("stepping", 2))
        families = list(map(built_in, self.rows["parts"]))
        table = [
            {name: float(stored[name][layer]) for name in family.starts(masked)}
            for family, layer in zip(families, self.layers, strict=True)
        ]
        return Program(families, self.layers, table)

    def _on(self, x: Array, y: Array) -> tuple[Prompts, ModelRunner, Trace]:
        x, y = self.model.checked(x, with_last_label(self.model, y))
        if len(x) != 1:
            raise InputError(f"A program is stepped through on one prompt, and x has {len(x)}.")
        prompt, runner = Prompts(x, y, y), self._runner(k := x.shape[1] - 1)
        if unfitted := self.obstacle(k, k):
            raise InputError(unfitted)
        return prompt, runner, Trace(self.program(k), runner.masked(prompt))

    def _step(self, layer: int) -> int:
        if layer not in self.layers:
            raise InputError(f"The program starts at layer {self.layers[0]}, and not at {layer}.")
        return self.layers.index(layer)

    def registers(self, k: int) -> dict[str, Register]:
        """Returns what the program keeps, by name, with its answer last."""
        return {one.name: one for one in (*self.program(k).registers, ANSWER)}

    def _register(self, name: str, k: int) -> Register:
        if name not in (registers := self.registers(k)):
            raise unknown("register", name, registers)
        return registers[name]

    def answers(self, x: Array, y: Array, k: int) -> Pair:
        """Returns the answer after k examples at each of the program's layers, and what the lens
        reads at each of the model's."""
        prompt, runner, trace = self._on(x, y)
        if k not in runner.ks or k not in self.ks:
            raise InputError(self.obstacle(prompt.k, k) or f"This prompt has {prompt.k} examples.")
        lens = self._lenses(prompt.k).read(prompt).lenses[:, 0, list(runner.ks).index(k)]
        return Pair(trace.program.answers(trace.masked)[:, 0, k], lens)

    def role(self, name: str) -> str:
        """Returns the role of the tokens, other than a lone query, where a register was decoded
        best."""
        states = specs.STATES.of_chosen(self.tables)
        own = states[(states["part"] == name) & (states["token"] != "query")]
        return str(own.groupby("token")["r2"].mean().idxmax()) if len(own) else "x"

    def register(self, x: Array, y: Array, name: str, layer: int) -> Pair:
        """Returns a register [width, token] after a layer, and what a probe reads of it there."""
        prompt, runner, trace = self._on(x, y)
        register, step = self._register(name, prompt.k), self._step(layer)
        tokens = by_role(runner.tokens, self.model.layout)[self.role(name)]
        own = at_tokens(trace.after(step), register, tokens)[:, 0]
        resid = runner.streams(prompt, [token.position for token in tokens])[layer][:, 0]
        read = self._probes(prompt.k)[name, layer]
        return Pair(own.T, read(resid).T, [token.name for token in tokens])

    def _fit_probes(self, k: int) -> dict[tuple[str, int], Affine]:
        runner = self._runner(k)
        prompts, roles = (
            runner.prompts("stepping", N_FOR_STATE),
            by_role(runner.tokens, self.model.layout),
        )
        trace = Trace(self.program(k), runner.masked(prompts))
        streams, probes = runner.streams(prompts, range(len(runner.tokens))), {}
        for (name, register), layer in product(self.registers(k).items(), self.layers):
            tokens = roles[self.role(name)]
            resid = streams[layer][[token.position for token in tokens]]
            truth = at_tokens(trace.after(self._step(layer)), register, tokens)
            probes[name, layer] = Ridge().add(resid.flatten(0, 1), truth.flatten(0, 1)).solve()
        return probes

    def scores(self, x: Array, y: Array, head: str) -> Pair:
        """Returns the scores [point, example] of a head's layer in the program, and the head's
        own. Each row is less its mean, which a softmax ignores, and is NaN where i cannot see j."""
        prompt, runner, trace = self._on(x, y)
        compared = specs.HEADS.or_empty(self.tables)
        if (own := compared[compared["site"] == head]).empty:
            raise unknown("head", head, compared["site"].unique())
        best, program = own.loc[own["correlation"].abs().idxmax()], trace.program
        part = next(one for one in components(self.model) if one.name == head)
        hook, step = part.hook_of("attn_scores"), self._step(best["layer"])
        scores = self.model.run_with_cache(prompt.x, prompt.y, names_filter=hook)[1][hook]
        scores = scores[0, part.index, runner.tokens.inputs][:, sources(runner)[best["source"]]]
        before, sees = list(program.states(trace.masked))[step], trace.masked.sees[:, :-1]
        a = cast(Rule, program.families[step]).scores(trace.masked, before, program.table[step])[0]
        return Pair(_centred(a, sees), _centred(scores, sees), range(1, prompt.k + 1))

    def edit(self, x: Array, y: Array, name: str, layer: int, point: int, factor: float) -> Pair:
        """Multiplies a register of one point, counted from 0, after a layer. Returns how far the
        final answers move, after each number of examples that `columns` lists."""
        prompt, runner, trace = self._on(x, y)
        register, step = self._register(name, prompt.k), self._step(layer)
        if (register, layer) not in editable(trace):
            raise InputError(f"The program does not carry its {name} on from layer {layer}.")
        in_range("point", [point], 0, prompt.k)
        values = (
            trace.states[step][name] if register.is_per_context else trace.after(step)[register]
        )
        change = torch.zeros_like(values)
        change[:, point] = (factor - 1) * values[:, point]
        held, moves = edit(trace, register, step, change)
        answers, streams = runner.run(prompt, range(len(runner.tokens)))
        encoders = self._encoders(prompt.k)
        own = encoders.own(trace.masked)
        stream = encoders.moved((0, layer), own, streams[layer], trace.after(step), held)
        found = runner.resumed(prompt, layer, stream) - answers
        return Pair(moves[0, runner.ks], found[0], runner.ks)


def _centred(values: Float[Tensor, "point example"], sees: Tensor) -> Tensor:
    values = values.where(sees > 0, torch.nan)
    return values - values.nanmean(1, keepdim=True)
