"""The prompt that a state describes, as tensors, as table rows and as Python."""

import base64
from typing import Any

import torch

from icl_lens.analyses.behaviour.answers import scale_warnings
from icl_lens.analyses.one_prompt.inspection import Population, draw
from icl_lens.errors import InputError
from icl_lens.reports.explorer.state import State, points_text
from icl_lens.tasks.files.prompts import FilePrompt, format_prompt, parse_prompts
from icl_lens.tasks.prompts import Prompts

MOST_UPLOAD_BYTES = 500_000
MOST_QUERIES = 50


def prompt_of(state: State) -> Prompts:
    """Returns the state's one prompt. `clean` is NaN where the true label is not known."""
    if state.points:
        table = torch.tensor([state.points])
        clean, latents = torch.full(table.shape[:2], torch.nan), {}
    else:
        drawn = draw(state.model, 1, state.noise, state.seed, state.k)
        table = torch.cat([drawn.x, drawn.y[..., None]], dim=-1)
        clean, latents = drawn.clean, dict(drawn.latents)
    is_linear = "w" in latents and state.model.task.is_linear
    for (row, column), value in _edits(state).items():
        table[0, row, column] = value
        if column < state.model.n_dims:
            clean[0, row] = table[0, row, :-1] @ latents["w"][0] if is_linear else torch.nan
    return Prompts(table[..., :-1], table[..., -1], clean, latents).to(state.model.device)


def _edits(state: State) -> dict[tuple[int, int], float]:
    """Returns the edits up to row k. Later ones stay in the address, in case k is raised."""
    return {place: value for place, value in state.edits.items() if place[0] <= state.k}


def warnings(state: State, many: Population) -> list[str]:
    """Says if a prompt that was typed or uploaded is outside the training scale, or overflows."""
    if not (state.points or _edits(state) or state.noise):
        return []
    shown = FilePrompt("", *_lists(prompt := prompt_of(state)), lines=[])
    said = scale_warnings(state.model, many.usual_sizes, shown, "this prompt")
    if said and not state.model(prompt.x, prompt.y)[0, -1].isfinite():
        said.append("The model overflows on it, and what is not a number is left blank.")
    return said


def prompt_code(state: State) -> list[str]:
    """Returns Python that makes `model`, `prompt`, its `x` and `y`, and the true labels."""
    loaded_by, d = state.model.loaded_by, state.model.n_dims
    load = loaded_by and f"model = icl_lens.load({loaded_by})"
    lines = ["import torch", "import icl_lens", "", load or "# model: the one you are exploring"]
    if state.points:
        lines += [
            f"rows = torch.tensor([{state.points}])",
            "prompt = icl_lens.sample(model, x=rows[..., :-1])",
            "x, y, truth = prompt.x, prompt.y, prompt.y * torch.nan",
            "y[:] = rows[..., -1]",
        ]
    else:
        noise = "" if state.noise is None else f", noise={state.noise}"
        lines += [f"prompt = icl_lens.sample(model, k={state.k}, seed={state.seed}{noise})"]
        lines += ["x, y, truth = prompt.x, prompt.y, prompt.clean.clone()"]
    for (row, column), value in _edits(state).items():
        lines.append(f"{f'y[0, {row}]' if column == d else f'x[0, {row}, {column}]'} = {value}")
    is_linear = "w" in prompt_of(state).latents and state.model.task.is_linear
    for row in sorted({row for row, column in _edits(state) if column < d}):
        label = f"x[0, {row}] @ prompt.latents['w'][0]" if is_linear else "torch.nan"
        lines.append(f"truth[0, {row}] = {label}")
    return lines


def columns(state: State) -> list[str]:
    return [*(f"x{i + 1}" for i in range(state.model.n_dims)), "y"]


def rows(state: State, prompt: Prompts) -> list[dict[str, Any]]:
    return [
        {"row": str(index + 1), **dict(zip(columns(state), [*point, label], strict=True))}
        for index, (point, label) in enumerate(zip(*_lists(prompt), strict=True))
    ]


def as_file(prompt: Prompts) -> str:
    return format_prompt(*_lists(prompt))


def _lists(prompt: Prompts) -> tuple[list[list[float]], list[float | None]]:
    """Returns x and y, each float32 as its shortest decimal, with None for the query's label."""
    x = [[float(str(value)) for value in point] for point in prompt.x[0].cpu().numpy()]
    return x, [*(float(str(value)) for value in prompt.y[0, :-1].cpu().numpy()), None]


def read_upload(name: str, contents: str | None, state: State) -> dict[str, str]:
    """Returns the `points` field of each uploaded query that follows an example, by its title."""
    if contents is None or len(contents) > 1.4 * MOST_UPLOAD_BYTES:
        raise InputError(f"{name} is larger than {MOST_UPLOAD_BYTES // 1000} kB.")
    try:
        text = base64.b64decode(contents.partition(",")[2]).decode("utf-8-sig")
    except ValueError:
        raise InputError(f"{name} is not UTF-8 text. Save it as CSV, in UTF-8.") from None
    queries: dict[str, str] = {}
    for prompt in parse_prompts(text, state.model.n_dims, name):
        seen: list[list[float]] = []
        for row, (point, label) in enumerate(zip(prompt.x, prompt.y, strict=True), start=1):
            if label is not None:
                seen.append([*point, label])
            elif seen and len(queries) < MOST_QUERIES:
                too_long = seen[: state.model.n_points]  # enough for the state to refuse it
                queries[f"{prompt.name}, row {row}"] = points_text([*too_long, [*point, 0.0]])
    if not queries:
        raise InputError(f"{name} has no query after an example. Leave y blank in a query's row.")
    return queries
