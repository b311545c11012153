"""`submit`, `--extend`, `results` and `report` on a very large sweep, beside an earlier release.

    BASELINE=/path/to/venv/bin/srtslurm python perf/bench_scale.py [POINTS] [submit] [extend] [read]

Slurm's commands are stand-ins that answer at once, and their own CPU time is left out. The run that is read is one
simulated point of four measurements, which each release measures for itself, and which is then multiplied.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from srtslurm.rundir import records
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status
from tests.results.builders import client_result, record, write

OURS = str(Path(sys.executable).with_name("srtslurm"))
BASELINE = os.environ.get("BASELINE")
FLAGS = {f"flag-{number}": number for number in range(20)}
RECIPE = {
    "schema": 2,
    "name": "scale",
    "model": {"path": "/", "container": "/bin/sh"},
    "resources": {"gpu_type": "gb200", "gpus_per_node": 4},
    "topology": "1p3d",
    "roles": {role: {"args": {"tensor-parallel-size": 4, **FLAGS}} for role in ("prefill", "decode")},
    "benchmark": {"type": "sa-bench", "isl": 1024, "osl": 128, "concurrencies": [2, 4, 8, 16]},
}
STAND_INS = {
    "sbatch": r'for last; do :; done; printf "$$|PENDING|Priority|$last\037name\037\n" >>"$0.queue"; echo $$',
    "squeue": 'cat "${0%/*}/sbatch.queue"',
    "scontrol": "exit 1",
}


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    mb: float

    def __str__(self):
        return f"{self.cpu_s:6.2f} CPU s {self.mb:6,.0f} MB"


def cost(folder, *argv):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=errors)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        own_ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(argv)} failed:\n{errors.read()[-2000:]}")
    return Cost(sum(map(int, own_ticks)) / os.sysconf("SC_CLK_TCK"), usage.ru_maxrss / 1024)


def show(label, ours, theirs):
    line = f"{label:<28} {ours}"
    if theirs:
        line += f"   the baseline {theirs}   {theirs.cpu_s / ours.cpu_s:.1f}x"
    print(line, flush=True)


def write_sweep(path, points):
    caps = [64 + index for index in range(points)]
    varied = {"roles": {"decode": {"args": {"max-running-requests": caps}}}}
    path.write_text(yaml.safe_dump({"schema": 2, "base": RECIPE, "zip_override_caps": varied}))


def submit(folder, points):
    write_sweep(folder / "sweep.yaml", points)
    ours = cost(folder, OURS, "submit", "sweep.yaml", "--no-preflight", "--output", "ours")
    theirs = BASELINE and cost(folder, BASELINE, "submit", "sweep.yaml", "--no-preflight", "--output", "theirs")
    show(f"submit, {points:,} points", ours, theirs)


def extend(folder, points):
    points = min(points, 2000)
    (folder / "bin/sbatch.queue").write_text("")
    write_sweep(folder / "grown.yaml", points)
    cost(folder, OURS, "submit", "grown.yaml", "--no-preflight", "--output", "grown")
    extend_thrice(folder, points, "queued")
    for path in (folder / "grown/points").iterdir():
        finish(PointDir(path))
    (folder / "bin/sbatch.queue").write_text("")
    extend_thrice(folder, points + 3, "finished")


def extend_thrice(folder, points, state):
    extending = []
    checking = []
    for added in (1, 2, 3):
        write_sweep(folder / "grown.yaml", points + added)
        extending.append(cost(folder, OURS, "submit", "grown.yaml", "--no-preflight", "--extend", "grown").cpu_s)
        checking.append(cost(folder, OURS, "check", "grown.yaml").cpu_s)
    assert len(list((folder / "grown/points").iterdir())) == points + 3
    ratio = min(extending) / min(checking)
    print(f"--extend by one of {points:,} {state} points: {min(extending):.2f} CPU s, {ratio:.2f} times check")


def finish(point):
    for concurrency in RECIPE["benchmark"]["concurrencies"]:
        result = write(point.logs / f"results_concurrency_{concurrency}.json", client_result(concurrency))
        record(point, 0, concurrency, files=[result])
    point.state.write_bytes(records.encode(State(Status.OK, "7", submission=1, attempt=1, started=1, ended=2)))


def multiplied_run(folder, program, name, points):
    """A run of copies of one point, which differ in one setting. Both formats have the files that this edits."""
    write_sweep(folder / "one.yaml", 1)
    cost(folder, program, "submit", "one.yaml", "--local", "--simulate", "--output", f"{name}-one")
    one = folder / f"{name}-one"
    (original,) = (one / "points").iterdir()
    facts = json.loads((original / "point.json").read_text())
    linked = [
        path.relative_to(original)
        for path in original.rglob("*")
        if path.suffix in (".json", ".jsonl", ".parquet") and path.name != "point.json" and "files" not in path.parts
    ]
    names = [f"scale_{index}" for index in range(points)]
    for index, point_name in enumerate(names):
        point = folder / name / "points" / point_name
        for parent in {path.parent for path in linked}:
            (point / parent).mkdir(parents=True, exist_ok=True)
        for path in linked:
            os.link(original / path, point / path)
        swept = {"decode.max-running-requests": 64 + index}
        own = {"name": point_name, "job": point_name, "zip_index": index, "settings": swept}
        (point / "point.json").write_text(json.dumps(facts | own | {"deployment": facts["deployment"] | swept}))
    manifest = json.loads((one / "run.json").read_text())
    manifest |= {"points": names, "jobs": names, "members": {each: [each] for each in names}}
    (folder / name / "run.json").write_text(json.dumps(manifest))
    return name


def read(folder, points):
    our_run = multiplied_run(folder, OURS, "our-run", points)
    their_run = BASELINE and multiplied_run(folder, BASELINE, "their-run", points)
    for command in ("results", "report"):
        ours = cost(folder, OURS, command, our_run)
        theirs = BASELINE and cost(folder, BASELINE, command, their_run)
        show(f"{command}, {points:,} points", ours, theirs)


def main():
    parts = {part.__name__: part for part in (submit, extend, read)}
    points = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 20_000)
    if not BASELINE:
        print("BASELINE is not set, so there is no comparison with it")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bin").mkdir()
        for program, script in STAND_INS.items():
            (folder / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / program).chmod(0o755)
        for part in [word for word in sys.argv[1:] if not word.isdecimal()] or parts:
            parts[part](folder, points)


if __name__ == "__main__":
    main()
