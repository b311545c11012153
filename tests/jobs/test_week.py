"""A week of work on one run, on the test cluster."""

import json
import os
import signal
from collections import Counter

import pytest
import yaml

import srtslurm
from tests.jobs.builders import processes, until
from tests.jobs.test_growth import sweep

pytestmark = pytest.mark.slurm


def test_a_sweep_grows_three_times_and_its_winner_is_submitted(slurm, cli, tmp_path):
    run = tmp_path / "run"

    def submit(source, *options):
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(source))
        return cli("submit", "sweep.yaml", "--simulate", *options)

    submit(sweep(caps=[64, 64]), "--output", run, "--tags", "week")
    # A new concurrency, while the first jobs still run: their supervisors are paused until the edit is in.
    until(lambda: len(list(run.glob("points/*/state.json"))) == 2)
    supervisors = [pid for pid, argv in processes(run).items() if "runtime" in argv]
    for pid in supervisors:
        os.kill(pid, signal.SIGSTOP)
    try:
        told = submit(sweep(concurrencies=[2, 4, 16], caps=[64, 64]), "--extend", run).stderr
    finally:
        for pid in supervisors:
            os.kill(pid, signal.SIGCONT)
    assert "under way, 2 new in 2 points" in told
    cli("wait", run)
    # A topology between the two, and then another flag for one point.
    submit(sweep(["1p1d", "1p2d", "1p3d"], [2, 4, 16], caps=[64, 64, 64]), "--extend", run)
    submit(sweep(["1p1d", "1p2d", "1p3d"], [2, 4, 16], caps=[64, 64, 8]), "--extend", run, "--wait")

    frame = srtslurm.load_results(run)
    assert list(frame.index) == [("sizes", index, concurrency) for index in range(3) for concurrency in (2, 4, 16)]
    assert list(frame["topology"]) == ["1p1d"] * 3 + ["1p2d"] * 3 + ["1p3d"] * 3
    assert list(frame["decode.max-running-requests"]) == [64] * 6 + [8] * 3
    assert set(frame["status"]) == {"ok"}
    assert all("week" in tags for tags in frame["tags"])
    assert len(srtslurm.load_results(run, replaced=True)) == 12
    made = Counter(path.name for path in run.glob("points/*/measurements/*.json"))
    assert list(made.values()) == [1] * 12
    assert len(list(run.glob("points/**/results_concurrency_*.json"))) == 12

    frontier = json.loads(cli("results", run, "--pareto", "--format", "json").stdout)
    assert [row["tput_per_gpu"] for row in frontier] == list(srtslurm.pareto(frame)["tput_per_gpu"])
    (best,) = json.loads(cli("results", run, "--best", "median_tpot_ms=1000", "--format", "json").stdout)
    again = srtslurm.load_results(cli("submit", best["recipe"], "--simulate", "--wait").stdout.strip())
    assert set(again["status"]) == {"ok"}
    assert best["measurement_id"] in set(again["measurement_id"])


def test_a_queued_job_that_was_replaced_leaves_the_queue(slurm, tmp_path):
    later = {"sbatch_directives.begin": "now+600"}
    run = srtslurm.submit(sweep(caps=[8, 8]), tmp_path / "run", set=later, simulate=True)
    srtslurm.submit(sweep(caps=[8, 16]), extend=run, set=later, simulate=True)
    wanted = {point.job_id for point in run.status().values() if not point.replaced}
    assert len(wanted) == 2
    assert set(slurm.run("squeue", "-h", "-o", "%i").split()) == wanted
