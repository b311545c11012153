"""Answers an engine's command line with a simulated worker, so that real routers and launchers can be tested."""

import argparse
import ctypes
import os
import sys
import time


def pmix_rank():
    """Joins the step's PMIx server, and waits there for every other rank."""

    class Process(ctypes.Structure):
        _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))

    pmix, me = ctypes.CDLL("libpmix.so.2"), Process()
    assert pmix.PMIx_Init(ctypes.byref(me), None, ctypes.c_size_t(0)) == 0
    assert pmix.PMIx_Fence(None, ctypes.c_size_t(0), None, ctypes.c_size_t(0)) == 0
    print(f"PMIx rank {me.rank} on {os.uname().nodename}", flush=True)
    pmix.PMIx_Finalize(None, ctypes.c_size_t(0))
    return me.rank


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--host", "--port", "--served-model-name", "--served_model_name"):
        parser.add_argument(name)
    options, rest = parser.parse_known_args()
    if "--pmix" in rest and pmix_rank():
        time.sleep(600)
    name = options.served_model_name or "m"
    worker = ["worker", "--host", options.host, "--port", options.port, "--model", name, "--speed", "20"]
    python = os.environ["TEST_PYTHON"]
    os.execv(python, [python, "-m", "srtslurm.simulator", *worker, "--role", os.environ["TEST_ROLE"]])


if __name__ == "__main__":
    sys.exit(main())
