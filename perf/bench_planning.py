"""dry-run and check beside srt-slurm's srtctl.

    SRTCTL=/path/to/venv/bin/srtctl python perf/bench_planning.py

srtctl's look-ups on the hub are turned off.
CPU is user + system time of the whole process tree, the least of several alternating runs, with bytecode cached.
CORPUS names a folder of published recipes that holds pr175; by default ../shared/corpus/recipes.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from srtslurm.recipe.edits import merge

ROOT = Path(__file__).resolve().parent.parent
OURS = Path(sys.executable).with_name("srtslurm")
SRTCTL = os.environ.get("SRTCTL")
CORPUS = Path(os.environ.get("CORPUS", ROOT.parent / "shared/corpus/recipes"))
PR175 = CORPUS / "pr175/recipes/gb300-fp4/glm5.yaml"

# srtctl has no command that checks many files, so this is its own validation, in one process.
VALIDATE = """
import pathlib, sys
from srtctl.core.config import validate_config_file
for path in pathlib.Path(sys.argv[1]).rglob("*.yaml"):
    validate_config_file(path)
"""

# Its dry run asks the hub about each point's model, which would time the network.
OFFLINE = """
from srtctl.cli.submit import main
from srtctl.core import validation
validation.validate_hf_model = lambda *model: validation.ValidationResult("hf_model", True, "not asked")
main()
"""


def cost(argv, folder):
    """CPU seconds and peak MB."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    process = subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status and "check" not in argv:  # some published files are faulty, and check says so
        sys.exit(f"{' '.join(map(str, argv))} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def grid(folder, points):
    """pr175's low-latency group, over ten batch caps and many memory fractions, in a form that both tools read."""
    published = yaml.safe_load(PR175.read_text())
    decode = {"max-running-requests": "{cap}", "cuda-graph-max-bs": "{cap}", "mem-fraction-static": "{fraction}"}
    changes = {
        "resources": {"decode_nodes": 17, "decode_workers": 17},
        "backend": {"sglang_config": {"decode": decode}},
        "benchmark": {"concurrencies": "128"},
        "sweep": {"cap": list(range(16, 176, 16)), "fraction": [(5000 + i) / 10000 for i in range(points // 10)]},
    }
    path = folder / f"grid{points}.yaml"
    path.write_text(yaml.safe_dump(merge(merge(published["base"], published["zip_override_8k1k_lowlat"]), changes)))
    return path


def compare(label, ours, theirs, folder, repeats):
    runs = [(cost([OURS, *ours], folder), SRTCTL and cost(theirs, folder)) for _ in range(repeats)]
    mine = min(run[0][0] for run in runs)
    line = f"{label:<24} srtslurm {mine:6.2f} s"
    if SRTCTL:
        peer = min(run[1][0] for run in runs)
        line += f"   srtctl {peer:6.2f} s   {peer / mine:5.1f}x"
    print(line, flush=True)


def main():
    if not PR175.exists():
        print(f"{PR175} is missing, so nothing was measured; set CORPUS")
        return
    if not SRTCTL:
        print("SRTCTL is not set, so there is no comparison with it")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = Path(SRTCTL or ".").absolute().parent / "python"
        dry_run = [python, "-c", OFFLINE, "dry-run", "-f"]
        thousand = grid(folder, 1000)
        compare("dry run of pr175", ["dry-run", PR175], [*dry_run, PR175], folder, 12)
        compare("dry run of 1,000 points", ["dry-run", thousand], [*dry_run, thousand], folder, 3)
        compare("check of the corpus", ["check", CORPUS], [python, "-c", VALIDATE, CORPUS], folder, 3)
        for points in (2000, 20_000):
            seconds, megabytes = cost([OURS, "dry-run", grid(folder, points)], folder)
            print(f"dry run of {points:,} points: {seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
