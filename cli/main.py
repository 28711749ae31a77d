"""The `icl-lens` command. Its modules import torch only once a command runs."""

import io
import sys
import warnings

import typer

import icl_lens
from icl_lens.cli import analyses, exports, models
from icl_lens.errors import InputError
from icl_lens.memory import reuse_freed_memory

app = typer.Typer(
    help="Find out which algorithm an in-context learner runs, and which layer does which step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for name in ("report", "extract", "probe", "compare", "attribute"):
    app.command()(analyses.command_for(getattr(icl_lens, name)))
app.command()(analyses.contrast)
app.command()(exports.figure)
app.command()(exports.table)
app.command()(models.train)
app.command()(models.predict)
app.command()(models.explore)
app.command()(models.sweep)
app.command()(analyses.reproduce)
app.command()(analyses.validate)
app.command("list")(models.list_models)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows redirects in a code page without ᵀ or σ
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    reuse_freed_memory()
    try:
        app()
    except InputError as error:
        sys.exit(f"Error: {error}")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here
            raise
        sys.exit("Error: The GPU ran out of memory. Lower --n-prompts or --max-memory.")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else error
        sys.exit(f"Error: {cause}")
