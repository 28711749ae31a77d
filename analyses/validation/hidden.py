"""Scoring the verdicts on a hidden value, on nets that solve with it and on nets that seem to."""

from collections.abc import Iterator

from icl_lens.analyses.causal.verdicts import VERDICTS
from icl_lens.analyses.validation.blind import verdict_mark
from icl_lens.analyses.validation.suite import Bench, Rate, Suite
from icl_lens.models.wired.processes import ESTIMATES_AT, KINDS, planted_process
from icl_lens.storage.journal import Row

N_PROMPTS = 1000


def claims(bench: Bench) -> Iterator[Row]:
    kind = KINDS[bench.seed % len(KINDS)]
    model, about = planted_process(kind, bench.seed)
    [name], k = model.task.hyperparameters, model.n_points - 1
    tables = bench.run("attribute", model, targets=name, k=k, n_prompts=N_PROMPTS)
    found = VERDICTS.of(tables).set_index("layer")["verdict"]
    held = "not_found" if kind == "blind" else "stored"
    planted = {ESTIMATES_AT: "used" if kind == "user" else held, ESTIMATES_AT + 1: held}
    for layer, verdict in planted.items():
        claim = f"verdict on {name} at layer {layer}"
        yield verdict_mark(model.name, claim, (verdict,), found[layer]) | {"about": about}


_RATES = [
    Rate("claims that are right", target=0.97),
    Rate("claims with no false finding", error="false finding"),
]
SUITE = Suite("planted hyperparameters", claims, 40, _RATES)
