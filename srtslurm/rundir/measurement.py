"""The record of one measurement. The supervisor writes it, and a result file counts only through such a record."""

import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional, Union

from srtslurm.rundir.files import read_file
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.status import Status

ACCURACY_REPORT = "accuracy_report.json"
_CHECKED_BYTES = 1 << 20
# The names that benchmark tools give their results.
_RESULT = re.compile(
    r"(results?_conc(urrency)?_|concurrency_\d|profile_export_aiperf(?=\.)|benchmark-rollup(?=\.)|bench_serving)"
    r".*\.(json|jsonl|csv)|sglang.*\.jsonl"
)


@dataclass(frozen=True)
class Origin:
    """Who wrote a record."""

    run: str = ""  # the run's id
    submission: int = 0  # 0 if the job's script was started by hand
    job_id: str = ""
    attempt: int = 0


@dataclass(frozen=True)
class Measurement:
    id: str  # Facts.measurement_id of the next four
    deployment_id: str
    load_id: str
    concurrency: Optional[int]
    repeat: int
    status: Status
    origin: Origin = Origin()
    error: str = ""
    # Paths are relative to the point's logs/.
    results: dict[str, str] = field(default_factory=dict)  # the files that hold its figures, to their fingerprints
    attachments: tuple[str, ...] = ()  # other files and folders that belong to it
    undisturbed: tuple[str, ...] = ()  # the results that a user's command had written before it was disrupted
    probes: tuple[str, ...] = ()  # the measurements that a search's answer rests on
    start_time: Optional[float] = None  # when its requests ran, where its results do not say
    end_time: Optional[float] = None


def fingerprint(size: int, head: bytes) -> str:
    """Tells a result from an emptied, edited or replaced one. `head` is the file's content, or its first mebibyte."""
    return f"{size}:{zlib.crc32(head[:_CHECKED_BYTES]):08x}"


def fingerprint_of(path: Union[Path, str]) -> str:
    head = read_file(str(path), _CHECKED_BYTES)
    size = len(head) if len(head) < _CHECKED_BYTES else Path(path).stat().st_size
    return fingerprint(size, head)


def is_result_name(name: str) -> bool:
    return bool(_RESULT.fullmatch(name))


def unclaimed_results(point: PointDir, measurements: Iterable[Measurement]) -> list[str]:
    """The results and accuracy reports under logs/ that belong to none of these measurements."""
    claimed = {name for each in measurements for name in (*each.results, *each.attachments)}
    found = []
    logs = str(point.logs)
    for folder, _, names in os.walk(logs):
        for name in names:
            if is_result_name(name) or name == ACCURACY_REPORT:
                path = f"{folder}/{name}"[len(logs) + 1 :]
                if not any(f"{path}/".startswith(f"{owned}/") for owned in claimed):
                    found.append(path)
    return sorted(found)
