"""Runs lm-eval against the endpoint. Prompts go as text, since SGLang's router refuses token ids."""

from __future__ import annotations

import json
import math
import pkgutil
import shutil
import statistics
import sys
import tempfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError, did_you_mean
from srtslurm.evals import common, report, tools
from srtslurm.evals.spec import Evaluation
from srtslurm.rundir.files import read_json

_HEADLINES = (  # in Magpie's order
    *("exact_match,strict-match", "exact_match,flexible-extract", "exact_match,extract_abcd"),
    *("acc_norm,none", "acc,none", "acc_norm", "acc", "pass@1,create_test", "pass@1,none", "pass@1"),
)
_TASK = """\
task: {name}
custom_dataset: !function questions.load
dataset_kwargs: {settings}
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: letter
process_results: !function questions.score
generation_kwargs: {{until: [], do_sample: false, temperature: 0}}
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


class _Blank(BaseHTTPRequestHandler):
    """Gives an empty answer on either route."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        logprobs: dict[str, Any] = {"token_logprobs": [], "top_logprobs": []}
        choice = {"index": 0, "text": "", "message": {"content": ""}, "logprobs": logprobs}
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_: Any) -> None:
        pass


def prepare(spec: Evaluation) -> None:
    """Rehearse with one question, so that a missing package, task, data set or metric shows before the model is up."""
    if spec.tasks.questions:
        folder = _task_folder(spec)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "questions.py").write_bytes(pkgutil.get_data("srtslurm.evals", "questions.py") or b"")
        settings = json.dumps(vars(spec.tasks.questions))
        (folder / "task.yaml").write_text(_TASK.format(name=spec.tasks.names[0], settings=settings))
    fix = (
        "check the tasks' names; those that score by log-probability need use_chat_template: false; "
        "without internet, give a copy of the data, or an HF_HOME that holds it"
    )
    with HTTPServer(("127.0.0.1", 0), _Blank) as server, tempfile.TemporaryDirectory(dir=spec.to.scratch) as output:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rehearsal = replace(
            spec,
            to=replace(spec.to, url=f"http://127.0.0.1:{server.server_port}"),
            tasks=replace(spec.tasks, options=(*spec.tasks.options, "--limit=1")),
            concurrency=1,
        )
        try:
            file = _lm_eval(rehearsal, Path(output), 0, fix, quiet=True)
        finally:
            server.shutdown()
        _headline(_tasks([file]), spec.tasks.names, spec.metric)


def evaluate(spec: Evaluation) -> report.Score:
    fix = "if the server refused a request, check max_tokens against its context length"
    files = []
    for number in range(spec.repeat):
        files.append(_lm_eval(spec, Path(spec.to.output, "lm_eval", str(number + 1)), number, fix))
    return score_of(files, Path(spec.to.output), spec.tasks.names, spec.metric, spec.min_score)


def score_of(
    files: list[Path], output: Path, names: tuple[str, ...], chosen_metric: str | None, min_score: float | None
) -> report.Score:
    """Average lm-eval's results, one file for each pass. The first of `names` that has a score is the headline."""
    tasks = _tasks(files)
    task, metric = _headline(tasks, names, chosen_metric)
    score = tasks[task]["metrics"][metric]
    print(f"{task}: {metric} is {score:.4f}, over {tasks[task]['samples']} questions and {len(files)} pass(es)")
    error = None
    if min_score is not None and score < min_score:
        error = f"{task} scored {score:.4f} ({metric}), below the min_score of {min_score:g}"
    return report.Score(
        task=task,
        metric=metric,
        score=score,
        samples=tasks[task]["samples"],
        source_result=str(files[-1].relative_to(output)),
        tasks=tasks,
        error=error,
        min_score=min_score,
        scores=[_tasks([file])[task]["metrics"][metric] for file in files],
    )


def _task_folder(spec: Evaluation) -> Path:
    """Where a task of ours is written. Two evaluations of one type may choose different questions."""
    return Path(spec.to.scratch, f"task-{Path(spec.to.output).name}")


def _lm_eval(spec: Evaluation, output: Path, number: int, fix: str, quiet: bool = False) -> Path:
    """Make one pass over the questions, and return its results file."""
    argv = list(tools.provide(spec.tool, spec.to.scratch).command)
    argv += ["--tasks", ",".join(spec.tasks.names)]
    argv += ["--model", "local-chat-completions" if spec.chat else "local-completions"]
    argv += ["--model_args", json.dumps(_model_arguments(spec, number))]
    argv += ["--gen_kwargs", json.dumps({"max_gen_toks": spec.max_tokens, **spec.sampling})]
    argv += ["--output_path", str(output), "--log_samples"]
    if spec.chat:
        argv.append("--apply_chat_template")
    if spec.tasks.questions:
        argv.append(f"--include_path={_task_folder(spec)}")
    common.execute([*argv, *spec.tasks.options], "run lm-eval", fix, quiet)
    files = sorted(output.rglob("results*.json"))
    if not files:
        raise UserError(f"lm-eval left no results; {fix}")
    return files[-1]


def _model_arguments(spec: Evaluation, number: int) -> dict[str, Any]:
    route = "/v1/chat/completions" if spec.chat else "/v1/completions"
    arguments = {
        "model": spec.to.model,
        "base_url": spec.to.url + route,
        "num_concurrent": spec.concurrency,
        "tokenized_requests": False,
        "tokenizer_backend": None,
        "max_length": spec.context or 10**7,  # by default it cuts prompts to 2048 tokens
        "timeout": 1800 + spec.max_tokens // 4,
        "seed": 1234 + number,
    }
    if spec.tokenizer:
        arguments.update(tokenizer_backend="huggingface", tokenizer=spec.tokenizer, trust_remote_code=True)
    return arguments


def _tasks(files: list[Path]) -> dict[str, Any]:
    """Each task's metrics, averaged over the passes."""
    passes = [read_json(file) for file in files]
    tasks = {}
    for task, first in passes[0]["results"].items():
        values = {name: [one["results"][task].get(name) for one in passes] for name in first if name != "sample_len"}
        metrics = {name: statistics.fmean(each) for name, each in values.items() if all(map(_is_number, each))}
        counts = passes[0].get("n-samples", {}).get(task, {})
        if metrics:
            samples = counts.get("effective", counts.get("original", first.get("sample_len")))
            tasks[task] = {"metrics": metrics, "samples": samples}
    return tasks


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def _headline(tasks: dict[str, Any], names: tuple[str, ...], chosen_metric: str | None) -> tuple[str, str]:
    if not tasks:
        raise UserError(f"lm-eval has no score for {', '.join(names) or 'its task'}; choose a task that has a metric")
    task = next(name for name in (*names, *tasks) if name in tasks)
    metrics = [name for name in tasks[task]["metrics"] if "_stderr" not in name]
    if chosen_metric and chosen_metric not in metrics:
        raise UserError(f"{task} has no metric {chosen_metric}; {did_you_mean(chosen_metric, metrics)}")
    return task, chosen_metric or next(name for name in (*_HEADLINES, *metrics) if name in metrics)


if __name__ == "__main__":
    sys.exit(report.main(Evaluation, "lm-eval", prepare, evaluate))
