"""Tidy tables: what each one holds, and its form as a CSV file."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from icl_lens.config import read_text
from icl_lens.errors import InputError
from icl_lens.storage.columns import COLUMNS, Column
from icl_lens.storage.journal import Piece, Row

Tables = Mapping[str, pd.DataFrame]

_FORMULA = re.compile(r"(?![+-]?[0-9.]+$)'*[=+\-@\t\r]")


class TableSpec:
    """One table's name, columns and keys.

    `layout` lists the columns in order. A `*` marks a key, which with the others tells rows apart.
    A `?` marks a column that older files lack. `own` defines those that `COLUMNS` does not.
    """

    takes_more_columns = False
    """Whether rows may add columns of their own, after those of `layout`."""

    def __init__(self, name: str, meaning: str, layout: str, /, **own: Column) -> None:
        self.name, self.meaning = name, meaning
        words = {word.strip("*?"): word for word in layout.split()}
        self.keys = [name for name, word in words.items() if "*" in word]
        self.required = [name for name, word in words.items() if "?" not in word]
        interval = Column("number", "")
        self.columns = {
            name: interval if name.endswith(("_low", "_high")) else (COLUMNS | own)[name]
            for name in words
        }

    def of(self, tables: Tables) -> pd.DataFrame:
        return tables[self.name]

    def or_empty(self, tables: Tables) -> pd.DataFrame:
        """Returns this table, or its columns with no rows if the run did not write it."""
        return tables[self.name] if self.name in tables else self.make(pd.DataFrame())

    def piece(self, rows: Iterable[Row] | pd.DataFrame) -> Piece:
        records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)
        return Piece({self.name: records})

    def make(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Returns new rows in this table's order of columns and types. Absent columns are blank."""
        unknown = [name for name in rows if name not in self.columns]
        if unknown and not self.takes_more_columns:
            raise ValueError(f"The table {self.name} has no column {sorted(unknown)}.")
        table = self._typed(rows.reindex(columns=[*self.columns, *unknown]))
        if table.duplicated(self.keys).any():
            raise ValueError(f"Rows of the table {self.name} repeat their keys, {self.keys}.")
        return table

    def checked(self, table: pd.DataFrame, source: object) -> pd.DataFrame:
        """Returns a user's or a stored table with this table's types, and any columns it gained."""
        if missing := [name for name in self.required if name not in table]:
            raise InputError(f"{source} lacks the column '{missing[0]}'.")
        try:
            return self._typed(table.reindex(columns=list(dict.fromkeys([*table, *self.columns]))))
        except (TypeError, ValueError) as error:
            raise InputError(f"{source} is damaged: {error}") from None

    def _typed(self, table: pd.DataFrame) -> pd.DataFrame:
        types = {"whole": "int64", "whole or blank": "Int64", "number": "float64", "flag": "bool"}
        types["flag or blank"] = "boolean"
        typed = dict(table.items())
        for name, column in self.columns.items():
            given, wanted = typed[name], types.get(column.kind, "str")
            if given.dtype.name == wanted:
                continue
            if column.kind == "flag" and not given.isin([True, False]).all():
                raise ValueError(f"the column '{name}' must hold True or False.")
            values = given.astype(wanted)
            # pandas 2 makes a blank text "nan".
            typed[name] = values.where(given.notna()) if values.dtype == object else values
        return pd.DataFrame(typed)


def assemble(
    model: str, pieces: Iterable[Piece], specs: Iterable[TableSpec]
) -> dict[str, pd.DataFrame]:
    """Returns the pieces' rows as tables. Rows that name no model get `model`."""
    rows: dict[str, list[Row]] = defaultdict(list)
    by_name = {spec.name: spec for spec in specs}
    for piece in pieces:
        for name, some in piece.rows.items():
            rows[name] += [{"model": model, **row} for row in some]
    return {name: by_name[name].make(pd.DataFrame(some)) for name, some in rows.items() if some}


def to_csv(table: pd.DataFrame) -> str:
    """Returns the file's text. Text that a spreadsheet would run gets an apostrophe before it."""

    def quoted(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    safe = {name: table[name].map(quoted) for name in table.select_dtypes(["object", "string"])}
    return str(table.assign(**safe).to_csv(index=False, lineterminator="\n"))


def _text_and_separator(path: Path) -> tuple[str, str]:
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    text = read_text(path)
    return text, max(",;\t", key=text.partition("\n")[0].count)


def last_row_is_short(path: Path) -> bool:
    text, separator = _text_and_separator(path)
    rows = [row for row in csv.reader(io.StringIO(text), delimiter=separator) if row]
    return len(rows[-1]) < len(rows[0])


def from_csv(path: Path, spec: TableSpec | None = None) -> pd.DataFrame:
    """Reads what `to_csv` wrote, or a spreadsheet made of that, and checks it against `spec`."""

    def unquoted(text: str) -> str:
        return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text

    texts = [n for n, c in (spec.columns if spec else COLUMNS).items() if c.kind == "text"]
    text, separator = _text_and_separator(path)
    has_commas = separator != "," and re.search(rf"{separator}-?[0-9]+,[0-9]", text)
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            decimal="," if has_commas else ".",
            dtype=dict.fromkeys(texts, str),
            keep_default_na=False,
            na_values=[""],
        )
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    table = table.dropna(how="all").reset_index(drop=True)
    plain = {name: table[name].map(unquoted, na_action="ignore") for name in texts if name in table}
    return spec.checked(table.assign(**plain), path) if spec else table.assign(**plain)
