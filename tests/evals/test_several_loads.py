"""Several loads in one point, end to end on the simulator."""

import itertools
import random

import pytest
import yaml

import srtslurm
from srtslurm.benchmarks import BENCHMARKS
from srtslurm.benchmarks.loads import load_facts

RECIPE = {
    "schema": 2,
    "name": "several",
    "model": {"path": "/models/small", "container": "org/engine:v1.2"},
    "resources": {"gpus_per_node": 8},
    "topology": "1a",
    "roles": {"agg": {"gpus": 1}},
    "simulation": {"speed": 10},
}
ROUTER = {"type": "router", "isl": 512, "osl": 32, "concurrencies": [16], "prefix_ratios": [0.9]}
FIXED = {"type": "sa-bench", "isl": 2048, "osl": 32, "concurrencies": [16]}
SECTIONS = [
    ROUTER,
    ROUTER | {"prefix_ratios": [0.5, 0.9]},
    FIXED,
    FIXED | {"random_range_ratio": 1},
    FIXED | {"custom_tokenizer": "own.Tokenizer"},
    {"type": "trace-replay", "trace_file": "/trace.jsonl", "concurrencies": 2},
    {"type": "gsm8k"},
    {"type": "verify"},
    {"type": "custom", "command": "true"},
]


def measure(cli, first, *later):
    (cli.cwd / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | {"benchmark": first, "evaluations": list(later)}))
    cli("submit", "recipe.yaml", "--local", "--simulate", "--wait", "--output", "run")
    return srtslurm.load_results(cli.cwd / "run").reset_index()


def describe(*sections):
    return load_facts([BENCHMARKS[section["type"]].model_validate(section) for section in sections])


def test_a_search_does_not_take_an_earlier_loads_result_for_its_probe(cli):
    search = {"type": "sa-bench", "isl": 8192, "osl": 32, "slo": {"median_ttft_ms": 80}, "max_concurrency": 16}
    frame = measure(cli, ROUTER, search)
    probes = frame[frame["benchmark"] == "sa-bench"]
    assert len(probes) > 0 and (probes["isl"] == 8192).all()
    assert probes["result_file"].dropna().str.contains("sa-bench_isl_8192").all() and probes["completed"].max() > 0
    assert list(frame[frame["benchmark"] == "router"]["status"]) == ["ok"]


@pytest.mark.slow
def test_loads_at_one_concurrency_each_have_a_row_with_their_own_type_and_lengths(cli):
    stand_in = {"type": "sglang-bench", "isl": 256, "osl": 16, "concurrencies": 16}
    frame = measure(cli, ROUTER, FIXED, stand_in, FIXED | {"isl": 1024}, FIXED)
    assert sorted(zip(frame["benchmark"], frame["isl"], frame["osl"], strict=True)) == [
        ("router", 512, 32),
        ("sa-bench", 1024, 32),
        ("sa-bench", 2048, 32),
        ("sa-bench", 2048, 32),
        ("sglang-bench", 256, 16),
    ]
    assert (frame["status"] == "ok").all() and frame["result_file"].is_unique


def test_a_loads_id_follows_from_its_content_alone():
    (alone,) = describe(FIXED)
    assert alone.settings["req_rate"] == "inf"  # as a number, it would make point.json invalid JSON
    moved = FIXED | {"concurrencies": [1, 2], "placement": {"node": "dedicated"}}
    assert describe(ROUTER, moved)[1].id == alone.id
    assert describe(FIXED | {"random_range_ratio": 0.5})[0].id != alone.id
    assert describe(ROUTER | {"prefix_ratios": [0.1, 0.9]})[1].id == describe(ROUTER)[0].id


def test_no_mix_of_loads_shares_an_id_a_name_a_file_or_a_folder(job):
    rng = random.Random(0)
    for _ in range(40):
        sections = rng.choices(SECTIONS, k=rng.randint(2, 6))
        loads = describe(*sections)
        steps = job.steps(*sections)
        clients = [step for step in steps if step.role == "benchmark"]
        assert [step.load for step in clients] == [load.id for load in loads]
        assert len({load.id for load in loads}) == len(loads) and len({step.name for step in steps}) == len(steps)
        files = [item for step in clients for item in step.files.items()]
        specs = [yaml.safe_load(text) for _, text in files]
        folders = {spec.get("to", spec)["output"] for spec in specs}
        assert len(dict(files)) == len(folders) == len(files)
        for earlier, later in itertools.combinations(clients, 2):
            assert earlier.name in later.after + later.go_after
        assert {name for step in steps for name in step.after} <= {"ready", *(step.name for step in steps)}
