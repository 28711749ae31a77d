"""The commands that take a figure or a table out of a result folder, for a paper."""

from pathlib import Path
from typing import Annotated

import typer

import icl_lens
from icl_lens.cli.options import names, numbers
from icl_lens.errors import InputError
from icl_lens.storage.files import checksum
from icl_lens.storage.ownership import Ledger

Folder = Annotated[Path, typer.Argument(help="A result folder.")]
FORMATS = ("pdf", "svg", "png")


def figure(
    folder: Folder,
    name: Annotated[str | None, typer.Argument(help="Without it, the figures are listed.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A .pdf, .svg or .png.")] = None,
    panel: Annotated[int | None, typer.Option(help="One panel alone, from 1.")] = None,
    width: Annotated[str, typer.Option(help="column, page, or inches.")] = "column",
) -> None:
    """Draw a figure, or one panel of it, at a paper's width."""
    result = icl_lens.load_result(folder)
    if name is None:
        for one in result.figures:
            typer.echo(one)
            for number, title in enumerate(result.panels(one), start=1):
                typer.echo(f"    {number}  {title}")
        return
    source = checksum(str(folder.resolve()))
    if out is None:  # the usual name may be taken, by another result's figure or a user's file
        stem = f"{name}-{panel}" if panel else name
        is_free = Ledger(Path()).is_free_for(f"{stem}.pdf", source)
        out = Path(f"{stem}.pdf" if is_free else f"{stem}-{source[:8]}.pdf")
    if (kind := out.suffix.lower().removeprefix(".")) not in FORMATS:
        raise InputError(f"{out} must end in one of .{', .'.join(FORMATS)}.")
    drawn = result.plot(name, panel=panel, width=width).render(kind)
    Ledger(out.parent).write({out.name: drawn}, source)
    typer.echo(f"Wrote {out}")


def table(
    folder: Folder,
    name: Annotated[str | None, typer.Argument(help="A table, or a figure for its table.")] = None,
    columns: Annotated[str | None, typer.Option(help="Those to keep, in order.")] = None,
    rows: Annotated[
        list[str] | None, typer.Option(help="Those to keep, as in k=8,16. It may be repeated.")
    ] = None,
) -> None:
    """Print a table as LaTeX."""
    wanted: dict[str, list[object]] = {}
    for column, is_split, values in (one.partition("=") for one in rows or ()):
        if not is_split:
            raise InputError(f"--rows takes a column and its values, as in k=8,16; got '{column}'.")
        chosen = (
            numbers("--rows", values) if column.strip() in ("k", "layer") else values.split(",")
        )
        wanted.setdefault(column.strip(), []).extend(chosen or [None])
    text = icl_lens.load_result(folder).latex(name, columns=names(columns), rows=wanted)
    typer.echo(text, nl=False)
