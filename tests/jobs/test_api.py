"""Planning, submitting and following runs from Python."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import srtslurm
from tests.jobs.builders import processes, recipe, until


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SRTSLURM_CONFIG", raising=False)
    return yaml.safe_load(recipe(tmp_path / "sweep.yaml", concurrencies=[2]).read_text())


def test_a_dict_and_its_file_plan_the_same(source):
    (from_file,) = srtslurm.plan("sweep.yaml", set={"benchmark.isl": 256})
    (from_dict,) = srtslurm.plan(source, set={"benchmark.isl": 256})
    assert from_file.facts.planned() == from_dict.facts.planned()
    assert from_dict.facts.loads[0].isl == 256


def test_an_invalid_recipe_raises_its_findings_and_leaves_nothing(source, tmp_path):
    with pytest.raises(srtslurm.InvalidRecipeError) as caught:
        srtslurm.submit(source, set={"benchmark.islx": 1}, local=True, simulate=True)
    assert ["islx" in finding.message for finding in caught.value.findings if finding.level == "error"] == [True]
    assert not (tmp_path / "outputs").exists()


def test_a_sweep_runs_from_another_thread_in_silence_and_without_being_waited_for(source, capfd):
    """Its grid's parameter has the name of one of our own columns."""
    handlers = [signal.getsignal(kind) for kind in signal.Signals if kind not in (signal.SIGKILL, signal.SIGSTOP)]
    source["sweep"] = {"server": [16, 32]}
    source["benchmark"]["osl"] = "{server}"
    with ThreadPoolExecutor() as pool:
        run = pool.submit(srtslurm.submit, srtslurm.plan(source), local=True, simulate=True).result()
        until(lambda: [point.status for point in run.status().values()] == ["ok", "ok"])
        assert pool.submit(run.wait).result()
    frame = srtslurm.Run(run.path).results()
    assert frame[["status", "simulated", "osl"]].values.tolist() == [["ok", True, 16], ["ok", True, 32]]
    assert (srtslurm.load_costs(run).filter(like="gpu_hours").sum(axis=1) > 0).all()
    assert run.resume() == []
    assert capfd.readouterr() == ("", "")
    assert handlers == [
        signal.getsignal(kind) for kind in signal.Signals if kind not in (signal.SIGKILL, signal.SIGSTOP)
    ]
    until(lambda: not processes(run.path), 30)
