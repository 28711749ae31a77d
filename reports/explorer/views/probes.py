"""The map of fitted probes, and one probe at work on this prompt."""

import torch

from icl_lens.analyses.one_prompt.inspection import longest_shown
from icl_lens.probes.targets.named import target
from icl_lens.reports.explorer.drawing import Json, View, bar, figure, heat, outline, safe
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Key, ScoredProbe, Workspace
from icl_lens.reports.names import GREY, INK, colour, label

HOW_TO_READ = (
    "Each square is one probe's held-out R². Only those with a dot beat their floors; hover for "
    "the numbers. Click a square to select it."
)


def selected(state: State) -> Key:
    return state.target, state.head, state.layer, state.target_k


def view(state: State, workspace: Workspace) -> View:
    fitted, key = workspace.probes[state.name], selected(state)
    shown = {(layer, k): one for (*kind, layer, k), one in fitted.items() if kind == list(key[:2])}
    shown = {place: one for place, one in shown.items() if place[1] <= longest_shown(state.model)}
    figures, k = [_map(state, shown)], state.target_k
    place = f"Layer {state.layer}, k = {k}"
    if key not in fitted:
        headline = f"{place} has no probe yet. Fit it, or start with --results FOLDER."
        if workspace.fitting and workspace.is_fitting and workspace.fitting.key == key:
            headline = f"{place} is being fitted, with its controls."
        call = f"targets={state.target!r}, heads={state.head!r}, k={k}, layers=[0, {state.layer}]"
        return View(HOW_TO_READ, figures, [f"print(icl_lens.probe(model, {call}).table)"], headline)

    one, model, prompt = fitted[key], state.model, prompt_of(state)
    weights = one.probe.readout.position_weights
    bars = [bar("position weight", state.tokens[: len(weights)], weights, colour(state.target))]
    figures.append(figure("Where this probe looks", bars, "token", "position weight", 220))
    decoded = one.probe.apply(model, prompt.x, prompt.y)[0]
    outputs = [str(i + 1) for i in range(len(decoded))]
    bars = [bar("decoded", outputs, decoded, colour(state.target))]
    if state.target in model.task.default_targets:
        truth = target(state.target, model.task, model.n_points)
        if prompt.latents or not truth.is_latent:  # an uploaded prompt has no latents
            bars.append(bar("true", outputs, truth(prompt, k)[0], GREY))
    title = f"{safe(state.target)} on this prompt"
    figures.append(figure(title, bars, "component", "", 220, xaxis={"type": "category"}))
    code = [
        f"probe = {one.source}.probes[{key!r}]",
        "decoded = probe.apply(model, x, y)",
        "print(decoded)",
    ]
    return View(HOW_TO_READ, figures, code, f"{place}: {_scores(one)}")


def _scores(one: ScoredProbe) -> str:
    s = one.scores
    if s["single"] and s["single_floor_r2"] < s["floor_r2"]:
        return (
            f"R² = {s['r2']:.3f} [{s['low']:.3f}, {s['high']:.3f}]. At {s['token']} alone, "
            f"{s['single_r2']:.3f} beats its floor of {s['single_floor_r2']:.3f}."
        )
    verdict = "beats" if s["found"] else "does not beat"
    return (
        f"R² = {s['r2']:.3f} [{s['low']:.3f}, {s['high']:.3f}] {verdict} its floor of "
        f"{s['floor_r2']:.3f} ({label(s['floor'])})."
    )


def _map(state: State, shown: dict[tuple[int, int], ScoredProbe]) -> Json:
    layers, ks = range(state.model.n_layers + 1), range(1, longest_shown(state.model) + 1)
    r2 = torch.full((len(ks), len(layers)), torch.nan)
    words = [["not fitted"] * len(layers) for _ in ks]
    for (layer, k), one in shown.items():
        r2[k - 1, layer], words[k - 1][layer] = one.scores["r2"], _scores(one)
    shared: Json = {"text": words, "hovertemplate": "layer %{x}, k = %{y}: %{text}<extra></extra>"}
    shared |= {"xgap": 1, "ygap": 1}
    blank: Json = {"colorscale": [[0, "#f3f3f3"], [1, "#f3f3f3"]], "showscale": False}
    found = [place for place, one in shown.items() if one.scores["found"]]
    dots: Json = {"type": "scatter", "mode": "markers", "hoverinfo": "skip"}
    dots |= {"x": [layer for layer, _ in found], "y": [k for _, k in found]}
    dots["marker"] = {"color": "white", "size": 6, "line": {"color": INK, "width": 1}}
    traces = [
        heat(torch.zeros_like(r2), layers, ks, **blank, **shared),
        heat(r2, layers, ks, zmin=0, zmax=1, hoverongaps=False, **shared),
        dots,
    ]
    layout: Json = {"shapes": [outline(state.layer, state.target_k)], "showlegend": False}
    layout["xaxis"] = {"dtick": 1, "range": [-0.5, len(layers) - 0.5]}
    layout["yaxis"] = {"range": [0.5, len(ks) + 0.5]}
    title = f"{safe(state.target)}, {safe(state.head)} head"
    return figure(title, traces, "layer", "examples seen, k", 320, "layer k", **layout)
