"""vLLM's KV connectors. A recipe gives one by name, or as its settings in JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

from srtslurm.engines.base import Pool, Registry, ServerProcess, Serving
from srtslurm.engines.ports import LMCACHE_PORT, Ports, json_with_ports
from srtslurm.errors import Problem, did_you_mean
from srtslurm.rundir import tokens

_NONE = ("", "none", "null")
_CONNECTORS: dict[str, dict[str, Any]] = {
    "nixl": {"kv_connector": "NixlConnector", "kv_role": "kv_both"},
    "lmcache": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"},
    "lmcache-mp": {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": tokens.port(LMCACHE_PORT),
        },
    },
    "kvbm": {
        "kv_connector": "DynamoConnector",
        "kv_connector_module_path": "kvbm.vllm_integration.connector",
        "kv_role": "kv_both",
    },
    "moriio": {"kv_connector": "MoRIIOConnector"},
}
_KEEPING_NOTHING = ("NixlConnector", "MoRIIOConnector", "MooncakeConnector", "MultiConnector")
_OFFLOAD_BACKENDS = {
    "LMCacheConnectorV1": "lmcache",
    "LMCacheMPConnector": "lmcache",
    "MooncakeStoreConnector": "mooncake",
    "SimpleCPUOffloadConnector": "vllm-simple",
    "OffloadingConnector": "native",
    "DynamoConnector": "kvbm",
}
_DECODE_ALONE = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}  # it fills the cache with a constant


def settings(connector: str, pool: Pool, process: ServerProcess, serving: Serving, ports: Ports) -> str:
    """The value of `--kv-transfer-config` for a process, or nothing."""
    if pool.alone:
        return json.dumps(_DECODE_ALONE) if pool.role == "decode" else ""
    if connector.lstrip().startswith("{"):
        return connector
    name = connector.lower()
    if name in _NONE:
        return ""
    config = dict(_CONNECTORS[name])
    one_way = "kv_producer" if pool.role == "prefill" else "kv_consumer"
    # vLLM 0.23 warns of kv_both for NIXL, and 0.36 refuses it with pipelines. Published Dynamo runs used it.
    if name == "nixl" and pool.role != "agg" and (pool.shape.pp > 1 or not serving.dynamo):
        config["kv_role"] = one_way
    if name == "moriio" and serving.registry:
        config["kv_role"] = one_way
        config["kv_connector_extra_config"] = _wire_moriio(pool, process, serving.registry, ports)
    return json_with_ports(config) if name == "lmcache-mp" else json.dumps(config)


def offload_backend(connector: str) -> str:
    """What keeps KV, unless the connector only moves it from prefill to decode. An unknown class goes by its name."""
    if connector.lstrip().startswith("{"):
        classes = re.findall(r'"kv_connector": *"(\w+)"', connector)
    elif connector.lower() in _CONNECTORS:
        classes = [_CONNECTORS[connector.lower()]["kv_connector"]]
    else:
        classes = []
    return next((_OFFLOAD_BACKENDS.get(name, name) for name in classes if name not in _KEEPING_NOTHING), "")


def problems(connector: str, pool: Pool) -> Iterator[Problem]:
    if connector.lower() not in (*_CONNECTORS, *_NONE) and not connector.lstrip().startswith("{"):
        yield Problem("/engine.connector", f"no connector is named {connector}", did_you_mean(connector, _CONNECTORS))
    if connector == "lmcache-mp" and pool.mode != "agg":
        cause = "lmcache-mp moves no KV between nodes, so decode workers may compute the prompts again"
        yield Problem("/engine.connector", cause, "give kv-transfer-config a MultiConnector with NIXL", "warning")


def _wire_moriio(pool: Pool, process: ServerProcess, registry: Registry, ports: Ports) -> dict[str, Any]:
    """Gives the process MoRI-IO's ports and variables, and returns the connector's settings."""
    ranks = pool.shape.tp * pool.shape.pp * pool.shape.dp
    handshake = ports.take(ranks, process.nodes)
    notify = ports.take(ranks, process.nodes)
    process.ports += handshake + notify
    process.env |= {"VLLM_HOST_IP": tokens.ip(process.nodes[0]), "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"}
    return {
        "proxy_ip": registry.host,
        "proxy_ping_port": registry.port,
        "http_port": process.http,
        "read_mode": True,
        "handshake_port": handshake[0],
        "notify_port": notify[0],
    }
