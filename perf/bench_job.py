"""A whole 1p3d job on the test cluster, beside srtctl: from the submit command until the job has left the queue.

    SRTCTL=/path/to/srtctl SRTCTL_ROOT=/path/to/srt-slurm python perf/bench_job.py

Both run one recipe, on real Dynamo with mocker workers. It needs root and bubblewrap, which stands in for pyxis by
showing this machine's own files with the container's mounts. SRTCTL_ROOT is a checkout in which `make setup` has run.
IMAGE_BIN is the folder of the "image's" python3: it needs Dynamo, and for srtctl sa-bench's libraries too.
BASELINE names another release's srtslurm command to run as well.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parent.parent
MINI_SLURM = ROOT / "tests/tools/mini-slurm"
IMAGE_BIN = os.environ.get("IMAGE_BIN", ROOT / ".tools/dynamo/bin")
ROUNDS = int(os.environ.get("ROUNDS", 3))
CONCURRENCIES = [8, 32, 64]

SRUN = """#!/bin/bash
options=() mounts=
while [[ $1 == --* ]]; do
    option=$1; shift
    case $option in  # srtctl gives these their value as the next word
        --jobid | --nodes | --ntasks | --nodelist | --output | --mpi | --container-image | --container-mounts)
            option+="=$1"; shift ;;
    esac
    case $option in
        --container-mounts=*) mounts=${option#*=} ;;
        --container-* | --no-container-*) ;;
        *) options+=("$option") ;;
    esac
done
[[ -n $mounts ]] || exec /usr/bin/srun "${options[@]}" "$@"
binds=()
for folder in /*; do binds+=(--dev-bind-try "$folder" "$folder"); done
for mount in ${mounts//,/ }; do IFS=: read -r source target _ <<<"$mount"; binds+=(--bind "$source" "$target"); done
exec /usr/bin/srun "${options[@]}" bwrap "${binds[@]}" --setenv PATH "$IMAGE_BIN:$PATH" "$@"
"""


def write_site(folder: Path) -> None:
    (folder / "bin").mkdir()
    (folder / "bin/srun").write_text(SRUN)
    (folder / "bin/srun").chmod(0o755)
    (folder / "image.sqsh").touch()
    workers = {"prefill_nodes": 1, "prefill_workers": 1, "decode_nodes": 3, "decode_workers": 3}
    named = {"model-name": "tokenizer"}  # srtctl asks for the name of the model's folder
    recipe = {
        "name": "job",
        "model": {"path": str(ROOT / ".tools/tokenizer"), "container": f"{folder}/image.sqsh", "precision": "fp8"},
        "resources": {"gpu_type": "gb200", "gpus_per_node": 4, **workers},
        "slurm": {"account": "none", "partition": "batch", "time_limit": "00:10:00"},
        "frontend": {"type": "dynamo", "enable_multiple_frontends": False},
        "backend": {"type": "mocker", "speedup_ratio": 10, "mocker_config": {"prefill": named, "decode": named}},
        "dynamo": {"install": False},
        "benchmark": {"type": "sa-bench", "isl": 4096, "osl": 128, "concurrencies": CONCURRENCIES},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(recipe))
    cluster = {"network_interface": "eth0", "use_segment_sbatch_directive": False}
    if root := os.environ.get("SRTCTL_ROOT"):
        cluster["srtctl_root"] = root
    (folder / "srtslurm.yaml").write_text(yaml.safe_dump(cluster))


def time_job(argv: list[str], output: Path) -> float:
    start = time.monotonic()
    subprocess.run([*argv, "--no-preflight", "--output", output], check=True, capture_output=True)
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.1)
    seconds = time.monotonic() - start
    if len(list(output.rglob("results_concurrency_*.json"))) != len(CONCURRENCIES):
        logs = [*output.rglob("sweep_*.log"), *output.rglob("benchmark.*[gt]")]
        endings = "\n".join(path.read_text()[-1500:] for path in logs)
        sys.exit(f"{argv[0]} did not measure every concurrency:\n{endings}")
    return seconds


def main() -> None:
    tools = {"srtslurm": [str(Path(sys.executable).with_name("srtslurm")), "submit", "job.yaml"]}
    if baseline := os.environ.get("BASELINE"):
        tools["baseline"] = [baseline, "submit", "job.yaml"]
    if srtctl := os.environ.get("SRTCTL"):
        tools["srtctl"] = [srtctl, "apply", "-f", "job.yaml"]
    times: dict[str, list[float]] = {name: [] for name in tools}
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        write_site(folder)
        start = [MINI_SLURM, "start", folder / "slurm", "4", "4"]
        started = subprocess.run(start, env=os.environ | {"MINI_SLURM_NETNS": "1"}, capture_output=True, text=True)
        if started.returncode:
            print(f"not measured: {started.stderr.strip()}")
            return
        os.chdir(folder)
        os.environ.update(SLURM_CONF=f"{folder}/slurm/slurm.conf", IMAGE_BIN=str(IMAGE_BIN), HF_HUB_OFFLINE="1")
        os.environ.update(PATH=f"{folder}/bin:{os.environ['PATH']}:/usr/sbin", DO_NOT_TRACK="1")
        try:
            for number in range(ROUNDS):
                for tool in sorted(tools, reverse=bool(number % 2)):  # so that none is always first
                    times[tool].append(time_job(tools[tool], folder / f"{tool}-{number}"))
        finally:
            subprocess.run([MINI_SLURM, "stop", folder / "slurm"], check=True)
    print(f"A whole 1p3d job, {ROUNDS} rounds; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    for tool, seconds in times.items():
        print(f"  {tool:10}{statistics.median(seconds):6.1f} s  ({min(seconds):.1f} to {max(seconds):.1f})")


if __name__ == "__main__":
    main()
