"""The tied transformer on trees: training beside the decoder, and answering beside XGBoost.

Training is timed in CPU seconds, summed over threads.
"""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from timing import Row, Rows, seconds, timed
from torch import Tensor

import icl_lens
from icl_lens.models.training.recipe import Recipe, read_recipe
from icl_lens.models.training.trainer import Trainer
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.references.named import algorithm

TASK, K, GOAL = Tree(n_dims=20), 100, 0.3
TIED = read_recipe("tree-d20-tied")[1].changed(
    task={"thresholds": "zero"},
    model={"n_layers": 3, "d_cell": 16, "d_global": 48, "d_cell_key": 6},
    training={"steps": 1200, "muon_lr": 0.02, "adam_lr": 0.008, "warmup_steps": 20},
    curriculum={"fraction": 0.7},
)
DECODER = read_recipe("tree-d20")[1].changed(training={"bfloat16": True})
N_TRIAL_STEPS, N_PROMPTS, N_QUERIES = 100, 200, 64


def trained(recipe: Recipe) -> tuple[float, icl_lens.Model]:
    start, trainer = time.process_time(), Trainer(recipe, "benchmark", torch.device("cpu"))
    while trainer.step < recipe.training.steps:
        trainer.advance(trainer.batch())
    return time.process_time() - start, trainer.model


def error(model: icl_lens.Model) -> float:
    prompts = TASK.sample(1000, K + 16, seeded(0, "time to goal"))
    answers = model.predict_queries(prompts.x[:, :K], prompts.y[:, :K], prompts.x[:, K:])
    return float((answers - prompts.y[:, K:]).square().mean())


def tree_training(folder: Path) -> Rows:
    """The decoder gets its whole curriculum and schedule, shortened to fit the same time."""
    elapsed, tied = trained(TIED)
    trial, _ = trained(DECODER.changed(training={"steps": N_TRIAL_STEPS}))
    steps = round(N_TRIAL_STEPS * elapsed / trial)
    theirs, decoder = trained(DECODER.changed(training={"steps": steps}))
    ours, its = error(tied), error(decoder)
    yield Row(
        "The tied transformer on trees",
        f"mse {ours:.2f} in {elapsed:.0f} s",
        f"the decoder: {its:.2f} in {theirs:.0f} s",
        f"{ours / its:.2f} of its error",
        f"mse {GOAL}",
    )


def tree_answers(folder: Path) -> Rows:
    """XGBoost is fitted on each context, and the model reads each context once."""
    prompts = TASK.sample(N_PROMPTS, K + N_QUERIES, seeded(0, "answers"))

    def clocked(answer: Callable[..., Tensor], n_queries: int) -> float:
        """XGBoost runs in other processes, which this one's CPU time would leave out."""
        queries = prompts.x[:, K : K + n_queries]
        return seconds(lambda: answer(prompts.x[:, :K], prompts.y[:, :K], queries))

    model, xgboost = icl_lens.load("tree-d20-tied"), algorithm("xgboost:tuned", TASK, K + 1)
    for n in (1, N_QUERIES):
        ours, theirs = (
            min(clocked(answer, n) for _ in range(2))
            for answer in (model.predict_queries, xgboost.answer)
        )
        rates = (
            f"{N_PROMPTS * n / ours:,.0f} and {N_PROMPTS * n / theirs:,.0f} predictions a second."
        )
        yield timed(f"Answers on trees, {n} a context", ours, theirs, "`xgboost:tuned`", note=rates)
