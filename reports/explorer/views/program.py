"""The extracted program beside the model: its answers, its state, its scores and an edit."""

from dataclasses import dataclass, field
from math import nan

from icl_lens.analyses.one_prompt.stepping import Pair, Stepper
from icl_lens.analyses.programs import tables as specs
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
from icl_lens.reports.sections.programs import evidence
from icl_lens.reports.wording import with_interval
from icl_lens.tasks.prompts import Prompts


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
    above = overview.layer_table(workspace.layers(state.name), state.layer)
    if state.name not in workspace.programs:
        advice = "Extract it, which takes a minute or two, or start with --results FOLDER."
        headline = f"{state.name} has no program yet."
        return View(obstacle(state.model) or advice, headline=headline, above=above)
    (stepper, source), prompt, k = workspace.programs[state.name], prompt_of(state), state.target_k
    above += overview.rule(stepper.tables, state.layer)
    if unfitted := stepper.obstacle(prompt.k, k):
        advice = "Choose a k and a token that it was fitted at, or extract with another --k."
        return View(advice, headline=unfitted, above=above)
    try:
        answers = stepper.answers(prompt.x, prompt.y, k)
    except InputError as error:
        return View(str(error), above=above)
    ink = colour(stepper.rows["program"].iloc[0])
    lines = [
        line("the model's lens", range(state.model.n_layers + 1), answers.model, INK),
        line("the program", stepper.layers, answers.program, ink),
    ]
    layout: Json = {"shapes": [highlight(state.layer)], "hovermode": "x unified"}
    drawn = figure(f"The answer after {k} examples", lines, "layer", "", 230, "layer", **layout)
    parts = [
        Part(
            "The lens is a linear read-out of the model's answer from one layer.",
            [drawn],
            f"answers(x, y, {k})",
        )
    ]
    headline = f"The program starts at layer {stepper.layers[0]}."
    if state.layer in stepper.layers:
        ours, lens = answers.program[stepper.layers.index(state.layer)], answers.model[state.layer]
        headline = (
            f"At layer {state.layer}, the program answers {number(ours)}, and the model's lens "
            f"{number(lens)}."
        )
        parts += [_register(state, stepper, prompt), _head(state, stepper, prompt)]
        if state.factor is not None:
            parts.insert(0, _edit(state, stepper, prompt))
    code = [f"steps = icl_lens.stepper(model, {source})"]
    for part in (part for part in parts if part.call):
        name = part.call.partition("(")[0]
        code += [f"{name} = steps.{part.call}", *printed(f"{name}.program", f"{name}.model")]
    figures = [one for part in parts for one in part.figures]
    return View(sentences(*(part.says for part in parts)), figures, code, headline, above)


def _register(state: State, stepper: Stepper, prompt: Prompts) -> Part:
    name, layer = state.register, state.layer
    title = f"The program's {name} (left), and what a probe reads from the model (right)"
    pair = stepper.register(prompt.x, prompt.y, name, layer)
    drawn = _side_by_side(title, pair, "token", "coordinate", "token")
    states, role = specs.STATES.of_chosen(stepper.tables), stepper.role(name)
    rows = states[(states["part"] == name) & (states["layer"] == layer) & (states["token"] == role)]
    says = f"Its {name} was not tested at this layer."
    for _, row in rows.iterrows():
        says = f"Beyond what a token's own input gives, R² is {evidence.decoded(row)}."
    return Part(says, [drawn], f"register(x, y, {name!r}, {layer})")


def _head(state: State, stepper: Stepper, prompt: Prompts) -> Part:
    heads = evidence.strongest_heads(stepper.tables)
    if (heads := heads[heads["layer"] == state.layer]).empty:
        return Part("No head was compared with this layer's step.")
    if (matching := heads[heads["matches"]]).empty:
        return Part(f"{evidence.NO_HEAD} this layer's step, so none is shown.")
    best = matching.loc[matching["correlation"].abs().idxmax()]
    site, pair = best["site"], stepper.scores(prompt.x, prompt.y, best["site"])
    says = (
        f"{site}'s {evidence.standing(stepper.tables, best)}. They correlate by "
        f"{with_interval(best, 'correlation')}"
        f"{', so its colours are the opposite' if best['correlation'] < 0 else ''}."
    )
    title = f"The program's scores (left) and {site}'s (right), each row less its mean"
    drawn = _side_by_side(title, pair, "example j", "point i", has_one_unit=False)
    return Part(says, [drawn], f"scores(x, y, {site!r})")


def _edit(state: State, stepper: Stepper, prompt: Prompts) -> Part:
    name, layer, factor = state.register, state.layer, state.factor or 0.0
    try:
        moves = stepper.edit(prompt.x, prompt.y, name, layer, state.point - 1, factor)
    except InputError as error:
        return Part(f"Nothing was edited. {error}")
    ks = list(map(str, moves.columns))
    bars = [
        bar("the program", ks, moves.program, VERMILION),
        bar("the model", ks, moves.model, INK),
    ]
    title = f"With point {state.point}'s {name} multiplied by {factor:g} after layer {layer}"
    drawn = figure(
        title, bars, "examples seen, k", "move of the answer", 230, xaxis={"type": "category"}
    )
    says = (
        f"The edit moves the model's last answer by {number(moves.model[-1], '+.4f')}, and the "
        f"program's by {number(moves.program[-1], '+.4f')}."
    )
    edits = specs.EDITS.of_chosen(stepper.tables)
    for _, row in edits[(edits["part"] == name) & (edits["layer"] == layer)].iterrows():
        says += f" In the report's edits, the moves correlate by {evidence.edited(row)}."
    says += (
        " Those stay near states that prompts really give. Scaling does not, so a mismatch here "
        "may be the encoding's fault, and is no test."
    )
    return Part(says, [drawn], f"edit(x, y, {name!r}, {layer}, {state.point - 1}, {factor})")


def _side_by_side(
    title: str, pair: Pair, x: str, y: str, selects: str = "", has_one_unit: bool = True
) -> Json:
    """Draws the program's values on the left and the model's on the right. With one unit they
    share a colour bar, and otherwise each has its own."""
    grids, traces = (pair.program, pair.model), []
    tops = [
        float(g.abs().where(g.isfinite(), nan).nanquantile(0.98).nan_to_num(1)) or 1 for g in grids
    ]
    rows, columns = range(1, len(pair.program) + 1), pair.columns
    for side, grid in enumerate(grids):
        top = tops[0 if has_one_unit else side]
        scale: Json = {"zmin": -top, "zmax": top, "showscale": bool(side) or not has_one_unit}
        scale["colorbar"] = {"thickness": 10, "x": (0.45, 1.0)[side]}
        traces.append(heat(grid, columns, rows, True, xaxis=("x", "x2")[side], **scale))
    axes: Json = {"xaxis": {"domain": [0, 0.45]}}
    axes["xaxis2"] = {"domain": [0.55, 1], "title": {"text": x}, "showgrid": False, **UNMEASURED}
    if len(columns) <= 20:
        axes["xaxis2"]["dtick"] = 1
    axes["yaxis"] = {"autorange": "reversed", **({"dtick": 1} if len(rows) < 10 else {})}
    return figure(safe(title), traces, x, y, 240, selects, **axes)
