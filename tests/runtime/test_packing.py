"""Several points in one job."""

from dataclasses import replace

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.points import read_state
from srtslurm.rundir.steps import Call, Plan, Step
from srtslurm.runtime.packing import handed_on


def deployment(rig, name, decode="same", flush=200, end="true"):
    tally = f"{tokens.POINT}/../tally"
    setup = rig.shell("setup", 'echo setup >> "$1"; test ! -e "$2"; touch "$2"', tally, f"{tokens.SCRATCH}/state")
    setup = replace(setup, role="setup", argv=(*setup.argv[:1], "-e", *setup.argv[1:]))
    reset = (Call(rig.url(9000, "/flush"), {}),)
    return rig.plan(
        setup,
        rig.server("prefill", 9000, answers={"/flush": (flush, "")}, after=("setup",), reset=reset),
        rig.server("decode", 9001, env={"SETTING": decode}, after=("setup",)),
        rig.server("router", 8000, after=("prefill", "decode")),
        rig.shell("check", f'echo check >> "$1"; {end}', tally, after=("router",)),
        name=name,
        teardown=(rig.shell("teardown", 'echo teardown >> "$1"', tally),),
    )


def tally(rig):
    return (rig.run.path / "points/tally").read_text().split()


def started(rig, point):
    return [name for name in ("prefill", "decode", "router") if rig.pids(name, point)]


def test_only_what_changed_restarts(rig):
    state = rig(deployment(rig, "a"), deployment(rig, "b"), deployment(rig, "p", decode="other"))
    assert [started(rig, point) for point in "abp"] == [["prefill", "decode", "router"], [], ["decode", "router"]]
    assert tally(rig) == ["setup", "check", "check", "check", "teardown"]
    assert sum(rig.log("prefill", point).count("POST /flush") for point in "abp") == 2
    assert "stopped politely" in rig.log("prefill", "p")
    assert state["packed_with"] == ["a", "b"] and state["steps"]["prefill"]["kept"]


@pytest.mark.parametrize(("trouble", "status"), [({"end": "false"}, "failed"), ({"flush": 500}, "ok")])
def test_after_a_failure_or_a_failed_reset_all_starts_afresh(local, trouble, status):
    local(deployment(local, "a", **trouble), deployment(local, "p", flush=trouble.get("flush", 200)))
    assert read_state(local.run.point("a")).status == status
    assert started(local, "p") == ["prefill", "decode", "router"]
    assert tally(local) == ["setup", "check", "teardown"] * 2


def test_a_worker_is_kept_whole_or_not_at_all():
    lead, follow = (Step(name, "decode", ("x",), (0,), worker=0) for name in ("lead", "follow"))
    other = Step("other", "decode", ("x",), (0,), worker=1)
    before, after = Plan("a", (lead, follow, other), ""), Plan("b", (lead, replace(follow, argv=("y",)), other), "")
    assert handed_on(before, after, {"lead", "follow", "other"}) == {"other"}
    assert handed_on(before, before, {"lead", "other"}) == {"other"}


@pytest.mark.parametrize("word", [f"--trace={tokens.LOGS}/a", "/logs/a", tokens.POINT])
def test_a_service_that_writes_into_its_points_folder_is_not_kept(word):
    plan = Plan("a", (Step("worker", "agg", ("x", word), (0,)),), "")
    assert handed_on(plan, plan, {"worker"}) == set()
