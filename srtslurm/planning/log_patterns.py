"""What the supervisor looks for in the logs of workers and routers."""

from srtslurm.planning.context import Context

# Lines after which no engine recovers. Each engine adds its own.
FATAL = {
    r"(CUDA|HIP) out of memory|OutOfMemoryError": "lower the memory fraction, the batch cap or the largest CUDA graph",
    r"NCCL error|DistBackendError|ncclSystemError": "check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the nodes' fabric",
    # SGLang's storage tier provokes the bare code and gets over "... of type"; one failed transfer is one request's.
    r"Error: NIXL_ERR_BACKEND|Failed to register memory(?! of type)": "check RDMA devices and UCX settings",
    r"error: (unrecognized arguments|ambiguous option)|No such option": "this image lacks that flag; remove it",
    r"[Aa]ddress already in use|EADDRINUSE": "another process holds the port; end it, or ask for exclusive nodes",
}


def fatal_lines(context: Context, own: dict[str, str]) -> dict[str, str]:
    """The patterns that end a point, to their likely fixes. `own` has those of the program itself."""
    listed = dict.fromkeys(context.health.extra_fatal_log_patterns, "the recipe lists this line as fatal")
    if not context.health.fatal_log_markers:
        return listed
    return FATAL | own | listed
