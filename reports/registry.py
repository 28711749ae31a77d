"""Every analysis with its presenter, in the order in which they run and are shown."""

from importlib import import_module

from icl_lens.analyses.across.replication import MODELS
from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.decisions import DECISIONS
from icl_lens.reports.presenter import Presenter
from icl_lens.storage.tables import Tables, TableSpec

SECTIONS = [
    "icl_lens.reports.sections.across.replication",
    "icl_lens.reports.sections.across.contrast",
    "icl_lens.reports.sections.training",
    "icl_lens.reports.sections.behaviour.predictions",
    "icl_lens.reports.sections.validation",
    "icl_lens.reports.sections.published",
    "icl_lens.reports.sections.programs.findings",
    "icl_lens.reports.sections.behaviour.competence",
    "icl_lens.reports.sections.behaviour.comparison",
    "icl_lens.reports.sections.behaviour.calibration",
    "icl_lens.reports.sections.decoding.probes",
    "icl_lens.reports.sections.trees.splits",
    "icl_lens.reports.sections.decoding.registers",
    "icl_lens.reports.sections.decoding.token_state",
    "icl_lens.reports.sections.causal.lenses",
    "icl_lens.reports.sections.causal.hidden_swaps",
    "icl_lens.reports.sections.causal.interventions",
    "icl_lens.reports.sections.attention",
    "icl_lens.reports.sections.steps",
    "icl_lens.reports.sections.noise.shrinkage",
    "icl_lens.reports.sections.trees.leaves",
]
"""Each module has a `PRESENTER`. An analysis comes after those that it builds on."""


def presenters() -> list[Presenter]:
    return [import_module(name).PRESENTER for name in SECTIONS]


def analyses(command: str | None = None) -> list[type[Analysis]]:
    """Returns those that `command` runs, or all of them."""
    every = (one.of for one in presenters() if isinstance(one.of, type))
    return [kind for kind in every if command is None or command in kind.commands]


def specs() -> dict[str, TableSpec]:
    return {spec.name: spec for one in presenters() for spec in (*one.tables, DECISIONS)}


def shown(tables: Tables) -> list[Presenter]:
    """Returns the presenters that have something to show of `tables`."""
    suited = (one for one in presenters() if one.across_models == (MODELS.name in tables))
    return [one for one in suited if one.tables[0].name in tables]
