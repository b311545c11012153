"""A measurement is ok only if the servers' own counters agree that it was ours alone."""

import json
import random

import pytest

from srtslurm.rundir.control import Measured
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Audit, Scrape
from srtslurm.runtime.audit import Auditor
from srtslurm.runtime.metrics import Page


@pytest.mark.parametrize(
    ("after", "error"),
    [
        ("served 15\nhits 130\nqueries 600", ""),
        ("served 18\nhits 130\nqueries 600", "the router counted 8 requests, of which the client sent 5"),
        ("served 15\nhits 450\nqueries 600", "the router had 90% of the prompts cached, though they share 25%"),
        ("", ""),
    ],
    ids=["ours alone", "strangers", "cached", "counters gone"],
)
def test_the_counters_decide(rig, tmp_path, after, error):
    counters = rig.point.path / "counters"
    counters.write_text("served 10\nhits 0\nqueries 100")
    audit = Audit("the router", (rig.url(9000, "/metrics"),), "served", "hits", "queries")
    router = rig.server("router", 9000, env={"COUNTERS": str(counters)})
    hold = rig.hold(1)
    rig.start(rig.plan(router, rig.benchmark(1, 2, go_after=("router",)), audits=(audit,)))
    rig.until(lambda: "measuring at 1" in rig.log("benchmark"))
    counters.write_text(after)
    hold.unlink()
    rig.finish("failed" if error else "ok")
    assert rig.statuses() == {1: "disrupted" if error else "ok", 2: "ok"}
    assert rig.measurements()[1].error == error


def test_counters_that_lag_raise_no_alarm_and_hide_no_crowd():
    def pages(count):
        return {"u": Page(f"served {count}\n", 0, 0)}

    draw = random.Random(3)
    auditor, total = Auditor(Audit("it", ("u",), "served"), pages(0)), 1  # the readiness check, counted late
    for _ in range(200):
        sent = draw.randint(20, 500)
        total += sent
        assert not auditor.objection(Measured(1, Status.OK, (), requests=sent), pages(total - draw.randint(0, 16)))
    assert auditor.objection(Measured(1, Status.OK, (), requests=100), pages(total + 103))


def test_a_server_whose_page_is_costly_is_sampled_only_at_the_edges(local):
    cheap = Scrape(local.url(9001, "/metrics"), {"n": "requests"}, interval_s=0.05)
    meter = local.server("meter", 9001, role="power", scrape=cheap)
    costly = Scrape(local.url(9000, "/metrics"), {"n": "requests"})
    worker = local.server("worker", 9000, env={"PAGE_S": "0.13"}, scrape=costly)
    hold = local.hold(1)
    local.start(worker, meter, local.benchmark(1, go_after=("worker", "meter")))
    local.until(lambda: local.point.metrics.exists() and local.point.metrics.read_text().count("meter") > 50)
    hold.unlink()
    local.finish("ok")
    samples = [json.loads(line) for line in local.point.metrics.read_text().splitlines()]
    first, last = (sample["time"] for sample in samples if sample["step"] == "worker")
    assert last - first > 2


def test_a_client_that_asks_for_fresh_servers_gets_them_within_the_job(rig):
    client = rig.benchmark(1, 2, go_after=("worker",))
    client.env["FRESH"] = "1"
    later = rig.benchmark(3, go_after=("benchmark",), name="later")
    state = rig(rig.server("worker", 9000), client, later)
    assert {key: each.origin.attempt for key, each in rig.measurements().items()} == {1: 1, 2: 2, 3: 2}
    assert {each.origin.job_id for each in rig.measurements().values()} == {state["job_id"]}
    assert "stopped politely" in (rig.point.attempts / "1/logs/worker.log").read_text()
