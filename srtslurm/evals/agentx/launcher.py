"""`launcher.py hold|prepare ARGUMENT...` is `agentx ARGUMENT...`, with a pause at one point of its start.

hold     starts the client's processes, and lets them begin at a line on standard input
prepare  stops once the client has prepared its data, before any request

Neither changes what is sent. It runs in the client's own environment, so it imports nothing of ours.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import sys
from typing import Any

HELD = "srtslurm: the client is started, and waits for the deployment"
PREPARED = "srtslurm: the data is prepared"
_CONFIGURE = "_profile_configure_all_services"  # loads the data, and finds the servers' metrics
_START = "_start_profiling_all_services"


def _hold(controller: Any) -> None:
    configure = getattr(controller, _CONFIGURE)

    async def configure_when_told(self: Any) -> None:
        print(HELD, flush=True)
        told = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_reader(0, told.set)
        await told.wait()
        loop.remove_reader(0)
        if not os.read(0, 1):
            raise RuntimeError("srtslurm has gone")
        await configure(self)

    setattr(controller, _CONFIGURE, configure_when_told)


def _stop_before_start(controller: Any) -> None:
    async def stop(self: Any) -> None:
        print(PREPARED, flush=True)
        raise RuntimeError("only the data was wanted")  # its own handling of errors then ends its processes

    setattr(controller, _START, stop)


def main(mode: str, arguments: list[str]) -> None:
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        arguments = [*arguments, "--api-key", key]  # here, so that no list of processes shows it
    sys.argv = ["agentx", *arguments]
    controller = importlib.import_module("aiperf.controller.system_controller").SystemController
    if not (hasattr(controller, _CONFIGURE) and hasattr(controller, _START)):
        sys.exit("error: this release of the client starts in a way that srtslurm does not know; remove agentx_package")
    if mode == "hold":
        _hold(controller)
    else:
        _stop_before_start(controller)
    importlib.import_module("agentx_cli").main()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
