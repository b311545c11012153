"""The page's section on a search by `srtslurm tune`: its winners, its trials, and what it ruled out."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from srtslurm.report import words
from srtslurm.report.points import Points
from srtslurm.results.files import Row
from srtslurm.results.load import records
from srtslurm.results.tuning import TrialResult, TuningRun, is_tuning_run, read_tuning_run
from srtslurm.text import counted
from srtslurm.tuning.records import Trial

_WINNER_FIGURES = ("total_gpus", "concurrency", "interactivity", "median_ttft_ms", "tput_per_gpu")


@dataclass(frozen=True)
class TrialLine:
    point: int
    purpose: str
    deployment: str
    target: float | None
    predicted: float | None  # tokens a second per GPU
    measured: float | None
    gpu_hours: float
    error: str | None


@dataclass(frozen=True)
class SearchSection:
    run: str
    workload: str
    simulated: bool
    summary: str
    winners: list[Row]
    trials: list[TrialLine]
    spending: dict[str, str]  # by purpose
    dropped: dict[str, str]  # each shape, to the reason


def search_sections(points: Points) -> list[SearchSection]:
    """A section for each tuning run. The whole run is read, since a filtered frame does not tell what it spent."""
    ours = points.first_rows.dropna(subset="point_status").drop_duplicates("run")
    folders = {row["run"]: Path(row["path"]).parent.parent for row in records(ours[["run", "path"]])}
    return [_section(name, read_tuning_run(path), points) for name, path in folders.items() if is_tuning_run(path)]


def _section(name: str, run: TuningRun, points: Points) -> SearchSection:
    trials = []
    for result in run.trials:
        point = points.find(result.rows[0] | {"run": name}) if result.rows else None
        if point is not None:
            trials.append(_trial_line(result, point))
    winners = []
    for winner in run.winners():
        point = points.find(winner.row | {"run": name})
        if point is not None:
            labels = {"point": point, "target": winner.target, "deployment": _deployment(winner.trial)}
            winners.append(labels | {key: winner.row[key] for key in _WINNER_FIGURES})
    first = next(result.rows[0] for result in run.trials if result.rows)
    return SearchSection(
        run=points.run_titles[name],
        workload=words.workload_title(first),
        simulated=first["simulated"],
        summary=_summary(run),
        winners=winners,
        trials=trials,
        spending=_spending(run),
        dropped={f"{shape.role} {shape.name}": shape.reason for shape in run.dropped_shapes()},
    )


def _summary(run: TuningRun) -> str:
    sentences = [f"The median TTFT had to be within {words.count(round(run.goal.space.max_median_ttft_ms))} ms."]
    unanswered = [f"{target:g}" for target in run.forecast.targets if not run.winner(target)]
    if unanswered:
        sentences.append(f"There is no answer for {', '.join(unanswered)} tokens a second per user.")
    if not run.is_between_rounds or run.wants_more:
        sentences.append("The search has not run to its end.")
    return " ".join(sentences)


def _spending(run: TuningRun) -> dict[str, str]:
    by_purpose = defaultdict(list)
    for result in run.trials:
        by_purpose[_purpose(result.trial)].append(result.gpu_hours)
    spending = {
        purpose: f"{words.figure(sum(hours))} GPU-hours in {counted(len(hours), 'job')}"
        for purpose, hours in by_purpose.items()
    }
    return spending | {"in all": f"{words.figure(run.gpu_hours)} of {run.goal.budget.gpu_hours:g} GPU-hours"}


def _trial_line(result: TrialResult, point: int) -> TrialLine:
    trial = result.trial
    measured = None
    predicted = None
    if trial.interactivity and result.measured:
        row = result.measured[0]
        measured = row["tput_per_gpu"]
        if measured and result.planned.predicted_requests_per_s:
            predicted = measured * result.planned.predicted_requests_per_s / row["request_throughput"]
    return TrialLine(
        point=point,
        purpose=_purpose(trial),
        deployment=_deployment(trial),
        target=trial.interactivity,
        predicted=predicted,
        measured=measured,
        gpu_hours=result.gpu_hours,
        error=result.error or None,
    )


def _purpose(trial: Trial) -> str:
    if trial.decode is None:
        return "prefill alone"
    if trial.prefill is None:
        return "decode alone"
    return "searches" if trial.interactivity else "short checks"


def _deployment(trial: Trial) -> str:
    roles = {"prefill": (trial.prefill_workers, trial.prefill), "decode": (trial.decode_workers, trial.decode)}
    return ", ".join(f"{workers} x {shape} {role}" for role, (workers, shape) in roles.items() if shape)
