"""The forward pass: against Hugging Face's GPT-2, without its cache, and against the machine."""

import statistics
from functools import cache
from pathlib import Path
from typing import Any

import torch
from timing import Row, Rows, seconds, timed
from transformers import GPT2Config, GPT2Model

import icl_lens
from icl_lens.kernels import onednn_linear
from icl_lens.models.decoder.architecture import Architecture
from icl_lens.models.inputs import chunks
from icl_lens.probes.sources.activations import layer_stream
from icl_lens.tasks.prompts import Prompts

MODEL = icl_lens.load("linear-d8")
N_PROMPTS, LENGTH = 2000, 33


def gpt2(arch: Architecture) -> GPT2Model:
    """Of the same size, in evaluation mode, so with no dropout."""
    sizes = {"n_embd": arch.d_model, "n_inner": arch.d_mlp, "n_layer": arch.n_layers}
    unused = {"vocab_size": 1, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    return GPT2Model(GPT2Config(**sizes, n_head=arch.n_heads, **unused)).eval()


def _hidden(backbone: GPT2Model, prompts: Prompts, **options: bool) -> Any:
    tokens = MODEL.embed(MODEL.layout.tokens(prompts.x, prompts.y)[:, :LENGTH])
    return backbone(inputs_embeds=tokens, **options)


@torch.no_grad()
def pass_times(n_times: int = 3) -> list[float]:
    """Returns GPT-2's seconds for 10,000 prompts, in chunks like ours, several times over."""
    backbone, prompts = gpt2(MODEL.arch), icl_lens.sample(MODEL, 10_000)
    parts = [prompts[rows] for rows in chunks(10_000, LENGTH)]
    return [seconds(lambda: [_hidden(backbone, one) for one in parts]) for _ in range(n_times)]


@cache
def one_pass() -> float:
    """The unit for whole commands."""
    return statistics.median(pass_times(5))


@torch.no_grad()
def residuals(folder: Path) -> Rows:
    """Both sides get the same chunks of prompts, and fill one array for each layer."""
    backbone, prompts = gpt2(MODEL.arch), icl_lens.sample(MODEL, N_PROMPTS)

    def theirs() -> None:
        layers = torch.empty(MODEL.n_layers + 1, N_PROMPTS, LENGTH, MODEL.d_model)
        for rows in chunks(N_PROMPTS, LENGTH):
            states = _hidden(backbone, prompts[rows], output_hidden_states=True).hidden_states
            for layer, state in zip(layers, states, strict=True):
                layer[rows] = state

    ours = seconds(lambda: [layer for layer, _ in layer_stream(MODEL, prompts, range(13))], 3)
    yield timed("Collecting the residual stream", ours, seconds(theirs, 3), "GPT-2", "1.6× faster")


@torch.no_grad()
def ilwd(folder: Path) -> Rows:
    prompts, queries = icl_lens.sample(MODEL, 100), torch.randn(100, 64, 8)
    arguments = (MODEL, prompts.x[:, :16], prompts.y[:, :16], queries)
    ours, plain = (
        seconds(lambda kind=kind: kind.answer(*arguments), 2)
        for kind in (type(MODEL), icl_lens.Model)
    )
    yield timed("64 queries after 100 contexts of 16", ours, plain, "a full pass for each")


@torch.no_grad()
def rates(folder: Path) -> Rows:
    square = torch.randn(2048, 2048)
    products = {
        "torch's": lambda: square @ square,
        "oneDNN's": lambda: onednn_linear(square, square, None),
    }
    peaks = {name: 2 * 2048**3 / seconds(run, 5) / 1e9 for name, run in products.items()}
    prompts = icl_lens.sample(MODEL, N_PROMPTS)
    flops = 2 * N_PROMPTS * 34 * (MODEL.arch.n_block_parameters + 12 * 2 * 34 * 96)
    rate = flops / seconds(lambda: MODEL.predict(prompts.x, prompts.y), 3) / 1e9
    for whose, peak in peaks.items():
        against = f"{whose} product: {peak:.0f}"
        yield Row("The forward pass", f"{rate:.0f} GFLOP/s", against, f"{rate / peak:.0%}", "75%")
