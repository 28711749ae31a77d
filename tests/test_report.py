import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import quotes
from matplotlib.figure import Figure
from matplotlib.text import Text
from playwright.sync_api import sync_playwright
from test_explorer_browser import QUIET

import icl_lens
from icl_lens.reports import page
from icl_lens.reports.grids import IN_A_CELL
from icl_lens.reports.latex import to_latex
from icl_lens.reports.paper import inches
from icl_lens.reports.terminal import print_result
from icl_lens.reports.wording import DOWN, UP, fixed, precise, with_interval
from icl_lens.storage.tables import from_csv, to_csv

NAME = "=<b>$\\x$"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A whole report on a model whose name would break HTML, a spreadsheet and matplotlib."""
    model, folder = icl_lens.load("wired-gd"), tmp_path_factory.mktemp("report")
    model.name = NAME
    icl_lens.report(
        model, heads="linear", k=12, to=["ols", "gd:8", "zero"], n_prompts=800, out=folder
    )
    return folder


def test_the_folder_is_whole(folder):
    run = json.loads((folder / "run.json").read_text())
    assert run["format_version"] == 1 and run["seed"] == 0 and run["device"] == "cpu"
    assert run["model"]["weights_sha256"] == icl_lens.load("wired-gd").fingerprint()
    tables = ["probes", "positions", "behaviour", "alignment", "interventions", "verdicts"]
    figures = [
        f"figures/{name}.{kind}"
        for name in ("probe-maps", "algorithm-map")
        for kind in ("png", "pdf")
    ]
    assert {"report.html", "probes.safetensors", *figures, *(f"{t}.csv" for t in tables)} <= set(
        run["files"]
    )
    assert all((folder / name).stat().st_size for name in run["files"])
    for path in folder.glob("*.csv"):
        assert set(pd.read_csv(path).iloc[:, 0]) == {f"'{NAME}"}


def test_the_page_needs_no_network_and_keeps_names_as_text(folder):
    page = (folder / "report.html").read_text()
    links = re.findall(r'(?:src|href)="([^"#][^"]*)"', page)
    assert all(link.startswith("data:") for link in links)
    assert page.count("data:image/png") == len(icl_lens.load_result(folder).figures) > 8
    assert "<b>" not in page and "=&lt;b&gt;" in page and "<script" not in page


def test_findings_tell_what_was_planted(folder):
    text = " ".join(icl_lens.load_result(folder).findings)
    for sentence in (
        "nearest gd:8.",
        "Xᵀy can be decoded linearly, first at layer 2",
        "written by L1H0",
    ):
        assert sentence in text
    assert "GD steps at layers 2–9: 1, 2, 3, 4, 5, 6, 7, 8" in text and "uses w_OLS" in text
    assert "The subspace that decodes Xᵀy is used, but may only hold w_OLS" in text


def test_findings_follow_the_tables(folder):
    result = icl_lens.load_result(folder)
    probes = result.tables["probes"]
    probes.loc[probes["control"] == "from_xty", ["r2", "low", "high"]] = 0.99
    probes.loc[probes["control"] == "shuffled", ["r2", "low", "high"]] = 0.3
    del result.tables["decisions"], result.tables["probe_verdicts"]
    text = " ".join(result.findings)
    assert "w_OLS does not beat its floor" in text and "something leaks" in text


def test_the_page_alone_is_enough_on_a_laptop_a_phone_and_paper(folder, need, tmp_path):
    need("chromium")
    shutil.copy(folder / "report.html", tmp_path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1366, "height": 700})
        page.goto((tmp_path / "report.html").as_uri())
        lead = page.locator(".lead").bounding_box()
        assert page.locator(".lead dt").count() >= 4 and lead["y"] + lead["height"] < 700
        places = page.eval_on_selector_all("a[href^='#']", "all => all.map(a => a.hash.slice(1))")
        assert set(places) <= set(page.eval_on_selector_all("[id]", "all => all.map(e => e.id)"))
        for finding in page.locator(".finding").all():
            assert finding.locator("details tbody tr").count()
        assert page.locator(".layers tbody tr").count() == 10
        page.locator(".layers tbody tr").nth(2).get_by_text("needed for Xᵀy").click()
        assert "L1H0" in page.locator(".finding:target").inner_text()
        with page.expect_download() as download:
            page.locator("#table-probes a").click()
        assert download.value.path().read_bytes() == (folder / "probes.csv").read_bytes()

        page.set_viewport_size({"width": 390, "height": 800})
        page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
        page.locator("figure img").first.click()
        assert page.locator("figure img").first.bounding_box()["width"] >= 1000
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.set_viewport_size({"width": 720, "height": 1000})
        page.emulate_media(media="print")
        assert all(one.bounding_box()["height"] < 980 for one in page.locator("figure").all())


def test_the_table_of_layers_tells_what_was_planted(folder, capsys):
    result = icl_lens.load_result(folder)
    layers = result.layers.set_index("layer")
    assert list(layers) == ["holds", "heads", "how_sure"] and set(layers.loc[0]) == {"–"}
    assert all(f"an answer like step {t} of GD" in layers["holds"][t + 1] for t in range(1, 9))
    assert "w_OLS, in use" in layers["holds"][8] and "(may be w_OLS)" in layers["holds"][8]
    print_result(result)
    shown = capsys.readouterr().out
    assert "How sure is that?" in shown and "step 8 of GD" in shown and "•" not in shown


def test_every_number_of_a_finding_is_in_its_rows_and_its_figures(folder):
    assert not list(quotes.faults(icl_lens.load_result(folder)))


def test_a_number_from_other_rows_or_another_figure_is_caught(folder, monkeypatch):
    result = icl_lens.load_result(folder)
    first, *_, last = (one for one in page.findings(result.decided) if one.figures)
    wrong = [replace(last, rows=first.rows), replace(last, figures=["bounds"])]
    monkeypatch.setattr(page, "findings", lambda tables: wrong)
    faults = "\n".join(quotes.faults(result))
    assert "is not in its rows" in faults and "is not in ['bounds']" in faults


def in_cells(figure):
    texts = (one for one in figure.findobj(Text) if one.get_gid() == IN_A_CELL)
    return [one for one in texts if one.get_visible()]


def test_a_figure_for_a_paper_loses_nothing_or_names_a_width_that_works(folder):
    result, refused = icl_lens.load_result(folder), {}
    for name in result.figures:
        try:
            figure = result.plot(name, width=(width := "column"))
        except icl_lens.InputError as error:
            refused[name] = width = re.search(r"Use the width (\w+)", str(error))[1]
            figure = result.plot(name, width=width)
        assert figure.get_figwidth() == inches(width) and figure.get_figheight() <= 9, name
        shown = [one for one in figure.findobj(Text) if one.get_visible() and one.get_text()]
        assert min(one.get_fontsize() for one in shown) >= 7, name
        assert not [one for one in shown if re.search(r"\w:\d|w_OLS", one.get_text())], name
        box = figure.get_tightbbox()
        assert box.x0 > -0.05 and box.x1 < inches(width) + 0.05, name
        if cells := in_cells(figure):
            whole = [one.get_text().split() for one in in_cells(result.plot(name))]
            assert [one.get_text().split() for one in cells] == whole, name
            boxes = [one.get_window_extent().padded(-0.5) for one in cells]
            assert all(box.count_overlaps(boxes) == 1 for box in boxes), name
        for ax in (ax for ax in figure.axes if ax.get_xlabel() == "token"):
            assert {one.get_text()[0] for one in ax.get_xticklabels()} == {"x", "y"}, name
    assert not {"program", "algorithm-map"} & set(refused)
    with pytest.raises(icl_lens.InputError, match="does not fit a width of 2 inches"):
        result.plot("components", width=2)


def test_series_differ_without_their_colours(folder):
    figure = icl_lens.load_result(folder).plot("behaviour", panel=1)
    lines = figure.axes[0].lines
    assert len({line.get_marker() for line in lines}) == len(lines) == 4
    assert "GD, $t$ = 8" in [one.get_text() for one in figure.legends[0].texts]


def test_a_panel_goes_into_the_users_axes_or_a_vector_file(folder, cli, tmp_path):
    result, figure = icl_lens.load_result(folder), Figure()
    left, right = figure.subplots(1, 2)
    assert result.plot("behaviour", panel=2, ax=left) is figure
    result.plot("patching", ax=right)
    spd = result.tables["behaviour"].query("metric == 'spd' and reference == 'ols'")
    assert list(left.lines[0].get_ydata()) == list(spd["value"])
    assert left.get_yscale() == "log" and left.get_ylabel() and left.get_legend()
    figure.draw_without_rendering()
    key = left.get_legend().get_window_extent()
    assert key.y0 >= 0 and not key.overlaps(left.bbox) and not key.overlaps(right.bbox)
    result.plot("patching", width="column").savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()
    assert figure.axes[2].get_ylabel() == "transfer T"
    with pytest.raises(icl_lens.InputError, match="has 3 panels"):
        result.plot("behaviour", ax=left)
    assert cli("figure", folder, "swaps", "--panel", 2, "-o", "a.svg").code == 0
    assert 'width="234pt"' in (tmp_path / "a.svg").read_text()
    assert "column, page" in cli("figure", folder, "swaps", "--width", "wide").err


def test_a_table_is_latex_and_the_methods_follow_the_run(folder, cli):
    text = cli("table", folder, "verdicts", "--columns", "model,target,r2").out
    assert r"\toprule" in text and r"$w_\mathrm{OLS}$" in text and r"\$\textbackslash x\$" in text
    assert text.isascii() and text.count(r"\\") == 21
    methods = icl_lens.load_result(folder).methods
    assert "k = 12, with linear probes" in methods and "800, 500 and 1000 prompts" in methods
    assert "Bai" not in (folder / "report.html").read_text().rpartition("References")[2]


def test_a_table_selects_rows(folder, cli):
    text = cli("table", folder, "algorithm-map", "--rows", "layer=2-3", "--rows", "target=XTY").out
    assert text.count(r"$X^\top y$ & 12") == 2 and text.count(r"\\") == 3
    for rows, message in [("layer=99", "Choices: 0, 1"), ("lair=1", "'layer'"), ("k", "as in k=")]:
        assert message in cli("table", folder, "verdicts", "--rows", rows).err


def test_pdflatex_compiles_every_table(folder, need, examples, tmp_path):
    need("pdflatex")
    stored = ("noise-v1", "cells-v1", "tokens-v1", "sweep-v1/out")
    folders = [folder, *(examples.parent / "tests/stored" / name for name in stored)]
    tables = [one for f in folders for one in icl_lens.load_result(f).decided.values()]
    signs = ["γ = η/3", "2ᵗ S⁻¹ Σⱼ ‖x‖² ≤ ℓ", "[a] *", "100% & #1 {_} ~^\\", "é “q” – <|>"]
    tables.append(pd.DataFrame({"claim": signs, "target": ["_a$b", "ridge:0.1", *signs[:3]]}))
    body = "\n\n".join(to_latex(table.iloc[:: 1 + len(table) // 42]) for table in tables)
    packages = r"\documentclass{article}\usepackage{booktabs,longtable}"
    (tmp_path / "a.tex").write_text(rf"{packages}\begin{{document}}{body}\end{{document}}")
    ran = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a.tex"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert ran.returncode == 0, ran.stdout[-1500:]
    assert "γ" not in body and r"ridge, $\lambda$ = 0.1" in body


def test_bounds_and_intervals_are_only_rounded_outward():
    row = {"value": 0.01249, "r2": 0.5, "low": 0.01199, "high": 0.9501}
    assert with_interval(row, "value") == "0.012 [0.011, 0.96]"
    assert with_interval(row, "r2") == "0.50 [0.01, 0.96]"
    assert (fixed(0.9996, DOWN, 3), fixed(0.43, UP), fixed(-0.001)) == ("0.999", "0.43", "0.00")
    assert precise(-12.34, -12.36, 1234.5) == "-12.3 [-12.4, 1240]"


def test_latex_rounds_bounds_outward():
    table = pd.DataFrame({"r2": [0.9996], "low": [0.9996], "gap_high": [0.1231], "bound": [np.inf]})
    assert "$1$ & $0.999$ & $0.124$" in to_latex(table)


def test_a_notebook_sees_a_figure_and_a_table(folder):
    result = icl_lens.load_result(folder)
    view = result._repr_html_()
    assert "data:image/png" in view and "<table" in view and "<b>" not in view
    assert result.plot("swaps")._repr_png_().startswith(b"\x89PNG")


def test_text_survives_the_trip_through_csv(tmp_path):
    names = ["=1+1", "'=quoted", "-1", "-x", "@a", "'plain", "007", "None", "a,b"]
    (tmp_path / "t.csv").write_text(to_csv(pd.DataFrame({"model": names, "r2": -0.5})))
    assert from_csv(tmp_path / "t.csv")["model"].tolist() == names
    assert not re.search(r"^(=|@|-x)", (tmp_path / "t.csv").read_text(), re.MULTILINE)


@pytest.mark.parametrize("arguments", [["--help"], ["report", "--help"], ["list"]])
def test_help_and_list_do_not_import_torch(command, arguments):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", command, *arguments], capture_output=True, text=True
    )
    assert ran.returncode == 0 and ("Usage" in ran.stdout or "SPD to ols" in ran.stdout)
    assert "typer" in ran.stderr and not re.search(r"\b(torch|pandas)\b", ran.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report linear-d9", "Did you mean 'linear-d8'"),
        ("probe wired-gd --k four", "--k takes whole numbers"),
        ("probe wired-gd --layers 5-99", "from 0 to 9"),
        ("compare wired-gd --to lstsq", "Choices: ols"),
        ("attribute .", "not a checkpoint folder"),
        ("train slow", "quick"),
        ("predict wired-gd absent.csv", "absent.csv is not a file"),
        ("sweep absent.toml", "absent.toml is not a file"),
        ("explore wired-gd --results .", "run.json is missing"),
    ],
)
def test_bad_commands_say_why_and_write_nothing(cli, tmp_path, arguments, message):
    ran = cli(*arguments.split())
    assert ran.code == 1 and message in ran.err and not list(tmp_path.iterdir())


def test_every_public_name_loads():
    assert all(callable(getattr(icl_lens, name)) for name in icl_lens.__all__)


def test_the_tutorial_runs(examples):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(examples / "tutorial.ipynb", as_version=4)
    for cell in (cell for cell in notebook.cells if "(model," in cell.source):
        cell.source = cell.source.replace("n_prompts=1500", "n_prompts=300")  # for speed
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(examples)}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert pages.count("data:image/png") == 4 and '<iframe src="http://127.0.0.1' in pages
    assert "The accepted program is batch GD" in pages
    assert any("image/png" in data for data in shown)


def test_the_readmes_example_checks_itself(examples):
    [code] = re.findall(
        r"```python\n(.*?)```", (examples.parent / "README.md").read_text(), re.DOTALL
    )
    assert "assert" in code
    exec(code, {})
