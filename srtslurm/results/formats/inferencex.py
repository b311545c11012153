"""InferenceX's agg_ records, read with their formulas undone."""

import re

from srtslurm.results.files import JsonObject, Row, gpu_labels

_SAME_NAMES = ("image", "model", "precision", "spec_decoding", "isl", "osl")
_LATENCY = re.compile("_(ttft|tpot|itl|e2el)$")


def read(record: JsonObject) -> Row:
    labels = read_labels(record)
    row = {f"{key}_ms": seconds * 1000 for key, seconds in record.items() if _LATENCY.search(key)}
    return row | {
        "max_concurrency": record["conc"],
        "total_token_throughput": record["tput_per_gpu"] * labels["total_gpus"],
        "output_throughput": record["output_tput_per_gpu"] * (labels["decode_gpus"] or labels["total_gpus"]),
        "simulated": record.get("simulated", False),
        "caveat": record.get("caveat"),
        "labels": labels,
    }


def read_labels(record: JsonObject) -> Row:
    labels = {key: record.get(key) for key in _SAME_NAMES}
    labels["gpu_type"] = record["hw"]
    labels["backend"] = record["framework"]
    labels["model_prefix"] = record.get("infmax_model_prefix")
    if "kv_offloading" in record:
        labels["kv_offload"] = (record.get("kv_offload_backend") or {}).get("name") or record["kv_offloading"]
    if not record["is_multinode"]:
        return labels | single_node_labels(record)
    prefill = record["num_prefill_gpu"]
    decode = record["num_decode_gpu"]
    roles = {"prefill": "prefill", "decode": "decode"} if decode else {"prefill": "agg"}
    for theirs, ours in roles.items():
        labels |= _parallelism(record, f"{theirs}_", ours)
        labels[f"{ours}_workers"] = record[f"{theirs}_num_workers"]
    labels["topology"] = "".join(f"{labels[f'{role}_workers']}{role[0]}" for role in roles.values())
    labels["multinode"] = True
    return labels | gpu_labels(prefill + decode, prefill, decode)


def single_node_labels(sizes: JsonObject) -> Row:
    gpus = int(sizes["tp"]) * int(sizes.get("pp") or 1) * int(sizes.get("pcp_size") or 1)
    return gpu_labels(gpus) | _parallelism(sizes, "", "agg") | {"topology": "1a", "agg_workers": 1}


def _parallelism(record: JsonObject, prefix: str, role: str) -> Row:
    labels: Row = {f"{role}_{key}": int(record.get(prefix + key) or 1) for key in ("tp", "pp", "ep")}
    labels[f"{role}_dp_attention"] = str(record.get(f"{prefix}dp_attention")).lower() == "true"
    return labels
