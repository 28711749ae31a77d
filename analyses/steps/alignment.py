"""Which step of which algorithm each layer has reached, by three ways of reading a layer."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from icl_lens.analyses.analysis import Analysis, Study
from icl_lens.analyses.behaviour.linearity import implicit_weights, why_not_linear
from icl_lens.analyses.causal.sites import Fitted, Sites
from icl_lens.analyses.causal.transfer import finite
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.analyses.steps.growth import GROWTH, RULE, growth, shapes_of_growth
from icl_lens.analyses.steps.matching import CLOSE, Matcher
from icl_lens.models.inputs import chunks
from icl_lens.models.interface import Model
from icl_lens.progress import track
from icl_lens.seeds import seeded
from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.iterates import gd
from icl_lens.threads import most_workers, side_by_side

N_FOR_OWN, N_FOR_WEIGHTS = 600, 300
QUERIES_PER_DIM = 4

_OWN = {
    "steps": Column("whole or blank", "The best-matching step; blank if nothing matches"),
    "low": Column("whole or blank", "The lower end of its 95% interval"),
    "high": Column("whole or blank", "The upper end"),
    "at_limit": Column("flag", "Whether it matches the converged algorithm"),
    "step_size": Column("number", "η"),
    "start": Column("text", "Where the iteration starts"),
}
_LAYOUT = (
    "model* layer* algorithm* steps low high distance distance_low distance_high at_limit "
    "step_size start"
)
ALIGNMENTS = {
    readout: TableSpec(name, f"The step that each layer has reached, by {how}", _LAYOUT, **_OWN)
    for readout, name, how in [
        ("lens", "alignment", "its lens"),
        ("own", "alignment_own", "the model's own read-out"),
        ("weights", "alignment_weights", "its lens's implicit weights"),
    ]
}
ALIGNMENT = ALIGNMENTS["lens"]
DISTANCES = TableSpec(
    "distances",
    "Every layer against every step",
    "model* readout* layer* algorithm* steps* distance low high",
    steps=Column("whole or blank", "The step"),
)
CLOSE_TO_GD = Decision("layer is close to GD")
RUNS_THROUGH_STEPS = Decision("runs through steps")
SHAPE_OF_GROWTH = Decision("growth")


class Steps(Analysis):
    tables = (*ALIGNMENTS.values(), DISTANCES, GROWTH)
    commands = ("attribute", "report")
    takes = ("step_size",)

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        task, self.ks = study.source.task, study[Probing].plan.ks
        self.eta = self.options.step_size or task.scoring.step_size(study.source.n_points - 1)
        study.settings |= {"step_size": self.eta}
        if self.options.step_size:  # one that diverges is refused here
            trial = task.sample(2000, self.ks[-1], seeded(self.options.seed, "step size"))
            gd(trial.x, trial.y, self.eta, [2**16])

    def applies(self) -> bool:
        model, reason = self.study.source.model, None
        if not model.task.suits_solvers:
            reason = f"its algorithms do not solve a {model.task.kind} task"
        elif bends := why_not_linear(model, self.options.seed):
            reason = f"its algorithms are linear, and {bends}"
        if reason:
            self.study.notes.append(f"Alignment was skipped: {reason}.")
        elif not model.has_one_width:
            self.study.notes.append("Its own read-out cannot be applied to layers of other widths.")
        return not reason

    def run(self, journal: Journal) -> list[Piece]:
        model, sites = self.study.source.model, self.study[Sites]
        work = partial(align, model, sites.fitted, self.ks, self.eta, self.options.seed)
        return [sites.journal.about(self.eta).once("alignment", work)]

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        gd_steps = ALIGNMENT.of(tables).query("algorithm == 'gd'").dropna(subset="steps")
        close = gd_steps[gd_steps["distance"] < CLOSE]
        stages = {
            str(r.layer): "converged" if r.at_limit else "partway" for r in close.itertuples()
        }
        yield CLOSE_TO_GD.record(stages, f"a distance below {CLOSE}")
        # Any good predictor matches every solver's limit, so only earlier steps say anything.
        runs = close[~close["at_limit"]]["steps"].nunique() > 1
        rule = "close layers match two or more steps short of the limit"
        yield RUNS_THROUGH_STEPS.record({"gd": "yes" if runs else "no"}, rule)
        if GROWTH.name in tables:
            yield SHAPE_OF_GROWTH.record(shapes_of_growth(GROWTH.of(tables)), RULE)


def align(model: Model, fitted: Fitted, ks: Sequence[int], eta: float, seed: int) -> Piece:
    """Matches three readings of each layer to the algorithms' steps: a fitted read-out of y
    (`lens`), the model's read-out applied early (`own`), and the lens's implicit `weights`."""
    prompts, split = fitted.prompts, fitted.split
    layers = range(model.n_layers + 1)
    held_out = prompts[split.n_fit :]
    for_own, for_weights = (
        _choosing_then_scoring(model, fitted, n) for n in (N_FOR_OWN, N_FOR_WEIGHTS)
    )
    lens = [fitted.held_out_answers(layer).to(model.device)[..., None] for layer in layers]
    weights = [_lens_weights(model, fitted, for_weights, k, seed) for k in track(ks, "Aligning")]
    readings = {"lens": (lens, held_out, split.n_validation)}
    if model.has_one_width:
        own = torch.stack([own_read_out(model, for_own.prefix(k)) for k in ks], dim=2)[..., None]
        readings["own"] = list(own), for_own, N_FOR_OWN // 2
    readings["weights"] = list(torch.stack(weights, dim=2)), for_weights, N_FOR_WEIGHTS // 2
    rows: dict[str, list[Row]] = {"distances": [], "growth": []}
    for readout, (observed, asked, n_choose) in readings.items():
        matcher = Matcher(asked, ks, eta, n_choose, as_weights=readout == "weights")
        jobs = (partial(matcher, values) for values in observed)
        matches = side_by_side(jobs, most_workers(model.device))
        table = ALIGNMENTS[readout].name
        rows[table] = [{"layer": i, **row} for i in layers for row in matches[i].best]
        rows["distances"] += [
            {"readout": readout, "layer": i, **row} for i in layers for row in matches[i].distances
        ]
        rows["growth"] += [{"readout": readout, **row} for row in growth(matches)]
    return Piece(rows)


def _choosing_then_scoring(model: Model, fitted: Fitted, n: int) -> Prompts:
    """Returns n prompts: half to choose a step, and half to score it, under any shift."""
    start = fitted.split.test.start - (0 if model.task.scoring is model.task else n // 2)
    return fitted.prompts[start : start + n]


def own_read_out(model: Model, prompts: Prompts) -> Tensor:
    """Returns the last answer [layer, batch], with each layer's query token read out."""
    query, restarts = model.token_map(prompts.k).query, model.restarts

    def read(rows: slice) -> Tensor:
        run = restarts.record(prompts.x[rows], prompts.y[rows])
        tokens = torch.stack([resid[:, query] for resid in run.resid])
        return restarts.rerun(run, model.n_layers, query, tokens)

    return finite(model, torch.cat(restarts.each(read, chunks(len(prompts), query + 1)), dim=1))


def _lens_weights(model: Model, fitted: Fitted, prompts: Prompts, k: int, seed: int) -> Tensor:
    """Returns the slope of each layer's lens in the query, as [layer, batch, dim].

    A least-squares fit over the task's queries needs no backward pass through a user's model.
    """
    shape = (len(prompts), QUERIES_PER_DIM * model.n_dims)
    queries = model.task.draw_x(*shape, seeded(seed, "lens queries", k)).to(model.device)
    layers = range(model.n_layers + 1)
    lenses = torch.stack([fitted.lens(layer, k).to(model.device) for layer in layers])

    def read(rows: slice) -> Tensor:
        resid = model.restarts.at_queries(prompts.x[rows, :k], prompts.y[rows, :k], queries[rows])
        return torch.einsum("lbqm,lm->lbq", resid.double(), lenses)

    passes = chunks(len(prompts), max(shape[1], model.token_map(k).query))
    answers = model.restarts.each(read, passes)
    return implicit_weights(queries - queries.mean(1, keepdim=True), torch.cat(answers, dim=1))
