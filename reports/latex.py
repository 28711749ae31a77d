"""A table as LaTeX, for the booktabs package."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd

from icl_lens.errors import InputError, unknown
from icl_lens.options import listed
from icl_lens.reports.names import typeset
from icl_lens.reports.wording import DOWN, NEAREST, UP, significant

NAMING = (
    *("target", "given", "head", "control", "floor", "may_be", "verdict", "metric"),
    *("predictor", "reference", "algorithm", "shift", "program", "rule", "ties"),
)
"""The columns whose cells are names of ours, which are written as the figures write them."""
_SIGNS = {"ᵀ": r"^\top", "±": r"\pm", "×": r"\times", "→": r"\to", "←": r"\leftarrow", "−": "-"}
_SIGNS |= {"≤": r"\le", "≥": r"\ge", "·": r"\cdot", "‖": r"\|", "√": r"\surd", "′": "'"}
_SIGNS |= {"≈": r"\approx", "∞": r"\infty", "ℓ": r"\ell", "ο": "o"} | {one: one for one in "<>|"}
_ESCAPES = {"\\": r"\textbackslash ", "~": r"\textasciitilde ", "^": r"\textasciicircum "}
_ESCAPES |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
_SCRIPTS = {"<super>": "^", "<sub>": "_"}


def selected(table: pd.DataFrame, rows: Mapping[str, object]) -> pd.DataFrame:
    """Returns the rows that have, in each column named, its value or one of its values."""
    whole = table
    for column, wanted in rows.items():
        if column not in whole:
            raise unknown("column", column, whole)
        keys, values = whole[column].map(_key), [_key(value) for value in listed(wanted)]
        for value in set(values) - set(keys):
            raise unknown(f"value of {column}", value, keys.unique()[:30])
        table = table[keys[table.index].isin(values)]
    if rows and table.empty:
        raise InputError(f"No row has those values of {' and '.join(rows)} together.")
    return table


def _key(value: object) -> str:
    """Returns a value as it is compared: 16, 16.0 and "16" are the same, and so are the cases."""
    text = "" if pd.isna(value) else str(value).strip().casefold()
    return text.removesuffix(".0")


def to_latex(table: pd.DataFrame, columns: Sequence[str] | None = None) -> str:
    """Numbers get three digits, with bounds rounded outward. A long table is a `longtable`."""
    for name in set(columns or ()) - set(table):
        raise unknown("column", name, table)
    table = table[list(columns)] if columns else table.dropna(axis=1, how="all")
    ways = {"low": DOWN, "high": UP, "bound": UP, "ruled_out_r2": UP}
    cells: dict[str, Callable[[object], str]] = {
        name: partial(_cell, ways.get(name) or ways.get(str(name).rpartition("_")[2], NEAREST))
        for name in table
    }
    cells |= {name: _names for name in NAMING if name in table}
    style = table.style.hide(axis="index").format(cells, na_rep="")
    style = style.format_index(lambda name: _text(str(name)), axis="columns")
    with pd.option_context("styler.render.max_elements", table.size + 1):
        text = style.to_latex(hrules=True, environment="longtable" if len(table) > 40 else None)
    return str(text)


def _text(text: str) -> str:
    """Returns text that LaTeX sets as it is, and that cannot join the line break before it."""
    code = "".join(_ESCAPES.get(one) or _letter(one) for one in re.sub(r"\s+", " ", text))
    return f"{{{code}}}" if text[:1] in ("[", "*") else code


def _letter(letter: str) -> str:
    """Writes Greek, signs and raised or lowered letters as mathematics, which pdflatex needs."""
    code = _mathematics(letter)
    return letter if code is None else f"${{}}{code}$"


def _mathematics(letter: str) -> str | None:
    if letter in _SIGNS:
        return _SIGNS[letter]
    kind, _, base = unicodedata.decomposition(letter).partition(" ")
    if kind in _SCRIPTS and " " not in base:
        plain = chr(int(base, 16))
        return f"{_SCRIPTS[kind]}{{{_mathematics(plain) or plain}}}"
    if "α" <= letter <= "ω" or letter in "ΓΔΘΛΞΠΣΦΨΩ":
        name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
        return f"\\{name if letter.islower() else name.capitalize()}"
    return None


def _names(cell: object) -> str:
    if not isinstance(cell, str):
        return _cell(NEAREST, cell)
    words = ", ".join(map(typeset, cell.split(", "))).replace("\N{ZERO WIDTH SPACE}", "")
    parts = re.split(r"(?<!\\)\$", words)  # a user's own dollar signs come with a backslash
    return "".join(
        f"${part}$" if index % 2 else _text(part.replace(r"\$", "$"))
        for index, part in enumerate(parts)
    )


def _cell(rounding: str, value: object) -> str:
    if not isinstance(value, float):
        return _text(str(value))
    digits, _, power = f"{significant(value, 3, rounding):g}".partition("e")
    return rf"${digits} \times 10^{{{int(power)}}}$" if power else f"${digits}$"
