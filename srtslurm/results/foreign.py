"""Folders that srtslurm did not lay out: srtctl's outputs, `srtslurm bench --output`, or loose files."""

import re
from pathlib import Path

from srtslurm.evals.agentx import record as agentx
from srtslurm.results.files import (
    BAD_FILE,
    ROLES,
    JsonObject,
    Problems,
    Row,
    RowGroup,
    mark_answer,
    read_object,
    worker_labels,
)
from srtslurm.results.formats import add_traffic, inferencex, read_results
from srtslurm.results.formats.aiperf import EXPORT as AIPERF
from srtslurm.results.formats.names import name_labels
from srtslurm.results.formats.rollup import ROLLUP
from srtslurm.rundir.files import read_file
from srtslurm.rundir.measurement import ACCURACY_REPORT, is_result_name

SUFFIXES = (".json", ".jsonl", ".csv")
_COPIES = {f"{AIPERF}.json": f"{AIPERF}.csv", f"{ROLLUP}.csv": f"{ROLLUP}.json"}
_JOB_FILE = re.compile(r"\d+\.json")
_CONCURRENCY = re.compile(r"(results_)?conc(urrency_)?\d+_?")


def result_files(folder: str, names: list[str], logs: bool) -> list[str]:
    """The names worth reading in one folder.

    Among a job's logs or aiperf's files, only some names are results. Anywhere else, each file is expected to be one.
    """
    present = [name for name in names if name.endswith(SUFFIXES) and name != ACCURACY_REPORT]
    if agentx.RESULT in present:
        return [agentx.RESULT]
    if folder.endswith(f"/{agentx.ARTIFACTS}") and Path(folder).with_name(agentx.RESULT).exists():
        return []  # that result was made of these files
    if logs or f"{AIPERF}.json" in present or f"{AIPERF}.csv" in present:
        present = list(filter(is_result_name, present))
    if any(name.startswith(ROLLUP) for name in present) and any(Path(folder).glob("sa-bench_*/*.json")):
        present = [name for name in present if not name.startswith(ROLLUP)]
    return without_copies(present)


def without_copies(paths: list[str]) -> list[str]:
    """Some result files in order, less those that repeat the figures of a better one beside them."""
    if len(paths) < 2:
        return paths
    copies = set()
    for path in paths:
        folder, slash, name = path.rpartition("/")
        copies.add(f"{folder}{slash}agg_{name}")
        if name in _COPIES:
            copies.add(f"{folder}{slash}{_COPIES[name]}")
    return sorted(set(paths) - copies)


def job_labels(folder: str, names: list[str], problems: Problems) -> Row:
    """What srtctl submitted, which it keeps in <job id>.json. Empty where this folder is not one of its jobs."""
    found = [name for name in names if _JOB_FILE.fullmatch(name)]
    if len(found) == 1:
        path = f"{folder}/{found[0]}"
        with problems.reading(path):
            job = read_object(path)
            if "job_id" in job and "resources" in job:
                return _submitted(folder, job)
    return {}


def finish_job(job: Row, found: list[Row]) -> list[RowGroup]:
    """Add a job's accuracy to the labels found in it. One that left no measurement gets a row, to be noticed."""
    for labels in found:
        labels |= job
    if found:
        return []
    row = {"concurrency": None, "status": "ok"}
    if job.get("accuracy_score") is None:
        row.update(status="missing", error="the job left no result; read its logs")
    return [RowGroup(job, [row])]


def _submitted(folder: str, job: JsonObject) -> Row:
    resources = job["resources"]
    model = job.get("model") or {}
    benchmark = job.get("benchmark") or {}
    labels = {
        "group": job["job_name"],
        "zip_index": 0,
        "name": job["job_name"],
        "path": folder,
        "job_id": str(job["job_id"]),
        "backend": job.get("backend_type"),
        "frontend": job.get("frontend_type"),
        "benchmark": benchmark.get("type"),
        "isl": benchmark.get("isl"),
        "osl": benchmark.get("osl"),
        "model": model.get("path"),
        "image": model.get("container"),
        "precision": model.get("precision"),
        "gpu_type": resources.get("gpu_type"),
        "gpus_per_node": resources.get("gpus_per_node"),
        "nodes": sum(resources.get(f"{role}_nodes") or 0 for role in ROLES),
    }
    workers = {role: resources.get(f"{role}_workers") or 0 for role in ROLES}
    labels["topology"] = "".join(f"{count}{role[0]}" for role, count in workers.items() if count)
    if all(resources.get(f"gpus_per_{role}") for role, count in workers.items() if count) and labels["topology"]:
        for role, count in workers.items():
            labels |= worker_labels(role, count, resources.get(f"gpus_per_{role}") or 0)
        labels["total_gpus"] = sum(labels[f"{role}_gpus"] for role in ROLES)
    return {key: value for key, value in labels.items() if value is not None}


def read_files(folder: str, names: list[str], job: Row, problems: Problems) -> list[RowGroup]:
    """Files whose names differ only in the concurrency are one point."""
    groups: dict[tuple[str, str], RowGroup] = {}
    above, _, title = folder.rpartition("/")
    if _CONCURRENCY.fullmatch(title):
        title = above.rpartition("/")[2]
    for name in names:
        path = f"{folder}/{name}"
        try:
            rows = read_results(path, read_file(path))
        except BAD_FILE as error:
            problems.add(path, error)
            continue
        stem = _CONCURRENCY.sub("", name.rpartition(".")[0].removeprefix("agg_"))
        for row in rows:
            if "export_file" in row:
                groups.setdefault((name, ""), RowGroup({})).rows.append(row)
                continue
            add_traffic(row, {})
            own = row.pop("labels", {})
            key = stem, repr(own)
            if key not in groups:
                named = name_labels(folder, name) | _published_labels(folder, name, problems)
                labels = {"name": stem if "model_prefix" in named else title, "path": folder, "group": title}
                labels["point"] = f"{stem}#{len(groups)}" if len(rows) > 1 else stem
                groups[key] = RowGroup(labels | {"zip_index": 0} | named | own | job)
            groups[key].rows.append(row)
    for group in groups.values():
        if group.labels:  # an export's answers are marked already
            mark_answer(group.rows)
    return list(groups.values())


def _published_labels(folder: str, name: str, problems: Problems) -> Row:
    """An InferenceX client file's agg_ record, where it lies beside it, names the image and the hardware."""
    if Path(path := f"{folder}/agg_{name}").exists():
        with problems.reading(path):
            return inferencex.read_labels(read_object(path))
    return {}
