"""Arguments that several commands share. Nothing here imports torch."""

import re
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from icl_lens.errors import InputError
from icl_lens.options import Options
from icl_lens.storage.files import checksum

Model = Annotated[
    str,
    Argument(help="A shipped name (see `list`), a checkpoint folder, hf:NAME or file.py:function."),
]
Out = Annotated[
    Path | None, Option("--out", "-o", help="The output folder.", show_default="under out/")
]
Seed = Annotated[int, Option(help=Options.model_fields["seed"].description)]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Task = Annotated[
    str | None,
    Option(help="Draw prompts from FILE.py:NAME or a kind such as gp, and not the model's task."),
]
Inputs = Annotated[str | None, Option(help=Options.model_fields["inputs"].description)]
Template = Annotated[
    str | None, Option(help="For hf:NAME: an example's text, with {x} and {y}, or a TOML file.")
]

FIELDS = Options.model_fields
_TYPES = {"noise": float, "step_size": float, "max_memory": float, "n_prompts": int, "seed": int}
"""Other options are typed as text."""
MOST_IN_RANGE = 10_000
_UNSAFE = re.compile(r"[^\w.-]")


def flag(name: str) -> Parameter:
    """Returns one of the analyses' options as typer takes it."""
    option = Option(f"--{name.replace('_', '-')}", help=FIELDS[name].description)
    typed = Annotated[_TYPES.get(name, str), option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=FIELDS[name].default, annotation=typed)


def value_of(name: str, typed: Any) -> Any:
    """Returns what was typed for an option, with lists and ranges spelled out."""
    if name in ("k", "layers"):
        return numbers(f"--{name}", typed)
    return names(typed) if name in ("targets", "heads", "to", "families") else typed


def names(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",") if part.strip()]


def numbers(option: str, text: str | None) -> list[int] | None:
    """Returns the numbers in `4,8,16` or `1-8,16`."""
    if text is None:
        return None
    values: list[int] = []
    for part in names(text) or []:
        match = re.fullmatch(r"(-?[0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        if not match:
            raise InputError(f"{option} takes whole numbers, as in 4,8,16 or 1-8; got '{part}'.")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not 0 < len(span) <= MOST_IN_RANGE:
            fault = "is longer than any model's" if span else "runs backward"
            raise InputError(f"{option}: the range {part} {fault}.")
        values += span
    return values


def folder(command: str, model: str, owner: tuple[str, str] | None = None) -> Path:
    """Returns the default output folder. `owner` is the model's name and the hash of its weights.

    Garg et al.'s released runs are all called `pretrained`, so their task's folder is added. If
    the folder holds another model's results, a hash of `owner` is added too.
    """
    name, path = Path(model).name, Path(model).absolute()
    for run in (path, path.parent):
        if run.name == "pretrained":
            name = "-".join(path.relative_to(run.parent.parent).parts)
    usual = Path("out") / f"{command}-{_UNSAFE.sub('_', name)}"
    if owner is None:
        return usual
    from icl_lens.storage.folder import RUN, owner_of, read_run

    own = usual.with_name(f"{usual.name}-{checksum(repr(owner))[:8]}")
    is_taken = (usual / RUN).exists() and owner_of(read_run(usual)) != owner
    return own if is_taken or own.exists() else usual
