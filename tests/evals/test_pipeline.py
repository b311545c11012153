"""What InferenceX's pipeline asks for beside a benchmark: its evaluation, and power files."""

import csv
import json
import socket
import sys

import pytest
import yaml

import srtslurm
from srtslurm.benchmarks.pipeline import with_evaluation
from srtslurm.evals import power_log
from srtslurm.evals.spec import MeteredGpu
from tests.stack.conftest import write_recipe

RECIPE = {
    "schema": 2,
    "name": "one",
    "model": {"path": "/models/small", "container": "org/engine:v1.2"},
    "resources": {"gpus_per_node": 8},
    "topology": "1a",
    "roles": {"agg": {"gpus": 1}},
    "benchmark": {"type": "sa-bench", "isl": 64, "osl": 16, "concurrencies": [2, 8]},
}
# The two functions of a checkout's library that are called.
LIBRARY = """
run_eval() { echo '{"results": {"gsm8k": {"exact_match,strict-match": 0.75}}}' > results_1.json; echo "$*" > samples_1.jsonl; }
append_lm_eval_summary() { echo "{\\"conc\\": $EVAL_CONCURRENT_REQUESTS, \\"model\\": \\"$MODEL_NAME\\", \\"tp\\": $TP}" > meta_env.json; }
"""  # noqa: E501
EVAL_SCRIPT = """
mkdir -p "$2"
echo '{"results": {"gsm8k": {"exact_match,strict-match": 0.75}}}' > "$2/results_1.json"
echo "$1 $MODEL_NAME $EVAL_CONC $TP" > "$2/samples_1.jsonl"
"""
# Leaves an export as aiperf does, with local times that name no zone, for a second in which it sends nothing.
AIPERF = """
import json, os, pathlib, time
start = time.time_ns()
time.sleep(1.5)
folder = pathlib.Path(os.environ["SRT_LOG_DIR"], "aiperf")
folder.mkdir()
export = {"aiperf_version": "0.13", "request_count": {"avg": 1}, "output_token_throughput": {"avg": 10}}
export |= {"input_config": {"phases": [{"concurrency": 4}]}, "start_time": "2001-01-01T00:00:00"}
(folder / "profile_export_aiperf.json").write_text(json.dumps(export))
call = {"metadata": {"request_start_ns": start, "request_end_ns": time.time_ns()}}
(folder / "profile_export.jsonl").write_text(json.dumps(call))
"""
DCGM = """
import http.server, sys
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()
        for gpu in range(4):
            self.wfile.write(f'DCGM_FI_DEV_POWER_USAGE{{gpu="{gpu}",UUID="GPU-{gpu}"}} {100 + gpu}\\n'.encode())
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Page).serve_forever()
"""


def loads_of(environ):
    (point,) = srtslurm.plan(with_evaluation(RECIPE, environ))
    return [load.benchmark for load in point.facts.loads]


def test_the_variables_choose_between_the_benchmark_and_the_evaluation():
    assert loads_of({"RUN_EVAL": "false", "EVAL_ONLY": ""}) == ["sa-bench"]
    assert loads_of({"RUN_EVAL": "true"}) == ["sa-bench", "gsm8k"]
    assert loads_of({"RUN_EVAL": "true", "EVAL_ONLY": "True", "INFMAX_WORKSPACE": "/x"}) == ["inferencex-eval"]


@pytest.mark.slurm
def test_apply_runs_only_the_evaluation_if_told_to(cli, slurm, tmp_path):
    (tmp_path / "one.yaml").write_text(yaml.safe_dump(RECIPE | {"resources": {"gpus_per_node": 4}}))
    cli("apply", "-f", "one.yaml", "--simulate", env={"EVAL_ONLY": "true"})
    (point,) = {path.resolve().parent for path in tmp_path.glob("outputs/*/point.json")}
    cli("wait", point.parent.parent)
    assert (point / "logs/eval_results").is_dir() and (point / "logs/gsm8k/accuracy_report.json").exists()
    assert not list(point.glob("logs/sa-bench*"))


def test_a_checkouts_evaluation_leaves_eval_results_and_a_score(job, tmp_path):
    (tmp_path / "checkout/benchmarks").mkdir(parents=True)
    (tmp_path / "checkout/benchmarks/benchmark_lib.sh").write_text(LIBRARY)
    environ = {"EVAL_ONLY": "true", "INFMAX_WORKSPACE": "/x", "PREFILL_TP": "4", "MODEL_API_KEY": "hush"}
    section = with_evaluation(RECIPE, environ)["benchmark"]
    assert "MODEL_API_KEY" not in section["env"]
    mounts = (f"{tmp_path}/checkout:/infmax-workspace",)
    assert job.run(job.steps(section, mounts=mounts, env={"SRT_FRONTEND_PORT": "8123", **section["env"]}))[0] is None
    exported = job.point.logs / "eval_results"
    assert json.loads((exported / "meta_env.json").read_text()) == {"conc": 8, "model": "served", "tp": 4}
    assert (exported / "samples_1.jsonl").read_text() == "--framework lm-eval --port 8123\n"
    assert (exported / "results_1.json").exists() and job.report("inferencex-eval")["score"] == 0.75


def test_the_placeholders_of_an_evaluations_command_are_not_a_sweeps():
    command = ["bash", "eval.sh", "{endpoint}", "{infmax_workspace}"]
    evaluation = {"type": "inferencex-eval", "command": command}
    assert srtslurm.plan(RECIPE | {"post_eval": {"command": command}, "evaluations": [evaluation]})
    with pytest.raises(Exception, match="not a parameter of the sweep"):
        srtslurm.plan(RECIPE | {"environment": {"URL": "{endpoint}"}})


@pytest.mark.parametrize("staged_in", ["point/logs/eval_results", "checkout"])
def test_post_eval_gives_the_command_and_its_variables(job, tmp_path, staged_in):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    (checkout / "eval.sh").write_text(EVAL_SCRIPT)
    (checkout / "results_old.json").write_text('{"results": {"gsm8k": {"exact_match,strict-match": 0.25}}}')
    command = ["bash", "{infmax_workspace}/eval.sh", "{endpoint}", str(tmp_path / staged_in)]
    recipe = RECIPE | {"post_eval": {"command": command, "passthrough_env": ["TP", "UNSET"]}}
    adjusted = with_evaluation(recipe, {"EVAL_ONLY": "true", "INFMAX_WORKSPACE": "/x", "TP": "4", "OTHER": "1"})
    section = adjusted["benchmark"]
    assert "post_eval" not in adjusted and section["env"] == {"EVAL_ONLY": "true", "TP": "4"}
    env = {"SRT_FRONTEND_PORT": "8123", **section["env"]}
    assert job.run(job.steps(section, mounts=(f"{checkout}:/infmax-workspace",), env=env))[0] is None
    assert (job.point.logs / "eval_results/samples_1.jsonl").read_text() == f"{job.url} served 8 4\n"
    assert job.report("inferencex-eval")["score"] == 0.75


@pytest.mark.parametrize("kind", ["gsm8k", "verify", "inferencex-eval"])
def test_no_evaluation_runs_under_a_forced_acceptance_length(kind):
    roles = {"agg": {"gpus": 1, "args": {"speculative-algorithm": "EAGLE"}}}
    engine = {"type": "sglang", "acceptance_length": 2.5}
    with pytest.raises(Exception, match="without a forced acceptance length"):
        srtslurm.plan(RECIPE | {"roles": roles, "engine": engine, "evaluations": [kind]})


@pytest.mark.slow
def test_two_commands_run_in_turn_and_get_their_client_keys(tmp_path):
    first = {"type": "custom", "command": "echo $SRT_REQ_RATE > $SRT_LOG_DIR/seen", "req_rate": 5}
    second = {
        "type": "custom",
        "command": "echo $SRT_USE_CHAT_TEMPLATE >> $SRT_LOG_DIR/seen",
        "use_chat_template": True,
    }
    recipe = RECIPE | {"benchmark": first, "evaluations": [second]}
    run = srtslurm.submit(recipe, output=tmp_path / "run", local=True, simulate=True)
    assert run.wait() and (run.path / "points/one/logs/seen").read_text().split() == ["5", "true"]


@pytest.fixture
def metered(cli, tmp_path, unused_port):
    """Runs stand-in workers on two of four GPUs beside a stand-in for DCGM, and gives the point's logs."""

    def run(**sections):
        (tmp_path / "dcgm.py").write_text(DCGM)
        (tmp_path / "srtslurm.yaml").write_text("container_runtime: none")
        command = f"exec {sys.executable} {tmp_path}/dcgm.py {{port}}"
        exporter = {"container_image": "dcgm:1", "port": unused_port, "command": command}
        telemetry = {"enabled": True, "required": True, "collect_interval_ms": 100, "dcgm_exporter": exporter}
        roles = {"agg": {"gpus": 4, "args": {"tp-size": 2}}}
        write_recipe(tmp_path, roles, osl=200, frontend="sglang", telemetry=telemetry, **sections)
        cli("submit", "r.yaml", "--local", "--wait", "-o", "run")
        return tmp_path / "run/points/r/logs"

    return run


@pytest.fixture
def unused_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.slow
def test_the_power_files_cover_each_working_gpu_around_each_result(metered):
    logs = metered()
    manifest = json.loads((logs / "power/manifest.json").read_text())
    (window,) = (json.loads(path.read_text()) for path in (logs / "power/windows").iterdir())
    result = json.loads((logs / window["result_path"]).read_text())
    with (logs / "power/samples.csv").open() as file:
        samples = list(csv.DictReader(file))
    assert {(row["gpu_uuid"], row["power_w"]) for row in samples} == {("GPU-0", "100.0"), ("GPU-1", "101.0")}
    assert float(samples[0]["timestamp_unix"]) < result["start_time"] == window["benchmark_start_time_unix"]
    assert float(samples[-1]["timestamp_unix"]) > result["end_time"] == window["benchmark_end_time_unix"]
    job_log = next(logs.glob("sweep_*.log")).read_text()
    assert job_log.index("ready at") < job_log.index("measuring")
    assert manifest["publication_valid"] and manifest["sample_row_count"] == len(samples)
    assert manifest["producer_git_commit"] == f"srtslurm-{srtslurm.__version__}"


@pytest.mark.parametrize(("times", "gap"), [([0, 1, 2, 3], 1), ([0, 1, 9], 8), ([0, 1, 2], None), ([2, 3], None)])
def test_a_window_is_covered_only_between_two_samples(times, gap):
    history = power_log.GpuHistory(MeteredGpu("", "node", 0, "agg", 0, 0), ["GPU-0"], times)
    assert history.longest_gap(0.5, 2.5) == gap


@pytest.mark.slow
def test_aiperf_under_a_command_gets_power_figures(metered, tmp_path):
    (tmp_path / "aiperf.py").write_text(AIPERF)
    metered(benchmark={"type": "custom", "command": f"{sys.executable} {tmp_path}/aiperf.py"})
    row = srtslurm.load_results(tmp_path / "run").iloc[0]
    assert (row["status"], row["power_w"]) == ("ok", pytest.approx(201))
