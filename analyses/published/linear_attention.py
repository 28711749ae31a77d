"""Von Oswald et al.: one layer of linear attention is one step of GD, and several are GD++."""

from icl_lens.analyses.programs import tables as specs
from icl_lens.analyses.programs.extraction import Extraction
from icl_lens.analyses.published.lab import Lab
from icl_lens.analyses.published.papers import OSWALD, published
from icl_lens.models.inputs import last_answer
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row
from icl_lens.storage.tables import Tables
from icl_lens.tasks.references.solvers import xty

SINGLE, DEEP = "linear-attention-d8-single", "linear-attention-d8"
N_PROMPTS = 20_000
EQUAL = 0.01


def run(lab: Lab) -> Tables:
    found = lab.study(Extraction, DEEP)
    tests = specs.ACCEPTANCE.of(found).query("test == 'answers'").set_index("program")
    verdicts = specs.PROGRAMS.of(found).groupby("program")["verdict"].first()
    # GD++ has no rows if it does no better than its special case.
    ours, plain = tests.loc["gd++" if "gd++" in verdicts else "gd"], tests.loc["gd"]
    passes = verdicts.get("gd++", "rejected") != "rejected"
    rows = [
        _one_step(lab),
        OSWALD.claim(
            DEEP,
            "the share of a deep model's answers that GD++ leaves unexplained",
            "a deep model matches GD++",
            dict(ours),
            "GD++ passes all five tests of extraction",
            holds=passes,
            fails=not passes,
        ),
        OSWALD.claim(
            DEEP,
            "the share that plain GD leaves, with a step size for each layer",
            "it differs from plain GD",
            dict(plain),
            "its interval lies above that of GD++",
            holds=plain["low"] > ours["high"],
            fails=plain["high"] < ours["low"],
        ),
    ]
    return {**published(rows), **found}


def _one_step(lab: Lab) -> Row:
    """Compares one layer with one GD step, whose size is tuned to the labels of other prompts."""
    model = lab.model(SINGLE)
    prompts = model.task.sample(2 * N_PROMPTS, model.n_points, seeded(lab.seed, "one step"))
    step = (xty(prompts.x[:, :-1], prompts.y[:, :-1]) * prompts.x[:, -1]).sum(1)
    tuning, scoring = slice(N_PROMPTS), slice(N_PROMPTS, None)
    eta = float((step * prompts.y[:, -1])[tuning].sum() / step[tuning].square().sum())
    ours = last_answer(model, prompts.x[scoring], prompts.y[scoring]).cpu()
    left = Estimate.mean((ours - eta * step[scoring]).square()) / Estimate.mean(ours.square())
    [share] = left.columns("value")
    return OSWALD.claim(
        SINGLE,
        f"the share of one layer's answers that a tuned GD step (η = {eta:.3g}) leaves unexplained",
        "the two are equal",
        share,
        f"an interval below {EQUAL}",
        holds=share["high"] < EQUAL,
        fails=share["low"] > EQUAL,
    )
