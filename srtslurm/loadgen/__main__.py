"""A job's benchmark step: `python -m srtslurm.loadgen SPEC.json`, where the file holds a spec.Load."""

import importlib
import sys
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.loadgen import own_process
from srtslurm.loadgen.spec import Load
from srtslurm.rundir import control
from srtslurm.rundir.files import read_json
from srtslurm.rundir.state import Phase


def run(load: Load) -> int:
    from srtslurm.loadgen import output, search
    from srtslurm.loadgen.session import Observer, Session

    class StepLog(Observer):
        def phase(self, name: str, concurrency: int) -> None:
            control.send(control.PhaseChange(Phase(name), concurrency))

        def result(self, result: dict[str, Any]) -> None:
            print(("" if result["status"] == "ok" else "error: ") + output.describe(result), flush=True)
            concurrency = result["max_concurrency"]
            control.send(
                control.Measured(
                    concurrency,
                    result["status"],
                    results=(str(output.result_file(load, concurrency)),),
                    attachments=(str(output.requests_file(load, concurrency)),),
                    error=result["reason"] or "",
                    requests=result["completed"] + result["failed"],
                )
            )

    session = Session(load, StepLog(), control.assignment())
    if load.wait_for_go:
        importlib.import_module("pyarrow.parquet")  # while the model loads, and a broken install shows at once
        if not sys.stdin.readline():
            return 0
    results = session.run()
    if load.slo:
        print(search.conclusion(results, load.slo), flush=True)
    return int(any(result["status"] != "ok" for result in results.values()))


def main() -> int:
    if len(sys.argv) != 2:
        print("usage: python -m srtslurm.loadgen SPEC.json", file=sys.stderr)
        return 2
    own_process()
    try:
        return run(Load(**read_json(Path(sys.argv[1]))))
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
