"""The one swap and the one ladder: controls, what cannot be tested, and roles."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import icl_lens
from icl_lens.analyses.causal.swap import random_axes
from icl_lens.analyses.causal.transfer import Pairs
from icl_lens.reports.sections.causal.swaps import why_untestable
from icl_lens.seeds import seeded

# The planted nets bypass their layers on purpose, which `wrap` notices.
pytestmark = pytest.mark.filterwarnings("ignore:The answer does not depend", "ignore:Only part of")

D, K = 2, 6


class Broadcast(nn.Module):
    """An encoder that writes Xᵀy into the examples' tokens `homes`, and answers from their mean.

    Its last layer keeps a copy of Xᵀy there that nothing reads. A twin writes noise in its place.
    With `decoy`, the examples' copies are blurred, and the query has an exact one that is not read.
    """

    def __init__(self, homes, twin=None, decoy=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Identity() for _ in range(3))
        self.homes, self.twin, self.decoy = homes, twin, decoy

    def forward(self, x, y, query):
        rows = torch.cat([x, y[..., None]], -1), nn.functional.pad(query, (0, 1))[:, None]
        z = self.layers[0](nn.functional.pad(torch.cat(rows, 1), (0, D + 6)))
        own = z[..., : D + 1]
        is_home = torch.zeros(z.shape[1], 1)
        is_home[:-1][self.homes] = 1
        xty = (own[..., :D] * own[..., D:]).sum(1, keepdim=True)
        xty = xty + 0.4 * (23 * own[..., :D]).sin() * is_home if self.decoy else xty * is_home
        xty = xty if self.twin is None else (self.twin * own[..., :D]).sin()
        z = self.layers[1](torch.cat([own, xty, (7 * own).sin(), (9 * own).sin()], -1))
        w = (z[..., D + 1 : 2 * D + 1] * is_home).sum(1) / is_home.sum().clamp(min=1)
        answer = (w * z[:, -1, :D]).sum(-1) / K
        z = z.clone()
        z[:, -1, -1] = answer
        return self.layers[2](z)[:, -1, -1]


def broadcast(homes, decoy=False):
    def untrained(seed):
        return Broadcast(homes, 2 + seed / 1000)

    net, layers = Broadcast(homes, decoy=decoy), [f"layers.{i}" for i in range(3)]
    return icl_lens.wrap(net, layers, D, K + 1, "stacked", untrained=untrained)


def attributed(homes, decoy=False):
    return icl_lens.attribute(broadcast(homes, decoy), targets="xty", k=K, n_prompts=200)


@pytest.fixture(scope="module")
def everywhere():
    return attributed(slice(None))


def test_a_net_that_ignores_the_order_holds_its_target_in_a_role(everywhere):
    verdicts = everywhere.table.set_index("layer")
    assert verdicts["verdict"].tolist() == ["not_found", "used", "stored"]
    assert verdicts.loc[1:, "token"].tolist() == ["examples", "examples"]
    assert set(everywhere.tables["probe_verdicts"].query("single")["token"]) == {"examples"}
    swaps = everywhere.tables["interventions"].query("kind == 'swap' and layer == 1")
    effects = swaps.set_index("token")["effect"]
    assert (effects["examples"], effects[f"x{K}"]) == pytest.approx((1, 1 / K), abs=0.03)


def test_a_token_that_stands_out_keeps_its_name():
    verdict = attributed(slice(2, 3)).table.set_index("layer").loc[1]
    assert (verdict["verdict"], verdict["token"]) == ("used", "x3")


def test_a_role_that_holds_the_target_is_swapped_though_the_query_holds_it_better():
    result = attributed(slice(None), decoy=True)
    assert result.tables["probe_verdicts"].set_index("layer")["token"][1] == f"x{K + 1}"
    verdict = result.table.set_index("layer").loc[1]
    assert (verdict["verdict"], verdict["token"]) == ("used", "examples")


def test_a_swap_with_nothing_to_carry_is_not_quoted_as_the_whole_streams_move():
    """Such a swap should move the answer by a rounding error, so any move is huge beside that."""
    swaps = pd.DataFrame({"effect": [0.0, None], "whole_move": [0.02, 4000.0]})
    assert "moves the answer by at most 0.02 of" in why_untestable(swaps)


def test_where_the_whole_stream_moves_nothing_use_cannot_be_tested(everywhere):
    assert everywhere.table["use_test"].tolist() == [
        "not tested",
        "tested",
        "cannot be tested here",
    ]
    swaps = everywhere.tables["interventions"].query("kind == 'swap' and token == 'examples'")
    assert swaps["whole_move"].tolist() == pytest.approx([1, 0], abs=1e-3)
    claim = f"At layer 2 (k = {K}), the use of Xᵀy cannot be tested here."
    assert any(finding.startswith(claim) for finding in everywhere.findings)


def test_every_control_of_a_swap_that_works_is_near_zero(everywhere):
    rows = everywhere.tables["interventions"].query("kind == 'swap' and token == 'examples'")
    row = rows.set_index("layer").loc[1]
    assert row[["matched_effect", "unrelated_effect"]].abs().max() < 0.1
    generator, width = seeded(0, "swap", K), 2 * D + 7
    Pairs.draw(broadcast(slice(None)), 800, K, generator, same_query=False)
    in_xty = random_axes(width, width, generator)[:, 0, D + 1 : 2 * D + 1, :D]
    share = float(in_xty.square().sum(2).mean())  # of Xᵀy's axes, in the control's directions
    assert row["random_effect"] == pytest.approx(share, abs=0.04)


def test_only_a_swap_that_could_still_pass_gets_every_pair(everywhere):
    rows = everywhere.tables["interventions"]
    swaps = rows.query("kind == 'swap'").set_index(["layer", "token"])["n_prompts"]
    assert swaps[1, "examples"] == 800
    assert swaps[2, "examples"] == 100  # it holds the target, and plainly moves nothing
    assert set(swaps[0]) == {100}  # no token holds the target, so no verdict is open
    patches = rows.query("kind == 'patch'")
    is_faint = (patches["low"] >= -0.05) & (patches["high"] <= 0.05)
    assert set(patches["n_prompts"]) == {50, 160} and is_faint[patches["n_prompts"] == 50].all()
    assert "100 pairs of prompts, or 800 where" in everywhere.methods


def test_a_target_is_erased_only_where_it_is_held(everywhere):
    erasures = everywhere.tables["interventions"].query("kind == 'erasure'").set_index("layer")
    assert erasures["token"].to_dict() == {1: "examples", 2: "examples"}
    assert erasures.loc[1, "low"] > erasures.loc[1, "random_high"]
    assert erasures.loc[2, "effect"] == pytest.approx(0, abs=1e-6)


ONE_MORE_CONTROL = """
from icl_lens.analyses.causal.controls import CONTROLS, Control
CONTROLS.append(
    Control("again", "the same swap", lambda one: one.copy(one.streams.donor, one.subspace.basis))
)

from icl_lens.analyses.causal.controls import SwapTable
from icl_lens.reports import registry
from test_swaps import attributed

tables = [spec for spec in registry.specs().values() if isinstance(spec, SwapTable)]
assert {spec.name for spec in tables if "again_effect" in spec.columns} == {
    "interventions", "token_swaps", "hidden_swaps", "noise_swaps", "cell_swaps"
}
result = attributed(slice(None))
swaps = result.tables["interventions"].query("kind == 'swap'")
assert swaps["again_effect"].equals(swaps["effect"]) and swaps["effect"].max() > 0.9
assert result.table["verdict"].tolist() == ["not_found", "stored", "stored"]
assert "1.00 for the same swap" in " ".join(result.findings) and "the same swap" in result.methods
assert "the same swap" in [line.get_label() for line in result.plot("swaps").axes[0].lines]
"""


def test_one_more_control_reaches_every_swaps_table_and_the_verdict_the_figure_and_the_words():
    """It needs a process of its own, since the tables take their columns when they are declared."""
    ran = subprocess.run(
        [sys.executable, "-c", ONE_MORE_CONTROL],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
