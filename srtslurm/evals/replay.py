"""Runs aiperf or SGLang's benchmark once for each measurement. Their own exports are the results."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import json
import os
import resource
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.evals import common
from srtslurm.evals.restore import DONE, WINDOW
from srtslurm.evals.spec import Replay
from srtslurm.rundir.files import publish, read_json, write_json
from srtslurm.rundir.old import PHASE_MARK

_WARMUP_REQUESTS = 5
# aiperf's flags that say when a measurement ends.
_ENDINGS = {
    *("--request-count", "--num-requests", "--benchmark-duration", "--fixed-schedule"),
    *("--conversation-num", "--num-conversations", "--num-sessions"),
}


class Aiperf:
    def __init__(self, spec: Replay) -> None:
        program = common.program("aiperf", spec.package, ["aiperf>=0.13,<0.14", "tiktoken"], spec.scratch)
        tokenizer = _as_cached(Path(spec.tokenizer), spec.scratch) if Path(spec.tokenizer).is_dir() else spec.tokenizer
        self.command = [program, "profile", "--tokenizer", tokenizer, "--input-file", spec.trace]
        most, given = max(one["concurrency"] or 0 for one in spec.runs), spec.runs[0]["argv"]
        if most and not _ENDINGS.intersection(given):  # left alone, it sends only the first ten or so
            if (sessions := _count_sessions(Path(spec.trace))) < most:
                raise UserError(f"the trace's {sessions} sessions cannot fill a concurrency of {most}; lower it")
            self.command += ["--conversation-num", str(sessions)]

    def measure(self, argv: list[str], folder: Path) -> int:
        """Returns how many requests failed."""
        argv = [*self.command, *argv, "--artifact-dir", str(folder)]
        common.execute(argv, "run aiperf", "check aiperf_args and the trace")
        export = read_json(folder / "profile_export_aiperf.json")
        # It writes local times with no zone, so only this side can tell what they mean.
        if all(times := [export.get("start_time"), export.get("end_time")]):
            _note_window(folder, *(datetime.fromisoformat(each).timestamp() for each in times))
        return sum(error.get("count", 1) for error in export.get("error_summary") or ())


def _note_window(folder: Path, start: float, end: float) -> None:
    """The servers idle while a tool starts up and writes its export, which would dilute their load and power."""
    write_json(folder / WINDOW, {"start_time": start, "end_time": end})


def _count_sessions(trace: Path) -> int:
    sessions = set()
    with trace.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    sessions.add(str(json.loads(line).get("session_id") or f"line {number}"))
            except (ValueError, AttributeError):
                raise UserError(f"{trace}:{number}: not a JSON object; a trace has one request a line") from None
    return len(sessions)


def _as_cached(folder: Path, scratch: str) -> str:
    """aiperf 0.13 cannot load a tokenizer from a folder when offline, as its workers are. It can from a hub cache."""
    cache, commit = tempfile.mkdtemp(dir=scratch), "0" * 40
    publish(Path(cache, "models--local--model/refs/main"), commit.encode())
    (snapshots := Path(cache, "models--local--model/snapshots")).mkdir()
    (snapshots / commit).symlink_to(folder.absolute())
    os.environ.update(HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
    return "local/model"


class Sglang:
    def __init__(self, spec: Replay) -> None:
        if not (package := importlib.util.find_spec("sglang")):
            raise UserError("SGLang is not installed where the client runs; name a container_image that has it")
        moved = not Path(package.origin or "").with_name("bench_serving.py").exists()  # from 1.0
        self.command = [sys.executable, "-um", "sglang.benchmark.serving" if moved else "sglang.bench_serving"]

    def measure(self, argv: list[str], folder: Path) -> int:
        argv = [*self.command, *argv, "--output-file", str(folder / "sglang.jsonl")]
        fix = "see the workers' logs; without internet, use random-ids"
        cued = common.execute(argv, "run SGLang's benchmark", fix, cue="Starting main benchmark run")
        export = read_json(folder / "sglang.jsonl")
        if cued:
            start = cued + 1  # it sleeps for a second first
            _note_window(folder, start, start + export["duration"])
        return sum(map(bool, export["errors"]))


_TOOLS: dict[str, type[Aiperf | Sglang]] = {"aiperf": Aiperf, "sglang": Sglang}


def setup(spec: Replay) -> None:
    if not _pending(spec):
        return
    if spec.trace_url:
        try:
            with urllib.request.urlopen(spec.trace_url, timeout=120) as answer:
                publish(Path(spec.trace), answer.read())
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"cannot fetch {spec.trace_url} ({error}); give a copy as trace_file") from None
    if spec.trace and not Path(spec.trace).exists():
        raise UserError(f"the client cannot see {spec.trace}; mount its folder with container_mounts")
    command = _TOOLS[spec.tool](spec).command
    common.execute([*command, "--help"], f"start {spec.tool}", "mend its installation", quiet=True)


def run(spec: Replay) -> None:
    if not (pending := _pending(spec)):
        return
    tool, errors = _TOOLS[spec.tool](spec), []
    with contextlib.suppress(ValueError, OSError):  # each request in flight holds a file
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    _phase("warmup", pending[0])
    for number in range(_WARMUP_REQUESTS):  # not from the trace, whose prompts would then be cached
        body = {"model": spec.model, "prompt": f"{number} warm " * 16, "max_tokens": 8}
        web.request(f"{spec.url}/v1/completions", body)
    for one in pending:
        folder = Path(spec.output, one["folder"])
        folder.mkdir(parents=True, exist_ok=True)
        _post(spec.before)
        _phase("measure", one)
        failed = tool.measure(one["argv"], folder)
        _phase("idle", one)
        if failed:
            errors.append(f"{failed} in {one['folder']}")
        else:
            (folder / DONE).touch()
    if errors:
        raise UserError(f"requests failed: {', '.join(errors)}; see the workers' logs")


def _pending(spec: Replay) -> list[dict[str, Any]]:
    return [one for one in spec.runs if not Path(spec.output, one["folder"], DONE).exists()]


def _phase(name: str, one: dict[str, Any]) -> None:
    print(PHASE_MARK + json.dumps({"phase": name, "concurrency": one["concurrency"]}), flush=True)


def _post(calls: list[dict[str, Any]]) -> None:
    with ThreadPoolExecutor(len(calls) or 1) as pool:  # at once, so that every profiler covers the same time
        list(pool.map(lambda call: web.request(call["url"], call.get("body") or {}), calls))


if __name__ == "__main__":
    sys.exit(common.main(Replay, setup, run))
