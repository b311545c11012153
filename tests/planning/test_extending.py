"""An engine or a frontend is one module and one line in its registry: here each is added to a copy of the package."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.conftest import ROOT

ENGINE = """\
from typing import Literal

from srtslurm.engines.base import Engine, ServerProcess, Shape
from srtslurm.engines.flags import flags


class Novel(Engine):
    type: Literal["novel"] = "novel"

    frontends = ("sglang-router",)

    def shape(self, args):
        return Shape(context=args.get("window"))

    def launch(self, pool, serving, ports):
        processes = []
        for worker in pool.workers:
            host, port = serving.listen(worker.nodes[0], ports)
            argv = ["novel", serving.model, host, port, *flags(pool.args)]
            processes.append(ServerProcess(argv, worker.nodes, worker, worker.gpus, ports=[port], http=port))
        return processes
"""
FRONTEND = """\
from typing import Literal

from srtslurm.frontends.base import RouterFrontend, RouterProcess


class Gate(RouterFrontend):
    type: Literal["gate"] = "gate"

    engine_types = ("vllm",)

    def launch(self, workers, endpoint, serving, ports):
        return RouterProcess(["gate", endpoint.port, *(process.address for process in workers.values())])
"""


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """Plans a recipe for each (engine, frontend, flags) in the copy, and gives the points by name, and the messages."""
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(ROOT / "srtslurm", root / "srtslurm")
    for folder, name, source in (("engines", "Novel", ENGINE), ("frontends", "Gate", FRONTEND)):
        (package / folder / "added.py").write_text(source)
        registry = package / folder / "__init__.py"
        registry.write_text(registry.read_text().replace("{\n", f'{{"{name.lower()}": "added.{name}",\n'))
    cases = {
        "declared": ("novel", "sglang-router", {"window": 4096, "max-num-seqs": 8}),
        "undeclared": ("novel", "dynamo", {}),
        "short": ("novel", "sglang-router", {"window": 16}),
        "gated": ("vllm", "gate", {}),
        "ungated": ("sglang", "gate", {}),
    }
    for name, (engine, frontend, args) in cases.items():
        recipe = {
            "schema": 2,
            "name": name,
            "model": {"path": "/models/small", "container": "org/engine:v1"},
            "engine": engine,
            "frontend": {"type": frontend},
            "roles": {"agg": {"workers": 2, "gpus": 1, "args": args}},
            "benchmark": {"type": "sa-bench", "isl": 128, "osl": 32, "concurrencies": [4]},
        }
        (root / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    command = [sys.executable, "-c", "from srtslurm.cli.app import main; main()", "dry-run", "--json"]
    done = subprocess.run([*command, *(f"{name}.yaml" for name in cases)], cwd=root, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return {point["name"]: point for point in map(json.loads, done.stdout.splitlines())}, done.stderr


def commands(point, role):
    return [step["argv"] for step in point["steps"] if step["role"] == role]


def test_a_new_engine_is_planned_and_checked_with_none_of_the_optional_tables(dry_run):
    points, messages = dry_run
    assert [argv[:2] + argv[-2:] for argv in commands(points["declared"], "agg")] == [
        ["novel", "/model", "--window", "4096"]
    ] * 2
    assert "short" not in points
    assert "context of 16 tokens is shorter" in messages


def test_a_new_engine_is_refused_behind_a_frontend_that_it_does_not_declare(dry_run):
    points, messages = dry_run
    assert "undeclared" not in points
    assert "the dynamo frontend cannot serve novel workers; use one of: sglang-router [" in messages


def test_a_new_frontend_serves_the_engines_that_it_names(dry_run):
    points, messages = dry_run
    (router,) = commands(points["gated"], "frontend")
    assert router[0] == "gate"
    assert len(router) == 4
    assert "the gate frontend cannot serve sglang workers" in messages
