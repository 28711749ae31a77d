"""Watching a user's net at work, to find its answers and the stream of each named layer."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from icl_lens.errors import InputError, nearest
from icl_lens.models.adapters.net import Net
from icl_lens.models.adapters.outputs import Answer, described, tensors
from icl_lens.models.adapters.shells import plain_name
from icl_lens.models.adapters.streams import Call, is_mask, readings, stream_among
from icl_lens.tasks.layouts import Layout

ANSWER_NAMES = ("prediction", "predictions", "pred", "preds", "y_pred", "y_hat", "logits")
IN_PARTS = (
    "A block that runs in chunks, apart for the examples and the query, or on an ensemble's copies "
    "of the prompts cannot be a layer. Pass the whole stream through an nn.Identity, and name that."
)


@dataclass(frozen=True)
class Survey:
    answer: Answer
    calls: tuple[Call, ...]
    has_distribution: bool


@dataclass(frozen=True)
class _Run:
    """One run of any submodule."""

    name: str
    shapes: str
    readings: list[Call]


def stream_lengths(layout: Layout, n: int, n_points: int) -> range:
    """Returns how many positions a layer may have on n points. A causal net may leave out what
    follows the last query, or pad its prompt to the longest length."""
    return range(layout.up_to_query(n - 1), layout.length(n_points if layout.is_causal else n) + 1)


@torch.no_grad()
def survey(
    net: Net, layers: Sequence[str], x: Tensor, y: Tensor, n_points: int, is_twin: bool
) -> Survey:
    """Checks the named layers on x, y. A twin may overflow, since the floors then leave it out.

    A second pass with one point fewer tells a stream, which keeps its width, from a mask or an
    attention pattern, which does not.
    """
    if net.like.is_meta:
        raise InputError(f"{net.name} is on the meta device, so it has no weights. Load them.")
    everything, layout, (batch, n) = net.submodules(), net.calling.layout, y.shape
    layers = [_known(name, everything) for name in layers]
    names = {module: name for name, module in reversed(everything.items())}
    names |= {everything[name]: name for name in layers if name in everything}
    allowed = stream_lengths(layout, n, n_points)
    output, runs = _watched(net, names, x, y, {*allowed[:2], *allowed[-2:]})
    matrices = _matrices(net, output, x)
    with suppress(InputError):  # some nets take only one length
        fewer = x[:, :-1], y[:, :-1]
        again, others = _watched(net, names, *fewer, stream_lengths(layout, n - 1, n_points))
        runs = _confirmed(runs, others)
        matrices = [one for one in matrices if one in _matrices(net, again, fewer[0])]
    answer = matrices[0] if matrices else _answer(net, output, y)
    if not is_twin:
        _check_finite(net, answer.of(output), batch)

    fitting = dict.fromkeys(run.name for run in runs if run.readings)
    candidates = f"Candidates, in the order they run: {', '.join(fitting) or 'none'}."
    if not layers:
        raise InputError(f"`layers` is empty. {candidates}")
    for name in layers:
        if name not in everything:
            hint = nearest(name, everything)
            raise InputError(f"{net.name} has no submodule '{name}'.{hint} {candidates}")
        if all(run.name != names[everything[name]] for run in runs):
            raise InputError(f"{_never_runs(name, everything[name])} {candidates}")
    wanted = list(dict.fromkeys(names[everything[name]] for name in layers))
    runs = [run for run in runs if run.name in wanted]
    for name in (run.name for run in runs if not run.readings):
        shapes = [run.shapes for run in runs if run.name == name]
        got = " and then ".join(shapes[:3]) + (f", in {len(shapes)} runs" if shapes[1:] else "")
        raise InputError(
            f"'{name}' must output [batch, position, d_model] = [{batch}, {layout.length(n)}, "
            f"d_model] in the {layout} layout, with one d_model for prompts of every length, got "
            f"{got}. Is that the layout of its tokens? {IN_PARTS} {candidates}"
        )
    if list(dict.fromkeys(run.name for run in runs)) != wanted:
        raise InputError(f"`layers` must be in the order they run. {candidates}")
    calls = tuple(stream_among(run.readings) for run in runs)
    return Survey(answer, calls, answer.distribution(output) is not None)


def _watched(
    net: Net, names: Mapping[nn.Module, str], x: Tensor, y: Tensor, lengths: Collection[int]
) -> tuple[Any, list[_Run]]:
    runs: list[_Run] = []

    def note(name: str, output: Any) -> None:
        runs.append(_Run(name, described(output), readings(name, output, len(x), lengths)))

    return net.run(x, y, {module: partial(note, name) for module, name in names.items()}), runs


def _confirmed(runs: Sequence[_Run], others: Sequence[_Run]) -> list[_Run]:
    """Keeps the readings that hold in another pass too, for each submodule that ran in it."""
    ran = {other.name for other in others}
    seen = {(call.name, call.signature) for other in others for call in other.readings}

    def holds(call: Call) -> bool:
        return call.name not in ran or (call.name, call.signature) in seen

    return [_Run(run.name, run.shapes, list(filter(holds, run.readings))) for run in runs]


def _known(name: str, everything: Collection[str]) -> str:
    """Returns the submodule's name that `name` means, with or without a wrapper's prefix."""
    if not isinstance(name, str):
        raise InputError(f"`layers` must hold the names of submodules, got {type(name).__name__}.")
    matches = [known for known in everything if plain_name(known) == plain_name(name)]
    return name if name in everything or not matches else matches[0]


def _never_runs(name: str, module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return (
            f"'{name}' is inside TorchScript, which runs no hooks. Build the net from its Python "
            "class, give it these weights with load_state_dict, and wrap that."
        )
    return f"The submodule '{name}' never runs, or is called by `.forward(…)`, which skips hooks."


def _matrices(net: Net, output: Any, x: Tensor) -> list[Answer]:
    """Returns the tensors shaped like the net's own matrix that come before any plain answers."""
    found: list[Answer] = []
    for route, tensor in tensors(output).items():
        if not net.calling.takes_matrix or net.calling.read or tensor.squeeze().shape == (len(x),):
            break
        if tensor.shape == net.calling.matrix_shape(x) and not is_mask(tensor):
            found.append(Answer(route, in_matrix=True))
    return found


def _answer(net: Net, output: Any, y: Tensor) -> Answer:
    name, shape, wanted = net.name, net.calling.answer_shape(y), net.calling.wanted(y)
    found = tensors(output)
    fitting = [route for route, tensor in found.items() if tensor.shape in (shape, (*shape, 1))]
    named = [route for route in fitting if route and route[-1] in ANSWER_NAMES]
    named = [route for route in fitting if Answer(route).distribution(output) is not None] or named
    if not fitting:
        advice = "`read=` can take them out of that, as a tensor or as a distribution."
        raise InputError(f"{name} must return {wanted}, got {described(output)}. {advice}")
    if len(named or fitting) > 1:
        places = " and ".join(str(list(route)) for route in named or fitting)
        raise InputError(
            f"{name} returns more than one {wanted.partition(' =')[0]} tensor, at {places}. "
            "Return the predictions alone, or in a dict under 'predictions'."
        )
    [route] = named or fitting
    return Answer(route)


def _check_finite(net: Net, answers: Tensor | None, batch: int) -> None:
    if answers is None or not answers.reshape(batch, -1)[:, -1].isfinite().all():
        raise InputError(
            f"{net.name} returned NaN or infinity on ordinary prompts. Attention carries a NaN at "
            "one token to the others, even past a mask. Look for a NaN that marks a missing "
            "label, a row that is wholly masked, or a division by the spread of one example."
        )
