"""A sweep file: a grid of models, what to run on each, and where."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from icl_lens.config import Config, parse, read_toml
from icl_lens.errors import InputError
from icl_lens.models.loading import load
from icl_lens.models.training.recipe import Recipe, read_recipe
from icl_lens.storage.journal import digest
from icl_lens.tasks import inputs
from icl_lens.user_code import is_user_code, relative_to, without_home

T = TypeVar("T")

MOST_MODELS = 1000
"""Each checkpoint counts as a model. This is also Slurm's default limit on an array."""


def _distinct(values: Any) -> Any:
    values = values if isinstance(values, list | tuple) else [values]
    if len(set(map(repr, values))) < len(values):
        raise ValueError("a value is repeated")
    return values


Many = Annotated[tuple[T, ...], BeforeValidator(_distinct)]
"""A list, or one value that stands for a list of one."""


class Grid(Config):
    recipes: Many[str] = ()
    """Shipped names or TOML files, each trained at every seed, depth and width."""
    seeds: Many[int] = ()
    depths: Many[PositiveInt] = ()
    widths: Many[PositiveInt] = ()
    pools: Many[PositiveInt] = ()
    """Sizes of the task's pool of weight vectors."""
    steps: PositiveInt | None = None
    """Replaces the recipes' number of training steps."""
    checkpoints: Many[NonNegativeInt] = ()
    """Training steps to analyse, besides the last."""
    models: Many[str] = ()
    """Models that exist already: anything that `load` takes."""
    groups: dict[str, Many[str]] = Field(default_factory=dict)
    """Existing models that are seeds of one another, or checkpoints of one run, by a name."""
    targets: Many[str] = ()
    k: Many[PositiveInt] = ()

    @model_validator(mode="after")
    def _has_models(self) -> Self:
        if not (self.recipes or self.models or self.groups):
            raise ValueError("give `recipes` to train, or `models` or `groups` to load")
        for key in ("seeds", "depths", "widths", "pools", "steps", "checkpoints"):
            if getattr(self, key) and not self.recipes:
                raise ValueError(f"`{key}` applies to `recipes`, and there are none")
        return self

    @property
    def size(self) -> int:
        axes = [len(axis) or 1 for axis in (self.seeds, self.depths, self.widths, self.pools)]
        existing = len(self.models) + sum(map(len, self.groups.values()))
        return len(self.recipes) * math.prod(axes) * (len(self.checkpoints) + 1) + existing


class Questions(Config):
    run: Many[Literal["compare", "probe", "attribute", "extract", "report"]] = Field(
        default=("compare", "attribute"), min_length=1
    )
    heads: Many[Literal["linear", "mlp"]] = ()
    """For `probe`. Attribution alone fits only the linear head."""
    to: Many[str] = ()
    families: Many[str] = ()
    """For `extract`: families of programs of your own, as `file.py:name`."""
    n_prompts: PositiveInt | None = None
    """Fitting prompts for the probes and lenses."""
    task: str | None = None
    """`file.py:name`, in place of the task of every model in `models` and `groups`."""
    inputs: str | None = None
    shift: str | None = None
    seed: int = 0
    max_memory: float | None = Field(default=None, gt=0)


class Resources(Config):
    threads: PositiveInt = 1
    """For each job. Results can differ in their last digits between thread counts."""
    workers: PositiveInt | None = None
    """Jobs at once. Locally, the default fills the cores; on Slurm, there is no limit."""


class Slurm(Config):
    partition: str | None = None
    account: str | None = None
    time: PositiveInt = 60
    """Minutes for each job."""
    memory: PositiveInt = 4
    """GB for each job."""
    gpus: NonNegativeInt = 0
    use_srun: bool = True
    """With srun, a job that nears its time limit is told so, and queues itself again."""


class SweepFile(Config):
    grid: Grid
    analysis: Questions = Questions()
    resources: Resources = Resources()
    slurm: Slurm = Slurm()
    _typed: dict[str, Any]

    @property
    def as_typed(self) -> dict[str, Any]:
        """The settings as they may be stored, with none of this machine's folders in a path."""
        return self._typed


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return without_home(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Trainee:
    """One model to train. It holds only names and numbers, so it can be sent to another process."""

    name: str
    source: str
    changes: dict[str, dict[str, Any]]

    def recipe(self) -> Recipe:
        return read_recipe(self.source)[1].changed(**self.changes)

    def folder(self, base: Recipe, parent: str | None, within: Path) -> Path:
        """Returns the run's folder, named after its recipe, its task's code and its first weights.

        `base` is the recipe at `source`, and `parent` the hash of the weights that it starts from.
        """
        recipe = base.changed(**self.changes)
        rest = [base.task.code_digest, *([parent] if parent else [])]
        # Older runs were named after the absolute path of their first weights.
        placed = recipe.changed(training={"start_from": recipe.parent}) if parent else recipe
        older, folder = (
            within / f"{self.name}-{digest(one.model_dump_json(), *rest)[:8]}"
            for one in (placed, recipe)
        )
        return older if older.exists() else folder


@dataclass(frozen=True)
class Entry:
    """One model to analyse, and its place in the grid."""

    name: str
    source: str
    axes: dict[str, Any]
    task: str | None
    trainee: Trainee | None = None
    home: Path | None = None
    """The trainee's folder."""


def read_sweep(path: Path) -> SweepFile:
    """Returns the file's settings, with the paths in it taken from its own folder."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    sweep = parse(SweepFile, read_toml(path), path)
    if sweep.grid.size > MOST_MODELS:
        raise InputError(
            f"{path}: the grid has {sweep.grid.size:,} models, and the limit is {MOST_MODELS:,}. "
            "Split it into several sweeps."
        )

    sweep._typed = _without_folders(sweep.model_dump(mode="json"))

    def placed(name: str) -> str:
        if name.startswith("model:"):
            return f"model:{placed(name.removeprefix('model:'))}"
        beside = path.parent.resolve() / name
        is_path = not is_user_code(name) and (beside.exists() or name.endswith(".toml"))
        return str(beside) if is_path else relative_to(path.parent, name)

    grid, analysis = sweep.grid, sweep.analysis
    paths = {key: tuple(map(placed, getattr(grid, key))) for key in ("recipes", "models")}
    groups = {name: tuple(map(placed, sources)) for name, sources in grid.groups.items()}
    targets = tuple(relative_to(path.parent, name) for name in grid.targets)
    to = (placed(n) if n.startswith("model:") else relative_to(path.parent, n) for n in analysis.to)
    code = {
        "to": tuple(to),
        "families": tuple(relative_to(path.parent, name) for name in analysis.families),
        "inputs": analysis.inputs and inputs.placed(path.parent, analysis.inputs),
        "task": analysis.task and relative_to(path.parent, analysis.task),
    }
    grid = grid.model_copy(update={**paths, "groups": groups, "targets": targets})
    return sweep.model_copy(update={"grid": grid, "analysis": analysis.model_copy(update=code)})


def expand(sweep: SweepFile, models_folder: Path) -> list[Entry]:
    grid = sweep.grid
    entries = [entry for source in grid.recipes for entry in _trained(grid, source, models_folder)]
    stems = [Path(source).name for source in grid.models]
    for source, stem in zip(grid.models, stems, strict=True):
        name = stem if stems.count(stem) == 1 else "-".join(Path(source).parts[-2:])
        axes = {"recipe": name, "variant": name, "seed": 0, "final": True}
        entries.append(Entry(name, source, axes, sweep.analysis.task))
    for name, sources in grid.groups.items():
        entries += _grouped(name, sources, sweep.analysis.task)
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise InputError(f"Two models in the grid are both called '{name}'. Rename one.")
    return entries


def _grouped(group: str, sources: tuple[str, ...], task: str | None) -> list[Entry]:
    """Counts each run as a seed, with `RUN/model_100.pt` or `RUN/step-100` as its checkpoints."""
    runs: dict[str, dict[int | None, str]] = {}
    for source in sources:
        match = re.fullmatch(r"(.*)[/\\](?:model_|step-)([0-9]+)(?:\.pt)?", source)
        run, step = (match[1], int(match[2])) if match else (source, None)
        runs.setdefault(run, {})[step] = source
    entries = []
    for seed, by_step in enumerate(runs.values()):
        last = None if None in by_step else max(step or 0 for step in by_step)
        for step, source in by_step.items():
            name = f"{group}-seed{seed}" + ("" if step is None else f"-step{step}")
            axes = {"recipe": group, "variant": group, "seed": seed, "step": step}
            entries.append(Entry(name, source, {**axes, "final": step == last}, task))
    return entries


def _trained(grid: Grid, source: str, models_folder: Path) -> list[Entry]:
    stem, base = read_recipe(source)
    last = grid.steps or base.training.steps
    earlier = sorted(set(grid.checkpoints) - {last})
    depths = grid.depths or [base.model.n_layers]
    widths = grid.widths or [getattr(base.model, base.model.WIDTH)]
    parent, entries = base.parent and load(base.parent).fingerprint(), []
    seeds = grid.seeds or [base.training.seed]
    for depth, width, pool, seed in product(depths, widths, grid.pools or [0], seeds):
        variant = f"{stem}-depth{depth}" if grid.depths else stem
        variant += f"-width{width}" if grid.widths else ""
        variant += f"-pool{pool}" if pool else ""
        changes: dict[str, dict[str, Any]] = {
            "model": {"n_layers": depth, base.model.WIDTH: width},
            "training": {"seed": seed, "steps": last, "snapshots": earlier},
        }
        changes |= {"task": {"pool": pool}} if pool else {}
        trainee = Trainee(f"{variant}-seed{seed}", source, changes)
        folder = trainee.folder(base, parent, models_folder)
        task = read_toml(Path(source))["task"]["function"] if base.task.kind == "custom" else None
        task = task and relative_to(Path(source).parent, task)
        axes = {"recipe": stem, "variant": variant, "depth": depth, "width": width, "seed": seed}
        axes |= {"pool": pool} if pool else {}
        for step in [*earlier, last]:
            name = f"{trainee.name}-step{step}" if earlier else trainee.name
            where = folder if step == last else folder / f"step-{step}"
            at_step = {**axes, "step": step, "final": step == last}
            entries.append(Entry(name, str(where), at_step, task, trainee, folder))
    return entries
