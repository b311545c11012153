"""Records are written and read through the same types, and a file that holds none is named."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from srtslurm.rundir import records, steps
from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind
from srtslurm.rundir.files import publish, publish_new
from srtslurm.rundir.measurement import fingerprint, fingerprint_of
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.state import State


@pytest.mark.parametrize("size", [0, 9, 2**16, 2**20 - 1, 2**20, 2**20 + 1, 2**21])
def test_a_files_fingerprint_is_that_of_its_content(tmp_path, size):
    content = random.Random(size).randbytes(size)
    (tmp_path / "result").write_bytes(content)
    assert fingerprint_of(tmp_path / "result") == fingerprint(size, content)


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


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cut short or not JSON"),
        ("[]", "unexpected []"),
        ("{}", "it has no status"),
        ('{"status": "fine"}', "status: 'fine' is not a valid Status"),
        ('{"status": "ok", "timeline": [{"phase": "load", "start": "noon"}]}', 'timeline: start: unexpected "noon"'),
        ("[" * 100_000, "not in the expected form"),
    ],
    ids=["empty", "list", "bare", "status", "nested", "deep"],
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, text, cause):
    path = tmp_path / "state.json"
    path.write_text(text)
    with pytest.raises(DamagedFileError) as raised:
        records.read(State, path)
    assert str(raised.value).startswith(f"{path}: ") and cause in str(raised.value)


def test_a_measurement_is_known_by_its_content_alone():
    def identity(name="a", deployment="d", load="l", concurrency=8, repeat=0, others=()):
        sent = LoadFacts(load, "sa-bench", LoadKind.LISTED, concurrencies=(*others, concurrency))
        return Facts(name, deployment, (sent,), repeat=repeat).planned()[-1].id

    assert identity() == identity(name="b", others=(1, 2))
    different = [identity(deployment="e"), identity(load="m"), identity(concurrency=9), identity(repeat=1)]
    assert len({identity(), *different}) == 5


def test_of_many_writers_exactly_one_makes_a_new_file(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: publish_new(tmp_path / "file", b"%d" % number), range(8)))
    assert won.count(True) == 1 and (tmp_path / "file").read_text() == str(won.index(True))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_write_does_not_bring_back_a_folder_that_has_gone(tmp_path):
    with pytest.raises(FileNotFoundError):
        publish(tmp_path / "run/point/state.json", b"")
    assert not list(tmp_path.iterdir())
