"""Points workers and stores at a deployment's Mooncake master."""

import json
from dataclasses import dataclass
from typing import Any

from srtslurm.engines.base import ServerProcess
from srtslurm.planning.context import Context
from srtslurm.planning.service_types import MOONCAKE_METADATA_PORT, MOONCAKE_PORT, nodes_for
from srtslurm.recipe.services import Service
from srtslurm.rundir import tokens

LOCAL_HOSTNAME = "MOONCAKE_LOCAL_HOSTNAME"  # the address at which other nodes reach a process's memory

_STORE_FILE = "mooncake_store_config.json"


@dataclass(frozen=True)
class MooncakeMaster:
    address: str
    metadata_url: str
    options: dict[str, Any]  # its service's

    @property
    def env(self) -> dict[str, str]:
        """The variables through which a process finds it."""
        return {"MOONCAKE_MASTER": self.address, "MOONCAKE_TE_META_DATA_SERVER": self.metadata_url}

    def wire(self, process: ServerProcess, role_settings: dict[str, Any]) -> None:
        """Gives a worker its variables and its file of settings. Its role's settings win over the master's."""
        store = {**self.options.get("store_config", {}), **role_settings, "master_server_address": self.address}
        file = _STORE_FILE
        if devices := self.options.get("device_names_by_gpu"):
            store["device_name"] = ",".join(dict.fromkeys(str(devices[gpu % len(devices)]) for gpu in process.gpus))
            file = f"gpu{process.gpus[0]}x{len(process.gpus)}_{file}"
        if role_settings:
            store.setdefault("metadata_server", self.metadata_url)
            file = f"{process.role}_{file}"
        process.files = {**process.files, file: json.dumps(store, indent=1)}
        if len(process.nodes) == 1:  # the ranks of one launch over several nodes each find their own
            process.defaults[LOCAL_HOSTNAME] = tokens.ip(process.nodes[0])
        process.env |= self.env | {"MOONCAKE_CONFIG_PATH": f"{tokens.FILES}/{file}"}


def find_master(context: Context, services: list[Service]) -> MooncakeMaster | None:
    master = next((service for service in services if service.type == "mooncake-master"), None)
    if not master:
        return None
    host, _, port = (master.external or "").partition(":")
    if not host:
        host = tokens.ip(nodes_for(context, master)[0])
    metadata_url = f"http://{host}:{MOONCAKE_METADATA_PORT}/metadata"
    return MooncakeMaster(f"{host}:{port or MOONCAKE_PORT}", metadata_url, master.options)
