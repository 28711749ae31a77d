"""The path that a GPU would take, on a fake device. It shows nothing of CUDA's kernels or speed."""

import pandas as pd
import pytest
import torch

import icl_lens
from fake_device import DEVICE, FakeDevice
from icl_lens import InputError
from icl_lens.models.loading import free_on_gpu
from icl_lens.models.training.recipe import read_recipe
from icl_lens.models.training.trainer import Trainer
from icl_lens.models.wired.trees import planted_tree
from icl_lens.stats import estimate
from icl_lens.tasks.functions.linear import NoisyLinear
from icl_lens.tasks.functions.tree import Tree


@pytest.fixture
def device():
    yield DEVICE
    estimate._counts.cache_clear()


def test_the_fake_device_fails_where_a_real_one_would(device):
    with FakeDevice():
        there, here = torch.ones(2, device=device), torch.ones(2)
        assert (there[torch.tensor([0])] * here.sum() + here.to(there)).device == device
        assert there.cpu().numpy().sum() == 2
        for mistake in (lambda: there.exp() + here, lambda: here[there.long()], there.numpy):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()


@pytest.mark.parametrize("kind", ["noisy", "tree", "encoder", "cells", "program"])
def test_an_analysis_gives_the_cpus_result(small, device, kind, monkeypatch):
    monkeypatch.setattr("icl_lens.probes.fit.mlp.MAX_CHECKS", 1)
    quick = {"k": 4, "n_prompts": 100, "heads": "linear", "to": "knn:3"}
    model, command, options = {
        "noisy": (
            lambda: small(NoisyLinear(n_dims=2, noise=(0.1, 0.5)), n_layers=1, n_points=5),
            "report",
            quick | {"heads": "mlp", "to": None, "targets": ["xty", "xtx", "whitened:1"]},
        ),
        "tree": (lambda: small(Tree(n_dims=3, depth=2), n_layers=1), "report", quick),
        "encoder": (lambda: small(layout="stacked", n_layers=1), "report", quick),
        "cells": (lambda: planted_tree("greedy", 0), "attribute", {"k": 8, "n_prompts": 100}),
        "program": (lambda: icl_lens.load("linear-attention-d8"), "extract", {"n_prompts": 1000}),
    }[kind]
    with FakeDevice():
        there = getattr(icl_lens, command)(model().to(device), **options)
    assert there.run["device"] == str(device)
    if kind == "encoder":
        here = getattr(icl_lens, command)(model(), **options)
        pd.testing.assert_frame_equal(there.table, here.table, atol=0.02)


@pytest.mark.parametrize("name", ["quick", "tree-d20-tied", "linear-d20-tied"])
def test_a_training_step_and_a_sample(device, name):
    with FakeDevice():
        trainer = Trainer(read_recipe(name)[1], name, device)
        trainer.advance(trainer.batch())
        assert icl_lens.sample(trainer.model).x.device == device


def test_a_full_gpu_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**8, 10**10))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    with pytest.raises(InputError, match=r"cuda has 0\.1 GB free"):
        free_on_gpu(torch.device("cuda"))
