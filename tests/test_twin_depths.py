"""The twins' floor from a few depths: where it measures, what it carries, and how often it errs."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import icl_lens
from icl_lens.analyses.validation.blind import TARGETS
from icl_lens.models.wired.fresh import fresh
from icl_lens.probes.floors import twins
from icl_lens.probes.floors.depths import PLACE, ByDepth, Floors

QUESTION, LAYERS = ("pooled", "xty", "linear", 4), range(13)


def judged(ours, of_twins):
    """Returns the layers where `ours` beats the floor, and the twins that were fitted at each."""
    made_up = [SimpleNamespace(number=i, identity=str) for i in range(len(of_twins))]
    scores = {(*QUESTION, layer): ours[layer] if layer else -np.inf for layer in LAYERS}

    def measure(twin, key, places):
        return [
            dict(zip(PLACE, at, strict=True), r2=of_twins[twin.number][at[-1]]) for at in places
        ]

    plan, source = ByDepth(scores, 1), SimpleNamespace(twins=made_up.copy)
    rounds = plan.survey, plan.refine
    with patch.object(twins, "spread_by_layer", lambda twin, *_: [twin.number]):
        table = twins.score_twins(source, None, LAYERS, measure, rounds, [*PLACE, "r2"]).table
    fitted = {}
    for layer, r2 in zip(table["layer"], table["r2"], strict=True):
        fitted.setdefault((*QUESTION, layer), []).append(r2)
    floors = Floors(fitted, 1)
    found = [at[-1] for at, own in scores.items() if own > floors[at].ceiling + twins.R2_MARGIN]
    return found, {at[-1]: len(some) for at, some in fitted.items()}


FLAT = 0.2 + 0.002 * np.arange(5)[:, None] + np.zeros(13)


def test_a_flat_floor_is_measured_seven_times_and_not_sixty_five():
    found, fitted = judged([0, 0.8, 0.6, 0.3, 0.22, 0.2, 0.2, 0.2, 0.2, 0.24, 0.3, 0.3, 0.3], FLAT)
    assert found == [1, 2, 3, 10, 11, 12] and fitted == {0: 1, 1: 1, 2: 3, 6: 1, 12: 1}


def test_a_model_below_its_floor_needs_one_shallow_twin():
    assert judged([0.1] * 13, FLAT) == ([], {0: 1, 1: 1, 2: 1})


def test_where_depths_disagree_twins_are_fitted_at_the_place():
    falling = FLAT + np.where(np.arange(13) < 4, 0.4, 0)
    found, fitted = judged([0.2] * 4 + [0.5] + [0.2] * 8, falling)
    assert found == [4] and fitted[4] >= 3 and 5 not in fitted


def test_one_twin_that_collapses_with_depth_does_not_lower_the_floor():
    collapsing = FLAT.copy()
    collapsing[0, 4:] = 0
    assert judged([0.21] * 13, collapsing)[0] == []


def test_a_floor_that_rises_with_depth_is_followed():
    rising = FLAT + 0.03 * np.arange(13)
    assert judged(rising[2], rising)[0] == []


def test_a_floor_does_not_depend_on_the_other_values_of_k():
    """An encoder's are fitted one by one, and must be judged as when their twins were chosen."""
    own = {(*QUESTION, 2): [0.1, 0.102, 0.104], (*QUESTION, 12): [0.1]}
    others = {(*QUESTION[:-1], k, 2): [0.08, 0.1, 0.13] for k in (8, 12)}
    assert Floors(own | others, 1)[*QUESTION, 7] == Floors(own, 1)[*QUESTION, 7]


def test_two_twins_give_no_spread_and_so_are_fitted_wherever_it_matters():
    found, fitted = judged([0.2] * 8 + [0.5] + [0.2] * 4, FLAT[:2])
    assert found == [8] and fitted[8] == 2


def found_by_fitting_everywhere(ours, of_twins):
    for layer in LAYERS[1:]:
        scores = []
        for twin in of_twins:
            scores += [twin[layer]] if twins.needs_another(ours[layer], scores, 1) else []
        if ours[layer] > twins.ceiling(scores, 1) + twins.R2_MARGIN:
            return True
    return False


@pytest.mark.parametrize("spread", [0.03, 0.06, 0.2])
def test_a_further_twin_is_found_no_more_often_than_with_twins_at_every_layer(spread):
    """Each net has a level of its own, and a drift of its own with depth."""
    rng, n_runs = np.random.default_rng(0), 250
    drifts = rng.normal(size=(n_runs, 6, 13)).cumsum(-1) / 13**0.5
    scores = np.tanh(0.7 + spread * (rng.normal(size=(n_runs, 6, 1)) + drifts / 2)) ** 2
    carried = np.mean([bool(judged(one[0], one[1:])[0]) for one in scores])
    everywhere = np.mean([found_by_fitting_everywhere(one[0], one[1:]) for one in scores])
    from_one_twin = (scores[:, 0, 1:] > scores[:, 1, 2:3] + twins.R2_MARGIN).any(1).mean()
    assert carried <= everywhere + 0.02 < from_one_twin


def test_every_layer_keeps_its_rows_and_says_which_were_carried(small):
    options = {"targets": "xty", "heads": "linear", "k": 4, "n_prompts": 200}
    result = icl_lens.probe(small(n_layers=8), **options)
    floors = result.tables["twin_floors"].query("reads == 'pooled'").set_index("layer")
    for control in ("shuffled", "untrained"):
        rows = result.table[result.table["control"] == control].set_index("layer")
        carried = rows["carried_from"].dropna()
        assert rows.index.tolist() == list(range(9)) and 0 < len(carried) < 9
        assert rows["r2"][carried.index].tolist() == rows["r2"][carried].tolist()
        assert rows["carried_from"][carried].isna().all()
    assert (floors["n_twins"] == 0).tolist() == rows["carried_from"].notna().tolist()
    assert (floors["ceiling"] >= rows["r2"] - 1e-9).all() and "carried over" in result.methods


def test_a_net_with_small_weights_gets_twins_with_small_weights():
    net, _ = fresh(5022, with_factory=False)  # drawn from N(0, 0.02²), and never trained
    twin = net.untrained(0).net
    assert float(twin.embed.weight.std()) == pytest.approx(float(net.net.embed.weight.std()))
    assert not torch.equal(twin.embed.weight, net.net.embed.weight)
    options = {"targets": TARGETS, "heads": "linear", "k": 4, "n_prompts": 500, "seed": 5022}
    assert not icl_lens.probe(net, **options).tables["probe_verdicts"]["found"].any()
