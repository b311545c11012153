"""Runs a benchmark's planned steps from the zipapp, against a scripted server."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from srtslurm.benchmarks import BENCHMARKS
from srtslurm.benchmarks.base import Target
from srtslurm.benchmarks.loads import load_facts, load_steps
from srtslurm.engines.base import Shape
from srtslurm.jobs import zipapp as archive
from srtslurm.rundir import control, records, tokens
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status

OLDEST_PYTHON = Path(__file__).parents[2] / ".tools/python3.9/bin/python3"
FACTS = Facts("p", "d", (), model="org/model", total_gpus=8, gpu_type="mi325x", topology="1a", backend="vllm")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(None)

    def do_POST(self):
        self.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def reply(self, body):
        self.server.seen.append((self.path, body))
        status, answer = self.server.answer(self.path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Set its `answer` to a function of path and body that gives a status and a reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url, server.answer = [], f"http://127.0.0.1:{server.server_port}", lambda *_: (200, {})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def zipapp(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "srtslurm.pyz").write_bytes(archive.zipapp())
    return path


class Job:
    def __init__(self, folder, zipapp, url):
        self.point, self.url, self.programs = PointDir(folder / "point"), url, folder / "bin"
        self.values = {
            tokens.LOGS: self.point.logs,
            tokens.POINT: self.point.path,
            tokens.FILES: folder / "files",
            tokens.SCRATCH: folder / "scratch",
            tokens.CACHE: folder / "cache",
            tokens.JOB_ID: "7",
            tokens.ZIPAPP: zipapp,
            tokens.PYTHON: OLDEST_PYTHON if OLDEST_PYTHON.exists() else sys.executable,
        }
        for path in (self.point.logs, self.programs, folder / "files", folder / "scratch"):
            path.mkdir(parents=True)
        records.write(self.point.facts, FACTS)
        records.write(self.point.state, State(Status.RUNNING))
        self.measured = []  # what the clients have reported

    def target(self, **changes):
        usual = {"node": 0, "container": None, "prepared": (), "env": {}, "gpus": {"agg": 8}, "shape": Shape()}
        return Target(self.url, "served", "/model", **{"capacity": None, "workers": [], **usual, **changes})

    def steps(self, *sections, **changes):
        benchmarks = [BENCHMARKS[section["type"]].model_validate(section) for section in sections]
        return load_steps(benchmarks, load_facts(benchmarks), lambda *_: self.target(**changes))

    def run(self, steps, concurrencies=None):
        """Runs steps until one fails. Gives that step's name and its output, or None and the last one's."""
        env = os.environ | {"PATH": f"{self.programs}:{os.environ['PATH']}"}
        if concurrencies is not None:
            env[control.ASSIGNMENT] = str(self.values[tokens.FILES] / "assignment")
            records.write(Path(env[control.ASSIGNMENT]), control.Assignment(concurrencies))
        for step in steps:
            for name, text in step.files.items():
                (self.values[tokens.FILES] / name).write_text(self.fill(text))
            done = subprocess.run(
                list(map(self.fill, step.argv)), env=env | step.env, input="\n", capture_output=True, text=True
            )
            assert "Traceback" not in done.stderr, done.stderr
            marked = [line.removeprefix(control.MARK) for line in done.stdout.splitlines() if control.MARK in line]
            self.measured += [each for each in map(control.parse, marked) if isinstance(each, control.Measured)]
            if done.returncode:
                return step.name, done.stdout + done.stderr
        return None, done.stdout + done.stderr

    def fill(self, text):
        return tokens.PATTERN.sub(lambda token: str(self.values[token[0]]), text)

    def install(self, name, source):
        (self.programs / name).write_text(f"#!{sys.executable} -S\n{source}")
        (self.programs / name).chmod(0o755)

    def report(self, kind):
        return json.loads((self.point.logs / kind / "accuracy_report.json").read_text())


@pytest.fixture
def job(tmp_path, zipapp, server):
    return Job(tmp_path, zipapp, server.url)
