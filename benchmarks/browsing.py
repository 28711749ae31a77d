"""The explorer in Chromium: the wait for the first page, and from an edit to the redrawn figure."""

import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from timing import COMMAND, process, show

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

# Resolves once the figure has been drawn again, with the milliseconds since Enter was pressed.
WATCH = """() => { window.redrawn = new Promise(resolve => {
    let pressed;
    document.addEventListener("keydown", () => pressed ??= performance.now(), true);
    [...document.querySelectorAll("[id^=slot-]:not([hidden]) .js-plotly-plot")].at(-1).once(
        "plotly_afterplot",
        () => requestAnimationFrame(() => resolve(performance.now() - pressed)));
}); }"""
FETCH = """async () => {
    const start = performance.now();
    await (await fetch("/_dash-dependencies")).text();
    return performance.now() - start;
}"""


def explorer(scratch: Path) -> None:
    imports, _ = process(sys.executable, "-c", "import torch, transformer_lens, dash")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, start = browser.new_page(viewport={"width": 1366, "height": 800}), time.perf_counter()
        command = [COMMAND, "explore", "linear-d8", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.search(r"http\S+", server.stdout.readline())[0]
                page.goto(url)
                page.wait_for_selector("#graph-1 .main-svg")
                show(
                    "the first page",
                    time.perf_counter() - start,
                    imports,
                    "importing its libraries",
                )
                for view in (
                    "predictions",
                    "activations",
                    "attention",
                    "interventions&ablate=L0MLP",
                ):
                    page.goto(f"{url}?view={view}")
                    page.wait_for_selector("#graph-1 .main-svg")
                    times, cell = [], page.locator('#table [row-index="2"] [col-id="y"]')
                    for value in range(9):
                        page.wait_for_timeout(400)
                        cell.click()
                        cell.locator("input").fill(str(value))
                        page.evaluate(WATCH)
                        page.keyboard.press("Enter")
                        times.append(page.evaluate("window.redrawn") / 1000)
                    empty = statistics.median(page.evaluate(FETCH) for _ in range(9)) / 1000
                    show(f"an edit, in {view}", statistics.median(times), empty, "a bare request")
            finally:
                server.kill()
