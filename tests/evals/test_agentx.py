"""The agentx benchmark, without its client. tests/real_engines/test_agentx.py runs the real one."""

import json
import random
import sys

import pytest

import srtslurm
from srtslurm.cache.store import Cache
from srtslurm.evals.agentx import cliff, memory, record, traces
from srtslurm.jobs.cache_cliff import cliff_warnings
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Call
from tests.evals.sessions import growing_session, write_traces

RECIPE = {
    "schema": 2,
    "name": "agents",
    "model": {"path": "/models/small", "container": "org/engine:v1.2"},
    "resources": {"gpus_per_node": 8},
    "topology": "1a",
    "roles": {"agg": {"gpus": 2, "args": {"tensor-parallel-size": 2}}},
    "simulation": {"speed": 10},
}
SECTION = {"type": "agentx", "concurrencies": [2, 4]}


def call(start_s, latency_s, tokens_in, tokens_out, phase="profiling", **more):
    metrics = {
        "time_to_first_token": 100,
        "request_latency": latency_s * 1000,
        "inter_token_latency": (latency_s * 1000 - 100) / (tokens_out - 1),
        "input_sequence_length": tokens_in,
        "output_sequence_length": tokens_out,
        "usage_prompt_cache_read_tokens": tokens_in * 3 // 4,
    }
    times = {"request_start_ns": int(start_s * 1e9), "request_end_ns": int((start_s + latency_s) * 1e9)}
    values = {name: {"value": value} for name, value in metrics.items()}
    return {"metadata": {"benchmark_phase": phase, **times}, "metrics": values, **more}


def write_artifacts(folder, calls, reasons=(), counters=None):
    (folder / record.CALLS).write_text("".join(json.dumps(each) + "\n" for each in calls))
    summary = {
        "aiperf_version": "0.13",
        "input_config": {"phases": [{"concurrency": 3}]},
        "theoretical_prefix_cache_hit": {"sum": 9, "count": 10},
        "metadata": {"scenario": "agentx", "submission_valid": not reasons, "submission_invalid_reasons": [*reasons]},
    }
    (folder / record.SUMMARY).write_text(json.dumps(summary))
    (folder / "server_metrics_export.json").write_text(json.dumps({"metrics": counters or {}}))
    return folder


def counter(label, **totals):
    return {"series": [{"labels": {label: name}, "stats": {"total": total}} for name, total in totals.items()]}


def simulate(tmp_path, **settings):
    run = srtslurm.submit(RECIPE | {"benchmark": settings}, output=tmp_path / "run", local=True, simulate=True)
    assert run.wait(), run.status()
    return run, run.results().reset_index()


def test_the_published_figures_count_only_the_successful_calls_after_the_warm_up(tmp_path):
    calls = [call(1, 1, 9999, 2, "warmup"), call(100, 2, 1000, 100), call(101, 9, 3000, 100)]
    calls += [call(105, 1, 2000, 100), call(50, 90, 9999, 2, error={"type": "Timeout"})]
    figures = record.figures(record.aggregate(write_artifacts(tmp_path, calls)))
    assert (figures["completed"], figures["failed"], figures["duration"]) == (3, 1, 10)
    assert (figures["total_token_throughput"], figures["uncached_input_throughput"]) == (630, 150)
    # A token takes 10, 20 and 90 ms. The percentile comes first, and is then inverted.
    assert figures["p90_e2e_interactivity"] == pytest.approx(1 / 0.076)
    assert (figures["cache_hit_rate"], figures["theoretical_cache_hit_rate"]) == (0.75, 0.9)


@pytest.mark.parametrize(
    "counters",
    [
        {"vllm:prompt_tokens_by_source": counter("source", local_cache_hit=60, external_kv_transfer=30, compute=10)},
        {
            "sglang:cached_tokens": counter("cache_source", device=60, host=30),
            "sglang:prompt_tokens": counter("rank", first=50, second=50),
        },
    ],
)
def test_hits_are_told_apart_by_tier(tmp_path, counters):
    figures = record.figures(record.aggregate(write_artifacts(tmp_path, [call(1, 1, 8, 2)], counters=counters)))
    assert (figures["gpu_cache_hit_rate"], figures["host_cache_hit_rate"]) == (0.6, 0.3)


@pytest.mark.parametrize(
    ("failures", "reasons", "status"),
    [
        (1, ["unsafe_override"], "ok"),
        (2, [], "invalid"),
        (0, ["unsafe_override", "context_overflow_rate_exceeded"], "invalid"),
    ],
)
def test_the_clients_rules_decide_the_status_of_a_recipes_own_run(tmp_path, failures, reasons, status):
    calls = [call(10 + second, 1, 80, 20) for second in range(10)] + [{"error": {"code": 500}}] * failures
    (row,) = srtslurm.load_results(write_artifacts(tmp_path, calls, reasons)).reset_index().to_dict("records")
    assert (row["status"], row["concurrency"], row["p90_e2e_interactivity"]) == (status, 3, pytest.approx(20))


def test_only_local_traces_are_excused_for_overriding_the_rules(tmp_path):
    folder = write_artifacts(tmp_path, [call(1, 1, 8, 2)], ["unsafe_override"])
    assert not record.why_invalid(record.aggregate(folder))
    summary = json.loads((folder / record.SUMMARY).read_text())
    summary["metadata"]["dataset"] = {"name": "official"}
    (folder / record.SUMMARY).write_text(json.dumps(summary))
    assert "unsafe_override" in record.why_invalid(record.aggregate(folder))


def test_each_concurrency_gets_fresh_workers_within_one_job(tmp_path):
    run, frame = simulate(tmp_path, **SECTION)
    assert list(frame["concurrency"]) == [2, 4] and (frame["status"] == "ok").all() and frame["simulated"].all()
    assert list(frame["completed"]) == [8, 16] and not frame["workers_reused"].any()
    assert list(frame["tput_per_gpu"]) == pytest.approx(list(frame["total_token_throughput"] / 2))
    assert (frame["p90_e2e_interactivity"] > 0).all() and not frame["submission_valid"].any()
    origins = [json.loads(path.read_text())["origin"] for path in run.path.glob("points/*/measurements/*.json")]
    assert len({origin["job_id"] for origin in origins}) == 1
    assert sorted(origin["attempt"] for origin in origins) == [1, 2]


@pytest.mark.slow
def test_a_search_over_lanes_can_reuse_the_workers(tmp_path):
    limits = {"p90_e2e_interactivity": 0.01, "p90_ttft_ms": 60_000}
    run, frame = simulate(tmp_path, type="agentx", slo=limits, max_concurrency=8, workers="reuse")
    assert list(frame[frame["answer"]]["concurrency"]) == [8] and frame["workers_reused"].all()
    assert len(frame) > 1 and not list(run.path.glob("points/*/attempts/*"))


def test_reused_workers_are_emptied_before_each_measurement(job, server):
    job.values[tokens.PYTHON] = sys.executable  # it runs only on the host
    chunk = {"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
    server.answer = lambda *_: (200, f"data: {json.dumps(chunk)}\n\n")
    reset = (Call(f"{job.url}/flush", {}),)
    assert job.run(job.steps(SECTION | {"workers": "reuse"}, cache_reset=reset, simulated=True))[0] is None
    assert [index for index, (path, _) in enumerate(server.seen) if path == "/flush"] == [0, 9]
    assert [(each.concurrency, each.requests) for each in job.measured] == [(2, 8), (4, 16)]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"benchmark": SECTION | {"duration_s": 60}}, "under 900 s invalid"),
        ({"benchmark": SECTION | {"agentx_args": {"concurrency": 3}}}, "follows from concurrencies"),
        ({"benchmark": {"type": "agentx", "slo": {"p90_e2e_interactivty": 9}, "max_concurrency": 8}}, "did you mean"),
        ({"benchmark": {"type": "gsm8k"}, "evaluations": [SECTION]}, "served nothing else"),
    ],
)
def test_mistakes_are_found_before_the_queue(changes, said):
    with pytest.raises(Exception, match=said):
        srtslurm.plan(RECIPE | changes)


def test_segments_add_up_to_each_prompt_and_to_what_prompts_share(tmp_path):
    rng = random.Random(0)
    prompts = [[]]
    for number in range(200):
        base = rng.choice(prompts)
        prompts.append(base[: rng.randint(0, len(base))] + [1000 * number + n for n in range(rng.randint(0, 9))])
    calls = [{"type": "n", "t": t, "in": 4 * len(ids), "out": 1, "hash_ids": ids} for t, ids in enumerate(prompts)]
    folder = write_traces(tmp_path, [{"id": "t", "block_size": 4, "requests": calls}])
    (session,) = traces.read_corpus(traces.trace_files(folder)).sessions
    for prompt, each in zip(prompts, session.calls, strict=True):
        total = 0
        segment = each.segment
        while segment >= 0:
            total += session.tokens[segment]
            segment = session.parents[segment]
        assert total == 4 * len(prompt)
    assert sum(session.tokens) == 4 * len({block for prompt in prompts for block in prompt})


@pytest.mark.parametrize("room_for", [10, 400])
def test_the_cliff_comes_where_the_sessions_fill_the_cache(tmp_path, room_for):
    sessions = [growing_session(f"trace_{n}", first_blocks=1000, turns=40, growth=1) for n in range(4)]
    corpus = traces.read_corpus(traces.trace_files(write_traces(tmp_path, sessions)))
    schedule = cliff.Schedule(duration_s=3, warmup_calls=1)
    capacity = room_for * 1030 * 64
    assert cliff.find_cliff(corpus, schedule, capacity) == pytest.approx(room_for, rel=0.11)
    assert cliff.hit_rates(corpus, schedule, room_for // 2, capacity).predicted > 0.99
    assert cliff.hit_rates(corpus, schedule, room_for * 2, capacity).predicted < 0.05


def test_the_cliff_is_announced_before_the_queue_once_the_capacity_is_known(tmp_path):
    sessions = [growing_session(f"trace_{n}", first_blocks=1000, turns=40, growth=1) for n in range(4)]
    folder = write_traces(tmp_path / "traces", sessions)
    section = {"type": "agentx", "traces": str(folder), "concurrencies": [4, 16, 32], "duration_s": 3}
    sweep = srtslurm.plan(RECIPE | {"benchmark": section})
    assert cliff_warnings(sweep, tmp_path / "cache") == []

    memory.remember_deployment(Cache(tmp_path / "cache"), sweep.facts[0], memory.Experience(700_000, 0.01))
    (warning,) = cliff_warnings(sweep, tmp_path / "cache")
    assert "700,000 tokens at 11 lanes" in warning.message and "at 16, 32;" in warning.message

    stated = {"agg": {"gpus": 1, "args": {"max-total-tokens": 20 * 1040 * 64}}}
    (warning,) = cliff_warnings(srtslurm.plan(RECIPE | {"benchmark": section, "roles": stated}), tmp_path / "cache")
    assert "first tokens at 32;" in warning.message


def vllm_rank(url, component, **totals):
    labels = {"dynamo_component": component, "engine": "0"}
    return {name: {"endpoint_url": url, "labels": labels, "stats": {"total": total}} for name, total in totals.items()}


def test_the_record_has_the_servers_totals_and_each_ranks_share(tmp_path):
    ranks = [
        vllm_rank("http://b", "backend", prompt_tokens=30, prefix_cache_hits=3, prefix_cache_queries=30),
        vllm_rank("http://a", "prefill", prompt_tokens=70, prefix_cache_hits=35, prefix_cache_queries=70),
    ]
    counters = {f"vllm:{name}": {"series": [rank[name] for rank in ranks]} for name in ranks[0]}
    counters["vllm:kv_offload_bytes_gpu_to_cpu"] = counter("engine", one=800)
    counters["vllm:kv_offload_time_gpu_to_cpu"] = counter("engine", one=4)
    counters["dynamo_component_gpu_cache_usage_percent"] = {"series": [{"stats": {"max": 85}}]}
    servers = record.aggregate(write_artifacts(tmp_path, [call(1, 1, 8, 2)], counters=counters))["server_metrics"]
    assert (servers["adapter"], servers["metric_count"]) == ("dynamo-vllm", 6)
    assert (servers["cache"]["overall_cache_hit_rate"], servers["kv_cache"]["gpu_usage_pct"]) == (0.38, 0.85)
    assert servers["kv_offload"]["bandwidth_gpu_to_cpu_bytes_per_second"] == 200
    assert (servers["tokens"]["prompt_total"], servers["tokens"]["generation_total"]) == (100, 2)  # the client's
    shares = {rank["id"]: rank["prefix_cache_hit_rate"] for rank in servers["sources"]}
    assert shares == {"decode|http://b|engine=0": 0.1, "prefill|http://a|engine=0": 0.5}


MULTI = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [{"kv_connector": "X"}]}}


@pytest.mark.parametrize(
    ("engine", "args", "backend"),
    [
        ("sglang", {}, "none"),
        ("sglang", {"enable_hierarchical_cache": True}, "hicache"),
        ("vllm", {}, "none"),
        ("vllm", {"kv-offloading-size": 100}, "native"),
        ("vllm", {"kv-transfer-config": json.dumps(MULTI).replace("X", "MooncakeStoreConnector")}, "mooncake"),
        ("vllm", {"kv-transfer-config": json.dumps(MULTI).replace("X", "NixlConnector")}, "none"),
        ("trtllm", {"kv_cache_config": {"host_cache_size": 1 << 30}}, "native"),
    ],
)
def test_a_point_knows_what_offloads_its_kv(engine, args, backend):
    recipe = RECIPE | {"engine": engine, "roles": {"agg": {"gpus": 1, "args": args}}, "benchmark": SECTION}
    assert srtslurm.plan(recipe).facts[0].kv_offload == backend


def test_the_offload_backend_survives_an_export(tmp_path):
    edits = {"roles.agg.args.enable-hierarchical-cache": True, "benchmark": SECTION | {"concurrencies": [2]}}
    run = srtslurm.submit(RECIPE, output=tmp_path / "run", set=edits, local=True, simulate=True)
    assert run.wait()
    (exported,) = srtslurm.inferencex_records(run)
    assert (exported["kv_offloading"], exported["kv_offload_backend"]) == ("dram", {"name": "hicache"})
    (tmp_path / "agg.json").write_text(json.dumps(exported))
    assert list(srtslurm.load_results(tmp_path / "agg.json")["kv_offload"]) == ["hicache"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"t": 0.0', '"t": Infinity', "Infinity is neither a time nor a count"),
        ('"t": 0.0', '"t": null', "text or null where a number belongs"),
        ('"block_size"', '"blocks"', "it has no 'block_size'"),
        ("}", ",}", "not JSON \\(line 1"),
    ],
)
def test_a_faulty_trace_is_named_with_its_cause(tmp_path, old, new, cause):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(growing_session("a", 4, 3, 1)).replace(old, new, 1))
    with pytest.raises(srtslurm.UserError, match=f"trace.json: .*{cause}"):
        traces.read_corpus([path])
