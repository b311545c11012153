"""A point's accuracy reports, as labels for its rows."""

from dataclasses import dataclass

from srtslurm.results.files import BAD_FILE, JsonObject, Problems, Row, read_object


@dataclass(frozen=True)
class _Report:
    labels: Row
    is_check: bool = True  # it is from `verify`, or unreadable, so any evaluation comes before it
    created: str = ""

    def rank(self) -> tuple[bool, bool, str]:
        return self.is_check, self.labels.get("accuracy_score") is None, self.created


def accuracy_labels(paths: list[str], problems: Problems) -> Row:
    """A score for each task, and the first error. The earliest evaluation gives the headline, before any `verify`."""
    reports = sorted((_read(path, problems) for path in sorted(paths)), key=_Report.rank)
    labels: Row = {}
    for report in reversed(reports):
        error = report.labels["accuracy_error"] or labels.get("accuracy_error")
        labels |= report.labels
        labels["accuracy_error"] = error
    return labels


def _read(path: str, problems: Problems) -> _Report:
    try:
        report = read_object(path)
        return _Report(_labels(report), report.get("provider") == "verify", str(report.get("created_at")))
    except BAD_FILE as error:
        return _Report({"accuracy_error": problems.add(path, error)})


def _labels(report: JsonObject) -> Row:
    labels = {f"accuracy_{key}": report[key] for key in ("task", "metric", "score")}
    labels["accuracy_provider"] = report.get("provider")
    labels["accuracy_error"] = report.get("error") or None
    if report["status"] != "COMPLETED" and not labels["accuracy_error"]:
        labels["accuracy_error"] = report["status"]
    for task, result in (report.get("tasks") or {}).items():
        scores = {name: value for name, value in result["metrics"].items() if "stderr" not in name}
        first = next(iter(scores.values()), None)
        labels[f"accuracy.{task}"] = scores.get(report["metric"], first)
    return labels
