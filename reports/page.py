"""HTML: the report, one file with its pictures and data inside, and a result in a notebook."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from icl_lens.reports.canvas import Chart
from icl_lens.reports.lead import conditions, lead
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.references import cited_in
from icl_lens.reports.registry import shown
from icl_lens.reports.terms import TERMS, linked
from icl_lens.reports.wording import Finding
from icl_lens.stats.estimate import N_RESAMPLES
from icl_lens.storage.tables import Tables

ROWS_SHOWN, ROWS_BEHIND = 12, 40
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
# pandas escapes the cells, so the templates mark this as safe.
_TEMPLATES.filters["preview"] = lambda table, n=ROWS_SHOWN: table.head(n).to_html(
    index=False, na_rep="", border=0, float_format="{:.4g}".format
)


def findings_of(
    presenter: Presenter, tables: Tables, own: Sequence[Chart] = ()
) -> Iterator[Finding]:
    """Yields a section's findings, each with its figure, its table and the rules that it used.

    `own` is the section's charts, if the caller has them already.
    """
    first = next((chart.name for chart in own or presenter.charts(tables)), "")
    for one in presenter.findings(tables):
        used = one.decision.rule(tables) if one.decision else ""
        yield replace(
            one,
            figure=one.figure or first,
            table=one.table if one.table in tables else presenter.tables[0].name,
            rule=one.rule or (used and f"The rule: {used}."),
        )


def findings(tables: Tables) -> list[Finding]:
    return [finding for one in shown(tables) for finding in findings_of(one, tables)]


def charts(tables: Tables) -> dict[str, Chart]:
    """Returns every figure by name, in the page's order."""
    return {chart.name: chart for one in shown(tables) for chart in _charts(one, tables)}


def _charts(presenter: Presenter, tables: Tables) -> Iterator[Chart]:
    for chart in presenter.charts(tables):
        data = [name for name in chart.data if name in tables] or [presenter.tables[0].name]
        yield replace(chart, data=data)


def bottom_line(tables: Tables, run: Mapping[str, Any]) -> dict[str, str]:
    return lead(run, (one.lead(tables) for one in shown(tables)))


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
    parts = [(one, list(_charts(one, tables))) for one in shown(tables)]
    drawn = {c.name: c for _, own in parts for c in own if f"figures/{c.name}.png" in files}
    sections = [
        {
            "title": one.title,
            "findings": [(f, _evidence(f, tables)) for f in findings_of(one, tables, own)],
            "charts": [chart for chart in own if chart.name in drawn],
            "abreast": one.abreast(tables),
        }
        for one, own in parts
    ]
    paragraph = methods(tables, run)
    return _TEMPLATES.get_template("report.html").render(
        run=run,
        tables=tables,
        files=files,
        to_come=to_come,
        lead=bottom_line(tables, run),
        sections=[s for s in sections if s["findings"] or s["charts"]],
        numbers={name: number for number, name in enumerate(drawn, start=1)},
        glossary=[(term, meaning) for term, (_, meaning) in TERMS.items()],
        terms=[term for one in shown(tables) for term in one.terms(tables).items()],
        methods=paragraph,
        references=cited_in(paragraph),
        n_behind=ROWS_BEHIND,
    )


def _evidence(finding: Finding, tables: Tables) -> pd.DataFrame:
    """Returns the rows that a finding rests on."""
    table = tables[finding.table]
    for column, value in finding.rows.items():
        if column in table:
            table = table[table[column].isin(value if isinstance(value, list) else [value])]
    return table.dropna(axis=1, how="all")


def notebook_view(tables: Tables, table: pd.DataFrame, chart: Chart) -> str:
    return _TEMPLATES.get_template("notebook.html").render(
        findings=findings(tables), table=table, chart=chart, picture=chart.draw().render("png")
    )
