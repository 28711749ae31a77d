"""Where every head looks."""

import math

import torch

from icl_lens.models.heads import HOW_HEADS_ARE_FOUND
from icl_lens.reports.explorer.drawing import Json, View, figure, heat, outline, printed
from icl_lens.reports.explorer.prompt import prompt_of
from icl_lens.reports.explorer.state import State
from icl_lens.reports.explorer.workspace import Workspace

HOVER = "%{y} attends to %{x}: %{z:.5g}<extra></extra>"


def view(state: State, workspace: Workspace) -> View:
    model, prompt, tokens = state.model, prompt_of(state), state.tokens
    if (heads := model.heads) is None:
        absent = f"There is no attention to show: {state.name} does not expose its heads."
        return View(f"{absent} {HOW_HEADS_ARE_FOUND}")
    patterns = heads.values(*model.checked(prompt.x, prompt.y), "pattern")[0]
    blocks = sorted({head.block for head in heads.attention})
    block, signed = min(blocks, key=lambda b: abs(b + 1 - state.layer)), bool((patterns < 0).any())
    rows, own = [head.name for head in heads.attention], heads.of_block(block)
    first, attended = rows.index(own[0].name), patterns[:, state.token]
    hooks = list(dict.fromkeys(head.hook_of("pattern") for head in heads.attention))
    shown = patterns[first : first + len(own)]
    top = (
        float(torch.cat([shown.flatten(), attended.flatten()]).nan_to_num(0, 0, 0).abs().max()) or 1
    )
    scale = {"zmin": -top * signed, "zmax": top, "hovertemplate": HOVER}
    overview = figure(
        f"What {tokens[state.token]} attends to, in every head",
        [heat(attended, tokens, rows, signed, showscale=False, **scale)],
        *("source token", "head", max(260, 9 * len(rows)), "- head"),
        shapes=[outline(None, first, len(own))],
    )
    how = (
        "Each row is a token, and shows how much it attends to those it can see. Click a row to "
        "select its token, or a head in the lower map to select its layer. Both have the "
        "same colour scale."
    )
    if len({head.attention for head in own}) > 1:
        how += " This block attends more than once, and a token is blank where it takes no part."
    return View(
        how,
        [_one_block(state, shown, block, signed, scale), overview],
        [
            "_, cache = model.run_with_cache(x, y)",
            f"patterns = torch.cat([cache[name][0] for name in {hooks}])",
            f"patterns = patterns[:, :{len(tokens)}, :{len(tokens)}]",
            f"in_block = patterns[{first}:{first + len(own)}]",
            f"attended = patterns[:, {state.token}]",
            *printed("in_block", "attended"),
        ],
        ""
        if state.layer == block + 1
        else f"No heads write layer {state.layer}, so these are layer {block + 1}'s.",
    )


def _one_block(state: State, patterns: torch.Tensor, block: int, signed: bool, scale: Json) -> Json:
    columns = min(2 if len(patterns) <= 4 else 4, len(patterns))
    rows = math.ceil(len(patterns) / columns)
    traces = []
    layout: Json = {"shapes": [], "annotations": []}
    for head, pattern in enumerate(patterns):
        n = str(head + 1) if head else ""
        x, y = f"x{n}", f"y{n}"
        style = {"xaxis": x, "yaxis": y, "showscale": not head, **scale}
        traces.append(heat(pattern, state.tokens, state.tokens, signed, **style))
        ticks = {"showgrid": False, "tickfont": {"size": 8}, "dtick": 1 + len(pattern) // 34}
        # Plotly makes every tick anew at each edit, so the panels share their tokens' names.
        is_lowest, is_left = head + columns >= len(patterns), not head % columns
        layout[f"xaxis{n}"] = ticks | {"tickangle": -90, "visible": is_lowest}
        layout[f"yaxis{n}"] = ticks | {"autorange": "reversed", "visible": is_left}
        layout["shapes"].append(outline(None, state.token) | {"xref": f"{x} domain", "yref": y})
        corner = {"x": 1, "y": 1, "xref": f"{x} domain", "yref": f"{y} domain", "showarrow": False}
        layout["annotations"].append({"text": f"<b>L{block}H{head}</b>", **corner})
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.04, "ygap": 0.04}
    title = f"The heads of block {block}, which writes layer {block + 1}"
    return figure(title, traces, "", "", 60 + 340 * rows, "- token", grid=grid, **layout)
