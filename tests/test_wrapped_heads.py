"""The heads of users' nets: their patterns, their hooks, and which are kernels of the distance."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import icl_lens
from icl_lens.analyses.attention.kernels import kernel_rows
from icl_lens.tasks.layouts import Layout

D, K, WIDTH = 2, 6, 8


class Net(nn.Module):
    def __init__(self, block, is_causal=False):
        super().__init__()
        self.embed, self.head = nn.Linear(D + 1, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, tokens):
        resid = self.embed(tokens)
        for block in self.blocks:
            resid = block(resid)
        return self.head(resid[:, -1])


def wrapped(block, **options):
    torch.manual_seed(0)
    layers = ["embed", "blocks.0", "blocks.1"]
    return icl_lens.wrap(Net(block), layers, D, K + 1, "stacked", "gp", **options)


class Split(nn.Module):
    """The examples attend to one another, and then the query attends to them by other weights."""

    def __init__(self):
        super().__init__()
        self.among, self.across = (nn.MultiheadAttention(WIDTH, n) for n in (2, 4))

    def forward(self, resid):
        examples, query = resid.transpose(0, 1).split([resid.shape[1] - 1, 1])
        examples = examples + self.among(examples, examples, examples)[0]
        seen, self.weights = self.across(query, examples, examples, average_attn_weights=False)
        return torch.cat([examples, query + seen]).transpose(0, 1)


class Own(nn.Module):
    """Calls `attend` on q, k and v of [batch, head, position, d_head]."""

    def __init__(self, attend):
        super().__init__()
        self.qkv, self.attend = nn.Linear(WIDTH, 3 * WIDTH), attend

    def forward(self, resid):
        q, k, v = self.qkv(resid).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return resid + self.attend(q, k, v).transpose(1, 2).flatten(2)


def sdpa(*arguments, **options):
    return F.scaled_dot_product_attention(*arguments, **options)


def by_cell(q, k, v):
    return sdpa(*(one.reshape(-1, 2, *one.shape[2:]) for one in (q, k, v))).view(q.shape)


BLOCKS = {
    "torch's": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True), 2),
    "split": (Split, 6),
    "grouped": (lambda: Own(lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True)), 4),
    "causal": (lambda: Own(lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=2.0)), 4),
    "folded": (
        lambda: Own(lambda *qkv: sdpa(*(t.flatten(0, 1) for t in qkv)).view(qkv[0].shape)),
        4,
    ),
    "cells": (lambda: Own(by_cell), 2),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_heads_are_found_and_watching_them_changes_no_answer(name):
    block, per_block = BLOCKS[name]
    model = wrapped(block)
    assert [one.name for one in model.heads.of_block(1)] == [f"L1H{i}" for i in range(per_block)]
    prompts = icl_lens.sample(model, 5, k=4)
    plain = model.net.eval()(Layout.STACKED.tokens(prompts.x, prompts.y))
    answers, cache = model.run_with_cache(prompts.x, prompts.y)
    assert torch.allclose(answers, plain, atol=1e-6)
    pattern = cache["blocks.1.attn.hook_pattern"]
    assert pattern.shape[2:] == (5, 5) and torch.allclose(
        pattern[:, :, 0].sum(-1), torch.tensor(1.0)
    )
    hooks = [("blocks.0.attn.hook_pattern", lambda pattern, hook: 0 * pattern)]
    silent = [("blocks.0.attn.hook_z", lambda z, hook: 0 * z)]
    changed = [model.run_with_hooks(prompts.x, prompts.y, fwd_hooks=one) for one in (hooks, silent)]
    assert torch.allclose(*changed, atol=1e-6) and not torch.allclose(changed[0], plain, atol=1e-3)
    assert len(model.untrained(0).heads.attention) == 2 * per_block


def test_patterns_are_torchs_own_and_ablating_a_head_is_cutting_its_weights():
    model = wrapped(Split)
    prompts = icl_lens.sample(model, 5)
    [patterns] = model.heads.patterns(prompts.x, prompts.y)
    assert torch.allclose(patterns[:, 8:, -1:, :-1], model.net.blocks[1].weights, atol=1e-6)
    assert not patterns[:, 8:, :-1].any() and not patterns[:, 6:8, -1].any()
    head, cut = (
        model.heads.of_block(0)[3],
        copy.deepcopy(model.net.requires_grad_(False).blocks[0].across),
    )
    hooks = [head.replaced_by(torch.zeros(K + 1, 4, 2))]
    ablated = model.run_with_hooks(prompts.x, prompts.y, fwd_hooks=hooks)
    cut.out_proj.weight[:, 2:4] = 0
    model.net.blocks[0].across = cut
    assert torch.allclose(ablated, model(prompts.x, prompts.y), atol=1e-6)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        lambda q, k, v: sdpa(q, k.flip(2), v.flip(2)),
        lambda q, k, v: sdpa(*(one.transpose(1, 2) for one in (q, k, v))).transpose(1, 2),
    ],
    ids=["written out", "tokens in another order", "within a token"],
)
def test_attention_that_cannot_be_found_is_said_to_be_missing(attend):
    model = wrapped(lambda: Own(attend))
    assert model.heads is None


def test_a_twin_whose_projections_start_at_zero_mixes_tokens_and_says_so():
    def fresh(seed):
        net = Net(Split)
        for block in net.blocks:
            nn.init.zeros_(block.across.out_proj.weight)
        return net

    model = wrapped(Split, untrained=fresh)
    prompts, twin = icl_lens.sample(model, 5), model.untrained(0)
    assert (twin(prompts.x, prompts.y) - twin(prompts.x, -prompts.y)).abs().min() > 1e-4
    assert "2 matrices of Net are zero" in model.notes[-1]


class Planted(nn.Module):
    """Its heads are RBF kernels of lengths 0.4 and 1.5, a softmax of products, and one of y."""

    def __init__(self):
        super().__init__()
        self.tokens, self.query = nn.Identity(), nn.Linear(D + 1, D + 1, bias=False)
        nn.init.eye_(self.query.weight)  # a twin's is random, so its heads are no kernels
        self.after = nn.Identity()

    def forward(self, tokens):
        x, y = self.tokens(tokens).split([D, 1], dim=-1)
        asking, size = F.pad(x, (0, 1), value=1), -x.square().sum(-1, keepdim=True) / 2
        near = torch.cat([x, size], dim=-1)
        keys = torch.stack([near / 0.4**2, near / 1.5**2, F.pad(x, (0, 1)), F.pad(y, (D, 0))], 1)
        values = y[:, None, :-1].expand(-1, 4, -1, -1)
        z = sdpa(
            self.query(asking)[:, None].expand(-1, 4, -1, -1), keys[:, :, :-1], values, scale=1.0
        )
        return self.after(z[..., 0].mT)[:, -1, 0]


def test_planted_kernels_get_their_lengths_and_other_heads_are_not_kernels():
    model = icl_lens.wrap(Planted(), ["tokens", "after"], D, 13, "stacked", "gp")
    with torch.no_grad():
        short, long, products, labels = kernel_rows(model.heads, icl_lens.sample(model, 200))
    assert [short["length"], long["length"]] == pytest.approx([0.4, 1.5], rel=0.02)
    assert min(short["low"], long["low"]) > 0.995 and short["power"] == long["power"] == 2
    assert products["products_r2"] > 0.995 and max(products["high"], labels["high"]) < 0.6
    result = icl_lens.attribute(model, targets="variance", k=12, n_prompts=200)
    assert "L0H0 and L0H1 attend by a kernel" in " ".join(result.findings)
    heads = result.tables["heads"].query("site == 'L0H0'")
    assert heads["kernel_r2"].min() > 0.99 and heads["length"].nunique() == 1
    ablated = result.tables["interventions"].query("kind == 'ablation' and target == 'prediction'")
    assert ablated["effect"].abs().gt(1e-3).tolist() == [True, False, False, False]
    assert result.plot("components").axes


@pytest.mark.skipif("NANOACE" not in os.environ, reason="needs nanoACE's weights, named by NANOACE")
def test_nanoace_gives_its_published_answers(examples):
    model = icl_lens.load(f"{examples}/nanoace/nanoace.py:mixed")
    x = [[[value] for value in (-0.8, -0.35, 0.1, 0.45, 0.9, query)] for query in (-0.6, 0, 0.7)]
    forecast = model.forecast(x, [[0.3, -0.5, 0.2, 0.8, -0.1, 0]] * 3)
    assert forecast.mean.tolist() == pytest.approx([0.0859, 0.0165, 0.0960], abs=1e-4)
    assert forecast.variance.sqrt().tolist() == pytest.approx([0.4953, 0.3704, 0.5151], abs=1e-4)
    assert len(model.heads.attention) == 32 and model.shares_context
