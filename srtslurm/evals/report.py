"""accuracy_report.json, with the fields that AMD's Magpie gives it. `report FOLDER...` fails if any holds an error."""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.evals import common
from srtslurm.evals.common import C
from srtslurm.evals.restore import DONE
from srtslurm.evals.spec import Client
from srtslurm.rundir.files import read_json, write_json

REPORT = "accuracy_report.json"


def main(kind: type[C], provider: str, prepare: Callable[[C], None], evaluate: Callable[[C], dict[str, Any]]) -> int:
    """Leaves a report however the evaluation ends. `evaluate` gives its fields, with an error if the model fails."""

    def attempt(spec: C, work: Callable[[C], Any]) -> Any:
        _write(spec, provider, status="ERROR", error="it did not finish")  # a kill leaves no time to say so
        try:
            return work(spec)
        except (UserError, OSError) as error:
            _write(spec, provider, status="ERROR", error=str(error))
            raise

    def setup(spec: C) -> None:
        if not (spec.simulated or Path(spec.output, DONE).exists()):
            attempt(spec, prepare)

    def run(spec: C) -> None:
        if not Path(spec.output, DONE).exists():
            _write(spec, provider, status="COMPLETED", **attempt(spec, _simulate if spec.simulated else evaluate))
            Path(spec.output, DONE).touch()
        if error := _error(Path(spec.output)):
            raise UserError(error)

    return common.main(kind, setup, run)


def _simulate(spec: Client) -> dict[str, Any]:
    common.chat(spec, "Hello there", max_tokens=4)
    print("simulated: the endpoint answers, and there is no model to score")
    return {}


def _write(spec: Client, provider: str, **fields: Any) -> None:
    empty = dict.fromkeys(("status", "task", "metric", "score", "samples", "source_result", "error"))
    report = {"schema_version": "1.0", "provider": provider, **empty, "tasks": {}, **fields}
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    write_json(Path(spec.output, REPORT), {**report, "simulated": spec.simulated, "created_at": now})


def _error(folder: Path) -> str | None:
    return read_json(folder / REPORT)["error"] if (folder / REPORT).exists() else "it left no report"


if __name__ == "__main__":
    errors = [f"{folder.name}: {error}" for folder in map(Path, sys.argv[1:]) if (error := _error(folder))]
    sys.exit(f"error: {' | '.join(errors)}" if errors else 0)
