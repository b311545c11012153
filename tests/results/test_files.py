"""Other tools' files are held to our standard, however they were saved, and all that we export reads back."""

import csv
import io
import json

import pandas as pd
import pytest

from srtslurm import ResultsWarning, compare, inferencex_records, load_results
from srtslurm.errors import UserError
from tests.results.builders import client_result, close_search, record, write
from tests.results.test_foreign import ROLLUP

pytestmark = pytest.mark.filterwarnings("error::srtslurm.results.ResultsWarning")

AIPERF = [
    ["Metric", "avg", "p50", "p99"],
    ["Time to First Token (ms)", "58,706.58", "52,990.52", "126,796.52"],
    ["Inter Token Latency (ms)", "85.03", "72.17", "N/A"],
    [],
    ["Metric", "Value"],
    ["Request Count", "1,659"],
    ["Output Token Throughput (tokens/sec)", "1,158.54"],
]


def sheet(lines, separator=",", swap_marks=False):
    text = io.StringIO()
    marks = str.maketrans(",.", ".,") if swap_marks else {}
    csv.writer(text, delimiter=separator).writerows([cell.translate(marks) for cell in line] for line in lines)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        sheet(AIPERF).encode(),
        sheet(AIPERF, ";", swap_marks=True).encode("utf-8-sig"),
        sheet(AIPERF, "\t").encode("utf-16"),
        sheet([["Tuesday's run"], [], *([*line, "", ""] for line in AIPERF)]).encode(),
    ],
    ids=["thousands commas", "decimal commas", "UTF-16 with tabs", "a title and empty cells"],
)
def test_an_aiperf_csv_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "profile_export_aiperf.csv").write_bytes(content)
    row = load_results(tmp_path).iloc[0]
    names = ["status", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "completed", "output_throughput"]
    assert list(row[names]) == ["ok", 52_990.52, 126_796.52, 72.17, 1659, 1158.54]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sheet(AIPERF).replace("72.17", "72 ms"), "line 3: '72 ms' is not a number"),
        (sheet(AIPERF).replace('"', ""), "line 2 has too many cells"),
        ("Metric;avg\nRequest Count;1.659\n", "line 2: 1.659 may have a decimal mark or thousands"),
    ],
)
def test_a_figure_that_cannot_be_read_is_named_rather_than_lost(tmp_path, text, cause):
    (tmp_path / "profile_export_aiperf.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_results(tmp_path)


@pytest.mark.parametrize(
    ("prompt", "answer", "status"),
    [
        (1024, 1024, "ok"),
        (920, 925, "ok"),
        (540, 480, "ok"),
        (1024, 3, "failed"),
        (1024, 600, "failed"),
        (100, 1024, "failed"),
    ],
)
def test_lengths_that_were_cut_short_are_not_ok(tmp_path, prompt, answer, status):
    result = client_result(4, total_input_tokens=40 * prompt, total_output_tokens=40 * answer)
    write(tmp_path / "sa-bench_isl_1024_osl_1024/results_concurrency_4_gpus_8.json", result)
    assert list(load_results(tmp_path)["status"]) == [status]


def test_the_same_holds_under_a_users_command_and_for_a_summary(run, tmp_path):
    point = run.point(benchmark="custom", load={"isl": 8192, "osl": 1024})
    short = write(point.logs / "results_concurrency_4.json", client_result(4, total_output_tokens=120))
    record(point, 0, None, files=[short])
    assert load_results(run)["error"].item() == "answers were cut short: 3 tokens on average, of 1,024"
    run.point(1, [4])
    [whole] = inferencex_records(run)
    path = write(tmp_path / "agg_x.json", whole | {"output_tput_per_gpu": whole["output_tput_per_gpu"] / 10})
    assert load_results(path)["status"].item() == "failed"


def test_aiperf_says_itself_how_many_tokens_it_asked_for(tmp_path):
    figures = {"output_token_throughput": 9, "request_count": 10, "total_osl": 30, "requested_osl": 1024}
    export = {name: {"avg": value} for name, value in figures.items()} | {"aiperf_version": "0.8"}
    assert "cut short" in load_results(write(tmp_path / "profile_export_aiperf.json", export))["error"].item()


def test_a_buffered_stream_meets_no_limit(tmp_path):
    assert load_results(write(tmp_path / "a.json", client_result(4, median_tpot_ms=0)))["status"].item() == "failed"


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("between", ["\n", ""])
def test_results_appended_to_one_file_are_all_read(tmp_path, indent, between):
    results = [json.dumps(client_result(each, request_rate=float("inf")), indent=indent) for each in (1, 2)]
    (tmp_path / "appended.json").write_text(between.join(results))
    assert list(load_results(tmp_path).index.get_level_values("concurrency")) == [1, 2]


def test_the_reported_files_are_read(shared):
    assert list(load_results(shared / "faults/cut-short")["status"]) == ["failed"]
    assert list(load_results(shared / "faults/appended.json")["output_throughput"]) == [1024, 1024]
    row = load_results(shared / "faults/inferencex-agentic-record.json").iloc[0]
    assert list(row[["status", "topology", "total_gpus", "p90_e2e_interactivity"]]) == ["ok", "1p1d", 8, 147.55007]


def test_our_list_of_inferencex_records_reads_back(run, invoke, tmp_path):
    run.point(0, decodes=1)
    run.point(1, decodes=3, server="http://127.0.0.1:1")
    invoke("results", run, "--format", "inferencex", "--output", tmp_path / "list.json")
    again = sorted(inferencex_records(tmp_path / "list.json"), key=lambda each: each["num_decode_gpu"])
    assert again == [pytest.approx(each) for each in inferencex_records(run)]


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_an_export_reads_back_as_its_rows_and_can_be_a_baseline(run, other, invoke, tmp_path, kind):
    for each, speed in ((run, 1), (other, 0.8)):
        each.point(0, speed=speed, name="=SUM(1)", settings={"offset": -1, "mode": "007"})
        each.point(1, decodes=3, measured=[4], status="timeout")
        search = each.point(2, decodes=4, planned=[])
        each.measure(search, 8, slo_met=True)
        close_search(search)
    export = tmp_path / f"rows.{kind}"
    invoke("results", run, "--format", kind, "--output", export, status=1)
    original = load_results(run)
    names = [name for name in original if name not in ("request_rate", "mode") and original[name].notna().any()]
    pd.testing.assert_frame_equal(load_results(export)[names], original[names], check_dtype=False)
    assert len(load_results(run, export)) == len(original)
    assert compare(export, run).passed and len(compare(export, other).regressions) == 6


def exported_lines(run, invoke):
    run.point(0, group="total")
    return list(csv.reader(io.StringIO(invoke("results", run, "--format", "csv").stdout)))


@pytest.mark.parametrize("label", ["Total", "Grand Total", "mine Total", "AVERAGE:"])
def test_a_total_beneath_a_table_is_no_measurement(run, invoke, tmp_path, label):
    (tmp_path / "rollup.csv").write_text(f"{ROLLUP}{label},16,8,12,8,4,1200,400,90,10,10\r\nchecked on Monday\r\n")
    assert list(load_results(tmp_path / "rollup.csv")["name"]) == ["mine"]
    lines = exported_lines(run, invoke)
    (tmp_path / "rows.csv").write_text(sheet([*lines, [label, "", "12"], ["checked on Monday"]]))
    assert list(load_results(tmp_path / "rows.csv").index) == [("total", 0, 4), ("total", 0, 8)]


def test_an_export_that_was_edited_out_of_shape_is_refused_with_the_cause(run, invoke, tmp_path):
    titles, first, second = exported_lines(run, invoke)
    edits = {
        "the column group was renamed": [[title.upper() for title in titles], first],
        "the column zip_index was renamed": [[title.replace("_", " ") for title in titles], first],
        "line 3 has no status": [titles, first, ["Summe", *["" if cell == "ok" else cell for cell in second[1:]]]],
        "line 2 has too many cells": [titles, [*first, "5"]],
    }
    for cause, lines in edits.items():
        (tmp_path / "rows.csv").write_text(sheet(lines))
        with pytest.raises(UserError, match=cause):
            load_results(tmp_path / "rows.csv")
    rows = json.loads(invoke("results", run, "--format", "json").stdout)
    with pytest.raises(UserError, match="a row has no status"):
        load_results(write(tmp_path / "rows.json", [rows[0] | {"status": None}]))


@pytest.mark.filterwarnings("error::pandas.errors.PerformanceWarning")
def test_a_result_with_many_figures_draws_no_warning_from_pandas(tmp_path):
    percentiles = {f"p{rank}_ttft_ms": 200.5 for rank in range(1, 100)}
    frame = load_results(write(tmp_path / "a.json", client_result(4, **percentiles)))
    assert frame.reset_index()["p1_ttft_ms"].item() == 200.5


def test_a_list_of_something_else_is_named(tmp_path):
    write(tmp_path / "good.json", [client_result(4)])
    write(tmp_path / "bad.json", [client_result(4), {"name": "x"}])
    with pytest.warns(ResultsWarning, match="bad.json: not a benchmark result"):
        assert len(load_results(tmp_path)) == 1


def test_a_data_set_is_not_held_to_the_stated_lengths(tmp_path):
    result = client_result(4, total_output_tokens=4000, dataset_name="sharegpt")
    write(tmp_path / "sa-bench_isl_8192_osl_1024/results_concurrency_4.json", result)
    assert load_results(tmp_path)["status"].item() == "ok"
