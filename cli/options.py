"""Arguments that several commands share. Nothing here imports torch."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from icl_lens.errors import InputError

Model = Annotated[
    str, Argument(help="A shipped name (see `list`), a checkpoint folder, or file.py:function.")
]
Out = Annotated[
    Path | None, Option("--out", "-o", help="The output folder.", show_default="under out/")
]
Seed = Annotated[int, Option(help="Seeds every prompt and every fit.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Task = Annotated[
    str | None,
    Option(help="Draw prompts from this function, FILE.py:NAME, and not the model's task."),
]
Targets = Annotated[
    str | None,
    Option(help="What to decode: xty, w_ols, xtx, gd:8, file.py:name, …", show_default="by task"),
]
Heads = Annotated[str | None, Option(help="linear, mlp or both.", show_default="linear,mlp")]
Ks = Annotated[
    str | None,
    Option("--k", help="Numbers of examples seen, as in 4,8,16 or 1-8.", show_default="around d"),
]
To = Annotated[
    str | None,
    Option(help="Algorithms: ols, ridge:0.1, gd:4, knn:3, file.py:name, …", show_default="by task"),
]
FitPrompts = Annotated[
    int | None,
    Option(help="Fitting prompts. Validation and test prompts are added.", show_default="10000"),
]
FixedW = Annotated[str | None, Option(help="A control model that was trained with w fixed.")]
MaxMemory = Annotated[
    float | None,
    Option(help="GB for the probes. Activations past it go to a scratch file.", show_default="4"),
]
StepSize = Annotated[
    float | None, Option(help="η for GD and its kin.", show_default="1/(√n + √d)²")
]

MOST_IN_RANGE = 10_000


def names(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",") if part.strip()]


def numbers(option: str, text: str | None) -> list[int] | None:
    """From `4,8,16` or `1-8,16`."""
    if text is None:
        return None
    values: list[int] = []
    for part in names(text) or []:
        match = re.fullmatch(r"(-?[0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < MOST_IN_RANGE:
            raise InputError(f"{option} takes whole numbers, as in 4,8,16 or 1-8; got '{part}'.")
        values += range(int(match[1]), int(match[2] or match[1]) + 1)
    return values


def folder(out: Path | None, command: str, model: str) -> Path:
    return out or Path("out") / f"{command}-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(model).name)}"
