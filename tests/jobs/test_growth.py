"""Growing a run. Most of these stand in for the supervisor, by writing the records that it would."""

import copy
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import srtslurm
from srtslurm import UserError, api
from srtslurm.jobs import pins
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.rundir import records, tokens
from srtslurm.rundir.measurement import Measurement
from srtslurm.rundir.points import read_point
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status

SWEEP = {
    "schema": 2,
    "base": {
        "name": "week",
        "model": {"path": "/models/small", "container": "/images/sglang.sqsh", "precision": "fp8"},
        "resources": {"gpu_type": "gb300", "gpus_per_node": 4},
        "engine": "sglang",
        "roles": {role: {"args": {"tp-size": 4}} for role in ("prefill", "decode")},
        "benchmark": {"type": "sa-bench", "isl": 128, "osl": 32, "concurrencies": [2, 4]},
    },
    "zip_override_sizes": {"topology": ["1p1d", "1p3d"]},
}
ONE_NODE = {"resources.gpus_per_node": 8, "roles.decode.nodes": "colocate"}


def sweep(topologies=("1p1d", "1p3d"), concurrencies=(2, 4), caps=None):
    source = copy.deepcopy(SWEEP)
    source["base"]["benchmark"]["concurrencies"] = list(concurrencies)
    source["zip_override_sizes"]["topology"] = list(topologies)
    if caps:
        source["zip_override_sizes"]["roles"] = {"decode": {"args": {"max-running-requests": list(caps)}}}
    return source


@pytest.fixture(autouse=True)
def away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SRTSLURM_CONFIG", raising=False)


def freeze(source, extend=None, simulate=True, **options):
    planned = srtslurm.plan(source, local=True, simulate=simulate, **options)
    return api.freeze(planned, None if extend else "run", BatchOptions(), extend=extend, pack=False, preflight=False)


def measure(run, fails=lambda: False):
    """Do what the due jobs would, and return the ids that were measured."""
    tracker = run.tracker()
    made = []
    for job in [name for name, job in tracker.poll().items() if job.due]:
        point = tracker.run.as_listed(read_point(tracker.folder.point(job)))
        status = Status.OK
        for each in point.missing():
            if fails():
                status = Status.FAILED
                break
            record = Measurement(each.id, point.facts.deployment_id, each.load.id, each.concurrency, 0, Status.OK)
            records.write(point.folder.measurement(each.id), record)
            made.append(each.id)
        records.write(point.folder.state, State(status, started=1, ended=2))
        tracker.ledger(job).withdraw()
    return made


def counts(run):
    points = run.growth.points
    return [(point.finished, point.under_way, point.new) for point in points], run.growth.replaced


def places(run):
    return [(entry.group, entry.zip_index) for entry in run.tracker().run.listing_batch().listing]


def test_only_what_the_run_lacks_is_added():
    run = freeze(sweep(caps=[8, 8]))
    assert counts(freeze(sweep(caps=[8, 8], concurrencies=[2, 4, 8]), run)) == ([(0, 2, 1), (0, 2, 1)], 0)
    measure(run)
    grown = freeze(sweep(["1p1d", "1p2d", "1p3d"], [2, 4, 8], caps=[8, 8, 16]), run)
    assert counts(grown) == ([(3, 0, 0), (0, 0, 3), (0, 0, 3)], 3)
    assert len(measure(run)) == 6
    back = freeze(sweep(caps=[8, 8]), run)
    assert counts(back) == ([(2, 0, 0), (2, 0, 0)], 7)
    assert not measure(run)


def test_the_same_sweep_again_changes_nothing():
    run = freeze(sweep())
    measure(run)
    assert not freeze(sweep(), run).growth.changes_run
    assert len(run.tracker().run.batches) == 1


def test_what_a_failed_point_left_is_given_to_a_new_one_and_not_resumed():
    run = freeze(sweep(["1p1d"]))
    measure(run, fails=iter([False, True]).__next__)
    assert counts(freeze(sweep(["1p1d"]), run, set={"slurm.time_limit": "8:00:00"})) == ([(1, 0, 1)], 0)
    assert len(measure(run)) == 1
    assert run.resume() == []
    assert run.wait()


def test_a_replaced_point_is_not_submitted_and_does_not_count_against_the_run(cli):
    run = freeze(sweep(caps=[8, 8]))
    measure(run, fails=iter([True, False, False]).__next__)
    freeze(sweep(caps=[16, 8]), run)
    freeze(sweep(caps=[32, 8]), run)
    assert len(measure(run)) == 2
    assert run.wait()
    assert "2 replaced, 2 ok" in cli("status", run.path).stderr


def test_a_selector_or_another_file_leaves_the_other_points_listed(tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text(yaml.safe_dump(sweep()))
    run = freeze(file)
    measure(run)
    one = freeze(f"{file}:zip_override_sizes[1]", run, set={"benchmark.concurrencies": [2, 4, 8]})
    assert counts(one) == ([(2, 0, 1)], 0)
    other = sweep(["2p2d"])
    other["zip_override_other"] = other.pop("zip_override_sizes")
    freeze(other, run)
    assert places(run) == [("sizes", 0), ("sizes", 1), ("other", 0)]
    (tmp_path / "copy.yaml").write_text(yaml.safe_dump(sweep(["1p3d"])))
    freeze(tmp_path / "copy.yaml", run)
    assert places(run) == [("sizes", 0), ("other", 0)]


@pytest.mark.parametrize("key", ["model.container", "frontend.container_image"])
def test_a_changed_image_is_another_deployment(tmp_path, key):
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: apptainer\n")
    image = tmp_path / "nightly.sqsh"
    image.write_text("monday")
    options = {"simulate": False, "set": {key: str(image), **ONE_NODE}}
    run = freeze(sweep(["1p1d"]), **options)
    measure(run)
    assert counts(freeze(sweep(["1p1d"]), run, **options)) == ([(2, 0, 0)], 0)
    image.write_text("tuesday")
    assert counts(freeze(sweep(["1p1d"]), run, **options)) == ([(0, 0, 2)], 2)
    measure(run)
    assert counts(freeze(sweep(["1p1d"]), run, **options)) == ([(2, 0, 0)], 0)


def test_a_run_that_grows_keeps_the_revision_of_its_hub_model(tmp_path, monkeypatch):
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: apptainer\n")
    options = {"simulate": False, "set": {"model.path": "hf:org/model", **ONE_NODE}}
    monkeypatch.setattr(pins, "current_revision", lambda *_: "monday")
    run = freeze(sweep(["1p1d"]), **options)
    monkeypatch.setattr(pins, "current_revision", lambda *_: "tuesday")
    freeze(sweep(["1p1d"], [2, 4, 8]), run, **options)
    jobs = [json.loads(path.read_text()) for path in run.path.glob("jobs/*/job.json")]
    assert [job["pins"][tokens.pin("hf:org/model")] for job in jobs] == ["monday", "monday"]


def test_simulated_and_real_figures_never_share_a_run(tmp_path):
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: none\n")
    run = freeze(sweep())
    with pytest.raises(UserError, match="with --simulate"):
        freeze(sweep(["1p1d"]), run, simulate=False, set=ONE_NODE)


def test_terminals_that_extend_at_once_add_each_measurement_once():
    run = freeze(sweep())
    together = threading.Barrier(3)

    def extend(_):
        together.wait()
        freeze(sweep(concurrencies=[2, 4, 8]), run)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(extend, range(3)))
    assert len(measure(run)) == 6
    assert len(list(run.path.glob("points/*"))) == 4


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_edits_and_failures_all_is_measured_and_nothing_twice(seed):
    rng = random.Random(seed)
    run = freeze(sweep())
    made = Counter()
    for _ in range(6):
        if rng.random() < 0.7:
            made.update(measure(run, fails=lambda: rng.random() < 0.3))
        topologies = rng.sample(["1p1d", "1p2d", "1p3d"], rng.randint(1, 3))
        source = sweep(topologies, rng.sample([2, 4, 8], rng.randint(1, 3)), rng.choices([8, 16], k=len(topologies)))
        freeze(source, run)
    made.update(measure(run))
    wanted = {each.id for point in srtslurm.plan(source, local=True, simulate=True) for each in point.facts.planned()}
    assert wanted <= made.keys()
    assert set(made.values()) == {1}
    assert run.wait()


def test_a_dry_run_shows_what_is_kept_and_new_and_its_cost_and_writes_nothing(cli, tmp_path):
    run = freeze(sweep())
    measure(run)
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep(["1p1d", "1p2d"], [2, 4, 8])))
    before = sorted(run.path.rglob("*"))
    shown = cli("dry-run", "sweep.yaml", "--extend", run.path, "--set", "slurm.time_limit=1:00:00").stdout
    assert "2 measurements kept, 4 new in 2 points, 2 replaced" in shown
    assert "2 jobs, at most 20 GPU-hours" in shown
    lines = map(json.loads, cli("dry-run", "sweep.yaml", "--extend", run.path, "--json").stdout.splitlines())
    assert [line["to_measure"] for line in lines] == [["sa-bench at 8"], ["sa-bench at 2,4,8"]]
    assert sorted(run.path.rglob("*")) == before


def test_list_shows_each_runs_state_tags_and_gpu_hours(cli, tmp_path):
    planned = srtslurm.plan(sweep(), local=True, simulate=True)
    for name, tags in (("outputs/monday", ["nightly", "a"]), ("outputs/deep/tuesday", [])):
        run = api.freeze(planned, name, BatchOptions(tags), pack=False, preflight=False)
    measure(run)
    (tmp_path / "outputs/7").symlink_to(run.path)
    runs = {line["path"]: line for line in map(json.loads, cli("list", "--json").stdout.splitlines())}
    assert {path: line["state"] for path, line in runs.items()} == {
        "outputs/monday": "pending",
        "outputs/deep/tuesday": "ok",
    }
    assert runs["outputs/deep/tuesday"]["gpu_hours"] == pytest.approx((8 + 16) / 3600)
    _, row = cli("list", tmp_path, "--tag", "nightly").stdout.splitlines()
    assert row.endswith("nightly,a")
