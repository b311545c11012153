"""Everything about the place of submission that planning may know, gathered once."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from srtslurm.errors import Problem, RecipeError
from srtslurm.recipe import document, secrets
from srtslurm.recipe.edits import merge
from srtslurm.recipe.findings import Finding, InvalidRecipeError, error, refusal
from srtslurm.recipe.validation import validate
from srtslurm.site.cluster import Cluster
from srtslurm.site.hardware import TABLE, Hardware, row_name

_REPORTING = ("reporting", "telemetry", "cloud", "default_gpu_exporter", "git_http_version")
_REPLACED = {
    "launcher": "remove it, and submit with --local to run without Slurm",
    "docker_args": "name it container_args",
}
_PATHS = ("srtctl_root", "output_dir", "tools_dir", "templates", "cache_dir", "recipe_defaults")


def load_cluster(file: str | None = None) -> Cluster:
    return read_cluster(file)[0]


def read_cluster(file: str | None = None) -> tuple[Cluster, list[Finding]]:
    """The cluster file's settings, and the warnings about it. There need be no such file."""
    file = file or _find_cluster_file()
    if not file:
        return Cluster.default(), []
    source = document.read(file)
    given = (source.data or {}).items()
    data = {name: value for name, value in given if name not in _REPORTING and (name, value) != ("launcher", "slurm")}
    problems = [Problem(name, f"{name} is not supported", _REPLACED[name]) for name in data if name in _REPLACED]
    problems += secrets.misplaced(data, secrets.hardware_environments(data.get("hardware"), ("hardware",)))
    try:
        cluster = validate(Cluster, {name: value for name, value in data.items() if name not in _REPLACED})
    except RecipeError as invalid:
        problems += invalid.problems
    if problems or source.errors():
        faults = sorted((source.line(tuple(each.key.split("."))), each.cause, each.fix) for each in problems)
        errors = [error(f"{file}:{line}", cause, fix) for line, cause, fix in faults]
        raise InvalidRecipeError([*source.findings(), *errors])
    site = Site(cluster, str(Path.cwd()), environ=dict(os.environ))
    paths = {name: site.path(str(data[name])) for name in _PATHS if data.get(name)}
    return cluster.model_copy(update=paths), list(source.findings())


def _find_cluster_file() -> str | None:
    """$SRTSLURM_CONFIG, or else the srtslurm.yaml in this folder or the two above it."""
    if file := os.environ.get("SRTSLURM_CONFIG"):
        if not Path(file).exists():
            raise refusal(file, "no such cluster file", "correct or unset SRTSLURM_CONFIG")
        return file
    for folder in (Path.cwd(), *Path.cwd().parents)[:3]:
        for name in ("srtslurm.yaml", "srtslurm.yml"):
            if (folder / name).is_file():
                return str(folder / name)
    return None


@dataclass(frozen=True)
class Site:
    cluster: Cluster
    cwd: str = "/"
    configs: str = ""  # the folder that containers see as /configs
    environ: dict[str, str] = field(default_factory=dict, repr=False)
    simulate: bool = False
    local: bool = False
    server: str = ""  # the URL of a server that is already up, so that only clients are planned

    @cached_property
    def hardware(self) -> dict[str, Hardware]:
        """The hardware table with the cluster file's changes. The row without a name is for unknown GPU types."""
        rows = {**TABLE, "": {}}
        for name, row in self._own_hardware[0].items():
            rows[row_name(name)] = merge(rows.get(row_name(name), {}), row)
        return {name: Hardware.model_validate(row) for name, row in rows.items()}

    @property
    def secrets(self) -> dict[str, str]:
        """The values that were taken out of the hardware table's variables, by the label left in their place."""
        return self._own_hardware[1]

    @cached_property
    def _own_hardware(self) -> tuple[dict[str, Any], dict[str, str]]:
        rows = {name: row.model_dump(exclude_unset=True) for name, row in self.cluster.hardware.items()}
        variables: dict[str, str] = {}
        return secrets.extract(rows, secrets.hardware_environments(rows), variables, prefix="CLUSTER_"), variables

    @property
    def outputs(self) -> Path:
        """The folder that runs go into by default."""
        return Path(self.cwd, self.cluster.output_dir or "outputs")

    def expand(self, text: str) -> str:
        """Fills in $VARS and ~, leaving unknown ones as they are."""
        if "$" not in text and "~" not in text:
            return text
        text = re.sub(r"^~(?=/|$)", "$HOME", text)
        return re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda match: self.environ.get(match[1] or match[2], match[0]), text)

    def path(self, text: str) -> str:
        return _absolute(self.expand(text), self.cwd)

    def image(self, name: str) -> str:
        image = self.expand(self.cluster.containers.get(name, name))
        return self.path(image) if image.startswith(("/", ".")) or image.endswith((".sqsh", ".sif")) else image


@lru_cache(maxsize=256)
def _absolute(path: str, cwd: str) -> str:
    return os.path.normpath(Path(cwd, path))


def inspect_site(cluster: Cluster, *, simulate: bool = False, local: bool = False, server: str = "") -> Site:
    root = Path(os.path.expandvars(cluster.srtctl_root)).expanduser().absolute()
    configs = root / "configs"
    # srt-slurm's set-up leaves etcd and NATS there.
    found = {name: str(configs / name) for name in ("etcd", "nats-server") if (configs / name).is_file()}
    known: dict[str, Any] = {"binaries": found | cluster.binaries}
    if local and not simulate and not server:
        from srtslurm.site.detect import detect

        if gpus := detect():
            known["default_gpu_type"], known["gpus_per_node"] = gpus
    return Site(
        cluster.model_copy(update=known),
        str(Path.cwd()),
        str(configs) if configs.is_dir() else "",
        {"SRTCTL_SOURCE_DIR": str(root), **os.environ},
        simulate,
        local,
        server,
    )
