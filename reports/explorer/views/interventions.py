"""Breaking the model: predictions before and after an ablation, a patch or a written value."""

from dataclasses import dataclass, field

import pandas as pd
import torch
from torch import Tensor

from icl_lens.analyses.causal.controls import TESTED
from icl_lens.analyses.causal.interventions import INTERVENTIONS
from icl_lens.analyses.one_prompt import inspection
from icl_lens.analyses.one_prompt.inspection import (
    MANY_SEED,
    N_FOR_MEANS,
    N_MANY,
)
from icl_lens.analyses.one_prompt.writing import N_FOR_FITTING
from icl_lens.errors import InputError
from icl_lens.models.heads import components
from icl_lens.models.hooks import Hook, overwrite
from icl_lens.probes.targets.named import target
from icl_lens.reports.explorer.drawing import Json, View, bar, figure, line, safe
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.views.predictions import along_the_prompt, by_layer
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.names import GREEN, GREY, INK, VERMILION, label
from icl_lens.reports.sections.causal.swaps import controls_of, why_untestable
from icl_lens.reports.wording import with_interval
from icl_lens.tasks.prompts import Prompts

MANY = f"many = icl_lens.sample(model, {N_MANY}, k={{}}, seed={MANY_SEED})"
SET = [
    "def set_to(value, *index):",
    "    def hook_function(activation, hook):",
    "        activation = activation.clone()",
    "        activation[:, *index] = value",
    "        return activation",
    "    return hook_function",
]


@dataclass(frozen=True)
class Change:
    says: str
    hooks: list[Hook] = field(default_factory=list)
    code: list[str] = field(default_factory=lambda: ["hooks = []"])
    aim: tuple[str, Tensor] | None = None
    """Predictions that the change would give if it carried the whole answer."""
    figure: Json | None = None


def view(state: State, workspace: Workspace) -> View:
    model, prompt = state.model, prompt_of(state)
    try:
        action = {"ablate": _ablate, "patch": _patch, "write": _write}[state.action]
        change = action(state, prompt, workspace)
    except InputError as error:
        change = Change(str(error))
    runs = {"before": (INK, []), **({"after": (VERMILION, change.hooks)} if change.hooks else {})}
    ks, layers, says = range(state.k + 1), range(model.n_layers + 1), change.says
    answers = {n: inspection.answers_along(model, prompt, hooks) for n, (_, hooks) in runs.items()}
    along = [line(name, ks, answers[name], ink) for name, (ink, _) in runs.items()]
    before, after = (
        float(answers.get(name, answers["before"])[-1]) for name in ("before", "after")
    )
    headline = f"Answer to the query: {before:.4f}" + (f" → {after:.4f}" if change.hooks else "")
    if change.aim:
        along.append(line(change.aim[0], ks, change.aim[1], GREEN, mode="markers"))
        should = float(change.aim[1][-1]) - before
        headline += f". It moved {after - before:+.3f}, and should move {should:+.3f}."
    figures = [along_the_prompt("Predictions along the prompt", state, prompt, along)]
    try:
        depth = [
            line(name, layers, inspection.answers_by_layer(model, prompt, state.k, hooks), ink)
            for name, (ink, hooks) in runs.items()
        ]
        figures.append(by_layer("The query's answer, layer by layer", state, depth))
    except InputError as error:
        says += f" {error}"
    code = [
        *(["", *SET, ""] if change.hooks else []),
        *change.code,
        "before = model.predict(x, y)",
        "after = model.run_with_hooks(x, y, fwd_hooks=hooks)",
        "print(before[0, -1], after[0, -1])",
    ]
    how = f"{says} One prompt is an illustration; the attribute command measures effects."
    return View(how, [*figures, *filter(None, [change.figure])], code, headline)


def _ablate(state: State, prompt: Prompts, workspace: Workspace) -> Change:
    model = state.model
    if model.heads is None:
        return Change(f"Nothing can be ablated: {state.name} does not expose its heads and MLPs.")
    if not state.ablate:
        return Change("Choose heads or MLPs, and each one's output is replaced by its mean.")
    code = [
        MANY.format(state.k),
        f"_, cache = model.run_with_cache(many.x[:{N_FOR_MEANS}], many.y[:{N_FOR_MEANS}])",
    ]
    code.append("hooks = []")
    for one in (one for one in components(model) if one.name in state.ablate):
        head = "" if one.head is None else f", {one.index}"
        code.append(f"mean = cache[{one.hook!r}].mean(0)[:{head}]")
        code.append(f"hooks.append(({one.hook!r}, set_to(mean, slice(None){head})))")
    hooks = inspection.ablations(workspace.population(state.name), state.ablate, state.k)
    return Change(
        f"{', '.join(state.ablate)}: replaced by the mean over many prompts.", hooks, code
    )


def _patch(state: State, prompt: Prompts, workspace: Workspace) -> Change:
    model, place = state.model, f"layer {state.layer} at {state.tokens[state.token]}"
    if state.donor is None:
        return Change(f"Give a seed for a second prompt, and {place} is taken from it.")
    donor = inspection.relabel(model.task, prompt.x, state.donor)
    code = [
        f"donor = icl_lens.sample(model, x=x, seed={state.donor})",
        f"name = model.layer_hooks[{state.layer}]",
        f"theirs = model.run_with_cache(donor.x, donor.y)[1][name][:, {state.token}]",
        f"hooks = [(name, set_to(theirs, {state.token}))]",
    ]
    hooks = [_setting(state, inspection.token_of(model, donor, state.layer, state.token))]
    says = f"The stream in {place} comes from a prompt with the same points and other labels."
    return Change(says, hooks, code, ("second prompt", model.predict(donor.x, donor.y)[0]))


def _setting(state: State, value: Tensor) -> Hook:
    return state.model.layer_hooks[state.layer], overwrite(state.token, value)


def _write(state: State, prompt: Prompts, workspace: Workspace) -> Change:
    model, k, name = state.model, state.target_k, label(state.target)
    if state.target not in model.task.default_targets:
        raise InputError(f"The values of '{state.target}' are not stored with its probes.")
    writer = workspace.writer(state.name)
    probe = writer.probe(state.target, state.layer, state.k, state.token)
    own = inspection.token_of(model, prompt, state.layer, state.token)
    place, outputs = f"layer {state.layer} at {state.tokens[state.token]}", len(probe.bias)
    says = f"The probe below reads {name} from {place} alone, with a held-out R² of {probe.r2:.2f}."
    swaps = writer.swaps(state.target, state.k)
    here = swaps[(swaps["layer"] == state.layer) & (swaps["position"] == state.token)]
    says += " " + (_swap_test(here) if len(here) else _not_held(state, is_elsewhere=len(swaps) > 0))
    components = [str(i + 1) for i in range(outputs)]
    bars = [bar("read now", components, probe(own)[0], GREY)]
    axis = {"type": "category"}
    title = safe(f"The probe that is written into: {name}, {place}")
    shown = figure(title, bars, "component", "", 220, xaxis=axis, showlegend=True)
    if len(state.weights or ()) != outputs:
        got = f" There are {len(state.weights)} now." if state.weights else ""
        return Change(f"Type {outputs} numbers to write.{got} {says}", figure=shown)
    wanted = torch.tensor(state.weights, device=model.device)
    changed = probe.written(own, wanted)
    bars.append(bar("once written", components, probe(changed)[0], VERMILION))
    code = [
        f"{MANY.format(state.k)}[:{N_FOR_FITTING}]",
        f"name = model.layer_hooks[{state.layer}]",
        "_, cache = model.run_with_cache(many.x, many.y, names_filter=name)",
        f"h = cache[name][:, {state.token}].double()",
        f"v = icl_lens.target_values({state.target!r}, model, many, {k}).double()",
        "centred = h - h.mean(0)",
        "gram = centred.T @ centred",
        "ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram))",
        "probe = torch.linalg.solve(gram + ridge, centred.T @ v)",
        f"own = model.run_with_cache(x, y)[1][name][:, {state.token}].double()",
        f"missing = torch.tensor({state.weights}) - (own - h.mean(0)) @ probe - v.mean(0)",
        "changed = own + missing @ torch.linalg.pinv(centred @ probe) @ centred",
        f"hooks = [(name, set_to(changed, {state.token}))]",
    ]
    has_aim = len(here) and target(state.target, model.task, model.n_points).is_weights
    aim = ("your w · x", prompt.x[0] @ wanted) if has_aim else None
    return Change(says, [_setting(state, changed)], code, aim, shown)


def _swap_test(here: pd.DataFrame) -> str:
    row = here.iloc[0]
    if row["use_test"] != TESTED:
        return f"Whether it is used cannot be tested here. {why_untestable(here)}"
    return (
        f"Over {row['n_prompts']} pairs of prompts, taking these directions from another prompt "
        f"has a transfer of T = {with_interval(row, 'effect')}, and "
        f"{controls_of(row, INTERVENTIONS)}. "
        "What usually moves with the target is moved too, so this does not show that it is used."
    )


def _not_held(state: State, is_elsewhere: bool) -> str:
    where = "This token is not" if is_elsewhere else "No token at any layer is"
    return (
        f"{where} found to hold {label(state.target)} of all {state.k} examples, so writing here "
        "only disturbs the stream, and the answer is not expected to follow your values."
    )
