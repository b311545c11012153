"""Our own overhead on an 18-node job: its time in Slurm, less the workers' start-up, warming up and measuring.

The flagship's 1p17d point runs simulated on the test cluster, which needs root. The workers' start-up runs from the
first one's srun until the last is ready, so it hides srun's own delay. The last line bounds that from above: it
leaves out only the simulated load time, and so also counts starting 18 simulators on this machine's cores.
"""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MINI_SLURM = ROOT / "tests/tools/mini-slurm"
SRTSLURM = Path(sys.executable).with_name("srtslurm")
POINT = f"{ROOT}/configs/gb300-fp4-glm5-8k1k.yaml:zip_override_8k1k_lowlat[4]"
LOAD_S = 3
ROUNDS = 5


def when(condition) -> float:
    deadline = time.time() + 120
    while not condition():
        if time.time() > deadline:
            sys.exit("the job is stuck")
        time.sleep(0.02)
    return time.time()


def cpu_s(*argv) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([SRTSLURM, *argv], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def one_job(run: Path) -> dict[str, float]:
    def state() -> dict:
        return next((json.loads(path.read_text()) for path in run.glob("points/*/state.json")), {})

    argv = [SRTSLURM, "submit", POINT, "--simulate", "--set", f"simulation.load_time_s={LOAD_S}", "--output", run]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        began = when(lambda: any(run.glob("jobs/*/sweep_*.log")))  # Slurm opens it as the script starts
    when(lambda: state().get("ended"))
    ended = when(lambda: not subprocess.check_output(["squeue", "--noheader"]))
    if state()["status"] != "ok":
        sys.exit(f"the job failed: {state()['failure']}")
    timeline = state()["timeline"]
    busy = [(a["start"], b["start"]) for a, b in itertools.pairwise(timeline) if a["phase"] in ("warmup", "measure")]
    workers = [step for step in state()["steps"].values() if step["role"] in ("prefill", "decode")]
    launched, ready = min(step["started"] for step in workers), max(step["ready"] for step in workers)
    overhead = ended - began - (ready - launched) - sum(end - start for start, end in busy)
    return {
        "until the workers' launch": launched - began,
        "ready to first request": busy[0][0] - ready,
        "after the last request": ended - busy[-1][1],
        "overhead": overhead,
        "with the workers' start-up": overhead + ready - launched - LOAD_S,
    }


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        cluster = Path(folder, "slurm")
        started = subprocess.run(
            [MINI_SLURM, "start", cluster, "18", "4"],
            env=os.environ | {"MINI_SLURM_NETNS": "1"},
            capture_output=True,
            text=True,
        )
        if started.returncode:
            print(f"not measured: {started.stderr.strip()}")
            return
        os.environ["SLURM_CONF"] = str(cluster / "slurm.conf")
        os.chdir(folder)  # away from any cluster file
        try:
            rounds = [one_job(Path(folder, f"run{number}")) for number in range(ROUNDS)]
            status_s = min(cpu_s("status", "run0") for _ in range(ROUNDS))
            submit_s = cpu_s("submit", POINT.partition(":")[0], "--simulate")
        finally:
            subprocess.run([MINI_SLURM, "stop", cluster], check=True)
    print(f"18-node job, simulated, {ROUNDS} rounds; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    for name in rounds[0]:
        times = [each[name] for each in rounds]
        print(f"  {name:28}{statistics.median(times):5.2f} s  ({min(times):.2f} to {max(times):.2f})")
    print(f"CPU time of `submit` for the flagship's 8 points: {submit_s:.2f} s; of `status`: {status_s:.2f} s")


if __name__ == "__main__":
    main()
