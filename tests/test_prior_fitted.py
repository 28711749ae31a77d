"""What prior-fitted networks do. The oracle is the net itself, called as its author would."""

import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import pad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import icl_lens
from icl_lens import InputError
from icl_lens.reports.explorer import screen
from icl_lens.reports.explorer.state import read_state
from icl_lens.reports.explorer.workspace import Workspace
from icl_lens.tasks.layouts import Layout

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

D, N = 3, 8
"""The streams are N wide too, so on the longest prompt a mask has the shape of one."""
X, Y = torch.randn(6, N, D + 1, generator=torch.Generator().manual_seed(0)).split([D, 1], -1)
Y = Y[..., 0]
LAYERS = ["embed", "one", "two"]
PROBE = {"targets": "xty", "heads": "linear", "layers": [2], "n_prompts": 100}


def block():
    return nn.TransformerEncoderLayer(N, 2, 16, dropout=0.3, batch_first=True)


class Encoder(nn.Module):
    """`before` changes its tokens, and `through` runs its blocks."""

    def __init__(self, before=lambda z: z, through=lambda net, h: net.two(net.one(h)), block=block):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.through = before, through
        self.embed, self.head = nn.Linear(D + 1, N), nn.Linear(N, 1)
        self.one, self.two = block(), block()

    def forward(self, x, y, query):
        tokens = torch.cat([torch.cat([x, query[:, None]], 1), pad(y, (0, 1))[..., None]], 2)
        return self.head(self.through(self, self.embed(self.before(tokens))))[:, -1, 0]


def wrap(net, layers=LAYERS, n_points=N, **options):
    return icl_lens.wrap(net, layers, D, n_points, "stacked", **options)


def own(net, ks=range(1, N)):
    return torch.stack([net.eval()(X[:, :k], Y[:, :k], X[:, k]).detach() for k in ks], dim=1)


def standardised(z):
    return (z - z[:, :-1].mean(1, keepdim=True)) / z[:, :-1].std(1, keepdim=True)


def needs_three(z):
    if z.shape[1] < 4:
        raise ValueError("too few rows")
    return z


@pytest.mark.parametrize(
    ("before", "fewest", "cause"), [(standardised, 2, "NaN"), (needs_three, 3, "too few rows")]
)
def test_contexts_that_a_net_cannot_answer_are_left_out(before, fewest, cause):
    model = wrap(net := Encoder(before))
    assert model.fewest_examples == model.untrained(0).fewest_examples == fewest
    assert cause in model.notes[0]
    answers = model.predict(X, Y)
    assert answers[:, 1:fewest].isnan().all()
    assert_close(answers[:, fewest:], own(net, range(fewest, N)))
    assert sorted(set(icl_lens.probe(model, **PROBE).table["k"])) == [3, 5, 7]
    for command in (icl_lens.probe, icl_lens.attribute, icl_lens.extract):
        with pytest.raises(InputError, match=f"k = 1 .* at least {fewest} examples"):
            command(model, k=[1, 4])
    assert f"from {fewest} to 7" in read_state({"k": "1"}, Workspace([model]))[1]["k"]


class Running(nn.Module):
    """A causal net that divides by the spread of the labels so far."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.scaled = nn.Linear(2 * D + 1, N), nn.Identity()
        self.head = nn.Linear(N, 1)

    def forward(self, x, y):
        spread = torch.stack([y[:, :k].std(1) for k in range(y.shape[1])], dim=1)
        h = self.embed(Layout.SHIFTED.tokens(x, y)).cumsum(1)
        return self.head(self.scaled(h / (1 + spread[..., None])))[..., 0]


def test_a_causal_net_may_have_nan_at_its_first_points():
    model = icl_lens.wrap(net := Running(), ["embed", "scaled"], D, N, "shifted")
    assert model.fewest_examples == 2 and "keeps NaN" in model.notes[1]
    assert_close(model.predict(X, Y), net(X, Y), equal_nan=True)
    table = icl_lens.probe(model, **PROBE | {"layers": [1]}).table
    assert table["k"].min() == 3 and np.isfinite(table["r2"]).all()


def test_huge_first_answers_do_not_hide_a_leak():
    class Leaky(Running):
        def forward(self, x, y):
            first = 1e6 * (torch.arange(y.shape[1]) == 0)
            return super().forward(x, y).nan_to_num() + first + y

    with pytest.raises(InputError, match="not causal"):
        icl_lens.wrap(Leaky(), ["embed"], D, N, "shifted")


def test_nan_may_mark_the_missing_label():
    class Marking(Encoder):
        def __init__(self):
            super().__init__(self.marked)
            self.tokens = nn.Identity()

        def marked(self, z):
            z[:, -1, -1] = torch.nan
            z = self.tokens(z)
            return z.where(~z.isnan(), -3)

    model = wrap(net := Marking(), ["tokens", "one", "two"])
    assert_close(model.predict(X, Y)[:, 1:], own(net))
    tokens = model.run_with_cache(X, Y)[1][model.layer_hooks[0]]
    assert torch.equal(tokens[..., : D + 1], Layout.STACKED.tokens(X, Y))
    assert "keeps NaN" in model.notes[0]


@pytest.mark.parametrize("layout", ["interleaved", "stacked"])
def test_predict_takes_nan_for_the_last_label(small, layout):
    model = small(layout=layout, n_points=N)
    unknown = pad(Y[:, :-1], (0, 1), value=torch.nan)
    assert torch.equal(model.predict(X, unknown), model.predict(X, Y))
    with pytest.raises(InputError, match=r"y\[0, 0\] is nan"):
        model.predict(X, unknown.flip(1))


def hiding_the_query(h):
    return (torch.arange(h.shape[1]) == h.shape[1] - 1).expand(len(h), h.shape[1], -1)


MASKS = {
    "boolean": hiding_the_query,
    "additive": lambda h: torch.zeros(()).where(~hiding_the_query(h), -torch.inf),
    "pattern": lambda h: (h @ h.mT).softmax(-1),
    "column": lambda h: (h[..., :1] > 0).float(),
    "as wide as the stream": lambda h: (h > 0).float(),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_before_the_stream_is_not_taken_for_it(kind):
    class Masking(nn.TransformerEncoderLayer):
        def forward(self, h):
            return MASKS[kind](h), super().forward(h)

    def through(net, h):
        return net.two(net.one(h)[1])[1]

    masking = partial(Masking, N, 2, 16, batch_first=True)
    model, plain = wrap(Encoder(through=through, block=masking)), wrap(Encoder())
    assert not model.notes and model.fewest_examples == 1
    for n in (N, 5):
        ours, theirs = (m.run_with_cache(X[:, :n], Y[:, :n])[1] for m in (model, plain))
        assert_close(dict(ours), dict(theirs))


def test_a_mask_is_not_summed_into_a_split_stream():
    class Split(nn.Linear):
        def forward(self, h):
            return super().forward(h).tanh().cumsum(1), MASKS["pattern"](h), h

    def through(net, h):
        return sum(net.two(sum(net.one(h)[::2]))[::2])

    model = wrap(net := Encoder(through=through, block=partial(Split, N, N)))
    cache = model.run_with_cache(X, Y)[1]
    assert_close(cache["resid_post", 0], sum(net.one(cache["resid_pre", 0])[::2]))


def test_a_mask_beside_the_matrix_is_not_read_as_the_answer():
    class Both(nn.Sequential):
        def forward(self, z, mask=None):
            return MASKS["pattern"](z), super().forward(z).cumsum(1)

    net = Both(nn.Linear(D + 1, D + 1))
    model = wrap(net, ["input", "0"], n_points=D + 1)
    x, y = X[:, : D + 1], Y[:, : D + 1]
    assert_close(model.predict(x, y)[:, -1], -net(Layout.STACKED.tokens(x, y))[1][:, -1, -1])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, tokens, src_mask: None,
        lambda self, x, y, src_mask=None: None,
        lambda self, x, y, query, src_mask: None,
        lambda self, x, y, query, *, src_mask: None,
    ],
)
def test_a_mask_that_we_would_have_to_pass_is_named(forward):
    with pytest.raises(InputError, match="gives it no 'src_mask'"):
        wrap(type("Masked", (Encoder,), {"forward": forward})())


def test_a_key_padding_mask_does_not_drop_the_query():
    def through(net, h):
        return net.stack(h, src_key_padding_mask=hiding_the_query(h)[:, 0])

    net = Encoder(through=through)
    net.stack = nn.TransformerEncoder(block(), 2)
    model = wrap(net, ["embed", "stack.layers.0", "stack.layers.1"])
    assert_close(model.predict(X, Y)[:, 1:], own(net))
    assert torch.backends.mha.get_fastpath_enabled()


def states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


OWN = torch.Generator()
DRAWS = {
    "generator of torch": lambda z: z[..., torch.randperm(D + 1)],
    "generator of numpy": lambda z: z * float(np.random.choice([-1, 1])),
    "generator of Python": lambda z: z * random.choice([-1, 1]),
    "of its own": lambda z: z + torch.randn(D + 1, generator=OWN),
}


@pytest.mark.parametrize("source", DRAWS)
def test_unseeded_draws_are_refused_by_their_source(source):
    net = Encoder(DRAWS[source])
    before = states()
    with pytest.raises(InputError, match=f"draws random numbers.*{source}"):
        wrap(net)
    assert states() == before


def seeding(z):
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    return z + torch.randn(D + 1) + np.random.rand() + random.random()


def test_a_net_that_seeds_itself_leaves_the_users_generators_alone():
    net = Encoder(seeding)
    expected = own(net)
    torch.manual_seed(2), np.random.seed(2), random.seed(2)
    before = states()
    model = wrap(net)
    assert_close(model.predict(X, Y)[:, 1:], expected)
    assert not torch.equal(*(model.untrained(seed).predict(X, Y) for seed in (0, 1)))
    assert states() == before

    drawn = []
    hooks = [(name, lambda h, hook: drawn.append(torch.rand(1))) for name in model.layer_hooks]
    for _ in range(2):
        assert_close(model.run_with_hooks(X, Y, fwd_hooks=hooks)[:, 0], expected[:, -1])
    torch.manual_seed(2)
    assert drawn == [torch.rand(1) for _ in range(6)]


def test_a_seeded_draw_for_each_prompt_is_refused():
    def noisy(z):
        return z + torch.randn(len(z), 1, 1, generator=torch.Generator().manual_seed(0))

    with pytest.raises(InputError, match="changes with the size of the batch"):
        wrap(Encoder(noisy))


def looped(run):
    return Encoder(through=lambda net, h: run(net.two, run(net.one, run(net.one, h))))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_give_the_plain_nets_gradients_under_a_hook(reentrant):
    def cache(run):
        model = wrap(looped(run))
        with model.hooks(fwd_hooks=[(model.layer_hooks[1], lambda h, hook: h.square())]):
            return dict(model.run_with_cache(X, Y, incl_bwd=True)[1])

    theirs = cache(lambda block, h: block(h))
    assert_close(cache(partial(checkpoint, use_reentrant=reentrant)), theirs)
    assert len([name for name in theirs if "resid" in name]) == 8
    assert torch.utils.checkpoint.CheckpointFunction.backward


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, block, h):
        context.block, context.h = block, h
        return block(h)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            h = context.h.detach().requires_grad_()
            return None, *torch.autograd.grad(context.block(h), h, gradient)


def test_a_checkpoint_of_the_nets_own_making_is_refused():
    model = wrap(looped(Recomputed.apply))
    with pytest.raises(InputError, match="reentrant checkpoint"):
        model.run_with_cache(X, Y, incl_bwd=True)
    with pytest.raises(InputError, match="again in the backward pass"):
        model.run_with_cache(X, Y, incl_bwd=True, names_filter=model.layer_hooks[0])


IN_PARTS = {
    "positions": lambda net, h: net.two(torch.cat([net.one(part) for part in h.split(3, 1)], 1)),
    "query": lambda net, h: net.two(net.one(h[:, -1:]) + net.one(h[:, :-1]).mean(1, True) + h),
    "small batches": lambda net, h: net.two(torch.cat([net.one(part) for part in h.split(2)])),
    "large batches": lambda net, h: net.two(torch.cat([net.one(part) for part in h.split(5)])),
    "copies": lambda net, h: net.two(net.one(torch.cat([h, -h]))).unflatten(0, (2, -1)).mean(0),
    "members": lambda net, h: net.two(net.one(h)) + net.two(net.one(-h)),
}


@pytest.mark.parametrize("kind", IN_PARTS)
def test_a_block_that_runs_in_parts_is_refused(kind):
    with pytest.raises(InputError, match=r"'one'.*runs in chunks.*nn\.Identity"):
        wrap(Encoder(through=IN_PARTS[kind])).predict(X, Y)


def test_work_at_a_small_k_draws_and_runs_no_long_prompt(monkeypatch):
    lengths, task = [], type(wrap(Encoder()).task)
    draw_x = task.draw_x

    def noted(self, n_prompts, n_points, generator):
        assert n_points <= 256
        return draw_x(self, n_prompts, n_points, generator)

    def before(z):
        lengths.append(z.shape[1])
        assert lengths[-1] <= 256
        return z

    monkeypatch.setattr(task, "draw_x", noted)
    model = wrap(Encoder(before), n_points=60_000)
    assert len(lengths) < 50
    workspace = Workspace([model])
    workspace.start_fitting(model.name, ("xty", "linear", 1, 4))
    while workspace.is_fitting:
        time.sleep(0.05)
    assert not workspace.fitting.failure and workspace.probes[model.name]
    state = read_state({"k": "4"}, workspace)[0]
    assert "cannot" not in screen.view("probes", state, workspace)["how.children"]
    for command in (icl_lens.probe, icl_lens.extract):
        with pytest.raises(InputError, match="GB of memory"):
            command(model)


def test_a_longer_prompt_is_examined_before_it_is_answered():
    def subsampled(z):
        return z * (torch.rand(z.shape[1], 1) < 150 / z.shape[1]) if z.shape[1] > 150 else z

    model = wrap(net := Encoder(subsampled), n_points=1000)
    x, y = torch.randn(2, 200, D), torch.randn(2, 200)
    answers = model.predict_queries(x[:, :140], y[:, :140], x[:, -1:])
    assert_close(answers[:, 0], net.eval()(x[:, :140], y[:, :140], x[:, -1]))
    with pytest.raises(InputError, match="draws random numbers"):
        model.predict_queries(x, y, x[:, -1:])
