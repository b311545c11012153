"""Points built by hand, small recipes, and ways to look at a run."""

import json
import random
import time
from pathlib import Path

import yaml

from srtslurm.jobs.status import Tracker, points_of
from srtslurm.planning.records import AllocationRequest, PlannedPoint
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.steps import Plan, Step

AWKWARD = [
    *"'\"\\$`(){}[]<>|&;#*?!~%=, \t\n",
    "$(touch pwned)",
    "`touch pwned`",
    "${HOME}",
    '{"a":1}',
    "%j",
    "é",
    "名",
    "🙂",
]
AWKWARD += ["{{ x }}", "{% if %}", "\n#SBATCH --nodes=9\n", " hetjob ", "--", "a", "0"]


def awkward_text(rng: random.Random, without=""):
    pieces = [piece for piece in AWKWARD if not set(piece) & set(without)]
    return "".join(rng.choices(pieces, k=rng.randint(1, 12)))


def point(name="p", *, argv=("true",), env=None, worker="", nodes=(1,), limit_s=600, directives=None, **more):
    """A point that runs one task. `worker` adds a service, and tells deployments apart."""
    facts = Facts(name, f"deployment of {name}", (), file="sweep.yaml", nodes=sum(nodes), gpus_per_node=4, total_gpus=4)
    steps = [Step("task", "check", tuple(argv), (0,), service=False, env=env or {})]
    if worker:
        steps.append(Step("agg-0", "agg", ("sleep", "600"), (0,), worker=0, env={"KIND": worker}))
    allocation = AllocationRequest(nodes, limit_s, directives or {}, segment=more.pop("segment", None))
    return PlannedPoint(facts, Plan(name, tuple(steps), url=""), allocation, {"name": name}, **more)


def recipe(path, *, concurrencies=(2, 4), variants=None, **sections):
    """A one-node disaggregated deployment."""
    base = {
        "name": path.stem,
        "model": {"path": "/models/small", "container": "/images/sglang.sqsh", "precision": "fp8"},
        "resources": {"gpu_type": "gb300", "gpus_per_node": 4},
        "engine": "sglang",
        "roles": {
            "prefill": {"nodes": 1, "workers": 1, "gpus": 2, "args": {"tp-size": 2}},
            "decode": {"nodes": "colocate", "workers": 1, "gpus": 2, "args": {"tp-size": 2}},
        },
        "benchmark": {"type": "sa-bench", "isl": 128, "osl": 32, "concurrencies": list(concurrencies)},
    } | sections
    path.write_text(yaml.safe_dump({"schema": 2} | ({"base": base} | variants if variants else base), sort_keys=False))
    return path


def track(folder):
    return Tracker.open(folder.path)


def point_statuses(folder):
    return points_of(track(folder).poll())


def statuses(cli, run):
    lines = cli("status", run, "--json", status=None).stdout.splitlines()
    return {each["name"]: each for each in map(json.loads, lines)}


def measurements(run):
    """Every measurement that was ok, to the bytes of its file."""
    files = {path: path.read_bytes() for path in Path(run).glob("points/*/logs/*/results_concurrency_*.json")}
    return {path: data for path, data in files.items() if json.loads(data)["status"] == "ok"}


def processes(run):
    """The live processes that have the run's folder in their command line, as all of a simulated job's do."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            argv = path.read_bytes().decode(errors="replace").split("\0")
        except OSError:
            continue
        if any(word.startswith(f"{run}/") for word in argv):
            found[int(path.parent.name)] = argv
    return found


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value
