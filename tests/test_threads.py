import threading
from functools import partial

import pandas as pd
import pytest
import torch

import icl_lens
from icl_lens.models import inputs
from icl_lens.threads import side_by_side


def test_jobs_overlap_and_keep_their_order_and_torchs_mode():
    together = threading.Barrier(2, timeout=60)

    def job(number):
        together.wait()
        return number, torch.is_grad_enabled()

    with torch.no_grad():
        results = side_by_side((partial(job, i) for i in range(6)), 2)
    assert results == [(i, False) for i in range(6)]


def test_a_failure_stops_the_rest_and_gives_the_cores_back():
    drawn = []

    def jobs():
        for number in range(100):
            drawn.append(number)
            yield lambda: 1 / 0

    torch.set_num_threads(2)
    try:
        with pytest.raises(ZeroDivisionError):
            side_by_side(jobs(), 2)
        assert drawn == [0, 1, 2] and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_passes_side_by_side_give_the_tables_of_passes_in_turn(small, monkeypatch):
    monkeypatch.setattr(inputs, "TOKENS_PER_PASS", 500)
    options = {"targets": "xty", "k": 4, "n_prompts": 200}
    in_turn = icl_lens.attribute(small(), **options).tables
    torch.set_num_threads(2)
    try:
        together = icl_lens.attribute(small(), **options).tables
    finally:
        torch.set_num_threads(1)
    for name in ("probes", "lens", "interventions", "verdicts"):
        pd.testing.assert_frame_equal(together[name], in_turn[name], rtol=0.01, atol=0.01)
