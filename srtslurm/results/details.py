"""The settings and provenance behind a row, read only when a report or a comparison asks."""

import dataclasses
from pathlib import Path

from srtslurm.results.files import Row, as_text
from srtslurm.results.point_reader import PointReader
from srtslurm.rundir.layout import PointDir, RunDir
from srtslurm.rundir.points import read_facts, read_state
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.runs import is_run, read_run

_LABELS = ("model", "image", "precision", "gpu_type", "backend", "frontend", "spec_decoding")
_PLACEMENT = ("nodes", "blocks", "mismatches")  # these differ between any two jobs, and say nothing of the software


def _flatten(value: object, key: str) -> dict[str, str]:
    """Nested settings as text, by dotted path."""
    if value is None:
        return {}
    if isinstance(value, dict):
        flat: dict[str, str] = {}
        for name, inner in value.items():
            path = f"{key}.{name}" if key else name
            if type(inner) in (str, int):  # nearly all are, and a comparison reads millions
                flat[path] = str(inner)
            else:
                flat |= _flatten(inner, path)
        return flat
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        return {key: ", ".join(value)}
    return {key: as_text(value)}


def _is_ours(row: Row) -> bool:
    """Whether the row was read from a point's folder. An export's path may hold another point by now."""
    return row["point_status"] is not None and row.get("export_file") is None


def settings_of(row: Row) -> dict[str, str]:
    """Every setting of the servers and the load, as text. For another tool's results, the few that they tell."""
    stored = _stored_settings(row) if _is_ours(row) else {}
    told = {key: str(row[key]) for key in _LABELS if row[key] is not None}
    if row["external"]:
        told["server"] = "unverified" if row["unverified"] else "standing"  # its address differs for each job
    if row["sent_isl"] not in (None, row["isl"]):
        told["lengths sent"] = f"{row['sent_isl']}/{row['sent_osl']}"
    values = set(stored.values())
    return {key: text for key, text in told.items() if text not in values} | stored


def _stored_settings(row: Row) -> dict[str, str]:
    try:
        facts = read_facts(PointDir(Path(row["path"])), PointReader())
    except (FileNotFoundError, DamagedFileError):  # loading has already named it
        return {}
    settings = _flatten(facts.deployment, "")
    for load in facts.loads:
        if load.id == row["load_id"]:
            settings |= _flatten({"type": load.benchmark} | load.settings, "benchmark")
    return settings


def provenance_of(row: Row, placement: bool = False) -> dict[str, str]:
    """What the job found on its nodes: GPUs, driver, images and versions."""
    try:
        state = read_state(PointDir(Path(row["path"])), PointReader()) if _is_ours(row) else None
    except DamagedFileError:  # loading has already named it
        return {}
    if state is None:
        return {}
    found = _flatten(dataclasses.asdict(state.provenance), "")
    return {key: text for key, text in found.items() if text not in ("", "[]") and (placement or key not in _PLACEMENT)}


def run_facts(row: Row) -> dict[str, str]:
    """When and how the row's run was submitted."""
    folder = RunDir(Path(row["path"]).parent.parent)
    if not (_is_ours(row) and is_run(folder)):
        return {}
    manifest = read_run(folder).manifest
    return _flatten({key: getattr(manifest, key) or None for key in ("created", "version", "launcher", "tags")}, "")


def varying(settings: list[dict[str, str]]) -> list[str]:
    """The keys on which some of these differ."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]
