"""How any swap is quoted and drawn, beside all of its controls."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from icl_lens.analyses.causal.controls import SwapTable
from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.reports.canvas import band
from icl_lens.reports.finding import SURE, Cell, Rows
from icl_lens.reports.names import INK, colour, in_prose, listing
from icl_lens.reports.sections.decoding import places
from icl_lens.reports.wording import UP, fixed


def controls_of(row: Any, table: SwapTable) -> str:
    """Returns "the controls give 0.01 for random directions and …" for one swap."""
    share, parts = row.get("matched_variance", 1), []
    for one in table.controls:
        is_short = one.name == "matched" and share < 1
        words = f"directions with {share:.0%} of its variance" if is_short else one.words
        if pd.notna(effect := row[f"{one.name}_effect"]):
            parts.append(f"{fixed(effect)} for {words}")
    return f"the controls give {listing(parts)}"


def why_untestable(swaps: pd.DataFrame) -> str:
    """Returns a sentence on swaps that tested nothing."""
    if (swaps := swaps.dropna(subset="effect")).empty:
        return "The model's answer ignores what the donors change, so a swap has nothing to carry."
    return (
        "Even the donor's whole stream at those tokens moves the answer by at most "
        f"{fixed(swaps['whole_move'].max(), UP)} of the distance that a swap should, so a swap "
        "that fails there shows nothing."
    )


def cells_of_use(rows: Rows, target: str) -> Iterator[Cell]:
    """Yields what the table of layers says wherever a target's verdict is `used`."""
    own = VERDICTS.or_empty(rows.tables)[lambda table: table["target"] == target]
    used = rows.take(VERDICTS, own[own["verdict"] == "used"])
    for cell in places.cells(used, own["k"].nunique()):
        yield cell
        yield Cell(cell.layer, SURE, f"Swapping {in_prose(target)} beats every control", target)


def draw(ax: Axes, rows: pd.DataFrame, table: SwapTable, name: str, ink: str) -> None:
    """Draws swaps by layer, with their controls dashed and the whole stream dotted."""
    band(ax, rows, "layer", "effect", ink, name)
    lines = {one.name: (one.words, colour(one.name), "--") for one in table.controls}
    for prefix, (words, ink, dash) in (lines | {"whole": ("the whole stream", INK, ":")}).items():
        if rows[f"{prefix}_effect"].notna().any():
            style = {"linestyle": dash, "marker": "_" * (len(rows) == 1), "linewidth": 0.9}
            band(ax, rows, "layer", f"{prefix}_effect", ink, words, f"{prefix}_", **style)


def full_range(ax: Axes) -> None:
    """Makes the axis run from no transfer to all of it, so that a small T looks small."""
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, -0.05), max(high, 1.05))
