"""The explorer in Chromium: the wait for the first page, and from an edit to the redrawn figure."""

import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from timing import COMMAND, Rows, process, timed

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

# Resolves once the figures have been drawn again, with the milliseconds since Enter was pressed.
WATCH = """() => { window.redrawn = new Promise(resolve => {
    let pressed, drawn;
    document.addEventListener("keydown", () => pressed ??= performance.now(), true);
    for (const plot of document.querySelectorAll("[id^=slot-]:not([hidden]) .js-plotly-plot"))
        plot.once("plotly_afterplot", () => requestAnimationFrame(() => drawn = performance.now()));
    const settled = () => drawn && performance.now() - drawn > 500;
    const check = () => settled() ? resolve(drawn - pressed) : setTimeout(check, 100);
    check();
}); }"""
FETCH = """async () => {
    const start = performance.now();
    await (await fetch("/_dash-dependencies")).text();
    return performance.now() - start;
}"""


VIEWS = {
    "Predictions": "predictions",
    "Activations": "activations",
    "Attention": "attention",
    "Probes": "probes&k=16&layer=1",
    "Interventions": "interventions&ablate=L0MLP",
    "Program": "program&layer=3",
    "Program, with a register edited": "program&layer=3&factor=0.5",
}


def explorer(folder: Path) -> Rows:
    """Its probes and its program come from the `report` benchmark, or else are made here."""
    if not ((results := folder.parent / "report/linear-d8") / "run.json").exists():
        process(COMMAND, "report", "linear-d8", "-o", results := folder)
    imports = process(sys.executable, "-c", "import torch, transformer_lens, dash").seconds
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, start = browser.new_page(viewport={"width": 1366, "height": 800}), time.perf_counter()
        command = [COMMAND, "explore", "linear-d8", "--port", "0", "--results", str(results)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                page.goto(url := re.search(r"http\S+", server.stdout.readline())[0])
                page.wait_for_selector("#graph-1 .main-svg")
                waited = time.perf_counter() - start
                yield timed("The explorer's first page", waited, imports, "its imports")
                for name, view in VIEWS.items():
                    page.goto(f"{url}?view={view}")
                    redraw = _median_redraw(page)
                    bare = statistics.median(page.evaluate(FETCH) for _ in range(9)) / 1000
                    yield timed(f"An edit, in {name}", redraw, bare, "a bare request", "0.2 s")
            finally:
                server.kill()


def _median_redraw(page: Page) -> float:
    page.wait_for_selector("#graph-1 .main-svg")
    times, cell = [], page.locator('#table [row-index="2"] [col-id="y"]')
    for value in range(9):
        page.wait_for_timeout(400)
        cell.click()
        cell.locator("input").fill(str(value))
        page.evaluate(WATCH)
        page.keyboard.press("Enter")
        times.append(page.evaluate("window.redrawn") / 1000)
    return float(statistics.median(times))
