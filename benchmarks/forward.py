"""The forward pass: against Hugging Face's GPT-2, without its cache, and against the machine."""

from pathlib import Path

import torch
from timing import seconds, show
from transformers import GPT2Config, GPT2Model

import icl_lens
from icl_lens.models.interface import chunks
from icl_lens.probes.activations import layer_stream
from icl_lens.probes.moments import Moments, n_pairs
from icl_lens.probes.splits import Split

MODEL = icl_lens.load("linear-d8")
N_PROMPTS, LENGTH = 2000, 33


@torch.no_grad()
def residuals(scratch: Path) -> None:
    sizes = {"n_embd": 96, "n_inner": 192, "n_layer": 12, "n_head": 4, "vocab_size": 1}
    gpt2 = GPT2Model(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)).eval()
    prompts = icl_lens.sample(MODEL, N_PROMPTS)

    def theirs() -> None:
        for rows in chunks(N_PROMPTS, LENGTH):
            tokens = MODEL.embed(MODEL.layout.tokens(prompts.x[rows], prompts.y[rows])[:, :LENGTH])
            gpt2(inputs_embeds=tokens, output_hidden_states=True)

    ours = seconds(lambda: [layer for layer, _ in layer_stream(MODEL, prompts, range(13))], 3)
    show(f"the residual stream of {N_PROMPTS} prompts", ours, seconds(theirs, 3), "GPT-2")


def ilwd(scratch: Path) -> None:
    prompts, queries = icl_lens.sample(MODEL, 100), torch.randn(100, 64, 8)
    arguments = (MODEL, prompts.x[:, :16], prompts.y[:, :16], queries)
    ours, plain = (
        seconds(lambda kind=kind: kind.predict_queries(*arguments), 2)
        for kind in (type(MODEL), icl_lens.Model)
    )
    show("64 queries after 100 contexts of 16", ours, plain, "a full pass for each")


def rates(scratch: Path) -> None:
    square = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / seconds(lambda: square @ square, 5)
    prompts, resid = icl_lens.sample(MODEL, N_PROMPTS), torch.randn(10_000, LENGTH, 96)
    per_token = MODEL.arch.n_block_parameters + 12 * 2 * 34 * 96
    work = {
        "forward pass": (
            2 * N_PROMPTS * 34 * per_token,
            lambda: MODEL.predict(prompts.x, prompts.y),
        ),
        "probe moments": (
            2 * 10_000 * n_pairs(LENGTH) * 96**2,
            lambda: Moments(resid, resid[:, 0, :8], Split(10_000, 0, 0)),
        ),
    }
    for name, (flops, run) in work.items():
        rate = flops / seconds(run, 2)
        print(
            f"{name}: {rate / 1e9:.0f} GFLOP/s,",
            f"{rate / peak:.0%} of a matmul's {peak / 1e9:.0f}.",
        )
