"""Run directories with made-up figures, written through the contracts that the real writers use."""

import dataclasses
import json

import numpy as np
import pandas as pd

from srtslurm.rundir import records
from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind, RoleFacts, content_id
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Manifest
from srtslurm.rundir.measurement import Measurement, Origin, fingerprint_of
from srtslurm.rundir.points import read_facts, read_point
from srtslurm.rundir.state import Phase, PhaseStart, State
from srtslurm.rundir.status import Status

KINDS = {
    **dict.fromkeys(("custom", "manual"), LoadKind.COMMAND),
    **dict.fromkeys(("gsm8k", "mmlu", "verify"), LoadKind.SCORE),
    "mooncake-router": LoadKind.SINGLE,
}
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


def make_load(benchmark="sa-bench", concurrencies=(), kind=None, **fields):
    """A load that is listed if it has concurrencies, and otherwise a search."""
    kind = kind or KINDS.get(benchmark) or (LoadKind.LISTED if concurrencies else LoadKind.SEARCH)
    if benchmark == "sa-bench":
        fields = {"isl": 8192, "osl": 1024} | fields
    listed = tuple(concurrencies) if kind is LoadKind.LISTED else ()
    return LoadFacts(content_id(benchmark, kind, fields), benchmark, kind, concurrencies=listed, **fields)


def record(point, load, concurrency, status="ok", files=(), **fields):
    """Write a measurement's record, as the supervisor does. `load` is its position among the point's loads."""
    facts = read_facts(point)
    sent = facts.loads[load]
    results = {str(path.relative_to(point.logs)): fingerprint_of(path) for path in files}
    identity = facts.measurement_id(sent, concurrency), facts.deployment_id, sent.id, concurrency, facts.repeat
    measurement = Measurement(*identity, Status(status), Origin("run", 0, "7", 1), results=results, **fields)
    point.measurements.mkdir(exist_ok=True)
    point.measurement(measurement.id).write_bytes(records.encode(measurement))
    return measurement


def close_search(point, load=0):
    probes = [each for each in read_point(point).measurements.values() if each.status is Status.OK]
    return record(point, load, None, probes=tuple(each.id for each in probes if each.concurrency))


def score(point, load, value, task=None, error=None):
    """An evaluation's report and record. Without a value, it did not run to its end."""
    benchmark = read_facts(point).loads[load].benchmark
    task = task or benchmark
    report = {"provider": "verify" if benchmark == "verify" else "lm-eval", "task": task, "metric": "acc"}
    report |= {"status": "ERROR" if value is None else "COMPLETED", "score": value, "error": error}
    report |= {"created_at": f"08:00:0{load}", "tasks": {task: {"metrics": {"acc_stderr": 0.01, "acc": value}}}}
    status = "check_failed" if error else "ok"
    path = write(point.logs / benchmark / "accuracy_report.json", report)
    record(point, load, None, "failed" if value is None else status, [path], error=error or "")
    return path


def evaluations(*benchmarks):
    return [make_load(benchmark, evaluation=True) for benchmark in benchmarks]


class Run:
    def __init__(self, path, simulated=False, **manifest):
        self.path = path
        self.simulated = simulated
        self.manifest = {"version": "0.1.0", "created": "2027-01-15T08:00:00+00:00", "launcher": "local"} | manifest
        self.names = []
        self.save()

    def __fspath__(self):
        return str(self.path)

    def __str__(self):
        return str(self.path)

    def save(self, **changes):
        self.manifest |= changes
        members = {name: [name] for name in self.names}
        manifest = Manifest(
            members, id="run", simulated=self.simulated, points=self.names, jobs=self.names, **self.manifest
        )
        write(RunDir(self.path).manifest, dataclasses.asdict(manifest))

    def point(self, index=0, planned=(4, 8), measured=None, status="ok", speed=1.0, state=None, **changes):
        """A point with every planned concurrency measured, unless `measured` says otherwise.

        `load` holds fields of its first load, `evaluations` its later loads, and `state` fields of its state.json.
        """
        decodes = changes.pop("decodes", 2)
        first = make_load(changes.get("benchmark", "sa-bench"), planned, **changes.pop("load", {}))
        loads = (first, *changes.pop("evaluations", ()))
        folder = f"point_{len(self.names)}"
        facts = Facts(
            **{"name": f"sweep_lowlat_{index}", "file": "sweep.yaml", "group": "lowlat", "zip_index": index},
            **{"topology": f"1p{decodes}d", "nodes": 2 + decodes, "gpus_per_node": 4, "total_gpus": 4 + 4 * decodes},
            **{"backend": "sglang", "frontend": "dynamo", "benchmark": "sa-bench", "job": folder},
            **{"model": "org/model", "image": "engine:1", "precision": "fp4", "gpu_type": "gb300"},
            deployment_id=content_id(decodes, changes.get("image"), changes.get("deployment") or index),
            loads=loads,
            simulated=self.simulated,
            prefill=RoleFacts(1, 4, 4, tp=4, pp=1, ep=1, dp=1),
            decode=RoleFacts(decodes, 4, 4, tp=4, pp=1, ep=4, dp=1, max_batch=64),
        )
        point = RunDir(self.path).point(folder)
        point.logs.mkdir(parents=True)
        point.facts.write_bytes(records.encode(dataclasses.replace(facts, **changes)))
        self.names.append(folder)
        if len(self.names) < 100:
            self.save()
        if status == "pending":
            write(RunDir(self.path).job(folder).path / "request", 1)
            return point
        phases = (("load", 60), ("warmup", 600), ("measure", 780), ("stop", 1680))
        timeline = [PhaseStart(Phase(phase), START + seconds) for phase, seconds in phases]
        attempt = State(Status(status), "7", "run", started=START, ended=START + 1800, timeline=timeline)
        write(point.state, dataclasses.asdict(attempt) | (state or {}))
        for concurrency in first.concurrencies if measured is None else measured:
            self.measure(point, concurrency, speed)
        return point

    def measure(self, point, concurrency, speed=1.0, load=0, **changes):
        ours = {"status": "ok", "reason": None, "failed": 0, "errors": {}, "isl": 8192, "osl": 1024, "seed": 1}
        ours |= {"simulated": self.simulated, "start_time": started(concurrency), "end_time": started(concurrency) + 50}
        result = client_result(concurrency, speed, **ours | changes)
        folder = f"load-{load}" if load else "sa-bench_isl_8192_osl_1024"
        path = write(point.logs / folder / f"results_concurrency_{concurrency}_gpus_12.json", result)
        record(point, load, concurrency, result["status"], [path], error=result["reason"] or "")
        return path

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
