"""The cache's folder, under writers that race, fail and are killed."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from srtslurm.cache import claims, holds
from srtslurm.cache.store import Cache, default_root
from srtslurm.errors import UserError
from srtslurm.rundir import records, tokens
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.ledger import Ledger
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def put(cache, name, size=10, used=None):
    with cache.claim(name, "label") as draft:
        (draft / "file").write_bytes(bytes(size))
    if used:
        os.utime(cache.root / name / ".entry.json", (used, used))


def fill(cache, script):
    argv = [sys.executable, "-m", "srtslurm.cache.fill", cache.root, "tools/a", "a tool", "sh", "-c", script]
    return subprocess.Popen(argv, cwd=cache.root.parent, stdout=subprocess.PIPE, start_new_session=True)


def test_writers_that_race_do_the_work_once(cache, tmp_path):
    writers = [fill(cache, 'echo >> runs; sleep 0.3; echo whole > "$SRTSLURM_DRAFT/file"') for _ in range(5)]
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0
    assert (tmp_path / "runs").read_text() == "\n"
    assert (cache.find("tools/a") / "file").read_text() == "whole\n"


def test_a_writer_that_fails_or_is_killed_leaves_no_entry_and_blocks_nobody(cache):
    failed = fill(cache, 'echo half > "$SRTSLURM_DRAFT/file"; exit 3')
    failed.communicate()
    assert failed.returncode == 3 and cache.find("tools/a") is None
    with fill(cache, 'echo half > "$SRTSLURM_DRAFT/file"; echo written; sleep 60') as killed:
        assert b"written\n" in iter(killed.stdout.readline, b"")
        os.killpg(killed.pid, signal.SIGKILL)
    assert cache.find("tools/a") is None
    put(cache, "tools/a")
    assert (cache.find("tools/a") / "file").read_bytes() == bytes(10)
    (draft,) = (cache.root / ".drafts").iterdir()
    cache.prune(100)
    assert draft.exists()
    os.utime(draft, (1, 1))
    cache.prune(100)
    assert not list((cache.root / ".drafts").iterdir())


def test_a_claim_from_another_node_lapses_when_its_heartbeat_stops(tmp_path, monkeypatch):
    (tmp_path / "claim").write_text("1 another node")
    claim = claims.Claim(tmp_path / "claim")
    assert not claim.take()
    monkeypatch.setattr(claims, "SILENCE_S", 0.05)
    time.sleep(0.1)
    os.utime(tmp_path / "claim", (5, 5))
    assert not claim.take()
    time.sleep(0.1)
    assert claim.take()


def test_of_two_writers_without_a_claim_the_first_wins(cache):
    with cache.write("tools/a", "slow") as slow:
        (slow / "other").touch()
        put(cache, "tools/a")
    assert sorted(path.name for path in cache.find("tools/a").iterdir()) == [".entry.json", "file"]


def test_the_cache_or_any_file_of_it_may_be_deleted_at_any_time(cache):
    put(cache, "images/a")
    (cache.root / "images/a/file").unlink()
    assert cache.find("images/a") is None
    put(cache, "images/a")
    assert cache.find("images/a")
    with pytest.raises(UserError, match="was deleted"), cache.claim("images/b", "b") as draft:
        shutil.rmtree(cache.root)
        (draft / "rest").mkdir(parents=True)
    assert cache.find("images/b") is None


def test_a_cancelled_task_frees_its_claim(cache):
    async def write(pause_s):
        async with cache.claim_async("images/a", "a") as draft:
            await asyncio.sleep(pause_s)
            (draft / "file").write_text(str(pause_s))

    async def both():
        first, second = asyncio.create_task(write(60)), asyncio.create_task(write(0))
        await asyncio.sleep(0)
        first.cancel()
        await second

    asyncio.run(both())
    assert (cache.find("images/a") / "file").read_text() == "0"


def test_the_limit_removes_the_least_recently_used_but_not_what_a_job_needs(cache, tmp_path):
    for used, name in enumerate(["images/held", "images/used", "images/old", "images/newer"], 1):
        put(cache, name, used=used)
    (cache.root / "models/not-ours").mkdir(parents=True)
    cache.find("images/used")
    run = RunDir(tmp_path / "run")
    run.job("j").path.mkdir(parents=True)
    run.points.mkdir()
    Ledger(run.job("j")).begin()
    holds.place(cache.root, holds.Hold(str(run.path), 1, ("images/he",), {"j": ["p"]}, since=time.time()))
    put(Cache(cache.root, limit_bytes=40), "models/new")
    assert {entry.name for entry in cache.entries()} == {"images/held", "images/used", "images/newer", "models/new"}
    records.write(run.point("p").state, State(Status.FAILED, ended=1))  # an attempt from before a resume
    cache.prune(0)
    assert [(entry.name, entry.needed_by) for entry in cache.entries()] == [("images/held", (str(run.path),))]
    records.write(run.point("p").state, State(Status.FAILED, ended=time.time()))
    assert [entry.name for entry in cache.prune(0)] == ["images/held"]
    assert (cache.root / "models/not-ours").exists()


def test_a_writer_in_a_container_prunes_nothing(cache, monkeypatch):
    put(cache, "images/a")
    monkeypatch.setattr(tokens, "CACHE_INSIDE", str(cache.root))
    put(Cache(cache.root, limit_bytes=1), "wheels/b")
    assert cache.find("images/a")


def test_the_default_cache_is_never_somebody_elses(tmp_path, monkeypatch):
    (tmp_path / ".srtslurm-cache").mkdir()
    assert default_root(tmp_path) == tmp_path / ".srtslurm-cache"
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert default_root(tmp_path) == tmp_path / ".srtslurm-cache-54321"
    (tmp_path / ".srtslurm-cache-54321").mkdir()
    assert default_root(tmp_path) is None
