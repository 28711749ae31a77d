"""What a token could hold at all: its registers of each kind, and what R² is ruled out."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import pandas as pd

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.probes.budget import DEFAULT_LIMIT_GB
from icl_lens.probes.floors.twins import Place, ceiling, score_twins, where_open
from icl_lens.probes.sources.source import DEFAULT_PROMPTS, ActivationSource
from icl_lens.probes.symmetry.scanning import Scan
from icl_lens.storage.columns import SHARE, Column
from icl_lens.storage.journal import Journal, Keep, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec, assemble
from icl_lens.tasks.turning import asymmetry, is_of_kind

REGISTER = 0.8
ABOVE_TWINS = 0.1
"""It is wider than a probe's margin, since twins get fewer prompts and so score a little low."""
LOW_BOUND = 0.5
N_TRIAL = 32
READOUT = ["layer", "token", "kind", "rank"]

BOUNDS = TableSpec(
    "bounds",
    "The symmetry scan at each token that has seen all k examples, taken alone",
    "model* k* layer* token* bound symmetry",
    bound=Column("number", "No linear probe there decodes a `w_like` target better", SHARE),
    symmetry=Column("text", "The task's symmetry is `known`, or was only `tested`"),
)
REGISTERS = TableSpec(
    "registers",
    "The read-outs that are most nearly of each kind, shared by the last tokens of a role",
    "model* layer* token* kind* rank* consistency low high bound untrained",
    token=Column("text", "The role: `x`, `y`, or `both` where one token carries both"),
    kind=Column("text", "`w_like`, `x_like` or `y_like`"),
    rank=Column("whole", "1 is the strongest"),
    consistency=Column("number", "On held-out prompts. 1 is exactly of the kind", SHARE),
    bound=Column("number", "An upper limit on it. It does not bound one position's probe", SHARE),
    untrained=Column("number", "The untrained twins' mean consistency at this rank", SHARE),
)
REGISTER_FLOORS = TableSpec(
    "register_floors",
    "What the untrained twins' spread makes of each read-out's floor",
    "model* layer* token* kind* rank* ceiling n_twins",
    **{name: REGISTERS.columns[name] for name in ("token", "kind", "rank")},
    ceiling=Column("number", "The consistency that a further twin is unlikely to exceed", SHARE),
    n_twins=Column("whole", "The twins tried. More than one only where a register may be learned"),
)
REGISTER_COUNTS = TableSpec(
    "register_counts",
    "How many registers of each kind a layer has",
    "model* layer* token* kind* n_registers n_learned",
    token=REGISTERS.columns["token"],
    kind=REGISTERS.columns["kind"],
    n_registers=Column("whole", f"Read-outs whose consistency has its interval above {REGISTER}"),
    n_learned=Column("whole", f"Those of them that clear the twins' ceiling by {ABOVE_TWINS}"),
)
WEIGHT_LIKE = TableSpec("weight_like", "The probes' targets that `bounds` covers", "model* target*")
RULED_OUT_COLUMNS = {
    "ruled_out_r2": Column(
        "number",
        "Beside `not_found`, for a `w_like` target: no linear probe on one of the tokens "
        "`ruled_out_at` can exceed this. It does not bound other tokens, or pooled probes",
        SHARE,
    ),
    "ruled_out_at": Column("text", "The tokens that have seen all k examples"),
}
WEIGHTS_RULED_OUT = Decision("weights ruled out at k = {}")


class SymmetryScan(Analysis):
    """`attribute` needs only the bounds, so it leaves out the registers and their twins."""

    tables = (BOUNDS, REGISTERS, REGISTER_FLOORS, REGISTER_COUNTS, WEIGHT_LIKE)
    commands = ("attribute", "report", "extract")
    takes = ("k", "n_prompts", "max_memory")
    scan: Scan

    def applies(self) -> bool:
        source, options = self.study.source, self.options
        if not source.has_model:
            reason: str | None = "it runs the model on turned prompts, and this is a recording"
        elif source.task.scoring is not source.task:
            reason = "its bounds hold for the task's own prompts, and these are scored on others"
        elif reason := asymmetry(source.task, source.n_points):
            reason = f"it needs a task that turning x and negating y leave alone, and here {reason}"
        if reason:
            self.study.notes.append(f"The symmetry scan was skipped: {reason}.")
            return False
        if Probing in self.study.analyses:
            ks = self.study[Probing].plan.ks
        else:
            ks = source.model.checked_ks(options.k or [source.n_points - 1], source.n_points - 1)
        n_prompts, limit = options.n_prompts or DEFAULT_PROMPTS, options.max_memory
        self.scan = Scan.of(source, ks, n_prompts, options.seed, limit or DEFAULT_LIMIT_GB)
        if self.study.command == "attribute":
            self.scan = replace(self.scan, roles={})
        self.study.settings["scan"] = {**vars(self.scan.size), "positions": self.scan.roles}
        return True

    def n_points_run(self) -> float:
        return 1.5 * self.scan.size.n_passes * (self.scan.longest + 1)

    def run(self, journal: Journal) -> Iterator[Piece]:
        source = self.study.source
        journal = journal.about("scan", replace(self.scan, on_disk=False))
        names = {layer: str(layer) for layer in range(source.n_layers + 1)}
        pieces = journal.each(names, self._layers, f"Scanning {source.name}").values()
        own = assemble(source.name, pieces, self.tables)
        symmetry = "known" if source.task.is_symmetric and not source.task.inputs else "tested"
        yield BOUNDS.piece(own[BOUNDS.name].assign(symmetry=symmetry))
        yield WEIGHT_LIKE.piece({"target": name} for name in self._weight_like())
        if len(registers := REGISTERS.or_empty(own)):
            n_claims = len(registers.groupby(["token", "kind"]))
            twins = self._twins(registers, n_claims, journal).groupby(READOUT)["consistency"]
            registers = registers.set_index(READOUT).assign(untrained=twins.mean()).reset_index()
            yield REGISTERS.piece(registers)
            floors = twins.agg(ceiling=partial(ceiling, n_claims=n_claims), n_twins="size")
            yield REGISTER_FLOORS.piece(registers[READOUT].join(floors, on=READOUT))

    def _layers(self, layers: list[int], keep: Keep[int]) -> None:
        for layer, piece in self.scan.layers(self.study.source, layers):
            keep(layer, piece)

    def _twins(self, registers: pd.DataFrame, n_claims: int, journal: Journal) -> pd.DataFrame:
        """Returns the twins' consistencies. One twin is enough where the model has no register."""
        low = registers.set_index(READOUT)["low"]

        def measure(twin: ActivationSource, key: str, places: Collection[Place]) -> Iterator[Row]:
            wanted = sorted({place[:3] for place in places})
            work = partial(self.scan.floors, twin, wanted)
            rows = journal.in_common(key).once(str(("twin", wanted)), work).rows["floors"]
            found = {tuple(row[name] for name in READOUT): row["consistency"] for row in rows}
            for place in (place for place in low.index if place[:3] in wanted):
                # A twin whose stream is narrow has no later ranks.
                yield dict(zip(READOUT, place, strict=True), consistency=found.get(place, 0.0))

        source, ours = self.study.source, low.where(low > REGISTER, -math.inf).to_dict()
        rounds, columns = [where_open(ours, n_claims)], [*READOUT, "consistency"]
        trial, layers = source.prompts(N_TRIAL).prefix(self.scan.longest), [source.n_layers]
        return score_twins(source, trial, layers, measure, rounds, columns).table

    def _weight_like(self) -> list[str]:
        """Returns the targets that turn as weights do. A user's own is tried on some prompts."""
        if Probing not in self.study.analyses:
            return []
        plan = self.study[Probing].plan
        trial = plan.source.prompts(N_TRIAL)
        names = []
        for one in plan.targets:
            trials = (is_of_kind(partial(one, k=k), trial, "w_like") for k in plan.ks)
            if one.symmetry == "w_like" or (one.code_digest and all(trials)):
                names.append(one.name)
        return names

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        for k, rows in highest_bounds(tables).groupby("k"):
            low = {str(r.layer): "yes" if r.bound < LOW_BOUND else "no" for r in rows.itertuples()}
            rule = f"the layer's bound is below {LOW_BOUND} at {rows['token'].iloc[0]}"
            yield WEIGHTS_RULED_OUT.about(k).record(low, rule)
        if REGISTERS.name in tables:
            table = REGISTERS.of(tables).merge(REGISTER_FLOORS.of(tables))
            held = table["low"] > REGISTER
            learned = held & (table["low"] > table["ceiling"] + ABOVE_TWINS)
            counts = table.assign(n_registers=held, n_learned=learned)
            counts = counts.groupby(READOUT[:3], as_index=False)[["n_registers", "n_learned"]]
            yield REGISTER_COUNTS.piece(counts.sum())


def highest_bounds(tables: Tables) -> pd.DataFrame:
    """Returns, for each k and layer, the tokens scanned and the highest of their bounds."""
    by_place = BOUNDS.of(tables).groupby(["k", "layer"], as_index=False)
    return by_place.agg(bound=("bound", "max"), token=("token", " or ".join))


def with_bounds(verdicts: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    """Returns the verdicts, with what is ruled out where a weight-like target is not found."""
    if WEIGHT_LIKE.name not in tables:
        return verdicts.assign(**dict.fromkeys(RULED_OUT_COLUMNS))
    bounds = highest_bounds(tables).merge(WEIGHT_LIKE.of(tables)[["target"]], how="cross")
    bounds = bounds.rename(columns={"bound": "ruled_out_r2", "token": "ruled_out_at"})
    keys = ["target", "k", "layer", "verdict"]
    return verdicts.merge(bounds.assign(verdict="not_found"), on=keys, how="left")
