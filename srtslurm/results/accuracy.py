"""A point's accuracy reports, as labels for its rows."""

from srtslurm.results.files import BAD_FILE, Problems, Record, read_record

ACCURACY = "accuracy_report.json"


def accuracy_labels(folders: list[str], problems: Problems) -> Record:
    """A score for each task, and the first error. The earliest evaluation gives the headline, before any `verify`."""
    labels: Record = {}
    reports = sorted((_read(f"{folder}/{ACCURACY}", problems) for folder in sorted(folders)), key=lambda each: each[0])
    for _, report in reversed(reports):
        labels |= report | {"accuracy_error": report["accuracy_error"] or labels.get("accuracy_error")}
    return labels


def _read(path: str, problems: Problems) -> tuple[tuple[bool, bool, str], Record]:
    """A report's rank, and its labels."""
    try:
        report = read_record(path)
        labels = {f"accuracy_{key}": report[key] for key in ("task", "metric", "score")}
        labels["accuracy_error"] = report.get("error") or (
            None if report["status"] == "COMPLETED" else report["status"]
        )
        for task, result in (report.get("tasks") or {}).items():
            scores = {name: value for name, value in result["metrics"].items() if "stderr" not in name}
            labels[f"accuracy.{task}"] = scores.get(report["metric"], next(iter(scores.values()), None))
    except BAD_FILE as error:
        return (True, True, ""), {"accuracy_error": problems.add(path, error)}
    labels["accuracy_provider"] = provider = report.get("provider")
    return (provider == "verify", report["score"] is None, str(report.get("created_at"))), labels
