"""A measurement's record says whose it is, and a supervisor writes only to the run that started it."""

import json

import pytest

from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.points import read_point, read_state
from tests.conftest import delete_live


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_two_loads_at_one_concurrency_are_both_measured(local):
    first = local.benchmark(16, go_after=("worker",), name="first")
    second = local.benchmark(16, go_after=("first",), name="second")
    local(local.server("worker", 9000), first, second)
    found = {each.load_id: each for each in read_point(local.point).measurements.values()}
    assert {load: list(each.results) for load, each in found.items()} == {
        "first": ["first/results_concurrency_16.json"],
        "second": ["second/results_concurrency_16.json"],
    }
    assert vars(found["first"].origin) == {"run": "r", "submission": 0, "job_id": local.job_id, "attempt": 1}


@pytest.mark.parametrize("damage", ["delete", "empty", "replace", "empty its record"])
def test_only_a_damaged_measurement_is_made_again(local, damage):
    steps = (
        local.server("worker", 9000),
        local.benchmark(1, go_after=("worker",), name="first"),
        local.benchmark(2, 3, go_after=("first",), name="second"),
    )
    local(*steps)
    result = local.point.logs / "second/results_concurrency_2.json"
    if damage == "delete":
        result.unlink()
    elif damage == "empty its record":
        local.point.measurement(local.measurements()[2].id).write_text("")
    else:
        result.write_text("" if damage == "empty" else result.read_text().replace("2", "7"))
    assert [each.concurrency for each in read_point(local.point).missing()] == [2]
    state = local(*steps)
    assert {key: each.origin.attempt for key, each in local.measurements().items()} == {1: 1, 2: 2, 3: 1}
    assert "first" not in state["steps"] and read_point(local.point).outcome() == "ok"


def test_a_search_goes_on_from_its_probes_and_is_closed_at_its_end(local):
    steps = (local.server("worker", 9000), local.benchmark(8, 4, go_after=("worker",), kind=LoadKind.SEARCH))
    hold = local.hold(4)
    local.start(*steps)
    local.until_measuring(4)
    local.kill("worker")
    local.finish("failed")
    assert local.statuses() == {8: "ok"} and read_point(local.point).outcome() is None
    hold.unlink()
    local(*steps)
    found = local.measurements()
    assert set(found[None].probes) == {found[8].id, found[4].id} and found[8].origin.attempt == 1
    (local.point.logs / "benchmark/results_concurrency_8.json").unlink()
    assert read_point(local.point).outcome() is None


def test_a_users_command_has_what_it_wrote_and_nothing_else(local):
    ours = local.benchmark(1, go_after=("worker",))
    local(local.server("worker", 9000), ours, local.benchmark(1, 2, go_after=("benchmark",), name="own", silent=True))
    assert list(local.measurements()[None].results) == [f"own/results_concurrency_{each}.json" for each in (1, 2)]


def test_a_client_that_ends_well_without_measuring_fails_the_point(local):
    client = local.benchmark(1, go_after=())
    state = local(local.shell("benchmark", "true", role="benchmark", load=client.load, reports=True), status="failed")
    assert state["failure"]["error"] == "standin at concurrency 1 was not measured"


def measuring(rig):
    rig.hold(2)
    rig.start(rig.server("worker", 9000), rig.benchmark(1, 2, go_after=("worker",)))
    rig.until_measuring(2)


def test_a_job_writes_nothing_into_a_run_that_took_its_place(rig):
    measuring(rig)
    delete_live(rig.run.path)
    (rig.point.logs / "benchmark").mkdir(parents=True)
    rig.run.job("j").path.mkdir(parents=True)
    rig.until(lambda: not rig.processes())
    # Its client may yet have saved a result, but without a record that is nobody's measurement.
    assert not [name for name in files_in(rig.run.path) if "/logs/benchmark/" not in name]


def test_a_run_that_is_moved_ends_with_the_cause(rig, tmp_path):
    measuring(rig)
    moved = RunDir(rig.run.path.rename(tmp_path / "moved"))
    rig.until(lambda: not rig.processes())
    assert not rig.run.path.exists()
    state = read_state(moved.point("p"))
    assert state.status == "failed" and f"was moved to {moved.path}" in state.failure.error
    assert [each.concurrency for each in read_point(moved.point("p")).missing()] == [2]


def test_a_damaged_state_costs_no_measurement(local):
    steps = (local.server("worker", 9000), local.benchmark(1, go_after=("worker",)))
    local(*steps)
    local.point.state.write_text(json.dumps({**local.state, "added later": 1}))
    assert not read_point(local.point).damaged
    local.point.state.write_text("")
    point = read_point(local.point)
    assert point.outcome() == "ok" and [error.path for error in point.damaged] == [local.point.state]
