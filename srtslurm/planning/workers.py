"""Steps for the workers."""

from collections import defaultdict

from srtslurm.benchmarks.base import host_safe
from srtslurm.engines.base import Engine, ServerProcess
from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.log_patterns import fatal_lines, suspect_lines
from srtslurm.planning.roles import SizedRole
from srtslurm.planning.servers import Servers, metrics_url
from srtslurm.planning.services import Services
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe, Restart, Scrape, Step


def worker_steps(servers: Servers, services: Services, after: tuple[str, ...]) -> list[Step]:
    context = servers.context
    shared_env = {"HEAD_NODE_IP": tokens.ip(context.layout.head), **services.discovery}
    roles = {role.name: _RoleSteps(servers, role, shared_env) for role in context.roles}
    earlier_on_node: dict[int, list[str]] = defaultdict(list)
    steps = []
    for name, process in servers.processes.items():
        if services.mooncake:
            services.mooncake.wire(process, context.roles.by_name[process.role].spec.mooncake_store_config)
        earlier = earlier_on_node[process.nodes[0]]
        at_once = servers.engines[process.role].starts_per_node
        waits = (*after, earlier[-at_once]) if 0 < at_once <= len(earlier) else after
        steps.append(roles[process.role].step(name, process, waits))
        earlier.append(name)
    return steps


class _RoleSteps:
    """Turns a role's processes into steps, working out only once what they have in common."""

    def __init__(self, servers: Servers, role: SizedRole, shared_env: dict[str, str]) -> None:
        context = servers.context
        engine = servers.engines[role.name]
        hardware = context.roles.hardware
        restart = role.spec.restart
        self._context = context
        self._serving = servers.serving
        self._role = role
        self._engine = engine
        self._shared_env = shared_env
        self._given_env = context.env(hardware.env | role.defaults.env | role.spec.env | context.recipe.environment)
        if context.site.simulate:
            self._given_env = host_safe(self._given_env)
        self._templates = {name: value for name, value in self._given_env.items() if "{node" in value}
        self._unset = tuple(name for name in hardware.unset if name not in self._given_env)
        self._srun_options = slurm_options(context.recipe.srun_options | role.spec.srun_options)
        self._container = context.container(context.image(role), prepared=True, staged=True)
        self._restart = Restart(
            restart.policy, restart.max_restarts, restart.backoff_seconds, restart.max_backoff_seconds
        )
        self._fatal = fatal_lines(context, engine.fatal)
        self._log_facts = engine.log_facts | engine.size_patterns
        self._sizes: dict[str, float] = {} if role.shape.unreadable else dict(engine.logged_sizes(role.shape))
        self._versions = _distributions(context, engine)

    def step(self, name: str, process: ServerProcess, after: tuple[str, ...]) -> Step:
        engine = self._engine
        flush = engine.flush(process, self._serving) if process.leads else None
        return Step(
            name,
            process.role,
            tuple(process.argv),
            process.nodes,
            worker=process.worker.index,
            gpus=process.gpus,
            tasks_per_node=len(process.gpus) if engine.uses_mpi else 1,
            mpi="pmix" if engine.uses_mpi else "",
            env=self._env(process),
            unset=self._unset + process.unset,
            files=process.files,
            preamble=self._context.preamble,
            wrapper=process.wrapper,
            container=self._container,
            srun_options=process.srun_options | self._srun_options,
            ports=tuple(process.ports),
            after=after,
            probes=_probes(engine, process),
            timeout_s=self._context.health.timeout_s,
            critical=self._role.spec.critical,
            restart=self._restart,
            fatal=self._fatal,
            suspect=suspect_lines(self._context),
            log_facts=self._log_facts,
            expected_facts=self._sizes,
            scrape=_scrape(engine, process, self._context.scrape_interval_s),
            reset=(flush,) if flush else (),
            drained=process.drained,
            versions=self._versions,
        )

    def _env(self, process: ServerProcess) -> dict[str, str]:
        env = self._shared_env | process.defaults | self._given_env | process.env
        if process.masked:
            env |= self._context.mask(process.gpus)
        node = process.nodes[0]
        node_id = str(node - self._context.layout.engine_nodes.start)
        for variable, template in self._templates.items():
            env[variable] = template.replace("{node}", tokens.host(node)).replace("{node_id}", node_id)
        for variable in process.unset:
            env.pop(variable, None)
        return env


def _distributions(context: Context, engine: Engine) -> tuple[str, ...]:
    """The Python packages whose versions are recorded."""
    names = [engine.distribution] if engine.distribution else []
    if context.dynamo:
        names.append("ai-dynamo")
    return tuple(names)


def _probes(engine: Engine, process: ServerProcess) -> tuple[Probe, ...]:
    if not process.leads:
        return ()
    if process.scheme != "http" and not process.system:
        return (Probe("tcp", process.address),)
    # Under Dynamo, registering is what shows a worker ready. Its own /health is asked only to take turns at loading.
    if process.serves_http or engine.starts_per_node:
        return (Probe("http", f"http://{tokens.ip(process.nodes[0])}:{process.system or process.http}/health"),)
    return ()


def _scrape(engine: Engine, process: ServerProcess, interval_s: float | None) -> Scrape | None:
    speaks_http = bool(process.system) or process.scheme == "http"
    has_metrics = speaks_http if process.leads else process.own_metrics
    if not (has_metrics and engine.sums):
        return None
    return Scrape(metrics_url(engine, process), engine.sums, engine.means, interval_s)
