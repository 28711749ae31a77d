"""Writes tables.md from the tables' specs:  python docs/write_tables.py"""

from collections import Counter
from pathlib import Path

from icl_lens.reports import registry
from icl_lens.storage.columns import COLUMNS, Column
from icl_lens.storage.files import write_files
from icl_lens.storage.tables import TableSpec

INTRODUCTION = """\
# Tables

<!-- Written by write_tables.py. Edit the specs, not this page. -->

Each table is a CSV file with one measurement a row. **Bold** columns tell its rows apart. `NAME_[]`
stands for `NAME_low` and `NAME_high`, the ends of a 95% interval. Units are in parentheses. Text
that a spreadsheet would run as a formula is written with an apostrophe before it.
"""


def described(columns: dict[str, Column]) -> list[str]:
    lines = [f"- `{n}`: {c.meaning}{c.unit and f' ({c.unit})'}." for n, c in columns.items()]
    return ["", *lines] if lines else []


def shared(specs: list[TableSpec]) -> dict[str, Column]:
    """Returns the columns that mean the same in several tables."""
    uses = Counter(item for spec in specs for item in spec.columns.items() if item[1].meaning)
    repeated = {name: column for (name, column), n in uses.most_common()[::-1] if n > 1}
    return dict(sorted((repeated | COLUMNS).items()))


def listed(spec: TableSpec) -> str:
    names = (
        f"**`{name}`**" if name in spec.keys else f"`{name.replace('_low', '_[]')}`"
        for name in spec.columns
        if not name.endswith("_high")
    )
    return ", ".join(names)


def page() -> str:
    specs = list(registry.specs().values())
    lines = [INTRODUCTION, "## Columns that tables share", *described(common := shared(specs))]
    for spec in specs:
        own = {n: c for n, c in spec.columns.items() if c.meaning and c != common.get(n)}
        meaning = spec.meaning if spec.meaning.endswith("?") else f"{spec.meaning}."
        lines += ["", f"## `{spec.name}.csv`", "", meaning, "", listed(spec), *described(own)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    write_files({Path(__file__).with_name("tables.md"): page()})
