"""All that one tab shows, read from the address. Every name must be one that the server offers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from icl_lens.analyses.one_prompt.inspection import longest_shown
from icl_lens.errors import InputError
from icl_lens.models.heads import components
from icl_lens.models.interface import Model
from icl_lens.probes.fit.layer import KINDS
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.tasks.files.table import number

T = TypeVar("T")

Query = dict[str, str]
"""The address's fields. One that is absent has its default."""

VIEWS = ("predictions", "activations", "attention", "probes", "interventions", "program")
ACTIONS = {"ablate": "Ablate", "patch": "Patch from a second prompt", "write": "Write into a probe"}
LAST_SEED = 999_999
LARGEST = 1e6


@dataclass(frozen=True)
class State:
    name: str
    model: Model
    view: str
    seed: int
    k: int
    noise: float | None
    points: list[list[float]] | None
    """An uploaded prompt, each row x and then y, in place of a drawn one."""
    edits: dict[tuple[int, int], float]
    """By row and column, where column d is y."""
    layer: int
    token: int
    at: int | None
    """The k that was clicked, in a model that is not causal. All of its tokens see every label."""
    hook: str
    target: str
    output: int
    head: str
    action: str
    ablate: list[str]
    donor: int | None
    weights: list[float] | None
    register: str
    """The program's register that is shown, or an empty text if there is no program to show."""
    point: int
    """The point whose register is edited, from 1."""
    factor: float | None

    @property
    def tokens(self) -> list[str]:
        return self.model.token_map(self.k).names

    @property
    def token_k(self) -> int:
        """How many labels the selected token has seen."""
        return self.model.token_map(self.k)[self.token].n_labels

    @property
    def target_k(self) -> int:
        """The k of the targets and probes at that token. None is shown before the first answer."""
        return max(self.model.fewest_examples, self.token_k)

    @property
    def picked_k(self) -> int:
        """The k that is selected in a figure whose axis counts examples."""
        return self.token_k if self.at is None else self.at


def read_state(query: Mapping[str, str], workspace: Workspace) -> tuple[State, dict[str, str]]:
    """Returns the state, and what is wrong with each field that had to take its default."""
    problems = {}

    def field(key: str, default: T, parse: Callable[[str], T]) -> T:
        try:
            return parse(query[key]) if query.get(key) else default
        except InputError as error:
            problems[key] = str(error)
            return default

    def choice(key: str, choices: Collection[str], default: str | None = None) -> str:
        return field(key, default or next(iter(choices)), lambda text: _one_of(key, text, choices))

    def whole(key: str, default: Any, low: int, high: int) -> Any:
        return field(key, default, lambda text: _whole(key, text, low, high))

    name = field("model", workspace.names[0], workspace.loadable)
    model = workspace.model(name)
    d, longest = model.n_dims, longest_shown(model)
    fewest = model.fewest_examples
    points = field("points", None, lambda text: _points(text, d, fewest, longest))
    k = len(points) - 1 if points else whole("k", longest, fewest, longest)
    parts, last = [component.name for component in components(model)], model.token_map(k).query
    view, action = choice("view", VIEWS), choice("action", ACTIONS, "ablate" if parts else "patch")
    is_writing = (view, action) == ("interventions", "write")
    target = choice(
        "target", workspace.targets(name), workspace.weights(name) if is_writing else ""
    )
    site = is_writing and workspace.site_to_write(name, target, k)
    usual_layer, usual_token = site or ((model.n_layers + 1) // 2, last)
    layer = whole("layer", usual_layer, 0, model.n_layers)
    state = State(
        name=name,
        model=model,
        view=view,
        seed=whole("seed", 0, 0, LAST_SEED),
        k=k,
        noise=field("noise", None, _noise),
        points=points,
        edits=field("edits", {}, lambda text: _edits(text, d, longest)),
        layer=layer,
        token=whole("token", usual_token, 0, last),
        at=None if model.layout.is_causal else whole("at", None, fewest, k),
        hook=choice("hook", list(model.hook_dict), model.layer_hooks[layer]),
        target=target,
        output=whole("output", 1, 1, 10_000),
        head=choice("head", KINDS),
        action=action,
        ablate=field(
            "ablate", [], lambda t: [_one_of("component", n, parts) for n in t.split(",")]
        ),
        donor=whole("donor", None, 0, LAST_SEED),
        weights=field("weights", None, lambda text: _numbers(text, "The values")),
        register=choice("register", workspace.registers(name) or [""]),
        point=whole("point", 1 + k // 4, 1, k + 1),
        factor=field("factor", None, lambda text: cell_value(text, "The factor")),
    )
    return state, problems


def cell_value(text: str, place: str) -> float:
    value = number(text, place)
    if abs(value) > LARGEST:
        raise InputError(f"{place}: expected a number within ±{LARGEST:g}, got {value:g}.")
    return value


def _one_of(what: str, text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise InputError(f"There is no {what} '{text[:40]}' here.")
    return text


def _whole(what: str, text: str, low: int, high: int) -> int:
    if not (text.strip().isdecimal() and len(text) < 10 and low <= int(text) <= high):
        raise InputError(f"{what} must be a whole number from {low} to {high}, got '{text[:40]}'.")
    return int(text)


def _noise(text: str) -> float:
    if not 0 <= (sigma := number(text, "noise")) <= 100:
        raise InputError(f"noise must be from 0 to 100, got {sigma:g}.")
    return sigma


def _numbers(text: str, place: str) -> list[float]:
    """Reads numbers that are separated by spaces, semicolons, or a comma and a space."""
    return [cell_value(part, place) for part in text.replace(", ", " ").replace(";", " ").split()]


def _points(text: str, d: int, fewest: int, longest: int) -> list[list[float]]:
    rows = [_numbers(row, "The prompt") for row in text.split("_")]
    if any(len(row) != d + 1 for row in rows) or not fewest < len(rows) <= longest + 1:
        raise InputError(
            f"This model takes {fewest} to {longest} examples of {d} numbers, and a query."
        )
    return rows


def _edits(text: str, d: int, longest: int) -> dict[tuple[int, int], float]:
    edits = {}
    for edit in text.split("_"):
        row, column, value = [*edit.split(" ", 2), "", ""][:3]
        place = _whole("An edit's row", row, 0, longest), _whole("An edit's column", column, 0, d)
        edits[place] = cell_value(value, "An edit")
    return edits


def points_text(rows: Sequence[Sequence[float]]) -> str:
    return "_".join(" ".join(map(repr, row)) for row in rows)
