"""HTML: the report, one file with its pictures and data inside, and a result in a notebook."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from icl_lens.reports.canvas import Chart
from icl_lens.reports.finding import Finding
from icl_lens.reports.layers import NOTHING, READING, TITLES, LayerTable
from icl_lens.reports.lead import HOW_SURE, conditions, lead
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.references import cited_in
from icl_lens.reports.registry import shown
from icl_lens.reports.terms import TERMS, linked
from icl_lens.stats.estimate import N_RESAMPLES
from icl_lens.storage.tables import Tables

ROWS_SHOWN = 12
INTERVALS = (
    f"Unless stated otherwise, intervals are 95% {{}} intervals from {N_RESAMPLES} resamples of "
    "the scoring prompts (Efron, 1979). They cover the draw of those prompts, and not the fitting "
    "of a probe or the training of the model."
)

Files = Mapping[str, bytes | str]

_TEMPLATES = Environment(
    loader=PackageLoader("icl_lens.reports"), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.filters["linked"] = linked
_TEMPLATES.filters["base64"] = lambda data: base64.b64encode(
    data.encode() if isinstance(data, str) else data
).decode()
_TEMPLATES.filters["setting"] = lambda v: (
    v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
)
# pandas escapes the cells, so the templates mark these as safe.
_TEMPLATES.filters["preview"] = lambda table: _TEMPLATES.filters["whole"](table.head(ROWS_SHOWN))
_TEMPLATES.filters["whole"] = lambda table: table.to_html(
    index=False, na_rep="", border=0, float_format="{:.4g}".format
)
_TEMPLATES.globals |= {"titles": TITLES, "nothing": NOTHING, "reading": READING}


def findings(tables: Tables) -> list[Finding]:
    return [finding for one in shown(tables) for finding in one.findings(tables)]


def layer_table(found: Sequence[Finding], run: Mapping[str, Any]) -> LayerTable:
    """Returns the table of layers, which is empty unless the run is about one model."""
    return LayerTable.of(found, run["model"]["n_layers"]) if "model" in run else LayerTable([], [])


def charts(tables: Tables) -> dict[str, Chart]:
    """Returns every figure by name, in the page's order."""
    return {chart.name: chart for one in shown(tables) for chart in _charts(one, tables)}


def _charts(presenter: Presenter, tables: Tables) -> Iterator[Chart]:
    for chart in presenter.charts(tables):
        data = [name for name in chart.data if name in tables] or [presenter.tables[0].name]
        yield replace(chart, data=data)


def bottom_line(tables: Tables, run: Mapping[str, Any], found: Sequence[Finding]) -> dict[str, str]:
    doubts = ({HOW_SURE: finding.headline} for finding in found if finding.is_doubt)
    return lead(run, [*(one.lead(tables) for one in shown(tables)), *doubts])


def methods(tables: Tables, run: Mapping[str, Any]) -> str:
    """Returns a paragraph that a paper could use."""
    version, seed = run.get("versions", {}).get("icl-lens", ""), run.get("seed")
    seeded = "" if seed is None else f", with seed {seed}"
    opening = f"We analysed {run['name']} with icl-lens {version}{seeded}."
    sections = (one.method(tables, run.get("settings", {})) for one in shown(tables))
    intervals = INTERVALS.format(run.get("intervals", "percentile"))  # older runs do not say
    return " ".join([opening, *conditions(run), *filter(None, sections), intervals])


def report_page(
    tables: Tables, run: Mapping[str, Any], files: Files, to_come: Sequence[str] = ()
) -> str:
    """Returns the page. `files` holds tables and figures by path; other figures are left out."""
    sections, found = list[dict[str, Any]](), list[Finding]()
    for one in shown(tables):
        own = list(one.findings(tables))
        sections.append(
            {
                "title": one.title,
                "findings": list(enumerate(own, start=len(found))),
                "charts": [c for c in _charts(one, tables) if f"figures/{c.name}.png" in files],
                "abreast": one.abreast(tables),
            }
        )
        found += own
    linked_to = {name for finding in found for name in finding.figures}
    for section in sections:  # figures that no finding points to are folded, if there are others
        first = [chart for chart in section["charts"] if chart.name in linked_to]
        section["folded"] = [chart for chart in section["charts"] if first and chart not in first]
        section["charts"] = first or section["charts"]
    drawn = [chart.name for one in sections for chart in (*one["charts"], *one["folded"])]
    paragraph = methods(tables, run)
    return _TEMPLATES.get_template("report.html").render(
        run=run,
        tables=tables,
        files=files,
        to_come=to_come,
        lead=bottom_line(tables, run, found),
        layers=layer_table(found, run),
        sections=[s for s in sections if s["findings"] or s["charts"]],
        numbers={name: number for number, name in enumerate(drawn, start=1)},
        glossary=[(term, meaning) for term, (_, meaning) in TERMS.items()],
        terms=[term for one in shown(tables) for term in one.terms(tables).items()],
        methods=paragraph,
        references=cited_in(paragraph),
    )


def notebook_view(tables: Tables, run: Mapping[str, Any], table: pd.DataFrame, chart: Chart) -> str:
    found, picture = findings(tables), chart.draw().render("png")
    return _TEMPLATES.get_template("notebook.html").render(
        findings=found, layers=layer_table(found, run), table=table, chart=chart, picture=picture
    )
