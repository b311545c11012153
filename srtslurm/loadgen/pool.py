"""Runs one phase on as many processes as it needs, under one clock and one concurrency limit."""

import math
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import numpy as np

from srtslurm.errors import UserError
from srtslurm.loadgen.prompts import Ints
from srtslurm.loadgen.tally import Board, Records, Tally
from srtslurm.loadgen.worker import Phase, Worker

MAX_PROCESSES = 64
SPARE_FILES = 96
FAILURE_SHARE = 0.01  # past this, a measurement is not ok
GIVE_UP_FAILURES = 200  # past both, nothing more is sent
WATCH_S = 0.1


@dataclass(frozen=True)
class Outcome:
    records: Records  # of the requests that were sent, in the batch's order
    input_lens: Ints  # as intended, for the same requests
    planned: int
    tally: Tally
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
    needed = math.ceil(concurrency / max(files - SPARE_FILES, 1))
    if needed > (asked or MAX_PROCESSES) or files < SPARE_FILES + 4 * needed:
        raise UserError(
            f"a concurrency of {concurrency} needs as many open files, and the limit is {files} for each process; "
            "lower it, or raise the hard limit (ulimit -Hn)"
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Half the cores are left to a server on the same machine, until the load is heavy enough to need them.
    wanted = max(min(math.ceil(concurrency / 256), cores // 2), min(math.ceil(concurrency / 4096), cores))
    return min(asked or max(min(wanted, MAX_PROCESSES), needed), concurrency)


def _raise_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        most = 1 << 20 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    except (OSError, ValueError):
        return soft
    return most


def run_phase(phase: Phase, processes: int | None, watch: Callable[[Board], None]) -> Outcome:
    """Send the phase's requests. `watch` is called about ten times a second, and may close the board."""
    planned = len(phase.batch)
    slots = min(phase.concurrency, planned)
    processes = count_processes(slots, processes)
    board = Board(planned, claimed=slots)
    origin = time.monotonic()
    context = multiprocessing.get_context("fork")  # the prompts are inherited, and nothing is imported again
    tally, children, pipes = Tally(), [], []
    try:
        for rank in range(processes):
            reader, writer = context.Pipe(duplex=False)
            args = (phase, board, origin, os.getpid(), range(rank, slots, processes), writer)
            children.append(context.Process(target=_work, args=args, daemon=True))
            children[-1].start()
            writer.close()
            pipes.append(reader)
        while pipes:
            ready = wait(pipes, WATCH_S)
            for pipe in [pipe for pipe in pipes if pipe in ready]:
                pipes.remove(pipe)
                with pipe:
                    tally.merge(pipe.recv())
            if board.failed > max(GIVE_UP_FAILURES, FAILURE_SHARE * planned):
                board.close()
            watch(board)
    except EOFError:
        raise UserError("a process of the load generator died; if no error is above, it ran out of memory") from None
    finally:
        for child in children:
            if child.pid:
                child.kill()
                child.join()
    sent = np.flatnonzero(board.records["end"])
    epoch = time.time() - time.monotonic()
    return Outcome(board.records[sent], phase.batch.input_lens[sent], planned, tally, processes, epoch)


def _work(phase: Phase, board: Board, origin: float, parent: int, first_requests: range, pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent gets these too, and ends its children
    pipe.send(Worker(phase, board, origin, parent).run(first_requests))
