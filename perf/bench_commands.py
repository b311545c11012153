"""Every command that needs no cluster, and every public function, on a usual sweep and on larger ones.

    python perf/bench_commands.py [POINTS...]

The results that they read are made up.
"""

import os
import resource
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
from tests.planning.recipes import SCHEMA_1  # noqa: E402
from tests.results.builders import Run, sample  # noqa: E402

CONCURRENCIES = (4, 32, 128, 512)
STEPS = ("prefill_0", *(f"decode_{index}" for index in range(8)))
LOG_LINES = 5000  # for each point


def write_sweep(path, points):
    caps = [64 + index for index in range(points)]
    varied = {"backend": {"sglang_config": {"decode": {"max-running-requests": caps, "cuda-graph-max-bs": caps}}}}
    base = yaml.safe_load(SCHEMA_1)
    base["resources"] |= {"decode_nodes": 8, "decode_workers": 8}
    path.write_text(yaml.safe_dump({"base": base, "zip_override_caps": varied}))


def write_run(path, points):
    run, rng = Run(path), np.random.default_rng(len(path.name))
    for index in range(points):
        cap = {"decode.max-running-requests": 64 + index}
        point = run.point(index, CONCURRENCIES, measured=[], decodes=8, settings=cap, deployment=cap)
        for concurrency in CONCURRENCIES:
            run.measure_requests(point, concurrency, rng.normal(20 + index % 7, 1, 10 * concurrency))
            for step in STEPS:
                values = {"running_requests": concurrency / 8, "queued_requests": 1.0, "kv_usage": 0.4}
                sample(point, concurrency, step, lambda _, values=values: values, range(51))
    run.save()


def command_s(folder, line):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    argv, env = (
        [Path(sys.executable).with_name("srtslurm"), *line.split()],
        os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
    )
    done = subprocess.run(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"srtslurm {line} failed:\n{done.stderr[-2000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def function_s(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def measure(folder, points):
    write_sweep(folder / "sweep.yaml", points)
    write_run(run := folder / "run", points)
    write_run(other := folder / "other", points)
    (log := folder / "engine.log").write_text(
        "Decode batch, #running-req: 31, token usage: 0.42\n" * LOG_LINES * points
    )
    commands = [
        *("--help", "schema", "check sweep.yaml", "migrate sweep.yaml", "dry-run sweep.yaml"),
        *("dry-run sweep.yaml --json", "dry-run sweep.yaml --pack", "dry-run sweep.yaml --local --simulate -o frozen"),
        *("status run", "logs run", "wait run", "resume run", "cancel run", "results run"),
        *(f"results run --format {kind}" for kind in ("csv", "json", "parquet", "inferencex")),
        *("report run", "compare run other"),
    ]
    seconds = {f"srtslurm {line}": command_s(folder, line) for line in commands}
    frame = srtslurm.load_results(run)
    functions = {
        "load_results": lambda: srtslurm.load_results(run),
        "load_requests": lambda: srtslurm.load_requests(frame),
        "load_metrics": lambda: srtslurm.load_metrics(frame),
        "load_costs": lambda: srtslurm.load_costs(frame),
        "pareto": lambda: srtslurm.pareto(frame),
        "best_under_slo": lambda: srtslurm.best_under_slo(frame, median_tpot_ms=25),
        "inferencex_records": lambda: srtslurm.inferencex_records(frame),
        "compare": lambda: srtslurm.compare(frame, other),
        "read_engine_log": lambda: srtslurm.read_engine_log(log),
    }
    return seconds | {f"{name}()": function_s(call) for name, call in functions.items()}


def main():
    sizes, columns = list(map(int, sys.argv[1:])) or [13, 130], []
    for points in sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), points))
    print(f"{'CPU seconds, by points':<58}", *(f"{points:>7}" for points in sizes))
    for name in columns[0]:
        print(f"{name:<58}", *(f"{column[name]:7.2f}" for column in columns))


if __name__ == "__main__":
    main()
