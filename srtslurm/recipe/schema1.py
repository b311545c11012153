"""Translates srt-slurm's schema 1, and the keys that early schema 2 kept from it, into schema 2."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from srtslurm.benchmarks import BENCHMARKS, DEFAULT_BENCHMARK
from srtslurm.engines import DEFAULT_ENGINE, ENGINES
from srtslurm.errors import Problem, did_you_mean
from srtslurm.frontends import DEFAULT_FRONTEND, FRONTENDS
from srtslurm.recipe.document import Key
from srtslurm.recipe.edits import Edit, apply, as_mapping, get, in_full, merge

_MODES = {"prefill": "prefill", "decode": "decode", "aggregated": "agg"}
_CONFIGS = [f"{name}_config" for name in (*ENGINES, "kv_events")]
_INFRA_KEYS = ("etcd_nats_dedicated_node", "nats_max_payload_mb")
_TYPED: dict[str, tuple[str, Mapping[str, Any]]] = {
    "benchmark": (DEFAULT_BENCHMARK, BENCHMARKS),
    "frontend": (DEFAULT_FRONTEND, FRONTENDS),
}


def _moves() -> dict[Key, Key]:
    moves = {
        "backend.set_cuda_visible_devices": "engine.set_visible_devices",
        "frontend.orchestrator_placement": "frontend.placement.node",
        "benchmark.client_placement": "benchmark.placement.node",
        "dynamo.hash": "dynamo.source.rev",
        "dynamo.cargo_patches": "dynamo.source.patches",
        "dynamo.wheel": "dynamo.source.wheel",
        "dynamo.version": "dynamo.source.pypi",
    }
    for mode, role in _MODES.items():
        moves |= {f"resources.{role}_{name}": f"roles.{role}.{name}" for name in ("nodes", "workers", "critical")}
        moves |= {f"backend.{engine}_config.{mode}": f"roles.{role}.args" for engine in ENGINES}
        moves[f"resources.gpus_per_{role}"] = f"roles.{role}.gpus"
        moves[f"backend.{mode}_environment"] = f"roles.{role}.env"
        moves[f"backend.{mode}_extra_args"] = f"roles.{role}.extra_args"
        moves[f"backend.kv_events_config.{mode}"] = f"roles.{role}.kv_events"
    return {tuple(old.split(".")): tuple(new.split(".")) for old, new in moves.items()}


MOVES = _moves()
_BY_SECTION = {old[:-1]: {key[-1]: new for key, new in MOVES.items() if key[:-1] == old[:-1]} for old in MOVES}


@functools.lru_cache(maxsize=4096)
def new_key(key: Key) -> Key:
    for length in (3, 2):
        if key[:length] in MOVES:
            return MOVES[key[:length]] + key[length:]
    return ("engine", *key[1:]) if key[:1] == ("backend",) else key


def old_keys(key: Key) -> list[Key]:
    """Where schema 1 may have had a schema 2 key, for finding its line."""
    moved = [old + key[len(new) :] for old, new in MOVES.items() if key[: len(new)] == new[: len(key)]]
    return [*moved, ("backend", *key[1:])] if key[:1] == ("engine",) else moved


def spellings(key: Key) -> list[Key]:
    """A key as either schema has it."""
    if len(key) == 1 and key != ("roles",):
        return [key]
    return list(dict.fromkeys([key, new_key(key), *old_keys(new_key(key))]))


def in_either_schema(edits: Iterable[Edit]) -> Iterator[Edit]:
    """Clears each edited key's other spellings, so that an edit acts whichever of them the file uses."""
    for key, value in edits:
        if value is None or isinstance(value, dict) or new_key(key) != key:
            yield from (Edit(other, None) for other in spellings(key)[1:])
        yield Edit(key, value)


def old_names(section: Key) -> list[str]:
    return list(map(str, _BY_SECTION.get(("backend",) if section == ("engine",) else section, ())))


def is_schema_1(data: dict[str, Any]) -> bool:
    """A file that has no `schema` may still be plainly in schema 2."""
    return str(data.get("schema", 1)) == "1" and ("backend" in data or not data.keys() & {"roles", "engine"})


def translate(data: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    """The recipe in schema 2. Keys that neither schema has stay where they are, to be refused by name."""
    is_old = is_schema_1(data)
    if isinstance(data.get("backend"), str):
        data = {**data, "backend": {"type": data["backend"]}}
    engine = get(data, ("backend", "type")) or DEFAULT_ENGINE
    data = _unused_engine_configs(data, engine, problems)
    data = _one_dynamo_source(data, problems)
    data = _kv_events(data, engine)
    data = _move(data)
    if is_old:
        data = _drop_empty_roles(data)
    data = _colocation(data)
    data = _mooncake(data)
    data = _infra(data, problems)
    data = _engine(data, problems)
    data = _dedicated_nodes(data)
    if get(data, ("frontend", "type")) == "sglang" and (is_old or _meant_the_router(data)):
        data = apply(data, ("frontend", "type"), "sglang-router")
    period_s = get(data, ("telemetry", "default_frequency"))  # seconds, despite its name
    if isinstance(period_s, int | float) and math.isfinite(period_s):
        data = apply(data, ("telemetry", "collect_interval_ms"), round(period_s * 1000))
        data = apply(data, ("telemetry", "default_frequency"), None)
    return {**_other_types_keys(data, problems, is_old), "schema": 2}


def _kv_events(data: dict[str, Any], engine: Any) -> dict[str, Any]:
    """`true` stands for prefill and decode, and under SGLang for aggregated workers too."""
    if get(data, ("backend", "kv_events_config")) is not True:
        return data
    modes = {"prefill": True, "decode": True}
    if engine == "sglang":
        modes["aggregated"] = True
    return apply(data, ("backend", "kv_events_config"), modes)


def _dedicated_nodes(data: dict[str, Any]) -> dict[str, Any]:
    for section, flag in (("frontend", "dedicated_node"), ("benchmark", "client_dedicated_node")):
        dedicated = get(data, (section, flag))
        data = apply(data, (section, flag), None)
        if dedicated:
            data = apply(data, (section, "placement", "node"), "dedicated")
    return data


def _move(data: dict[str, Any]) -> dict[str, Any]:
    moved: dict[Key, dict[Any, Any]] = {}  # by new section
    for section, names in _BY_SECTION.items():
        if isinstance(keys := get(data, section), dict) and not names.keys().isdisjoint(keys):
            for name, new in names.items():
                if keys.get(name) is not None:
                    moved.setdefault(new[:-1], {})[new[-1]] = keys[name]
            data = apply(data, section, {name: value for name, value in keys.items() if name not in names})
    for section, values in moved.items():
        # What is there already came from `--set` or from schema 2, and wins.
        given = in_full(str(section[-1]), get(data, section))
        for name, present in as_mapping(given).items():
            if isinstance(present, dict) and isinstance(values.get(name), dict):
                values[name] = merge(values[name], present)
            elif present is not None:
                values[name] = present
        data = apply(data, section, values)
    return data


def _unused_engine_configs(data: dict[str, Any], engine: Any, problems: list[Problem]) -> dict[str, Any]:
    for other in ENGINES:
        if other != engine and engine in tuple(ENGINES) and get(data, ("backend", f"{other}_config")):
            cause = f"{other}_config would be ignored, since the engine is {engine}"
            problems.append(Problem(f"backend.{other}_config", cause, f"set backend.type: {other}, or rename it"))
            data = apply(data, ("backend", f"{other}_config"), None)
    return data


def _one_dynamo_source(data: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    given = [name for name in ("top_of_tree", "hash", "wheel", "version") if get(data, ("dynamo", name))]
    for name in given[1:]:
        problems.append(Problem(f"dynamo.{name}", f"{name} is not used, as {given[0]} wins", "keep one", "warning"))
        data = apply(data, ("dynamo", name), None)
    return data


def _drop_empty_roles(data: dict[str, Any]) -> dict[str, Any]:
    """Schema 1 let settings stand for a role that had no workers."""
    roles = as_mapping(data.get("roles"))
    kept = {name: role for name, role in roles.items() if get(role, ("workers",)) or get(role, ("nodes",))}
    return {**data, "roles": kept} if kept and not data.get("topology") else data


def _colocation(data: dict[str, Any]) -> dict[str, Any]:
    """With `decode_nodes: 0`, decode workers are as large as prefill's unless they say otherwise."""
    if data.get("schema", 1) != 1 or get(data, ("roles", "decode", "nodes")) != 0:
        return data
    gpus, nodes, workers = (get(data, ("roles", "prefill", name)) for name in ("gpus", "nodes", "workers"))
    per_node = get(data, ("resources", "gpus_per_node")) or 4
    if not gpus and all(isinstance(value, int) and value > 0 for value in (nodes, workers, per_node)):
        gpus = nodes * per_node // workers
    data = apply(data, ("roles", "prefill", "gpus"), gpus)
    data = apply(data, ("roles", "decode", "gpus"), get(data, ("roles", "decode", "gpus")) or gpus)
    return apply(data, ("roles", "decode", "nodes"), "colocate")


def _add_service(data: dict[str, Any], service: dict[str, Any]) -> dict[str, Any]:
    services = data.get("services") or []
    return {**data, "services": [*services, service]} if isinstance(services, list) else data


def _mooncake(data: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(store := get(data, ("backend", "mooncake_kv_store")), dict):
        return data
    store = dict(store)
    data = apply(data, ("backend", "mooncake_kv_store"), None)
    if isinstance(store.get("env"), dict):
        for role in as_mapping(data.get("roles")):
            for name, value in store["env"].items():
                data = apply(data, ("roles", role, "env", name), value)
        del store["env"]
    options = {name: value for name in ("store_config", "device_names_by_gpu") if (value := store.pop(name, None))}
    args = {"args": store.pop("master_extra_args")} if "master_extra_args" in store else {}
    return _add_service(
        data, {"name": "mooncake-master", "type": "mooncake-master", "options": options, **args, **store}
    )


def _infra(data: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    if "infra" not in data or not isinstance(data["infra"], dict | None):
        return data
    infra = data["infra"] or {}
    data = apply(data, ("infra",), None)
    for name, value in infra.items():
        if name not in _INFRA_KEYS:
            problems.append(Problem(f"infra.{name}", f"infra has no key {name}", did_you_mean(name, _INFRA_KEYS)))
        elif not isinstance(value, int | None):
            problems.append(Problem(f"infra.{name}", f"{name} is {value!r}", "remove the quotes"))
    nats: dict[str, Any] = {}
    if infra.get("etcd_nats_dedicated_node"):
        nats["placement"] = {"node": "dedicated"}
        data = _add_service(data, {"name": "etcd", "type": "etcd", **nats})
    if infra.get("nats_max_payload_mb"):
        nats["options"] = {"max_payload_mb": infra["nats_max_payload_mb"]}
    if nats:
        data = _add_service(data, {"name": "nats", "type": "nats", **nats})
    return data


def _engine(data: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    """What is left of `backend` is the engine's type and options."""
    if "backend" not in data or not isinstance(data["backend"], dict | None):
        return data
    options = {}
    for name, value in (data["backend"] or {}).items():
        is_by_mode = name.endswith("_config") and isinstance(value, dict | bool | None)
        if not is_by_mode or not (value or name in _CONFIGS):
            options[name] = value
            continue
        for mode in as_mapping(value):  # every mode that exists has been moved to its role
            fix = did_you_mean(mode, _MODES) if name in _CONFIGS else did_you_mean(name, _CONFIGS)
            problems.append(Problem(f"backend.{name}.{mode}", f"there is no {name}.{mode}", fix))
    engine = in_full("engine", data.get("engine") or {})
    if isinstance(engine, dict):
        engine = options | engine
    return {**apply(data, ("backend",), None), "engine": engine}


def _meant_the_router(data: dict[str, Any]) -> bool:
    """Drafts of schema 2 still called the router `sglang`."""
    several = get(data, ("roles", "prefill")) or get(data, ("roles", "agg", "workers")) not in (None, 1)
    return bool(several or get(data, ("frontend", "args")) or data.get("topology") not in (None, "1a"))


def _other_types_keys(data: dict[str, Any], problems: list[Problem], is_old: bool) -> dict[str, Any]:
    """Schema 1 had one set of keys for all types, and schema 2 still has for frontends and for aiperf's."""
    for section, (default, types) in _TYPED.items():
        given = data.get(section)
        if not isinstance(given, dict) or (kind := given.get("type") or default) not in tuple(types):
            continue
        for name in sorted(given.keys() - types[kind].model_fields.keys()):
            shared = is_old or section == "frontend" or name.startswith("aiperf_")
            if shared and any(name in model.model_fields for model in types.values()):
                problems.append(Problem(f"{section}.{name}", f"{kind} does not use {name}", "remove it", "note"))
                data = apply(data, (section, name), None)
    return data
