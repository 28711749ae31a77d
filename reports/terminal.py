"""What a command prints of its result."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from icl_lens.reports import page
from icl_lens.reports.finding import sentences
from icl_lens.reports.layers import TITLES
from icl_lens.reports.result import Result

REDIRECTED_WIDTH = 160


def print_result(result: Result) -> None:
    """Prints the first answers and the table of layers, and leaves the findings to the page.

    A page that is not about one model has neither, so its findings are printed without their
    folded parts. With no page, they are printed whole.
    """
    tables = result.decided
    found = page.findings(tables)
    if not result.has_page or not (answers := page.bottom_line(tables, result.run, found)):
        for one in found:
            print(f"• {sentences(one.headline, one.evidence) if result.has_page else one}")
        return
    for question, answer in answers.items():
        print(f"{question}\n    {answer}\n")
    layers = page.layer_table(found, result.run)
    table = Table(
        "Layer",
        *(TITLES[column] for column in layers.columns),
        box=box.HORIZONTALS,
        show_lines=True,
        show_edge=False,
    )
    for column in table.columns:
        column.overflow = "fold"
    for row in layers.frame().itertuples(index=False):
        table.add_row(*(Text(str(cell)) for cell in row))
    if layers.rows:
        console = Console(width=None if Console().is_terminal else REDIRECTED_WIDTH)
        lines = ("".join(part.text for part in line) for line in console.render_lines(table))
        print("\n".join(line.rstrip() for line in lines if line.strip()))
