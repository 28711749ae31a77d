"""The analysis that swaps and patches, and then gives a verdict for each target, layer and k."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.causal import hidden_swaps, interventions
from icl_lens.analyses.causal.interventions import INTERVENTIONS, patch_everywhere, swap_and_erase
from icl_lens.analyses.causal.sites import Sites
from icl_lens.analyses.causal.swap import N_SCREENED
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding import ladder
from icl_lens.analyses.decoding.decodability import PLACE, corrected_z, tokens_that_hold
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS, Probing
from icl_lens.analyses.decoding.registers import RULED_OUT_COLUMNS, with_bounds
from icl_lens.storage.journal import Journal, Piece
from icl_lens.storage.tables import Tables, TableSpec

VERDICTS = TableSpec(
    "verdicts",
    "What each layer holds and uses, by the linear probes",
    "model* target* k* layer* token verdict r2 single_r2 floor floor_r2 transfer may_be "
    "single_floor_r2? ruled_out_r2? ruled_out_at? use_test?",
    **RULED_OUT_COLUMNS,
    **ladder.COLUMNS,
)
XTY_COMES_FIRST = Decision("xty comes before w_ols")


class Interventions(Analysis):
    """Swaps and erases each target at every k, patches at the largest, and gives the verdicts."""

    tables = (INTERVENTIONS, VERDICTS)
    commands = ("attribute", "report")

    def n_points_run(self) -> float:
        plan, model = self.study[Probing].plan, self.study.source.model
        n_sites, n_variants = 2 * (model.n_layers + 1), 1 + 4 * len(plan.targets)
        swaps = sum(k + 1 for k in plan.ks) * N_SCREENED * n_sites * n_variants
        return swaps + interventions.N_FIRST_PATCHED * n_sites * (plan.ks[-1] + 1) ** 2

    def run(self, journal: Journal) -> Iterator[Piece]:
        model, plan, sites = self.study.source.model, self.study[Probing].plan, self.study[Sites]
        for k in plan.ks:
            work = partial(swap_and_erase, model, sites.fitted, plan, k)
            yield sites.journal.once(f"swaps/{k}", work)
        yield journal.once(f"patching/{k}", partial(patch_everywhere, model, k, plan.seed))

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        table = VERDICTS.of(tables) if VERDICTS.name in tables else verdicts(tables)
        yield VERDICTS.piece(table)
        k = table["k"].max()
        moment, weights = (layers_reaching(table, name, k, "pooled") for name in ("xty", "w_ols"))
        if moment and weights:
            first = table.set_index(PLACE).loc["xty", k, moment[0]]
            order = "yes" if moment[0] < weights[0] else "no"
            rule = "first layers found; unknown if another target may account for Xᵀy's"
            answer = "unknown" if pd.notna(first["may_be"]) else order
            yield XTY_COMES_FIRST.record({f"k = {k}": answer}, rule)


def layers_reaching(verdicts: pd.DataFrame, target: str, k: int, verdict: str) -> list[int]:
    """Returns the layers where `target` has this verdict or a stronger one."""
    own = verdicts[(verdicts["target"] == target) & (verdicts["k"] == k)]
    rungs = ladder.RUNGS[ladder.RUNGS.index(verdict) :]
    return sorted(own[own["verdict"].isin(rungs)]["layer"].tolist())


def swaps_that_count(tables: Tables) -> pd.DataFrame:
    """Returns the judged swaps at tokens that hold their target, the strongest last."""
    swaps = INTERVENTIONS.of(tables).query("kind == 'swap'")
    swaps = swaps.merge(tokens_that_hold(tables)[[*PLACE, "token"]].drop_duplicates())
    swaps = INTERVENTIONS.judged(swaps, corrected_z(tables)).sort_values("effect", kind="stable")
    return swaps[swaps["passed"] | swaps["settles_answer"].fillna(True)]


def verdicts(tables: Tables) -> pd.DataFrame:
    places = PROBE_VERDICTS.of(tables).query("head == 'linear'")
    hidden = hidden_swaps.swaps_that_count(tables).merge(places.query("single")[PLACE])
    hidden = hidden.assign(passed=hidden["both_ways"], token=hidden["tokens"])
    swaps = [swaps_that_count(tables), *([hidden.sort_values("effect")] if len(hidden) else [])]
    places = ladder.climb(places, pd.concat(swaps, ignore_index=True), PLACE)
    places["token"] = places["used_at"].fillna(places["token"].where(places["single"]))
    return with_bounds(places, tables)[list(VERDICTS.columns)]
