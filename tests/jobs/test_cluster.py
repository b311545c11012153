"""Whole sweeps on the test cluster."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

import srtslurm
from srtslurm.jobs import bundle, control
from srtslurm.site.cluster import Cluster
from tests.conftest import ROOT
from tests.jobs.builders import awkward_text, measurements, point, point_statuses, recipe, statuses, track, until

pytestmark = pytest.mark.slurm

THREE_LOADS = {"zip_override_load": {"benchmark": {"osl": [16, 24, 32]}}}


def job_ids(cli, run):
    return [each["job_id"] for each in statuses(cli, run).values()]


def field(slurm, job_id, code):
    return slurm.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", code)


def finish(folder):
    run = track(folder)
    control.submit_due(run)
    list(control.follow(run, submit=False))
    return point_statuses(folder)


def test_the_flagship_sweep(slurm, cli):
    run = cli("submit", ROOT / "configs/gb300-fp4-glm5-8k1k.yaml", "--simulate", "--wait").stdout.strip()
    frame = srtslurm.load_results(run)
    assert list(frame["status"]) == ["ok"] * 8
    assert frame["simulated"].all()
    jobs = statuses(cli, run)
    sizes = [int(field(slurm, jobs[name]["job_id"], "%D")) for name in frame.loc["8k1k_lowlat", "name"]]
    assert sizes == [4, 6, 10, 16, 18]


def test_any_text_survives_sbatch_and_srun(slurm, tmp_path):
    rng = random.Random(1)
    report = "import json, os, sys; json.dump([sys.argv[2:], os.environ['TEXT']], open(sys.argv[1], 'w'))"
    cases = [[awkward_text(rng, without="\n").strip() + "." for _ in range(3)] + [awkward_text(rng)] for _ in range(8)]
    points = [
        point(
            f"p{index}",
            argv=[sys.executable, "-c", report, str(tmp_path / f"{index}.json"), *texts],
            env={"TEXT": texts[-1]},
            directives={"comment": texts[0]},
        )
        for index, texts in enumerate(cases)
    ]
    folder = tmp_path / "run %j 'a' \"b\" #$(touch pwned)|名"
    ended = finish(bundle.write(folder, points, Cluster(container_runtime="none")))
    for index, texts in enumerate(cases):
        assert ended[f"p{index}"].status == "ok"
        assert json.loads((tmp_path / f"{index}.json").read_text()) == [texts, texts[-1]]
        assert field(slurm, ended[f"p{index}"].job_id, "%k") == texts[0]
    assert len(list(folder.glob("jobs/*/sweep_*.log"))) == len(cases)
    assert not [*tmp_path.rglob("pwned"), *Path().glob("pwned")]


def test_heterogeneous_jobs_are_tracked_and_cancelled_together(slurm, tmp_path):
    points = [point(name, argv=["sleep", "600"], nodes=(1, 2)) for name in "ab"]
    folder = bundle.write(tmp_path / "run", points, Cluster(container_runtime="none"))
    control.submit_due(track(folder))
    until(lambda: {each.status for each in point_statuses(folder).values()} == {"running"})
    assert control.cancel(track(folder)) == control.Cancellation(["a", "b"], [])
    assert {each.status for each in point_statuses(folder).values()} == {"cancelled"}


def test_a_pipeline_written_for_srtctl(slurm, cli, tmp_path):
    file = recipe(tmp_path / "recipe.yaml")
    done = cli("apply", "-f", file, "--tags", "a,b", "--no-preflight", "--simulate", env={"RUNNER_NAME": "gb300 #2"})
    (job_id,) = re.findall(r"Job (\d+)", done.stdout + done.stderr)
    assert field(slurm, job_id, "%j") == "gb300 #2"
    logs = tmp_path / "outputs" / job_id / "logs"
    cli("wait", logs.parent)
    assert (logs / f"sweep_{job_id}.log").stat().st_size
    names = sorted(path.name for path in logs.glob("*isl*osl*/results_concurrency_*.json"))
    assert names == [f"results_concurrency_{c}_gpus_4_ctx_2_gen_2.json" for c in (2, 4)]


def test_a_cap_on_queued_jobs_from_inside_an_allocation(slurm, cli, tmp_path):
    (tmp_path / "srtslurm.yaml").write_text("max_queued_jobs: 2\n")
    file = recipe(tmp_path / "sweep.yaml", variants=THREE_LOADS)
    inside = ["srun", "--gpus-per-node=1", "--mem-per-cpu=100", Path(sys.executable).with_name("srtslurm")]
    subprocess.run([*inside, "submit", file, "--simulate", "--output", "run"], cwd=tmp_path, check=True)
    assert [bool(job_id) for job_id in job_ids(cli, "run")] == [True, True, False]
    cli("wait", "run")
    *first, last = job_ids(cli, "run")
    assert field(slurm, last, "%V") >= min(field(slurm, job_id, "%e") for job_id in first)
    assert len(measurements(tmp_path / "run")) == 6


def test_ctrl_c_while_waiting_leaves_the_jobs_running(slurm, cli, tmp_path):
    file = recipe(tmp_path / "sweep.yaml", simulation={"load_time_s": 600})
    with cli.start("submit", file, "--simulate", "--wait", "--output", "run") as process:
        until(lambda: list(tmp_path.glob("run/points/*/state.json")))
        os.kill(process.pid, signal.SIGINT)
        assert "keep running" in process.communicate()[1]
    assert field(slurm, *job_ids(cli, "run"), "%T") == "RUNNING"


def test_what_slurm_would_refuse_stops_every_point(slurm, cli, tmp_path):
    variants = {"zip_override_where": {"slurm": {"partition": ["batch", "btach"]}}}
    refused = cli("submit", recipe(tmp_path / "sweep.yaml", variants=variants), "--simulate", status=1)
    assert "btach" in refused.stderr
    assert not slurm.run("squeue", "-h")
    assert not (tmp_path / "outputs").exists()


def test_doctor_finds_slurm_and_misses_pyxis(slurm, cli, tmp_path):
    lines = cli("doctor", status=1).stdout
    assert re.search(r"^ok .* Slurm would accept it", lines, re.MULTILINE)
    assert re.search(r"^error +pyxis", lines, re.MULTILINE)
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: none\n")
    cli("doctor")


def gpu_seconds(slurm, ids):
    """From Slurm's own record of completed jobs."""

    def records():
        lines = (slurm.path / "jobcomp.txt").read_text().splitlines()
        found = [
            dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.split()[0].removeprefix("JobId=") in ids
        ]
        return found if len(found) == len(ids) else None

    return sum(
        4
        * int(job["NodeCnt"])
        * (datetime.fromisoformat(job["EndTime"]) - datetime.fromisoformat(job["StartTime"])).seconds
        for job in until(records)
    )


def test_packing_halves_the_gpu_seconds_and_keeps_the_figures(slurm, cli, tmp_path):
    variants = {
        f"zip_override_cap{cap}": {
            "roles": {"decode": {"args": {"max-running-requests": [cap]}}},
            "benchmark": {"isl": [1024, 2048, 4096]},
        }
        for cap in (4, 16)
    }
    load = {"type": "sa-bench", "isl": 1024, "osl": 1024, "concurrencies": [16], "random_range_ratio": 1}
    file = recipe(tmp_path / "sweep.yaml", variants=variants, benchmark=load, simulation={"load_time_s": 20})
    cli("submit", file, "--simulate", "--output", "packed", "--pack")
    cli("submit", file, "--simulate", "--output", "plain", "--wait")
    cli("wait", "packed")
    plain_s, packed_s = (gpu_seconds(slurm, set(job_ids(cli, run))) for run in ("plain", "packed"))
    plain, packed = (srtslurm.load_results(tmp_path / run)["output_throughput"] for run in ("plain", "packed"))
    print(f"GPU-seconds: {plain_s} apart, {packed_s} packed; throughput ratios: {list(packed / plain)}")
    assert packed_s <= plain_s / 2
    assert list(packed.index) == list(plain.index)
    assert (packed / plain).median() == pytest.approx(1, rel=0.15)


def test_apply_takes_a_folder_and_answers_in_json(slurm, cli, tmp_path):
    (tmp_path / "recipes/deeper").mkdir(parents=True)
    later = {"sbatch_directives": {"begin": "now+600"}}
    files = [str(recipe(tmp_path / "recipes" / name, **later)) for name in ("a.yaml", "deeper/b.yml")]
    done = cli("apply", "-f", tmp_path / "recipes", "--json", "--sweep", "-y", "--simulate", "-o", "elsewhere")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["status"], line["config_path"]) for line in lines] == [("submitted", file) for file in files]
    for line in lines:
        assert line["output_dir"] == str(tmp_path / "elsewhere" / line["slurm_job_id"])
        assert Path(line["metadata_path"]).is_file()
    assert json.loads(cli("apply", "-f", "absent.yaml", "--json", status=1).stdout)["status"] == "error"
