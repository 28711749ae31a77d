"""The top of the page: five questions, each answered in plain words."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from icl_lens.reports.names import listing
from icl_lens.tasks.functions.kinds import TASKS
from icl_lens.tasks.task import Task

TASK, DOES_IT, COMPUTES, HOW_SURE, RULED_OUT = QUESTIONS = (
    "The task",
    "Does the model do it?",
    "What does it compute?",
    "How sure is that?",
    "What is ruled out?",
)
AS_GIVEN = " Errors are against the labels as they are given, with any noise that they have."


def lead(run: Mapping[str, Any], parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Returns each question's answer, joined from the sections' `parts`. A page that is not
    about one model has no answers."""
    parts = list(parts)
    if "model" not in run or not any(parts):
        return {}
    parts.insert(0, {TASK: " ".join(conditions(run))})
    joined = {q: " ".join(filter(None, (part.get(q) for part in parts))) for q in QUESTIONS}
    return {question: answer for question, answer in joined.items() if answer}


def conditions(run: Mapping[str, Any]) -> Iterator[str]:
    """Yields sentences on the task, and on any other inputs, shift or noise that the run had."""
    given: dict[str, Any] = {}
    if "model" in run:
        yield task_in_words(run["model"])
        given["inputs"] = run["model"]["task"].get("inputs")
    settings = run.get("settings", {})
    for part in (settings, settings.get("compare"), settings.get("analysis")):
        given |= {name: value for name, value in (part or {}).items() if value is not None}
    if given.get("inputs"):
        yield f"x is drawn from “{given['inputs']}”."
    if given.get("shift", "none") != "none":
        yield f"Scores are under the shift {given['shift']}."
    if "model" in run and given.get("noise") not in (None, run["model"]["task"].get("noise")):
        yield f"Here the labels have noise of σ = {listing(f'{s:g}' for s in given['noise'])}."


def task_in_words(model: Mapping[str, Any]) -> str:
    """Describes a model's task from what `run.json` stores of it."""
    task, n_points = model["task"], model["n_points"]
    kind = TASKS.get(task["kind"], Task)
    lists = {key: values for key, values in task.items() if isinstance(values, list)}
    settings = task | {key: " or ".join(map(_plain, values)) for key, values in lists.items()}
    function = kind.description.format(**settings)
    is_clean = kind.knows_clean_labels or model.get("clean_labels")
    levels = [f"{sigma:g}" for sigma in task.get("noise", ()) if sigma]
    noise = f", with label noise of σ = {listing(levels)}" if levels else ""
    is_fixed = task.get("fixed_w") or not kind.labels_any_x
    drawn = f"one of a pool of {task['pool']}" if task.get("pool") else "new"
    return (
        f"A prompt has up to {n_points - 1} examples (x, y) of {function}, "
        f"in {task['n_dims']} dimension{'s' if task['n_dims'] > 1 else ''}{noise}. The function "
        f"is {'the same' if is_fixed else drawn} in each prompt, and the model must predict y at "
        f"a further x.{'' if is_clean else AS_GIVEN}"
    )


def _plain(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
