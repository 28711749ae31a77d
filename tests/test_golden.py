"""Small runs of each command, pinned: their tables, findings and figures, and the public surface.

A change that means to alter a result records it again, and says why in its commit:

    python tests/test_golden.py [CASE…]
"""

import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import quotes
import torch
import typer
from test_by_task import selector, stored
from test_extract import AllAtOnce
from test_token_state import planted

import icl_lens
from icl_lens.cli.main import app
from icl_lens.models.wired.trees import planted_tree
from icl_lens.reports import registry

# The planted nets bypass their layers on purpose, which `wrap` notices.
pytestmark = pytest.mark.filterwarnings("ignore:The answer does not depend", "ignore:Only part of")

GOLDEN = Path(__file__).parent / "golden"
MODELS = {
    "interleaved": GOLDEN / "models/interleaved",
    "shifted": GOLDEN / "models/shifted",
    "tree": GOLDEN / "models/tree",
    "wired": "wired-gd",
    "wrapped": f"{GOLDEN.parents[1]}/examples/own_model.py:looped_gd",
}
OPTIONS = {
    "probe": {"targets": ["xty", "w_ridge:1"], "k": [2, 4], "layers": [0, 2], "n_prompts": 300},
    "compare": {"shift": "skewed", "k": [1, 4], "n_prompts": 100, "seed": 1},
    "attribute": {"targets": "xty", "k": 1, "n_prompts": 200, "seed": 2},
    "report": {"heads": "linear", "k": 4, "to": ["ols", "gd:4", "zero"], "n_prompts": 400},
}
SWEEP = f"""
[grid]
groups.pair = [{json.dumps(str(MODELS["interleaved"]))}, {json.dumps(str(MODELS["shifted"]))}]
targets = "xty"
k = 4
[analysis]
to = ["ols", "zero"]
n_prompts = 200
[resources]
workers = 1
"""
CASES = [f"{command}-{model}" for command in OPTIONS for model in MODELS if model != "tree"]
PER_TOKEN = {"targets": ["whitened:2", "residual:2"], "n_prompts": 300}
OTHER_CASES = {
    "extract-wired": lambda: icl_lens.extract("wired-gram-schmidt", n_prompts=1000),
    "extract-shifted": lambda: icl_lens.extract(MODELS["shifted"], n_prompts=1000),
    "extract-stacked": lambda: icl_lens.extract(AllAtOnce(), n_prompts=1000),
    "tokens-planted": lambda: icl_lens.attribute(planted("residual"), k=6, **PER_TOKEN),
    "tokens-wired": lambda: icl_lens.attribute("wired-gram-schmidt", k=6, **PER_TOKEN),
    "noise-planted": lambda: icl_lens.report(
        selector(stored), targets="noise_level", heads="linear", k=14, to="zero", n_prompts=200
    ),
    "cells-planted": lambda: icl_lens.attribute(planted_tree("bayes", 0), k=16, n_prompts=200),
}
CASES += ["report-tree", "sweep", *OTHER_CASES]
MOST_ROWS = 40
"""Of a longer table, evenly spaced rows are kept."""

ROUNDING = {"rtol": 0.01, "atol": 0.001}
"""How near every number must be, unless `MOVES` names it."""
TWINS = r"(twins|twin_floors)\..*|.*\.(single_)?floor_r2|untrained probes\..*"
MOVES = {
    # A wired model's twins square random numbers in every layer, which magnifies rounding.
    rf".*-wired: ({TWINS})": {"rtol": 0.1, "atol": 0.25},
    # A twin's stream is nearly singular, so a fit to it is barely determined.
    rf".*: ({TWINS}|register_floors\..*|registers\.untrained)": {"rtol": 0.02, "atol": 0.02},
    # Pooling is fitted by gradient descent, and tokens that hold the same can share its weight.
    r".*: positions\.weight": {"rtol": 0.02, "atol": 0.05},
    r".*: (probes|probe_verdicts|verdicts|decodable|emergence)\..*": {"rtol": 0.02, "atol": 0.005},
    # A greedy tree has splits that are equally good.
    r".*: (cell_probes|cell_likeness)\..*": {"rtol": 0.02, "atol": 0.005},
    r".*: label_noise\.(greedy|gap).*": {"rtol": 0.02, "atol": 0.03},
    # The search stops early for a family that trails the best, at one of several poor fits.
    r".*: rival .*": {"rtol": 0.5, "atol": 0.02},
    # With no noise and more examples than dimensions, OLS's error is only rounding.
    r"extract-stacked: program_shifts\.error_correlation": {"rtol": 0, "atol": 0.5},
    # A planted stream is constant at some tokens, where an R² divides by rounding errors.
    r"extract-wired: stitching\.stream_r2": {"rtol": 0.1, "atol": 0.001},
}
"""The numbers that move further on another processor, by "case: table.column". The first match
counts. To see them move, run with ATEN_CPU_CAPABILITY=default and MKL_CBWR=COMPATIBLE."""
CONSTANTS = "rate_.|damping|decay|growth|crowding|r_weight|misfit|momentum|length|query_.*|parts"
FLIPS = rf".*\.floor|rival programs\.({CONSTANTS})|rival program_constants\..*"
"""Choices between equally good fits. `floor_r2` holds the highest floor's value whichever one that
is, and a rival's distances hold how well its constants fit."""
NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?"


def run(case):
    if case in OTHER_CASES:
        return OTHER_CASES[case]()
    if case == "sweep":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "grid.toml").write_text(SWEEP)
            return icl_lens.sweep(Path(folder, "grid.toml"), out=Path(folder, "out"))
    command, model = case.split("-")
    return getattr(icl_lens, command)(MODELS[model], **OPTIONS[command])


def rounded(table):
    return json.loads(table.to_json(orient="values", double_precision=6))


def sample(table):
    return rounded(table.iloc[:: -(-len(table) // MOST_ROWS)])


def record(case):
    result = run(case)
    tables = {
        name: {"n_rows": len(table), "columns": list(table), "rows": sample(table)}
        for name, table in result.tables.items()
    }
    pinned = {"figures": result.figures, "findings": result.findings, "tables": tables}
    text = (
        json.dumps(pinned, ensure_ascii=False).replace("], [", "],\n[").replace('.", "', '.",\n"')
    )
    (GOLDEN / "tables" / f"{case}.json").write_text(text + "\n")


def our_rows(case, name, table, theirs):
    """Returns the rows of `table` that stand for the pinned ones. Programs that fit alike may be
    ranked in either order, so the rows of an extraction are found by their keys."""
    table = table[list(theirs)]
    if not case.startswith("extract"):
        return pd.DataFrame(sample(table), columns=theirs.columns)
    keys = [key for key in registry.specs()[name].keys if key in theirs]
    return theirs[keys].merge(pd.DataFrame(rounded(table), columns=theirs.columns), how="left")


def kinds_of_row(name, rows, rivals):
    """Returns the table's name for each row, after `untrained` or `rival` if it is about one."""
    kinds = pd.Series(name, rows.index)
    if name == "probes":
        kinds[rows["control"] == "untrained"] = f"untrained {name}"
    if "program" in rows:
        kinds[rows["program"].isin(rivals)] = f"rival {name}"
    return kinds


def check_same_update(ours, theirs):
    """With the same constants, two listings must give the same answers, however they are spelt."""
    modules, rng = [{}, {}], np.random.default_rng(0)
    for source, module in zip((ours, theirs), modules, strict=True):
        exec(source, module)
    modules[0]["STEPS"] = modules[1]["STEPS"]
    x, y = rng.normal(size=(20, 7, 4)), rng.normal(size=(20, 7))
    np.testing.assert_allclose(*(module["predict"](x, y) for module in modules), atol=1e-9)


def check_column(case, name, ours, theirs):
    if name == "program_text.code" and theirs.notna().all():
        check_same_update(ours.iloc[0], theirs.iloc[0])
        # Its docstring is left out, since other tables hold the scores that it quotes.
        rest = r"(?s).*import numpy|(?<= <= layer\):).*(?=return answer\n)"
        ours, theirs = (re.sub(rest, "", code.iloc[0]) for code in (ours, theirs))
        assert re.sub(NUMBER, "0", ours) == re.sub(NUMBER, "0", theirs)
        ours, theirs = (pd.Series(re.findall(NUMBER, code), dtype=float) for code in (ours, theirs))
    if ours.dtype.kind in "fi" and theirs.dtype.kind in "fi":
        named = (near for key, near in MOVES.items() if re.fullmatch(key, f"{case}: {name}"))
        np.testing.assert_allclose(ours, theirs, **next(named, ROUNDING), err_msg=name)
    else:
        assert ((ours == theirs) | (ours.isna() & theirs.isna())).all(), name


@pytest.mark.parametrize("case", CASES)
def test_a_run_gives_its_golden_tables(case, started):
    result, pinned = run(case), json.loads((GOLDEN / "tables" / f"{case}.json").read_text())
    tables = {n: pd.DataFrame(t["rows"], columns=t["columns"]) for n, t in pinned["tables"].items()}
    rivals = set()
    if "programs" in tables:
        rivals = set(result.tables["programs"]["program"]) - {tables["programs"]["program"][0]}
    for name, theirs in tables.items():
        assert len(result.tables[name]) == pinned["tables"][name]["n_rows"], name
        ours = our_rows(case, name, result.tables[name], theirs)
        for kind, rows in theirs.groupby(kinds_of_row(name, theirs, rivals)):
            for column in (c for c in theirs if not re.fullmatch(FLIPS, f"{kind}.{c}")):
                check_column(case, f"{kind}.{column}", ours.loc[rows.index, column], rows[column])
    assert set(pinned["figures"]) <= set(result.figures)
    is_like_a_report = case.startswith(("probe", "compare", "attribute"))
    assert not list(quotes.faults(result, with_figures=not is_like_a_report))
    claims = {finding.partition(". ")[0] for finding in result.findings}
    assert {finding.partition(". ")[0] for finding in pinned["findings"]} <= claims


def surface():
    """The parameters of every public function and method, and every command's flags."""

    def parameters(function):
        return [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]

    found = {}
    for name in icl_lens.__all__:
        public = getattr(icl_lens, name)
        if inspect.isfunction(public):
            found[name] = parameters(public)
    for owner in (icl_lens.Model, icl_lens.Result):
        for name, member in inspect.getmembers(owner):
            function = member.fget if isinstance(member, property) else member
            if str(getattr(function, "__module__", "")).startswith("icl_lens") and name[0] != "_":
                found[f"{owner.__name__}.{name}"] = parameters(function)
    for name, command in typer.main.get_command(app).commands.items():
        found[f"icl-lens {name}"] = [
            [" ".join(p.opts), p.param_type_name, "required" if p.required else repr(p.default)]
            for p in command.params
        ]
    return found


def test_what_was_released_can_still_be_called():
    """`surface.json` holds what the release's user docs show, so never record it from later code.
    New names and optional parameters are free."""
    now = surface()
    for name, released in json.loads((GOLDEN / "surface.json").read_text()).items():
        assert all(parameter in now[name] for parameter in released), name
        assert all(p in released or p[2] != "required" or "VAR" in p[1] for p in now[name]), name
        ordered = [p for p in released if p[1] in ("POSITIONAL_OR_KEYWORD", "argument")]
        assert now[name][: len(ordered)] == ordered, name


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or CASES:
        record(name)
