"""What the parts of a plan share: the placed recipe, its paths as the site resolves them, and its containers."""

import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from srtslurm.engines.base import MODEL_PATH, Pool, Registry, Serving, Worker
from srtslurm.engines.dynamo import Dynamo, DynamoSource
from srtslurm.engines.ports import REGISTRY_PORT
from srtslurm.frontends.base import RouterFrontend
from srtslurm.planning.placement import Layout
from srtslurm.planning.roles import Roles, SizedRole
from srtslurm.recipe.document import PLACEHOLDER
from srtslurm.recipe.model import Recipe
from srtslurm.recipe.secrets import REFERENCE
from srtslurm.recipe.sections import HealthCheck
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container
from srtslurm.site.site import Site


@dataclass(frozen=True)
class Context:
    """Planning only reads this, so that planning a point again gives the same plan."""

    recipe: Recipe
    site: Site
    roles: Roles
    layout: Layout
    secrets: dict[str, str]

    @cached_property
    def health(self) -> HealthCheck:
        return self.recipe.health_check or self.site.cluster.default_health_check or HealthCheck.default()

    @property
    def dynamo(self) -> Dynamo | None:
        return None if self.site.simulate else self.serving.dynamo

    @property
    def _fitted_dynamo(self) -> Dynamo:
        """The recipe's section, with the release that fits the image if it leaves the choice to us."""
        given = self.recipe.dynamo
        if given.source or given.top_of_tree or not given.install:
            return given
        release = self.roles.decoding.engine.dynamo_for(self.model_image)
        return given.model_copy(update={"source": DynamoSource(pypi=release)}) if release else given

    @property
    def undescribed(self) -> bool:
        """Whether the recipe is for a server that is already up, and says nothing of its workers."""
        return not (self.recipe.roles or self.recipe.topology)

    @cached_property
    def contained(self) -> bool:
        return not self.on_host and self.site.cluster.container_runtime != "none"

    @property
    def on_host(self) -> bool:
        """Whether no step has a container, not even one whose mounts would be followed."""
        return self.site.simulate or bool(self.site.server and self.site.local)

    @cached_property
    def _model_source(self) -> str:
        return self.site.cluster.model_paths.get(self.recipe.model.path, self.recipe.model.path)

    @cached_property
    def model_folder(self) -> str:
        """The model's folder on the hosts, or nothing for a model that comes from the hub."""
        return "" if self._model_source.startswith("hf:") else self.site.path(self._model_source)

    @property
    def model(self) -> str:
        """What steps are given as the model."""
        if not self.model_folder:
            return self._model_source.removeprefix("hf:")
        mounts_nothing = self.on_host or (self.site.server and not self.model_image)
        if mounts_nothing and not self.site.simulate:
            return self.model_folder
        return "/model"

    @cached_property
    def staged_model(self) -> str:
        """The model's copy on each node, if the recipe asks for one."""
        stage = self.recipe.model.stage_dir
        if not (stage and self.model_folder):
            return ""
        return f"{self.site.path(stage)}/{posixpath.basename(self.model_folder)}"

    @cached_property
    def served_name(self) -> str:
        for role in self.roles:
            name = role.engine.served_name(role.args)
            if name == MODEL_PATH and self.contained:
                return self.model
            if name == MODEL_PATH:
                return self.model_folder or self.model
            if name:
                return name
        return posixpath.basename(self.model_folder or self.model)

    @cached_property
    def given_mounts(self) -> list[tuple[str, str]]:
        """The site's and the recipe's mounts, as SOURCE:TARGET[:FLAGS], each after the key that it came from."""
        mapped = self.site.cluster.default_mounts | self.recipe.container_mounts
        given = [("container_mounts", f"{source}:{target}") for source, target in mapped.items()]
        given += [("extra_mount", mount) for mount in self.recipe.extra_mount]
        values = {
            "log_dir": tokens.LOGS,
            "job_id": tokens.JOB_ID,
            "model_path": self.model_folder,
            "run_name": f"{self.recipe.name}_{tokens.JOB_ID}",
        }
        return [
            (key, self.site.expand(PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), mount)))
            for key, mount in given
        ]

    @cached_property
    def mounts(self) -> tuple[str, ...]:
        """What containers mount. A later mount replaces an earlier one at the same place."""
        usual = {
            "/model": self.model_folder,
            "/configs": self.site.configs,
            "/infmax-workspace": self.site.environ.get("INFMAX_WORKSPACE", ""),
        }
        mounts = {target: f"{source}:{target}" for target, source in usual.items() if source}
        for _, mount in self.given_mounts:
            source, _, rest = mount.partition(":/")
            if source != "tmpfs" and not source.startswith("<<"):
                source = self.site.path(source)
            mounts["/" + rest.partition(":")[0]] = f"{source}:/{rest}"
        return tuple(mounts.values())

    @cached_property
    def directives(self) -> dict[str, str]:
        given = self.site.cluster.default_sbatch_directives | self.recipe.sbatch_directives
        return {name.lstrip("-").replace("_", "-"): value for name, value in given.items()}

    @property
    def time_limit_s(self) -> int:
        return self.recipe.slurm.time_limit or self.site.cluster.default_time_limit

    @cached_property
    def router(self) -> RouterFrontend | None:
        if self.recipe.isolate and self.site.simulate:
            return None
        return self.recipe.frontend.router(self.roles.by_name)

    @cached_property
    def serving(self) -> Serving:
        registry = None
        connector = self.roles.decoding.engine.announces
        if connector and not self.recipe.isolate:
            registry = Registry(connector, tokens.ip(self.layout.frontend), tokens.port(REGISTRY_PORT))
        return Serving(
            model=self.model,
            served_name=self.served_name,
            gpus_per_node=self.roles.gpus_per_node,
            gpu_type=self.roles.gpu_type.lower(),
            image=self.model_image,
            dynamo=self._fitted_dynamo if self.recipe.frontend.uses_dynamo else None,
            public_host="" if self.router else self.public_address(self.layout.engine_nodes[0]),
            registry=registry,
            sessions=any(benchmark.sessions for benchmark in self.recipe.benchmarks),
            empties_caches=any(benchmark.empties_caches for benchmark in self.recipe.benchmarks),
        )

    @property
    def fake_prefill(self) -> bool:
        """Whether each request must say that it has had its prefill, as a decode worker that runs alone may demand."""
        alone = self.recipe.isolate == "decode" and not self.site.simulate
        return alone and bool(self.roles.decoding.engine.decode_alone_fields)

    def public_address(self, node: int) -> str:
        """What the public endpoint binds, on that node."""
        if any(benchmark.local_clients for benchmark in self.recipe.benchmarks):
            return tokens.ANY_ADDRESS
        return tokens.ip(node)

    def pool(self, role: SizedRole) -> Pool:
        events = None
        if role.spec.kv_events:
            events = {"publisher": "zmq", "topic": "kv-events"}
            if isinstance(role.spec.kv_events, dict):
                events |= role.spec.kv_events
        shape = role.shape if role.states_parallelism else replace(role.shape, gpus=None)
        return Pool(
            role.name,
            role.args,
            role.effective,
            shape,
            self.layout.workers[role.name],
            events,
            alone=bool(self.recipe.isolate),
            uses_store=bool(role.spec.mooncake_store_config),
        )

    @cached_property
    def model_image(self) -> str:
        first = next(iter(self.roles))
        return self.site.image(self.recipe.model.container or first.spec.container or first.defaults.image)

    def image(self, role: SizedRole) -> str:
        return self.site.image(role.spec.container or self.recipe.model.container or role.defaults.image)

    def image_or_models(self, name: str | None) -> str:
        return self.site.image(name) if name else self.model_image

    @property
    def installs_dynamo(self) -> bool:
        return bool(self.dynamo and self.dynamo.install and self.contained)

    def container(self, image: str, *, prepared: bool = False, staged: bool = False) -> Container | None:
        """A container of that image. A prepared one has had the setup script and the Dynamo install run in it."""
        if self.on_host or (self.site.server and not image):
            return None
        mounts = self.mounts
        if staged and self.staged_model:
            mounts = (f"{self.staged_model}:/model", *mounts[1:])
        name = ""
        if prepared and not self.site.server and (self.installs_dynamo or self.recipe.setup_script):
            name = f"c{zlib.crc32(image.encode()):08x}"
        return Container(image, mounts, name, self.roles.hardware.devices)

    @property
    def scrape_interval_s(self) -> float | None:
        """Simulated measurements are short. A real server is asked as seldom as the cost of its answers demands."""
        return 0.25 if self.site.simulate else None

    @property
    def preamble(self) -> str:
        return "" if self.site.simulate else self.site.cluster.default_bash_preamble

    def env(self, given: dict[str, str]) -> dict[str, str]:
        """Turns each `${env:NAME}` into the token that fetches it."""
        return {name: REFERENCE.sub(self._token, text) if "${env:" in text else text for name, text in given.items()}

    def _token(self, reference: re.Match[str]) -> str:
        if reference[1] in self.secrets:
            return tokens.secret(reference[1])
        return tokens.from_environment(reference[1])

    def mask(self, gpus: tuple[int, ...]) -> dict[str, str]:
        """The variables that hide a node's other GPUs."""
        if not gpus or len(gpus) == self.roles.gpus_per_node:
            return {}
        variable = self.site.cluster.visible_devices_env or self.roles.hardware.visible_devices_env
        mask = {variable: ",".join(map(str, gpus))}
        if variable == "ROCR_VISIBLE_DEVICES":  # it renumbers the devices, and these two then choose among those
            mask |= dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), ",".join(map(str, range(len(gpus)))))
        return mask

    def working_gpus(self) -> Iterator[tuple[Worker, int, int]]:
        """Each GPU that a worker's parallelism uses, as that worker, its node and its index there."""
        for role in self.roles:
            for worker in self.layout.workers[role.name]:
                held = [(worker, node, gpu) for node in worker.nodes for gpu in worker.gpus]
                yield from held[: role.working_gpus]

    def distinct(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """The nodes on which to do something once for each machine. Under `--local` all nodes are one."""
        ordered = tuple(sorted(set(nodes)))
        return ordered[:1] if self.site.local else ordered


def slurm_options(given: dict[str, str]) -> dict[str, str]:
    """Respells options as steps hold them: empty and true give a bare flag, and false gives none."""
    options: dict[str, str] = {}
    for name, value in given.items():
        name = name.lstrip("-").replace("_", "-")
        if value.lower() == "false":
            options.pop(name, None)
        else:
            options[name] = "" if value.lower() == "true" else value
    return options
