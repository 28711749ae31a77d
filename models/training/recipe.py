"""A training recipe: the task, the architecture, the optimiser and the curriculum."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from icl_lens.config import Config, parse, read_toml, unset
from icl_lens.errors import InputError, unknown
from icl_lens.models import catalogue
from icl_lens.models.kinds import AnyArchitecture
from icl_lens.tasks.functions.custom import Custom
from icl_lens.tasks.functions.file_labels import on_inputs
from icl_lens.tasks.functions.kinds import AnyTask
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.inputs import Inputs, inputs, placed
from icl_lens.tasks.layouts import Layout
from icl_lens.user_code import Named, without_home

RECIPES = Path(__file__).parents[1] / "recipes"
HELD_OUT = 0.25


class Training(Config):
    steps: int = Field(ge=1)
    batch_size: int = Field(default=32, ge=1)
    seed: int = 0
    muon_lr: float = Field(default=0.007, gt=0)
    """For the blocks' matrices."""
    adam_lr: float = Field(default=0.001, gt=0)
    """For everything else."""
    weight_decay: float = Field(default=0.0, ge=0)
    """On the blocks' matrices."""
    warmup_steps: int = Field(default=100, ge=0)
    decay_fraction: float = Field(default=0.6, gt=0, le=1)
    """The last part of the run, over which the learning rates fall linearly to zero."""
    log_every: int = Field(default=100, ge=1)
    checkpoint_every: int = Field(default=500, ge=1)
    snapshots: tuple[int, ...] = ()
    """Steps whose weights are kept too, as `step-N` inside the checkpoint folder."""
    start_from: str | None = Field(default=None, exclude_if=unset)
    """A shipped model or a checkpoint folder to fine-tune, in place of random weights."""
    bfloat16: bool | None = Field(default=None, exclude_if=unset)
    """Multiply matrices in bfloat16, where the device can. The weights stay in float32."""
    denoised: bool | None = Field(default=None, exclude_if=unset)
    """Remove from each label the part that no prompt reveals. The mean gradient is unchanged."""
    late_weight: float | None = Field(default=None, ge=0, le=8, exclude_if=unset)
    """Weigh the loss after k examples by (k + 1) to this power."""
    fewest_examples: int | None = Field(default=None, ge=1, exclude_if=unset)
    """A model that is not causal trains on one k a step, drawn evenly from this (1) upward."""
    n_queries: int | None = Field(default=None, ge=1, le=1024, exclude_if=unset)
    """A model that is not causal answers this many queries (1) after each context."""
    held_out: float | None = Field(default=None, ge=0, lt=1, exclude_if=unset)
    """The share of a data file's rows that training never sees (`HELD_OUT`)."""

    def lr_factor(self, step: int) -> float:
        warmup = (step + 1) / (self.warmup_steps + 1)
        return min(1.0, warmup, (1 - step / self.steps) / self.decay_fraction)


class Curriculum(Config):
    """Start small and grow linearly to the full task."""

    start_dims: int = Field(default=2, ge=1)
    start_points: int | None = Field(default=None, ge=2)
    """By default, prompts have their full length from the start."""
    start_depth: int | None = Field(default=None, ge=1, exclude_if=unset)
    """For trees. By default, they have their full depth from the start."""
    fraction: float = Field(default=0.15, ge=0, le=1)
    """The part of the run spent growing; 0 turns the curriculum off."""
    bottleneck_fraction: float = Field(default=0.5, ge=0, lt=1)
    """The part of the run over which a bottleneck closes."""

    def grown(self, start: int | None, full: int, done: float) -> int:
        """Returns a quantity's size when the part `done` of the run has passed."""
        if start is None or start >= full or done >= self.fraction:
            return full
        return start + int((full - start) * done / self.fraction)


class Recipe(Config):
    task: AnyTask
    model: AnyArchitecture
    training: Training
    curriculum: Curriculum = Curriculum()
    _parent: str | None = PrivateAttr(default=None)

    @property
    def parent(self) -> str | None:
        """Where `start_from` is on this machine. That is never stored."""
        return self._parent or self.training.start_from

    @model_validator(mode="after")
    def _snapshots_happen(self) -> Self:
        for step in self.training.snapshots:
            if not 0 <= step <= self.training.steps:
                raise ValueError(f"snapshot {step} is outside steps 0 to {self.training.steps}")
        return self

    @model_validator(mode="after")
    def _depth_is_a_trees(self) -> Self:
        if self.curriculum.start_depth and not isinstance(self.task, Tree):
            raise ValueError(f"start_depth is for trees, and the task is {self.task.kind}")
        return self

    @model_validator(mode="after")
    def _training_suits_the_model(self) -> Self:
        if self.training.n_queries and getattr(self.model, "layout", Layout.SHIFTED).is_causal:
            raise ValueError("n_queries is for a model that is not causal, which has one query")
        if self.training.denoised and getattr(self.model, "variance", False):
            raise ValueError("denoised labels would teach a model with a variance too small a one")
        return self

    def on(self, spec: Named | Path) -> "Recipe":
        """Returns the recipe with x from other inputs."""
        task = on_inputs(self.task, inputs(spec, self.task.n_dims), self.model.n_points)
        return self.model_copy(update={"task": task})

    def training_inputs(self) -> Inputs | None:
        """Returns the inputs that it trains on: of a data file, the rows that are not held out.

        A small file holds out up to half, so that probes can be fitted and scored on what is left.
        """
        source, share, n_points = self.task.source_of_x, self.training.held_out, self.model.n_points
        if source is None or not source.n_rows or share == 0:
            return source
        n_apart = round((share or HELD_OUT) * source.n_rows)
        if share is None:
            n_apart = max(n_apart, min(2 * n_points, source.n_rows // 2))
        return source.split(n_apart, n_points, "from training")[0]

    def notes(self) -> list[str]:
        """Warns if the curriculum gives a user's function fewer than all d dimensions."""
        task, curriculum = self.task, self.curriculum
        first = curriculum.grown(curriculum.start_dims, task.n_dims, 0)
        if not isinstance(task, Custom) or first == task.n_dims:
            return []
        return [
            f"For the first {100 * curriculum.fraction:g}% of the steps, the curriculum gives "
            f"{task.function} an x with as few as {first} of its {task.n_dims} dimensions, and the "
            "model sees that x padded with zeros. To give it all of them, set "
            f"start_dims = {task.n_dims} under [curriculum]."
        ]

    def changed(self, **sections: dict[str, Any]) -> "Recipe":
        """Returns the recipe with some settings replaced, and checked again."""
        values = {name: getattr(self, name).model_dump() | new for name, new in sections.items()}
        changed = parse(Recipe, dict(self) | values, "The recipe")
        changed._parent = self._parent
        if "task" not in sections or not self.task.inputs:
            return changed
        return changed.model_copy(update={"task": changed.task.with_inputs(self.task.source_of_x)})


def read_recipe(source: str | Path, own_inputs: Named | Path | None = None) -> tuple[str, Recipe]:
    """Returns the name that the model gets, and a shipped recipe or that of a TOML file."""
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    path = shipped.get(str(source), Path(source))
    if not path.is_file():
        raise unknown("recipe", str(source), [*shipped, "or the path of a TOML file"])
    recipe = parse(Recipe, read_toml(path), path)
    recipe = recipe.model_copy(update={"task": recipe.task.for_training(path)})
    typed = recipe.task.inputs
    if (fewest := recipe.training.fewest_examples or 1) >= (n_points := recipe.model.n_points):
        raise InputError(
            f"{path}: fewest_examples = {fewest} is too many. A prompt of n_points = {n_points} "
            f"holds at most {n_points - 1} examples, and then the query."
        )
    if spec := own_inputs or (typed and placed(path.parent, typed)):
        recipe = recipe.on(spec)
    parent = recipe.training.start_from
    if parent is not None and parent not in catalogue.shipped():
        folder = path.parent.resolve() / Path(parent).expanduser()
        training = recipe.training.model_copy(update={"start_from": without_home(parent)})
        recipe = recipe.model_copy(update={"training": training})
        recipe._parent = str(folder)
    return path.stem, recipe
