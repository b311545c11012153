"""What the parts of a plan share: the placed recipe, its paths as the site resolves them, and its containers."""

import posixpath
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from srtslurm.engines.base import MODEL_PATH, Pool, Ports, Registry, Serving
from srtslurm.engines.dynamo import Dynamo, Source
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
    recipe: Recipe
    site: Site
    roles: Roles
    layout: Layout
    secrets: dict[str, str]
    ports: Ports = field(default_factory=Ports)
    variables: set[str] = field(default_factory=set)  # those that the plan takes from the submitter's environment

    @cached_property
    def health(self) -> HealthCheck:
        return self.recipe.health_check or self.site.cluster.default_health_check or HealthCheck.default()

    @property
    def dynamo(self) -> Dynamo | None:
        return None if self.site.simulate else self.serving.dynamo

    @property
    def _fitted_dynamo(self) -> Dynamo:
        given, release = self.recipe.dynamo, self.roles.decoding.engine.dynamo_for(self.model_image)
        if given.source or given.top_of_tree or not (given.install and release):
            return given
        return given.model_copy(update={"source": Source(pypi=release)})

    @property
    def undescribed(self) -> bool:
        """The recipe is for a server that is already up, and says nothing of its workers."""
        return not (self.recipe.roles or self.recipe.topology)

    @property
    def contained(self) -> bool:
        return not self.on_host and self.site.cluster.container_runtime != "none"

    @property
    def on_host(self) -> bool:
        """No step has a container, not even one whose mounts would be followed."""
        return self.site.simulate or bool(self.site.server and self.site.local)

    @cached_property
    def _model_source(self) -> str:
        return self.site.cluster.model_paths.get(self.recipe.model.path, self.recipe.model.path)

    @cached_property
    def model_folder(self) -> str:
        """Empty for a model that comes from the hub."""
        return "" if self._model_source.startswith("hf:") else self.site.path(self._model_source)

    @property
    def model(self) -> str:
        if not self.model_folder:
            return self._model_source.removeprefix("hf:")
        return self.model_folder if self.on_host and not self.site.simulate else "/model"

    @cached_property
    def staged_model(self) -> str:
        stage = self.recipe.model.stage_dir
        return f"{self.site.path(stage)}/{posixpath.basename(self.model_folder)}" if stage and self.model_folder else ""

    @cached_property
    def served_name(self) -> str:
        names = (role.engine.served_name(role.args) for role in self.roles)
        name = next(filter(None, names), posixpath.basename(self.model_folder or self.model))
        if name == MODEL_PATH:
            return self.model if self.contained else self.model_folder or self.model
        return name

    @property
    def run_name(self) -> str:
        return f"{self.recipe.name}_{tokens.JOB_ID}"

    @cached_property
    def given_mounts(self) -> list[tuple[str, str]]:
        """The site's and the recipe's, as SOURCE:TARGET[:FLAGS], each with the key that it came from."""
        mapped = self.site.cluster.default_mounts | self.recipe.container_mounts
        given = [("container_mounts", f"{source}:{target}") for source, target in mapped.items()]
        values = {"log_dir": tokens.LOGS, "job_id": tokens.JOB_ID, "model_path": self.model_folder}
        values["run_name"] = self.run_name
        return [
            (key, self.site.expand(PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), mount)))
            for key, mount in given + [("extra_mount", mount) for mount in self.recipe.extra_mount]
        ]

    @cached_property
    def mounts(self) -> tuple[str, ...]:
        """A later mount replaces an earlier one at the same place."""
        known = {"/model": self.model_folder, "/configs": self.site.configs}
        known["/infmax-workspace"] = self.site.environ.get("INFMAX_WORKSPACE", "")
        mounts = {target: f"{source}:{target}" for target, source in known.items() if source}
        for _, mount in self.given_mounts:
            source, _, rest = mount.partition(":/")
            source = source if source == "tmpfs" or source.startswith("<<") else self.site.path(source)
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
    def serving(self) -> Serving:
        frontend, connector = self.recipe.frontend, self.roles.decoding.engine.announces
        direct = frontend.is_direct(self.roles.by_name)
        return Serving(
            model=self.model,
            served_name=self.served_name,
            ports=self.ports,
            gpus_per_node=self.roles.gpus_per_node,
            gpu_type=self.roles.gpu_type.lower(),
            image=self.model_image,
            dynamo=self._fitted_dynamo if frontend.uses_dynamo else None,
            public_host=self.public_address(self.layout.engine_nodes[0]) if direct else "",
            registry=Registry(connector, tokens.ip(self.layout.frontend), self.ports.one()) if connector else None,
        )

    def public_address(self, node: int) -> str:
        """What the public endpoint binds, on that node."""
        wide = any(benchmark.local_clients for benchmark in self.recipe.benchmarks)
        return tokens.ANY_ADDRESS if wide else tokens.ip(node)

    def pool(self, role: SizedRole) -> Pool:
        given = role.spec.kv_events
        events = {"publisher": "zmq", "topic": "kv-events", **(given if isinstance(given, dict) else {})}
        return Pool(
            role.name,
            role.args,
            role.shape if role.states_parallelism else replace(role.shape, gpus=None),
            self.layout.workers[role.name],
            events if given else None,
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
        """A prepared one has had the setup script and the Dynamo install run in it."""
        if self.on_host or (self.site.server and not image):
            return None
        mounts = self.mounts
        if staged and self.staged_model:
            mounts = (f"{self.staged_model}:/model", *mounts[1:])
        shared = prepared and not self.site.server and (self.installs_dynamo or self.recipe.setup_script)
        return Container(
            image, mounts, f"c{zlib.crc32(image.encode()):08x}" if shared else "", self.roles.hardware.devices
        )

    @property
    def preamble(self) -> str:
        return "" if self.site.simulate else self.site.cluster.default_bash_preamble

    def env(self, given: dict[str, str]) -> dict[str, str]:
        """Turns each `${env:NAME}` into the token that fetches it."""
        return {name: REFERENCE.sub(self._token, text) if "${env:" in text else text for name, text in given.items()}

    def _token(self, reference: re.Match[str]) -> str:
        if reference[1] in self.secrets:
            return tokens.secret(reference[1])
        self.variables.add(reference[1])
        return tokens.from_environment(reference[1])

    def mask(self, gpus: tuple[int, ...]) -> dict[str, str]:
        if not gpus or len(gpus) == self.roles.gpus_per_node:
            return {}
        variable = self.site.cluster.visible_devices_env or self.roles.hardware.visible_devices_env
        mask = {variable: ",".join(map(str, gpus))}
        if variable == "ROCR_VISIBLE_DEVICES":  # it renumbers the devices, and these two then choose among those
            mask |= dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), ",".join(map(str, range(len(gpus)))))
        return mask

    def distinct(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """For what is done once on each machine. Under `--local` all nodes are one."""
        return tuple(sorted(set(nodes)))[: 1 if self.site.local else None]


def slurm_options(given: dict[str, str]) -> dict[str, str]:
    """Empty and true give a bare flag, and false none."""
    options = {name.lstrip("-").replace("_", "-"): value for name, value in given.items()}
    return {
        name: "" if value.lower() == "true" else value for name, value in options.items() if value.lower() != "false"
    }
