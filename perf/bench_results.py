"""Loading 10,000 measurements, against bare `json.loads` of the same files. The figures in them are made up."""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from srtslurm.results import load_results
from tests.results.builders import Run, client_result, sample, write

CONCURRENCIES = (4, 8, 16, 32, 64, 128, 256, 512)
POINTS = 1250


def engine_values(second: int) -> dict[str, float]:
    gauges = {"running_requests": 31.0, "queued_requests": 2.0, "kv_usage": 0.4173}
    return gauges | {f"{name}_total": 1234.0 * second for name in ("requests", "prompt_tokens", "generation_tokens")}


def run_directory(path: Path, sampled: bool = False) -> None:
    run = Run(path)
    flags = {f"roles.decode.args.flag-{number}": number for number in range(60)}
    for index in range(POINTS):
        point = run.point(index, CONCURRENCIES, settings={"decode.max-running-requests": index}, deployment=flags)
        for concurrency in CONCURRENCIES if sampled else ():
            for step in ("prefill_0", "decode_0", "decode_1"):
                sample(point, concurrency, step, engine_values)
    run.save()


def loose_files(path: Path) -> None:
    for index in range(POINTS):
        for concurrency in CONCURRENCIES:
            name = f"results_concurrency_{concurrency}_gpus_12_ctx_4_gen_8.json"
            write(path / f"point_{index}" / name, client_result(concurrency))


def parse_bare(files: list[Path]) -> list[object]:
    """It is given the files' names, so finding them counts against srtslurm alone."""
    return [
        [json.loads(line) for line in path.read_bytes().splitlines()]
        if path.suffix == ".jsonl"
        else json.loads(path.read_bytes())
        for path in files
    ]


def cpu_s(function, argument) -> float:
    gc.collect()
    start = time.process_time()
    function(argument)
    return time.process_time() - start


def main() -> None:
    cases = {
        "run directory": run_directory,
        "with 30 engine samples each": lambda path: run_directory(path, sampled=True),
        "loose sa-bench files": loose_files,
    }
    print(f"{POINTS * len(CONCURRENCIES):,} measurements, CPU seconds, best of 5")
    for name, build in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            build(path := Path(folder))
            files = sorted(path.rglob("*.json*"))
            assert (load_results(path)["status"] == "ok").sum() == POINTS * len(CONCURRENCIES)
            rounds = [(cpu_s(parse_bare, files), cpu_s(load_results, path)) for _ in range(5)]
        bare = min(seconds for seconds, _ in rounds)
        ours = min(seconds for _, seconds in rounds)
        print(f"  {name:<28} bare {bare:5.2f}  load_results {ours:5.2f}  {ours / bare:.2f}x")


if __name__ == "__main__":
    main()
