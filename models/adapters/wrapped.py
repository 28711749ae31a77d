"""Any torch module as a model: its named submodules' outputs become hook points."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from icl_lens.errors import InputError
from icl_lens.models.adapters import short_contexts, soundness
from icl_lens.models.adapters.attention import Asked
from icl_lens.models.adapters.calling import Calling, Read
from icl_lens.models.adapters.heads import Attention, Place, components_of, find_attention
from icl_lens.models.adapters.net import Net
from icl_lens.models.adapters.outputs import described
from icl_lens.models.adapters.randomness import from_seed, used_by
from icl_lens.models.adapters.shells import core
from icl_lens.models.adapters.survey import IN_PARTS, Survey, stream_lengths, survey
from icl_lens.models.adapters.twins import redraw_zeros, reinitialised
from icl_lens.models.decoder.blocks import is_watched
from icl_lens.models.decoder.restarts import QUERIES_PER_PASS
from icl_lens.models.heads import Heads
from icl_lens.models.hooks import Hook, classic_hooks
from icl_lens.models.inputs import TRIAL_POINTS, chunks
from icl_lens.models.interface import Model, digest_of_outputs
from icl_lens.seeds import seeded, whole
from icl_lens.storage.journal import digest
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.task import Task
from icl_lens.torch_state import creating, torch_defaults, users_dtype
from icl_lens.user_code import blaming

Factory = Callable[[int], nn.Module]
"""Builds a fresh net from a seed."""
POINTS_FOR_HEADS = 12


class Wrapped(Model):
    """Its layers have the classic hook names. The user's module keeps no hook of ours.

    A net in half precision runs in it, but is given, read and patched in float32.
    """

    def __init__(
        self,
        net: nn.Module,
        layers: Sequence[str],
        name: str,
        task: Task,
        layout: Layout,
        n_points: int,
        factory: Factory | None = None,
        twin_of: "Wrapped | None" = None,
        read: Read | None = None,
    ) -> None:
        """With `twin_of`, what was found out about that model is reused, and not checked."""
        super().__init__(name, task, layout, n_points)
        self.net, self.layers, self._factory = core(net), list(layers), factory
        read = twin_of._calling.read if twin_of else read
        self._calling: Calling = Calling.of(self.net, layout, read)
        self._default: torch.dtype = twin_of._default if twin_of else users_dtype()
        self._generators: list[str] = twin_of._generators if twin_of else []
        """The libraries whose global random generator it seeds or draws from."""
        like = self._net.like
        if like.dtype != self._default:
            self._default = torch.float32
        self._shortest: int = twin_of._shortest if twin_of else 0
        """The fewest examples that it answers from, which unlike `fewest_examples` may be 0."""
        self._examined = n_points if twin_of else min(n_points, TRIAL_POINTS)
        """The longest prompt that the net is checked for. A longer one is checked before use."""
        with torch_defaults(), torch.no_grad(), from_seed(0, "wrap"):
            outward = torch.promote_types(like.dtype, torch.float32)
            self._like = torch.zeros(0, dtype=outward, device=like.device)
            self._survey: Survey = twin_of._survey if twin_of else self._surveyed()
            widths = {call.d_model for call in self._survey.calls}
            cells = {call.cells for call in self._survey.calls}
            self.d_model, self.has_one_width = max(widths), len(widths) == 1
            if len(cells) == 1 and (shape := cells.pop()) and shape[0] >= self.n_dims:
                self.d_cell = shape[1]
            self.add_layer_hooks(classic_hooks(len(self._survey.calls) - 1))
            self._attention: dict[Place, Attention] = twin_of._attention if twin_of else {}
            self._shares_context: bool = twin_of._shares_context if twin_of else False
            self.has_distribution = self._survey.has_distribution
            if twin_of is None:
                self._examine()
                self._find_heads()
            names = (name for one in self._attention.values() for name in one.hooks)
            self.hook_heads = self.add_hook_points(names)
        self.fewest_examples = max(1, self._shortest)

    @property
    def _net(self) -> Net:
        return Net(self.net, self.name, self._default, self._calling, bool(self._generators))

    def _example(self, n: int = TRIAL_POINTS) -> tuple[Tensor, Tensor]:
        """Returns prompts of at most n points, in a number that cannot be taken for a length."""
        n = min(n, self.n_points)
        shape = (5 if 3 in stream_lengths(self.layout, n, n) else 3, n)
        generator = seeded(0, "wrap")
        x = self.task.draw_x(*shape, generator)
        return x.to(self._like), torch.randn(shape, generator=generator).to(self._like)

    def _surveyed(self, is_twin: bool = False) -> Survey:
        return survey(self._net, self.layers, *self._example(), self.n_points, is_twin)

    def _find_generators(self, x: Tensor, y: Tensor) -> None:
        found = used_by(partial(replace(self._net, is_random=False).run, x, y, {}))
        self._generators = list(dict.fromkeys([*self._generators, *found]))

    def _bare(self) -> "Wrapped":
        """Returns the same net with no hooks attached, whose passes are not examined."""
        setup = (self.name, self.task, self.layout, self.n_points)
        return Wrapped(self.net, self.layers, *setup, twin_of=self)

    def _trial(self, x: Tensor, y: Tensor) -> soundness.Trial:
        return soundness.Trial(self._bare(), x, y, soundness.tolerance(self._survey.calls))

    def _examine(self) -> None:
        """Refuses an unsound net, sums a stream that comes in parts, and notes weak layers."""
        x, y = self._example()
        self._find_generators(x, y)
        self._shortest, fault = short_contexts.shortest_context(self._bare(), x, y)
        trial, calls = self._trial(x, y), self._survey.calls
        trial.check(self._shortest, self._generators)
        unread, parts, summed = [], [], []
        for layer, call in enumerate(calls):
            is_read, reached = trial.reach(layer)
            again = [i for i in range(layer + 1, len(calls)) if calls[i].name == call.name]
            if not is_read:
                unread.append(call.name)
            elif again and not reached[again[0]]:
                raise InputError(
                    f"'{call.name}' runs several times, and one run does not lead to the next, so "
                    f"they are not layers in depth. {IN_PARTS}"
                )
            elif not trial.is_whole(layer):
                before = self._survey
                joined = (*before.calls[:layer], call.summed(), *before.calls[layer + 1 :])
                self._survey = replace(before, calls=joined)
                if call.rivals and self._trial(x, y).is_whole(layer):
                    summed.append(call.name)
                else:
                    self._survey = before
                    parts.append(call.name)
        gapped = [call.name for call in calls if call.outlet.has_gaps]
        self.notes += soundness.layer_notes(unread, parts, summed, gapped)
        if (k := self._shortest) > 1:
            needs = f"{self.name} needs at least {k} examples, so analyses start at k = {k}."
            self.notes.append(f"{needs} At k = {k - 1}: {fault}")
        if self.has_distribution:
            prompts = self.task.sample(len(y), y.shape[1], seeded(0, "wrap"))
            self.forecast(prompts.x, prompts.y)
        if not (self.layout.is_causal or self._calling.takes_matrix):
            self._shares_context = soundness.shares_context(self, self._at_once, x, y)
        if self._calling.takes_matrix and soundness.is_negated(self, x.shape[1]):
            self.notes.append(
                f"The answers of {self.name} have the opposite sign to the labels. A matrix is "
                "read as minus its last entry, unless `read=` says otherwise."
            )

    def _find_heads(self) -> None:
        """Finds the attention between tokens, and keeps it if hooking it changes no answer."""

        def overhear(x: Tensor, y: Tensor, hooks: Sequence[Hook]) -> dict[Place, Asked]:
            heard: dict[Place, Asked] = {}
            with suppress(InputError), self.hooks(fwd_hooks=list(hooks)):
                self._output(x, y, lambda place, asked: heard.setdefault(place, asked).output())
            return heard

        x, y = self._example(
            POINTS_FOR_HEADS if self._shortest < POINTS_FOR_HEADS - 2 else TRIAL_POINTS
        )
        self._attention, n_others = find_attention(overhear, self.layer_hooks, self.layout, x, y)
        if self._attention:
            bare, rounding = self._bare(), soundness.tolerance(self._survey.calls)
            if not soundness.agree(bare(x, y), bare.run_with_cache(x, y)[0], rounding):
                self._attention, n_others = {}, n_others + len(self._attention)
        self.attention_left_out = n_others

    @property
    def heads(self) -> Heads | None:
        return Heads(self, components_of(self._attention)) if self._attention else None

    @torch_defaults()
    @torch.no_grad()
    def _examine_longer(self, n: int) -> None:
        """Checks the net on n points, since it may subsample a long context or lose its mask.

        The next examination waits for a prompt that is a quarter longer, or is the longest.
        """
        x, y = self._example(n)
        self._find_generators(x, y)
        self._trial(x, y).check(self._shortest, self._generators)
        self._examined = max(n, min(n + n // 4, self.n_points - 1))

    def compute(self, x: Tensor, y: Tensor) -> Tensor:
        """Runs the net. An encoder that cannot answer without examples is taken to answer 0."""
        if x.shape[1] > self._examined:
            self._examine_longer(x.shape[1])
        if self.layout.is_causal or x.shape[1] > 1:
            return self._compute(x, y)
        try:
            return self._compute(x, y).nan_to_num(0, 0, 0)
        except InputError:
            return torch.zeros_like(y)

    def distribution(self, x: Tensor, y: Tensor) -> Any:
        if not self.has_distribution:
            super().distribution(x, y)
        if x.shape[1] > self._examined:
            self._examine_longer(x.shape[1])
        return self._survey.answer.distribution(self._output(x, y))

    @property
    def shares_context(self) -> bool:
        return self._shares_context

    def answer(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        k = x.shape[1]
        if (
            not self._shares_context
            or self.has_hooks()
            or not self.fewest_examples <= k < self._examined
        ):
            return super().answer(x, y, queries)

        def of_group(group: Tensor) -> Tensor:
            passes = chunks(len(x), k + group.shape[1])
            return torch.cat([self._at_once(x[rows], y[rows], group[rows]) for rows in passes])

        return torch.cat([of_group(one) for one in queries.split(QUERIES_PER_PASS, dim=1)], dim=1)

    def _at_once(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        output = self._net.run(torch.cat([x, queries], dim=1), y, {})
        return self._answers(output, queries[..., 0], f"[batch, queries] = {[*queries.shape[:2]]}")

    def _compute(self, x: Tensor, y: Tensor) -> Tensor:
        asked = y if self.layout.is_causal else y[:, -1:]
        return self._answers(self._output(x, y), asked, self._calling.wanted(y))

    def _answers(self, output: Any, asked: Tensor, wanted: str) -> Tensor:
        answers = self._survey.answer.of(output)
        if answers is None or answers.squeeze().shape != asked.squeeze().shape:
            got = type(output).__name__ if answers is None else list(answers.shape)
            raise InputError(f"{self.name} must return {wanted}, got {got}.")
        return answers.reshape(asked.shape).to(self.dtype, copy=True)

    def _output(
        self, x: Tensor, y: Tensor, attend: Callable[[Place, Asked], Tensor] | None = None
    ) -> Any:
        """Runs the net through its hook points. `attend` stands in for its blocks' attention."""
        layers = zip(self._survey.calls, self.hook_layers, strict=True)
        lengths = stream_lengths(self.layout, x.shape[1], self.n_points)
        n_calls: list[int] = []  # of attention, after each layer so far

        def listen(asked: Asked) -> Tensor:
            if not 0 < len(n_calls) <= self.n_layers:
                return asked.output()
            place = len(n_calls) - 1, n_calls[-1]
            n_calls[-1] += 1
            if attend:
                return attend(place, asked)
            known = self._attention.get(place)
            return (
                known.hooked(asked, self.hook_dict, len(x), lengths[0]) if known else asked.output()
            )

        def tap(name: str, output: Any) -> Any:
            n_calls.append(0)
            call, point = next(layers, (None, None))
            if call is None or point is None or call.name != name:
                raise InputError(f"'{name}' runs more often on some prompts than on others.")
            if not call.outlet.holds(output, len(x), lengths):
                raise InputError(
                    f"On {len(x)} prompts of {lengths[0]} positions in the {self.layout} layout, "
                    f"'{name}' outputs {described(output)}. {IN_PARTS}"
                )
            return call.outlet.edit(output, self.dtype, self.d_model, point)

        modules = self._net.submodules()
        taps = {modules[call.name]: partial(tap, call.name) for call in self._survey.calls}
        is_heard = attend or (self._attention and is_watched(*self.hook_heads))
        output = self._net.run(x, y, taps, listen if is_heard else None)
        for call, _ in layers:
            raise InputError(f"'{call.name}' runs less often on some prompts than on others.")
        return output

    def identity(self) -> str:
        """Hashes the net's outputs too, because its code can change while its weights do not."""
        twin = self.untrained(0).fingerprint() if self._factory else ""
        spread = vars(self.forecast(*self._example())).values() if self.has_distribution else ()
        return digest(super().identity(), self.layers, digest_of_outputs(self), twin, *spread)

    @torch_defaults()
    def untrained(self, seed: int) -> Self:
        """Returns a net from the user's factory, or else a copy that is initialised afresh."""
        if self._factory is not None:
            return self._twin(partial(self._factory, whole(seed)), seed)
        twin = self._twin(partial(reinitialised, self.net), seed)
        if twin.predict(*self._example())[:, self._shortest :].isfinite().all():
            return twin
        return self._twin(partial(reinitialised, self.net, small=True), seed)

    def _twin(self, build: Callable[[], nn.Module], seed: int) -> Self:
        advice = "`untrained=` takes a function that builds a fresh net like it from a seed."
        culprit = f"Building an untrained {self.name} (see `untrained=` of wrap)"
        with from_seed(seed, "weights"), creating(self._default), blaming(culprit):
            net = build()
        if not isinstance(net, nn.Module):
            raise InputError(f"The twin of {self.name} is a {type(net).__name__}. {advice}")
        theirs = replace(self._net, module=net)
        if missing := {call.name for call in self._survey.calls} - set(theirs.submodules()):
            raise InputError(f"The twin of {self.name} lacks '{min(missing)}'. {advice}")
        shared = InputError(f"The twin of {self.name} uses the trained net's own parts. {advice}")
        if set(net.parameters()) & set(self.net.parameters()):
            raise shared
        with from_seed(seed, "zeros"):
            if redrawn := redraw_zeros(net, self.net):
                note = (
                    f"Untrained, {len(redrawn)} matrices of {self.name} are zero, such as "
                    f"'{redrawn[0]}'. Its twins draw them as their neighbours are drawn."
                )
                self.notes += [] if note in self.notes else [note]
        like = self._net.like
        is_alike = theirs.like.dtype == like.dtype
        net.to(device=self.device, dtype=None if is_alike else like.dtype)
        name = f"{self.name} (untrained)"
        setup = (name, self.task, self.layout, self.n_points)
        twin = type(self)(net, self.layers, *setup, self._factory, twin_of=self)

        def refuse(output: Any) -> None:  # a copied lambda still calls the original's modules
            raise shared

        weighted = (m for m in self.net.modules() if next(m.parameters(), None) is not None)
        with torch.no_grad():
            twin._find_generators(*self._example())
            twin._net.run(*self._example(), dict.fromkeys(weighted, refuse))
        for ours, its in zip(self._survey.calls, twin._surveyed(is_twin=True).calls, strict=False):
            if its.d_model != ours.d_model:
                raise InputError(f"The twin of {self.name} has d_model = {its.d_model}. {advice}")
        return twin
