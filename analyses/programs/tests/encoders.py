"""Encoders: maps from a program's state to the model's stream at one layer.

An encoder is linear in the state and in the layer's last step. It adds a fixed function of the
token's own input, which knows nothing of the context. The program `none` has only that function.
"""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.tests.traces import (
    Held,
    Trace,
    at_tokens,
    by_role,
    for_each_point,
    own_input,
)
from icl_lens.probes.fit.ridge import Affine, Ridge
from icl_lens.progress import track
from icl_lens.seeds import seeded
from icl_lens.threads import most_workers, side_by_side

PROMPTS_PER_WAVE, MOST_WAVES = 50, 128
"""Besides the own input itself, an encoder reads sines of it: as many as its sample can fit."""
Tokens = Float[Tensor, "position batch width"]
Site = tuple[int | None, int]
"""A program's index, or None for the program `none`, and a layer."""


class Encoders:
    """An encoder for each of some programs at each of its layers, and for `none` at all layers.

    In a causal model each position has its own, since the positions see different contexts. In an
    encoder, the tokens of a role share one, apart from their means.
    """

    def __init__(self, runner: ModelRunner, programs: Sequence[Program], n_prompts: int) -> None:
        self.runner, self.is_pooled = runner, not runner.is_causal
        roles = by_role(runner.tokens, runner.model.layout).values()
        groups = roles if self.is_pooled else [runner.tokens.tokens]
        self.groups = [[token.position for token in group] for group in groups]
        prompts, every = runner.prompts("encoders", n_prompts), list(range(len(runner.tokens)))
        masked = runner.masked(prompts)
        inputs = own_input(masked, runner.tokens, runner.tokens.tokens)
        sizes = inputs.square().mean((0, 1)).sqrt()[:, None] * inputs.shape[-1] ** 0.5 + 1e-20
        draws = torch.randn(len(sizes) + 1, MOST_WAVES, generator=seeded(runner.seed, "waves"))
        self.waves = Affine(1.5 * draws[1:].to(sizes) / sizes, torch.pi * draws[0].to(sizes))
        shares = (len(group) if self.is_pooled else 1 for group in self.groups)
        self.n_waves = [min(MOST_WAVES, n * n_prompts // PROMPTS_PER_WAVE) for n in shares]

        layers = programs[0].layers
        self.sites: list[Site] = [(None, layer) for layer in range(1, runner.model.n_layers + 1)]
        self.sites += [(i, layer) for i in range(len(programs)) for layer in layers if layer]
        fits = {site: [Ridge() for _ in self.groups] for site in self.sites}
        n_workers = most_workers(runner.model.device)

        def add(site: Site, traces: list[Trace], own: Tokens, streams: Tensor) -> None:
            i, layer = site
            held = {} if i is None else traces[i].after(layers.index(layer))
            stream = streams[layer] - self.means[layer]
            for fit, x, group in zip(
                fits[site], self._features(own, held), self.groups, strict=True
            ):
                fit.add(x, self._arranged(stream, group))

        for rows in track(runner.groups(n_prompts), "Fitting encoders"):
            parts = runner.in_passes(lambda piece: runner.run(piece, every)[1], prompts[rows])
            streams = torch.cat(parts, dim=2)
            if rows.start == 0:
                self.means = _position_means(streams, self.groups)
            masked = runner.masked(prompts[rows])
            own, traces = self.own(masked), [Trace(program, masked) for program in programs]
            side_by_side((partial(add, site, traces, own, streams) for site in fits), n_workers)

        def solve(site: Site) -> list[Affine]:
            return [fit.solve() for fit in fits.pop(site)]

        solved = side_by_side((partial(solve, site) for site in self.sites), n_workers)
        self.maps = dict(zip(self.sites, solved, strict=True))

    def own(self, masked: MaskedPrompts) -> Tokens:
        """Returns each token's own input, and then the sines of it."""
        inputs = own_input(masked, self.runner.tokens, self.runner.tokens.tokens)
        return torch.cat([inputs, self.waves(inputs)[..., : max(self.n_waves)].sin()], dim=-1)

    def encoded(self, site: Site, own: Tokens, held: Held) -> Tokens:
        """Returns the stream that stands for the registers `held`."""
        stream = self.means[site[1]].repeat(1, own.shape[1], 1)
        for one, x, group in zip(
            self.maps[site], self._features(own, held), self.groups, strict=True
        ):
            stream[group] += one(x).view(len(group), *stream.shape[1:])
        return stream

    def moved(
        self, site: Site, own: Tokens, stream: Tokens, before: Held, after: Held
    ) -> Float[Tensor, "batch position d_model"]:
        """Returns a model's `stream`, changed as its encoding is when the registers change."""
        changed = stream + self.encoded(site, own, after) - self.encoded(site, own, before)
        return changed.transpose(0, 1).contiguous()

    def _features(self, own: Tokens, held: Held) -> list[Tensor]:
        every, n_plain = self.runner.tokens, own.shape[-1] - max(self.n_waves)
        points = for_each_point(every, every.tokens)
        state = [at_tokens(held, register, tokens) for tokens in points for register in held]
        whole = torch.cat([*state, own], dim=-1)
        widths = (whole.shape[-1] - own.shape[-1] + n_plain + n for n in self.n_waves)
        return [self._arranged(whole[..., :w], g) for w, g in zip(widths, self.groups, strict=True)]

    def _arranged(self, values: Tokens, group: list[int]) -> Tensor:
        return values[group].flatten(0, 1) if self.is_pooled else values


def _position_means(
    streams: Float[Tensor, "layer position batch d_model"], groups: Sequence[list[int]]
) -> Float[Tensor, "layer position 1 d_model"]:
    """Returns what a position adds to its group's mean, shrunk to 0 as far as it may be noise."""
    means = streams.mean(2, keepdim=True)
    for group in groups:
        own = means[:, group] - means[:, group].mean(1, keepdim=True)
        noise = streams[:, group].var(2, keepdim=True).mean((1, 3), keepdim=True) / streams.shape[2]
        trust = 1 - noise / (own.square().mean((1, 3), keepdim=True) + 1e-30)
        means[:, group] = own * trust.clamp(min=0)
    return means
