"""Which node and GPUs each worker gets, and where the frontend, the client and the infrastructure go."""

from dataclasses import dataclass

from srtslurm.engines.base import Worker
from srtslurm.errors import Problem, RecipeError
from srtslurm.planning.roles import Roles, SizedRole
from srtslurm.recipe.model import Recipe

MAX_NODES = 1024


@dataclass(frozen=True)
class Layout:
    components: tuple[int, ...]  # node counts: one, or in a heterogeneous job prefill's and decode's
    workers: dict[str, tuple[Worker, ...]]
    engine_nodes: range
    head: int
    frontend: int  # has the public endpoint
    client: int
    infra: int

    @property
    def nodes(self) -> int:
        return sum(self.components)

    def nodes_of(self, *roles: str) -> list[int]:
        """The nodes that hold workers of these roles, or of any."""
        nodes: set[int] = set()
        for role in roles or self.workers:
            for worker in self.workers.get(role, ()):
                nodes.update(worker.nodes)
        return sorted(nodes)


class _Filler:
    """Hands out GPUs in order."""

    def __init__(self, node: int, gpus_per_node: int, spread: bool) -> None:
        self.node = node
        self._used = 0  # GPUs of that node
        self._gpus_per_node = gpus_per_node
        self._spread = spread

    def next_node(self) -> int:
        """Leaves a partly used node behind, and returns the first unused one."""
        if self._used:
            self.node += 1
            self._used = 0
        return self.node

    def place(self, role: SizedRole) -> tuple[Worker, ...]:
        if role.workers * role.gpus > MAX_NODES * self._gpus_per_node:
            cause = f"{role.name} needs more than the limit of {MAX_NODES} nodes"
            raise RecipeError(Problem(f"roles.{role.name}.workers", cause, "check its counts"))
        worker_nodes = max(1, role.gpus // self._gpus_per_node)
        node_gpus = min(role.gpus, self._gpus_per_node)
        workers = []
        for index in range(role.workers):
            if self._spread or self._used + node_gpus > self._gpus_per_node:
                self.next_node()
            nodes = tuple(range(self.node, self.node + worker_nodes))
            gpus = tuple(range(self._used, self._used + node_gpus))
            workers.append(Worker(role.name, index, nodes, gpus))
            self.node = nodes[-1]
            self._used += node_gpus
        return tuple(workers)


def place(recipe: Recipe, roles: Roles, het_by_default: bool) -> Layout:
    """Lays a point out: dedicated nodes come first, then prefill, then decode."""
    dedicated = _dedicated_nodes(recipe)
    first = len(set(dedicated.values()))
    workers, end = _place_workers(recipe, roles, first)
    head = dedicated.get("frontend", first)

    def beside_decode(key: str, place: str, otherwise: int) -> int:
        if not place.endswith("_decode"):
            return otherwise
        if "decode" not in workers:
            raise RecipeError(Problem(f"{key}.placement.node", f"{place} needs decode workers", "use head"))
        worker = workers["decode"][0] if place == "first_decode" else workers["decode"][-1]
        return worker.nodes[0]

    return Layout(
        components=_components(recipe, workers, end, het_by_default),
        workers=workers,
        engine_nodes=range(first, end),
        head=head,
        frontend=beside_decode("frontend", recipe.frontend.placement.node, head),
        client=beside_decode("benchmark", recipe.benchmark.placement.node, dedicated.get("client", head)),
        infra=dedicated.get("infra", head),
    )


def _dedicated_nodes(recipe: Recipe) -> dict[str, int]:
    """The node of each part that asks for one without workers."""
    parts = []
    if any(service.enabled and service.placement.node == "dedicated" for service in recipe.services):
        parts.append("infra")
    if recipe.frontend.placement.node == "dedicated":
        parts.append("frontend")
    if recipe.benchmark.placement.node == "dedicated":
        parts.append("client")
    if recipe.benchmark.colocate_with_frontend:
        return dict.fromkeys(parts, 0)
    return {part: node for node, part in enumerate(parts)}


def _place_workers(recipe: Recipe, roles: Roles, first: int) -> tuple[dict[str, tuple[Worker, ...]], int]:
    """Returns the workers by role, and the index after the last engine node."""
    filler = _Filler(first, roles.gpus_per_node, recipe.resources.spread_workers)
    total_gpus = sum(role.workers * role.gpus for role in roles)
    packed = len(roles.by_name) == 2 and roles.decoding.engine.shares_nodes(total_gpus, roles.gpus_per_node)
    if packed or roles.decoding.spec.nodes == "colocate":
        workers = {role.name: filler.place(role) for role in roles}
        needed = filler.next_node() - first
        stated = roles.by_name["prefill"].spec.nodes
        if packed or not isinstance(stated, int):
            return workers, first + needed
        _require(roles.by_name["prefill"], "prefill and decode need", needed, stated)
        return workers, first + stated
    workers = {}
    for role in roles:
        start = filler.node
        workers[role.name] = filler.place(role)
        needed = filler.next_node() - start
        if isinstance(role.spec.nodes, int):
            _require(role, f"{role.workers} {role.name} workers of {role.gpus} GPUs need", needed, role.spec.nodes)
            filler.node = start + role.spec.nodes
    return workers, filler.node


def _require(role: SizedRole, subject: str, needed: int, stated: int) -> None:
    key = f"roles.{role.name}.nodes"
    if needed > stated:
        cause = f"{subject} {needed} nodes, not {stated}"
        raise RecipeError(Problem(key, cause, f"give {role.name} {needed} nodes, or leave the count out", "unfit"))
    if stated > MAX_NODES:
        raise RecipeError(Problem(key, f"{stated} nodes are over the limit of {MAX_NODES}", "check the count"))


def _components(
    recipe: Recipe, workers: dict[str, tuple[Worker, ...]], nodes: int, by_default: bool
) -> tuple[int, ...]:
    split = workers["decode"][0].nodes[0] if "decode" in workers else 0
    dedicated = "dedicated" in (recipe.frontend.placement.node, recipe.benchmark.placement.node)
    possible = split and "prefill" in workers and workers["prefill"][-1].nodes[-1] < split and not dedicated
    if recipe.resources.het_jobs and not possible:
        fix = "give prefill and decode their own nodes, with no dedicated frontend or client"
        raise RecipeError(Problem("resources.het_jobs", "this layout cannot be a heterogeneous job", fix))
    wanted = by_default if recipe.resources.het_jobs is None else recipe.resources.het_jobs
    return (split, nodes - split) if wanted and possible else (nodes,)
