"""Start one simulated worker or router: `python -m srtslurm.simulator worker|router ...`."""

import argparse
import asyncio
import contextlib
import errno
import gc
import os
import resource
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from srtslurm.errors import UserError
from srtslurm.simulator.api import ApiServer
from srtslurm.simulator.faults import NAMES, Faults, parse_fault
from srtslurm.simulator.router import RouterServer
from srtslurm.simulator.scheduler import HANDOFF_S, TimingModel
from srtslurm.simulator.worker import WorkerServer

BATCH_PER_GPU = 256


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def factor(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def url(text: str) -> str:
    address = urlsplit(text)
    if not address.hostname or not address.port:
        raise argparse.ArgumentTypeError("write it as http://HOST:PORT")
    return text


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="simulator", description="A stand-in for a worker or a router.")
    commands = parser.add_subparsers(dest="command", required=True)
    worker = commands.add_parser("worker")
    router = commands.add_parser("router")
    for command in (worker, router):
        command.add_argument("--host", default="127.0.0.1")
        command.add_argument("--port", type=count, required=True)
        command.add_argument("--model", required=True)
        command.add_argument("--fault", action="append", default=[], metavar="NAME[:AFTER]", help=", ".join(NAMES))
        command.add_argument("--fault-once", type=Path, metavar="FILE", help="no faults if it exists; they create it")
    worker.add_argument("--role", choices=("prefill", "decode", "agg"), required=True)
    worker.add_argument("--alone", action="store_true", help="measured without the other role, so with no handoff")
    worker.add_argument("--gpus", type=count, default=1)
    worker.add_argument("--max-batch", type=count, help=f"over all ranks (default: {BATCH_PER_GPU} a GPU)")
    worker.add_argument("--graph-max", type=int, help="larger batches step more slowly (default: the batch cap)")
    worker.add_argument("--stream-interval", type=count, default=1, help="tokens in a chunk")
    worker.add_argument("--load-time-s", type=float, default=0)
    worker.add_argument("--speed", type=factor, default=1, help="2 halves every time but the load time")
    worker.add_argument("--context-length", type=count, default=0)
    worker.add_argument("--seed", type=int, default=0)
    for role in ("prefill", "decode", "agg"):
        router.add_argument(f"--{role}", type=url, action="append", default=[], metavar="URL")
    return parser


def make_server(options: argparse.Namespace) -> ApiServer:
    faults = Faults([parse_fault(text) for text in options.fault], options.fault_once)
    if options.command == "router":
        roles = {role for role in ("prefill", "decode", "agg") if getattr(options, role)}
        if roles not in ({"prefill", "decode"}, {"agg"}):
            raise UserError("give both --prefill and --decode, or else --agg")
        urls = {"prefill": options.prefill, "decode": options.decode, "regular": options.agg}
        return RouterServer(options.model, faults, urls)
    if any(fault.name == "unavailable" for fault in faults.armed):
        raise UserError("only the router has the fault 'unavailable'")
    max_batch = options.max_batch or BATCH_PER_GPU * options.gpus
    timing = TimingModel(
        role=options.role,
        gpus=options.gpus,
        max_batch=max_batch,
        graph_max=max_batch if options.graph_max is None else options.graph_max,
        stream_interval=options.stream_interval,
        speed=options.speed,
        seed=options.seed,
        handoff_s=0 if options.alone else HANDOFF_S,
    )
    return WorkerServer(options.model, faults, timing, options.load_time_s, options.context_length)


async def serve(server: ApiServer, host: str, port: int) -> None:
    try:
        listener = await asyncio.get_running_loop().create_server(server.connect, host, port, backlog=65535)
    except OSError as error:
        reason = "Address already in use" if error.errno == errno.EADDRINUSE else error  # spelt as engines log it
        sys.exit(f"simulator: cannot listen on {host}:{port}: {reason}")
    await server.start()
    await listener.serve_forever()


def main(argv: Sequence[str] | None = None) -> int:
    """Serve until a signal comes."""
    parser = make_parser()
    options = parser.parse_args(argv)
    try:
        server = make_server(options)
    except UserError as error:
        parser.error(str(error))
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it will not grant
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # Finished requests leave no cycles, and a collection among thousands of live ones would stall every stream.
    gc.set_threshold(1_000_000)
    uvloop.run(serve(server, options.host, options.port))
    return 0


if __name__ == "__main__":
    sys.exit(main())
