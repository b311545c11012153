"""Fills in `@fabric.NAME` and `@dram.NAME`, with which InferenceX's recipes ask for the facts of a cluster."""

import re
from typing import Any

from srtslurm.errors import Problem
from srtslurm.recipe.document import Key, dotted, entries
from srtslurm.recipe.edits import get
from srtslurm.site.hardware import row_name
from srtslurm.site.site import Site

_REFERENCE = re.compile(r"(?<![\w.])@(fabric|dram)\.([\w-]+)")
_NUMBER_IN_JSON = re.compile(r'(?<=:)(\s*)"(@dram\.[\w-]+)"')
_BYTES_PER_GB = 10**9


def fill_references(data: dict[str, Any], site: Site, problems: list[Problem]) -> dict[str, Any]:
    """The recipe with the cluster file's values. A reference that it has no value for is a problem."""
    values: dict[str, str | int] = {f"@dram.{name}": size for name, size in _dram(data, site).items()}
    for name, value in site.cluster.fabric.items():
        values[f"@fabric.{name}"] = value if isinstance(value, str) else ",".join(value)
    filled: dict[str, Any] = _filled(data, (), values, problems)
    return filled


def _dram(data: dict[str, Any], site: Site) -> dict[str, int]:
    total_gb = site.cluster.dram.get("total-gb")
    if not total_gb:
        return site.cluster.dram
    gpus = get(data, ("resources", "gpus_per_node"))
    if not isinstance(gpus, int) or gpus < 1:
        gpu_type = str(get(data, ("resources", "gpu_type")) or site.cluster.default_gpu_type)
        hardware = site.hardware.get(row_name(gpu_type), site.hardware[""])
        gpus = site.cluster.gpus_per_node or hardware.gpus_per_node
    total_bytes = total_gb * _BYTES_PER_GB
    derived = {"total-bytes": total_bytes, "per-gpu-gb": total_gb // gpus, "per-gpu-bytes": total_bytes // gpus}
    return derived | site.cluster.dram


def _filled(value: Any, key: Key, values: dict[str, str | int], problems: list[Problem]) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item, (*key, name), values, problems) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, (*key, index), values, problems) for index, item in entries(value)]
    if not isinstance(value, str) or "@" not in value:
        return value
    for match in _REFERENCE.finditer(value):
        if match[0] not in values:
            cause = f"{match[0]} is a placeholder of InferenceX's, and the cluster file has no value for it"
            fix = f"write `{match[1]}: {{{match[2]}: VALUE}}` in srtslurm.yaml, or the value here"
            problems.append(Problem(dotted(key), cause, fix))
    if value in values:
        return values[value]
    text = _NUMBER_IN_JSON.sub(r"\1\2", value) if value.lstrip().startswith("{") else value
    return _REFERENCE.sub(lambda match: str(values.get(match[0], match[0])), text)
