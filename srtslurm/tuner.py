"""Carries a tuning run from one round to the next. Every call starts from the run's folder, and keeps nothing."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from srtslurm.convert.zip_sweep import to_yaml, zip_sweep
from srtslurm.errors import UserError
from srtslurm.jobs import bundle, control, fetch_plan, submission
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.jobs.launch import OnSubmit
from srtslurm.jobs.slurm import ENDINGS
from srtslurm.jobs.status import JobStatus, Tracker
from srtslurm.planning.checks.examine import examine
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.trials import TuningRecipe, read_tuning
from srtslurm.recipe import document, schema1
from srtslurm.recipe.edits import apply, get, merge
from srtslurm.recipe.expand import expand
from srtslurm.recipe.points import RawPoint
from srtslurm.results.tuning import (
    PlannedTrial,
    TrialResult,
    TuningDir,
    TuningGoal,
    TuningRun,
    Winner,
    encode_record,
    read_record,
    read_tuning_run,
)
from srtslurm.rundir.files import publish, publish_new
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.status import Status
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site
from srtslurm.sweep import Sweep
from srtslurm.tuning.budget import Booking, Budget, book_round
from srtslurm.tuning.forecast import Forecast

# How often a trial is submitted while its job ends in one of these ways. A shape can be why its supervisor vanishes,
# by taking the host's memory, but it is never why a job is preempted.
MOST_SUBMISSIONS = {Status.LOST: 2, Status.PREEMPTED: 5, Status.NODE_FAIL: 5}


@dataclass(frozen=True)
class FrozenRecipe:
    """All that later rounds are planned from, so that they match the first from any folder."""

    file: str
    data: dict[str, Any]
    cluster: dict[str, Any]
    cwd: str
    configs: str
    variables: dict[str, str]  # those that the recipe's or the cluster's paths may name


def start(sweep: Sweep, output: Path | None, options: BatchOptions, preflight: bool) -> submission.Frozen:
    """Write a run of the first round, which is what a recipe with a `tune` section plans. Nothing is submitted."""
    recipe = read_tuning(_only_recipe(sweep), sweep.site)
    planned = [_planned_trial(recipe, booking, Forecast(recipe.space, [])) for booking in recipe.first_round()]
    options = replace(options, limits_local_jobs=True)
    frozen = submission.create(sweep, _points(recipe, planned, 1), output, options, pack=False, preflight=preflight)
    folder = TuningDir(frozen.folder.path)
    publish(folder.recipe, encode_record(FrozenRecipe, _freeze(recipe)), 0o600)
    publish(folder.round(1), encode_record(list[PlannedTrial], planned))
    publish(folder.goal, encode_record(TuningGoal, TuningGoal(recipe.space, recipe.budget)))  # last: it marks the run
    return frozen


def advance(path: Path, on_submit: OnSubmit | None = None) -> bool:
    """Submit whatever comes next, and return whether there is anything to wait for. At the end, write the winners."""
    tracker = Tracker.open(path)
    jobs = tracker.poll(thorough=True)
    if not any(job.active or job.due for job in jobs.values()):
        if any(_was_cancelled(job) for job in jobs.values()):
            return False
        run = read_tuning_run(path)
        interrupted = [each for each in run.trials if _deserves_another_job(tracker, each)]
        if not _try_again(tracker, run, jobs, interrupted) and not _add_round(tracker, run, jobs):
            _write_winners(run)
            return False
    control.submit_due(Tracker.open(path), on_submit)
    return True


def resume(path: Path) -> list[str]:
    """Make due the jobs that were cancelled, as far as the budget allows. A shape that failed is not tried again."""
    tracker = Tracker.open(path)
    jobs = tracker.poll(thorough=True)
    run = read_tuning_run(path)
    again = _try_again(tracker, run, jobs, [each for each in run.trials if each.status is Status.CANCELLED])
    if not again and any(_was_cancelled(job) for job in jobs.values()):
        _write_winners(run)
        raise UserError(
            f"{path}: what is left of the budget does not cover a cancelled job's time limit; "
            "take the winners so far from winners.yaml, or tune anew"
        )
    return again + [name for name, job in jobs.items() if job.due]


def succeeded(path: Path) -> bool:
    """Whether the search has ended with an answer for every target."""
    run = read_tuning_run(path)
    return run.is_between_rounds and 0 < len(run.winners()) == len(run.forecast.targets)


def _only_recipe(sweep: Sweep) -> RawPoint:
    edits = list(schema1.in_either_schema(sweep.edits))
    points = [point for source in sweep.sources for point in expand(source.document, source.selector, edits)]
    file = sweep.sources[0].document.file
    if len(points) > 1:
        raise UserError(f"{file}: error: tune takes one recipe, and this has {len(points)}; select one as FILE:NAME")
    if "tune" not in points[0].data:
        raise UserError(f"{file}: error: the recipe has no `tune` section; add one, or use `srtslurm submit`")
    return points[0]


def _freeze(recipe: TuningRecipe) -> FrozenRecipe:
    site = recipe.site
    cluster = site.cluster.model_dump(mode="json", exclude_unset=True)
    text = repr((recipe.source.data, cluster))
    named = {name: value for name, value in site.environ.items() if f"${name}" in text or f"${{{name}}}" in text}
    named |= {name: site.environ[name] for name in ("HOME", "SRTCTL_SOURCE_DIR") if name in site.environ}
    return FrozenRecipe(recipe.source.document.file, recipe.source.data, cluster, site.cwd, site.configs, named)


def _thaw(tracker: Tracker) -> TuningRecipe:
    frozen = read_record(FrozenRecipe, TuningDir(tracker.folder.path).recipe)
    environ = dict(os.environ) | frozen.variables
    cluster = Cluster.model_validate(frozen.cluster)
    site = Site(cluster, frozen.cwd, frozen.configs, environ, tracker.manifest.simulate, tracker.local)
    source = document.from_python(frozen.data, frozen.file)
    return read_tuning(RawPoint(source, frozen.data, ""), site)


def _was_cancelled(job: JobStatus) -> bool:
    return not job.active and any(point.status is Status.CANCELLED for point in job.points.values())


def _budget(run: TuningRun, jobs: dict[str, JobStatus]) -> Budget:
    """The budget, less what has been spent and all that the jobs still alive could spend."""
    budget = run.goal.budget
    spent = 0.0
    for each in run.trials:
        job = jobs.get(_job_name(each))
        # A supervisor that vanished, or a damaged point, leaves no note of how long its nodes were held.
        unknown = job is None or job.active or job.due or each.status is Status.LOST
        spent += each.gpu_hours + (_most_gpu_hours(each.planned, budget) if unknown else 0)
    startup_s = max((each.startup_s for each in run.trials if each.startup_s is not None), default=None)
    return replace(budget, spent_gpu_hours=spent, startup_s=startup_s)


def _most_gpu_hours(planned: PlannedTrial, budget: Budget) -> float:
    return planned.held_gpus * (planned.time_limit_s + budget.overrun_s) / 3600


def _job_name(result: TrialResult) -> str:
    """Each trial is a job of its own, which is named after its point's folder."""
    return Path(result.rows[0]["path"]).name if result.rows else ""


def _deserves_another_job(tracker: Tracker, result: TrialResult) -> bool:
    if result.status not in MOST_SUBMISSIONS:
        return False
    ledger = tracker.ledger(_job_name(result))
    endings = [ledger.ending(ledger.submission(number)) for number in range(1, ledger.latest().number + 1)]
    uncancelled = [ending for ending in endings if ENDINGS.get(ending) is not Status.CANCELLED]
    return len(uncancelled) < MOST_SUBMISSIONS[result.status]


def _try_again(tracker: Tracker, run: TuningRun, jobs: dict[str, JobStatus], trials: list[TrialResult]) -> list[str]:
    """Make due the jobs of those of these trials that the budget still covers, and return their names."""
    budget = _budget(run, jobs)
    left = budget.gpu_hours - budget.spent_gpu_hours
    chosen = []
    for each in trials:
        job = jobs.get(_job_name(each))
        if job is None or job.active or job.due:
            continue
        if _most_gpu_hours(each.planned, budget) <= left:
            left -= _most_gpu_hours(each.planned, budget)
            chosen.append(_job_name(each))
    return control.resume(Tracker(tracker.run, chosen)) if chosen else []


def _add_round(tracker: Tracker, run: TuningRun, jobs: dict[str, JobStatus]) -> bool:
    """Add the next round's points to the run, unless the search is over. Another terminal may be doing the same."""
    if tracker.folder.batch(len(tracker.run.batches) + 1).exists():
        return True
    if run.is_between_rounds and not run.wants_more:
        return False
    recipe = _thaw(tracker)
    number = run.trials[-1].round
    last = [each for each in run.trials if each.round == number]
    if not any(each.rows for each in last) and not all(each.planned.refusal for each in last):
        planned = [each.planned for each in last]  # whoever chose them was stopped before adding them
    else:
        bookings = book_round(run.goal.space, run.outcomes, _budget(run, jobs), recipe.held_gpus)
        if not bookings:
            return False
        number += 1
        planned = [_planned_trial(recipe, booking, run.forecast) for booking in bookings]
        if not publish_new(run.folder.round(number), encode_record(list[PlannedTrial], planned)):
            return True
    if points := _points(recipe, planned, number):
        first = tracker.manifest
        options = BatchOptions(first.tags, limits_local_jobs=True, simulate=first.simulate, images=first.images)
        options = replace(options, saved_environment=first.saved_environment)
        if batch := bundle.append(tracker.run, points, recipe.site.cluster, options):
            fetch_plan.prepare(tracker.folder, batch, points, recipe.site.cluster)
    return True


def _planned_trial(recipe: TuningRecipe, booking: Booking, forecast: Forecast) -> PlannedTrial:
    trial = booking.trial
    verdict = examine(recipe.point(booking, 0, 0), recipe.site)
    errors = [problem.cause for problem in verdict.problems if problem.level in ("error", "unfit")]
    predicted = forecast.predict(trial) if trial.interactivity else None
    rate = predicted.requests_per_s if predicted else None
    return PlannedTrial(trial, booking.time_limit_s, recipe.held_gpus(trial), rate, "; ".join(errors))


def _points(recipe: TuningRecipe, trials: list[PlannedTrial], number: int) -> list[PlannedPoint]:
    points = []
    for index, planned in enumerate(trials):
        if planned.refusal:
            continue
        trial = planned.trial
        verdict = examine(recipe.point(Booking(trial, planned.time_limit_s), number, index), recipe.site)
        if verdict.valid is None:
            causes = "; ".join(problem.cause for problem in verdict.problems if problem.level == "error")
            raise UserError(f"{verdict.point.name} can no longer be planned: {causes}")
        point = verdict.valid.planned
        settings = {"prefill_shape": trial.prefill, "decode_shape": trial.decode, "target": trial.interactivity}
        name = f"r{number}_{index}_{point.facts.name.removeprefix(recipe.source.name + '_')}"
        facts = replace(point.facts, name=name, settings=settings)
        points.append(replace(point, facts=facts, plan=replace(point.plan, name=name)))
    return points


def _write_winners(run: TuningRun) -> None:
    winners = run.winners()
    if not winners:
        return
    source = read_record(FrozenRecipe, run.folder.recipe).data
    groups: dict[str, list[dict[str, Any]]] = {}
    comments = ["The best deployments that `srtslurm tune` found, each with the concurrency that it was measured at."]
    if winners[0].row["simulated"]:
        comments.append("They were chosen on simulated figures, which say nothing about real GPUs.")
    for winner in winners:
        name = f"{winner.trial.prefill}_{winner.trial.decode}"
        recipe = _winning_recipe(winner, source)
        if recipe not in groups.setdefault(name, []):
            groups[name].append(recipe)
        comments.append(f"{winner.target:g} tokens a second per user: {name}[{groups[name].index(recipe)}]")
    with contextlib.suppress(PermissionError):  # a colleague may wait for a run without the right to write to it
        publish(run.folder.winners, to_yaml(zip_sweep(groups), comments).encode())


def _winning_recipe(winner: Winner, source: dict[str, Any]) -> dict[str, Any]:
    """The recipe that was measured, with what only the search needed put back as the user wrote it."""
    recipe: dict[str, Any] = yaml.load(PointDir(Path(winner.row["path"])).recipe.read_bytes(), yaml.CSafeLoader)
    recipe = merge(recipe, {"benchmark": dict.fromkeys(("slo", "start_concurrency", "max_concurrency"))})
    own: list[document.Key] = [("name",), ("slurm", "time_limit"), ("sbatch_directives", "no-requeue")]
    own += [("benchmark", name) for name in ("num_prompts_mult", "num_warmup_mult")]
    for key in own:
        recipe = apply(recipe, key, get(source, key))
    recipe = apply(recipe, ("benchmark", "concurrencies"), winner.row["concurrency"])
    return {name: section for name, section in recipe.items() if section != {}}
