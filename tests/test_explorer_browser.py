"""The explorer in a real browser, started as a user would start it."""

import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

import icl_lens

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
ROW = b"1,0,0,0,0,0,0,0,2\n"
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def url(need, command):
    need("chromium")
    with subprocess.Popen(
        [command, "explore", "linear-d8", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser(url):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser, url):
    """Opens tabs, and fails the test on a console error or a request to anywhere else."""
    context, problems = browser.new_context(viewport={"width": 1366, "height": 800}), []
    context.on(
        "request", lambda r: r.url.startswith((url, "data:", "blob:")) or problems.append(r.url)
    )
    context.on("console", lambda message: message.type != "error" or problems.append(message.text))
    context.on("weberror", lambda error: problems.append(error.error))

    def open_tab(address=""):
        page = context.new_page()
        page.goto(address if address.startswith("http") else url + address)
        expect(page.locator("#graph-0 .main-svg").first).to_be_visible()
        return page

    yield open_tab
    context.close()
    assert not problems


@pytest.fixture(scope="module")
def model():
    return icl_lens.load("linear-d8")


def expect_answer(page, value):
    """To the four decimals shown, give or take rounding."""
    near = {f"{float(value) + step:.4f}" for step in (-1e-4, 0, 1e-4)}
    expect(page.locator("#headline")).to_have_text(
        re.compile(f" ({'|'.join(map(re.escape, near))})$")
    )


def cell(page, row, column):
    return page.locator(f'#table [row-index="{row}"] [col-id="{column}"]')


def type_into(page, row, column, text):
    cell(page, row, column).click()
    cell(page, row, column).locator("input").fill(text)
    page.keyboard.press("Enter")


def test_an_edit_gives_the_apis_answer_in_that_tab_only(visit, model):
    prompt = icl_lens.sample(model)
    x, y = prompt.x, prompt.y.clone()
    page = visit()
    expect_answer(page, model.predict(x, y)[0, -1])
    type_into(page, 2, "y", "7,5")
    y[0, 2] = 7.5
    expect_answer(page, model.predict(x, y)[0, -1])
    expect_answer(visit(page.url), model.predict(x, y)[0, -1])
    expect_answer(visit(), model.predict(x, prompt.y)[0, -1])

    page.bring_to_front()
    type_into(page, 2, "y", "seven")
    expect(page.locator("#table-message")).to_contain_text("Row 3, y: expected a finite number")
    expect(cell(page, 2, "y")).to_have_text("7.50")
    page.locator("#k").fill("lots")
    page.keyboard.press("Enter")
    expect(page.locator("#k-message")).to_contain_text("from 1 to 16")
    expect(page.locator("#k")).to_have_value("16")
    expect_answer(page, model.predict(x, y)[0, -1])
    page.locator("#undo").click()
    expect_answer(page, model.predict(x, prompt.y)[0, -1])
    page.go_back()
    expect_answer(page, model.predict(x, y)[0, -1])
    type_into(page, 2, "y", "3")  # the server has nothing to correct, so the table is left alone
    expect(page).to_have_url(re.compile(r"edits=2\+8\+3\.0"))
    page.go_back()
    expect(cell(page, 2, "y")).to_have_text("7.50")


def test_ablate_and_reset(visit):
    page = visit("?view=interventions")
    before = page.locator("#headline").inner_text()
    page.locator("#ablate").click()
    page.get_by_text("L0MLP", exact=True).click()
    page.keyboard.press("Escape")
    expect(page.locator("#headline")).to_contain_text(f"{before} → ")
    assert not page.locator("#headline").inner_text().endswith(before.split()[-1])
    expect(visit("?view=interventions").locator("#headline")).to_have_text(before)
    page.bring_to_front()
    page.locator("#reset").click()
    expect(page.locator("#headline")).to_have_text(before)


def test_upload_and_download(visit, model, examples, tmp_path):
    page = visit()
    text = (examples / "prompts.csv").read_text().replace("few", "<img src=x>")
    answers = icl_lens.predict(model, examples / "prompts.csv").table["prediction"]

    def upload(content, name="<b>.csv"):
        page.locator("#upload input").set_input_files(
            {"name": name, "mimeType": "text/csv", "buffer": content}
        )

    page.set_viewport_size({"width": 1280, "height": 650})
    upload(text.replace("many", "other").encode(), "first.csv")
    expect(page.locator("#source")).to_contain_text("first.csv")
    upload(text.encode())
    expect(page.locator("#source")).to_contain_text("<b>.csv")
    page.go_back()
    expect(page.locator("#source")).to_contain_text("first.csv")
    page.locator("#query").click()
    expect(page.get_by_text("other, row 15")).to_be_visible()
    page.keyboard.press("Escape")
    page.go_forward()
    expect(page.locator("#source")).to_contain_text("<b>.csv")
    expect_answer(page, answers[0])
    expect(page.locator("#query")).to_contain_text("<img src=x>, row 5")
    page.locator("#query").click()
    page.get_by_text("many, row 15").click()
    expect_answer(page, answers[3])
    for content, message in [
        (b"x1,y\n1,2\n", "<b>.csv, line 1"),
        (b"\xff\xfe", "UTF-8"),
        (b"1" * 3_000_000, "larger than"),
        (b"x1,x2,x3,x4,x5,x6,x7,x8,y\n" + ROW * 30 + ROW[:-2], "<b>.csv: This model takes"),
    ]:
        upload(content)
        expect(page.locator("#upload-message")).to_contain_text(message)
        expect(page.locator("#upload-message")).to_be_in_viewport()
        expect_answer(page, answers[3])
    with page.expect_download() as download:
        page.locator("#download-button").click()
    expect(page.locator("#upload-message")).to_contain_text("The file was refused")
    download.value.save_as(tmp_path / "prompt.csv")
    assert icl_lens.predict(model, tmp_path / "prompt.csv").table[
        "prediction"
    ].item() == pytest.approx(answers[3], abs=1e-4)


def test_views_are_linked_and_a_probe_is_fitted_on_demand(visit):
    page = visit("?model=bottleneck-d4&view=activations&layer=99&k=4")
    expect(page.locator("#layer-message")).to_contain_text("from 0 to 8")
    expect(page.locator("#busy")).to_be_hidden()
    page.wait_for_timeout(2000)  # so that the chart has settled before it is measured
    plot = page.locator("#graph-0 .nsewdrag").bounding_box()
    page.mouse.click(
        plot["x"] + plot["width"] * 7.5 / 9, plot["y"] + plot["height"] * (1 - 5.5 / 9), delay=100
    )
    expect(page.locator("#token")).to_contain_text("y4")
    page.get_by_text("Attention", exact=True).click()
    expect(page.locator("#graph-0")).to_contain_text("which writes layer 5")
    expect(page.locator("#graph-1")).to_contain_text("What y4 attends to")
    page.get_by_text("Probes", exact=True).click()
    page.locator("#fit").click()
    expect(page.locator("#headline")).to_contain_text("Layer 5, k = 4. It holds Xᵀy")
    expect(page.locator("#graph-2")).to_contain_text("decoded")
    page.locator("#model").click()
    page.get_by_text("wired-gd", exact=True).click()
    expect(page.locator("#headline")).to_contain_text("no probe yet")


HOLD = """() => {
    const send = window.fetch;
    window.held = [];
    window.fetch = async (...request) => {
        const reply = await send(...request);
        if (window.held && request[0] === "ask")
            await new Promise(release => window.held.push(release));
        return reply;
    };
}"""


@pytest.mark.parametrize("order", ["reverse()", "slice()", "sort((a, b) => 1 - 2 * (++n % 2))"])
def test_replies_that_are_late_and_out_of_order_lose_nothing(visit, model, order):
    page, prompt = visit(), icl_lens.sample(model, k=9)
    before = page.locator("#headline").inner_text()
    page.evaluate(HOLD)
    cell(page, 2, "y").click()
    cell(page, 2, "y").locator("input").fill("7.5")
    page.locator("#k").click()  # no Enter: the click elsewhere commits it
    page.locator("#k").fill("9")
    page.get_by_role("tab", name="Interventions").click()
    type_into(page, 4, "x1", "-2")
    page.wait_for_function("window.held.length >= 4")  # one for each change
    expect(page.locator("#busy")).to_be_visible()
    expect(page.locator("#headline")).to_have_text(before)

    page.evaluate(f"""async () => {{
        let n = 0;
        const all = window.held.{order};
        window.held = null;
        for (const release of all) {{ release(); await new Promise(r => setTimeout(r, 60)); }}
    }}""")
    prompt.y[0, 2], prompt.x[0, 4, 0] = 7.5, -2
    expect(page.locator("#busy")).to_be_hidden()
    for tab in (page, visit(page.url)):
        expect_answer(tab, model.predict(prompt.x, prompt.y)[0, -1])
        expect(tab.locator("#k")).to_have_value("9")
        expect(cell(tab, 2, "y")).to_have_text("7.50")
        expect(tab.get_by_role("tab", selected=True)).to_have_text("Interventions")


def test_what_is_typed_is_kept_when_a_chart_or_a_button_is_clicked_at_once(visit, model):
    page, prompt = visit(), icl_lens.sample(model)

    def start_typing(row, text):
        cell(page, row, "y").click()
        cell(page, row, "y").locator("input").fill(text)
        prompt.y[0, row] = float(text)

    start_typing(2, "7.5")
    page.locator("#graph-0 .nsewdrag").click(force=True)
    expect_answer(page, model.predict(prompt.x, prompt.y)[0, -1])
    for row in range(3):
        start_typing(row, f"1{row}.25")
        with page.expect_download() as download:
            page.locator("#download-button").click()
        assert f",1{row}.25" in download.value.path().read_text()
    page.locator("#k").fill("9")
    page.locator("#graph-1 .nsewdrag").click(force=True)
    expect_answer(page, model.predict(prompt.x, prompt.y)[0, 9])
    page.set_viewport_size({"width": 1280, "height": 650})
    type_into(page, 0, "y", "seven")
    expect(page.locator("#table-message")).to_contain_text("seven")
    expect(page.locator("#table-message")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("is_entered", [True, False])
def test_an_edit_that_is_made_while_another_model_loads_stays_with_its_own(
    visit, model, is_entered
):
    page, other = visit(), icl_lens.load("wired-gd")
    page.evaluate(HOLD)
    page.locator("#model").click()
    page.get_by_text("wired-gd", exact=True).click()
    cell(page, 2, "x7").click()
    cell(page, 2, "x7").locator("input").fill("2.5")
    if is_entered:
        page.keyboard.press("Enter")
    page.wait_for_function(f"window.held.length >= {1 + is_entered}")
    page.evaluate("() => { const all = window.held; window.held = null; all.forEach(go => go()); }")
    expect(page.locator("#notice-message")).to_contain_text("in linear-d8. Back shows it")
    theirs, ours = icl_lens.sample(other), icl_lens.sample(model)
    expect_answer(page, other.predict(theirs.x, theirs.y)[0, -1])
    page.go_back()
    ours.x[0, 2, 6] = 2.5
    expect_answer(page, model.predict(ours.x, ours.y)[0, -1])


def test_a_request_that_the_server_fails_is_undone_and_not_sent_for_ever(visit):
    page = visit()
    page.evaluate("""() => {
        const send = window.fetch;
        window.fetch = async (...request) => request[1]?.body?.includes("7.5")
            ? new Response("", {status: 500}) : send(...request);
    }""")
    before = cell(page, 2, "y").inner_text()
    type_into(page, 2, "y", "7.5")
    expect(page.locator("#failure")).to_contain_text("HTTP 500")
    expect(cell(page, 2, "y")).to_have_text(before)
    type_into(page, 2, "y", "3")
    expect(page).to_have_url(re.compile(r"edits=2\+8\+3\.0"))
    expect(page.locator("#failure")).to_be_empty()


def test_write_and_an_encoders_chart_keep_what_was_picked(visit):
    page = visit("?model=linear-attention-d8&view=interventions&layer=1&token=3")
    page.locator("#graph-0 .nsewdrag").click(force=True)
    expect(page).to_have_url(re.compile("at="))
    page.get_by_text("Write into a probe").click()
    expect(page.locator("#how")).to_contain_text("from layer 1 at x4 alone")
    expect(page.locator("#k")).to_have_value("16")


def test_what_is_being_typed_survives_a_fit(visit):
    page = visit("?model=bottleneck-d4&view=probes&layer=1")
    page.locator("#fit").click()
    page.locator("#seed").fill("12")
    expect(page.locator("#headline")).to_contain_text("R² = ")
    expect(page.locator("#seed")).to_have_value("12")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("seed=12"))


def test_the_keyboard_the_address_and_an_idle_dropdown(visit):
    page = visit()
    expect(page).to_have_url(re.compile(r"\?model=linear-d8$"))
    expect(page.locator("#intro")).to_contain_text("linear function")
    page.locator("#k").fill("lots")
    page.keyboard.press("Enter")
    expect(page.locator("#k-message")).to_contain_text("from 1 to 16")
    entries = page.evaluate("history.length")
    for name in ("token", "model"):
        page.locator(f"#{name}").click()
        page.keyboard.press("Escape")
    page.wait_for_timeout(600)
    expect(page.locator("#k-message")).to_contain_text("from 1 to 16")
    assert page.evaluate("history.length") == entries
    page.get_by_role("tab", selected=True).focus()
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tab", selected=True)).to_have_text("Activations")


def test_the_page_says_when_the_server_has_gone_and_goes_on_when_it_is_back(browser):
    model = icl_lens.load("wired-gd")
    explorer, page = icl_lens.explore(model), browser.new_page()
    page.goto(explorer.url)
    expect(page.locator("#headline")).to_contain_text("Answer")
    expect(page.locator("#gone")).to_be_hidden()
    explorer.close()
    expect(page.locator("#gone")).to_be_visible()
    type_into(page, 0, "y", "9")
    explorer = icl_lens.explore(model, port=int(explorer.url.rstrip("/").rpartition(":")[2]))
    try:
        prompt = icl_lens.sample(model)
        prompt.y[0, 0] = 9
        expect_answer(page, model.predict(prompt.x, prompt.y)[0, -1])
        expect(page.locator("#gone")).to_be_hidden()
    finally:
        explorer.close()
        page.close()
