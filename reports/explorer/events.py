"""Turning a user's clicks and edits into changes of the page's address, which holds the state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from icl_lens.errors import InputError
from icl_lens.reports.explorer import prompt
from icl_lens.reports.explorer.drawing import cause
from icl_lens.reports.explorer.state import Query, State, cell_value, points_text, read_state
from icl_lens.reports.explorer.workspace import Workspace

FIELDS = (
    *("model", "query", "seed", "k", "noise", "layer", "token", "hook", "target", "output", "head"),
    *("action", "ablate", "donor", "weights", "register", "point", "factor"),
)
"""The controls that hold a value. Each sets the field of its name, and `query` the `points` too."""
UPLOADING = ("file", "query", "leave")
"""The events after which a message about a file is out of date."""
UNCHANGED = "The file was refused, and the prompt is as it was."

_CLEARS = {
    "seed": ("edits",),
    "noise": ("edits",),
    "k": ("token", "at"),
    "points": ("edits", "token", "at"),
    "model": ("layer", "token", "at", "hook", "ablate", "weights", "output", "register", "factor"),
}
_BUTTONS = {
    "reset": ("ablate", "donor", "weights", "factor"),
    "undo": ("edits",),
    "leave": ("points", "file", "upload", "query"),
}
_TYPED = {"edits": "your edits", "weights": "the values to write", "ablate": "the ablations"}
_PROMPT = ("model", "seed", "noise", "points")
_BELONGS_TO = {"table": _PROMPT, **dict.fromkeys(("model", "view", "seed", "noise", "k"), ())}
"""The fields that must be as the user saw them, for an event to mean the same. For any other
event, that is the model."""


@dataclass
class Outcome:
    query: Query
    state: State
    messages: dict[str, str]
    """Each message, by the control or field that it is about."""
    once: dict[str, Any] = field(default_factory=dict)
    """Properties to set in this reply only, such as a file to download."""
    to_fit: list[State] = field(default_factory=list)
    earlier: Query | None = None
    """An address for Back to lead to, with changes that were made while it was being left."""


def replay(base: Query, events: Sequence[dict[str, Any]], workspace: Workspace) -> Outcome:
    """Returns where `events` lead from the address `base`. One that is refused changes nothing.

    Each event has the address that was `seen` when it was made. If that showed another model or
    prompt, the event changes that one, and not the one that has taken its place.
    """
    state, problems = read_state(base, workspace)
    query = {k: v for k, v in base.items() if v and k not in problems}
    now = Outcome({"model": state.name} | query, state, {})
    now.messages |= {key: f"Ignored in the address: {text}" for key, text in problems.items()}
    for event in events:
        source, seen = event["source"], event.get("seen") or now.query
        if all(seen.get(key) == now.query.get(key) for key in _BELONGS_TO.get(source, ["model"])):
            _apply(now, source, event.get("value"), workspace)
            continue
        then = replay(now.earlier or seen, [{**event, "seen": None}], workspace)
        now.messages, now.once = now.messages | then.messages, now.once | then.once
        now.to_fit += then.to_fit
        if then.query != seen:
            now.earlier = then.query
            now.messages["notice"] = (
                f"Your last change was made to what the page showed before, in {then.state.name}. "
                "Back shows it there."
            )
    return now


def _apply(now: Outcome, source: str, value: Any, workspace: Workspace) -> None:
    before = now.query
    try:
        query = changed(before, _meaning(now, source, value, workspace), workspace)
        now.query, now.state = query, read_state(query, workspace)[0]
    except Exception as error:  # whatever went wrong, the event must not be sent again for ever
        text = cause(error)
        if source == "file":
            text = f"{'' if value['name'] in text else value['name'] + ': '}{text} {UNCHANGED}"
        now.messages[source] = text
        return
    if source in UPLOADING:
        now.messages.pop("file", None)
    lost = [words for key, words in _TYPED.items() if key in before and key not in now.query]
    if lost and source not in (*_TYPED, "reset", "undo"):
        now.messages["notice"] = f"That cleared {' and '.join(lost)}. Back brings them back."


def _meaning(now: Outcome, source: str, value: Any, workspace: Workspace) -> Query:
    """Returns the fields of the address that one event changes. An empty text clears a field."""
    if source in _BUTTONS:
        return dict.fromkeys(_BUTTONS[source], "")
    if source == "table":
        return from_cells(now.state, value)
    if source == "click":
        return from_click(now.state, value["selects"], value)
    if source == "file":
        queries = prompt.read_upload(value["name"], value["contents"], now.state)
        title, key = next(iter(queries)), workspace.keep_upload(queries)
        return {"points": queries[title], "file": value["name"], "upload": key, "query": title}
    if source == "query":
        queries = workspace.uploads.get(now.query.get("upload", ""), {})
        return {"points": queries[value], "query": value} if value in queries else {}
    if source == "download":
        text = prompt.as_file(prompt.prompt_of(now.state))
        now.once["download.data"] = {"content": text, "filename": "prompt.csv"}
    if source == "fit":
        now.to_fit.append(now.state)
    if source not in (*FIELDS, "view"):
        return {}
    if isinstance(value, list):
        return {source: ",".join(value)}
    return {source: "" if value is None else str(value).strip()}


def changed(query: Query, changes: Query, workspace: Workspace) -> Query:
    """Returns the address after `changes`. A bad value raises, so the user keeps the old one.

    Other fields that the change leaves without a meaning go back to their defaults.
    """
    cleared = {field for key in changes for field in _CLEARS.get(key, ())}
    new = {key: value for key, value in query.items() if key not in cleared} | changes
    state, problems = read_state(new, workspace)
    for key in changes.keys() & problems.keys():
        raise InputError(problems[key])
    if new.get("points") and (changes.keys() & {"seed", "k", "noise"} or "points" in problems):
        raise InputError(
            "That would discard the uploaded prompt. Press “Draw prompts again” first."
        )
    if "model" in changes and state.model.task != read_state(query, workspace)[0].model.task:
        problems["edits"] = "They were made to a prompt of another task."
    return {key: value for key, value in new.items() if value and key not in problems}


def from_cells(state: State, events: list[dict[str, Any]]) -> Query:
    edits = dict(state.edits)
    for event in events:
        row, column = event["rowIndex"], event["colId"]
        text = "" if event.get("value") is None else str(event["value"])
        value = cell_value(text, f"Row {row + 1}, {column}")
        edits[row, prompt.columns(state).index(column)] = value
    return {"edits": points_text([(*place, value) for place, value in edits.items()])}


def from_click(state: State, selects: str, point: dict[str, Any]) -> Query:
    """Returns the changes that a click asks for. `selects` names the figure's x and y."""
    changes, model = {}, state.model
    for meaning, value in zip(selects.split(), (point["x"], point["y"]), strict=False):
        if meaning == "token" and value in state.tokens:
            changes["token"] = str(state.tokens.index(value))
        elif meaning == "layer":
            changes["layer"] = str(min(int(value), model.n_layers))
        elif meaning == "head":
            changes["layer"] = str(int(value[1:].partition("H")[0]) + 1)
        elif meaning == "k":
            if int(value) > state.k and state.points:
                raise InputError(f"The uploaded prompt has only {state.k} examples.")
            changes |= {"k": str(value)} if int(value) > state.k else {}
            if model.layout.is_causal:
                changes["token"] = str(model.token_map(int(value)).query)
            else:
                changes["at"] = str(max(model.fewest_examples, int(value)))
    return changes
