"""Where each target can be decoded."""

import math
from collections.abc import Iterator
from operator import itemgetter

import pandas as pd

from icl_lens.analyses.analysis import Analysis, Study
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding.decodability import decodable, twin_floors
from icl_lens.analyses.decoding.roles import with_roles
from icl_lens.models.catalogue import shipped
from icl_lens.models.loading import load
from icl_lens.probes.floors.depths import SHALLOW
from icl_lens.probes.floors.twins import FEWEST_FOR_A_FINDING, R2_MARGIN
from icl_lens.probes.plan import Plan
from icl_lens.probes.probing import Probed, run_probes
from icl_lens.probes.sources.kept import KeptTokens
from icl_lens.storage.columns import SHARE, Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec

UNLIKE = 1000
"""A twin has blown up if it varies this many times more than the model, and collapsed if less."""
LEFT_OUT = OVERFLOWED, REPEATED = "overflowed", "repeated an earlier twin's"

SCORES = "r2 low high mse"
PROBES = TableSpec(
    "probes",
    "Each probe's score, and its controls'",
    f"model* target* head* control* layer* k* {SCORES} token carried_from?",
    control=Column("text", "`none` is the real probe"),
    carried_from=Column(
        "whole or blank", "The layer whose scores this row repeats. Blank if it was measured here"
    ),
    token=Column("text", "The token that `single_position` reads"),
)
POSITIONS = TableSpec(
    "positions",
    "Where each probe looks",
    "model* target* head* layer* k* position* token weight",
    weight=Column("number", "Its share of the pooling"),
)
SINGLE_POSITIONS = TableSpec(
    "single_positions",
    "A linear probe on each token alone",
    f"model* target* layer* k* position* token {SCORES} sees_all? role?",
    sees_all=Column("flag or blank", "Whether the token can see all that defines the target"),
    role=Column("text", "In an encoder, its role, if it scores as the role's other tokens do"),
)
TWINS = TableSpec(
    "twins",
    "Each untrained twin's score, wherever it was measured. The `untrained` row of `probes` is the "
    "mean of the pooled ones",
    "model* target* head* layer* k* reads* twin* r2 low high",
    reads=Column("text", "`pooled`, or the best `single` token"),
)
TWIN_FLOORS = TableSpec(
    "twin_floors",
    "The twins' ceiling at every place, and the measurements that it rests on",
    "model* target* head* layer* k* reads* ceiling low high n_twins from_layers",
    reads=TWINS.columns["reads"],
    ceiling=Column("number", "The R² that a further twin is unlikely to exceed", SHARE),
    low=Column("number", "The mean lower end of the twins' own intervals, at the nearest layer"),
    high=Column("number", "The mean upper end"),
    n_twins=Column("whole", "The twins that were fitted at this very place"),
    from_layers=Column("text", "The layers whose scores give the ceiling"),
)
TWIN_SPREADS = TableSpec(
    "twin_spreads",
    "How much each twin's activations vary between prompts",
    "model* twin* layer* spread model_spread",
    spread=Column("number", "A root mean square; infinite if the twin overflows", "the layer's"),
    model_spread=Column("number", "The same for the model", "the layer's"),
)
ONE_EXAMPLE = TableSpec(
    "one_example",
    "What one example and its pairwise products give",
    f"model* target* head* k* {SCORES}",
)
OVERLAPS = TableSpec(
    "overlaps",
    "What each target's true value gives of the others",
    f"model* target* given* k* head {SCORES}",
    given=Column("text", "The target that is read in place of activations"),
)
PROBE_VERDICTS = TableSpec(
    "probe_verdicts",
    "For each kind of probe, the places where it beats its floors",
    "model* target* head* k* layer* r2 low high found single single_r2 token floor floor_r2 "
    "single_floor_r2 may_be",
    single=Column("flag", "Whether the best token holds it by itself"),
)
PROMPT_FLOORS, OF_TWINS = (ONE_EXAMPLE, OVERLAPS), (TWINS, TWIN_FLOORS, TWIN_SPREADS)
LEAKS = Decision("leaks")
TWIN_HEALTH = Decision("twin is")
ENOUGH_TWINS = Decision("enough twins")


class Probing(Analysis):
    tables = (PROBES, POSITIONS, SINGLE_POSITIONS, *PROMPT_FLOORS, PROBE_VERDICTS, *OF_TWINS)
    commands = ("probe", "attribute", "report")
    takes = ("targets", "heads", "k", "layers", "n_prompts", "fixed_w", "step_size", "max_memory")
    probed: Probed
    kept: KeptTokens
    """For the analyses that follow, which read single tokens of the same prompts."""

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changes: dict[str, object] = {}
        if study.command == "attribute":
            changes["heads"] = ["linear"]
        elif self.options.fixed_w is None:
            changes["fixed_w"] = self._shipped_control()
        if study.command == "report" and self.options.heads is not None:
            changes["heads"] = ["linear", *self.options.heads]  # verdicts need it
        # The analyses that follow in other commands need a target of the whole prompt.
        otherwise = None if study.command == "probe" else study.source.task.default_targets[0]
        self.plan = Plan.of(study.source, self.options.model_copy(update=changes), otherwise)
        study.settings |= self.plan.settings()

    def _shipped_control(self) -> str | None:
        source = self.study.source
        name = f"{source.name}-fixed-w"
        is_shipped = name in shipped() and load(source.name).fingerprint() == source.fingerprint()
        return name if is_shipped else None

    def n_points_run(self) -> float:
        plan = self.plan
        deepest = max(1, plan.layers[-1])  # the model and one twin go there, and the others do not
        n_blocks = 2 * deepest + (FEWEST_FOR_A_FINDING - 1) * min(deepest, SHALLOW)
        return plan.split.total * (plan.ks[-1] + 1) * n_blocks / max(1, plan.source.n_layers)

    def run(self, journal: Journal) -> Iterator[Piece]:
        plan, is_last = self.plan, self.study.command == "probe"
        if not is_last:
            room = plan.budget.on_disk, plan.budget.spare
            self.kept = KeptTokens(plan.source, plan.prompts(), plan.split, plan.passes, *room)
        self.probed = run_probes(plan, journal, None if is_last else self.kept)
        rows = {
            spec.name: [r for piece in self.probed.pieces for r in piece.rows.get(spec.name, [])]
            for spec in self.tables
        }
        singles = with_roles(rows[SINGLE_POSITIONS.name], self.plan.source.layout)
        roles = {_token_at(row): row["role"] for row in singles if row.get("role")}
        probes = [{**r, "token": roles.get(_token_at(r), r.get("token"))} for r in rows["probes"]]
        rows |= {SINGLE_POSITIONS.name: singles, PROBES.name: probes}
        for spec in self.tables:
            yield spec.piece(sorted(rows[spec.name], key=itemgetter(*spec.keys[1:])))

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        probes = PROBES.of(tables)
        if TWINS.name in tables:
            tables = {**tables, TWIN_FLOORS.name: (floors := twin_floors(tables))}
            yield TWIN_FLOORS.piece(floors)
        for kind in sorted(set(probes["head"])):
            yield PROBE_VERDICTS.piece(decodable(tables, kind).assign(head=kind))
        yield leak_check(LEAKS, probes)
        if TWIN_SPREADS.name in tables:
            rule = f"at some layer its spread is over {UNLIKE} times the model's, or as far below"
            yield TWIN_HEALTH.record(health := _health(TWIN_SPREADS.of(tables)), rule)
            n_counted = sum(word not in LEFT_OUT for word in health.values())
            enough = "yes" if n_counted >= FEWEST_FOR_A_FINDING else "no"
            rule = f"{FEWEST_FOR_A_FINDING} or more that are finite and differ"
            yield ENOUGH_TWINS.record({"untrained": enough}, rule)


def leak_check(decision: Decision, probes: pd.DataFrame) -> Piece:
    leaks = "yes" if probes.query("control == 'shuffled'")["low"].max() > R2_MARGIN else "no"
    return decision.record({"shuffled": leaks}, f"some R² has its interval above {R2_MARGIN}")


def _token_at(row: Row) -> tuple[object, ...]:
    return tuple(row.get(name) for name in ("target", "layer", "k", "token"))


def _health(spreads: pd.DataFrame) -> dict[str, str]:
    """Returns, for each twin, `sound` or what is wrong with it."""
    words, seen = {}, []
    for twin, own in spreads.groupby("twin"):
        varying = own[own["model_spread"] > 0]
        faults = {
            OVERFLOWED: (own["spread"] == math.inf).any(),
            REPEATED: own["spread"].tolist() in seen,
            "blown up": (varying["spread"] > UNLIKE * varying["model_spread"]).any(),
            "collapsed": (varying["spread"] < varying["model_spread"] / UNLIKE).any(),
        }
        words[str(twin)] = next((word for word, is_so in faults.items() if is_so), "sound")
        seen.append(own["spread"].tolist())
    return words
