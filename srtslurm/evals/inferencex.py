"""Runs the evaluation of an InferenceX checkout, with its own tasks, settings and metadata."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.evals import accuracy, common, report
from srtslurm.evals.spec import WorkspaceEvaluation

_LIBRARY = "benchmarks/benchmark_lib.sh"
# The library leaves its results and its meta_env.json in the current folder.
_SCRIPT = """
cd "$1" && source "$2" || exit
run_eval --framework lm-eval --port "$3"
status=$?
append_lm_eval_summary
exit $status
"""


def prepare(spec: WorkspaceEvaluation) -> None:
    library = Path(spec.workspace, _LIBRARY)
    if not spec.command and not library.exists():
        fix = "export INFMAX_WORKSPACE, the folder of an InferenceX checkout; a newer one needs post_eval.command too"
        raise UserError(f"{library} is not there; {fix}")


def evaluate(spec: WorkspaceEvaluation) -> report.Score:
    if spec.command:
        _run_command(spec)
    else:
        _execute(["bash", "-c", _SCRIPT, "bash", spec.to.output, f"{spec.workspace}/{_LIBRARY}", spec.port])
    files = sorted(Path(spec.to.output).glob("results*.json"))
    if not files:
        raise UserError("InferenceX's evaluation left no results; see this step's log")
    return accuracy.score_of(files, Path(spec.to.output), (), None, spec.min_score)


def _run_command(spec: WorkspaceEvaluation) -> None:
    """Copy the files that the command writes to our own folder. Those of earlier runs must not count."""
    earlier = _staged_files(spec)
    _execute(list(spec.command))
    for path, written_ns in _staged_files(spec).items():
        if earlier.get(path) != written_ns:
            shutil.copyfile(path, Path(spec.to.output, path.name))


def _staged_files(spec: WorkspaceEvaluation) -> dict[Path, int]:
    """When each was written. InferenceX's scripts use the logs for several nodes, and the checkout for one."""
    files = {}
    for folder in (spec.to.export, spec.workspace):
        for pattern in report.LM_EVAL_FILES:
            files.update({path: path.stat().st_mtime_ns for path in Path(folder).glob(pattern)})
    return files


def _execute(argv: list[str]) -> None:
    common.execute(argv, "run InferenceX's evaluation", "see this step's log")


if __name__ == "__main__":
    sys.exit(report.main(WorkspaceEvaluation, "lm-eval", prepare, evaluate))
