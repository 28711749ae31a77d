"""Fu et al.: each layer advances a few steps of Newton's iteration, and ever more steps of GD."""

import math

from icl_lens.analyses.causal.sites import LENS, SiteFitter
from icl_lens.analyses.published.lab import Lab
from icl_lens.analyses.published.papers import FU, published
from icl_lens.analyses.steps.alignment import Steps, align
from icl_lens.analyses.steps.growth import GROWTH, RULE, shapes_of_growth
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.kept import KeptTokens
from icl_lens.probes.sources.source import Live
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Journal
from icl_lens.storage.tables import Tables, assemble
from icl_lens.tasks.references.iterates import stable_step_size

MODEL, KS, N_PROMPTS = "linear-d20", (10, 20, 30, 40), 4000
STEPS_A_LAYER = 3


def run(lab: Lab) -> Tables:
    split = Split.around(N_PROMPTS)
    lab.settings.append({"align": MODEL, "k": KS, "prompts": vars(split)})
    model = lab.model(MODEL)
    prompts = model.task.sample(split.total, KS[-1] + 1, seeded(lab.seed, "sites"))
    tokens = KeptTokens(Live(model, lab.seed), prompts.to(model.device), split, [KS])
    fitted = SiteFitter(tokens).fit(Journal())
    steps = align(model, fitted, KS, stable_step_size(model.n_points - 1, model.n_dims), lab.seed)
    found = assemble(MODEL, [*fitted.pieces, steps], [LENS, *Steps.tables])
    growth = GROWTH.or_empty(found)

    def rate(algorithm: str, unit: str) -> dict[str, float]:
        """Returns the steps a layer, or NaN if too few layers are close to any step."""
        wanted = f"readout == 'lens' and algorithm == '{algorithm}' and unit == '{unit}'"
        for row in growth.query(wanted).itertuples():
            return {"value": row.per_layer, "low": row.low, "high": row.high}
        return dict.fromkeys(("value", "low", "high"), math.nan)

    rows = [FU.figure(MODEL, "Newton steps a layer", STEPS_A_LAYER, rate("newton-fu", "steps"))]
    newton, gd = (shapes_of_growth(growth).get(a, "of no clear shape") for a in ("newton-fu", "gd"))
    rows.append(
        FU.claim(
            MODEL,
            f"GD's doublings a layer, where Newton's growth is {newton} and GD's is {gd}",
            "linear and exponential, which is a rate of convergence and not a mechanism",
            rate("gd", "doublings"),
            RULE,
            holds=(newton, gd) == ("linear", "exponential"),
            fails=newton == "exponential" or gd == "linear",
        )
    )
    return {**published(rows), **found}
