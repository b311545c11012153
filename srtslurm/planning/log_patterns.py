"""What the supervisor looks for in the logs of workers and routers."""

from srtslurm.planning.context import Context

_LESS_MEMORY = "lower the memory fraction, the batch cap or the largest CUDA graph"
_FABRIC = "check the RDMA devices, and the NCCL, UCX and NVSHMEM settings"

# The libraries beneath every engine print these only on their way down, or as they hang.
_LIBRARY_FAILURES = {
    r"DeepEP timeout (check failed|for )": f"a rank did not answer; see the other ranks' logs, and {_FABRIC}",
    r"Failed to register memory 0x": f"raise the limit on locked memory, and {_FABRIC}",
    r"UCX +ERROR +ibv_create_ah\(.* failed": f"a peer cannot be reached through that device; {_FABRIC}",
    r"HSA_STATUS_ERROR_OUT_OF_RESOURCES": _LESS_MEMORY,
    r"rocm smi failed with RSMI_STATUS_INIT_ERROR": "the container cannot reach the GPUs; check its devices and groups",
    r"discovery::watcher.*Error adding model from discovery": "Dynamo cannot load the model's files; the line says why",
}

# Engines catch many of these errors and carry on, so such a line can only explain an exit or a stall.
_SUSPECT = {
    r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError": _LESS_MEMORY,
    r"NCCL error|DistBackendError|ncclSystemError": "check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the nodes' fabric",
    r"Error: NIXL_ERR_BACKEND|Failed to register memory(?! of type)": "check RDMA devices and UCX settings",
    r"error: (unrecognized arguments|ambiguous option)|No such option": "this image lacks that flag; remove it",
    r"[Aa]ddress already in use|EADDRINUSE": "another process holds the port; end it, or ask for exclusive nodes",
}


def fatal_lines(context: Context, own: dict[str, str]) -> dict[str, str]:
    """The patterns that end a point, to their likely fixes. `own` has those of the program itself."""
    listed = dict.fromkeys(context.health.extra_fatal_log_patterns, "the recipe lists this line as fatal")
    if not context.health.fatal_log_markers:
        return listed
    return own | _LIBRARY_FAILURES | listed


def suspect_lines(context: Context) -> dict[str, str]:
    """The patterns that explain why a step exited or stalled, to their likely fixes."""
    return _SUSPECT if context.health.fatal_log_markers else {}
