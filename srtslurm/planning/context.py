"""What the parts of a plan share: the placed recipe, its paths as the site resolves them, and its containers."""

import posixpath
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from srtslurm.engines.base import MODEL_PATH, Ports
from srtslurm.engines.dynamo import Dynamo
from srtslurm.errors import Problem
from srtslurm.planning.placement import Layout
from srtslurm.planning.roles import Roles, Sized
from srtslurm.recipe.model import Recipe
from srtslurm.recipe.secrets import REFERENCE
from srtslurm.recipe.sections import HealthCheck
from srtslurm.recipe.site import Site
from srtslurm.runtime import tokens
from srtslurm.runtime.spec import Container


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    site: Site
    roles: Roles
    layout: Layout
    secrets: dict[str, str]
    problems: list[Problem]  # the parts add what they find
    ports: Ports = field(default_factory=Ports)
    variables: set[str] = field(default_factory=set)  # those that the plan takes from the submitter's environment

    @cached_property
    def health(self) -> HealthCheck:
        return self.recipe.health_check or self.site.cluster.default_health_check or HealthCheck.model_construct()

    @property
    def dynamo(self) -> Dynamo | None:
        return self.recipe.dynamo if self.recipe.frontend.uses_dynamo and not self.site.simulate else None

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

    @cached_property
    def mounts(self) -> tuple[str, ...]:
        """A later mount replaces an earlier one at the same place."""
        site, recipe = self.site, self.recipe
        known = {"/model": self.model_folder, "/configs": site.configs}
        known["/infmax-workspace"] = site.environ.get("INFMAX_WORKSPACE", "")
        mounts = {target: f"{source}:{target}" for target, source in known.items() if source}
        given = [
            ("container_mounts", f"{a}:{b}") for a, b in (site.cluster.default_mounts | recipe.container_mounts).items()
        ]
        for key, mount in given + [("extra_mount", mount) for mount in recipe.extra_mount]:
            for name, value in self._mount_placeholders if "{" in mount else ():
                mount = mount.replace(f"{{{name}}}", value)
            source, _, rest = site.expand(mount).partition(":") if not mount.startswith("<<") else _split_token(mount)
            if not (source and rest.startswith("/")):
                self.problems.append(Problem(key, f"{mount} is not a mount", "write HOST_PATH:/CONTAINER_PATH"))
            elif source != "tmpfs" and not source.startswith("<<"):
                source = site.path(source)
            mounts[rest.partition(":")[0]] = f"{source}:{rest}"
        return tuple(mounts.values())

    @property
    def _mount_placeholders(self) -> Iterable[tuple[str, str]]:
        return {
            "log_dir": tokens.LOGS,
            "model_path": self.model_folder,
            "gpus_per_node": str(self.roles.gpus_per_node),
        }.items()

    def image(self, role: Sized | None = None) -> str:
        """A role's image; without one, the model's."""
        own = role.spec.container if role else None
        first = role or next(iter(self.roles))
        return self.site.image(own or self.recipe.model.container or first.spec.container or first.defaults.image)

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


def _split_token(mount: str) -> tuple[str, str, str]:
    token, _, rest = mount.partition(">>")
    path, colon, target = rest.partition(":")
    return f"{token}>>{path}", colon, target


def slurm_options(given: dict[str, str]) -> dict[str, str]:
    """Empty and true give a bare flag, and false none."""
    options = {name.lstrip("-").replace("_", "-"): value for name, value in given.items()}
    return {
        name: "" if value.lower() == "true" else value for name, value in options.items() if value.lower() != "false"
    }
