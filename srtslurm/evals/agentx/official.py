"""Runs the official client: once to prepare its data, and once for each measurement."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import queue
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from srtslurm.cache.entries import digest
from srtslurm.errors import UserError
from srtslurm.evals import common, tools
from srtslurm.evals.agentx import launcher, memory
from srtslurm.evals.spec import Agentic
from srtslurm.rundir import control
from srtslurm.rundir.files import publish
from srtslurm.rundir.measurement import fingerprint_of
from srtslurm.rundir.state import Phase

_PHASE = re.compile(r"Phase (warmup|profiling) \(\w+\) (started|sending complete \| sent=([\d,]+)|complete)")
_TOKENIZER_FILES = ("tokeniz*", "special_tokens*", "vocab*", "merges*", "*.model", "*.tiktoken")
_FIX = "check agentx_args, the traces and the tokenizer; without internet, give traces, or an HF_HOME with the corpus"


def prepare(spec: Agentic) -> None:
    """Leave the prepared traces on this node, from the site's cache if any job has prepared them before."""
    folder = _data_folder(spec)
    with memory.site_cache(spec).claim(f"tools/agentx-data-{_data_key(spec)}", f"AgentX's {spec.source}") as draft:
        if draft:
            _rehearse(spec)
            shutil.copytree(folder, draft / "data", ignore=shutil.ignore_patterns("*.lock"))
            return
    tools.provide(spec.tool, spec.to.scratch)
    if entry := memory.site_cache(spec).find(f"tools/agentx-data-{_data_key(spec)}"):
        shutil.copytree(entry / "data", folder, dirs_exist_ok=True)


def _rehearse(spec: Agentic) -> None:
    with tempfile.TemporaryDirectory(dir=spec.to.scratch) as output:
        argv = [*_command(spec, "prepare"), "--concurrency=1", "--no-server-metrics", f"--output-artifact-dir={output}"]
        done = subprocess.run(
            argv, env=_environment(spec), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    print(done.stdout.partition(launcher.PREPARED)[0], flush=True)
    if launcher.PREPARED not in done.stdout:
        raise UserError(f"cannot prepare the traces ({common.last_complaint(done.stdout.splitlines())}); {_FIX}")


def _data_folder(spec: Agentic) -> Path:
    return Path(spec.to.scratch, f"agentx-data-{_data_key(spec)}")


def _data_key(spec: Agentic) -> str:
    """The client's own key has only the tokenizer's path, where another model may lie tomorrow."""
    files = sorted({path for pattern in _TOKENIZER_FILES for path in Path(spec.tokenizer).glob(pattern)})
    tokenizer = [fingerprint_of(path) for path in files if path.is_file()]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AIPERF_DATASET_WEKA"))
    return digest(spec.tool.packages, spec.data_flags, tokenizer, memory.corpus_key(spec.source, spec.local), settings)


def _command(spec: Agentic, mode: str) -> list[str]:
    script = Path(spec.to.scratch, "agentx-launcher", "launcher.py")
    publish(script, pkgutil.get_data("srtslurm.evals.agentx", "launcher.py") or b"")
    python = tools.provide(spec.tool, spec.to.scratch).python
    return [python, "-u", str(script), mode, "profile", *spec.data_flags, *spec.load_flags]


def _environment(spec: Agentic) -> dict[str, str]:
    env = dict(os.environ)
    # On one file system, the client links to its prepared data rather than copying it.
    env["AIPERF_DATASET_MMAP_CACHE_DIR"] = str(_data_folder(spec))
    env["AIPERF_DATASET_MMAP_BASE_PATH"] = spec.to.scratch
    env["AIPERF_DATASET_MMAP_CACHE_ENABLED"] = "true"
    if not spec.local:
        env["HF_HUB_CACHE"] = str(memory.hub_cache(spec))
        if Path(env["HF_HUB_CACHE"]).is_relative_to(spec.to.scratch):  # home folders are small
            env.setdefault("HF_DATASETS_CACHE", f"{spec.to.scratch}/datasets")
    if Path(spec.tokenizer).is_dir() and "HF_HUB_OFFLINE" in env:
        # agentx-harness 1.0.12 refuses a tokenizer's folder under this variable.
        env["HF_DATASETS_OFFLINE"] = env.pop("HF_HUB_OFFLINE")
    env.pop(control.DESCRIPTOR, None)
    return env


class OfficialClient:
    """One measurement. Its processes start at once, and send nothing until `measure` is called."""

    def __init__(self, spec: Agentic, lanes: int, folder: Path) -> None:
        self._lanes = lanes
        argv = [*_command(spec, "hold"), f"--concurrency={lanes}", f"--output-artifact-dir={folder}"]
        if spec.metrics_urls:
            argv += ["--server-metrics", *spec.metrics_urls]
        self._process = subprocess.Popen(
            argv,
            env=_environment(spec),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._copy_output, daemon=True).start()

    def _copy_output(self) -> None:
        for line in self._process.stdout or ():
            print(line, end="", flush=True)
            self._lines.put(line)
        self._lines.put(None)

    def measure(self) -> int | None:
        """Run to the end, and return how many requests the client says that it sent. Raises UserError."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has failed already, and its output says why
            self._process.stdin.write("\n")
            self._process.stdin.flush()
        output = []
        sent = {}
        for line in iter(self._lines.get, None):
            output.append(line)
            match = _PHASE.search(line)
            if not match:
                continue
            phase, event, count = match.groups()
            if count:
                sent[phase] = int(count.replace(",", ""))
            elif phase == "profiling":
                control.send(control.PhaseChange(Phase.MEASURE if event == "started" else Phase.IDLE, self._lanes))
        if self._process.wait():
            raise UserError(f"the AgentX client failed ({common.last_complaint(output)}); see its log and the workers'")
        return sum(sent.values()) if "profiling" in sent else None
