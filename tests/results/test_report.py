"""The report, mostly as it behaves in real Chromium. The figures are made up."""

import itertools
import random
import shutil
import struct

import pytest

import srtslurm
from srtslurm.errors import UserError
from srtslurm.report.page import write_report
from srtslurm.report.points import shorten
from tests.conftest import unavailable
from tests.results.builders import Run, close_search, evaluations, sample, score

MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b> <a href="//example.invalid">%{x}</a>'
NIGHT = "glm5-fp4-gb300-sglang-nightly-2027-01-{:02}-disaggregated-dynamo-8k1k"


def busy_run(run):
    for index in range(3):
        deployment = {"decode.cap": [100, 9, 20][index], "decode.memory": 0.8}
        point = run.point(index, [4, 8, 16], decodes=index + 1, deployment=deployment)
        for concurrency in (4, 8, 16):
            sample(point, concurrency, "prefill_0", lambda s: {"busy_seconds_total": s, "queued_requests": s % 7})
            sample(point, concurrency, "decode_0", lambda s, running=index + 1: {"running_requests": running})
    run.point(3, measured=[], status="failed", state={"failure": {"error": "out of memory", "fix": "use less"}})
    run.point(4, status="pending")


def nights(folder, count=10):
    """Runs of one sweep, which is 10% slower from the seventh on, where its flag changed."""
    runs = []
    for night in range(1, count + 1):
        run = Run(folder / NIGHT.format(night), created=f"2027-01-{night:02}T08:00:00+00:00")
        for index in range(3):
            deployment = {"decode.cap": 64 if night < 7 else 32, "decode.size": index}
            speed = (1 if night < 7 else 0.9) + night % 3 / 1000
            run.point(index, [8, 32, 128], decodes=index + 1, speed=speed * (1 + index / 4), deployment=deployment)
        runs.append(run)
    return runs


def test_a_run_with_nothing_to_draw_still_gets_a_page(run, invoke, tmp_path):
    run.point(status="pending")
    invoke("report", run, "--output", tmp_path / "page.html")
    assert "no valid throughput measurement" in (tmp_path / "page.html").read_text()


def test_an_output_that_cannot_be_written_is_an_error(run, cli, tmp_path):
    run.point()
    assert "give --output a file" in cli("report", run, "--output", tmp_path, status=1).stderr


def test_a_frame_that_cannot_be_reported_on_is_refused_with_the_cause(run, tmp_path):
    run.point()
    frame = srtslurm.load_results(run)
    with pytest.raises(UserError, match="no rows"):
        write_report(frame.query("concurrency > 99"), tmp_path / "page.html")
    with pytest.raises(UserError, match="lacks the column"):
        write_report(frame[["tput_per_gpu"]], tmp_path / "page.html")


def test_long_names_keep_what_tells_them_apart():
    assert shorten([NIGHT.format(night) for night in (1, 2)]) == ["…2027-01-01…", "…2027-01-02…"]
    chance = random.Random(0)
    for _ in range(300):
        words = ["sweep", "gb300", "v0.5.11", "a", "01", "2", "nightly-disaggregated"]
        names = list({"-".join(chance.choices(words, k=chance.randint(1, 8))) for _ in range(chance.randint(1, 6))})
        assert len(set(shorten(names))) == len(names)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, invoke, tmp_path):
    """Opens the report of some runs, or else the page as it is, with no network. A request or an error fails."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    noise = []

    def open_page(*arguments):
        if arguments:
            invoke("report", *arguments, "--output", tmp_path / "page.html")
        page = context.new_page()
        page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or noise.append(request))
        page.on("pageerror", lambda error: noise.append(error))
        page.on("console", lambda message: message.type == "error" and noise.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        assert not noise
        page.wait_for_selector(".chart .point")
        return page

    yield open_page
    context.close()
    assert not noise


def key_of(page, chart):
    return page.locator(f"{chart} .legendtext").all_text_contents()


def annotations(page, chart, name):
    return page.eval_on_selector(
        chart, "(box, name) => box.layout.annotations.filter(each => each.name === name).map(each => each.text)", name
    )


def drawn(page, chart):
    """The hover text of each marker."""
    return page.eval_on_selector(chart, "box => box.data.flatMap(trace => trace.hovertext ?? []).filter(Boolean)")


def frontiers(page):
    script = "box => box.data.filter(trace => trace.name === 'frontier').map(trace => trace.y)"
    return page.eval_on_selector(".frontier", script)


def column(page, table, title):
    titles = page.locator(f"{table} th").all_inner_texts()
    return page.locator(f"{table} tbody td:nth-child({titles.index(title) + 1})").all_inner_texts()


def click_key(page, chart, name, points_left):
    page.locator(f"{chart} .traces", has_text=name).locator(".legendtoggle").click()
    page.wait_for_selector(f"#selected:has-text('{points_left} of')")


def save_picture(page, chart):
    """The saved file, and the figure that it was made from."""
    page.evaluate(
        "() => { const save = Plotly.downloadImage; Plotly.downloadImage = (f, o) => save(window.saved = f, o); }"
    )
    with page.expect_download() as saved:
        page.locator(f"{chart} .modebar-btn").first.click()
    return saved.value, page.evaluate("() => JSON.stringify(window.saved)")


def assert_apart(page, selector):
    boxes = page.eval_on_selector_all(selector, "all => all.map(each => each.getBoundingClientRect().toJSON())")
    assert len(boxes) > 1
    for a, b in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert across < 1 or min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) < 1


@pytest.mark.slow
def test_one_selection_drives_every_chart_label_table_and_picture(run, show):
    busy_run(run)
    page = show(run)
    names = [f"lowlat[{index}] 1p{index + 1}d" for index in range(3)]
    assert key_of(page, ".ttft") == key_of(page, ".tpot") == names
    assert all("lowlat[" in text and "p99 TTFT" in text for text in drawn(page, ".ttft"))
    assert "1p1d [0] c16" in annotations(page, ".frontier", "label")
    assert all(text in page.inner_text("main") for text in ("out of memory", "use less", "GPU-hours"))

    click_key(page, ".tpot", names[0], points_left=4)
    for chart in (".frontier", ".ttft", ".tpot"):
        assert {text.partition(" ")[0] for text in drawn(page, chart)} == {"lowlat[1]", "lowlat[2]"}
    assert not any("1p1d" in label for label in annotations(page, ".frontier", "label"))
    for part in ("#results", "#settings", "#costs", "#advice", "#load", "#workload-1 .tiles"):
        assert "lowlat[1]" in page.text_content(part) and "lowlat[0]" not in page.text_content(part)
    best = srtslurm.pareto(srtslurm.load_results(run).query("zip_index > 0"))
    assert frontiers(page) == [pytest.approx(best["tput_per_gpu"].tolist())]

    picture, figure = save_picture(page, ".frontier")
    assert picture.suggested_filename == "frontier-org-model-8-192-in-1-024-out.png"
    assert struct.unpack(">I", picture.path().read_bytes()[16:20]) == (2400,)
    assert all(text in figure for text in ("Throughput against", "org/model", "gb300", "8,192 in", names[1]))
    assert "1p1d" not in figure

    page.locator(".ttft .traces", has_text=names[1]).locator(".legendtoggle").dblclick()
    page.wait_for_selector("#selected:has-text('1 of 5')")
    assert set(column(page, "#results", "Point")) == {"lowlat[1]"}

    page.click("#reset")
    page.fill("#query", "decode.cap=20")
    page.wait_for_selector("#selected:has-text('1 of 5')")
    assert set(column(page, "#results", "Point")) == {"lowlat[2]"}
    assert key_of(page, ".ttft") == names[2:]


@pytest.mark.slow
def test_tables_sort_and_back_returns_to_what_was_shown(run, show, tmp_path):
    busy_run(run)
    page = show(run)
    for order in (["9", "20", "100", "-", "-"], ["100", "20", "9", "-", "-"]):
        page.get_by_role("button", name="decode.cap").click()
        assert column(page, "#settings", "decode.cap") == order
    page.select_option("#load", label="lowlat[2] · 1p3d")
    (tmp_path / "away.html").write_text("<link rel=icon href=data:,>away")
    page.goto((tmp_path / "away.html").as_uri())
    page.go_back()
    page.wait_for_selector("#loads .js-line", state="attached")
    assert page.locator("#load option:checked").inner_text() == "lowlat[2] · 1p3d"
    assert page.eval_on_selector("#loads .chart:last-child", "box => box.data[0].y[0]") == 3
    page.set_viewport_size({"width": 420, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 420")


@pytest.mark.slow
def test_the_headline_keeps_the_limits_and_counts_what_it_left_out(run, show):
    point = run.point(0, planned=(), load={"settings": {"slo.median_tpot_ms": 15}})
    for concurrency, met in ((16, True), (32, True), (64, False)):
        run.measure(point, concurrency, slo={"median_tpot_ms": 15}, slo_met=met)
    close_search(point)
    wrong = run.point(1, [512], evaluations=evaluations("gsm8k"))
    score(wrong, 1, 0.1, error="0.1 is under 0.9")
    page = show(run)
    peak = page.locator("#workload-1 .tile").first.inner_text()
    assert "c32" in peak and "median_tpot_ms <= 15" in peak
    assert len(frontiers(page)[0]) == 2
    assert "median_tpot_ms &lt;= 15" in annotations(page, ".frontier", "context")[0].replace("<br>", "")
    summary = page.locator("#summary .tile").first.inner_text()
    assert "2 of 4" in summary and "1 over the search's limits" in summary and "accuracy check" in summary
    assert page.locator("#results .status.ok").count() == 2
    assert page.locator("#results .status.bad").all_inner_texts() == ["accuracy check failed"]


@pytest.mark.slow
def test_sixty_points_with_many_settings_stay_readable(run, show):
    chance = random.Random(0)
    for index in range(60):
        flags = {f"decode.a-long-flag-that-varies-{number}": chance.choice([1, 1, 1, 2]) for number in range(40)}
        deployment = flags | {"decode.quantization": "modelopt_fp4"}
        run.point(index, [4, 16, 64], decodes=1 + index % 9, speed=1 + index / 60, deployment=deployment)
    page = show(run)
    looks = page.eval_on_selector(
        ".frontier", "box => box.data.filter(t => t.mode === 'markers').map(t => t.marker.color + t.marker.symbol)"
    )
    assert len(set(looks)) == len(set(key_of(page, ".tpot"))) == 60
    assert_apart(page, ".frontier .legendtext, .frontier .annotation-text, .frontier .xtitle")
    bottom = "box => box.getBoundingClientRect().bottom"
    assert page.locator(".frontier .legendtext").last.evaluate(bottom) <= page.locator(".frontier").evaluate(bottom)
    assert page.eval_on_selector("#settings", "box => box.scrollWidth <= box.clientWidth")
    assert page.eval_on_selector("#results td", "cell => getComputedStyle(cell).position") == "sticky"
    assert "modelopt_fp4" in page.text_content("#shared")
    assert set(column(page, "#results", "In / out")) == {"8,192 / 1,024"}


@pytest.mark.slow
def test_ten_runs_have_one_frontier_on_request_and_a_trend(show, tmp_path):
    runs = nights(tmp_path)
    page = show(*runs, "--merge")
    best = srtslurm.pareto(runs)
    assert frontiers(page) == [pytest.approx(best["tput_per_gpu"].tolist())]
    names = key_of(page, ".ttft")
    assert all(f"01-{night:02}" in name for night, name in enumerate(names, 1)) and len(names) == 10
    assert set(column(page, "#settings", "decode.cap")) == {"64", "32"}
    assert set(column(page, "#drifts", "Began in")) == {names[6]}
    assert all("decode.cap" in text for text in column(page, "#drifts", "What differed there"))

    page.uncheck("#merge")
    assert len(frontiers(page)) == 10
    assert_apart(page, ".frontier .annotation-text")
    click_key(page, ".frontier", names[0], points_left=27)
    assert not any(names[0] in text for text in drawn(page, "#trend .chart"))


@pytest.mark.slow
def test_repeats_show_their_mean_spread_and_sources_and_a_frame_can_be_filtered(run, show, tmp_path):
    for repeat, speed in enumerate((0.9, 1.0, 1.1)):
        run.point(0, [4, 8], speed=speed, repeat=repeat)
    frame = srtslurm.load_results(run).query("concurrency == 8")
    write_report(frame, tmp_path / "page.html")
    page = show()
    values = frame["tput_per_gpu"]
    assert column(page, "#results", "Tok/s per GPU") == [f"{values.mean():,.0f} ± {values.std():.1f}"]
    bars = page.eval_on_selector(".frontier", "box => box.data.find(trace => trace.error_y?.array).error_y")
    assert bars["array"][0] == pytest.approx(values.max() - values.mean(), rel=1e-4)
    page.locator(".frontier .scatterlayer .point").last.click(force=True)
    page.wait_for_selector("#details[open]")
    assert all(file in page.inner_text("#details") for file in frame["result_file"])
    write_report(srtslurm.pareto(frame), tmp_path / "page.html")
    assert column(show(), "#results", "Repeats") == ["3"]


@pytest.mark.slow
def test_simulated_runs_stand_apart(run, other, show, tmp_path):
    simulated = Run(tmp_path / "simulated", simulated=True)
    for each in (run, other, simulated):
        each.point()
    real, fake = show(run, other, simulated).locator(".frontier").all()
    assert set(real.locator(".legendtext").all_text_contents()) == {"other", "run"}
    assert "SIMULATED" in fake.text_content() and "SIMULATED" not in real.text_content()


@pytest.mark.slow
def test_markup_in_names_stays_text(run, show):
    everywhere = dict.fromkeys(("name", "group", "topology", "model", "image", "gpu_type"), MARKUP)
    run.point(0, deployment={MARKUP: MARKUP}, state={"provenance": {"driver": MARKUP}}, **everywhere)
    run.point(1, measured=[], status="failed", state={"failure": {"error": MARKUP, "fix": MARKUP}}, **everywhere)
    page = show(run)
    page.locator(".frontier .scatterlayer .point").last.hover(force=True)
    page.wait_for_selector(".hovertext")
    for selector in ("h1", ".failure pre", ".frontier .legendtext", ".hovertext"):
        assert MARKUP in page.locator(selector).first.text_content()
    page.locator("#results tbody tr").first.click()
    assert page.locator("img, b, main a").count() == 0 and page.title() != "1"


@pytest.mark.slow
def test_each_of_other_tools_results_keeps_its_own_labels_and_source(corpus, show):
    sources = [corpus / name for name in ("sa-bench", "rollups", "aiperf", "inferencex-pairs")]
    page = show(*sources)
    frame = srtslurm.load_results(sources)
    assert "2,817 tok/s per GPU" in page.locator(".tile .value").all_inner_texts()
    assert page.locator(".banner").count() == 0
    files = page.eval_on_selector_all("#results td:last-child span", "all => all.map(each => each.title)")
    assert sorted(files) == sorted(frame["result_file"])
    for run, rows in frame.groupby("run"):
        card = page.locator("#provenance-list .card", has=page.get_by_role("heading", name=run, exact=True))
        if 0 < rows["gpu_type"].count() < len(rows):
            assert " points)" in card.locator("dt:text-is('gpu type') + dd").inner_text()
    page.select_option("#coloring", "point")
    in_tables = column(page, "#results", "Point")
    assert all(name.startswith(tuple(in_tables)) for name in key_of(page, ".ttft"))
