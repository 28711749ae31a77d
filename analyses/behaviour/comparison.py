"""What a model does, against reference algorithms: mse, SPD and ILWD, by k."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from icl_lens.analyses.behaviour.competence import COMPETENCE, against_a_constant
from icl_lens.analyses.behaviour.forecasts import Forecasts, calibration_rows, forecasts_at
from icl_lens.analyses.behaviour.linearity import (
    QUERIES_PER_DIM,
    implicit_weights,
    linear_fit,
    why_not_linear,
)
from icl_lens.analyses.behaviour.references import as_reference, named_apart, other_model, unseen_by
from icl_lens.errors import InputError
from icl_lens.memory import GB, require
from icl_lens.models.decoder.stack import training_data
from icl_lens.models.interface import Model
from icl_lens.options import Options
from icl_lens.probes.budget import DEFAULT_LIMIT_GB, LIBRARIES
from icl_lens.progress import track
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.references.named import algorithm
from icl_lens.tasks.shifts import Episodes, Shift, shift
from icl_lens.tasks.task import Task

DEFAULT_PROMPTS, FEWEST_PROMPTS = 2000, 10
ILWD_SHARE, FEWEST_FOR_ILWD = 0.1, 50
"""ILWD asks many queries after each context, so it uses this share of the prompts."""

Key = tuple[str, str, str]
"""What a row measures: its metric, its predictor and its reference."""
Gaps = dict[Key, Tensor]


@dataclass(frozen=True)
class Comparison:
    """A comparison's settings, checked."""

    model: Model
    task: Task
    references: list[Algorithm]
    shift: Shift
    ks: list[int]
    n_prompts: int
    step_size: float
    seed: int
    noise: float | None
    model_notes: list[str]
    """What a reader must know about the model, and about the models among the references."""
    with_weights: bool = True
    """Whether ILWD, the distance between implicit linear weights, is measured too."""
    n_queries: int = 1
    """How many queries follow each context. It must be 1 if the shift changes the queries."""
    is_judged: bool = False
    """Whether the verdict on the model's error is wanted. It needs the error of `zero`, and the
    model's paired excess over that and over the best reference."""
    competence_k: int | None = None
    """If set, the model's error at this k is also held against a constant's."""

    @classmethod
    def of(cls, model: Model, options: Options) -> Self:
        ks, n_prompts, to = options.k, options.n_prompts, options.to
        d, how = model.n_dims, shift(options.shift)
        task = how.applied_to(model.task.with_noise(options.noise))
        longest = how.longest_context(d, model.n_points)
        if how.kind == "orthogonal" and max(ks or [1]) >= d:
            raise InputError(
                f"The shift 'orthogonal' needs k < d = {d}: {d} examples span the whole space, "
                "and leave no direction for the query."
            )
        if to is None:  # the defaults of the model's own task are kept, if they still apply
            own = [one for one in model.task.default_references if one != "bayes" or task.has_bayes]
            to = [*task.default_references, *own]
        named = dict.fromkeys(to)
        if not named:
            raise InputError("Give at least one algorithm to compare the model with.")
        last, limit = max(ks or [longest]), options.max_memory or DEFAULT_LIMIT_GB
        others = {name: other_model(name, model, min(last, longest), limit) for name in named}
        models = [model, *(other for other in others.values() if other is not None)]
        neediest = max(models, key=lambda one: one.fewest_examples)
        every = range(neediest.fewest_examples, longest + 1)
        ks = neediest.checked_ks(every if ks is None else ks, longest)
        n_prompts = DEFAULT_PROMPTS if n_prompts is None else n_prompts
        if n_prompts < FEWEST_PROMPTS:
            fewest = f"at least {FEWEST_PROMPTS} prompts"
            raise InputError(f"An interval needs {fewest}, got {n_prompts}.")
        _check_memory(models, ks, n_prompts, len(named), limit)
        for other in models[1:]:
            task = unseen_by(other, task, model.n_points)
        eta = options.step_size or task.step_size(model.n_points - 1) / how.top_eigenvalue(d)
        made = [
            algorithm(name, task, model.n_points, eta) if other is None else as_reference(other)
            for name, other in others.items()
        ]
        references = list(named_apart(made))
        notes = [f"{one.name}: {n}" for one in models[1:] for n in training_data(one).notes()]
        seed, noise, has_slope = options.seed, options.noise, not task.is_piecewise_constant
        if has_slope and (reason := why_not_linear(model, seed)):
            notes.append(f"Implicit weights (ILWD) are left out: {reason}.")
            has_slope = False
        plan = cls(model, task, references, how, ks, n_prompts, eta, seed, noise, notes, has_slope)
        plan.trial()
        return plan

    def trial(self) -> list[Tensor]:
        """Returns a few prompts' labels, and each reference's answers to them. A reference that
        does not suit the task's labels is refused here."""
        k = self.ks[-1]
        drawn = self.task.sample(4, k + 1, seeded(0, "trial"))
        x, y, queries = drawn.x[:, :k], drawn.y[:, :k], drawn.x[:, k:]
        return [drawn.y, *(one.answer(x, y, queries) for one in self.references)]

    @property
    def scored(self) -> list[Algorithm]:
        """The references whose error is measured. A verdict needs `zero` among them."""
        lacks_zero = self.is_judged and all(one.name != "zero" for one in self.references)
        return [*self.references, *([algorithm("zero", self.task, 2)] if lacks_zero else [])]

    def settings(self) -> dict[str, object]:
        return {
            "to": [reference.name for reference in self.references],
            "shift": self.shift.name,
            "noise": list(self.task.noise),
            "k": self.ks,
            "n_prompts": self.n_prompts,
            "step_size": self.step_size,
        }

    @property
    def n_for_weights(self) -> int:
        return min(self.n_prompts, max(FEWEST_FOR_ILWD, int(self.n_prompts * ILWD_SHARE)))

    def n_points_run(self) -> float:
        model, n_queries = self.model, QUERIES_PER_DIM * self.task.n_dims * self.with_weights
        asking = sum(
            k + n_queries if model.shares_context else (k + 1) * n_queries for k in self.ks
        )
        answering = self.ks[-1] + 1 if model.layout.is_causal else sum(self.ks) + len(self.ks)
        return self.n_prompts * answering + self.n_for_weights * asking

    def notes(self) -> list[str]:
        keys = [("mse", reference.name, "truth") for reference in self.references]
        ks = [str(k) for k in self.ks if any(self.lacks_a_mean(key, k) for key in keys)]
        left_out = f"OLS is left out at k = {', '.join(ks)}: there, its error has no finite mean."
        return [*([left_out] if ks else []), *self.model_notes]

    def lacks_a_mean(self, key: Key, k: int) -> bool:
        """Returns whether the row's mean is infinite. That is so for OLS, unless it fits exactly,
        when k is within 1 of the greatest rank that X can have."""
        if not any(name in ("ols", "ridge:0", "ridge:0.0") for name in key):
            return False
        half = max(1, self.task.n_dims // 2) if self.shift.kind == "half_subspace" else math.inf
        return abs(k - min(self.task.rank, half)) <= 1 and not self.task.ols_is_exact


def _check_memory(
    models: list[Model], ks: list[int], n_prompts: int, n_references: int, limit_gb: float
) -> None:
    d = models[0].n_dims
    weights = sum(t.nbytes for one in models for t in one.state_dict().values())
    by_prompts = n_prompts * (50 * d * (ks[-1] + 1 + d) + 50 * len(ks) * (n_references + 2))
    attention = 4 * (2 * ks[-1] + 1) ** 2  # one head's pattern, on one prompt
    lower = "--n-prompts, or ask for fewer or smaller --k" if by_prompts > attention else "--k"
    needed = LIBRARIES + weights + by_prompts + attention
    require(needed, "This comparison", f"Lower {lower}, or raise --max-memory.", limit_gb * GB)


def compare_behaviour(plan: Comparison, journal: Journal) -> Piece:
    """Returns the tables `behaviour`, by k, and `behaviour_means`, averaged over k. If the plan
    has a `competence_k`, it returns that table too, and so with a distribution's calibration."""
    code = [plan.task.code_digest, *(reference.code_digest for reference in plan.references)]
    asked = plan.settings(), plan.seed, plan.with_weights, plan.n_queries
    judged = plan.is_judged, plan.competence_k
    # A user's function can change with its code untouched, so what it gives is in the key too.
    journal = journal.about(plan.model.identity(), asked, judged, code, *plan.trial())
    return journal.once("behaviour", lambda: _compare(plan))


def _compare(plan: Comparison) -> Piece:
    model, task, n_points = plan.model, plan.task, plan.ks[-1] + plan.n_queries
    episodes = plan.shift.sample(task, plan.n_prompts, n_points, seeded(plan.seed, "compare"))
    prompts = episodes.prompts
    one_pass = episodes.queries is prompts.x and plan.n_queries == 1 and model.layout.is_causal
    # A language model's answers cost more than its prompts, so it gives only those that are wanted.
    is_wasteful = model.is_costly and 2 * len(plan.ks) < n_points
    whole = model.predict(prompts.x, prompts.y) if one_pass and not is_wasteful else None
    rows: list[Row] = []
    excesses: list[Row] = []
    competence: list[Row] = []
    by_k: dict[Key, dict[int, Tensor]] = {}
    forecasts: dict[int, Forecasts] = {}
    for k in track(plan.ks, f"Comparing {model.name}"):
        gaps, fit_r2 = _weight_gaps(plan, episodes, k) if plan.with_weights else ({}, None)
        errors: dict[str, Estimate] = {}
        forecasts[k] = forecasts_at(model, task, episodes, k) if plan.n_queries == 1 else {}
        known = {name: one.mean[:, None] for name, one in forecasts[k].items()}
        known |= {} if whole is None else {"model": whole[:, k : k + 1]}
        for key, squares in (_answer_gaps(plan, episodes, k, known) | gaps).items():
            if not squares.isfinite().all():
                raise InputError(f"At k = {k}, {key[1]} or {key[2]} gave NaN or infinity.")
            if plan.lacks_a_mean(key, k):
                continue
            values = by_k.setdefault(key, {})[k] = squares / task.error_scale
            if key[0] != "ilwd":
                values = task.independent(values, episodes.queries[:, k])
            mean = Estimate.mean(values)
            errors |= {key[1]: mean} if key[0] == "mse" else {}
            rows.append(_row(plan, key, k, mean) | {"fit_r2": fit_r2 if key[0] == "ilwd" else None})
        if plan.is_judged:
            ours = errors.pop("model")
            best = min(errors, key=lambda name: float(errors[name].value))
            excesses.append(_row(plan, ("excess", "model", best), k, ours - errors[best]))
            key = ("excess_over_zero", "model", "zero")
            excesses.append(_row(plan, key, k, ours - errors["zero"]))
            if k == plan.competence_k:
                others = task.sample(plan.n_prompts, k + 1, seeded(plan.seed, "competence"))
                competence.append(against_a_constant(task, ours, prompts.prefix(k), others))
    order = list(by_k)
    rows.sort(key=lambda row: order.index((row["metric"], row["predictor"], row["reference"])))
    tables = {"behaviour": rows + excesses, "behaviour_means": _means(plan, by_k)}
    tables |= calibration_rows(forecasts) if model.has_distribution else {}
    return Piece(tables | ({COMPETENCE.name: competence} if competence else {}))


def _row(plan: Comparison, key: Key, k: int, estimate: Estimate) -> Row:
    return {**_names(plan, key), "k": k, **estimate.columns("value")[0], "noise": plan.noise}


def _means(plan: Comparison, by_k: dict[Key, dict[int, Tensor]]) -> list[Row]:
    """Averages over the values of k that every row has. `gap` is the excess over the metric's
    lowest row, on the same prompts, which resolves far smaller differences than two intervals."""
    shared = [k for k in plan.ks if all(k in values for values in by_k.values())]
    if not shared:
        return []
    stacked = {key: torch.stack([values[k] for k in shared]) for key, values in by_k.items()}
    means, rows = {key: Estimate.mean(values.mean(0)) for key, values in stacked.items()}, []
    for key, mean in means.items():
        rivals = (one for other, one in means.items() if other[0] == key[0])
        lowest = min(rivals, key=lambda one: float(one.value))
        [value], [gap] = mean.columns("value"), (mean - lowest).columns("gap", "gap_")
        rows.append({**_names(plan, key), **value, **gap, "n_k": len(shared)})
    return rows


def _names(plan: Comparison, key: Key) -> Row:
    return {"metric": key[0], "predictor": key[1], "reference": key[2], "shift": plan.shift.name}


def _answer_gaps(plan: Comparison, episodes: Episodes, k: int, known: dict[str, Tensor]) -> Gaps:
    """Returns each prompt's squared errors and distances. Some answers may be `known` already."""
    x, y = episodes.prompts.x[:, :k], episodes.prompts.y[:, :k]
    asked = slice(k, k + plan.n_queries)
    queries, truth = episodes.queries[:, asked], episodes.truth[:, asked]
    ours = known["model"] if "model" in known else plan.model.predict_queries(x, y, queries)
    ours = ours.double().cpu()
    theirs = {
        one.name: known[one.name]
        if one.distribution and one.name in known
        else one.answer(x, y, queries)
        for one in plan.scored
    }
    gaps = {("mse", name, "truth"): one - truth for name, one in {"model": ours, **theirs}.items()}
    gaps |= {("spd", "model", one.name): ours - theirs[one.name] for one in plan.references}
    if plan.task.is_classification:  # an answer of 0 is wrong half of the time
        wrong = {n: (1 - (one * truth).sign()) / 2 for n, one in {"model": ours, **theirs}.items()}
        gaps |= {("misclassified", name, "truth"): one.sqrt() for name, one in wrong.items()}
    return {key: gap.square().mean(1) for key, gap in gaps.items()}


def _weight_gaps(plan: Comparison, episodes: Episodes, k: int) -> tuple[Gaps, float]:
    """Returns squared distances between implicit weights, and the R² of the model's fit."""
    n = plan.n_for_weights
    x, y, d = episodes.prompts.x[:n, :k], episodes.prompts.y[:n, :k], plan.task.n_dims
    queries = plan.task.draw_x(n, QUERIES_PER_DIM * d, seeded(plan.seed, "queries", k))
    answers = plan.model.predict_queries(x, y, queries).double().cpu()
    ours, r2 = linear_fit(queries, answers)
    gaps = {}
    for one in plan.references:
        if one.weights and one.is_linear:
            apart = ours - one.weights(x, y)
        else:
            apart = ours - implicit_weights(queries, one.answer(x, y, queries))
        gaps["ilwd", "model", one.name] = (apart @ plan.task.moments * apart).sum(-1)
    return gaps, r2
