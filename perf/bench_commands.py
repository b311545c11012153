"""Every command that needs no cluster, and every public function, on a usual sweep and on larger ones.

    python perf/bench_commands.py [--only PATTERN] [POINTS...]

Each runs once, so the first to need a module also compiles it. The results that they read are made up.
A point has four measurements, each with its requests and 30 engine samples.
"""

import argparse
import dataclasses
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import srtslurm  # noqa: E402
from srtslurm.rundir import records  # noqa: E402
from srtslurm.rundir.points import read_facts, read_point  # noqa: E402
from tests.planning.recipes import SCHEMA_1  # noqa: E402
from tests.results.builders import Run, sample  # noqa: E402

CONCURRENCIES = (4, 8, 16, 32)
STEPS = ("prefill_0", "decode_0", "decode_1")
FLAGS = {f"decode.flag-{number}": number for number in range(60)}
ORIGINALS = 7  # points with figures of their own; the others link to their logs
LOG_LINES = 500  # for each point
COMMANDS = (
    *("--help", "schema", "check sweep.yaml", "migrate sweep.yaml", "dry-run sweep.yaml"),
    *("dry-run sweep.yaml --json", "dry-run sweep.yaml --commands", "dry-run sweep.yaml --pack"),
    "dry-run sweep.yaml --local --simulate -o frozen",
    *("status runs/a", "logs runs/a", "wait runs/a", "resume runs/a", "cancel runs/a", "list runs"),
    *("results runs/a", "results runs/a --pareto", "results runs/a --best interactivity=40"),
    *(f"results runs/a --format {kind}" for kind in ("csv", "json", "parquet", "inferencex")),
    *("report runs/a", "compare runs/a runs/b", "trend runs"),
)


def write_sweep(path, points):
    caps = [64 + index for index in range(points)]
    varied = {"backend": {"sglang_config": {"decode": {"max-running-requests": caps, "cuda-graph-max-bs": caps}}}}
    base = yaml.safe_load(SCHEMA_1)
    base["resources"] |= {"decode_nodes": 8, "decode_workers": 8}
    path.write_text(yaml.safe_dump({"base": base, "zip_override_caps": varied}))


def write_run(path, points, seed):
    run = Run(path)
    rng = np.random.default_rng(seed)
    originals = []
    for index in range(points):
        cap = {"decode.max-running-requests": 64 + index}
        point = run.point(index, CONCURRENCIES, measured=[], settings=cap, deployment=FLAGS | cap)
        if index >= ORIGINALS:
            copy_measurements(originals[index % ORIGINALS], point)
            continue
        for concurrency in CONCURRENCIES:
            run.measure_requests(point, concurrency, rng.normal(20 + index, 0.2, 10 * concurrency))
            values = {"running_requests": concurrency / 2, "queued_requests": 1.0, "kv_usage": 0.4}
            for step in STEPS:
                sample(point, concurrency, step, lambda _, values=values: values)
        originals.append(read_point(point))
    run.save()


def copy_measurements(original, point):
    shutil.copytree(original.folder.logs, point.logs, copy_function=os.link, dirs_exist_ok=True)
    facts = read_facts(point)
    point.measurements.mkdir()
    for record in original.measurements.values():
        own_id = facts.measurement_id(facts.loads[0], record.concurrency)
        own = dataclasses.replace(record, id=own_id, deployment_id=facts.deployment_id)
        point.measurement(own_id).write_bytes(records.encode(own))


def time_command(folder, line):
    """Its CPU seconds, and its most memory if that exceeds this script's, which a child is charged with too."""
    argv = [Path(sys.executable).with_name("srtslurm"), *line.split()]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"srtslurm {line} failed:\n{errors.read()[-2000:]}")
    seconds = f"{usage.ru_utime + usage.ru_stime:7.2f} s"
    if usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        return seconds
    return f"{seconds} {usage.ru_maxrss // 1024:6,} MB"


def time_functions(folder, points, only):
    run = folder / "runs/a"
    log = folder / "engine.log"
    log.write_text("Decode batch, #running-req: 31, token usage: 0.42\n" * LOG_LINES * points)
    calls = {
        "plan": lambda _: srtslurm.plan(folder / "sweep.yaml"),
        "Run.status": lambda _: srtslurm.Run(run).status(),
        "load_results": lambda _: srtslurm.load_results(run),
        "load_requests": srtslurm.load_requests,
        "load_metrics": srtslurm.load_metrics,
        "load_costs": srtslurm.load_costs,
        "pool_repeats": srtslurm.pool_repeats,
        "pareto": srtslurm.pareto,
        "best_under_slo": lambda frame: srtslurm.best_under_slo(frame, median_tpot_ms=25),
        "inferencex_records": srtslurm.inferencex_records,
        "write_report": lambda frame: srtslurm.write_report(frame, folder / "page.html"),
        "compare": lambda frame: srtslurm.compare(frame, folder / "runs/b"),
        "trend": lambda _: srtslurm.trend(folder / "runs"),
        "read_engine_log": lambda _: srtslurm.read_engine_log(log),
    }
    chosen = {name: call for name, call in calls.items() if re.search(only, f"{name}()")}
    frame = srtslurm.load_results(run) if chosen else None
    for name, call in chosen.items():
        start = time.process_time()
        call(frame)
        print(f"  {name + '()':<58}{time.process_time() - start:7.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("points", type=int, nargs="*", default=[13, 200])
    parser.add_argument("--only", default="", help="time only the commands and functions that match this")
    arguments = parser.parse_args()
    commands = [line for line in COMMANDS if re.search(arguments.only, f"srtslurm {line}")]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {points: Path(scratch, str(points)) for points in arguments.points}
        # A child begins with its parent's memory, so all commands run before a frame has been loaded here.
        for points, folder in folders.items():
            write_run(folder / "runs/a", points, seed=1)
            write_run(folder / "runs/b", points, seed=2)
            write_sweep(folder / "sweep.yaml", points)
            print(f"{points:,} points: CPU time and most memory")
            for line in commands:
                print(f"  srtslurm {line:<49}{time_command(folder, line)}", flush=True)
        for points, folder in folders.items():
            print(f"{points:,} points: CPU time")
            time_functions(folder, points, arguments.only)


if __name__ == "__main__":
    main()
