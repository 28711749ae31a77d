"""The residual stream, any hook point, and one token's place among many prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from icl_lens.analyses.one_prompt import inspection
from icl_lens.errors import InputError
from icl_lens.reports.explorer.drawing import (
    SIGNED,
    Json,
    View,
    figure,
    heat,
    outline,
    plain,
    printed,
    safe,
)
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.names import INK

N_SHOWN = 400


def view(state: State, workspace: Workspace) -> View:
    model, prompt, tokens = state.model, prompt_of(state), state.tokens
    names = [*model.layer_hooks, state.hook]
    _, cache = model.run_with_cache(prompt.x, prompt.y, names_filter=names)
    resid = torch.stack([cache[name][0, : len(tokens)] for name in model.layer_hooks])
    norms = resid.norm(dim=-1)
    top = float(norms.float().nan_to_num(0, 0).quantile(0.97))
    stream = figure(
        "The residual stream's norm",
        [heat(norms, tokens, range(len(resid)), zmin=0, zmax=top)],
        *("token", "layer", 270, "token layer"),
        shapes=[outline(state.token, state.layer)],
    )
    code = [
        "_, cache = model.run_with_cache(x, y)",
        "resid = torch.stack([cache[name][0] for name in model.layer_hooks])",
        f"norms = resid[:, :{len(tokens)}].norm(dim=-1)",
        f"activation = cache[{state.hook!r}][0]",
    ]
    at_hook, expression = _hook_point(state, cache[state.hook][0])
    code += [f"activation = {expression}", *printed("norms", "activation")]
    figures, headline = [stream, at_hook], ""
    try:
        many = workspace.population(state.name)
        figures.append(_among_many(state, many, resid[state.layer, state.token]))
        code += [
            f"many = icl_lens.sample(model, {inspection.N_MANY}, k={state.k}, "
            f"seed={inspection.MANY_SEED})",
            f"name = model.layer_hooks[{state.layer}]",
            "_, theirs = model.run_with_cache(many.x, many.y, names_filter=name)",
            f"cloud = theirs[name][:, {state.token}]",
            "axes = torch.linalg.svd(cloud - cloud.mean(0), full_matrices=False).Vh[:2]",
            "axes = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()",
            f"plane = (cloud[:{N_SHOWN}] - cloud.mean(0)) @ axes.T",
            f"star = (resid[{state.layer}, {state.token}] - cloud.mean(0)) @ axes.T",
            f"values = icl_lens.target_values({state.target!r}, model, many, {state.target_k})",
            f"colour = values[:{N_SHOWN}, {state.output - 1}]",
            *printed("plane", "star", "colour"),
        ]
    except InputError as error:
        headline = f"No PCA: {error}"
    how = (
        "Click the top map to select a layer and token. In the PCA each point is one prompt, and a "
        "smooth run of colour means that the target lies along the two main axes."
    )
    return View(how, figures, code, headline)


def _hook_point(state: State, values: Tensor) -> tuple[Json, str]:
    """Maps the chosen hook point: for attention one token's row, and for cells their norms. Also
    returns Python that makes that map from `activation`."""
    tokens, model, n = state.tokens, state.model, len(state.tokens)
    names: Sequence[str | int]
    if state.hook.endswith(("hook_pattern", "hook_attn_scores")):
        grid, rows = values[:, state.token, : len(tokens)], f"from {tokens[state.token]}, by head"
        names = [f"H{head}" for head in range(len(grid))]
        expression = f"activation[:, {state.token}, :{n}]"
    elif model.d_cell and (values.shape[1:] == (model.d_model,) or "hook_cells" in state.hook):
        cells = values.flatten(1)[: len(tokens), : model.n_dims * model.d_cell]
        cells = cells.unflatten(1, (model.n_dims, -1))
        grid, rows, names = cells.norm(dim=-1).T, "norm of the cell", range(1, model.n_dims + 1)
        expression = f"activation.flatten(1)[:{n}, :{model.n_dims * model.d_cell}]"
        expression += f".unflatten(1, ({model.n_dims}, -1)).norm(dim=-1).T"
    else:
        grid = values[: len(tokens)].flatten(1).T
        rows, names, expression = "coordinate", range(len(grid)), f"activation[:{n}].flatten(1).T"
    finite = grid[grid.isfinite()].float()
    top = float(finite.abs().quantile(0.99)) if len(finite) else 1.0
    is_signed = bool((finite < 0).any())
    drawn = heat(grid, tokens, names, is_signed, zmin=-top if is_signed else 0, zmax=top)
    height = 270 if len(grid) <= 64 else 420
    layout: Json = {"shapes": [outline(state.token, None)]}
    return figure(safe(state.hook), [drawn], "token", rows, height, "token", **layout), expression


def _among_many(state: State, many: inspection.Population, own: Tensor) -> Json:
    model = state.model
    if state.target not in model.task.default_targets:
        raise InputError(f"the values of '{state.target}' are not stored with its probes.")
    values = many.values(state.target, state.target_k)[:N_SHOWN]
    if state.output > values.shape[1]:
        raise InputError(f"{state.target} has only {values.shape[1]} components.")
    project = many.plane(state.layer, state.k, state.token)
    plane = project(many.resid(state.layer, state.k, state.token)[:N_SHOWN])
    here, shares = project(own), project.shares
    name = f"{safe(state.target)}[{state.output}]"
    colours = plain(values[:, state.output - 1])
    shades = {"color": colours, "colorscale": SIGNED, "cmid": 0, "size": 5}
    shades["line"] = {"color": "#999", "width": 0.4}
    shades["colorbar"] = {"thickness": 10, "title": {"text": name}}
    cloud = {"x": plain(plane[:, 0]), "y": plain(plane[:, 1]), "marker": shades}
    cloud["hovertemplate"] = "%{x:.4g}, %{y:.4g}: %{marker.color:.4g}<extra></extra>"
    title = f"Layer {state.layer} at {state.tokens[state.token]}, over many prompts (★ is this one)"
    first, second = (f"PC {i + 1} ({share:.0%} of the variance)" for i, share in enumerate(shares))
    traces = [{"type": "scatter", "mode": "markers", **cloud}]
    return figure(title, traces, first, second, 340, showlegend=False, **_star(here, plane))


def _star(here: Tensor, plane: Tensor) -> Json:
    """Returns a layout that marks `here`. As an annotation within set ranges, the mark can move
    without the cloud being drawn again."""
    if not (points := torch.cat([plane, here[None]])).isfinite().all():
        return {}
    (x, y), (low, high) = here.tolist(), points.aminmax(dim=0)
    margin = 0.07 * (high - low).where(high > low, 1)
    across, up = plain(torch.stack([low - margin, high + margin], dim=1))
    star = {"x": x, "y": y, "text": "★", "showarrow": False, "font": {"size": 22, "color": INK}}
    star["hovertext"] = f"this prompt: {x:.4g}, {y:.4g}"
    return {"annotations": [star], "xaxis": {"range": across}, "yaxis": {"range": up}}
