"""The decisions that need no job."""

import asyncio
import contextlib
import json
import random

import pytest

from srtslurm.rundir import records, steps
from srtslurm.rundir.state import ImageFacts
from srtslurm.runtime import agent, images, launchers, metrics, ports, probes

NICS = {"lo": "127.0.0.1", "usb0": "169.254.3.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5"}


@pytest.mark.parametrize(
    ("wanted", "named", "routed", "chosen"),
    [
        ("ib0", ["10.0.0.5"], [], "ib0"),
        ("", ["10.1.0.5"], ["eth0"], "ib0"),
        ("", ["127.0.0.1"], ["usb0", "eth0"], "eth0"),
    ],
)
def test_the_address_is_the_configured_named_or_routed_one(wanted, named, routed, chosen):
    assert agent.choose_address(wanted, NICS, named, routed) == (chosen, NICS[chosen])


@pytest.mark.parametrize("wanted", ["usb0", "ib9", ""])
def test_an_address_is_never_link_local_nor_guessed(wanted):
    with pytest.raises(LookupError, match=r"eth0 \(10.0.0.5\)"):
        agent.choose_address(wanted, NICS, ["169.254.3.1"], [])


def test_only_large_holders_of_our_gpus_count(monkeypatch):
    holders = [["GPU-a", "1", "30"], ["GPU-a", "2", "9000"], ["GPU-b", "3", "9000"], ["GPU-a", "4", "[N/A]"]]
    monkeypatch.setattr(agent, "nvidia", lambda query: holders if "apps" in query else [["0", "GPU-a"], ["1", "GPU-b"]])
    assert agent.gpu_holders(["0"]) == ["process 2 holds 9000 MiB of GPU 0"]


def test_local_jobs_get_ranges_of_their_own_that_keep_near_ports_near():
    draw = random.Random(1)
    planned = sorted({2379, 2380, 8000, *draw.sample(range(25000, 25200), 30)})
    with contextlib.ExitStack() as leases:
        maps = [asyncio.run(ports.relocate(planned, leases)) for _ in range(3)]
    assert len({port for moved in maps for port in moved.values()}) == 3 * len(planned)
    for moved in maps:
        assert moved[2380] == moved[2379] + 1
        assert len({moved[port] - port for port in planned if port >= 25000}) == 1


def test_samples_are_matched_from_the_start_of_their_line():
    page = 'a{x="} 9"} 1e1\n# a 5\nba 7\na{y="1"} NaN\na_total{k="v"} 4 1700000000\na 2'
    scrape = steps.Scrape("", {"a": r"a\b", "v": r'a_total\{.*k="v"', "either": "^ba|a_total"}, {"mean": r"a\b"})
    assert metrics.extract(page, scrape) == {"a": 12, "v": 4, "either": 11, "mean": 6}


def test_a_half_hour_of_waiting_asks_a_server_about_once_a_second():
    assert probes.pause_s(1800, answered=True) == 1
    assert probes.pause_s(1800, answered=False) == 0.1 > probes.pause_s(1, answered=True)


@pytest.mark.parametrize(
    ("reason", "status"),
    [("", "cancelled"), (" DUE TO TIME LIMIT", "timeout"), (" DUE TO PREEMPTION", "preempted")],
)
def test_slurms_reason_for_ending_a_job(reason, status):
    assert (
        launchers.slurm_ending(f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00{reason} ***")
        == status
    )


def test_an_image_is_held_against_the_recipes_by_name_or_digest():
    ran = {"nvcr.io#a/b:1": ImageFacts("sha256:ab")}
    assert not images.mismatches({"image": "nvcr.io/a/b:1"}, ran, {})
    assert not images.mismatches({"image": "nvcr.io/a/b@sha256:ab"}, ran, {})
    assert images.mismatches({"image": "nvcr.io/a/b:2"}, ran, {})
    assert not images.mismatches({"image": "nvcr.io/a/b:2"}, {"/images/b.sqsh": ImageFacts()}, {})


def test_a_job_survives_json():
    step = steps.Step(
        "a",
        "agg",
        ("x",),
        (0,),
        container=steps.Container("i", ("a:b",)),
        probes=(steps.Probe("count", "u", where={"k": [1]}),),
        scrape=steps.Scrape("u"),
        reset=(steps.Call("u", {"a": [1]}),),
    )
    job = steps.Job("j", (steps.Plan("p", (step,), "u", teardown=(step,)),), (1, 2))
    assert records.decode(steps.Job, json.loads(records.encode(job))) == job
