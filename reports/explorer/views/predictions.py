"""The model's answers along the prompt, and layer by layer beside iterative algorithms."""

import torch

from icl_lens.analyses.inspection import trace
from icl_lens.errors import InputError
from icl_lens.reports.explorer.drawing import Json, View, figure, highlight, line
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.names import INK, algorithm_label, colour
from icl_lens.tasks.algorithms import algorithm, best_known
from icl_lens.tasks.iterates import FAMILIES, stable_step_size
from icl_lens.tasks.prompts import Prompts

STEPS = {"gd": range(1, 17), "newton": range(17)}
MARKS: Json = {"mode": "markers", "marker": {"symbol": "circle-open", "size": 11, "color": INK}}


def along_the_prompt(title: str, state: State, prompt: Prompts, lines: list[Json]) -> Json:
    ks = range(state.k + 1)
    shown = line("label shown", ks[:-1], prompt.y[0, :-1], mode="markers")
    shown["marker"] = {"symbol": "x-thin-open", "size": 7, "color": INK}
    traces = [*lines, line("truth", ks, prompt.clean[0], **MARKS), shown]
    layout: Json = {"shapes": [highlight(state.token_k)], "hovermode": "x unified"}
    return figure(title, traces, "examples seen, k", "y", selects="k", **layout)


def view(state: State, workspace: Workspace) -> View:
    model, prompt, k = state.model, prompt_of(state), state.token_k
    traced, ks = trace(model, prompt, k), range(state.k + 1)
    names = [best_known(model.task), "gd", "knn:3"]
    answers = {
        n: algorithm(n, model.task, model.n_points).predict(prompt.x, prompt.y)[0] for n in names
    }
    lines = [line("model", ks, traced.predictions), line(names[0], ks, answers[names[0]])]
    lines += [
        line(algorithm_label(n), ks, answers[n], colour(n), visible="legendonly") for n in names[1:]
    ]

    eta = stable_step_size(model.n_points - 1, model.n_dims)
    depth = [line("model", range(model.n_layers + 1), traced.by_layer)]
    caveat = ""
    for name, steps in STEPS.items() if k else ():
        try:
            weights = FAMILIES[name].iterates(prompt.x[:, :k], prompt.y[:, :k], eta, steps)
            depth.append(line(name, steps, weights[:, 0] @ prompt.x[0, k].double()))
        except InputError:
            caveat = " An algorithm that diverges on this prompt is left out."
    level = torch.full((2,), float(answers[names[0]][k]))
    depth.append(line(names[0], [0, max(16, model.n_layers)], level, mode="lines"))
    depth[-1]["line"]["dash"] = "dash"
    title = f"The answer after {k} examples, layer by layer"
    layout: Json = {"shapes": [highlight(state.layer)], "hovermode": "x unified"}
    return View(
        "Above, each point is predicted from the examples before it. Below, the model's own "
        f"read-out is applied to each layer. Click either to select a token or a layer.{caveat}",
        [
            along_the_prompt("Predictions along the prompt", state, prompt, lines),
            figure(title, depth, "layer, or step", "prediction", selects="layer", **layout),
        ],
        [
            "predictions, cache = model.run_with_cache(x, y)",
            f"reference = icl_lens.reference({names[0]!r}, model, x, y)",
            "by_layer = []",
            "for name in model.layer_hooks:",
            "    early = [(model.layer_hooks[-1], lambda resid, hook: cache[name])]",
            f"    by_layer.append(model.run_with_hooks(x, y, fwd_hooks=early)[0, {k}].item())",
            *(
                f'{name} = [icl_lens.reference(f"{name}:{{t}}", model, x, y)[0, {k}]'
                f" for t in {steps}]"
                for name, steps in STEPS.items()
                if not caveat
            ),
        ],
        f"Answer to the query: {traced.predictions[-1]:.4f}",
    )
