"""The controls of a swap, and the rule by which a swap passes them.

Every swap gets every entry of `CONTROLS`. Its table's columns, its verdict, its figure and its
sentence all follow from that list, so a new control is one more entry.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.probes.subspace import Subspace
from icl_lens.stats.significance import at_most, clears, standard_error
from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Row
from icl_lens.storage.tables import TableSpec

TRANSFER_MARGIN = 0.1
"""What a swap's transfer must exceed each control's by."""
TESTED, CANNOT_BE_TESTED, NOT_TESTED = "tested", "cannot be tested here", "not tested"

Stream = Float[Tensor, "batch token d_model"]
Tokens = tuple[int, tuple[int, ...]]
"""A layer, and the positions that are changed together there."""


@dataclass(frozen=True)
class Streams:
    """The tokens that are to be changed, in some receivers and in their two donors."""

    tokens: Tokens
    of_receivers: Sequence[Tensor]
    of_donors: Callable[[], Mapping[int, Tensor]]
    """Returns their layers. Donors are run only if they are read, and then only once."""
    of_unrelated: Callable[[], Mapping[int, Tensor]]
    rows: slice
    """Which of all the pairs these are."""

    @cached_property
    def own(self) -> Stream:
        return self.of_receivers[self.tokens[0]][:, self.tokens[1]]

    @cached_property
    def donor(self) -> Stream:
        return self.of_donors()[self.tokens[0]][:, self.tokens[1]]

    @cached_property
    def unrelated(self) -> Stream:
        return self.of_unrelated()[self.tokens[0]][:, self.tokens[1]]


@dataclass(frozen=True)
class Copier:
    """Copies directions into the receivers' tokens, for one swap and for its controls."""

    streams: Streams
    subspace: Subspace
    random_axes: Float[Tensor, "choice 1 d_model rank"]
    n_pairs: int

    def copy(self, source: Stream, bases: Float[Tensor, "choice token d_model rank"]) -> Stream:
        """Returns the receivers' tokens, with the values that `source` has along `bases`."""
        own, units = self.streams.own, self.subspace.units.to(source.device)
        if len(bases) == self.n_pairs:  # each pair has directions of its own
            bases = bases[self.streams.rows]
        bases = bases.to(units)[torch.arange(len(own), device=own.device) % len(bases)]
        along = torch.einsum("btd,btdr->btr", source / units - own / units, bases)
        return own + torch.einsum("btr,btdr->btd", along, bases) * units


@dataclass(frozen=True)
class Control:
    name: str
    """It begins the names of its columns, as in `random_effect`."""
    words: str
    """What a sentence or a legend calls it."""
    tokens: Callable[[Copier], Stream]
    """Returns what the receivers' tokens are replaced by."""


def _random(one: Copier) -> Stream:
    return one.copy(one.streams.donor, one.random_axes[..., : one.subspace.basis.shape[-1]])


def _matched(one: Copier) -> Stream:
    return one.copy(one.streams.donor, one.subspace.matched)


def _unrelated(one: Copier) -> Stream:
    return one.copy(one.streams.unrelated, one.subspace.basis)


CONTROLS = [
    Control("random", "random directions", _random),
    Control("matched", "directions of matched variance", _matched),
    Control("unrelated", "an unrelated donor", _unrelated),
]


class SwapTable(TableSpec):
    """A table of swaps. It gains the columns of every control that its `layout` does not list.

    `renamed` gives the name and the words that a control has in this table, where they differ.
    """

    def __init__(
        self,
        name: str,
        meaning: str,
        layout: str,
        renamed: Mapping[str, tuple[str, str]] | None = None,
        margin: float = TRANSFER_MARGIN,
        /,
        **own: Column,
    ) -> None:
        self.margin, self.controls = margin, list[Control]()
        for control in CONTROLS:
            prefix, words = (renamed or {}).get(control.name, (control.name, control.words))
            self.controls.append(replace(control, name=prefix, words=words))
        effects = {one.name: one.words for one in self.controls} | {"whole": "the whole stream"}
        for prefix, words in effects.items():
            own.setdefault(f"{prefix}_effect", Column("number", f"The effect of {words}"))
            if f"{prefix}_effect" not in layout:
                layout += f" {prefix}_effect? {prefix}_low? {prefix}_high?"
        own["whole_move"] = Column(
            "number",
            "How far the whole stream moves the answer in any direction, over how far a swap "
            "should move it. Both are root mean squares",
        )
        own["n_prompts"] = Column(
            "whole or blank",
            "The prompts, or pairs, that scored it: few, unless a verdict was open",
        )
        super().__init__(name, meaning, f"{layout} whole_move? n_prompts?", **own)
        self.rule = f"it beats every control by {margin}, and by the corrected intervals"

    def is_open(self, row: Row, z: float) -> bool:
        """Returns whether more pairs could make this swap pass, or change whether it is a test."""
        may_pass = at_most(row, "effect", z) >= self.margin
        return bool(may_pass or 1 / 2 < row["whole_move"] / TRANSFER_MARGIN < 2)

    def judged(self, swaps: pd.DataFrame, z: float) -> pd.DataFrame:
        """Returns `swaps` with the columns `passed` and `use_test`.

        If the swap leaves the answer where it was, and so does even the whole stream at the same
        tokens, then the swap tested nothing. A control that is blank, as in a folder from before
        it existed, is not held against a swap.
        """
        passed = swaps["effect"].notna()
        for control in self.controls:
            theirs = swaps[f"{control.name}_effect"]
            error = standard_error(swaps) + standard_error(swaps, f"{control.name}_")
            gap = swaps["effect"] - theirs.clip(lower=0)
            passed &= clears(gap, error, self.margin, z) | theirs.isna()
        is_still = (swaps["whole_move"] < TRANSFER_MARGIN) & (swaps["effect"] < self.margin)
        use_test = (is_still | swaps["effect"].isna()).map({True: CANNOT_BE_TESTED, False: TESTED})
        return swaps.assign(passed=passed, use_test=use_test)
