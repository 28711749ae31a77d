"""Training to a mean SPD of 0.05 at d = 8, against Garg et al.'s recipe at the same size."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from timing import show
from torch import Tensor, nn
from transformers import GPT2Config, GPT2Model

from icl_lens.models.recipe import read_recipe
from icl_lens.models.trainer import Trainer
from icl_lens.tasks.algorithms import algorithm
from icl_lens.tasks.layouts import Layout
from icl_lens.tasks.prompts import stream

GOAL, PATIENCE = 0.05, 10
RECIPE = read_recipe("quick")[1].changed(
    task={"n_dims": 8}, model={"n_points": 17, "n_layers": 6}, training={"steps": 1800}
)
PROMPTS = RECIPE.task.sample(1000, 17, stream(0, "benchmark"))
OLS = algorithm("ols", RECIPE.task, 17).predict(PROMPTS.x, PROMPTS.y)


@torch.no_grad()
def spd(predict: Callable[[Tensor, Tensor], Tensor]) -> float:
    return float((predict(PROMPTS.x, PROMPTS.y) - OLS)[:, 1:].square().mean() / 8)


def gargs(limit: float) -> tuple[float, float]:
    """GPT-2, Adam at 1e-4, batch 64; a dimension and two points more every 2,000 steps."""
    torch.manual_seed(0)
    width, no_dropout = (
        RECIPE.model.d_model,
        dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    )
    sizes = {"n_embd": width, "n_inner": 2 * width, "n_layer": RECIPE.model.n_layers, "n_head": 4}
    gpt2 = GPT2Model(
        GPT2Config(
            **sizes, **no_dropout, vocab_size=1, bos_token_id=0, eos_token_id=0, use_cache=False
        )
    )
    read_in, read_out = nn.Linear(8, width), nn.Linear(width, 1)

    def predict(x: Tensor, y: Tensor) -> Tensor:
        hidden = gpt2(inputs_embeds=read_in(Layout.GARG.tokens(x, y))).last_hidden_state
        return read_out(hidden)[:, ::2, 0]

    optimiser = torch.optim.Adam(nn.ModuleList([read_in, gpt2, read_out]).parameters(), 1e-4)
    start, step = time.perf_counter(), 0
    while time.perf_counter() - start < limit and (step % 1000 or spd(predict) > GOAL):
        n_dims = min(8, 5 + step // 2000)
        x = nn.functional.pad(torch.randn(64, 2 * n_dims + 1, n_dims), (0, 8 - n_dims))
        y = (x @ torch.randn(64, 8, 1))[..., 0]
        optimiser.zero_grad()
        (predict(x, y) - y).square().mean().backward()
        optimiser.step()
        step += 1
    return time.perf_counter() - start, spd(predict)


def training(scratch: Path) -> None:
    start, trainer = time.perf_counter(), Trainer(RECIPE, "benchmark", torch.device("cpu"))
    while trainer.step < RECIPE.training.steps:
        trainer.advance(trainer.batch())
    ours, reached = time.perf_counter() - start, spd(trainer.model.predict)
    theirs, their_spd = gargs(PATIENCE * ours)
    show("training", ours, theirs, "Garg's recipe", f"Mean SPD {reached:.3f} and {their_spd:.3f}.")
