"""The commands that analyse one model."""

import os
import warnings
from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import icl_lens
from icl_lens.cli import options as o
from icl_lens.errors import Noted

if TYPE_CHECKING:
    from icl_lens import Result

EXPERIMENTS = "spd, ilwd, algorithm-selection, probes, newton, gd++, shifts or trees."


def show(result: "Result") -> None:
    from icl_lens.reports.terminal import print_result

    print_result(result)
    for note in result.run.get("notes", []):
        typer.echo(f"Note: {note}", err=True)
    typer.echo(f"\nWrote {result.folder}{os.sep + 'report.html' if result.has_page else ''}")


def command_for(function: Callable[..., "Result"]) -> Callable[..., None]:
    """Returns a public analysis as a command, with a flag for each option that it takes."""

    def command(
        model: o.Model,
        out: o.Out = None,
        task: o.Task = None,
        template: o.Template = None,
        device: o.Device = "auto",
        **typed: Any,
    ) -> None:
        from icl_lens.api.studies import is_recording
        from icl_lens.probes.budget import DEFAULT_LIMIT_GB
        from icl_lens.storage.files import checksum

        options = {name: o.value_of(name, text) for name, text in typed.items()}
        source: str | icl_lens.Model = model
        if is_recording(model) and task is None:
            owner = Path(model).stem, checksum(Path(model))
        else:
            limit = options["max_memory"] or DEFAULT_LIMIT_GB
            source = icl_lens.load(
                model, task=task, template=template, device=device, max_memory=limit
            )
            owner = source.name, source.fingerprint()
        folder = out or o.folder(function.__name__, model, owner)
        with warnings.catch_warnings(action="ignore", category=Noted):
            show(function(source, **options, device=device, out=folder))

    *shared, _ = signature(command).parameters.values()
    flags = [o.flag(name) for name in signature(function).parameters if name in o.FIELDS]
    command.__signature__ = Signature([*shared, *flags])  # type: ignore[attr-defined]
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    return command


def contrast(
    first: Annotated[str, typer.Argument(help="A model, or the folder of its results.")],
    second: Annotated[str, typer.Argument(help="Another.")],
    out: o.Out = None,
    n_prompts: Annotated[int | None, typer.Option(help="For a report that has to be made.")] = None,
    max_memory: Annotated[float | None, typer.Option(help="GB, for such a report. (4)")] = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Set two models' findings side by side, on one page."""
    folder = out or o.folder("contrast", f"{Path(first).name}-{Path(second).name}")
    options: dict[str, Any] = {"n_prompts": n_prompts, "max_memory": max_memory, "seed": seed}
    icl_lens.contrast(first, second, **options, device=device, out=folder)
    typer.echo(f"Wrote {folder / 'report.html'}")


def reproduce(
    name: Annotated[str, typer.Argument(help=EXPERIMENTS)],
    out: o.Out = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Repeat a published experiment on the shipped models, and say where we agree."""
    folder = out or o.folder("reproduce", name)
    show(icl_lens.reproduce(name, seed=seed, device=device, out=folder))


def validate(
    out: o.Out = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    quick: Annotated[bool, typer.Option("--quick", help="Only a few draws of each kind.")] = False,
) -> None:
    """Measure how often the method is wrong, on planted algorithms. Fails if a rate is missed."""
    folder = out or Path("out/validate")
    result = icl_lens.validate(quick=quick, seed=seed, device=device, out=folder)
    show(result)
    if (result.tables["error_rates"]["verdict"] == "missed").any():
        raise typer.Exit(1)
