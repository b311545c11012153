"""How few measurements the SLO search takes, and how few requests a steady stop. All figures are simulated.

    python perf/bench_search.py [shapes] [simulator] [mocker] [steady]

`mocker` needs `make .tools/dynamo .tools/tokenizer`, and root for a network namespace.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from perf import curves, servers  # noqa: E402
from srtslurm.loadgen import search  # noqa: E402
from srtslurm.loadgen.session import Session  # noqa: E402
from srtslurm.loadgen.spec import Load  # noqa: E402

CASES = 200
TOLERANCE = 0.05
FIGURES = ["output_throughput", "median_tpot_ms", "mean_e2el_ms"]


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


def side_by_side(function, cases):
    """The servers run slowly, so that the machine's own jitter is small beside them. This wins the time back."""
    with ProcessPoolExecutor(len(cases)) as pool:
        return list(pool.map(function, *zip(*cases, strict=True)))


def find_again(server, name, limit_at, bound, capacity):
    """Take the figure at one concurrency as the limit, so that the true answer is known, and search for it."""
    load = {"isl": 64, "osl": 64 if server == "simulator" else 12, "num_prompts_mult": 3}
    if server == "mocker":
        serving = servers.dynamo("--max-num-seqs", "32", "--speedup-ratio", "0.1")
        load["tokenizer"] = str(servers.TOKENIZER)
    else:
        serving = servers.simulator("--max-batch", "64", "--speed", "0.6")
    with serving as url:
        limits = {name: measure(url, concurrencies=[limit_at], **load)[limit_at][name]}
        probes = measure(url, concurrencies=[bound], slo=limits, capacity=capacity, **load)
    found, usual = search.answer(probes, limits) or 0, curves.doubling_and_bisecting(limit_at, bound)
    outcome = f"true {limit_at}, found {found} ({found / limit_at - 1:+.1%}) in {len(probes)} (usual method {usual})"
    return f"{server}, cap {'known' if capacity else 'unknown'}, {name}: {outcome}, by {list(probes)}"


def simulator():
    cases = [("median_tpot_ms", 45, 256, None), ("mean_e2el_ms", 90, 256, 64), ("mean_ttft_ms", 100, 256, None)]
    print(*side_by_side(find_again, [("simulator", *case) for case in cases]), sep="\n", flush=True)


def mocker():
    if servers.in_own_network():
        cases = [("mean_ttft_ms", 56, 128, 32), ("mean_e2el_ms", 75, 128, None)]
        print(*side_by_side(find_again, [("mocker", *case) for case in cases]), sep="\n", flush=True)
    elif os.geteuid() or not servers.DYNAMO.exists():
        print("Dynamo's mocker was not run: it needs root and `make .tools/dynamo .tools/tokenizer`")
    else:
        subprocess.run([*servers.OWN_NETWORK, sys.executable, __file__, "mocker"], check=True)


def full_and_early(seed):
    load = {"isl": 128, "osl": 32, "concurrencies": [64], "seed": seed}
    with servers.simulator("--speed", "0.12", "--seed", str(seed)) as url:
        full = measure(url, **load)[64]
        return full, measure(url, **load, steady_tolerance=TOLERANCE, steady_metrics=FIGURES[1:])[64]


def steady():
    pairs = side_by_side(full_and_early, [(seed,) for seed in range(20)])
    errors = [[abs(early[name] / full[name] - 1) for name in FIGURES] for full, early in pairs]
    shares = [early["completed"] / full["completed"] for full, early in pairs]
    within = sum(max(row) <= TOLERANCE for row in errors)
    print(f"steady within {TOLERANCE:.0%} of the full run: {within} of 20 seeds (target 19)")
    print(f"requests sent: {statistics.mean(shares):.0%} on average, {max(shares):.0%} at most (target 50%)")
    worst = (f"{name} {max(row[i] for row in errors):.1%}" for i, name in enumerate(FIGURES))
    print("largest errors: " + ", ".join(worst))


def main():
    parts = {part.__name__: part for part in (shapes, simulator, mocker, steady)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
