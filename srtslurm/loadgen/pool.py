"""Runs one phase on as many processes as it needs, under one clock and one concurrency limit."""

import math
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from srtslurm.errors import UserError
from srtslurm.loadgen.fork import in_children
from srtslurm.loadgen.prompts import Ints
from srtslurm.loadgen.sampling import ALWAYS_TIMED, SAMPLE
from srtslurm.loadgen.sender import MOST_CLOSING, Sender, Traffic
from srtslurm.loadgen.table import Records, RequestTable
from srtslurm.loadgen.totals import Totals
from srtslurm.loadgen.verdict import FAILURE_SHARE

MAX_PROCESSES = 64
SPARE_FILES = 32
SAMPLE_FILES = 2 * (SAMPLE + MOST_CLOSING)  # more, where streams are sampled: each of the sample is opened twice
GIVE_UP_FAILURES = 200  # past both this and FAILURE_SHARE, nothing more is sent


@dataclass(frozen=True)
class TrafficLog:
    """What became of one phase's requests."""

    records: Records  # of the requests that were sent, in the batch's order
    input_lens: Ints  # as intended, for the same requests
    arrivals: NDArray[np.float64]  # likewise
    planned: int
    totals: Totals
    processes: int
    epoch: float  # add this to a record's time for seconds since the epoch


def count_processes(concurrency: int, asked: int | None = None) -> int:
    """How many processes this concurrency takes. Raises UserError if the machine's limits cannot hold it."""
    ports = Path("/proc/sys/net/ipv4/ip_local_port_range")
    if ports.exists():
        low, high = map(int, ports.read_text().split())
        if concurrency > high - low:
            raise UserError(
                f"a concurrency of {concurrency} needs as many ports, and this machine has {high - low}; "
                "lower it, or widen net.ipv4.ip_local_port_range"
            )
    files = _raise_file_limit()
    spare = SPARE_FILES + SAMPLE_FILES if concurrency > ALWAYS_TIMED else SPARE_FILES
    needed = math.ceil(concurrency / max(files - spare, 1))
    if needed > (asked or MAX_PROCESSES) or files < spare + 4 * needed:
        raise UserError(
            f"a concurrency of {concurrency} needs as many open files, and the limit is {files} for each process; "
            "lower it, or raise the hard limit (ulimit -Hn)"
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Half the cores are left to a server on the same machine, until the load is heavy enough to need them.
    for_light_load = min(math.ceil(concurrency / 256), cores // 2)
    for_heavy_load = min(math.ceil(concurrency / 4096), cores)
    wanted = min(max(for_light_load, for_heavy_load, needed), MAX_PROCESSES)
    return min(asked or wanted, concurrency)


def _raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        most = 1 << 20 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    except (OSError, ValueError):
        return soft
    return most


def send_traffic(traffic: Traffic, processes: int | None, watch: Callable[[RequestTable], None]) -> TrafficLog:
    """Send the requests. `watch` is called about ten times a second, and may close the table."""
    planned = len(traffic.batch)
    slots = min(traffic.concurrency, planned)
    processes = count_processes(slots, processes)
    table = RequestTable(planned, claimed=slots)
    origin = time.monotonic()
    parent = os.getpid()

    def work(rank: int) -> Totals:
        return Sender(traffic, table, origin, parent).run(range(rank, slots, processes))

    def poll() -> None:
        if table.counts.failed > max(GIVE_UP_FAILURES, FAILURE_SHARE * planned):
            table.close()
        watch(table)

    totals = Totals()
    for part in in_children([partial(work, rank) for rank in range(processes)], poll):
        totals.merge(part)
    sent = np.flatnonzero(table.records["end"])
    epoch = time.time() - time.monotonic()
    return TrafficLog(
        table.records[sent], traffic.batch.input_lens[sent], traffic.arrivals[sent], planned, totals, processes, epoch
    )
