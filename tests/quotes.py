"""Reads the numbers out of findings, and looks for each in its rows and in its figures."""

import math
import re

import numpy as np
from matplotlib.collections import LineCollection, PathCollection, QuadMesh

from icl_lens.reports import page

NUMBER = re.compile(r"(?<![\w.:])-?[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?%?(?![\w])")
IN_TEXT = re.compile(r"[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?")
SENTENCE_END = re.compile(r"(?<!et al)[.?!](?= |$)")
PLACES = re.compile(r"\b([Ll]ayer|k)(?:s| =)? ([0-9]+(?:(?:–|, | and )[0-9]+(?![.\w]))*)")
SMALLEST = 1e-5


def is_among(written, values):
    """Whether one of `values` is written so, rounded either way at the last digit shown."""
    scale = 100 if written.endswith("%") else 1
    digits, _, power = written.rstrip("%").partition("e")
    unit = 10.0 ** (int(power or 0) - len(digits.partition(".")[2]))
    number, values = float(written.rstrip("%")), scale * np.asarray(values, float)
    if number == SMALLEST:  # "below 0.00001"
        return bool((values <= SMALLEST).any())
    if abs(number) >= 100 and not power:  # two significant digits
        unit = max(unit, 10.0 ** (math.floor(math.log10(abs(number))) - 1))
    return bool((np.abs(values - number) < unit * 0.999999).any())


def in_rows(tables):
    """Returns every number in a finding's tables, and the count of their rows."""
    values, count = [], 0
    for table in tables:
        count += len(table)
        values += list(table.select_dtypes("number").astype(float).to_numpy().ravel())
        for text in table.select_dtypes(exclude="number").astype(str).to_numpy().ravel():
            values += [float(one) for one in IN_TEXT.findall(str(text))]
    return values, count


def drawn(figure):
    """Returns every value that a figure has a mark for."""
    parts = []
    for ax in figure.axes:
        parts += [np.asarray(line.get_xydata(), float) for line in ax.lines]
        parts += [
            [bar.get_height() for bar in bars] for bars in ax.containers if hasattr(bars, "patches")
        ]
        for marks in ax.collections:
            if isinstance(marks, QuadMesh):
                parts.append(marks.get_array().filled(np.nan))
            elif isinstance(marks, PathCollection):
                parts.append(marks.get_offsets())
            elif isinstance(marks, LineCollection):
                parts += marks.get_segments()
            else:
                parts += [path.vertices for path in marks.get_paths()]
    return np.concatenate([np.ravel(part) for part in parts])


def measurements(text):
    """Returns the numbers with decimals, less settings such as σ = 0.1."""
    text = re.sub(
        r"(σ|λ|length|amplitude) = [0-9.e-]+( into [0-9.e-]+)?|noise of [0-9.]+", "", text
    )
    return [one for one in NUMBER.findall(text) if "." in one]


def faults(result, with_figures=True):
    """Yields whatever is wrong with a result's findings."""
    tables, pictures = result.decided, {}
    charts = page.charts(tables)
    for finding in page.findings(tables):
        tables_of = finding.rows.by_table().values()
        name, (values, count) = finding.headline[:70], in_rows(tables_of)
        if not count:
            yield f"{name}: it has no rows"
        is_copy = "contrast" in tables  # a side's first answers are copied whole
        if len(SENTENCE_END.findall(finding.claim)) > 1 and not is_copy:
            yield f"{name}: its headline has several sentences"
        if len(SENTENCE_END.findall(finding.evidence)) > 2:
            yield f"{name}: it has over two sentences"
        cells = (cell.words for cell in finding.cells)
        text = " ".join([finding.claim, finding.evidence, finding.more, finding.limit, *cells])
        for written in NUMBER.findall(text):
            is_count = written.isdecimal() and int(written) <= max(count, 1)
            signed = [*values, *np.abs(values)] if f"±{written}" in text else values
            as_share = (
                written.endswith("%") and written[:-1].isdecimal() and int(written[:-1]) in values
            )
            if not (is_count or as_share or is_among(written, signed)):
                yield f"{name}: {written} is not in its rows"
        for column, numbers in PLACES.findall(text):
            known = {
                v for t in tables_of for c in t if re.search(f"(?i)(^|_){column}$", c) for v in t[c]
            }
            if known and (others := set(map(int, re.findall("[0-9]+", numbers))) - known - {0}):
                yield f"{name}: no row has {column} = {others}"
        if layers := {cell.layer for cell in finding.cells} - set(values):
            yield f"{name}: no row is about {layers}"
        if missing := set(finding.figures) - set(charts):
            yield f"{name}: there is no figure {missing}"
        elif finding.figures and with_figures:
            for one in set(finding.figures) - set(pictures):
                pictures[one] = drawn(charts[one].draw())
            shown = np.concatenate([pictures[one] for one in finding.figures])
            for written in measurements(f"{finding.claim} {finding.evidence}"):
                if not is_among(written, shown):
                    yield f"{name}: {written} is not in {finding.figures}"
