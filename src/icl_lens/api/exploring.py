"""Starting the explorer, and the parts of its views that a script can use."""

from collections.abc import Iterable
from pathlib import Path

import torch

from icl_lens.analyses.one_prompt.inspection import Population, longest_shown
from icl_lens.analyses.one_prompt.stepping import Stepper
from icl_lens.analyses.one_prompt.writing import TokenProbe, Writer
from icl_lens.errors import InputError, in_range
from icl_lens.models.loading import Source, load
from icl_lens.options import listed
from icl_lens.reports.explorer.server import Explorer
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.reports.result import Result, load_result
from icl_lens.torch_state import torch_defaults


@torch_defaults()
def explore(
    model: Source,
    *,
    also: Source | Iterable[Source] = (),
    results: Result | str | Path | Iterable[Result | str | Path] = (),
    port: int = 0,
    device: str | None = None,
) -> Explorer:
    """Serves the explorer on this machine, in the background, on a copy of the model.

    A notebook shows what this returns inline. In a script, print its `.url` and call `.wait()`.
    `also` adds models to switch to, and `results` are results, or their folders, with probes
    or a program.
    """
    workspace = Workspace([load(source, device=device) for source in (model, *listed(also or ()))])
    for result in listed(results or ()):
        workspace.add_result(result if isinstance(result, Result) else load_result(result))
    return Explorer(workspace, port)


@torch_defaults()
def stepper(model: Source, result: Result | str | Path) -> Stepper:
    """Returns what sets a result's program beside its model, layer by layer, on one prompt."""
    workspace = Workspace([load(model)])
    workspace.add_result(result if isinstance(result, Result) else load_result(result))
    for found, _ in workspace.programs.values():
        return found
    raise InputError("That result has no program. Run extract or report.")


@torch_defaults()
def token_probe(name: str, model: Source, layer: int, position: int, k: int) -> TokenProbe:
    """Returns a linear probe for a target on one token of a prompt of k examples. It reads a
    vector of the stream, and `.written(vector, values)` moves one until it reads `values`."""
    loaded = load(model)
    in_range("layer", [layer], 0, loaded.n_layers)
    in_range("k", [k], loaded.fewest_examples, longest_shown(loaded))
    in_range("position", [position], 0, loaded.token_map(k).query)
    with torch.no_grad():
        return Writer(Population(loaded), []).probe(name, layer, k, position)
