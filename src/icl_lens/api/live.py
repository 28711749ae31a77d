"""A model on prompts of the user's choosing: drawn, read from a file, or edited in the explorer."""

import warnings
from pathlib import Path

from icl_lens.analyses.answers import answer_queries, scale_warnings
from icl_lens.api.shared import check_positive, record
from icl_lens.errors import in_range
from icl_lens.memory import require
from icl_lens.models.loading import Source, load
from icl_lens.reports.result import Result
from icl_lens.tasks.prompt_files import read_prompts
from icl_lens.tasks.prompts import Prompts, stream


def sample(model: Source, n_prompts: int = 1, *, k: int | None = None, seed: int = 0) -> Prompts:
    """Prompts from the model's task, with `.x`, `.y` and noiseless `.clean` labels.

    Each has k examples and a query; by default, as many as the model takes.
    """
    loaded = load(model)
    check_positive(n_prompts=n_prompts)
    [k] = in_range("k", [loaded.n_points - 1 if k is None else k], 0, loaded.n_points - 1)
    require(8 * n_prompts * (k + 1) * (loaded.n_dims + 3), "This sample", "Lower n_prompts.")
    return loaded.task.sample(n_prompts, k + 1, stream(seed, "sample"))


def predict(model: Source, file: str | Path, *, device: str | None = None) -> Result:
    """The model's answer, and OLS's, to each query in a prompt file. Warns of unusual scales."""
    loaded = load(model, device=device)
    prompts = read_prompts(Path(file), loaded.n_dims)
    table = answer_queries(loaded, prompts, str(file))
    notes = scale_warnings(loaded, prompts)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    run = record("predict", loaded, None, {"file": Path(file).name}, notes)
    return Result({"predictions": table}, run)


def explore() -> None: ...
