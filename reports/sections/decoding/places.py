"""How the verdict on one place is put into words, on the page and in the explorer alike."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.analyses.decoding.decodability import PLACE
from icl_lens.analyses.decoding.ladder import RUNGS
from icl_lens.analyses.decoding.probing import LEAKS
from icl_lens.probes.floors.twins import R2_MARGIN
from icl_lens.reports.finding import HOLDS, Cell, sentences
from icl_lens.reports.names import in_prose, listing
from icl_lens.reports.wording import fixed, with_interval
from icl_lens.storage.tables import Tables

RULE = f"R² must exceed every floor by {R2_MARGIN}, and by the corrected intervals"
FLOORS = {
    "untrained": "an untrained model could reach",
    "from_xty": "the true Xᵀy alone gives",
    "own_input": "the token's own input gives",
    "layer 0": "the embedding gives",
}
LEAKING = "Do not trust these probes: something leaks."
HELD = {"pooled": "pooled over tokens", "stored": "in one token", "used": "in use"}


def score(place: Any) -> str:
    """Returns a clause on a row of `probe_verdicts`: its R², its highest floor and its verdict."""
    r2, floor = f"R² = {with_interval(place, 'r2')}", _floor(place)
    if pd.isna(place["floor"]):
        return f"{r2} has no floor to be held against"
    if place.get("single"):
        return f"{r2}, where {floor}, and {_token(place)} alone beats its floors"
    if place["found"]:
        return f"{r2} beats every floor, where {floor}"
    if place["r2"] > place["floor_r2"]:
        return f"{r2} leads its floors, but not surely by the margin that it needs, since {floor}"
    return f"{r2} does not beat its floors, since {floor}"


def one_token(place: Any) -> str:
    """Returns a sentence on the best token, if it holds the target by itself."""
    if not place["single"]:
        return ""
    ours, floor = fixed(place["single_r2"]), fixed(place["single_floor_r2"])
    return f"Alone, {_token(place)} gives {ours}, against a floor of {floor}."


def _token(place: Any) -> str:
    """In an encoder, `token` may be a role such as `examples`."""
    name = place["token"]
    return f"the token {name}" if name[-1].isdigit() else f"one token of the {name}"


def _floor(place: Any) -> str:
    return f"{FLOORS.get(place['floor'])} {fixed(place['floor_r2'])}"


def rivals(places: pd.DataFrame) -> str:
    """Returns the other targets that could account for some places, or an empty text."""
    names = {name for cell in places["may_be"].dropna() for name in cell.split(", ")}
    return listing(map(in_prose, sorted(names))) if names else ""


def held(places: pd.DataFrame, how: str = "") -> str:
    """Returns "w_OLS, in one token", for places of one target that have one `verdict`."""
    name, doubt = in_prose(places["target"].iloc[0]), rivals(places)
    words = f"{name}, {HELD[places['verdict'].iloc[0]]}{how}"
    return f"{words} (may be {doubt})" if doubt else words


def cells(places: pd.DataFrame, n_k: int, how: str = "") -> Iterator[Cell]:
    """Yields each layer's strongest verdict on a target, and its k unless all `n_k` have it."""
    for layer, rows in places.groupby("layer"):
        best = rows[rows["verdict"] == max(rows["verdict"], key=RUNGS.index)]
        ks = f", at k = {listing(sorted(set(best['k'])))}" if best["k"].nunique() < n_k else ""
        yield Cell(layer, HOLDS, held(best, how + ks), rows["target"].iloc[0])


def in_words(tables: Tables, place: Mapping[str, Any]) -> str:
    """Returns all that is said of one row of `probe_verdicts`, and of the swaps at its place."""
    said = sentences(f"{score(place)}.", one_token(place))
    if LEAKS.subjects(tables, "yes"):
        return f"{LEAKING} {said}"
    if not place["found"]:
        return f"Not found. {said}"
    own = with_verdicts(pd.DataFrame([place]))
    if place["head"] == "linear" and VERDICTS.name in tables:
        own = VERDICTS.of(tables).merge(own[PLACE])
    return f"It holds {held(own)}. {said}"


def with_verdicts(places: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `probe_verdicts` that were found, with the rung that each has reached."""
    found = places[places["found"]]
    return found.assign(verdict=found["single"].map({True: "stored", False: "pooled"}))
