"""Trace and router benchmarks, and every type under --simulate."""

import json

import pytest
import yaml

import srtslurm
from srtslurm.rundir import tokens

# Fails one request at concurrency 8 until a file says otherwise.
AIPERF = """
import json, pathlib, sys
if "--help" not in sys.argv:
    option = lambda name: sys.argv[sys.argv.index(name) + 1]
    trace = pathlib.Path(option("--input-file"))
    with trace.with_name("calls").open("a") as calls:
        print(json.dumps(sys.argv), file=calls)
    errors = [{"count": 1}] * (option("--concurrency") == "8" and not trace.with_name("mended").exists())
    export = pathlib.Path(option("--artifact-dir"), "profile_export_aiperf.json")
    times = {"start_time": "2027-01-02T17:00:00.500000", "end_time": "2027-01-02T17:01:00"}
    export.write_text(json.dumps({"error_summary": errors, "request_count": {"avg": 9}, **times}))
"""
SECTIONS = [
    {"type": "router", "prefix_ratios": "0.2 0.8", "concurrency": 4},
    {"type": "trace-replay", "trace_file": "/traces/absent.jsonl", "concurrencies": [2, 3]},
    {"type": "mooncake-router"},
    {"type": "sglang-bench", "isl": 128, "osl": 32, "concurrencies": 5},
    *({"type": kind, "min_score": 0.9} for kind in ("lm-eval", "gsm8k", "gpqa", "mmlu", "longbenchv2")),
    {"type": "verify"},
]
RECIPE = {
    "schema": 2,
    "name": "all",
    "model": {"path": "hf:org/model", "container": "image:1", "precision": "fp8"},
    "resources": {"gpu_type": "h100"},
    "topology": "1a",
    "roles": {"agg": {"gpus": 1}},
    "frontend": {"type": "sglang"},
}


def test_a_trace_is_replayed_with_fresh_prompts_and_only_assigned_measurements_are_made(job, server, tmp_path):
    job.install("aiperf", AIPERF)
    (trace := tmp_path / "trace.jsonl").write_text('{"session_id": "a"}\n' * 3 + "{}\n" * 11 + "\n")
    section = {"type": "trace-replay", "trace_file": str(trace), "concurrencies": "8x4", "aiperf_args": {"ui": "none"}}
    steps = job.steps(section, before=[{"url": f"{job.url}/start_profile", "body": {}}])
    failed, output = job.run(steps)
    assert failed == "trace-replay" and "requests failed: 1 in concurrency_8" in output
    (tmp_path / "mended").touch()
    assert job.run(steps, concurrencies=(8,))[0] is None
    assert [(each.concurrency, each.status) for each in job.measured] == [(8, "failed_requests"), (4, "ok"), (8, "ok")]
    assert job.measured[1].results == (str(job.point.logs / "trace-replay/concurrency_4/profile_export_aiperf.json"),)

    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    given = [
        {flag: call[call.index(flag) + 1] for flag in ("--concurrency", "--random-seed", "--ui")} for call in calls
    ]
    assert [one["--concurrency"] for one in given] == ["8", "4", "8"] and "--no-fixed-schedule" in calls[0]
    assert given[0]["--random-seed"] != given[1]["--random-seed"] and given[0]["--ui"] == "none"
    assert calls[0][calls[0].index("--conversation-num") + 1] == "12"  # all of the trace
    assert [path for path, _ in server.seen].count("/start_profile") == 3


def test_aiperfs_times_are_read_in_the_clients_own_zone(job, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    job.install("aiperf", AIPERF)
    (trace := tmp_path / "trace.jsonl").write_text("{}\n" * 9)
    job.run(job.steps({"type": "trace-replay", "trace_file": str(trace), "concurrencies": 2}))
    assert [(each.start_time, each.end_time) for each in job.measured] == [(1_798_876_800.5, 1_798_876_860)]


@pytest.mark.parametrize(("text", "said"), [(None, "container_mounts"), ("{}\n", "cannot fill"), ("{}\n{", ":2: not")])
def test_a_bad_trace_shows_while_the_model_loads(job, tmp_path, text, said):
    job.install("aiperf", AIPERF)
    if text:
        (tmp_path / "trace.jsonl").write_text(text)
    failed, output = job.run(job.steps(SECTIONS[1] | {"trace_file": str(tmp_path / "trace.jsonl")}))
    assert failed == "trace-replay-setup" and said in output


@pytest.mark.slow
def test_every_type_completes_under_simulate_and_no_score_is_invented(cli, tmp_path):
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(RECIPE | {"benchmark": SECTIONS[0], "evaluations": SECTIONS[1:]}))
    cli("submit", "all.yaml", "--local", "--simulate", "--wait", "--output", "run")
    frame = srtslurm.load_results(tmp_path / "run").reset_index()
    assert sorted(frame["concurrency"]) == [2, 3, 4, 4, 5, 8] and (frame["status"] == "ok").all()
    assert set(frame["benchmark"]) == {section["type"] for section in SECTIONS[:4]}
    assert frame["simulated"].all() and frame["accuracy_score"].isna().all()
    assert sorted(frame.query("concurrency == 4")["prefix_ratio"]) == [0.2, 0.8]
    reports = [json.loads(path.read_text()) for path in (tmp_path / "run").rglob("accuracy_report.json")]
    assert [(report["simulated"], report["score"]) for report in reports] == [(True, None)] * 6


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ({"type": "trace-replay", "concurrencies": 4}, "needs trace_file"),
        ({**SECTIONS[1], "aiperf_args": {"concurrency": 9}}, "concurrency is set from"),
        ({"type": "sglang-bench", "isl": 8}, "needs osl and concurrencies"),
        ({"type": "router", "concurrency": 500}, "cannot fill"),
        ({"type": "gsm8k", "min_score": 85}, "min_score"),
        ({"type": "gpqa", "concurrencies": [4, 8]}, "runs once"),
    ],
)
def test_settings_that_cannot_be_honoured_are_reported(cli, tmp_path, section, said):
    (tmp_path / "bad.yaml").write_text(yaml.safe_dump(RECIPE | {"benchmark": section}))
    done = cli("check", "--strict", "bad.yaml", status=1)
    assert said in done.stdout + done.stderr


def test_no_measurement_starts_while_a_later_client_is_installed(job):
    load = {"type": "sa-bench", "isl": 8, "osl": 8, "concurrencies": 1}
    first, *_, last = job.steps(load, {"type": "gsm8k"})
    assert "gsm8k-setup" in first.go_after and "gsm8k-setup" not in first.after and "benchmark" in last.after


def test_a_standing_server_is_never_sent_the_prompts_of_an_earlier_run(job, tmp_path):
    job.install("aiperf", AIPERF)
    (trace := tmp_path / "trace.jsonl").write_text("{}\n" * 9)
    steps = job.steps({"type": "trace-replay", "trace_file": str(trace), "concurrencies": 2}, standing=True)
    assert [job.run(steps)[0] for _ in range(2)] == [None, None]
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    seeds = [word for call in calls for word in call if word.startswith("--random-seed")]
    assert len(seeds) == len(set(seeds)) == 2

    trace.write_text("{}\n" * 8 + '{"text_input": "the same under any seed"}\n')
    failed, output = job.run(steps)
    assert failed == "trace-replay-setup" and "trace.jsonl:9: a prompt given as text" in output


def test_a_seeded_load_on_a_standing_server_has_prompts_of_its_own_job(job):
    section = {"type": "sa-bench", "isl": 8, "osl": 8, "concurrencies": 1, "seed": 3, "warmup_req_rate": 2}
    own, standing = (json.loads(job.steps(section, standing=is_so)[-1].files["load.json"]) for is_so in (False, True))
    assert tokens.JOB_ID in standing["prompt_salt"] and tokens.JOB_ID not in own["prompt_salt"]
    assert (own["warmup_rate"], own["request_rate"]) == (2, None)


def test_a_replay_tells_the_supervisor_how_many_requests_it_sent(job, server, tmp_path):
    job.install("aiperf", AIPERF)
    (trace := tmp_path / "trace.jsonl").write_text("{}\n" * 9)
    section = {"type": "trace-replay", "trace_file": str(trace), "concurrencies": [2, 4]}
    job.run(job.steps(section))
    assert [each.requests for each in job.measured] == [len(server.seen) + 9, 9]
    job.run(job.steps(section | {"aiperf_args": {"benchmark-duration": 5}}))
    assert job.measured[-1].requests is None  # its export lacks those that it cut off
