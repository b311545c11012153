import json
import random
import subprocess
import sys
import zipfile

import pytest
import yaml

from srtslurm.errors import UserError
from srtslurm.jobs import bundle, control, slurm
from srtslurm.jobs.recipe_text import RecipeWriter
from srtslurm.site.cluster import Cluster
from tests.jobs.builders import awkward_text, point, track


def directives(run, name="p"):
    lines = run.job(name).script.read_text().split("\n")
    return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")]


def test_the_script_asks_for_what_was_planned_and_invents_nothing(tmp_path):
    planned = point(nodes=(18,), limit_s=14400, directives={"gpus-per-node": "4", "exclusive": ""}, segment=False)
    run = bundle.write(tmp_path / "run", [planned], Cluster())
    assert directives(run) == [
        "--job-name=p",
        f"--output={tmp_path}/run/jobs/p/sweep_%j.log",
        "--open-mode=append",
        "--signal=B:USR2@60",
        "--nodes=18",
        "--time=04:00:00",
        "--gpus-per-node=4",
        "--exclusive",
    ]


@pytest.mark.parametrize("options", [{"comment": "a\n#SBATCH --nodes=9"}, {"comment\n#SBATCH --nodes": "9"}])
def test_a_bad_directive_is_refused_before_anything_is_written(tmp_path, options):
    with pytest.raises(UserError):
        bundle.write(tmp_path / "run", [point("good"), point("bad", directives=options)], Cluster())
    assert not (tmp_path / "run").exists()


def test_a_newline_in_the_title_adds_no_directive(tmp_path):
    run = bundle.write(tmp_path / "run", [point()], Cluster(), bundle.BatchOptions(title="a\n#SBATCH --nodes=9"))
    assert [line for line in directives(run) if line.startswith("--nodes")] == ["--nodes=1"]


@pytest.mark.parametrize("seed", range(6))
def test_any_text_reaches_its_process_through_the_script(tmp_path, seed):
    rng = random.Random(seed)
    words = [awkward_text(rng) for _ in range(40)]
    env = {f"TEXT_{index}": awkward_text(rng) for index in range(40)}
    secret = awkward_text(rng)
    report = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open(os.environ['TO'], 'w'))"
    planned = point(
        argv=[sys.executable, "-c", report, *words],
        env=env | {"TO": str(tmp_path / "seen.json"), "TOKEN": "<<secret:token>>"},
        secrets={"token": secret},
    )
    folder = tmp_path / ("run " + awkward_text(rng, without="\\\n"))
    cluster = Cluster(container_runtime="none", python=sys.executable, tools_dir=f"{folder} tools")
    run = bundle.write(folder, [planned], cluster, local=True)
    subprocess.run(["bash", run.job("p").script], cwd=tmp_path, check=True, env={"PATH": "/usr/bin:/bin"})
    argv, environment = json.loads((tmp_path / "seen.json").read_text())
    assert argv == words
    assert (env | {"TOKEN": secret}).items() <= environment.items()
    assert not list(tmp_path.rglob("pwned"))


def test_a_missing_interpreter_gives_advice(tmp_path):
    run = bundle.write(tmp_path / "run", [point()], Cluster(python="/nowhere/python3"))
    done = subprocess.run(["bash", run.job("p").script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "no Python 3.9" in done.stderr
    assert "srtslurm setup --arch" in done.stderr


def test_secrets_are_the_owners_alone_and_no_dry_run_holds_any(tmp_path):
    planned = [point(secrets={"token": "hunter2"})]
    run = bundle.write(tmp_path / "run", planned, Cluster())
    dry = bundle.write(tmp_path / "dry", planned, Cluster(), dry_run=True)
    holders = [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert holders == [run.job("p").secrets]
    assert holders[0].stat().st_mode & 0o777 == 0o600
    with pytest.raises(UserError, match="dry run"):
        control.resume(track(dry))


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        bundle.write(tmp_path, [point()], Cluster())
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_two_runs_in_one_second_get_two_folders(tmp_path):
    cluster = Cluster(output_dir=str(tmp_path))
    assert len({bundle.default_path([point()], cluster) for _ in range(3)}) == 3


def test_a_site_can_replace_the_template_and_is_told_of_its_mistakes(tmp_path):
    for name, text in {"good": "{{ components[0].nodes }} nodes", "bad": "{{ nodez }}"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "job.sbatch.j2").write_text(text)
    run = bundle.write(tmp_path / "run", [point(nodes=(3,))], Cluster(templates=str(tmp_path / "good")))
    assert run.job("p").script.read_text() == "3 nodes"
    with pytest.raises(UserError, match="nodez"):
        bundle.write(tmp_path / "other", [point()], Cluster(templates=str(tmp_path / "bad")))


def test_the_zipapp_runs_where_its_bytecode_does_not_fit(tmp_path):
    (tmp_path / "ours.pyz").write_bytes(bundle.zipapp())
    with zipfile.ZipFile(tmp_path / "ours.pyz") as ours, zipfile.ZipFile(tmp_path / "other.pyz", "w") as other:
        for name in ours.namelist():
            other.writestr(name, b"\0\0" + ours.read(name)[2:] if name.endswith(".pyc") else ours.read(name))
    for name in ("ours.pyz", "other.pyz"):
        assert "usage" in subprocess.check_output([sys.executable, tmp_path / name, "simulator", "--help"], text=True)


def test_an_outer_allocation_and_personal_defaults_do_not_reach_the_job(monkeypatch):
    names = ["SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "CUDA_VISIBLE_DEVICES", "SBATCH_TIMELIMIT", "SQUEUE_PARTITION"]
    for name in [*names, "SLURM_CONF", "SBATCH_ACCOUNT"]:
        monkeypatch.setenv(name, "1")
    kept = slurm.environment("#SBATCH --time=5\n").keys()
    assert kept.isdisjoint(names)
    assert kept >= {"SLURM_CONF", "SBATCH_ACCOUNT"}


@pytest.mark.parametrize("seed", range(10))
def test_a_stored_recipe_reads_back_as_it_was(seed):
    rng = random.Random(seed)
    shared = {"a": [1]}

    def value(depth):
        if depth and rng.random() < 0.5:
            return {awkward_text(rng) * rng.choice([1, 1, 40]): value(depth - 1) for _ in range(rng.randint(0, 4))}
        texts = [awkward_text(rng) * 5, "a\n\n  b\n\n", "a\u2028b\x85", "...", "1", "e5", "run_1.10", "a-1\n"]
        return rng.choice([*texts, 1, -7, 1.0, True, None, [shared] * 2])

    writer = RecipeWriter()
    for _ in range(10):
        recipe = {name: value(3) for name in "abc"}
        assert repr(yaml.safe_load(writer.text(recipe))) == repr(recipe)
