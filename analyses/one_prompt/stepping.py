"""An extracted program beside its model, on one prompt, one layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, cast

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
    """Compares a stored program with its model, one prompt at a time. Lenses, probes and
    encoders are fitted once, on demand."""

    def __init__(self, model: Model, tables: Tables, ks: Sequence[int]) -> None:
        self.ks = ks
        """The values of k that the program was fitted at."""
        self.model, self.tables, self.rows = model, tables, specs.PROGRAMS.of_chosen(tables)
        self.layers: list[int] = self.rows["layer"].tolist()
        compared = specs.HEADS.or_empty(tables).sort_values("correlation", key=abs)
        parts = {one.name: one for one in components(model)}
        self.heads = {row.site: (parts[row.site], row.source) for row in compared.itertuples()}
        """Each head that was compared, with the tokens at which its scores match best."""
        self.role = lru_cache(self._best_role)
        self.program = lru_cache(4)(self._stored_program)
        self.lenses = lru_cache(4)(lambda k: AnswerLenses.fit(self._runner(k), N_FOR_LENSES))
        self.probes = lru_cache(4)(self._fit_probes)
        self.encoders = lru_cache(2)(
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

    def on(self, x: Array, y: Array) -> "Stepped":
        """Runs the model and the program on one prompt: x [1, n, d] and y [1, n]."""
        x, y = self.model.checked(x, with_last_label(self.model, y))
        if len(x) != 1:
            raise InputError(f"A program is stepped through on one prompt, and x has {len(x)}.")
        if unfitted := self.obstacle(k := x.shape[1] - 1, k):
            raise InputError(unfitted)
        return Stepped(self, self._runner(k), Prompts(x, y, y))

    def registers(self, k: int) -> dict[str, Register]:
        """Returns what the program keeps, by name, with its answer last."""
        return {one.name: one for one in (*self.program(k).registers, ANSWER)}

    def _best_role(self, name: str) -> str:
        """Returns the role of the tokens, other than a lone query, where a register was decoded
        best."""
        states = specs.STATES.of_chosen(self.tables)
        own = states[(states["part"] == name) & (states["token"] != "query")]
        return str(own.groupby("token")["r2"].mean().idxmax()) if len(own) else "x"

    def _fit_probes(self, k: int) -> dict[tuple[str, int], Affine]:
        runner, probes = self._runner(k), {}
        prompts = runner.prompts("stepping", N_FOR_STATE)
        trace = Trace(self.program(k), runner.masked(prompts))
        streams = runner.streams(prompts, range(len(runner.tokens)))
        for (name, register), (step, layer) in product(
            self.registers(k).items(), enumerate(self.layers)
        ):
            tokens = by_role(runner.tokens, self.model.layout)[self.role(name)]
            resid = streams[layer][[token.position for token in tokens]]
            truth = at_tokens(trace.after(step), register, tokens)
            probes[name, layer] = Ridge().add(resid.flatten(0, 1), truth.flatten(0, 1)).solve()
        return probes


class Stepped:
    """One pass of the model and of the program, from which each comparison is read."""

    def __init__(self, stepper: Stepper, runner: ModelRunner, prompt: Prompts) -> None:
        self._stepper, self._runner, self._prompt = stepper, runner, prompt
        self._trace = Trace(stepper.program(prompt.k), runner.masked(prompt))
        self._scores: dict[str, Tensor] = {}

        def keep(scores: Tensor, hook: Any) -> None:
            self._scores[hook.name] = scores.clone()

        hooks = {head.hook_of("attn_scores") for head, _ in stepper.heads.values()}
        with runner.model.hooks(fwd_hooks=[(hook, keep) for hook in hooks]):
            self._answers, self._streams = runner.run(prompt, range(len(runner.tokens)))

    def _step(self, layer: int) -> int:
        if layer not in (layers := self._stepper.layers):
            raise InputError(f"The program has layers {layers[0]} to {layers[-1]}; got {layer}.")
        return layers.index(layer)

    def _register(self, name: str) -> Register:
        if name not in (registers := self._stepper.registers(self._prompt.k)):
            raise unknown("register", name, registers)
        return registers[name]

    def answers(self, k: int) -> Pair:
        """Returns the answer after k examples at each of the program's layers, and what the lens
        reads at each of the model's."""
        runner, trace, n = self._runner, self._trace, self._prompt.k
        if k not in runner.ks or k not in self._stepper.ks:
            raise InputError(self._stepper.obstacle(n, k) or f"This prompt has {n} examples.")
        lenses = self._stepper.lenses(n).at(self._streams[:, runner.queries]).mean(0)
        own = torch.stack([trace.program.output(state["answer"]) for state in trace.states])
        ours, theirs = (trace.masked.clip(part)[:, 0] for part in (own, lenses))
        return Pair(ours[:, k], theirs[:, list(runner.ks).index(k)])

    def register(self, name: str, layer: int) -> Pair:
        """Returns a register [width, token] after a layer, and what a probe reads of it there."""
        register, held = self._register(name), self._trace.after(self._step(layer))
        tokens = by_role(self._runner.tokens, self._runner.model.layout)[self._stepper.role(name)]
        resid = self._streams[layer, [token.position for token in tokens], 0]
        read = self._stepper.probes(self._prompt.k)[name, layer](resid)
        return Pair(at_tokens(held, register, tokens)[:, 0].T, read.T, [t.name for t in tokens])

    def scores(self, head: str) -> Pair:
        """Returns the scores [point, example] of a head's layer in the program, and the head's
        own. Each row is less its mean, which a softmax ignores, and is NaN where i cannot see j."""
        if head not in self._stepper.heads:
            raise unknown("head", head, self._stepper.heads)
        (part, source), runner, trace = self._stepper.heads[head], self._runner, self._trace
        scores = self._scores[part.hook_of("attn_scores")][0, part.index, runner.tokens.inputs]
        program, step, sees = trace.program, self._step(part.layer), trace.masked.sees[:, :-1]
        before = trace.states[step - 1] if step else next(program.states(trace.masked))
        a = cast(Rule, program.families[step]).scores(trace.masked, before, program.table[step])[0]
        theirs = _centred(scores[:, sources(runner)[source]], sees)
        return Pair(_centred(a, sees), theirs, range(1, self._prompt.k + 1))

    def edit(self, name: str, layer: int, point: int, factor: float) -> Pair:
        """Multiplies a register of one point, counted from 0, after a layer. Returns how far the
        final answers move, after each number of examples that `columns` lists."""
        runner, trace, prompt = self._runner, self._trace, self._prompt
        register, step = self._register(name), self._step(layer)
        if (register, layer) not in editable(trace):
            raise InputError(f"The program does not carry its {name} on from layer {layer}.")
        in_range("point", [point], 0, prompt.k)
        before = trace.after(step)
        values = trace.states[step][name] if register.is_per_context else before[register]
        change = torch.zeros_like(values)
        change[:, point] = (factor - 1) * values[:, point]
        after, moves = edit(trace, register, step, change)
        encoders = self._stepper.encoders(prompt.k)
        own = encoders.own(trace.masked)
        stream = encoders.moved((0, layer), own, self._streams[layer], before, after)
        found = runner.resumed(prompt, layer, stream) - self._answers
        return Pair(moves[0, runner.ks], found[0], runner.ks)


def _centred(values: Float[Tensor, "point example"], sees: Tensor) -> Tensor:
    values = values.where(sees > 0, torch.nan)
    return values - values.nanmean(1, keepdim=True)
