"""`srtslurm tune`, from a recipe to its winners, on the simulator."""

import copy
import json
import re
import stat
import time

import pytest
import yaml

import srtslurm
from srtslurm import tuner
from srtslurm.convert.zip_sweep import to_yaml, zip_sweep
from srtslurm.errors import UserError
from srtslurm.jobs import control
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.jobs.status import Tracker
from srtslurm.recipe import document
from srtslurm.recipe.expand import expand
from srtslurm.results.tuning import read_tuning_run
from srtslurm.rundir.ledger import Submission, new_token

SECRET = "hf_" + "x" * 24
RECIPE = {
    "schema": 2,
    "name": "small",
    "model": {"path": "hf:org/model", "container": "lmsysorg/sglang:v0.5.11"},
    "resources": {"gpus_per_node": 4},
    "slurm": {"time_limit": "0:10:00"},
    "frontend": {"type": "sglang"},
    "simulation": {"speed": 2},
    "environment": {"HF_TOKEN": SECRET},
    "roles": {"decode": {"args": {"mem-fraction-static": 0.8}}},
    "benchmark": {"type": "sa-bench", "isl": 2048, "osl": 256},
    "tune": {
        "max_gpus": 6,
        "interactivity": [120],
        "max_median_ttft_ms": 600,
        "budget_gpu_hours": 10,
        "prefill": {"tp1": {"args": {"tensor-parallel-size": 1}}},
        "decode": {
            "tp2": {"args": {"tensor-parallel-size": 2, "max-running-requests": 32}},
            "tp8": {"args": {"tensor-parallel-size": 8}},
        },
    },
}


def write_recipe(folder, recipe=RECIPE):
    (folder / "tune.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    return folder / "tune.yaml"


def test_a_dry_run_shows_the_first_round_and_the_budget(cli, tmp_path):
    shown = cli("dry-run", write_recipe(tmp_path)).stdout
    assert "small_prefill_tp1" in shown and "small_decode_tp2" in shown and "tp8" not in shown
    assert "at most 10 GPU-hours" in shown
    assert "srtslurm tune" in cli("submit", "tune.yaml", "--local", "--simulate", status=1).stderr


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"benchmark": {"type": "agentx"}}, "cannot search under agentx"),
        ({"benchmark.type": None}, "of type sa-bench"),
        ({"topology": "1p1d"}, "tune chooses topology"),
        ({"benchmark.req_rate": 3}, "finds the rate"),
        ({"tune.max_gpus": 2}, "smallest deployment has 3 GPUs"),
        ({"tune.budget_gpu_hours": 0.1}, "no job of 00:10:00 fits"),
        ({"tune.budget_gpu_hours": None}, "budget_gpu_hours"),
        ({"tune.decode.tp2.tensor-parallel-size": 2}, "beneath `args:`"),
        ({"tune.decode": {"../up": {}}}, "folders' names"),
    ],
)
def test_a_recipe_that_cannot_be_tuned_is_refused_before_anything_is_written(tmp_path, edits, cause):
    with pytest.raises(UserError, match=cause):
        srtslurm.tune(RECIPE, output=tmp_path / "run", set=edits, local=True, simulate=True)
    assert not (tmp_path / "run").exists()


def test_a_mistake_in_a_shape_that_would_run_late_is_found_at_its_line(tmp_path):
    recipe = copy.deepcopy(RECIPE)
    recipe["tune"]["decode"]["tp8"]["args"]["tensor-parallel-size"] = "eight"
    path = write_recipe(tmp_path, recipe)
    line = next(number for number, text in enumerate(path.read_text().splitlines(), 1) if "eight" in text)
    with pytest.raises(UserError, match=rf"tune.yaml:{line}: error: .*tp8"):
        srtslurm.plan(path)


def test_a_zip_sweep_expands_to_the_recipes_that_it_was_made_of():
    def recipe(topology, **args):
        benchmark = {"isl": 8, "concurrencies": 4}
        return {"schema": 2, "topology": topology, "benchmark": benchmark, "roles": {"decode": {"args": args}}}

    groups = {
        "narrow": [recipe("1p2d", tp=4, sizes=[1, 2], off="no"), recipe("1p3d", tp=4, sizes=[1, 2], cap=8, off="no")],
        "wide": [recipe("2p1d", tp=32, sizes=[4], off="no", extra={"a": 1}, label="008")],
    }
    text = to_yaml(zip_sweep(groups), ["a comment"])
    points = list(expand(document.parse(text, "winners.yaml")))
    assert [{key: value for key, value in point.data.items() if key != "name"} for point in points] == [
        *groups["narrow"],
        *groups["wide"],
    ]


@pytest.fixture
def unsubmitted(tmp_path, monkeypatch):
    """The first round of a search whose jobs never start, so that a test can say how each ended."""
    monkeypatch.setattr(control, "submit_due", lambda *args: 0)
    sweep = srtslurm.plan(RECIPE, local=True, simulate=True)
    return tuner.start(sweep, tmp_path / "run", BatchOptions(), preflight=False).folder


def due_jobs(run):
    tracker = Tracker.open(run.path)
    return {name: tracker.ledger(name) for name in tracker.jobs if tracker.ledger(name).is_due()}


def end_due_jobs(run, ending):
    for ledger in due_jobs(run).values():
        submission = Submission(ledger.requested(), job_id="7", token=new_token())
        ledger.claim(submission)
        ledger.keep_ending(submission, ending)


@pytest.mark.parametrize(("ending", "submissions"), [("PREEMPTED", 5), ("NODE_FAIL", 5), ("FAILED", 2)])
def test_a_job_that_was_ended_from_outside_is_submitted_again(unsubmitted, ending, submissions):
    first_round = list(due_jobs(unsubmitted))
    end_due_jobs(unsubmitted, "CANCELLED")  # which does not count
    assert tuner.resume(unsubmitted.path) == first_round
    for _ in range(submissions - 1):
        end_due_jobs(unsubmitted, ending)
        assert tuner.advance(unsubmitted.path)
        assert list(due_jobs(unsubmitted)) == first_round
    end_due_jobs(unsubmitted, ending)
    assert not tuner.advance(unsubmitted.path)


def test_a_shape_is_not_blamed_for_preemption(unsubmitted, monkeypatch):
    monkeypatch.setattr(tuner, "MOST_SUBMISSIONS", {})
    end_due_jobs(unsubmitted, "PREEMPTED")
    assert not tuner.advance(unsubmitted.path)
    shape = read_tuning_run(unsubmitted.path).dropped_shapes()[0]
    assert shape.reason == "not measured alone: its job ended as preempted"


def wait_for(condition, patience_s=120):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_a_search_survives_kills_and_a_cancel_and_its_winners_are_what_it_measured(cli, tmp_path, monkeypatch):
    run = tmp_path / "run"
    with cli.start("tune", write_recipe(tmp_path), "--local", "--simulate", "--output", run) as process:
        wait_for(lambda: list(run.glob("points/*/state.json")))
        process.kill()
    (tmp_path / "tune.yaml").unlink()
    with cli.start("wait", run) as process:
        wait_for(lambda: list(run.glob("points/r2_*/state.json")))
        cli("cancel", run)
        assert "resume" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert not (run / "tuning/round-3.json").exists()
    done = cli("resume", run, "--wait", cwd="/")
    prefill = re.search(r"\d x tp1", done.stdout)[0]  # how many it takes depends on this machine's speed
    assert "simulator" in done.stdout
    assert "Ruled out decode tp8: not tried: its 8 GPUs leave no room" in done.stderr

    frame = srtslurm.load_results(run)
    assert frame["measurement_id"].dropna().is_unique
    assert set(frame["isolated"].dropna()) == {"prefill", "decode"}
    assert srtslurm.pareto(frame)["isolated"].isna().all()
    (winner,) = read_tuning_run(run).winners()
    assert winner.row["interactivity"] >= 120 and winner.row["median_ttft_ms"] <= 600

    monkeypatch.setenv("HF_TOKEN", SECRET)
    (planned,) = srtslurm.plan(run / "winners.yaml", local=True, simulate=True)
    assert planned.facts.deployment_id == winner.row["deployment_id"]
    assert planned.facts.loads[0].concurrencies == (winner.row["concurrency"],)
    assert planned.facts.decode.max_batch <= 32
    for path in run.rglob("*"):
        if path.is_file() and path.stat().st_mode & stat.S_IROTH:
            assert SECRET.encode() not in path.read_bytes(), path

    batches = len(list(run.glob("batches/*.json")))
    assert not tuner.advance(run) and len(list(run.glob("batches/*.json"))) == batches
    page = srtslurm.write_report(run, tmp_path / "page.html").read_text()
    assert "What was ruled out" in page and json.dumps(prefill)[:-1] in page


@pytest.mark.slow
def test_a_shape_that_fails_is_named_and_not_resumed(cli, tmp_path):
    faulty = ["--set", "simulation.faults.prefill=crash", "--local", "--simulate", "--output", "run"]
    done = cli("tune", write_recipe(tmp_path), *faulty, status=1)
    assert "none found" in done.stdout and "Ruled out prefill tp1: failed alone" in done.stderr
    assert srtslurm.Run(tmp_path / "run").resume() == []
    assert not (tmp_path / "run/winners.yaml").exists()
