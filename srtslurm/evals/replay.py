"""Runs aiperf or SGLang's benchmark once for each measurement. Their own exports are the results."""

from __future__ import annotations

import http.client
import importlib.util
import json
import os
import random
import re
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.evals import common, tools
from srtslurm.evals.spec import Invocation, Replay, Trace
from srtslurm.rundir import control
from srtslurm.rundir.files import publish, read_json
from srtslurm.rundir.state import Phase
from srtslurm.rundir.status import Status

_WARMUP_REQUESTS = 5
_LITERAL_PROMPT = re.compile(rb'"(text_input|messages|payload)"\s*:\s*["\[{]')


@dataclass(frozen=True)
class ToolResult:
    file: Path
    failed: int  # requests
    sent: int | None  # None if the export may leave some out
    # When its requests ran. The servers idle while a tool starts up and exports, which would dilute load and power.
    start_time: float | None = None
    end_time: float | None = None


class AiperfTool:
    def __init__(self, spec: Replay) -> None:
        assert spec.trace and spec.tool
        program = tools.provide(spec.tool, spec.to.scratch)
        tokenizer = spec.tokenizer
        if Path(tokenizer).is_dir():
            tokenizer = _as_cached(Path(tokenizer), spec.to.scratch)
        self.command = [*program.command, "profile", "--tokenizer", tokenizer, "--input-file", spec.trace.path]
        self._counts_all = spec.trace.exports_all
        if spec.trace.send_all:  # left alone, it sends only the first ten or so
            sessions = _count_sessions(Path(spec.trace.path))
            most = max(invocation.concurrency or 0 for invocation in spec.invocations)
            if sessions < most:
                raise UserError(f"the trace's {sessions} sessions cannot fill a concurrency of {most}; lower it")
            self.command += ["--conversation-num", str(sessions)]

    def measure(self, argv: list[str], folder: Path) -> ToolResult:
        argv = [*self.command, *argv, "--artifact-dir", str(folder)]
        common.execute(argv, "run aiperf", "check aiperf_args and the trace")
        file = folder / "profile_export_aiperf.json"
        export = read_json(file)
        failed = sum(error.get("count", 1) for error in export.get("error_summary") or ())
        sent = None
        if self._counts_all and export.get("request_count") and not export.get("warmup_metrics"):
            sent = round(export["request_count"]["avg"]) + failed
        return ToolResult(file, failed, sent, _timestamp(export.get("start_time")), _timestamp(export.get("end_time")))


def _timestamp(text: str | None) -> float | None:
    """aiperf writes local times with no zone, so only the machine that ran it can tell what they mean."""
    return datetime.fromisoformat(text).timestamp() if text else None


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
    cache = tempfile.mkdtemp(dir=scratch)
    commit = "0" * 40
    repository = Path(cache, "models--local--model")
    (repository / "snapshots").mkdir(parents=True)
    (repository / "snapshots" / commit).symlink_to(folder.absolute())
    publish(repository / "refs/main", commit.encode())
    os.environ.update(HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
    return "local/model"


class SglangTool:
    def __init__(self, spec: Replay) -> None:
        package = importlib.util.find_spec("sglang")
        if not package:
            raise UserError("SGLang is not installed where the client runs; name a container_image that has it")
        moved = not Path(package.origin or "").with_name("bench_serving.py").exists()  # from 1.0
        self.command = [sys.executable, "-um", "sglang.benchmark.serving" if moved else "sglang.bench_serving"]

    def measure(self, argv: list[str], folder: Path) -> ToolResult:
        file = folder / "sglang.jsonl"
        argv = [*self.command, *argv, "--output-file", str(file)]
        fix = "see the workers' logs; without internet, use random-ids"
        announced = common.execute(argv, "run SGLang's benchmark", fix, cue="Starting main benchmark run")
        export = read_json(file)
        failed = sum(map(bool, export["errors"]))
        sent = len(export["errors"])
        if not announced:
            return ToolResult(file, failed, sent)
        start_time = announced + 1  # it sleeps for a second first
        return ToolResult(file, failed, sent, start_time, start_time + export["duration"])


_TOOLS: dict[str, type[AiperfTool | SglangTool]] = {"aiperf": AiperfTool, "sglang": SglangTool}


def setup(spec: Replay) -> None:
    if spec.trace:
        _provide(spec.trace)
        if spec.seed_flag:
            _require_generated_prompts(Path(spec.trace.path))
    command = _TOOLS[spec.client](spec).command
    common.execute([*command, "--help"], f"start {spec.client}", "mend its installation", quiet=True)


def _provide(trace: Trace) -> None:
    if trace.url:
        try:
            with urllib.request.urlopen(trace.url, timeout=120) as answer:
                publish(Path(trace.path), answer.read())
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"cannot fetch {trace.url} ({error}); give a copy as trace_file") from None
    if not Path(trace.path).exists():
        raise UserError(f"the client cannot see {trace.path}; mount its folder with container_mounts")


def _require_generated_prompts(trace: Path) -> None:
    """A new seed gives new prompts only where the trace has lengths and hashes, rather than text."""
    with trace.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if _LITERAL_PROMPT.search(line):
                raise UserError(
                    f"{trace}:{number}: a prompt given as text may be in the standing server's cache; "
                    "replay this trace on a deployment of its own"
                )


def run(spec: Replay) -> None:
    pending = _assigned(spec.invocations)
    if not pending:
        return
    tool = _TOOLS[spec.client](spec)
    common.raise_file_limit()
    control.send(control.PhaseChange(Phase.WARMUP, pending[0].concurrency))
    for number in range(_WARMUP_REQUESTS):  # not from the trace, whose prompts would then be cached
        body = {"model": spec.to.model, "prompt": f"{number} warm " * 16, "max_tokens": 8}
        web.request(f"{spec.to.url}/v1/completions", body)
    failures = []
    for invocation in pending:
        failed = _measure(spec, tool, invocation, _WARMUP_REQUESTS if invocation is pending[0] else 0)
        if failed:
            failures.append(f"{failed} in {invocation.folder}")
    if failures:
        raise UserError(f"requests failed: {', '.join(failures)}; see the workers' logs")


def _assigned(invocations: list[Invocation]) -> list[Invocation]:
    assignment = control.assignment()
    if assignment is None:
        return invocations
    return [each for each in invocations if each.concurrency is None or each.concurrency in assignment.concurrencies]


def _measure(spec: Replay, tool: AiperfTool | SglangTool, invocation: Invocation, sent_before: int) -> int:
    """Make and report one measurement, and return how many of its requests failed."""
    concurrency = invocation.concurrency
    folder = Path(spec.to.output, invocation.folder)
    folder.parent.mkdir(exist_ok=True)
    folder.mkdir(exist_ok=True)
    common.post_all(spec.before)
    control.send(control.PhaseChange(Phase.MEASURE, concurrency))
    argv = list(invocation.argv)
    if spec.seed_flag:
        argv.append(f"{spec.seed_flag}={random.randrange(1 << 31)}")
    try:
        result = tool.measure(argv, folder)
    except (UserError, OSError) as error:
        control.send(control.Measured(concurrency, Status.FAILED, (), (str(folder),), str(error)))
        raise
    control.send(control.PhaseChange(Phase.IDLE, concurrency))
    control.send(
        control.Measured(
            concurrency=concurrency,
            status=Status.FAILED_REQUESTS if result.failed else Status.OK,
            results=(str(result.file),),
            attachments=(str(folder),),
            error=f"{result.failed} requests failed" if result.failed else "",
            start_time=result.start_time,
            end_time=result.end_time,
            requests=None if result.sent is None else sent_before + result.sent,
        )
    )
    return result.failed


if __name__ == "__main__":
    sys.exit(common.main(Replay, setup, run))
