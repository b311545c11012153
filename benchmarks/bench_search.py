"""How few measurements the SLO search takes, and how few requests a steady stop. All figures are simulated.

    python benchmarks/bench_search.py [shapes] [simulator] [mocker] [steady]

`mocker` needs `make .tools/dynamo .tools/tokenizer`, and root for a network namespace.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks import curves, servers  # noqa: E402
from srtslurm.loadgen import search  # noqa: E402
from srtslurm.loadgen.session import Session  # noqa: E402
from srtslurm.loadgen.spec import Load  # noqa: E402

CASES = 200
TOLERANCE = 0.05


def shapes():
    print(f"{CASES} curves of each shape; the target is within 5% in at most 6 measurements")
    for shape in (*curves.SHAPES, curves.BLIND):
        cases = [curves.draw(shape, seed) for seed in range(1000, 1000 + CASES)]
        usual = statistics.mean(curves.doubling_and_bisecting(limit, case.bound) for case, _, limit in cases)
        line = f"{shape:<23} doubling and bisecting {usual:4.1f}"
        for noise in (0, 0.005):
            counts, near = [], 0
            for seed, (case, limits, limit) in enumerate(cases):
                probes = curves.run_search(case, limits, noise, seed)
                counts.append(len(probes))
                near += abs((search.answer(probes, limits) or 0) - limit) <= 0.05 * limit
            line += f" | noise {noise:.1%}: mean {statistics.mean(counts):.1f}, most {max(counts):2},"
            line += f" {sum(count <= 6 for count in counts) / CASES:4.0%} in 6, {near / CASES:4.0%} within 5%"
        print(line, flush=True)


def measure(url, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return Session(Load(url, servers.MODEL, folder, simulated=True, num_warmup=0, **settings)).run()


def find_again(label, url, name, limit_at, bound, capacity=None, **settings):
    """Take the figure at one concurrency as the limit, so that the true answer is known, and search for it."""
    limits = {name: measure(url, concurrencies=[limit_at], **settings)[limit_at][name]}
    probes = measure(url, concurrencies=[bound], slo=limits, capacity=capacity, **settings)
    found = search.answer(probes, limits) or 0
    usual = curves.doubling_and_bisecting(limit_at, bound)
    outcome = f"true {limit_at}, found {found} ({found / limit_at - 1:+.1%}) in {len(probes)} (usual method {usual})"
    print(f"{label}, {name}: {outcome}, by {list(probes)}", flush=True)


def simulator():
    lengths = {"isl": 64, "osl": 16, "num_prompts_mult": 4}
    with servers.simulator("--max-batch", "128", "--speed", "0.5") as url:
        find_again("simulator", url, "median_tpot_ms", 90, 512, **lengths)
        find_again("simulator, cap known", url, "mean_e2el_ms", 170, 512, capacity=128, **lengths)
        find_again("simulator, cap unknown", url, "mean_ttft_ms", 200, 512, **lengths)


def mocker():
    if not servers.in_own_network():
        if os.geteuid() or not servers.DYNAMO.exists():
            print("Dynamo's mocker was not run: it needs root and `make .tools/dynamo .tools/tokenizer`")
        else:
            subprocess.run([*servers.OWN_NETWORK, sys.executable, __file__, "mocker"], check=True)
        return
    lengths = {"isl": 128, "osl": 16, "num_prompts_mult": 4, "tokenizer": str(servers.TOKENIZER)}
    with servers.dynamo("--max-num-seqs", "32", "--speedup-ratio", "0.25") as url:
        find_again("mocker, cap known", url, "mean_ttft_ms", 56, 128, capacity=32, **lengths)
        find_again("mocker, cap unknown", url, "mean_e2el_ms", 75, 128, **lengths)


def steady():
    names, within, shares = ["output_throughput", "median_tpot_ms", "mean_e2el_ms"], 0, []
    worst = dict.fromkeys(names, 0)
    with servers.simulator() as url:
        for seed in range(20):
            load = {"isl": 64, "osl": 24, "concurrencies": [64], "seed": seed}
            full = measure(url, **load)[64]
            early = measure(url, **load, steady_tolerance=TOLERANCE, steady_metrics=names[1:])[64]
            errors = {name: abs(early[name] / full[name] - 1) for name in names}
            worst = {name: max(worst[name], errors[name]) for name in names}
            within += max(errors.values()) <= TOLERANCE
            shares.append(early["completed"] / full["completed"])
    print(f"steady within {TOLERANCE:.0%} of the full run: {within} of 20 seeds (target 19)")
    print(f"requests sent: {statistics.mean(shares):.0%} on average, {max(shares):.0%} at most (target 50%)")
    print("largest errors: " + ", ".join(f"{name} {error:.1%}" for name, error in worst.items()))


def main():
    parts = {part.__name__: part for part in (shapes, simulator, mocker, steady)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
