"""Runs that grow, settings that differ between runs, and choosing a winner."""

import json

import pytest

from srtslurm import load_costs, load_metrics, load_results
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Batch, Listing
from srtslurm.rundir.points import read_facts
from srtslurm.rundir.runs import append_batch
from tests.results.builders import close_search, evaluations, make_load, sample, score, started

FLAG = "decode.max-running-requests"


def entry(index, *parts, settings=None):
    """A point of the newest sweep. Each part is a point, and the concurrencies that are taken from it."""
    measurements = {}
    for point, concurrencies in parts:
        planned = [each for each in read_facts(point).planned() if each.concurrency in concurrencies]
        measurements |= {each.id: point.path.name for each in planned}
    return Listing(f"sweep_lowlat_{index}", "sweep.yaml", "lowlat", index, settings or {}, measurements)


def extend(run, added, listing, **fields):
    names = [point.path.name for point in added]
    run.names = [name for name in run.names if name not in names]
    run.save()
    assert append_batch(RunDir(run.path), Batch({name: [name] for name in names}, 2, listing=listing, **fields))


@pytest.fixture
def grown(run):
    """A topology was inserted first, 1p2d traded concurrency 4 for 16, and 1p3d had its flag changed."""
    run.save(tags=["monday"])
    kept = run.point(0, deployment={FLAG: 64})
    run.point(1, decodes=3, deployment={FLAG: 64})
    inserted = run.point(0, decodes=1, deployment={FLAG: 64}, batch=2)
    more = run.point(1, [16], deployment={FLAG: 64}, batch=2)
    changed = run.point(2, decodes=3, deployment={FLAG: 32}, batch=2, speed=2)
    listing = [entry(0, (inserted, (4, 8))), entry(1, (kept, (8,)), (more, (16,))), entry(2, (changed, (4, 8)))]
    extend(run, [inserted, more, changed], listing, tags=["tuesday", "retry"])
    return run


def test_the_frame_follows_the_newest_sweep(grown):
    frame = load_results(grown).reset_index()
    assert frame[["zip_index", "concurrency", "topology", FLAG, "batch", "tags"]].to_numpy().tolist() == [
        [0, 4, "1p1d", 64, 2, "tuesday,retry"],
        [0, 8, "1p1d", 64, 2, "tuesday,retry"],
        [1, 8, "1p2d", 64, 1, "monday"],
        [1, 16, "1p2d", 64, 2, "tuesday,retry"],
        [2, 4, "1p3d", 32, 2, "tuesday,retry"],
        [2, 8, "1p3d", 32, 2, "tuesday,retry"],
    ]
    assert list(frame["name"][2:4]) == ["sweep_lowlat_1"] * 2 and not frame["replaced"].any()


def test_replaced_measurements_load_on_request(grown, invoke):
    frame = load_results(grown, replaced=True).reset_index().query("replaced")
    assert frame[["topology", "concurrency", FLAG]].to_numpy().tolist() == [
        ["1p2d", 4, 64],
        ["1p3d", 4, 64],
        ["1p3d", 8, 64],
    ]
    assert invoke("results", grown, "--replaced").stdout.count("ok, replaced") == 3
    assert len(load_results(grown.path / "points/point_1")) == 2


def test_a_jobs_link_beside_its_run_brings_back_nothing_that_was_replaced(grown):
    (grown.path.parent / "77").symlink_to(grown.path / "points/point_1")
    assert len(load_results(grown.path.parent)) == 6


def test_a_score_that_a_later_point_took_reaches_all_rows_of_its_entry(run):
    first = run.point(0)
    later = run.point(0, [16], evaluations=evaluations("verify"), batch=2)
    score(later, 1, 0, error="it answers wrongly")
    extend(run, [later], [entry(0, (first, (4, 8)), (later, (16, None)))])
    assert list(load_results(run)["caveat"]) == ["accuracy check failed"] * 3


def test_a_search_keeps_its_probes_and_a_dropped_failure_is_forgotten(run, invoke):
    search = run.point(0, planned=[])
    for concurrency in (8, 16):
        run.measure(search, concurrency, slo_met=concurrency == 8)
    close_search(search)
    crashed = run.point(1, measured=[4], status="failed")
    extend(run, [], [entry(0, (crashed, (4,))), entry(1, (search, (None,)))])
    assert list(load_results(run).index) == [("lowlat", 0, 4), ("lowlat", 1, 8), ("lowlat", 1, 16)]
    assert "Failures" not in invoke("results", run).stdout


def test_every_setting_that_differs_between_runs_has_a_column(run, other):
    shared = {"engine.type": "sglang", "decode.page-size": 64}
    run.point(0, [4], deployment=shared | {FLAG: 64}, settings={FLAG: 64}, load={"settings": {"num_warmup_mult": 2}})
    changed = {"decode.max_running_requests": 32, "decode.enable-x": True}
    other.point(0, [4], deployment=shared | changed, load={"settings": {"num_warmup_mult": 1}})
    frame = load_results(run, other)
    assert frame.attrs["settings"] == [FLAG, "decode.enable-x", "num_warmup_mult"]
    assert list(frame[FLAG]) == [64, 32] and list(frame["decode.enable-x"].fillna(False)) == [False, True]
    assert list(frame["num_warmup_mult"]) == [2, 1] and frame.attrs["shared_settings"] == shared


def test_the_winners_come_with_their_recipes(run, other, invoke):
    run.point(0, [7, 70], decodes=1)
    run.point(1, [7, 70], speed=0.5)
    fast = other.point(0, [7], decodes=8, speed=2)
    rows = json.loads(invoke("results", run, other, "--pareto", "--format", "json").stdout)
    assert [(row["topology"], row["concurrency"]) for row in rows] == [("1p1d", 70), ("1p1d", 7), ("1p8d", 7)]
    text = invoke("results", run, other, "--best", "interactivity=100", "--best", "p99_ttft_ms=2000").stdout
    assert "within interactivity >= 100, p99_ttft_ms <= 2000" in text
    assert f"lowlat[0]: {fast.recipe}" in text and "1p1d" not in text
    assert "no valid measurement is within" in invoke("results", run, "--best", "p99_ttft_ms=1", status=1).stderr
    invoke("results", run, "--best", "p99_ttft_ms=2,000", status=2)


@pytest.mark.parametrize(
    ("probes", "outcome", "advice"),
    [
        ((8, 16, 32), "concurrency 16 is the highest that keeps within p99_ttft_ms <= 2000", "the search's limits"),
        ((8, 16), "concurrency 16, the highest that it was allowed to try", "raise the search's max_concurrency"),
        ((32,), "no concurrency keeps within p99_ttft_ms <= 2000", "the search's limits"),
    ],
)
def test_a_search_is_reported_by_its_limit_and_its_answer(run, invoke, probes, outcome, advice):
    point = run.point(planned=[], load={"settings": {"slo.p99_ttft_ms": 2000.0}})
    for concurrency in probes:
        run.measure(point, concurrency, slo_met=concurrency <= 16)
        sample(point, concurrency, "prefill_0", lambda second: {"busy_seconds_total": second / 10})
    close_search(point)
    text = " ".join(invoke("results", run).stdout.split())
    assert outcome in text and advice in text and "raise the concurrency" not in text
    assert ("at 16: prefill" in text) == (16 in probes)


@pytest.mark.parametrize(("status", "ended"), [("running", None), ("cancelled", started(8) + 22)])
def test_the_samples_of_an_unfinished_measurement_load(run, status, ended):
    timeline = [{"phase": "measure", "start": started(each), "concurrency": each} for each in (4, 8)]
    state = {"timeline": timeline, "ended": ended, "started": started(3)}
    later = make_load("router", [8], evaluation=True)
    point = run.point(measured=[4], status=status, state=state, evaluations=[later])
    sample(point, 4, "decode_0", lambda _: {"kv_usage": 0.2})
    sample(point, 8, "decode_0", lambda _: {"kv_usage": 0.9}, seconds=range(0, 25, 5))
    samples = load_metrics(run).xs(8, level="concurrency")
    assert list(samples["elapsed_s"]) == [0, 5, 10, 15, 20] and set(samples["kv_usage"]) == {0.9}
    assert set(zip(samples["benchmark"], samples["status"], strict=True)) == {("sa-bench", status)}


def test_the_cost_of_a_grown_run_counts_what_was_replaced(grown, invoke):
    assert load_costs(grown)["gpu_hours"].sum() == 8 + 10 + 6 + 8 + 10
    assert len(load_costs(load_results(grown))) == 4 and len(load_costs(load_results(grown, replaced=True), True)) == 5
    assert "sweep_lowlat_1 (replaced)" in invoke("results", grown).stdout
