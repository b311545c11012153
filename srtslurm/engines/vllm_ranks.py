"""How a vLLM worker's ranks are divided among its processes."""

from collections.abc import Iterator
from dataclasses import dataclass

from srtslurm.engines.base import Pool, Serving, Worker
from srtslurm.errors import Problem
from srtslurm.rundir import tokens


@dataclass(frozen=True)
class WorkerPart:
    """The share of a worker that one process runs."""

    node: int
    gpus: tuple[int, ...]
    flags: list[str]
    leads: bool = True


def parts(pool: Pool, worker: Worker, serving: Serving, rendezvous: list[str], per_gpu: bool) -> list[WorkerPart]:
    head = tokens.ip(worker.nodes[0])
    coordinator = ["--data-parallel-address", head, "--data-parallel-rpc-port", rendezvous[0]]
    rank_gpus = pool.shape.tp * pool.shape.pp
    if _ranks_serve_separately(pool, serving) and rank_gpus <= len(worker.gpus):
        node_ranks = min(len(worker.gpus) // rank_gpus, pool.shape.dp)
        if per_gpu:
            return _part_per_rank(worker, node_ranks, rank_gpus, coordinator)
        if serving.dynamo or len(worker.nodes) > 1:
            return _server_per_node(worker, node_ranks, coordinator)
    if len(worker.nodes) == 1:
        return [WorkerPart(worker.nodes[0], worker.gpus, [])]
    shared = ["--master-addr", head, "--master-port", rendezvous[1], "--nnodes", str(len(worker.nodes))]
    if pool.shape.dp > 1:
        shared += coordinator
    parts = [WorkerPart(worker.nodes[0], worker.gpus, [*shared, "--node-rank", "0"])]
    for rank, node in enumerate(worker.nodes[1:], start=1):
        parts.append(WorkerPart(node, worker.gpus, [*shared, "--node-rank", str(rank), "--headless"], leads=False))
    return parts


def problems(pool: Pool, serving: Serving, per_gpu: bool) -> Iterator[Problem]:
    if not _ranks_serve_separately(pool, serving):
        return
    shape = pool.shape
    nodes = len(pool.workers[0].nodes)
    node_gpus = len(pool.workers[0].gpus)
    rank_gpus = shape.tp * shape.pp
    if not shape.gpus or shape.gpus > nodes * node_gpus:
        return
    uneven = shape.gpus < nodes * node_gpus or max(rank_gpus, node_gpus) % min(rank_gpus, node_gpus)
    if nodes > 1 and uneven:
        cause = f"{shape.dp} ranks of {rank_gpus} GPUs do not divide {nodes} nodes of {node_gpus}"
        yield Problem("data-parallel-size", cause, "make the ranks fill the worker's nodes evenly", "unfit")
    elif per_gpu and rank_gpus > node_gpus:
        yield Problem("/engine.dp_launch_mode", "per_gpu cannot start a rank across nodes", "use per_node")


def _ranks_serve_separately(pool: Pool, serving: Serving) -> bool:
    """Whether each data-parallel rank takes requests. Without a router, one server leads them all."""
    return pool.shape.dp > 1 and not serving.public_host


def _part_per_rank(worker: Worker, node_ranks: int, rank_gpus: int, coordinator: list[str]) -> list[WorkerPart]:
    parts: list[WorkerPart] = []
    for node in worker.nodes:
        for start in range(0, node_ranks * rank_gpus, rank_gpus):
            rank = len(parts)
            gpus = worker.gpus[start : start + rank_gpus]
            parts.append(WorkerPart(node, gpus, ["--data-parallel-rank", str(rank), *coordinator]))
    return parts


def _server_per_node(worker: Worker, node_ranks: int, coordinator: list[str]) -> list[WorkerPart]:
    shared = ["--data-parallel-size-local", str(node_ranks), *coordinator, "--data-parallel-hybrid-lb"]
    return [
        WorkerPart(node, worker.gpus, [*shared, "--data-parallel-start-rank", str(index * node_ranks)])
        for index, node in enumerate(worker.nodes)
    ]
