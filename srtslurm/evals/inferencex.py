"""Runs the evaluation of an InferenceX checkout, with its own tasks, settings and metadata."""

from __future__ import annotations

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
    if not library.exists():
        raise UserError(f"{library} is not there; export INFMAX_WORKSPACE, the folder of an InferenceX checkout")


def evaluate(spec: WorkspaceEvaluation) -> report.Score:
    argv = ["bash", "-c", _SCRIPT, "bash", spec.to.output, f"{spec.workspace}/{_LIBRARY}", spec.port]
    common.execute(argv, "run InferenceX's evaluation", "see this step's log")
    files = sorted(Path(spec.to.output).glob("results*.json"))
    if not files:
        raise UserError("InferenceX's evaluation left no results; see this step's log")
    return accuracy.score_of(files, Path(spec.to.output), (), None, spec.min_score)


if __name__ == "__main__":
    sys.exit(report.main(WorkspaceEvaluation, "lm-eval", prepare, evaluate))
