import shutil

import pytest

from tests.conftest import unavailable
from tests.results.builders import Run, sample

MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b> <a href="//example.invalid">%{x}</a>'


def busy_run(run):
    for index in range(3):
        point = run.point(index, [4, 8, 16], decodes=index + 1, deployment={"decode.cap": [100, 9, 20][index]})
        for concurrency in (4, 8, 16):
            sample(point, concurrency, "prefill_0", lambda s: {"busy_seconds_total": s, "queued_requests": s % 7})
            sample(point, concurrency, "decode_0", lambda s: {"running_requests": s % 4})
    run.point(3, measured=[], status="failed", state={"failure": {"error": "out of memory", "fix": "use less"}})
    run.point(4, status="pending")


def test_a_run_with_nothing_to_draw_still_gets_a_page(run, invoke, tmp_path):
    run.point(status="pending")
    invoke("report", run, "--output", tmp_path / "page.html")
    assert "no valid throughput measurement" in (tmp_path / "page.html").read_text()


def test_the_page_holds_failures_advice_and_cost(run, invoke, tmp_path):
    busy_run(run)
    invoke("report", run, "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("out of memory", "use less", "prefill-bound", "GPU-hours", "decode.cap"))


def test_an_output_that_cannot_be_written_is_an_error(run, cli, tmp_path):
    run.point()
    assert "give --output a file" in cli("report", run, "--output", tmp_path, status=1).stderr


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, invoke, tmp_path):
    """Opens the report of some runs with no network. A request or an error on the page fails the test."""
    context, noise = browser.new_context(offline=True, viewport={"width": 1280, "height": 900}), []

    def open_page(*paths):
        invoke("report", *paths, "--output", tmp_path / "page.html")
        page = context.new_page()
        page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or noise.append(request))
        page.on("pageerror", lambda error: noise.append(error))
        page.on("console", lambda message: message.type == "error" and noise.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector(".chart .point")
        return page

    yield open_page
    context.close()
    assert not noise


@pytest.mark.slow
def test_charts_draw_tables_sort_and_loads_switch(run, show):
    busy_run(run)
    page = show(run)
    assert page.locator(".chart.tall .trace:not(:first-child) .point").count() == 9
    assert "1p1d [0] c16" in page.locator(".chart.tall").text_content()
    for order in (["9", "20", "100", "-", "-"], ["100", "20", "9", "-", "-"]):
        page.get_by_role("button", name="decode.cap").click()
        assert page.locator("#settings td:last-child").all_inner_texts() == order
    page.select_option("#load", index=2)
    assert page.locator(".load:not([hidden]) .main-svg .js-line").count() >= 2
    with page.expect_download() as saved:
        page.locator(".chart.tall .modebar-btn").first.click()
    assert saved.value.path().read_bytes().startswith(b"\x89PNG")
    page.set_viewport_size({"width": 420, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 420")


@pytest.mark.slow
def test_runs_overlay_and_simulated_ones_stand_apart(run, other, show, tmp_path):
    simulated = Run(tmp_path / "simulated", simulated=True)
    for each in (run, other, simulated):
        each.point()
    real, fake = show(run, other, simulated).locator(".chart.tall").all()
    assert set(real.locator(".legendtext").all_text_contents()) == {"other", "run"}
    assert "SIMULATED" in fake.text_content() and "SIMULATED" not in real.text_content()


@pytest.mark.slow
def test_markup_in_names_stays_text(run, show):
    everywhere = dict.fromkeys(("name", "group", "topology", "model", "image", "gpu_type"), MARKUP)
    run.point(0, deployment={MARKUP: MARKUP}, state={"provenance": {"driver": MARKUP}}, **everywhere)
    run.point(1, measured=[], status="failed", state={"failure": {"error": MARKUP, "fix": MARKUP}}, **everywhere)
    page = show(run)
    page.locator(".chart.tall .point").last.hover(force=True)
    page.wait_for_selector(".hovertext")
    for selector in ("h1", ".failure pre", ".chart.tall .legendtext", ".hovertext"):
        assert MARKUP in page.locator(selector).first.text_content()
    assert page.locator("img, b, main a").count() == 0 and page.title() != "1"


@pytest.mark.slow
def test_real_results_draw(corpus, show):
    page = show(corpus / "sa-bench", corpus / "rollups", corpus / "aiperf", corpus / "inferencex-pairs")
    assert "2,817 tok/s per GPU" in page.locator(".tile .value").all_inner_texts()
    assert page.locator("#results tbody tr").count() == 19 and page.locator(".banner").count() == 0
