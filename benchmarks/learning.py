"""Training to a mean SPD of 0.05 at d = 8, against Garg et al.'s recipe at the same size."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from forward import gpt2
from timing import Rows, timed
from torch import Tensor, nn

from icl_lens.models.training.recipe import read_recipe
from icl_lens.models.training.trainer import Trainer
from icl_lens.seeds import seeded
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.references.named import algorithm

D, N_POINTS, GOAL = 8, 17, 0.05
PATIENCE = 2
"""The baseline is stopped at this many times our time."""
RECIPE = read_recipe("linear-d8")[1].changed(
    model={"n_layers": 6, "d_model": 64, "layout": "shifted"},
    training={"steps": 2000, "muon_lr": 0.007, "adam_lr": 0.003},
    curriculum={"fraction": 0.08},
)
PROMPTS = RECIPE.task.sample(2000, N_POINTS, seeded(0, "time to goal"))
OLS = algorithm("ols", RECIPE.task, N_POINTS).predict(PROMPTS.x, PROMPTS.y)


@torch.no_grad()
def spd(predict: Callable[[Tensor, Tensor], Tensor]) -> float:
    return float((predict(PROMPTS.x, PROMPTS.y) - OLS)[:, 1:].square().mean() / D)


def gargs(limit: float) -> tuple[float, float]:
    """GPT-2, Adam at 1e-4, batch 64; from d = 5, a dimension and two points every 2,000 steps."""
    torch.manual_seed(0)
    width = RECIPE.model.d_model
    read_in, backbone, read_out = nn.Linear(D, width), gpt2(RECIPE.model), nn.Linear(width, 1)

    def predict(x: Tensor, y: Tensor) -> Tensor:
        hidden = backbone(inputs_embeds=read_in(Layout.GARG.tokens(x, y))).last_hidden_state
        return read_out(hidden)[:, ::2, 0]

    optimiser = torch.optim.Adam(nn.ModuleList([read_in, backbone, read_out]).parameters(), 1e-4)
    start, step = time.perf_counter(), 0
    while time.perf_counter() - start < limit and (step % 1000 or spd(predict) > GOAL):
        n_dims = min(D, 5 + step // 2000)
        x = nn.functional.pad(torch.randn(64, 2 * n_dims + 1, n_dims), (0, D - n_dims))
        y = (x @ torch.randn(64, D, 1))[..., 0]
        optimiser.zero_grad()
        (predict(x, y) - y).square().mean().backward()
        optimiser.step()
        step += 1
    return time.perf_counter() - start, spd(predict)


def ours() -> tuple[float, float]:
    start, trainer = time.perf_counter(), Trainer(RECIPE, "benchmark", torch.device("cpu"))
    while trainer.step < RECIPE.training.steps:
        trainer.advance(trainer.batch())
    return time.perf_counter() - start, spd(trainer.model.predict)


def training(folder: Path) -> Rows:
    elapsed, reached = ours()
    theirs, their_spd = gargs(PATIENCE * elapsed)
    more = f"Mean SPD {reached:.3f} and {their_spd:.3f}."
    more += " Ours missed it, so the ratio does not count." if reached > GOAL else ""
    yield timed("Training 6 × 64 at d = 8", elapsed, theirs, "Garg's recipe", f"SPD {GOAL}", more)
