"""From whatever names a model to the model, on a device."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from icl_lens.config import parse
from icl_lens.errors import InputError, in_range, unknown
from icl_lens.memory import GB
from icl_lens.models import checkpoint
from icl_lens.models.adapters import garg
from icl_lens.models.adapters.calling import Read
from icl_lens.models.adapters.shells import core, duplicate
from icl_lens.models.adapters.wrapped import Factory, Wrapped
from icl_lens.models.catalogue import shipped
from icl_lens.models.decoder.stack import training_data
from icl_lens.models.interface import Model
from icl_lens.models.text import language_model
from icl_lens.models.wired.solvers import WIRED
from icl_lens.tasks import inputs as distributions
from icl_lens.tasks.functions.custom import Custom
from icl_lens.tasks.functions.file_labels import on_inputs
from icl_lens.tasks.functions.kinds import described
from icl_lens.tasks.functions.linear import Linear
from icl_lens.tasks.inputs import Inputs
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.task import Task
from icl_lens.torch_state import default_dtype, torch_defaults
from icl_lens.user_code import Named, is_user_code, user_function, without_home

Source = Model | str | Path
TaskLike = Task | Named | Mapping[str, Any]
"""A task, a function, the name of a built-in kind, or the keys of a recipe's [task]."""


def pick_device(name: str | torch.device) -> torch.device:
    """Returns the device. `auto` is CUDA if it works, and never MPS, which lacks float64."""
    name = str(name).lower()
    n_gpus = torch.cuda.device_count()
    present = ["cpu", *(["cuda"] if n_gpus else []), *(f"cuda:{i}" for i in range(n_gpus))]
    if name not in ["auto", *present]:
        raise InputError(
            f"The device '{name}' is not available here. Choices: {', '.join(['auto', *present])}."
        )
    if name == "cpu" or not n_gpus:
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    try:  # a GPU is counted even if its driver is too old, or this build has no kernels for it
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        problem = f"torch {torch.__version__} cannot use '{device}': {reason}."
        if name != "auto":
            raise InputError(problem) from None
        warnings.warn(f"{problem} Using the CPU.", stacklevel=2)
        return torch.device("cpu")
    return device


def free_on_gpu(device: torch.device, needed: float = 0.25 * GB) -> int:
    """Returns the bytes that this process can still use there, or refuses if they are too few."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if (free := torch.cuda.mem_get_info(device)[0] + cached) < needed:
        raise InputError(
            f"This needs about {needed / GB:.1f} GB on the GPU, and {device} has "
            f"{free / GB:.1f} GB free. Free some, or use --device cpu."
        )
    return free


@torch_defaults()
def load(
    source: Source,
    *,
    device: str | None = None,
    task: TaskLike | None = None,
    inputs: Named | Path | None = None,
    template: str | Path | None = None,
    max_memory: float | None = None,
) -> Model:
    """Loads a shipped name, a checkpoint folder, `hf:NAME` or `file.py:function`.

    Weights load onto the CPU unless `device` says otherwise. `task` replaces the distribution
    that analyses draw prompts from; a checkpoint trained on a custom task needs it, because
    loading never runs code that a file names. A `Model` that is given is never changed: it is
    copied if its device or task would differ. `inputs` replaces the distribution of x, and
    `template` says how a language model is shown the examples. A language model that would need
    more than `max_memory` GB is refused before its weights are read.
    """
    where = None if device is None else pick_device(device)
    if isinstance(source, nn.Module):
        source = _as_model(source)
    is_text = isinstance(source, str) and source.startswith(language_model.PREFIX)
    if template is not None and not is_text:
        raise InputError("A template is for a language model that is named as hf:NAME.")
    if not isinstance(source, Model):
        if is_text:
            limit = max_memory and max_memory * GB
            model: Model = language_model.load_language_model(str(source), template, limit)
        else:
            model = _find(str(source), keep_task=task is None).eval()
        given = {"task": task, "inputs": inputs, "template": template}
        named = tuple(f"{k}={str(v)!r}" for k, v in given.items() if isinstance(v, str | Path))
        named = (*named, *([f"task={dict(task)!r}"] if isinstance(task, Mapping) else []))
        model.loaded_by = ", ".join([repr(str(source)), *named])
    elif where is not None and torch.empty(0, device=where).device != source.device:
        model = duplicate(source)
    else:
        model = source if task is None and inputs is None else copy.copy(source)
    if task is not None:
        model.task = _as_task(task, model.task)
    if inputs is not None:
        data = training_data(model)
        read = distributions.inputs(inputs, model.n_dims, data.columns, data.scaling)
        use_inputs(model, read)
    return model if where is None else model.to(where)


def wrap(
    net: nn.Module,
    layers: Sequence[str],
    n_dims: int,
    n_points: int,
    layout: str = "interleaved",
    task: TaskLike | None = None,
    name: str | None = None,
    untrained: Factory | None = None,
    causal: bool | None = None,
    inputs: Named | None = None,
    read: Read | None = None,
) -> Model:
    """Returns any torch module as a model that every analysis takes.

    A causal one is `net(x, y) -> [batch, n]`. With `causal=False`, which the `stacked` layout
    implies, it is `net(x, y, query) -> [batch]`, or takes its tokens as one matrix. `read` takes
    the answers from an output of another form. The net, or `read`, may give a distribution with
    `mean`, `variance` and `log_prob`, whose mean is then the answer. `task` is a function, the
    name of a built-in kind such as "gp", or a dict with the keys of a recipe's [task].

    `layers` names the submodules whose outputs are layers 0, 1, … One that runs several
    times gives a layer for each call. `untrained(seed)` builds a fresh net, for the floors.
    Warns of a layer that the answer does not depend on, or that is only part of the stream.
    """
    if not isinstance(net, nn.Module):
        raise InputError(f"net must be a torch.nn.Module, got {type(net).__name__}.")
    if untrained is not None and (isinstance(untrained, nn.Module) or not callable(untrained)):
        raise InputError(
            "untrained must be a function that builds a fresh net from a seed, "
            f"got {type(untrained).__name__}."
        )
    [n_points] = in_range("n_points", [n_points], 2, 2**16)
    default = parse(Linear, {"n_dims": n_dims}, "wrap")
    chosen = default if task is None else _as_task(task, default)
    if inputs is not None:
        chosen = on_inputs(chosen, distributions.inputs(inputs, n_dims), n_points)
    layers = [layers] if isinstance(layers, str) else layers
    name = name or type(core(net)).__name__
    tokens = Layout.of(layout, causal)
    return _warned(Wrapped(net, layers, name, chosen, tokens, n_points, untrained, read=read))


def use_inputs(model: Model, source: Inputs) -> None:
    """Gives the model's task other inputs, less any rows that the model was trained on, and notes
    how they differ from those that it knows."""
    data, own = training_data(model), model.task.inputs or "gaussian"
    known = data.sha256 or model.task.content_of_inputs
    is_same = source.content == known if source.content and known else source.name == Path(own).name
    data.check_no_rounded_copy(source)
    unseen = data.unseen(source)
    model.task = on_inputs(model.task, source, model.n_points).with_inputs(unseen)
    notes = []
    if unseen is not source:
        n_rows, n_unseen = source.n_rows, unseen.n_rows
        seen = f"was trained on {n_rows - n_unseen} of the {n_rows} rows of {source.name}"
        if n_unseen < model.n_points:
            raise InputError(
                f"{model.name} {seen}, which leaves too few to score it on: a prompt needs "
                f"{model.n_points}. Give it a file of other rows."
            )
        notes.append(f"The model {seen}, so only the other {n_unseen} are used.")
    elif not is_same:
        size = float(source.moments.diagonal().mean().sqrt())
        before = f"the {own} that the model knows" if source.name == own else own
        notes.append(
            f"x is drawn from {source.name}, of root mean square {size:.3g}, and not from {before}."
        )
    if source.scaling and data.scaling and not is_same:
        notes.append("The file is standardised by the means and spreads of the model's training.")
    model.notes = list(dict.fromkeys([*model.notes, *notes]))


def _as_model(module: nn.Module) -> Model:
    """Returns the model inside any wrapper from `torch.compile` or parallel training."""
    if not isinstance(inner := core(module), Model):
        raise InputError(
            f"{type(inner).__name__} is a plain torch module. Give it to icl_lens.wrap first."
        )
    return inner


def _warned(model: Model) -> Model:
    for note in model.notes:
        warnings.warn(note, stacklevel=3)
    return model


def _find(source: str, keep_task: bool) -> Model:
    if is_user_code(source):
        build = user_function(source)
        with default_dtype(build.dtype):
            model = build()
        model = core(model) if isinstance(model, nn.Module) else model
        if not isinstance(model, Model):
            raise InputError(
                f"{source} must return a model from icl_lens.wrap or icl_lens.load, "
                f"got {type(model).__name__}."
            )
        return model
    if source in WIRED:
        return WIRED[source](0).float().requires_grad_(False)
    path = shipped().get(source, Path(source).expanduser())
    folder = path.parent if path.suffix in garg.SUFFIXES and path.is_file() else path
    if (folder / garg.CONFIG).is_file():
        return _warned(garg.load_garg(path, keep_task).requires_grad_(False))
    if (path / checkpoint.CONFIG).is_file():
        return checkpoint.load_checkpoint(path).requires_grad_(False)
    if path.exists():
        raise InputError(
            f"{path} is not a checkpoint folder: it has no {checkpoint.CONFIG} or {garg.CONFIG}."
        )
    others = ["a checkpoint folder", "hf:NAME", "file.py:function"]
    raise unknown("model", source, [*shipped(), *WIRED, *others])


def _as_task(task: TaskLike, current: Task) -> Task:
    """Returns the task that is meant. Unless it names its own inputs, it keeps the current ones."""
    if isinstance(task, str) and not is_user_code(task):
        task = {"kind": task.strip()}
    if isinstance(task, Mapping):
        task = described({"n_dims": current.n_dims, **task}).for_training(Path("task"))
        if task.inputs:
            task = on_inputs(task, distributions.inputs(task.inputs, task.n_dims), 0)
        elif current.inputs:
            task = task.with_inputs(current.source_of_x)
    if isinstance(task, Task):
        if task.n_dims != current.n_dims:
            raise InputError(f"The task must have n_dims = {current.n_dims}, got {task.n_dims}.")
        return task
    if not isinstance(task, str) and not callable(task):
        raise InputError(f"A task must be a name, a dict or a function, got {type(task).__name__}.")
    name = without_home(task) if isinstance(task, str) else user_function(task).name
    noise = current.noise if isinstance(current, Custom) else (0.0,)
    settings = {"noise": noise, "inputs": current.inputs}
    custom = Custom(n_dims=current.n_dims, function=name).bind(task).model_copy(update=settings)
    custom._inputs = current._inputs
    return custom
