"""accuracy_report.json, with the fields that AMD's Magpie gives it, and the entry point of an evaluation."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.evals import common
from srtslurm.evals.common import S
from srtslurm.evals.spec import Spec
from srtslurm.rundir import control
from srtslurm.rundir.files import write_json
from srtslurm.rundir.measurement import ACCURACY_REPORT
from srtslurm.rundir.status import Status

LM_EVAL_FILES = ("results*.json", "sample*.jsonl", "meta_env.json")  # those that InferenceX collects


@dataclass(frozen=True)
class Score:
    """What an evaluation found."""

    task: str | None = None
    metric: str | None = None
    score: float | None = None
    samples: int | None = None
    source_result: str | None = None
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)  # each task's `metrics` and `samples`
    error: str | None = None  # why the point fails
    min_score: float | None = None
    scores: list[float] = field(default_factory=list)  # of each pass


def main(kind: type[S], provider: str, prepare: Callable[[S], None], evaluate: Callable[[S], Score]) -> int:
    """Run one stage of an evaluation, and leave a report however it ends."""

    def setup(spec: S) -> None:
        if spec.to.simulated:
            return
        _write(spec, provider, "ERROR", _UNFINISHED)
        try:
            prepare(spec)
        except (UserError, OSError) as error:
            _write(spec, provider, "ERROR", Score(error=str(error)))
            raise

    def run(spec: S) -> None:
        _write(spec, provider, "ERROR", _UNFINISHED)
        start_time = time.time()
        try:
            score = _simulate(spec) if spec.to.simulated else evaluate(spec)
        except (UserError, OSError) as error:
            _write(spec, provider, "ERROR", Score(error=str(error)))
            _announce(spec, Status.FAILED, str(error), start_time)
            raise
        _write(spec, provider, "COMPLETED", score)
        if score.error:
            print(score.error)
            _announce(spec, Status.CHECK_FAILED, score.error, start_time)
        else:
            _announce(spec, Status.OK, "", start_time)

    return common.main(kind, setup, run)


_UNFINISHED = Score(error="it did not finish")  # written beforehand, since a kill leaves no time to say so


def _simulate(spec: Spec) -> Score:
    common.chat(spec.to, "Hello there", max_tokens=4)
    print("simulated: the endpoint answers, and there is no model to score")
    return Score()


def _write(spec: Spec, provider: str, status: str, score: Score) -> None:
    report = {
        "schema_version": "1.0",
        "provider": provider,
        "status": status,
        **vars(score),
        "simulated": spec.to.simulated,
        "created_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }
    write_json(Path(spec.to.output, ACCURACY_REPORT), report)


def _announce(spec: Spec, status: Status, error: str, start_time: float) -> None:
    attachments = [spec.to.output]
    if spec.to.export:
        _export(Path(spec.to.output), Path(spec.to.export))
        attachments.append(spec.to.export)
    control.send(
        control.Measured(
            concurrency=None,
            status=status,
            results=(f"{spec.to.output}/{ACCURACY_REPORT}",),
            attachments=tuple(attachments),
            error=error,
            start_time=start_time,
            end_time=time.time(),
        )
    )


def _export(output: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for pattern in LM_EVAL_FILES:
        for path in output.rglob(pattern):
            shutil.copyfile(path, folder / path.name)
