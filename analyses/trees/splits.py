"""Where a tree model finds the splits, whether as greedy or Bayes does, and if it uses them."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.causal.controls import CANNOT_BE_TESTED, SwapTable
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding import ladder
from icl_lens.analyses.trees import measuring
from icl_lens.probes.floors.twins import R2_MARGIN, score_twins, where_open
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.stats.significance import clears, standard_error, threshold
from icl_lens.storage.columns import ERROR, SHARE, Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.references import tree_bayes

ERROR_MARGIN, NEARLY_EQUAL = 0.02, 0.01
CONSTANT = 1e-6
"""A target that varies less than this is not probed. The greedy gain after one example is one."""
PLACE = ["target", "layer"]
FOUND = Decision("layer whose cells hold the path")
NEARER = Decision("decoded path is nearer")
USED = Decision("layer whose on-path cell is used")
UNTESTABLE = Decision("layer whose cells cannot be tested")
LEANS = Decision("noise that hurts it more than greedy")

CELL_PROBES = TableSpec(
    "cell_probes",
    "One linear probe for all of the query's cells, on trees with thresholds at 0",
    "model* target* k* layer* r2 low high untrained ceiling",
    target=Column("text", "`on_path`, its Bayes `path_posterior`, or the `greedy_gain` along it"),
    untrained=Column("number", "The untrained twins' mean", SHARE),
    ceiling=Column("number", "The higher of layer 0's and what a further twin could reach", SHARE),
)
CELL_LIKENESS = TableSpec(
    "cell_likeness",
    "What each learner's path explains of the path that is decoded",
    "model* k* layer* bayes greedy gap low high",
    bayes=Column("number", "By the Bayes posterior", SHARE),
    greedy=Column("number", "By the greedy learner's gains", SHARE),
    gap=Column("number", "The first less the second, paired", SHARE),
)
CELL_SWAPS = SwapTable(
    "cell_swaps",
    "The error added by one coordinate's cell from a prompt with the same x and another tree",
    "model* k* layer* tokens* effect low high off_effect off_low off_high gap gap_low gap_high",
    {"matched": ("off", "a cell off the path"), "unrelated": ("unrelated", "the same splits")},
    ERROR_MARGIN,
    tokens=Column("text", "Where it is swapped: at the `query`, or at `all` tokens"),
    effect=Column("number", "For a coordinate on the query's path", ERROR),
    gap=Column("number", "Its paired lead over the highest control", ERROR),
)
LABEL_NOISE = TableSpec(
    "label_noise",
    "Errors on trees whose labels are no longer exactly equal",
    "model* k* noise* value low high greedy greedy_low greedy_high gap gap_low gap_high",
    value=Column("number", "The model's squared error", ERROR),
    greedy=Column("number", "That of a greedy tree on sign(x)", ERROR),
    gap=Column("number", "The rise of the first since σ = 0, less that of the second", ERROR),
)


class Splits(Analysis):
    """Probes at each k, by default the longest and half of that, and intervenes at the largest."""

    tables = (CELL_PROBES, CELL_LIKENESS, CELL_SWAPS, LABEL_NOISE)
    commands = ("probe", "attribute", "report")
    takes = ("k", "targets")

    def applies(self) -> bool:
        asks_for_others = self.study.command == "probe" and self.options.targets
        if asks_for_others or not self.study.source.has_model:
            return False
        model = self.study.source.model
        if not isinstance(model.task, Tree) or not model.d_cell:
            return False
        self.task = model.task.model_copy(update={"thresholds": "zero"}).with_noise(0)
        reason = tree_bayes.obstacle(self.task)
        if model.task.thresholds == "normal" or model.task.scoring is not model.task:
            reason = "holds for thresholds at 0, and no shift"
        if reason:
            self.study.notes.append(f"The cells were not examined: the Bayes posterior {reason}.")
        return not reason

    def run(self, journal: Journal) -> Iterator[Piece]:
        model = self.study.source.model
        for k in sorted(set(self.options.k or (model.n_points // 2, model.n_points - 1))):
            trees = measuring.TreePrompts(self.task, k, self.options.seed, model.device)
            yield journal.once(f"cells/{k}", partial(self._probe, trees))
        measures = {
            CELL_SWAPS: measuring.swap_rows(model, trees, CELL_SWAPS),
            LABEL_NOISE: measuring.noise_rows(model, trees),
        }
        for spec, rows in measures.items():  # as generators, they run only if they are read
            work = partial(spec.piece, (row | {"k": k} for row in rows))
            yield journal.once(f"{spec.name}/{k}", work)

    def _probe(self, trees: measuring.TreePrompts) -> Piece:
        source = self.study.source
        targets = {name: one for name, one in trees.targets.items() if one.std() > CONSTANT}
        cells = measuring.query_cells(source.model, trees.prompts)
        table = pd.DataFrame(measuring.probe_rows(cells, targets)).assign(k=trees.k)

        def measure(twin: ActivationSource, *_: object) -> Iterator[Row]:
            return measuring.probe_rows(measuring.query_cells(twin.model, trees.prompts), targets)

        rounds = [where_open(table.set_index(PLACE)["r2"].to_dict(), len(targets))]
        layers, columns = [source.n_layers], [*PLACE, "r2"]
        twins = score_twins(source, trees.prompts, layers, measure, rounds, columns).table
        floors = ladder.floors(table, table[:0], twins, PLACE, len(targets))
        mean, highest = twins.groupby(PLACE)["r2"].mean(), floors.groupby(PLACE)["r2"].max()
        table = table.join(pd.DataFrame({"untrained": mean, "ceiling": highest.clip(0)}), on=PLACE)
        likeness = [{**row, "k": trees.k} for row in measuring.likeness_rows(cells, trees.targets)]
        return Piece({CELL_PROBES.name: table.to_dict("records"), CELL_LIKENESS.name: likeness})

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        probes = CELL_PROBES.of(tables)
        floors = probes.assign(**dict.fromkeys(ladder.SCORE, probes["ceiling"]))
        found = ladder.beats(probes, floors, [*PLACE, "k"], threshold(len(probes)))
        path = probes.assign(found=found, single=found).query("target == 'on_path'")
        held = path[path["found"]]
        layers = held[held["k"] == probes["k"].max()]["layer"]
        rule = f"R² beats layer 0 and the twins by {R2_MARGIN}, and by a corrected interval"
        yield FOUND.record(dict.fromkeys(layers.astype(str), "yes"), rule)

        best = held.sort_values("r2", kind="stable").groupby("k", as_index=False).last()
        rows = CELL_LIKENESS.of(tables).merge(best[["k", "layer"]])
        differ = clears(rows["gap"].abs(), standard_error(rows), R2_MARGIN, threshold(len(rows)))
        words = (rows["gap"] > 0).map({True: "bayes", False: "greedy"}).where(differ, "neither")
        rule = f"at the best layer, a paired lead of {R2_MARGIN} in R², and a corrected interval"
        yield NEARER.record(dict(zip(rows["k"].astype(str), words, strict=True)), rule)

        # The ladder names the last swap that passes. We prefer the query's, which sorts last.
        swaps = CELL_SWAPS.of(tables).rename(columns={"tokens": "token"}).sort_values("token")
        swaps = CELL_SWAPS.judged(swaps[swaps["layer"].isin(layers)], threshold(len(swaps)))
        places = ladder.climb(path[path["k"] == probes["k"].max()], swaps, ["layer"])
        places = places.set_index(places["layer"].astype(str))
        yield USED.record(places["used_at"].dropna().to_dict(), CELL_SWAPS.rule)
        untestable = places.index[places["use_test"] == CANNOT_BE_TESTED]
        yield UNTESTABLE.record(dict.fromkeys(untestable, "yes"), "the whole stream moves nothing")

        noisy = LABEL_NOISE.of(tables)
        error, z = standard_error(noisy, "gap_"), threshold(len(noisy))
        hurt = noisy[clears(noisy["gap"], error, ERROR_MARGIN, z)]["noise"]
        rule = f"a paired lead of {ERROR_MARGIN} in added error, and a corrected interval"
        yield LEANS.record(dict.fromkeys(hurt.map("{:g}".format), "yes"), rule)
