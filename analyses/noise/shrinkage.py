"""Algorithm selection: which ridge best explains a model's answers, at each level of noise."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.causal.transfer import finite
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding.probing import Probing
from icl_lens.models.interface import Model
from icl_lens.progress import track
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.columns import ERROR, Column
from icl_lens.storage.journal import Journal, Piece, Row
from icl_lens.storage.tables import Tables, TableSpec
from icl_lens.tasks.functions.linear import LinearFamily

N_PROMPTS, N_QUERIES = 1000, 16
N_PENALTIES = 8 * 40 + 1  # forty in each decade
ADAPTS = 2

SHRINKAGE = TableSpec(
    "shrinkage",
    "The ridge that best explains the answers, at each level of noise",
    "model* predictor* noise* seen k penalty low high ideal gain spd spd_low spd_high",
    seen=Column("flag", "Whether the model's task has this σ"),
    penalty=Column("number", "The nearest ridge's λ"),
    ideal=Column("number", "The best λ for a known σ"),
    gain=Column("number", "That ridge's free scale"),
    spd=Column("number", "The SPD to it", ERROR),
)
PENALTY_RISES = Decision("λ rises")


class Shrinkage(Analysis):
    tables = (SHRINKAGE,)

    def applies(self) -> bool:
        return self.study.source.task.is_solved_by_ridge

    def run(self, journal: Journal) -> list[Piece]:
        model, k = self.study.source.model, self.study[Probing].plan.ks[-1]
        work = partial(best_penalties, model, noise_grid(model.task.noise), k, self.options.seed)
        return [journal.once(f"shrinkage/{k}", work)]

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        ours = SHRINKAGE.of(tables).query("predictor == 'model'").sort_values("noise")
        for model, rows in ours.groupby("model", sort=False):
            shown = rows[rows["seen"]] if rows["seen"].sum() > 1 else rows
            quiet, noisy = shown.iloc[0], shown.iloc[-1]
            answer = "yes" if noisy["low"] > ADAPTS * quiet["high"] else "not shown"
            span = f"from σ = {quiet['noise']:g} to {noisy['noise']:g}"
            rule = f"the intervals are a factor of {ADAPTS} apart"
            yield PENALTY_RISES.record({span: answer}, rule, model=model)


def noise_grid(noise: Sequence[float]) -> list[float]:
    """Returns the task's own σ, and round ones from half its least to twice its most."""
    positive = [sigma for sigma in noise if sigma]
    between = np.geomspace(min(positive) / 2, 2 * max(positive), 9)
    return sorted({*noise, *(float(f"{sigma:.1g}") for sigma in between)})


def best_penalties(model: Model, sigmas: Sequence[float], k: int, seed: int) -> Piece:
    """Returns the table `shrinkage`, for the model and, as a yardstick, its task's Bayes predictor.

    Each ridge gets a free `gain`, or answers that are merely a little small would read as a larger
    λ. Half of the prompts choose both. The others give `spd`, which says how well they fit.
    """
    task = model.task
    assert isinstance(task, LinearFamily)
    penalties = torch.logspace(-4, 4, N_PENALTIES, dtype=torch.float64)
    bayes, half = task.bayes(), N_PROMPTS // 2
    rows: list[Row] = []
    for sigma in track(sigmas, "Fitting ridges"):
        prompts = task.with_noise(sigma).sample(N_PROMPTS, k + N_QUERIES, seeded(seed, "shrinkage"))
        x, y, queries = prompts.x[:, :k], prompts.y[:, :k], prompts.x[:, k:]
        ridges = _ridge_answers(x, y, queries, penalties)
        answers = {
            "model": finite(model, model.predict_queries(x, y, queries)).cpu(),
            "bayes": bayes.answer(x, y, queries),
        }
        for name, answer in answers.items():
            products = (ridges * answer[..., None])[:half].mean(1)
            squares = ridges[:half].square().mean(1)
            explained = Estimate.mean(products).apply(torch.square) / Estimate.mean(squares)
            best = explained.value.argmax()
            gain = float(products[:, best].mean() / squares[:, best].mean())
            gaps = (gain * ridges[half:, :, best] - answer[half:]).square().mean(1)
            [fit] = Estimate.mean(gaps / task.error_scale).columns("spd", "spd_")
            rows.append(
                {"predictor": name, "noise": sigma, "seen": sigma in task.noise, "k": k}
                | explained.choose(lambda share: penalties[share.argmax(-1)]).columns("penalty")[0]
                | {"ideal": task.best_penalty(sigma), "gain": gain, **fit}
            )
    return SHRINKAGE.piece(rows)


def _ridge_answers(x: Tensor, y: Tensor, queries: Tensor, penalties: Tensor) -> Tensor:
    """Returns every ridge's answers [batch, query, penalty], from one decomposition."""
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    along = torch.einsum("bkr,bk->br", u, y.double()) * s
    weights = along[..., None] / (s[..., None] ** 2 + penalties)
    return torch.matmul(queries.double() @ vh.mT, weights)
