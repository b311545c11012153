"""Run directories, read into points with a row for every planned measurement."""

import os
import re
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.evals.restore import WINDOW
from srtslurm.results.accuracy import ACCURACY, accuracy_labels
from srtslurm.results.advice import advise
from srtslurm.results.files import BAD_FILE, ROLES, Point, Problems, Record, read_record, worker_labels
from srtslurm.results.foreign import result_files
from srtslurm.results.formats import concurrency_in, name_labels, read_results
from srtslurm.results.samples import Series, step_labels, summarize
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.old import DISRUPTED, FORMAT, final_status

UNFINISHED = ("pending", "queued", "running", "unknown")
_FACTS = (
    *("group", "zip_index", "name", "topology", "simulated", "profiled", "nodes", "gpus_per_node", "total_gpus"),
    *("backend", "frontend", "benchmark", "isl", "osl", "model", "image", "precision", "gpu_type", "spec_decoding"),
)
_ROLE_FACTS = ("tp", "pp", "ep", "dp", "dp_attention", "max_batch")
_UNDESCRIBED = ("topology", "backend", "frontend", "image", "nodes", "total_gpus")  # of a server that was only named
_LOAD_FOLDER = re.compile(r"sa-bench|router|trace-replay|mooncake-router|sglang-bench")


def point_names(run: str, problems: Problems) -> list[str]:
    with problems.reading(f"{run}/run.json"):
        manifest = read_record(f"{run}/run.json")
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{run}: written in format {manifest['format']} by srtslurm {manifest.get('version')}, "
                f"and this release reads up to format {FORMAT}; upgrade srtslurm"
            )
        return list(manifest["points"])
    return sorted(path.name for path in Path(run, "points").iterdir())


def read_points(run: str | None, folders: list[str], problems: Problems) -> list[Point]:
    """`folders` are names within the run, or whole paths for points that were copied out of theirs."""
    paths = [f"{run}/points/{name}" for name in folders] if run else folders
    states = [read_state(path, problems) for path in paths]
    if run and any(state["status"] != "ok" for state in states):
        _ask_scheduler(run, dict(zip(folders, states, strict=True)), problems)
    return [load for path, state in zip(paths, states, strict=True) for load in _read_point(path, state, problems)]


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


def _read_point(folder: str, state: Record, problems: Problems) -> list[Point]:
    """The point under its benchmark, and then under each load among its evaluations."""
    try:
        facts = read_record(f"{folder}/point.json")
        labels, settings = _fact_labels(facts) | {"path": folder}, dict(facts["settings"])
        planned: dict[str, tuple[Record, list[tuple[int, float]]]] = {labels["benchmark"]: ({}, _planned(facts))}
        for each in facts.get("evaluations", ()):
            if _LOAD_FOLDER.fullmatch(kind := each["load"]["type"]):
                planned[kind] = _evaluation_labels(kind, each["load"]), _planned(each)
    except BAD_FILE as error:
        name, cause = Path(folder).name, problems.add(f"{folder}/point.json", error)
        labels = {"group": name, "zip_index": 0, "name": name, "path": folder, "point_status": "unreadable"}
        return [Point(labels | {"point_error": cause}, [{"status": "unreadable", "error": cause, "concurrency": None}])]
    rows, meters = _read_logs(folder, labels, problems), set()
    try:
        labels |= _state_labels(state)
        meters = {name for name in state.get("steps") or () if name.startswith("power-")}
        _mark_disrupted(rows, state.get("disruptions") or [])
    except BAD_FILE as error:
        labels |= {"point_status": "unreadable", "point_error": problems.add(f"{folder}/state.json", error)}
    _add_engine_figures(rows, labels, meters, problems)
    loads = {kind: Point(labels | own, settings=settings) for kind, (own, _) in planned.items()}
    for row in rows:
        place = row.pop("folder")
        kind = _load_type(place, labels["benchmark"], state)
        if kind not in loads:  # a user's command, whose results are all that describes it
            lengths = {"isl": row["sent_isl"], "osl": row["sent_osl"]} | name_labels(place, "")
            loads[kind] = Point(labels | _evaluation_labels(kind, row | lengths), settings=settings)
        loads[kind].rows.append(row)
    for kind, (_, measurements) in planned.items():
        _add_planned_rows(loads[kind], measurements)
    return list(loads.values())


def _load_type(folder: str, first: str, state: Record) -> str:
    """Each type writes under its own name, except that a user's command may write anywhere, even as sa-bench does."""
    steps, found = state.get("steps"), _LOAD_FOLDER.match(folder)
    ran = steps if isinstance(steps, dict) else {}
    commanded = first == "custom" or "custom" in ran
    if found and not (found[0] == "sa-bench" != first and commanded and "benchmark" not in ran):
        return found[0]
    return "custom" if commanded else first


def _fact_labels(facts: Record) -> Record:
    labels, load = {key: facts[key] for key in _FACTS}, facts["load"]
    labels["benchmark"] = str(labels["benchmark"])
    labels["dataset"] = _dataset(load)
    if prefix := load.get("env.MODEL_PREFIX") or facts["deployment"].get("environment.MODEL_PREFIX"):
        labels["model_prefix"] = prefix
    if server := facts["settings"].get("server"):
        labels |= {"external": True, "unverified": "unverified" in server}
    if not facts["total_gpus"]:
        return labels | dict.fromkeys(_UNDESCRIBED)
    for role in ROLES:
        shape = facts[role]
        labels |= worker_labels(role, shape["workers"], shape["gpus_per_worker"])
        if shape["workers"]:
            labels |= {f"{role}_{key}": shape[key] for key in _ROLE_FACTS}
    return labels


def _evaluation_labels(kind: str, load: Record) -> Record:
    return {"benchmark": kind, "evaluation": True, "isl": load["isl"], "osl": load["osl"], "dataset": _dataset(load)}


def _dataset(load: Record) -> str | None:
    return load.get("trace_file") or load.get("mooncake_workload") or load.get("dataset_path")


def _planned(facts: Record) -> list[tuple[int, float]]:
    """The concurrency and the shared prefix of each measurement."""
    ratios = facts["load"].get("prefix_ratios") or [facts["load"].get("prefix_ratio") or 0]
    return [(int(each), float(ratio)) for each in facts["concurrencies"] for ratio in dict.fromkeys(ratios)]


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
    """The measurements, each with its folder under logs/. Accuracy goes into the labels."""
    rows, reports, logs = [], [], f"{point}/logs"
    for folder, inner, names in os.walk(logs):
        inner.sort()
        if ACCURACY in names:
            reports.append(folder)
        window = {}
        if WINDOW in names:
            with problems.reading(path := f"{folder}/{WINDOW}"):
                window = read_record(path)
        for name in result_files(folder, names, logs=True):
            path = f"{folder}/{name}"
            try:
                found = read_results(path)
            except BAD_FILE as error:
                cause = problems.add(path, error)
                found = [{"status": "unreadable", "error": cause, "concurrency": concurrency_in(path)}]
            for row in found:
                row.pop("labels", None)
                row.update(window, sent_isl=row.pop("isl", None), sent_osl=row.pop("osl", None))
                row["folder"] = folder[len(logs) + 1 :]
            rows += found
    labels |= accuracy_labels(reports, problems)
    return rows


def _mark_disrupted(rows: list[Record], disruptions: list[Record]) -> None:
    for entry in disruptions:
        for row in rows:
            if final_status({"status": row["status"], "max_concurrency": row["concurrency"]}, [entry]) == DISRUPTED:
                row |= {"status": DISRUPTED, "error": row.get("error") or f"{entry['step']}: {entry['event']}"}


def _add_engine_figures(rows: list[Record], labels: Record, meters: set[str], problems: Problems) -> None:
    if rows and (series := Series(labels["path"], problems)).steps:
        for row in rows:
            with problems.reading(row.get("result_file")):
                row |= summarize(series.during(row), labels, meters)
                row |= advise(row, labels)


def _add_planned_rows(point: Point, planned: list[tuple[int, float]]) -> None:
    labels, rows, ratios = point.labels, point.rows, {ratio for _, ratio in planned}
    status, error = labels["point_status"], labels.get("point_error")
    only_scores = labels["benchmark"] == "custom" and not rows and labels.get("accuracy_score") is not None
    if status == "ok" and planned and not only_scores:
        status, error = "missing", "the point ended well, but this measurement's file is not there"
    if len(planned) == len(rows) == 1 and rows[0]["concurrency"] is None:  # a client that does not record it
        rows[0]["concurrency"] = planned[0][0]
    measured = [(row["concurrency"], row.get("prefix_ratio") if len(ratios) > 1 else None) for row in rows]
    for concurrency, ratio in planned:
        if (concurrency, ratio) not in measured and (concurrency, None) not in measured:
            rows.append({"concurrency": concurrency, "prefix_ratio": ratio, "status": status, "error": error})
    # A search plans no concurrencies. Until it has an answer, one row stands for the probes that it has yet to make.
    open_ended = labels["benchmark"] != "mooncake-router"  # it plans none either, but measures once
    if not planned and (not rows or (open_ended and status != "ok" and all(row["status"] == "ok" for row in rows))):
        rows.append({"concurrency": None, "status": status, "error": error})
