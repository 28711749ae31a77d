"""What a set of probes will need, worked out before it starts."""

import math
from dataclasses import dataclass

from icl_lens.memory import GB, available, require
from icl_lens.probes.fit.moments import chunk_size, n_to_search
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.activations import MOST_BYTES_AT_ONCE, check_scratch
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.threads import most_workers

DEFAULT_LIMIT_GB = 4.0
LIBRARIES = 0.8 * GB
"""Python, torch and the rest, with room for the allocator's slack."""


@dataclass(frozen=True)
class Budget:
    on_disk: bool
    """Whether activations must go to a scratch file."""
    n_workers: int
    """How many layers are probed at once, each on a copy of its activations."""
    n_layers: float = math.inf
    """How many layers' activations, for all of the probes' prompts, fit in memory."""

    spare: float = 0
    """The bytes that are left while they are probed."""

    def is_tight(self, share: float) -> bool:
        """Returns whether work on this multiple of the probes' prompts needs a scratch file."""
        return self.on_disk or share > self.n_layers


def budget(
    source: ActivationSource, split: Split, n_positions: int, widths: list[int], limit_gb: float
) -> Budget:
    """Returns how to keep within `limit_gb`, or refuses work that no scratch file makes fit.

    Probes read `n_positions` tokens. `widths` has the number of outputs of each target at each k.
    """
    d_model = source.d_model
    prompt = 4 * n_positions * d_model
    outputs = 2 * sum(widths)  # each with its shuffled twin
    by_prompts = 4 * split.total * (source.n_points * (source.task.n_dims + 3) + 2 * outputs)
    n_searched = n_to_search(split.n_fit, n_positions, d_model, min(widths, default=n_positions))
    moments = n_searched * (prompt + 32 * len(widths) * d_model) + 4 * prompt * d_model
    in_flight = 2 * min(split.n_fit, chunk_size(n_positions, d_model)) + split.n_validation
    held = max(in_flight, 2 * split.n_validation + split.n_test)
    solver = 5 * prompt * outputs + 80 * len(widths) * d_model * (d_model + split.n_validation)
    weights = 2 * 4 * 12 * source.n_layers * d_model**2  # the model and its untrained twin
    fitting = moments + held * prompt + solver + 8 * split.total * outputs
    fixed = LIBRARIES + by_prompts + weights + fitting
    lower = "--n-prompts" if by_prompts > fixed / 2 else "the largest --k"
    require(fixed, "Fitting these probes", f"Lower {lower}, or raise --max-memory.", limit_gb * GB)
    layer = split.total * prompt
    in_memory = fixed + max(layer, min(layer * (source.n_layers + 1), MOST_BYTES_AT_ONCE))
    spare = min(limit_gb * GB, available()) - in_memory
    if spare < 0:
        check_scratch(layer)
        return Budget(on_disk=True, n_workers=1)
    fit = int((spare + fitting - layer) // (fitting + layer))  # one more copy waits its turn
    n_workers = max(1, min(fit, most_workers(source.device)))
    beside = (n_workers - 1) * fitting + (n_workers + 1) * layer if n_workers > 1 else 0
    return Budget(False, n_workers, n_layers=1 + spare / layer, spare=spare - beside)
