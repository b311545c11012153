"""Run directories with made-up figures, written through the contracts that the real writers use."""

import dataclasses
import json

import numpy as np
import pandas as pd

from srtslurm.planning.records import Facts, RoleFacts
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.old import FORMAT, State

START = 1_800_000_000.0


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1))
    return path


def client_result(concurrency, speed=1.0, **changes):
    """What any relative of sa-bench writes."""
    tpot_ms = (10 + concurrency / 7) / speed
    output = concurrency * 1000 / tpot_ms
    latencies = {"ttft": 200 / speed, "tpot": tpot_ms, "itl": tpot_ms, "e2el": 1000 * tpot_ms}
    stats = {"mean": 1.01, "median": 1, "std": 0.13, "p90": 1.21, "p99": 1.47, "p99.9": 1.93}
    return {
        **{"date": "20270115-080000", "backend": "openai", "model_id": "org/model", "tokenizer_id": "org/model"},
        **{"best_of": 1, "request_rate": "inf", "burstiness": 1.0, "max_concurrency": concurrency},
        **{"num_prompts": 10 * concurrency, "completed": 10 * concurrency, "duration": 10_000 * concurrency / output},
        **{"total_input_tokens": 80_000 * concurrency, "total_output_tokens": 10_000 * concurrency},
        **{"request_throughput": output / 1000, "output_throughput": output, "total_token_throughput": 9 * output},
        **{f"{stat}_{name}_ms": ms * factor for name, ms in latencies.items() for stat, factor in stats.items()},
        **changes,
    }


def started(concurrency):
    return START + 100 * concurrency


class Run:
    def __init__(self, path, simulated=False):
        self.path, self.simulated, self.names = path, simulated, []
        self.save()

    def __fspath__(self):
        return str(self.path)

    def __str__(self):
        return str(self.path)

    def save(self, **changes):
        manifest = {"format": FORMAT, "version": "0.1.0", "created": "2027-01-15T08:00:00+00:00", "launcher": "local"}
        manifest |= {"simulated": self.simulated, "tags": [], "points": self.names, "jobs": self.names}
        manifest |= {"members": {name: [name] for name in self.names}, "dry_run": False, "max_queued_jobs": 1}
        write(RunDir(self.path).manifest, manifest | changes)

    def point(self, index=0, planned=(4, 8), measured=None, status="ok", speed=1.0, state=None, **changes):
        """A point with every planned concurrency measured, unless `measured` says otherwise."""
        name = changes.pop("name", f"sweep_lowlat_{index}")
        decodes = changes.pop("decodes", 2)
        facts = Facts(
            **{"name": name, "file": "sweep.yaml", "group": "lowlat", "zip_index": index, "topology": f"1p{decodes}d"},
            **{"nodes": 2 + decodes, "gpus_per_node": 4, "total_gpus": 4 + 4 * decodes},
            **{"backend": "sglang", "frontend": "dynamo", "benchmark": "sa-bench", "isl": 8192, "osl": 1024},
            **{"model": "org/model", "image": "engine:1", "precision": "fp4", "gpu_type": "gb300"},
            **{"spec_decoding": "none", "simulated": self.simulated, "profiled": False},
            **{"settings": {}, "deployment": {}, "load": {}, "concurrencies": list(planned), "agg": RoleFacts()},
            prefill=RoleFacts(1, 4, 4, 1, 1, 1),
            decode=RoleFacts(decodes, 4, 4, 1, 4, 1, max_batch=64),
        )
        folder = f"point_{len(self.names)}"
        point = RunDir(self.path).point(folder)
        write(point.facts, dataclasses.asdict(facts) | changes)
        self.names.append(folder)
        if len(self.names) < 100:
            self.save()
        if status == "pending":
            write(RunDir(self.path).job(folder).path / "request", 1)
            return point
        phases = (("load", 60), ("warmup", 600), ("measure", 780), ("stop", 1680))
        timeline = [{"phase": phase, "start": START + seconds} for phase, seconds in phases]
        write(point.state, vars(State(status, "7", START, START + 1800, timeline=timeline)) | (state or {}))
        for concurrency in planned if measured is None else measured:
            self.measure(point, concurrency, speed)
        return point

    def measure(self, point, concurrency, speed=1.0, **changes):
        ours = {"status": "ok", "reason": None, "failed": 0, "errors": {}, "isl": 8192, "osl": 1024, "seed": 1}
        ours |= {"simulated": self.simulated, "start_time": started(concurrency), "end_time": started(concurrency) + 50}
        path = point.logs / "sa-bench_isl_8192_osl_1024" / f"results_concurrency_{concurrency}_gpus_12.json"
        return write(path, client_result(concurrency, speed, **ours | changes))

    def measure_requests(self, point, concurrency, tpot_ms, **changes):
        """A measurement whose figures follow from these requests."""
        table = pd.DataFrame({"start_s": np.arange(len(tpot_ms)) / 10, "ttft_ms": 200.0, "tpot_ms": tpot_ms})
        table = table.assign(e2el_ms=200 + 999 * tpot_ms, input_tokens=8000, output_tokens=1000, error=None)
        output = concurrency * 1e6 / table["e2el_ms"].mean()
        figures = {"output_throughput": output, "total_token_throughput": 9 * output}
        path = self.measure(point, concurrency, median_tpot_ms=np.median(tpot_ms), **figures, **changes)
        table.to_parquet(path.with_name(path.stem.replace("results", "requests") + ".parquet"))


def sample(point, concurrency, step, values, seconds=range(0, 50, 5)):
    """Append a step's samples over one measurement. `values` maps seconds since its start to the metrics."""
    role = step.partition("_")[0]
    with point.metrics.open("a") as file:
        for second in seconds:
            line = {"time": started(concurrency) + second, "step": step, "role": role, "concurrency": concurrency}
            print(json.dumps(line | {"values": values(second)}), file=file)
