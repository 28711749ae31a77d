"""The analyses of one model. Each checks all of its options before it starts any work.

`model` is a loaded model or whatever `load` takes, and `icl_lens.options` describes the options.
With `out`, the result is saved in that folder, and an interrupted call does only the rest when it
is repeated. The commands are made from these signatures, so this module loads no torch.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icl_lens.api.shared import Folder
    from icl_lens.models.loading import Source
    from icl_lens.reports.result import Result
    from icl_lens.user_code import Named

    Names = Named | Iterable[Named] | None
    Numbers = int | Iterable[int] | None
    Kinds = str | Iterable[str] | None


def probe(
    model: Source,
    *,
    targets: Names = None,
    heads: Kinds = None,
    k: Numbers = None,
    layers: Numbers = None,
    n_prompts: int | None = None,
    fixed_w: Source | None = None,
    max_memory: float | None = None,
    shift: str | None = None,
    inputs: Named | None = None,
    seed: int = 0,
    device: str | None = None,
    out: Folder = None,
) -> Result:
    """Fits a probe, with its controls, for each target, head, layer and k.

    The model may also be an .npz of recorded activations.
    """
    return _study("probe", **locals())


def compare(
    model: Source,
    *,
    to: Names = None,
    shift: str | None = None,
    noise: float | None = None,
    k: Numbers = None,
    n_prompts: int | None = None,
    step_size: float | None = None,
    max_memory: float | None = None,
    inputs: Named | None = None,
    seed: int = 0,
    device: str | None = None,
    out: Folder = None,
) -> Result:
    """Measures the model's error, and its distance from reference algorithms, by k."""
    return _study("compare", **locals())


def attribute(
    model: Source,
    *,
    targets: Names = None,
    k: Numbers = None,
    n_prompts: int | None = None,
    step_size: float | None = None,
    max_memory: float | None = None,
    shift: str | None = None,
    inputs: Named | None = None,
    seed: int = 0,
    device: str | None = None,
    out: Folder = None,
) -> Result:
    """Matches layers to algorithms' steps, runs the causal tests, and gives verdicts."""
    return _study("attribute", **locals())


def extract(
    model: Source,
    *,
    k: Numbers = None,
    families: Names = None,
    to: Names = None,
    n_prompts: int | None = None,
    max_memory: float | None = None,
    shift: str | None = None,
    inputs: Named | None = None,
    seed: int = 0,
    device: str | None = None,
    out: Folder = None,
) -> Result:
    """Searches for a short program that the model runs, tests it, and writes it as program.py."""
    return _study("extract", **locals())


def report(
    model: Source,
    *,
    targets: Names = None,
    heads: Kinds = None,
    k: Numbers = None,
    to: Names = None,
    families: Names = None,
    n_prompts: int | None = None,
    fixed_w: Source | None = None,
    max_memory: float | None = None,
    inputs: Named | None = None,
    seed: int = 0,
    device: str | None = None,
    out: Folder = None,
) -> Result:
    """Runs every analysis that suits the model, for one HTML report. This is the main job."""
    return _study("report", **locals())


def _study(command: str, **arguments: Any) -> Result:
    from icl_lens.api.studies import run_study

    return run_study(command, **arguments)
