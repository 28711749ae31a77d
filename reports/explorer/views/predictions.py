"""The model's answers along the prompt, and layer by layer beside iterative algorithms."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from icl_lens.analyses.one_prompt.inspection import answers_along, answers_by_layer
from icl_lens.errors import InputError
from icl_lens.reports.explorer.drawing import Json, View, figure, highlight, line, number, printed
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.names import INK, algorithm_label, colour, label
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.iterates import FAMILIES
from icl_lens.tasks.references.named import algorithm
from icl_lens.tasks.task import Task

STEPS = {"gd": range(1, 17), "newton": range(17)}
FAR = 5
MARKS: Json = {"mode": "markers", "marker": {"symbol": "circle-open", "size": 11, "color": INK}}
BY_LAYER = [
    "",
    "def by_layer(x, y, hooks=()):",
    "    with model.hooks(fwd_hooks=list(hooks)):",
    "        _, cache = model.run_with_cache(x, y)",
    "    answers = []",
    "    for name in model.layer_hooks:",
    "        early = [(model.layer_hooks[-1], lambda resid, hook: cache[name])]",
    "        answers.append(model.run_with_hooks(x, y, fwd_hooks=early)[0, -1].item())",
    "    return answers",
    "",
]


def along_the_prompt(title: str, state: State, prompt: Prompts, lines: list[Json]) -> Json:
    ks = range(state.k + 1)
    shown = line("label shown", ks[:-1], prompt.y[0, :-1], mode="markers")
    shown["marker"] = {"symbol": "x-thin-open", "size": 7, "color": INK}
    traces = [*lines, line("truth", ks, prompt.clean[0], **MARKS), shown]
    layout: Json = {"shapes": [highlight(state.picked_k)], "hovermode": "x unified"}
    return figure(title, traces, "examples seen, k", "y", selects="k", **layout)


def by_layer(title: str, state: State, lines: list[Json], x: str = "layer") -> Json:
    layout: Json = {"shapes": [highlight(state.layer)], "hovermode": "x unified"}
    return figure(title, lines, x, "prediction", selects="layer", showlegend=True, **layout)


def view(state: State, workspace: Workspace) -> View:
    model, prompt, k = state.model, prompt_of(state), state.picked_k
    ours, ks, caveats = answers_along(model, prompt), range(state.k + 1), []
    far = FAR * torch.cat([ours.nan_to_num(0, 0, 0), prompt.y[0, :-1]]).abs().max()

    def near(name: str, compute: Callable[[], Tensor]) -> Tensor | None:
        """Returns an algorithm's values without those that would stretch the axes far out."""
        try:
            values = compute()
        except InputError as error:
            caveats.append(f"{algorithm_label(name)} is left out. {error}")
            return None
        if not (values.abs() <= far).all():
            caveats.append(f"{label(name)} is left out where it runs far off the chart.")
        return values.where(values.abs() <= far, torch.nan)

    names, answers = _references(model.task), {}
    for name in names:
        predict = algorithm(name, model.task, model.n_points).predict
        if (values := near(name, partial(predict, prompt.x, prompt.y))) is not None:
            answers[name] = values[0]
    lines = [line("model", ks, ours)]
    for name, values in answers.items():
        shown = True if len(lines) == 1 else "legendonly"
        lines.append(line(algorithm_label(name), ks, values, colour(name), visible=shown))
    figures = [along_the_prompt("Predictions along the prompt", state, prompt, lines)]
    code = ["predictions = model.predict(x, y)", *printed("predictions", "truth", "y")]
    code += [
        f"for name in {list(answers)}:",
        "    print(name, icl_lens.reference(name, model, x, y))",
    ]
    try:
        depth = [line("model", range(model.n_layers + 1), answers_by_layer(model, prompt, k))]
    except InputError as error:
        caveats.append(str(error))
    else:
        code += [*BY_LAYER, f"print('by layer', by_layer(x[:, :{k + 1}], y[:, :{k + 1}]))"]
        eta = workspace.population(state.name).step_size
        for name, steps in STEPS.items() if k and model.task.suits_solvers else ():
            if (values := near(name, partial(_iterates, name, prompt, k, eta))) is not None:
                depth.append(line(name, steps, values))
                call = f'icl_lens.reference(f"{name}:{{t}}", model, x, y)[0, {k}].item()'
                code.append(f"print({name!r}, [{call} for t in {steps}])")
        for name, values in list(answers.items())[:1]:
            ends = [0, max(max(one["x"]) for one in depth)]
            depth.append(line(name, ends, values[k].expand(2), mode="lines"))
            depth[-1]["line"]["dash"] = "dash"
        title = f"The answer after {k} examples, layer by layer"
        figures.append(by_layer(title, state, depth, "layer, or step"))
    how = (
        "Above, each point is predicted from the examples before it. Below, the model's own "
        "read-out is applied to each layer. Click either to select a k or a layer."
    )
    headline = f"Answer to the query: {number(ours[-1])}"
    return View(" ".join([how, *caveats]), figures, code, headline)


def _references(task: Task) -> list[str]:
    if task.suits_solvers:
        return [task.best_reference, "gd", "knn:3"]
    return [name for name in task.default_references if name.startswith(("bayes", "tree", "knn"))]


def _iterates(name: str, prompt: Prompts, k: int, eta: float) -> Tensor:
    weights = FAMILIES[name].iterates(prompt.x[:, :k], prompt.y[:, :k], eta, STEPS[name])
    return weights[:, 0] @ prompt.x[0, k].double()
