"""The tasks that a recipe or a checkpoint can name, by `kind`."""

from collections.abc import Mapping
from typing import Annotated, Any, Union

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema

from icl_lens.config import Config, parse
from icl_lens.errors import unknown
from icl_lens.tasks.functions.custom import Custom
from icl_lens.tasks.functions.file_labels import FileLabels
from icl_lens.tasks.functions.gp import GaussianProcess
from icl_lens.tasks.functions.linear import Linear, LinearClassification, NoisyLinear, SparseLinear
from icl_lens.tasks.functions.relu_net import ReluNet
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.task import Task

_LINEAR = (Linear, NoisyLinear, SparseLinear, LinearClassification)
TASKS: dict[str, type[Task]] = {
    task.model_fields["kind"].default: task
    for task in (*_LINEAR, Tree, ReluNet, GaussianProcess, Custom, FileLabels)
}


def _one_of_the_kinds(source: Any, handler: GetCoreSchemaHandler) -> Any:
    union: Any = Union[tuple(TASKS.values())]  # noqa: UP007
    return handler.generate_schema(Annotated[union, Field(discriminator="kind")])


AnyTask = Annotated[Task, GetPydanticSchema(_one_of_the_kinds)]
"""A setting that holds a task of any kind in `TASKS`."""


class _Alone(Config):
    task: AnyTask


def described(settings: Mapping[str, Any]) -> Task:
    """Returns the task that a recipe would have, with these keys under [task]."""
    if "kind" in settings and str(settings["kind"]).lower() not in TASKS:
        raise unknown("task", str(settings["kind"]), [*TASKS, "a function", "FILE.py:NAME"])
    return parse(_Alone, {"task": dict(settings)}, "The task").task
