"""Everything about the place of submission that planning may know, gathered once."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from srtslurm.errors import RecipeError, UserError
from srtslurm.recipe import hardware
from srtslurm.recipe.cluster import Cluster
from srtslurm.recipe.validation import validate
from srtslurm.sweep import document
from srtslurm.sweep.edits import merge

CLUSTER_FILE = "srtslurm.yaml"
_REPORTING = ("reporting", "telemetry", "cloud", "default_gpu_exporter", "git_http_version")


def load_cluster(file: str | None = None) -> Cluster:
    """Reads $SRTSLURM_CONFIG, or else the srtslurm.yaml in this folder or the two above it. There need be none."""
    nearby = [folder / CLUSTER_FILE for folder in (Path.cwd(), *Path.cwd().parents)[:3]]
    file = file or os.environ.get("SRTSLURM_CONFIG") or next((str(path) for path in nearby if path.is_file()), None)
    if not file:
        return Cluster.default()
    source = document.read(file)
    data = {name: value for name, value in (source.data or {}).items() if name not in _REPORTING}
    try:
        return validate(Cluster, data)
    except RecipeError as error:
        lines = [source.find(tuple(problem.key.split(".")))[1] for problem in error.problems]
        messages = [f"{file}:{line}: error: {p.cause}; {p.fix}" for line, p in zip(lines, error.problems, strict=True)]
        raise UserError("\n".join(messages)) from None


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
    def hardware(self) -> dict[str, hardware.Hardware]:
        rows = dict(hardware.TABLE)
        for name, row in self.cluster.hardware.items():
            rows[hardware.row_name(name)] = merge(
                rows.get(hardware.row_name(name), {}), row.model_dump(exclude_unset=True)
            )
        return {name: hardware.Hardware.model_validate(row) for name, row in {**rows, "": {}}.items()}

    def expand(self, text: str) -> str:
        """Fills in $VARS and ~, leaving unknown ones as they are."""
        text = re.sub(r"^~(?=/|$)", "$HOME", text)
        return re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda match: self.environ.get(match[1] or match[2], match[0]), text)

    def path(self, text: str) -> str:
        return os.path.normpath(os.path.join(self.cwd, self.expand(text)))  # noqa: PTH118 - pathlib is slow here

    def image(self, name: str) -> str:
        image = self.expand(self.cluster.containers.get(name, name))
        return self.path(image) if image.startswith(("/", ".")) or image.endswith((".sqsh", ".sif")) else image


def survey(cluster: Cluster, *, simulate: bool = False, local: bool = False, server: str = "") -> Site:
    root = Path(os.path.expandvars(cluster.srtctl_root)).expanduser().absolute()
    configs = root / "configs"
    # srt-slurm's set-up leaves etcd and NATS there.
    found = {name: str(configs / name) for name in ("etcd", "nats-server") if (configs / name).is_file()}
    known: dict[str, Any] = {"binaries": found | cluster.binaries}
    if local and not simulate and not server:
        from srtslurm.recipe.detect import detect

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
