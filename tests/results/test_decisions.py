"""Frontiers, limits, exports and advice."""

import csv
import io
import json
import random

import pandas as pd
import pytest

from srtslurm import best_under_slo, inferencex_records, load_requests, load_results, pareto
from srtslurm.errors import UserError
from tests.results.builders import Run, sample, write


def test_the_frontier_is_what_nothing_beats(run):
    rng = random.Random(1)
    for index in range(30):
        run.point(index, rng.sample(range(1, 400), 3), speed=rng.choice([0.5, 1, 2]), decodes=rng.randint(1, 6))
    frame = load_results(run)
    places = set(zip(frame["interactivity"], frame["tput_per_gpu"], strict=True))
    unbeaten = [a for a in places if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in places)]
    frontier = pareto(frame)
    assert list(zip(frontier["interactivity"], frontier["tput_per_gpu"], strict=True)) == sorted(unbeaten)


def test_invalid_and_simulated_rows_displace_no_real_one(run, tmp_path):
    run.point(0)
    run.point(1, speed=9, profiled=True)
    run.measure(run.point(2, planned=[4]), 4, speed=9, status="failed_requests")
    simulated = Run(tmp_path / "simulated", simulated=True)
    simulated.point(3, speed=9)
    frame = load_results(run, simulated)
    for chosen in (pareto(frame), best_under_slo(frame, median_tpot_ms=50)):
        assert set(zip(chosen.index.get_level_values("zip_index"), chosen["simulated"], strict=True)) == {
            (0, False),
            (3, True),
        }
    assert [record.get("simulated", False) for record in inferencex_records(frame)] == [False, False, True, True]


def test_limits_are_ceilings_on_latency_and_floors_on_speed(run):
    run.point(planned=[7, 70, 700])
    assert best_under_slo(run, median_tpot_ms=20).index[0][2] == 70
    assert best_under_slo(run, median_tpot_ms=20, interactivity=51).index[0][2] == 7
    assert best_under_slo(run, p99_ttft_ms=1).empty
    with pytest.raises(UserError, match="did you mean p99_ttft_ms"):
        best_under_slo(run, p99_ttft=1)


def test_exports_hold_the_same_rows_and_formulas_stay_text(run, invoke, tmp_path):
    run.point(0, name="=HYPERLINK(1)", settings={"@key": "+cmd", "offset": -1})
    run.point(1, status="pending")
    rows = json.loads(invoke("results", run, "--format", "json").stdout)
    assert [(row["zip_index"], row["concurrency"], row["status"]) for row in rows[1:3]] == [
        (0, 8, "ok"),
        (1, 4, "pending"),
    ]
    assert rows[0]["name"] == "=HYPERLINK(1)" and rows[2]["tput_per_gpu"] is None
    lines = list(csv.DictReader(io.StringIO(invoke("results", run, "--format", "csv").stdout)))
    assert [lines[0][key] for key in ("name", "'@key", "offset")] == ["'=HYPERLINK(1)", "'+cmd", "-1"]
    assert float(lines[0]["tput_per_gpu"]) == rows[0]["tput_per_gpu"]
    invoke("results", run, "--format", "parquet", "--output", tmp_path / "rows.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "rows.parquet"), load_results(run).reset_index(), check_dtype=False
    )
    result = invoke("results", run, "--format", "inferencex")
    assert len(json.loads(result.stdout)) == 2 and "left out 2 rows" in result.stderr


def test_a_disaggregated_record_reads_back(run, tmp_path):
    run.point(planned=[4])
    [record] = inferencex_records(run)
    expected = {"disagg": True, "framework": "dynamo-sglang", "num_prefill_gpu": 4, "num_decode_gpu": 8}
    assert record.items() >= (expected | {"decode_num_workers": 2, "decode_tp": 4, "decode_ep": 4}).items()
    assert inferencex_records(write(tmp_path / "agg_x.json", record)) == [pytest.approx(record)]


def test_requests_come_under_the_same_index(run):
    run.measure_requests(run.point(), 8, pd.Series([10.0] * 80).to_numpy())
    requests = load_requests(load_results(run).query("concurrency == 8"))
    assert set(requests.index) == {("lowlat", 0, 8)} and requests["output_tokens"].sum() == 80_000


@pytest.mark.parametrize(
    ("busy", "waiting", "running", "queued", "bottleneck", "topology"),
    [
        (1.0, 200, 12, 0, "prefill", {"2p4d", "1p2d"}),
        (0.3, 0, 64, 60, "decode", {"1p7d", "1p8d"}),
        (0.95, 5, 60, 0, "prefill", {None}),
        (0.2, 0, 5, 0, "neither", {None}),
    ],
)
def test_advice_follows_the_roles_load(run, invoke, busy, waiting, running, queued, bottleneck, topology):
    users = waiting + 4 * (running + queued)
    point = run.point(planned=[users], decodes=4)
    run.measure(point, users, request_throughput=running, mean_e2el_ms=4200, mean_ttft_ms=200)
    sample(point, users, "prefill_0", lambda s: {"busy_seconds_total": busy * s, "queued_requests": waiting})
    for worker in range(4):
        sample(point, users, f"decode_{worker}", lambda _: {"running_requests": running, "queued_requests": queued})
    [row] = json.loads(invoke("results", run, "--format", "json").stdout)
    assert row["bottleneck"] == bottleneck and row["next_topology"] in topology
    assert f"prefill {busy:.0%} busy with {waiting} queued" in " ".join(invoke("results", run).stdout.split())
