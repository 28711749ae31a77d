"""The extracted program beside the model: its answers, its state, its scores and an edit."""

from dataclasses import dataclass, field
from functools import partial
from math import nan

from icl_lens.analyses.one_prompt.stepping import Pair, Stepped, Stepper
from icl_lens.errors import InputError
from icl_lens.models.interface import Model
from icl_lens.reports.explorer.drawing import (
    UNMEASURED,
    Json,
    View,
    bar,
    figure,
    heat,
    highlight,
    line,
    number,
    printed,
    safe,
)
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.views import overview
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.finding import sentences
from icl_lens.reports.names import INK, VERMILION, colour


@dataclass(frozen=True)
class Part:
    """One comparison of the program with the model."""

    says: str
    figures: list[Json] = field(default_factory=list)
    call: str = ""
    """The call of `steps` that gives what it draws."""


def obstacle(model: Model) -> str:
    too_slow = "It is too slow to extract from here: use the extract command."
    return too_slow if model.is_costly or model.task.is_costly else ""


def view(state: State, workspace: Workspace) -> View:
    name, layer, k = state.name, state.layer, state.target_k
    above = overview.layer_table(workspace.layers(name), layer)
    if name not in workspace.programs:
        advice = "Extract it, which takes a minute or two, or start with --results FOLDER."
        headline = f"{name} has no program yet."
        return View(obstacle(state.model) or advice, headline=headline, above=above)
    (stepper, source), prompt = workspace.programs[name], prompt_of(state)
    above += workspace.once((name, layer), partial(overview.rule, stepper.tables, layer))
    if unfitted := stepper.obstacle(prompt.k, k):
        advice = "Choose a k and a token that it was fitted at, or extract with another --k."
        return View(advice, headline=unfitted, above=above)
    try:
        steps = stepper.on(prompt.x, prompt.y)
    except InputError as error:
        return View(str(error), above=above)
    answers = steps.answers(k)
    if layer not in stepper.layers:
        headline = f"It starts at layer {stepper.layers[0]}."
        parts = [_answers(state, stepper, answers)]
    else:
        ours, lens = map(
            number, (answers.program[stepper.layers.index(layer)], answers.model[layer])
        )
        headline = f"At layer {layer}, the program answers {ours}, and the model's lens {lens}."
        place = (layer, state.register)
        said = workspace.once((name, *place), partial(overview.reported, stepper, *place))
        register = _register(state, steps, said)
        if state.factor is None:
            parts = [_answers(state, stepper, answers), register, _head(steps, said)]
        else:
            parts = [_edit(state, steps, said), register]
    code = [f"steps = icl_lens.stepper(model, {source}).on(x, y)"]
    for part in (part for part in parts if part.call):
        pair = part.call.partition("(")[0]
        code += [f"{pair} = steps.{part.call}", *printed(f"{pair}.program", f"{pair}.model")]
    figures = [one for part in parts for one in part.figures]
    return View(sentences(*(part.says for part in parts)), figures, code, headline, above)


def _answers(state: State, stepper: Stepper, answers: Pair) -> Part:
    ink, k = colour(stepper.rows["program"].iloc[0]), state.target_k
    lines = [
        line("the model's lens", range(state.model.n_layers + 1), answers.model, INK),
        line("the program", stepper.layers, answers.program, ink),
    ]
    layout: Json = {"shapes": [highlight(state.layer)], "hovermode": "x unified"}
    drawn = figure(f"The answer after {k} examples", lines, "layer", "", 230, "layer", **layout)
    says = "The lens is a linear read-out of the model's answer from one layer."
    return Part(says, [drawn], f"answers({k})")


def _register(state: State, steps: Stepped, said: overview.Reported) -> Part:
    name, layer = state.register, state.layer
    title = f"The program's {name} (left), and what a probe reads from the model (right)"
    drawn = _side_by_side(title, steps.register(name, layer), "token", "coordinate", "token")
    return Part(said.of_register, [drawn], f"register({name!r}, {layer})")


def _head(steps: Stepped, said: overview.Reported) -> Part:
    if not (head := said.head):
        return Part(said.of_head)
    title = f"The program's scores (left) and {head}'s (right), scaled, and centred by row"
    drawn = _side_by_side(title, steps.scores(head), "example j", "point i", has_one_unit=False)
    return Part(said.of_head, [drawn], f"scores({head!r})")


def _edit(state: State, steps: Stepped, said: overview.Reported) -> Part:
    name, layer, factor = state.register, state.layer, state.factor or 0.0
    try:
        moves = steps.edit(name, layer, state.point - 1, factor)
    except InputError as error:
        return Part(f"Nothing was edited. {error}")
    ks, axis = list(map(str, moves.columns)), {"type": "category"}
    bars = [
        bar("the program", ks, moves.program, VERMILION),
        bar("the model", ks, moves.model, INK),
    ]
    title = f"With point {state.point}'s {name} multiplied by {factor:g} after layer {layer}"
    drawn = figure(title, bars, "examples seen, k", "move of the answer", 230, xaxis=axis)
    theirs, ours = (number(side[-1], "+.4f") for side in (moves.model, moves.program))
    says = sentences(
        f"The edit moves the model's last answer by {theirs}, and the program's by {ours}.",
        "It may give a state that no prompt has, so a mismatch here is no test of the program.",
        said.of_edits,
    )
    return Part(says, [drawn], f"edit({name!r}, {layer}, {state.point - 1}, {factor})")


def _side_by_side(
    title: str, pair: Pair, x: str, y: str, selects: str = "", has_one_unit: bool = True
) -> Json:
    """Draws the program's values on the left and the model's on the right. With one unit they
    share a colour bar, and otherwise each fills the range of colours."""
    grids, traces = (pair.program, pair.model), []
    tops = [
        float(g.abs().where(g.isfinite(), nan).nanquantile(0.98).nan_to_num(1)) or 1 for g in grids
    ]
    rows, columns = range(1, len(pair.program) + 1), pair.columns
    for side, grid in enumerate(grids):
        top = tops[0 if has_one_unit else side]
        scale: Json = {"zmin": -top, "zmax": top, "showscale": bool(side) and has_one_unit}
        traces.append(heat(grid, columns, rows, True, xaxis=("x", "x2")[side], **scale))
    axes: Json = {"xaxis": {"domain": [0, 0.48]}}
    axes["xaxis2"] = {"domain": [0.52, 1], "title": {"text": x}, "showgrid": False, **UNMEASURED}
    if len(columns) <= 20:
        axes["xaxis2"]["dtick"] = 1
    axes["yaxis"] = {"autorange": "reversed", **({"dtick": 1} if len(rows) < 10 else {})}
    return figure(safe(title), traces, x, y, 240, selects, **axes)
