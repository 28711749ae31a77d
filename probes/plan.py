"""Which probes to fit: the options, with their defaults filled in and checked."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from icl_lens.errors import InputError, in_range, unknown
from icl_lens.models.inputs import drawn_length
from icl_lens.models.interface import Model
from icl_lens.models.loading import load
from icl_lens.options import Options
from icl_lens.probes.budget import DEFAULT_LIMIT_GB, Budget, budget
from icl_lens.probes.fit.layer import KINDS
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.source import ActivationSource, Live
from icl_lens.probes.targets.named import target
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.target import Target
from icl_lens.tasks.tokens import TokenMap

MOST_FEATURES, WINDOW = 9000, 8
"""On trees, whose prompts are long, a stream with more numbers is pooled over its last tokens."""


@dataclass(frozen=True)
class Plan:
    source: ActivationSource
    controls: dict[str, ActivationSource]
    """Models to hold against it besides its twins, by the name of their control."""
    split: Split
    targets: list[Target]
    kinds: list[str]
    ks: list[int]
    layers: list[int]
    seed: int
    budget: Budget
    token_targets: list[Target]
    """The targets with a value for each point, which `targets` leaves out."""
    window: int | None = None
    """If set, probes read only so many tokens, the last ones."""

    @property
    def passes(self) -> list[list[int]]:
        """The values of k, grouped by the activations that serve them."""
        return [[k] for k in self.ks] if self.window else self.source.layout.passes(self.ks)

    def prompts(self) -> Prompts:
        return self.source.split_prompts(self.split, self.ks[-1])

    def tokens(self, k: int) -> TokenMap:
        """Returns the tokens that a probe reads."""
        return TokenMap(self.source.layout.token_map(k).tokens[-(self.window or 0) :])

    @classmethod
    def of(cls, source: ActivationSource, options: Options, otherwise: str | None = None) -> Self:
        """Returns the plan. `otherwise` names a target to add if all the others are per token."""
        task, n_points = source.task, source.n_points
        is_large = task.is_costly and source.d_model * n_points > MOST_FEATURES
        fewer = 8 * source.d_model if is_large and source.has_model else None
        split = source.split(fewer if options.n_prompts is None else options.n_prompts)
        named = task.default_targets if options.targets is None else dict.fromkeys(options.targets)
        causal = source.layout.is_causal
        targets = [target(name, task, n_points, options.step_size, causal) for name in named]
        names = [one.name for one in targets]
        if len(set(names)) < len(names) or not names:
            raise InputError(f"Give at least one target, each with its own name; got {names}.")
        by_token = [one for one in targets if one.scope == "token"]
        targets = [one for one in targets if one.scope != "token"]
        if otherwise and not targets:
            targets = [target(otherwise, task, n_points)]
        asked = KINDS if options.heads is None else options.heads
        kinds = list(dict.fromkeys(kind.strip().lower() for kind in asked))
        for kind in kinds or [""]:
            if kind not in KINDS:
                raise unknown("head", kind, KINDS)
        fewest, longest = source.fewest_examples, task.scoring.longest_context(n_points)
        if options.k is not None:
            ks = list(options.k)
        elif task.scoring.has_own_query:
            ks = [longest]
        else:
            halves = [n_points // 2, n_points - 1]
            usual = halves if is_large else default_ks(task.n_dims, n_points - 1, targets)
            ks = [k for k in usual if k >= fewest] or [longest]
        if source.has_model:
            ks = source.model.checked_ks(ks, longest)
            source = copy.copy(source)  # its prompts need not be drawn far beyond the largest k
            source.n_points = drawn_length(n_points, ks[-1])
        else:
            ks = in_range("k", ks, fewest, longest)
        if task.scoring.has_own_query and len(ks) > 1:
            raise InputError("This shift changes the query, so it takes one value of k.")
        layers = range(source.n_layers + 1) if options.layers is None else options.layers
        layers = in_range("layer", layers, 0, source.n_layers)
        split.check_enough(source.d_model)
        for refusal in (one.undefined[k] for one in targets for k in ks if k in one.undefined):
            raise InputError(refusal)
        window, limit = WINDOW if is_large else None, options.max_memory or DEFAULT_LIMIT_GB
        n_positions = window or source.layout.up_to_query(ks[-1])
        budget(source, split, n_positions, [], limit)  # a huge k is refused before any trial
        trial = source.prompts(4)
        widths = [one(trial, k).shape[1] for one in targets for k in ks]
        room = budget(source, split, n_positions, widths, limit)
        others = {} if options.fixed_w is None else _fixed_w(source.model, load(options.fixed_w))
        seed = options.seed
        return cls(source, others, split, targets, kinds, ks, layers, seed, room, by_token, window)

    def settings(self) -> dict[str, object]:
        return {
            "targets": [one.name for one in (*self.targets, *self.token_targets)],
            "heads": self.kinds,
            "k": self.ks,
            "layers": self.layers,
            "prompts": vars(self.split),
            **({"last_tokens": self.window} if self.window else {}),
        }


def default_ks(d: int, longest: int, targets: Sequence[Target]) -> list[int]:
    """Returns a k below, at and above d, and the longest context, less any that a target avoids."""
    ks = {d // 2, d, (d + longest) // 2, longest}
    if longest <= d:
        ks = {longest * quarter // 4 for quarter in (1, 2, 3, 4)}
    if erratic := {k for one in targets for k in one.erratic}:
        ks = ks - erratic | {max(erratic) + 1}
    return sorted(k for k in ks if 1 <= k <= longest) or [longest]


def _fixed_w(model: Model, control: Model) -> dict[str, ActivationSource]:
    for size in ("n_dims", "n_points", "n_layers", "d_model", "layout"):
        if getattr(control, size) != getattr(model, size):
            raise InputError(
                f"The fixed_w control must have {size} = {getattr(model, size)} like "
                f"{model.name}, and {control.name} has {getattr(control, size)}."
            )
    return {"fixed_w": Live(load(control, device=str(model.device)))}
