import json
import shutil

import pytest

from srtslurm import ResultsWarning, inferencex_records, load_results, pareto, read_engine_log
from tests.results.builders import client_result, record, write

ROLLUP = (
    "Config,Total GPU Count,Decode GPU Count,Total Working GPU Count,Decode Working GPU Count,Concurrency,"
    "Total Token Throughput,Output Token Throughput,Median TTFT,Median TPOT,Median ITL\r\n"
    "mine,16,8,12,8,4,1200,400,90,10,10\r\n"
)


def test_the_published_pairs_are_reproduced(corpus, tmp_path):
    published = sorted((corpus / "inferencex-pairs").glob("agg_*"))
    assert len(published) == 3
    for path in published:
        theirs, client = json.loads(path.read_text()), path.with_name(path.name.removeprefix("agg_"))
        [alone] = inferencex_records(shutil.copy(client, tmp_path))
        assert {key for key in theirs if alone[key] != theirs[key]} == {"hw", "image"}  # no client file tells these
        for source in (client, path):
            [ours] = inferencex_records(source)
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs)
    assert len(load_results(corpus / "inferencex-pairs")) == 3


def test_a_real_vllm_log(corpus):
    facts = read_engine_log(corpus / "engine-output/vllm-mi355x-start.log")
    assert facts.items() >= {"kv_cache_tokens": 1_854_204, "max_concurrency": 7.07}.items()


def test_real_sa_bench_files_take_their_gpus_from_their_names(corpus):
    frame = load_results(corpus / "sa-bench").loc["gpt-oss-120b", 0]
    assert list(frame.index) == [4, 8, 16, 32, 64, 128, 256, 512]
    assert frame.loc[4, "tput_per_gpu"] == pytest.approx(918.4321435 / 16)
    assert frame.loc[4, "output_tput_per_gpu"] == pytest.approx(459.2160718 / 8)


def test_real_rollups_give_their_own_per_gpu_figure(corpus):
    row = load_results(corpus / "rollups/good-pr-container-15908").iloc[0]
    assert [row["tput_per_gpu"], row["interactivity"]] == pytest.approx([7489.457, 22.898], abs=1e-3)


def test_real_aiperf_exports_read_the_same_as_json_and_as_csv(corpus):
    assert list(load_results(corpus / "aiperf").index) == [("aiperf", 0, 1), ("aiperf", 0, 16)]
    expected = {"completed": 659, "output_throughput": 158.54, "median_tpot_ms": 72.17, "median_itl_ms": 43.04}
    expected |= {"total_input_tokens": 58_363_897, "p99_ttft_ms": 126_796.52, "concurrency": 16}
    for suffix in ("json", "csv"):
        row = load_results(corpus / f"aiperf/conc16/profile_export_aiperf.{suffix}").reset_index().iloc[0]
        assert dict(row[list(expected)]) == pytest.approx(expected, abs=0.01)


def test_a_newer_aiperf_export_with_errors(tmp_path):
    config = {"models": {"items": [{"name": "served"}]}, "phases": [{"concurrency": 2}, {"concurrency": 7}]}
    export = {"input_config": config, "output_token_throughput": {"avg": 5}, "error_summary": [{"count": 2}]}
    row = load_results(write(tmp_path / "profile_export_aiperf.json", export)).reset_index().iloc[0]
    assert list(row[["concurrency", "model", "status", "failed"]]) == [7, "served", "failed", 2]


def srtctl_job(folder, name):
    resources = {"gpu_type": "gb200", "gpus_per_node": 4, "prefill_nodes": 1, "decode_nodes": 2, "agg_nodes": None}
    resources |= {"prefill_workers": 1, "decode_workers": 2, "gpus_per_prefill": 2, "gpus_per_decode": 4}
    job = {"job_id": folder.name, "job_name": name, "resources": resources, "model": {"container": "engine:1"}}
    write(folder / f"{folder.name}.json", job | {"benchmark": {"type": "sa-bench", "isl": 8192, "osl": 1024}})
    write(folder / "logs/fingerprint_prefill_w0.json", {"python": "3.12"})
    return folder / "logs"


@pytest.mark.filterwarnings("error")
def test_srtctl_outputs_load_once_and_keep_jobs_that_left_nothing(tmp_path):
    logs = srtctl_job(tmp_path / "101", "good")
    result = write(logs / "sa-bench_isl_8192_osl_1024/results_concurrency_4_gpus_12.json", client_result(4))
    (logs / "benchmark-rollup.csv").write_text(ROLLUP)
    srtctl_job(tmp_path / "102", "crashed")
    frame = load_results(tmp_path)
    assert dict(zip(frame["name"], frame["status"], strict=True)) == {"good": "ok", "crashed": "missing"}
    for path in (tmp_path / "101", logs, result):
        assert load_results(path)[["topology", "total_gpus", "image"]].to_numpy().tolist() == [["1p2d", 10, "engine:1"]]


def test_a_rollup_saved_by_a_spreadsheet_counts_working_gpus(tmp_path):
    (tmp_path / "benchmark-rollup.csv").write_text(ROLLUP, encoding="utf-8-sig", newline="")
    assert list(load_results(tmp_path).iloc[0][["tput_per_gpu", "input_tput_per_gpu"]]) == [100, 200]


def test_a_json_rollup(tmp_path):
    run = {
        "concurrency": 4,
        "throughput_toks": 100,
        "ttft_p99_ms": 7,
        "total_input_tokens": 80,
        "total_output_tokens": 10,
    }
    config = {"model": "m", "isl": 8, "osl": 1}
    write(tmp_path / "benchmark-rollup.json", {"benchmark_type": "sa-bench", "config": config, "runs": [run]})
    assert list(load_results(tmp_path).iloc[0][["p99_ttft_ms", "total_token_throughput", "isl"]]) == [7, 900, 8]


def test_sglang_lines_join_a_point(run):
    point = run.point(measured=[], benchmark="sglang-bench")
    line = {"completed": 40, "output_throughput": 100.0, "duration": 10, "total_input_tokens": 8000, "concurrency": 3.9}
    line |= {"total_output_tokens_retokenized": 990, "median_e2e_latency_ms": 5.0, "request_rate": float("inf")}
    path = point.logs / "sglang_0115.jsonl"
    path.write_text("".join(json.dumps(line | {"max_concurrency": c}) + "\n" for c in (4, 8)))
    for concurrency in (4, 8):
        record(point, 0, concurrency, files=[path])
    frame = load_results(run)
    assert frame[["status", "median_e2el_ms", "tput_per_gpu"]].to_numpy().tolist() == [["ok", 5, 75]] * 2


@pytest.mark.parametrize("changes", [{"completed": 39}, {"output_throughput": 0.0}, {"errors": ["", "timed out"]}])
def test_failed_requests_or_no_tokens_are_not_ok(tmp_path, changes):
    path = write(tmp_path / "result.json", client_result(4, **changes))
    assert list(load_results(path)["status"]) == ["failed"] and pareto(path).empty


def test_bad_files_among_good_ones_are_named(tmp_path):
    good = write(tmp_path / "concurrency_4_gpus_8.json", client_result(4))
    bad = {"cut.json": good.read_text()[:200], "package.json": '{"name": "x"}', "list.json": "[1]", "empty.json": ""}
    bad |= {
        "people.csv": "a,b\n1,2\n",
        "short.csv": ROLLUP[:-12],
        "odd.json": json.dumps(client_result(4, completed="x")),
    }
    for name, text in bad.items():
        (tmp_path / name).write_text(text)
    with pytest.warns(ResultsWarning):
        frame = load_results(tmp_path)
    assert list(frame["status"]) == ["ok"]
    assert sorted(problem.partition(": ")[0] for problem in frame.attrs["problems"]) == sorted(
        str(tmp_path / name) for name in bad
    )


def test_bare_files_of_different_lengths_do_not_compete(tmp_path):
    write(tmp_path / "long/concurrency_4_gpus_8.json", client_result(4))
    write(tmp_path / "short/concurrency_4_gpus_8.json", client_result(4, speed=2, total_input_tokens=40_000))
    assert len(pareto(tmp_path)) == 2
