"""Run directories, read into points with a row for every planned measurement."""

# ruff: noqa: PTH119, PTH208
import os
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.results.advice import advise
from srtslurm.results.files import BAD_FILE, ROLES, Point, Problems, Record, read_record, worker_labels
from srtslurm.results.foreign import ACCURACY, accuracy_labels, is_evaluated, join_accuracy, result_files
from srtslurm.results.formats import concurrency_in, read_results
from srtslurm.results.samples import Series, read_samples, step_labels, summarize
from srtslurm.runtime.layout import DISRUPTED, FORMAT, RunDir, final_status

UNFINISHED = ("pending", "queued", "running", "unknown")
_FACTS = (
    *("group", "zip_index", "name", "topology", "simulated", "profiled", "nodes", "gpus_per_node", "total_gpus"),
    *("backend", "frontend", "benchmark", "isl", "osl", "model", "image", "precision", "gpu_type", "spec_decoding"),
)
_ROLE_FACTS = ("tp", "pp", "ep", "dp", "dp_attention", "max_batch")


def point_names(run: str, problems: Problems) -> list[str]:
    with problems.reading(f"{run}/run.json"):
        manifest = read_record(f"{run}/run.json")
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{run}: written in format {manifest['format']} by srtslurm {manifest.get('version')}, "
                f"and this release reads up to format {FORMAT}; upgrade srtslurm"
            )
        return list(manifest["points"])
    return sorted(os.listdir(f"{run}/points"))


def read_points(run: str | None, folders: list[str], problems: Problems) -> list[Point]:
    """`folders` are names within the run, or whole paths for points that were copied out of theirs."""
    paths = [f"{run}/points/{name}" for name in folders] if run else folders
    states = [read_state(path, problems) for path in paths]
    if run and any(state["status"] != "ok" for state in states):
        _ask_scheduler(run, dict(zip(folders, states, strict=True)), problems)
    return [_read_point(path, state, problems) for path, state in zip(paths, states, strict=True)]


def read_state(folder: str, problems: Problems) -> Record:
    try:
        state = read_record(f"{folder}/state.json")
        return state | {"status": str(state["status"])}
    except FileNotFoundError:
        return {"status": "pending"}
    except BAD_FILE as error:
        return {"status": "unreadable", "failure": {"error": problems.add(f"{folder}/state.json", error)}}


def _ask_scheduler(run: str, states: dict[str, Record], problems: Problems) -> None:
    """A job that was killed outright never wrote down that it ended, and a resumed one may be queued again."""
    from srtslurm.jobs.status import point_statuses

    try:
        statuses = point_statuses(RunDir(Path(run)))
    except (UserError, *BAD_FILE) as error:
        if not problems:  # otherwise it tripped over a file that has been named already
            problems.append(f"{run}: its jobs could not be looked up, so statuses may be stale: {error}")
        return
    for name, state in states.items():
        if found := statuses.get(name):
            state |= {"status": found.status, "job_id": found.job_id, "failure": found.failure}


def _read_point(folder: str, state: Record, problems: Problems) -> Point:
    try:
        facts = read_record(f"{folder}/point.json")
        labels = _fact_labels(facts) | {"path": folder}
        point, planned = Point(labels, settings=dict(facts["settings"])), list(map(int, facts["concurrencies"]))
    except BAD_FILE as error:
        name, cause = os.path.basename(folder), problems.add(f"{folder}/point.json", error)
        labels = {"group": name, "zip_index": 0, "name": name, "path": folder, "point_status": "unreadable"}
        return Point(labels | {"point_error": cause}, [{"status": "unreadable", "error": cause, "concurrency": None}])
    point.rows = _read_logs(folder, labels, problems)
    try:
        labels |= _state_labels(state)
        _mark_disrupted(point.rows, state.get("disruptions") or [])
    except BAD_FILE as error:
        labels |= {"point_status": "unreadable", "point_error": problems.add(f"{folder}/state.json", error)}
    _add_engine_figures(point, problems)
    _add_planned_rows(point, planned)
    return point


def _fact_labels(facts: Record) -> Record:
    labels = {key: facts[key] for key in _FACTS}
    for role in ROLES:
        shape = facts[role]
        labels |= worker_labels(role, shape["workers"], shape["gpus_per_worker"])
        if shape["workers"]:
            labels |= {f"{role}_{key}": shape[key] for key in _ROLE_FACTS}
    return labels


def _state_labels(state: Record) -> Record:
    labels = step_labels(state.get("steps") or {}) | {"point_status": state["status"], "job_id": state.get("job_id")}
    if failure := state.get("failure"):
        where = " on ".join(filter(None, (failure.get("step"), failure.get("node"))))
        labels["point_error"] = ": ".join(filter(None, (where, failure.get("error"))))
        labels["fix"] = failure.get("fix") or None
    if state["status"] in UNFINISHED:
        labels["accuracy_error"] = None  # a report says that it did not finish, until it has
    if mismatches := (state.get("provenance") or {}).get("mismatches"):
        labels["mismatches"] = "; ".join(mismatches)
    if state.get("packed_with"):
        labels["packed"] = True
    return labels


def _read_logs(point: str, labels: Record, problems: Problems) -> list[Record]:
    rows: list[Record] = []
    for folder, _, names in os.walk(f"{point}/logs"):
        if ACCURACY in names:
            join_accuracy(labels, accuracy_labels(folder, problems))
        for name in result_files(folder, names, logs=True):
            path = f"{folder}/{name}"
            try:
                rows += read_results(path)
            except BAD_FILE as error:
                cause = problems.add(path, error)
                rows.append({"status": "unreadable", "error": cause, "concurrency": concurrency_in(path)})
    for row in rows:
        row.pop("labels", None)
        row["sent_isl"], row["sent_osl"] = row.pop("isl", None), row.pop("osl", None)
    return rows


def _mark_disrupted(rows: list[Record], disruptions: list[Record]) -> None:
    for entry in disruptions:
        for row in rows:
            if final_status({"status": row["status"], "max_concurrency": row["concurrency"]}, [entry]) == DISRUPTED:
                row |= {"status": DISRUPTED, "error": row.get("error") or f"{entry['step']}: {entry['event']}"}


def _add_engine_figures(point: Point, problems: Problems) -> None:
    if point.rows and (samples := read_samples(point.labels["path"], problems)):
        series = Series(samples)
        for row in point.rows:
            with problems.reading(row.get("result_file")):
                row |= summarize(series.during(row), point.labels)
                row |= advise(row, point.labels)


def _add_planned_rows(point: Point, planned: list[int]) -> None:
    status, error = point.labels["point_status"], point.labels.get("point_error")
    if status == "ok" and planned and not is_evaluated(point.labels):
        status, error = "missing", "the point ended well, but this measurement's file is not there"
    measured = {row["concurrency"] for row in point.rows}
    unlabelled = [row for row in point.rows if row["concurrency"] is None]
    if len(planned) == len(unlabelled) == 1 and len(point.rows) == 1:  # a client that does not record its concurrency
        unlabelled[0]["concurrency"] = planned[0]
        return
    point.rows += [{"concurrency": each, "status": status, "error": error} for each in planned if each not in measured]
    # A search plans no concurrencies. Until it has an answer, one row stands for the probes that it has yet to make.
    if not planned and (not point.rows or (status != "ok" and all(row["status"] == "ok" for row in point.rows))):
        point.rows.append({"concurrency": None, "status": status, "error": error})
