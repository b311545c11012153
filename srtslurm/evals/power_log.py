"""Writes logs/power/ in the form that InferenceX's power audit reads: samples.csv, windows/ and manifest.json.

`evals.power_log SPEC.json` samples each GPU until a line arrives on standard input. It runs beside the client, so that
the samples and the measurements have one clock.
"""

from __future__ import annotations

import bisect
import contextlib
import csv
import math
import re
import select
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.evals.spec import MeteredGpu, PowerLog
from srtslurm.rundir import records
from srtslurm.rundir.files import read_json, write_json
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import read_point
from srtslurm.rundir.status import Status

_METRIC = "DCGM_FI_DEV_POWER_USAGE"
_SAMPLE = re.compile(rf"^{_METRIC}\{{(.*)\}} +(\S+)", re.M)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_HEADER = ("schema_version", "timestamp_unix", "scrape_seq", "hostname", "gpu_index", "gpu_uuid", "power_w")
_CLOCK = "head_node_unix_clock"
_LONGEST_GAP_S = 3.0  # the audit's limit
_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Reading:
    time: float
    uuid: str
    watts: float


@dataclass
class GpuHistory:
    gpu: MeteredGpu
    uuids: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def add(self, reading: Reading) -> None:
        self.times.append(reading.time)
        if reading.uuid not in self.uuids:
            self.uuids.append(reading.uuid)

    def longest_gap(self, start: float, end: float) -> float | None:
        """Between the samples that cover a window, or None if it does not lie between two."""
        first = bisect.bisect_right(self.times, start) - 1
        last = bisect.bisect_left(self.times, end)
        if first < 0 or last == len(self.times):
            return None
        return max(self.times[index + 1] - self.times[index] for index in range(first, last))


def _read_meter(url: str) -> dict[int, Reading]:
    try:
        page = web.request(url, timeout_s=_TIMEOUT_S)
    except UserError:
        return {}  # the audit sees the gap
    now = time.time()
    readings = {}
    for text, value in _SAMPLE.findall(page):
        labels = dict(_LABEL.findall(text))
        with contextlib.suppress(KeyError, ValueError):
            if labels["UUID"] and 0 <= float(value) < math.inf:
                readings[int(labels["gpu"])] = Reading(now, labels["UUID"], float(value))
    return readings


def _sample_until_told(spec: PowerLog, folder: Path, histories: list[GpuHistory]) -> int:
    """Return how many rounds of samples were taken. The last begins after the line has come."""
    urls = sorted({gpu.url for gpu in spec.gpus})
    rounds = 0
    told = False
    with (folder / "samples.csv").open("w", newline="") as file, ThreadPoolExecutor(len(urls)) as pool:
        table = csv.writer(file)
        table.writerow(_HEADER)
        while True:
            due = time.monotonic() + spec.interval_s
            pages = dict(zip(urls, pool.map(_read_meter, urls)))
            for history in histories:
                gpu = history.gpu
                if reading := pages[gpu.url].get(gpu.index):
                    history.add(reading)
                    table.writerow((1, reading.time, rounds, gpu.host, gpu.index, reading.uuid, reading.watts))
            rounds += 1
            if told:
                return rounds
            told = bool(select.select([sys.stdin], [], [], max(0, due - time.monotonic()))[0])


def _windows(spec: PowerLog, started: float) -> list[dict[str, Any]]:
    """One for each ok result of the benchmark that was measured while this step ran."""
    point = PointDir(Path(spec.point))
    measurements = read_point(point).measurements.values()
    names = [
        name for each in measurements if each.load_id == spec.load and each.status is Status.OK for name in each.results
    ]
    windows = {}
    for name in sorted(names):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # other tools' results state no window
            result = read_json(point.logs / name)
            end = result["benchmark_end_time_unix"]
            if end >= started and end > result["benchmark_start_time_unix"]:
                windows[result["max_concurrency"]] = {
                    "schema_version": 1,
                    "clock_source": _CLOCK,
                    "status": "completed",
                    "benchmark_type": spec.benchmark,
                    "concurrency": result["max_concurrency"],
                    "result_path": name,
                    "benchmark_start_time_unix": result["benchmark_start_time_unix"],
                    "benchmark_end_time_unix": end,
                    "duration": result["duration"],
                    "reason": None,
                }
    return list(windows.values())


def _window_file(window: dict[str, Any]) -> str:
    return f"windows/{Path(window['result_path']).stem}.json"


def _coverage(window: dict[str, Any], histories: list[GpuHistory]) -> dict[str, Any]:
    gaps = {}
    reasons = []
    for history in histories:
        gap = history.longest_gap(window["benchmark_start_time_unix"], window["benchmark_end_time_unix"])
        if len(history.uuids) > 1:
            reasons.append("gpu_uuid_changed")
        elif gap is None:
            reasons.append("measurement_window_not_bracketed")
        elif gap > _LONGEST_GAP_S:
            reasons.append("sample_gap_exceeded")
        else:
            gaps[f"{history.gpu.host}/{history.uuids[0]}"] = gap
    return {
        "benchmark_type": window["benchmark_type"],
        "concurrency": window["concurrency"],
        "window_file": _window_file(window),
        "power_coverage_valid": not reasons,
        "reason_codes": list(dict.fromkeys(reasons)),
        "per_device_max_sample_gap_seconds": {} if reasons else gaps,
    }


def _expected(gpu: MeteredGpu) -> dict[str, Any]:
    assignment = {"worker_role": gpu.role, "worker_index": gpu.worker, "worker_process": gpu.rank, "het_group": None}
    return {"hostname": gpu.host, "gpu_index": gpu.index, "assignments": [assignment]}


def _observed(history: GpuHistory) -> dict[str, Any]:
    return {
        "hostname": history.gpu.host,
        "gpu_index": history.gpu.index,
        "gpu_uuids": history.uuids,
        "first_sample_time_unix": history.times[0],
        "last_sample_time_unix": history.times[-1],
    }


def main(spec: PowerLog) -> None:
    folder = PointDir(Path(spec.point)).logs / "power"
    folder.mkdir(exist_ok=True)
    histories = [GpuHistory(gpu) for gpu in sorted(spec.gpus, key=lambda gpu: (gpu.host, gpu.index))]
    started = time.time()
    rounds = _sample_until_told(spec, folder, histories)
    windows = _windows(spec, started)
    for window in windows:
        write_json(folder / _window_file(window), window)
    coverage = [_coverage(window, histories) for window in windows]
    reasons = sorted({reason for each in coverage for reason in each["reason_codes"]})
    distinct = len({uuid for history in histories for uuid in history.uuids}) == len(histories)
    valid = bool(windows) and distinct and not reasons
    manifest = {
        "schema_version": 1,
        "producer": "srt-slurm.dcgm-power",  # the name of the format; the next field says who wrote it
        "producer_git_commit": spec.producer,
        "source_metric": _METRIC,
        "unit": "W",
        "power_scope": "gpu_device_board_as_reported_by_dcgm",
        "timestamp_source": _CLOCK,
        "status": "complete",
        "started_at_unix": started,
        "stopped_at_unix": time.time(),
        "sample_interval_seconds": spec.interval_s,
        "request_timeout_seconds": _TIMEOUT_S,
        "scrape_count": rounds,
        "sample_row_count": sum(len(history.times) for history in histories),
        "required": spec.required,
        "reason_codes": reasons,
        "dcgm_exporter": {"container_image_resolved": spec.exporter_image},
        "expected_devices": [_expected(history.gpu) for history in histories],
        "observed_devices": [_observed(history) for history in histories if history.times],
        "expected_windows": [{key: each[key] for key in ("benchmark_type", "concurrency")} for each in windows],
        "window_validations": coverage,
        "artifact_errors": [],
        "publication_valid": valid,
    }
    write_json(folder / "manifest.json", manifest)
    if windows and not valid:
        print(
            f"warning: the power samples will not pass InferenceX's audit: {', '.join(reasons) or 'GPUs share a UUID'}"
        )


if __name__ == "__main__":
    main(records.read(PowerLog, Path(sys.argv[1])))
