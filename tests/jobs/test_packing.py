import dataclasses
import random

import pytest

from srtslurm.jobs import packing
from tests.jobs.builders import point


def names(points, pack=True):
    return [[each.facts.name for each in job] for job in packing.group(points, pack)]


def timed(name, worker, **more):
    return point(name, worker=worker, load_s=900, measure_s=300, limit_s=3600, **more)


def test_points_of_one_deployment_run_back_to_back_and_save_its_loads():
    points = [timed("a1", "a"), timed("b1", "b"), timed("a2", "a"), timed("big", "a", nodes=(2,))]
    assert names(points) == [["a1", "a2", "b1"], ["big"]]
    assert packing.saved_gpu_hours(packing.group(points, True)) == pytest.approx(4 * 900 / 3600)
    assert names(points, pack=False) == [["a1"], ["b1"], ["a2"], ["big"]]


def test_other_directives_secrets_and_held_deployments_stay_apart():
    held = timed("held", "a")
    held = dataclasses.replace(held, plan=dataclasses.replace(held.plan, hold=True))
    points = [timed("a", "a"), timed("b", "a", directives={"account": "x"}), timed("c", "a", secrets={"k": "v"}), held]
    assert names(points) == [["a"], ["b"], ["c"], ["held"]]


def test_a_full_job_is_cut_between_deployments(command):
    command("scontrol", "echo PartitionName=short MaxTime=00:30:00; echo PartitionName=b Default=YES MaxTime=01:40:00")
    points = [timed(f"{worker}{index}", worker) for worker in "ab" for index in range(3)]
    assert names(points) == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
    assert packing.time_limit_s(points[:3]) == 6000


@pytest.mark.parametrize("seed", range(20))
def test_every_point_runs_once_on_no_spare_node_and_within_the_limit(command, seed):
    command("scontrol", "echo PartitionName=b Default=YES MaxTime=0-02:00:00")
    rng = random.Random(seed)
    points = [timed(f"p{index}", rng.choice("abc"), nodes=(rng.randint(1, 3),)) for index in range(30)]
    jobs = packing.group(points, True)
    assert sorted(each.facts.name for job in jobs for each in job) == sorted(each.facts.name for each in points)
    for job in jobs:
        assert len({each.allocation.nodes for each in job}) == 1
        loads = len({each.plan.steps[1].env["KIND"] for each in job})
        assert packing.MARGIN * (900 * loads + 300 * len(job)) <= packing.time_limit_s(job) <= 7200


def test_no_saving_is_promised_for_workers_that_the_supervisor_must_restart():
    points = [timed(name, "<<dir:logs>>") for name in "ab"]
    assert packing.saved_gpu_hours(packing.group(points, True)) == 0
