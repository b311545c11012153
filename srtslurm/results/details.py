"""The settings and provenance behind a row, read only when a report or a comparison asks."""

from typing import Any

from srtslurm.results.files import Problems, Record, as_text, read_record

_LABELS = ("model", "image", "precision", "gpu_type", "backend", "frontend", "spec_decoding")
_PLACEMENT = ("nodes", "mismatches")  # these differ between any two jobs, and say nothing of the software


def _flatten(value: Any, key: str) -> dict[str, str]:
    if isinstance(value, dict):
        parts = (_flatten(inner, f"{key}.{name}" if key else name) for name, inner in value.items())
        return {name: text for part in parts for name, text in part.items()}
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        value = ", ".join(value)
    return {} if value is None else {key: as_text(value)}


def _stored(row: Record, name: str) -> Record:
    if row["point_status"] is not None:
        with Problems().reading(name):  # loading has already named it, if it is bad
            return read_record(f"{row['path']}/{name}")
    return {}


def settings_of(row: Record) -> dict[str, str]:
    """Every setting of the servers and the load, as text. For another tool's results, the few that they tell."""
    facts = _stored(row, "point.json")
    stored = _flatten(facts.get("deployment"), "") | _flatten(facts.get("load"), "benchmark")
    told = {key: str(row[key]) for key in _LABELS if row[key] is not None}
    if row["external"]:
        told["server"] = "unverified" if row["unverified"] else "standing"  # its address differs for each job
    if row["sent_isl"] not in (None, row["isl"]):
        told["lengths sent"] = f"{row['sent_isl']}/{row['sent_osl']}"
    return {key: text for key, text in told.items() if text not in stored.values()} | stored


def provenance_of(row: Record, placement: bool = False) -> dict[str, str]:
    """What the job found on its nodes: GPUs, driver, images and versions."""
    found = _flatten(_stored(row, "state.json").get("provenance"), "")
    return {key: text for key, text in found.items() if text not in ("", "[]") and (placement or key not in _PLACEMENT)}


def run_facts(row: Record) -> dict[str, str]:
    """When and how the row's run was submitted."""
    manifest = _stored(row, "../../run.json")
    return _flatten({key: manifest.get(key) or None for key in ("created", "version", "launcher", "tags")}, "")


def varying(settings: list[dict[str, str]]) -> list[str]:
    """The keys on which some of these differ."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]
