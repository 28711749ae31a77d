"""Is a program's state in the stream? The third test of a program.

One linear read-out serves all tokens of a role. What a token's own x and y explain is first removed
from both the stream and the state, so a u that is still nearly x is not found just because x is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import ANSWER, Program, Register
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import share
from icl_lens.analyses.programs.tests.traces import Trace, at_tokens, by_role, own_input
from icl_lens.models.interface import Model
from icl_lens.probes.fit.ridge import Ridge
from icl_lens.probes.floors.twins import ceiling
from icl_lens.stats.estimate import Estimate
from icl_lens.tasks.tokens import Token

TOKENS_PER_ROLE = 4
UNCHANGED = 1e-4
"""A register is not tested where the token's own input explains all but this share of it."""


@dataclass(frozen=True)
class Decoded:
    """How well one register, or the answer, is decoded from the tokens of one role."""

    register: Register
    role: str
    layers: list[int]
    r2: Estimate
    """For each of `layers`."""
    untrained: Estimate
    """The same for the untrained twin that does best."""
    above_floor: Estimate
    """The R² less the twins' ceiling, paired over prompts."""

    @property
    def mean_above_floor(self) -> Estimate:
        return self.above_floor.apply(lambda by_layer: by_layer.mean(-1))


class StateTest:
    """Keeps the streams of a model and of its twins at a few tokens, to decode states from them."""

    def __init__(self, runner: ModelRunner, twins: Sequence[Model], n_prompts: int) -> None:
        self.n_fit = 2 * n_prompts // 3
        prompts = runner.prompts("decode", n_prompts, n_prompts - self.n_fit)
        self.masked, self.tokens, self.roles = runner.masked(prompts), list[Token](), {}
        for name, tokens in by_role(runner.tokens, runner.model.layout).items():
            # The later half of the context, where the program has had examples to work on.
            late = [token for token in tokens if 2 * token.n_labels >= runner.ks[-1]]
            some = late[:: -max(1, len(late) // TOKENS_PER_ROLE)][:TOKENS_PER_ROLE]
            self.roles[name] = slice(len(self.tokens), len(self.tokens) + len(some))
            self.tokens += some
        self.inputs, self.streams = own_input(self.masked, runner.tokens, self.tokens), []
        positions = [token.position for token in self.tokens]
        for model in (runner.model, *twins):
            layers = replace(runner, model=model).streams(prompts, positions)
            self.streams.append([self._less_own_input(one.nan_to_num(0, 0, 0)) for one in layers])

    def _less_own_input(self, values: Float[Tensor, "token batch width"]) -> Tensor:
        known = Ridge().add(self.inputs[:, : self.n_fit], values[:, : self.n_fit]).solve()
        return values - known(self.inputs)

    def __call__(self, program: Program) -> Iterator[Decoded]:
        """Decodes each register that `program` changes, and its answer, at each role."""
        trace = Trace(program, self.masked)
        for register in (*program.registers, ANSWER):
            targets = {}
            for step, layer in enumerate(program.layers[: -1 if register.acts_later else None]):
                values = at_tokens(trace.after(step), register, self.tokens)
                rest = self._less_own_input(values)
                if rest.square().mean() > UNCHANGED * values.square().mean():
                    targets[layer] = rest
            for name, where in self.roles.items() if targets else ():
                own, *twins = (self._r2(streams, targets, where) for streams in self.streams)
                nothing = own.apply(torch.zeros_like)
                best = max(twins, key=lambda r2: float(r2.value.mean()), default=nothing)
                means = [max(0, float(r2.value.mean())) for r2 in twins or [nothing]]
                headroom = ceiling(means, len(self.roles)) - max(means)
                lead = own.apply(lambda r2, twin: r2 - twin.clamp(min=0), best)
                lead = lead.apply(partial(torch.sub, other=headroom))
                yield Decoded(register, name, list(targets), own, best, lead)

    def _r2(self, streams: Sequence[Tensor], targets: dict[int, Tensor], where: slice) -> Estimate:
        stream = torch.stack([streams[layer][where] for layer in targets]).transpose(1, 2)
        target = torch.stack([values[where] for values in targets.values()]).transpose(1, 2)
        n = self.n_fit
        decoder = Ridge().add(stream[:, :n].flatten(1, 2), target[:, :n].flatten(1, 2)).solve()
        truth = target[:, n:].flatten(2)
        miss = decoder(stream[:, n:].flatten(1, 2)).view_as(truth) - truth
        return share(miss, truth).apply(lambda left: (1 - left).nan_to_num(0, 0, 0))
