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
from icl_lens.errors import InputError
from icl_lens.models.heads import components
from icl_lens.models.hooks import Hook, overwrite
from icl_lens.probes.targets.named import target
from icl_lens.reports.explorer.drawing import (
    Json,
    View,
    bar,
    figure,
    line,
    number,
    printed,
    safe,
    values_of,
)
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.views.predictions import BY_LAYER, along_the_prompt, by_layer
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.names import GREEN, GREY, INK, VERMILION, label
from icl_lens.reports.sections.causal.swaps import controls_of, why_untestable
from icl_lens.reports.wording import with_interval
from icl_lens.tasks.prompts import Prompts

MANY = f"many = icl_lens.sample(model, {N_MANY}, k={{}}, seed={MANY_SEED})"
NO_TRANSFER = (
    "Another prompt's value of it need not bring that prompt's answer, so its use is not tested "
    "here. The report says whether a swap shows it to be used."
)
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
    code: list[str] = field(default_factory=list)
    """Python that makes `hooks` and `aim`, and prints what `figure` draws."""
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
    headline = f"Answer to the query: {number(before)}"
    headline += f" → {number(after)}" if change.hooks else ""
    if change.aim:
        along.append(line(change.aim[0], ks, change.aim[1], GREEN, mode="markers"))
        should = float(change.aim[1][-1]) - before
        moved, wanted = number(after - before, "+.3f"), number(should, "+.3f")
        headline += f". It moved {moved}, and should move {wanted}."
    figures = [along_the_prompt("Predictions along the prompt", state, prompt, along)]
    code = [*(["", *SET, ""] if change.hooks else []), *change.code, "before = model.predict(x, y)"]
    code += ["after = model.run_with_hooks(x, y, fwd_hooks=hooks)"] if change.hooks else []
    code += printed(*runs, "truth", "y", *(["aim"] if change.aim else []))
    try:
        depth = [
            line(name, layers, inspection.answers_by_layer(model, prompt, state.k, hooks), ink)
            for name, (ink, hooks) in runs.items()
        ]
        figures.append(by_layer("The query's answer, layer by layer", state, depth))
        code += [
            *BY_LAYER,
            *printed("by_layer(x, y)", *["by_layer(x, y, hooks)"] * bool(change.hooks)),
        ]
    except InputError as error:
        says += f" {error}"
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
        "aim = model.predict(donor.x, donor.y)",
    ]
    hooks = [_setting(state, inspection.token_of(model, donor, state.layer, state.token))]
    says = f"The stream in {place} comes from a prompt with the same points and other labels."
    return Change(says, hooks, code, ("second prompt", model.predict(donor.x, donor.y)[0]))


def _setting(state: State, value: Tensor) -> Hook:
    return state.model.layer_hooks[state.layer], overwrite(state.token, value)


def _write(state: State, prompt: Prompts, workspace: Workspace) -> Change:
    model = state.model
    if state.target not in model.task.default_targets:
        raise InputError(f"The values of '{state.target}' are not stored with its probes.")
    writer, chosen = workspace.writer(state.name), target(state.target, model.task, model.n_points)
    name = values_of(chosen)
    probe = writer.probe(state.target, state.layer, state.k, state.token)
    own = inspection.token_of(model, prompt, state.layer, state.token)
    place, outputs = f"layer {state.layer} at {state.tokens[state.token]}", len(probe.bias)
    says = f"The probe below reads {name} from {place} alone, with a held-out R² of {probe.r2:.2f}."
    swaps = writer.swaps(state.target, state.k)
    here = swaps[(swaps["layer"] == state.layer) & (swaps["position"] == state.token)]
    if not len(here):
        says += f" {_not_held(state, swaps)}"
    else:
        says += f" {_swap_test(here) if chosen.settles_answer else NO_TRANSFER}"
    components = [str(i + 1) for i in range(outputs)]
    bars = [bar("read now", components, probe(own)[0], GREY)]
    axis = {"type": "category"}
    title = safe(f"The probe that is written into: {name}, {place}")
    shown = figure(title, bars, "component", "", 220, xaxis=axis, showlegend=True)
    site = f"layer={state.layer}, position={state.token}, k={state.k}"
    code = [
        f"probe = icl_lens.token_probe({state.target!r}, model, {site})",
        f"name = model.layer_hooks[{state.layer}]",
        f"own = model.run_with_cache(x, y)[1][name][:, {state.token}]",
        *printed("probe(own)"),
    ]
    if len(state.weights or ()) != outputs:
        wanted_numbers = "a number" if outputs == 1 else f"{outputs} numbers"
        got = f" There are {len(state.weights)} now." if state.weights else ""
        return Change(f"Type {wanted_numbers} to write.{got} {says}", code=code, figure=shown)
    wanted = torch.tensor(state.weights, device=model.device)
    changed = probe.written(own, wanted)
    bars.append(bar("once written", components, probe(changed)[0], VERMILION))
    code += [
        f"wanted = torch.tensor({state.weights}, device=own.device)",
        "changed = probe.written(own, wanted)",
        f"hooks = [(name, set_to(changed, {state.token}))]",
        *printed("probe(changed)"),
    ]
    has_aim = len(here) and chosen.is_weights
    aim = ("your w · x", prompt.x[0] @ wanted) if has_aim else None
    code += ["aim = x[0] @ wanted"] if has_aim else []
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


def _not_held(state: State, swaps: pd.DataFrame) -> str:
    where, better = "No token at any layer is", ""
    for best in swaps[:1].itertuples():
        where = "This token is not"
        better = f" Try layer {best.layer} at {state.tokens[best.position]}."
    return (
        f"{where} found to hold {label(state.target)} of all {state.k} examples, so writing here "
        f"only disturbs the stream, and the answer is not expected to follow your values.{better}"
    )
