"""Whatever is mixed in a sweep and whatever befalls it, each measurement is made once and filed as what it is."""

import json
import random
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml

import srtslurm
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import read_state
from tests.conftest import delete_live

RESULT = '{"max_concurrency": 3, "completed": 9, "output_throughput": 5, "total_token_throughput": 9, "duration": 1}'
BASE = {
    "schema": 2,
    "name": "mix",
    "model": {"path": "/models/small", "container": "org/engine:v1.2"},
    "resources": {"gpus_per_node": 8},
    "topology": "1a",
    "simulation": {"speed": 20, "load_time_s": 0},
}


def draw_load(draw, kind, isl):
    """A section, and the concurrency and prefix of each row that it owes. Every load has a length of its own."""
    concurrencies = sorted(draw.sample([2, 4], draw.randint(1, 2)))
    listed = {"isl": isl, "osl": 64, "concurrencies": concurrencies}
    if kind == "listed":
        return {"type": "sa-bench", **listed}, [(each, 0) for each in concurrencies]
    if kind == "router":
        owed = [(each, ratio) for each in concurrencies for ratio in (0.25, 0.5)]
        return {"type": "router", **listed, "prefix_ratios": [0.25, 0.5]}, owed
    if kind == "external":
        return {"type": "sglang-bench", **listed}, [(each, 0) for each in concurrencies]
    if kind == "search":
        return {"type": "sa-bench", "isl": isl, "osl": 64, "slo": {"median_ttft_ms": 9e4}, "max_concurrency": 4}, None
    command = f"echo '{RESULT}' > \"$SRT_LOG_DIR/results_concurrency_3_{isl}.json\""
    return {"type": "custom", "isl": isl, "osl": 64, "command": command}, [(3, 0)]


def draw_sweep(draw):
    """The file, and what each of its loads owes by its point and input length."""
    document, owed = {"base": BASE}, {}
    lengths = iter(range(512, 9000, 128))
    for group in "ab":
        sections = []
        for kind in draw.sample(["listed", "router", "external", "search", "command"], 2):
            isl = next(lengths)
            section, owed[group, isl] = draw_load(draw, kind, isl)
            sections.append(section)
        if draw.random() < 0.5:
            sections.insert(1, {"type": "gsm8k"})
        point = {"benchmark": sections[0], "evaluations": sections[1:]}
        point["roles"] = {"agg": {"args": {"tensor-parallel-size": draw.choice([1, 2])}}}
        name = draw.choice(["gsm8k", "sglang-bench", "monitor"])
        point["services"] = [{"name": name, "type": "generic", "command": ["sleep", "600"]}]
        if draw.random() < 0.6:
            point["simulation"] = {"faults": {"agg": f"crash:{draw.randint(3, 25)}"}}
        document[f"override_{group}"] = point
    return document, owed


def rows_of(run):
    return srtslurm.load_results(run).reset_index().to_dict("records")


def check_rows(rows, document, owed):
    for (group, isl), expected in owed.items():
        own = [row for row in rows if (row["group"], row["isl"]) == (group, isl)]
        assert own, (group, isl)
        found = Counter((row["concurrency"], row["prefix_ratio"] or 0) for row in own if row["benchmark"] != "custom")
        assert max(found.values(), default=len(own)) == 1
        assert not expected or own[0]["benchmark"] == "custom" or set(found) == set(expected)
    assert {(row["group"], row["isl"]) for row in rows} == set(owed)
    for row in rows:
        if row["status"] == "ok":
            check_source(row, document[f"override_{row['group']}"])


def check_source(row, point):
    """The client's own file says what it sent, to how many GPUs and when."""
    path = Path(row["result_file"])
    assert PointDir(Path(row["path"])).logs in path.parents
    assert row["total_gpus"] == point["roles"]["agg"]["args"]["tensor-parallel-size"]
    if row["benchmark"] == "custom":
        assert path.name == f"results_concurrency_3_{row['isl']}.json"
        return
    sent = json.loads(path.read_text())
    assert (sent["isl"] * 8, sent["max_concurrency"]) == (row["isl"], row["concurrency"])
    assert sent["prefix_ratio"] == row["prefix_ratio"] and f"_gpus_{row['total_gpus']}" in path.name
    folder = PointDir(Path(row["path"]))
    attempts = map(read_state, [*folder.earlier_attempts(), folder])
    assert any(each.started < sent["start_time"] < each.ended for each in attempts)


def finished(rows):
    return {row["result_file"]: Path(row["result_file"]).stat().st_mtime_ns for row in rows if row["status"] == "ok"}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.filterwarnings("ignore::srtslurm.results.ResultsWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))])
def test_each_measurement_is_made_once_and_has_one_row(cli, tmp_path, seed):
    draw, run = random.Random(seed), tmp_path / "run"
    document, owed = draw_sweep(draw)
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(document))
    pack = ["--pack"] if seed % 2 == 0 else []
    with cli.start("submit", "mix.yaml", "--local", "--simulate", "--output", run, *pack) as submitting:
        if seed % 3 == 1:
            wait_for(lambda: list(run.glob("points/*/measurements/*.json")))
            submitting.terminate()
        submitting.communicate(timeout=200)

    rows = rows_of(run)
    check_rows(rows, document, owed)
    done = finished(rows)
    if victims := sorted(name for name in done if "_gpus_" in name):
        victim = draw.choice(victims)
        Path(victim).unlink()
        del done[victim]
        check_rows(rows_of(run), document, owed)

    for _ in range(3):  # each point's fault fires once
        status = cli("resume", run, "--wait", status=None).returncode
        rows = rows_of(run)
        check_rows(rows, document, owed)
        assert done.items() <= finished(rows).items()
        done = finished(rows)
        if status == 0:
            break
    assert {row["status"] for row in rows} == {"ok"}
    evaluated = {group for group in "ab" if {"type": "gsm8k"} in document[f"override_{group}"]["evaluations"]}
    assert {row["group"] for row in rows if row.get("accuracy_provider") == "lm-eval"} == evaluated


def test_a_deleted_runs_job_files_nothing_under_the_run_that_replaces_it(cli, tmp_path):
    run = tmp_path / "run"
    recipe = {**BASE, "benchmark": {"type": "sa-bench", "isl": 512, "osl": 64, "concurrencies": [2]}}
    (tmp_path / "one.yaml").write_text(yaml.safe_dump(recipe))
    submit = ("submit", "one.yaml", "--local", "--simulate", "--output", run)
    with cli.start(*submit, "--set", "simulation.load_time_s=3") as first:
        wait_for(lambda: list(run.glob("points/*/logs/agg-0.log")))
        first.kill()  # its supervisor lives on, as a job outlives its terminal
    delete_live(run)
    cli(*submit, "--set", "simulation.load_time_s=4", "--set", "roles.agg.args.max-running-requests=1")
    (row,) = rows_of(run)
    state = read_state(PointDir(Path(row["path"])))
    assert row["status"] == "ok" and row["start_time"] > state.steps["agg-0"].ready > state.started + 4
    assert row["job_id"] == state.job_id and not PointDir(Path(row["path"])).earlier_attempts()
