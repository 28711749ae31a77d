"""What a probe sweep will need, worked out before it starts."""

from icl_lens.memory import GB, available, require
from icl_lens.probes.activations import MOST_BYTES_AT_ONCE, check_scratch
from icl_lens.probes.moments import chunk_size, n_pairs
from icl_lens.probes.subjects import Subject

DEFAULT_LIMIT_GB = 4.0
LIBRARIES = 0.8 * GB
"""Python, torch and the rest, with room for the allocator's slack."""


def needs_disk(subject: Subject, k: int, widths: list[int], limit_gb: float) -> bool:
    """Whether activations must go to a scratch file. Refuses a sweep that cannot fit even so.

    `widths` holds the number of outputs of each target at each k.
    """
    split, d_model = subject.split, subject.d_model
    n_positions = subject.layout.query(k) + 1
    prompt = 4 * n_positions * d_model
    outputs = 2 * sum(widths)  # each with its shuffled twin
    by_prompts = 4 * split.total * (subject.n_points * (subject.task.n_dims + 3) + 4 * outputs)
    moments = 4 * n_pairs(n_positions) * n_pairs(d_model) + 3 * prompt * d_model
    in_flight = 2 * min(split.n_fit, chunk_size(n_positions, d_model)) + split.n_validation
    held = max(in_flight, 2 * split.n_validation + split.n_test)
    solver = 5 * prompt * outputs + 80 * len(widths) * d_model * (d_model + split.n_validation)
    weights = 2 * 4 * 12 * subject.n_layers * d_model**2  # the model and its untrained twin
    fixed = LIBRARIES + by_prompts + moments + held * prompt + solver + weights
    lower = "--n-prompts" if by_prompts > fixed / 2 else "the largest --k"
    require(fixed, "This probe sweep", f"Lower {lower}, or raise --max-memory.", limit_gb * GB)
    layer = split.total * prompt
    in_memory = fixed + max(layer, min(layer * (subject.n_layers + 1), MOST_BYTES_AT_ONCE))
    if in_memory <= min(limit_gb * GB, available()):
        return False
    check_scratch(layer)
    return True
