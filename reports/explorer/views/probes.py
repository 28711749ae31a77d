"""The map of fitted probes, and one probe at work on this prompt."""

import html
import textwrap
from functools import lru_cache

import pandas as pd
import torch

from icl_lens.analyses.one_prompt.inspection import longest_shown
from icl_lens.probes.targets.named import target
from icl_lens.reports.explorer.drawing import (
    Json,
    View,
    bar,
    figure,
    heat,
    outline,
    printed,
    safe,
    values_of,
)
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Key, ScoredProbe, Workspace
from icl_lens.reports.names import GREY, INK, colour
from icl_lens.reports.sections.decoding.places import RULE

HOW_TO_READ = (
    "Each square is one probe's held-out R². Only those with a mark beat their floors, and a star "
    "means that another target could account for it. Hover for the numbers, and click to select. "
    f"The rule: {RULE}."
)
WIDEST_HOVER = 60


def selected(state: State) -> Key:
    return state.target, state.head, state.layer, max(state.model.fewest_examples, state.picked_k)


def view(state: State, workspace: Workspace) -> View:
    fitted, key = workspace.probes[state.name], selected(state)
    shown = {(layer, k): one for (*kind, layer, k), one in fitted.items() if kind == list(key[:2])}
    shown = {place: one for place, one in shown.items() if place[1] <= longest_shown(state.model)}
    figures, k = [_map(state, shown)], key[-1]
    sources, place = (
        list(dict.fromkeys(one.source for one in shown.values())),
        f"Layer {state.layer}, k = {k}",
    )
    call = f"targets={state.target!r}, heads={state.head!r}, k={k}, layers=[0, {state.layer}]"
    code = [
        f"results = [{', '.join(sources or [f'icl_lens.probe(model, {call})'])}]",
        "for one in results:",
        "    places = one.decided['probe_verdicts'].set_index(['target', 'head'])",
        f"    places = places.loc[[{key[:2]!r}]]",
        "    print(places.pivot(index='k', columns='layer', values='r2'))",
    ]
    if key not in fitted:
        headline = f"{place} has no probe yet. Fit it, or start with --results FOLDER."
        if workspace.fitting and workspace.is_fitting and workspace.fitting.key == key:
            headline = f"{place} is being fitted, with its controls."
        return View(HOW_TO_READ, figures, code, headline)

    one, model, prompt = fitted[key], state.model, prompt_of(state)
    weights = one.probe.readout.position_weights
    tokens = model.token_map(k).names[: len(weights)]
    bars = [bar("position weight", tokens, weights, colour(state.target))]
    figures.append(figure("Where this probe looks", bars, "token", "position weight", 220))
    decoded = one.probe.apply(model, prompt.x, prompt.y)[0]
    outputs = [str(i + 1) for i in range(len(decoded))]
    bars = [bar("decoded", outputs, decoded, colour(state.target))]
    code += [
        f"probe = results[{sources.index(one.source)}].probes[{key!r}]",
        "decoded = probe.apply(model, x, y)",
        *printed("probe.readout.position_weights", "decoded"),
    ]
    name = state.target
    if state.target in model.task.default_targets:
        name = values_of(truth := target(state.target, model.task, model.n_points))
        if prompt.latents or not truth.is_latent:  # an uploaded prompt has no latents
            bars.append(bar("true", outputs, truth(prompt, k)[0], GREY))
            code.append(
                f"print('true', icl_lens.target_values({state.target!r}, model, prompt, {k}))"
            )
    title = f"On this prompt: {safe(name)}"
    figures.append(figure(title, bars, "component", "", 220, xaxis={"type": "category"}))
    return View(HOW_TO_READ, figures, code, f"{place}. {one.words}")


@lru_cache(maxsize=4096)
def _for_hover(words: str) -> str:
    return "<br>".join(textwrap.wrap(html.escape(words, quote=False), WIDEST_HOVER))


def _map(state: State, shown: dict[tuple[int, int], ScoredProbe]) -> Json:
    layers, ks = range(state.model.n_layers + 1), range(1, longest_shown(state.model) + 1)
    r2 = torch.full((len(ks), len(layers)), torch.nan)
    words = [["not fitted"] * len(layers) for _ in ks]
    for (layer, k), one in shown.items():
        r2[k - 1, layer], words[k - 1][layer] = one.scores["r2"], _for_hover(one.words)
    shared: Json = {
        "text": words,
        "hovertemplate": "layer %{x}, k = %{y}<br>%{text}<extra></extra>",
    }
    shared |= {"xgap": 1, "ygap": 1}
    blank: Json = {"colorscale": [[0, "#f3f3f3"], [1, "#f3f3f3"]], "showscale": False}
    found = [place for place, one in shown.items() if one.scores["found"]]
    dots: Json = {"type": "scatter", "mode": "markers", "hoverinfo": "skip"}
    dots |= {"x": [layer for layer, _ in found], "y": [k for _, k in found]}
    shapes = ["circle" if pd.isna(shown[place].scores["may_be"]) else "star" for place in found]
    dots["marker"] = {"color": "white", "size": 8, "symbol": shapes}
    dots["marker"]["line"] = {"color": INK, "width": 1}
    traces = [
        heat(torch.zeros_like(r2), layers, ks, **blank, **shared),
        heat(r2, layers, ks, zmin=0, zmax=1, hoverongaps=False, **shared),
        dots,
    ]
    layout: Json = {"shapes": [outline(*selected(state)[2:])], "showlegend": False}
    layout["xaxis"] = {"dtick": 1, "range": [-0.5, len(layers) - 0.5]}
    layout["yaxis"] = {"range": [0.5, len(ks) + 0.5]}
    title = f"{safe(state.target)}, {safe(state.head)} head"
    return figure(title, traces, "layer", "examples seen, k", 320, "layer k", **layout)
