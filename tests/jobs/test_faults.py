"""Each fault of a real cluster, through the command line. The scenarios run at once, on nodes of their own."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from srtslurm.engines.ports import PUBLIC_PORT
from tests.conftest import Cli, SlurmCluster
from tests.jobs.builders import measurements, processes, recipe, statuses, until

pytestmark = pytest.mark.slurm

# Concurrency 2 takes fewer than 40 requests and 64 takes more, so a fault at 40 falls in the second measurement.
CONCURRENCIES = (2, 64)
STUCK = {"decode": "hang:40"}


@dataclass
class Scenario:
    cluster: SlurmCluster
    folder: Path
    nodes: list[str]

    @property
    def run(self):
        return self.folder / "run"

    def cli(self, *args, env=None, **options):
        return Cli(self.folder)(*args, env=self.cluster.env | (env or {}), **options)

    def submit(self, faults=None, *, directives=None, status=0, env=None, sets=(), **sections):
        file = recipe(
            self.folder / "sweep.yaml",
            concurrencies=CONCURRENCIES,
            simulation={"faults": faults or {}},
            sbatch_directives={"nodelist": ",".join(self.nodes)} | (directives or {}),
            **sections,
        )
        return self.cli("submit", file, "--simulate", "--output", self.run, *sets, status=status, env=env)

    def stuck(self, **options):
        """Start a job that finishes one measurement and then waits for whatever we do to it. Returns its id."""
        self.submit(STUCK, **options)
        until(lambda: list(self.run.glob("points/*/fault-decode")))
        return json.loads(next(self.run.glob("points/*/state.json")).read_text())["job_id"]

    def ends(self, status, *, kept, says=""):
        self.cli("wait", self.run, status=1)
        (point,) = statuses(self.cli, self.run).values()
        assert point["status"] == status, point
        assert says in self.cli("status", self.run, status=1).stdout
        assert len(measurements(self.run)) == kept
        until(lambda: not processes(self.run), 30)

    def recovers(self, points=1):
        before = measurements(self.run)
        self.cli("resume", self.run, "--wait")
        after = measurements(self.run)
        assert len(after) == points * len(CONCURRENCIES)
        assert before.items() <= after.items(), "a finished measurement was repeated"
        until(lambda: not processes(self.run), 30)


def time_limit(it):
    job = it.stuck()
    it.cluster.run("scontrol", "update", f"job={job}", "TimeLimit=1")
    it.ends("timeout", kept=1)
    it.recovers()


def killed_while_loading(it):
    it.submit({"decode": "crash"})
    it.ends("failed", kept=0, says=it.nodes[0])
    it.recovers()
    assert list(it.run.glob("points/*/attempts/*/state.json"))


def killed_while_measuring(it):
    it.submit({"decode": "crash:40"})
    it.ends("failed", kept=1, says="decode")
    it.recovers()


def exits_with_zero(it):
    it.submit({"prefill": "exit0:40"})
    it.ends("failed", kept=1, says="prefill")
    it.recovers()


def hung_worker(it):
    it.submit({"decode": "hang"}, health_check={"max_attempts": 25, "interval_seconds": 1})
    it.ends("failed", kept=0, says="decode")
    it.recovers()


def hung_while_measuring(it):
    it.submit(STUCK, sets=["--set", "benchmark.stall_timeout_seconds=15"])
    it.ends("failed", kept=1, says="stall")
    it.recovers()


def router_answers_503(it):
    it.submit({"router": "unavailable"}, health_check={"max_attempts": 25, "interval_seconds": 1})
    it.ends("failed", kept=0, says="503")
    it.recovers()


def taken_port(it):
    daemons = dict(line.split()[:2] for line in (it.cluster.path / "mini-slurm.pids").read_text().splitlines())
    squat = f"import socket; s = socket.create_server(('', {PUBLIC_PORT})); print(flush=True); input()"
    argv = ["nsenter", "--net", "--target", daemons[it.nodes[0]], sys.executable, "-c", squat]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as squatter:
        squatter.stdout.readline()
        it.submit()
        it.ends("failed", kept=0, says=str(PUBLIC_PORT))
        squatter.communicate("\n")
    it.recovers()


def node_set_down(it):
    roles = {role: {"nodes": 1, "workers": 1, "gpus": 4} for role in ("prefill", "decode")}
    it.stuck(roles=roles, directives={"no-requeue": True})
    it.cluster.run("scontrol", "update", f"node={it.nodes[1]}", "state=down", "reason=test")
    try:
        it.ends("node_fail", kept=1)
    finally:
        it.cluster.run("scontrol", "update", f"node={it.nodes[1]}", "state=resume")
    it.recovers()


def requeued(it):
    job = it.stuck()
    first = measurements(it.run)
    it.cluster.run("scontrol", "requeue", job)
    it.recovers()
    assert len(first) == 1
    assert first.items() <= measurements(it.run).items()
    assert [point["job_id"] for point in statuses(it.cli, it.run).values()] == [job], "it was submitted again"


def scancel(it):
    it.cluster.run("scancel", it.stuck())
    it.ends("cancelled", kept=1)
    it.recovers()


def our_cancel(it):
    job = it.stuck()
    it.cli("resume", it.run)
    it.cli("cancel", it.run)
    assert it.cluster.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == "CANCELLED"
    it.ends("cancelled", kept=1)
    it.recovers()


def killed_supervisor(it):
    it.stuck()
    (pid,) = [pid for pid, argv in processes(it.run).items() if argv[-3:-1] == ["runtime", str(it.run / "jobs/sweep")]]
    os.kill(pid, signal.SIGKILL)
    it.ends("lost", kept=1, says="supervisor")
    it.recovers()


def sbatch_refuses_midway(it):
    wrapper = it.folder / "sbatch"
    wrapper.write_text(
        '#!/bin/sh\ncase "$*" in *--parsable*) echo >>"$0.calls"; [ "$(wc -l <"$0.calls")" -lt 3 ] || '
        '{ echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; } ;; esac\nPATH=${PATH#*:} exec sbatch "$@"\n'
    )
    wrapper.chmod(0o755)
    variants = {"zip_override_load": {"benchmark": {"osl": [16, 24, 32, 40]}}}
    refused = it.submit(variants=variants, status=1, env={"PATH": f"{it.folder}:{os.environ['PATH']}"})
    assert "QOSMaxSubmitJobPerUserLimit" in refused.stderr
    assert "srtslurm resume" in refused.stderr
    assert [point["status"] for point in statuses(it.cli, it.run).values()][2:] == ["pending", "pending"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: it.cli("resume", it.run), range(3)))
    it.recovers(points=4)
    assert it.cluster.run("squeue", "-h", "-t", "all", "-o", "%o").count(f"{it.run}/") == 4


SCENARIOS = [
    *(time_limit, killed_while_loading, killed_while_measuring, exits_with_zero, hung_worker, router_answers_503),
    hung_while_measuring,
    *(taken_port, node_set_down, requeued, scancel, our_cancel, killed_supervisor, sbatch_refuses_midway),
]


@pytest.fixture(scope="module", params=["without_accounting", "with_accounting"])
def outcomes(request, tmp_path_factory):
    cluster = request.getfixturevalue(f"cluster_{request.param}")
    nodes = (f"node{number:02}" for number in range(1, 19))
    chosen = {
        item.callspec.params.get("scenario")
        for item in request.session.items
        if hasattr(item, "callspec") and item.module is request.module
    }
    with ThreadPoolExecutor(len(SCENARIOS)) as pool:
        futures = {}
        for scenario in filter(chosen.__contains__, SCENARIOS):
            own = [next(nodes) for _ in range(2 if scenario is node_set_down else 1)]
            futures[scenario] = pool.submit(
                scenario, Scenario(cluster, tmp_path_factory.mktemp(scenario.__name__), own)
            )
        yield futures
    cluster.drain()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_ending_is_truthful_and_resume_completes_the_sweep(outcomes, scenario):
    outcomes[scenario].result()
