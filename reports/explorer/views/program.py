"""The extracted program beside the model: its answers, its state and its scores."""

from icl_lens.analyses.one_prompt.stepping import Pair, shown_registers
from icl_lens.errors import InputError
from icl_lens.models.interface import Model
from icl_lens.reports.explorer.drawing import (
    UNMEASURED,
    Json,
    View,
    figure,
    heat,
    highlight,
    line,
    safe,
)
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.names import INK, colour, label


def obstacle(model: Model) -> str:
    too_slow = "It is too slow to extract from here: use the extract command."
    return too_slow if model.is_costly or model.task.is_costly else ""


def view(state: State, workspace: Workspace) -> View:
    if state.name not in workspace.programs:
        advice = "Extract it, which takes a minute or two, or start with --results FOLDER."
        return View(obstacle(state.model) or advice, headline=f"{state.name} has no program yet.")
    (stepper, source), prompt, k = workspace.programs[state.name], prompt_of(state), state.target_k
    if unfitted := stepper.obstacle(prompt.k, k):
        advice = "Choose a k and a token that it was fitted at, or extract with another --k."
        return View(advice, headline=unfitted)
    program, layers = stepper.program(prompt), range(state.model.n_layers + 1)
    answers, name = stepper.answers(prompt, k), label(stepper.rows["program"].iloc[0])
    lines = [
        line("the model's lens", layers, answers.model, INK),
        line("the program", program.layers, answers.program, colour(program.name)),
    ]
    layout: Json = {"shapes": [highlight(state.layer)], "hovermode": "x unified"}
    figures = [figure(f"The answer after {k} examples", lines, "layer", "", 230, "layer", **layout)]
    is_accepted = stepper.rows["verdict"].iloc[0] == "accepted"
    headline = f"{name} ({'accepted' if is_accepted else 'the nearest, but not accepted'})"
    how = "Move the layer to step through it. Each pair of pictures should look alike."
    if state.layer in program.layers:
        step = program.layers.index(state.layer)
        constants = ", ".join(f"{n} {value:.3g}" for n, value in program.table[step].items())
        headline += (
            f", layer {state.layer}: the program answers {answers.program[step]:.4f}, and the lens "
            f"{answers.model[state.layer]:.4f}"
        )
        how += f" This step has {constants}."
        for register in shown_registers(program):
            held = stepper.register(prompt, register, step)
            title = f"The program's {register.name} (left), and what a probe reads from the model"
            title += f" ({held.about})"
            figures.append(_side_by_side(title, held, "token", "coordinate", "token"))
        try:
            a = stepper.weights(prompt, step)
            title = f"The program's scores (left), and those of {a.about}"
            figures.append(_side_by_side(title, a, "example j", "point i"))
        except InputError as error:
            how += f" {error}"
    else:
        headline += f" starts at layer {program.layers[0]}."
    code = [f"result = {source}", "print(result.program or result.findings[0])"]
    if is_accepted:
        code += [
            "exec(result.program, program := {})",
            f"answers = [program['predict'](x, y, layer)[0, {k}] for layer in {program.layers}]",
            "print(answers)",
        ]
    return View(how, figures, code, headline)


def _side_by_side(title: str, pair: Pair, x: str, y: str, selects: str = "") -> Json:
    """Draws the program's values on the left and the model's on the right, on one colour scale."""
    grids = pair.program, pair.model
    tops = [float(grid.abs().nanquantile(0.98).nan_to_num(1)) or 1 for grid in grids]
    if not pair.has_one_unit:
        grids, tops = (pair.program / tops[0], pair.model / tops[1]), [1, 1]
    scale: Json = {"zmin": -tops[0], "zmax": tops[0]}
    rows, columns = range(1, len(pair.program) + 1), pair.columns
    traces = [
        heat(grid, columns, rows, True, xaxis=axis, **scale, showscale=axis == "x")
        for grid, axis in zip(grids, ("x", "x2"), strict=True)
    ]
    axes: Json = {"xaxis": {"domain": [0, 0.48]}}
    axes["xaxis2"] = {"domain": [0.52, 1], "title": {"text": x}, "showgrid": False, **UNMEASURED}
    if len(columns) <= 20:
        axes["xaxis2"]["dtick"] = 1
    axes["yaxis"] = {"autorange": "reversed"}
    return figure(safe(title), traces, x, y, 240, selects, **axes)
