"""`tune` against an exhaustive sweep, on Slurm, with Dynamo's frontend and mocker workers timed by a table."""

import csv
import os

import numpy as np
import pytest
import yaml

import srtslurm
from srtslurm.results.tuning import read_tuning_run
from tests.tuning.test_tune import wait_for

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

ISL = 256
OSL = 24
PREFILL_SCALE = 1 / 12  # the table's prompts and answers are far longer
MAX_GPUS = 12
TARGET = 42
TTFT_MS = 400
SHAPES = {"prefill": {"dep2": 2, "tep4": 4}, "decode": {"tp4": 4, "tep4": 4, "tp8": 8}}


def write_timings(table, role, shape, path):
    """The mocker's profile of one shape. The other role's work is left to cost next to nothing."""
    rows = [row for row in table if (row["role"], row["shape"], row["isl"], row["fits"]) == (role, shape, "8192", "1")]
    batches = [int(row["batch_per_worker"]) for row in rows]
    times_ms = [float(row["ttft_ms"] or row["tpot_ms"]) for row in rows]
    prompt_tokens = np.linspace(0, 64 * ISL, 129)
    kv_tokens = np.linspace(0, 256 * ISL, 513)
    contexts = np.linspace(ISL / 2, 2 * ISL, 25)
    prefill_ms = np.full(len(prompt_tokens), 0.1)
    decode_ms = np.full((len(kv_tokens), len(contexts)), 0.1)
    if role == "prefill":
        prompts = prompt_tokens / ISL
        beyond = np.maximum(prompts / batches[-1], 1)
        prefill_ms = PREFILL_SCALE * np.interp(prompts, batches, times_ms) * beyond
    else:
        decode_ms = np.interp(kv_tokens[:, np.newaxis] / contexts, batches, times_ms)
    decode = {"decode_active_kv_tokens": kv_tokens, "decode_context_length": contexts, "decode_itl": decode_ms}
    np.savez(path, prefill_isl=prompt_tokens, prefill_ttft_ms=prefill_ms, **decode)


def test_tune_nearly_matches_an_exhaustive_sweep_for_a_third_of_its_cost(cli, slurm, tool, shared, tmp_path):
    """With -s, it prints the figures that docs/tuning.md gives."""
    with (shared / "corpus/timing-tables/glm5-nvfp4_gb300_trtllm.csv").open() as file:
        table = list(csv.DictReader(file))
    shapes = {role: {} for role in SHAPES}
    for role, sizes in SHAPES.items():
        for name, gpus in sizes.items():
            write_timings(table, role, name, path := tmp_path / f"{role}-{name}.npz")
            shapes[role][name] = {"gpus": gpus, "args": {"planner-profile-data": str(path)}}
    load = {"type": "sa-bench", "isl": ISL, "osl": OSL, "num_prompts_mult": 6, "num_warmup_mult": 1}
    base = {
        "name": "mock",
        "model": {"path": str(tool("tokenizer"))},
        "engine": {"type": "mocker", "speedup_ratio": 1, "block_size": 16, "max_num_seqs": 64},
        "slurm": {"time_limit": "0:06:00"},
        "benchmark": load,
    }
    goal = {"max_gpus": MAX_GPUS, "interactivity": TARGET, "max_median_ttft_ms": TTFT_MS, "budget_gpu_hours": 20}
    (tmp_path / "tune.yaml").write_text(yaml.safe_dump({"schema": 2, **base, "tune": goal | shapes}))
    sweep = {"schema": 2, "base": base}
    # With more streams than its batch cap, a prefill mocker refuses handoffs, and that would fail the point.
    limits = {"slo": {"interactivity": TARGET, "median_ttft_ms": TTFT_MS}, "max_concurrency": 64}
    for prefill, prefill_gpus in SHAPES["prefill"].items():
        for decode, decode_gpus in SHAPES["decode"].items():
            counts = [(p, d) for p in range(1, 9) for d in (1, 2) if p * prefill_gpus + d * decode_gpus <= MAX_GPUS]
            sweep[f"zip_override_{prefill}_{decode}"] = {
                "topology": [f"{p}p{d}d" for p, d in counts],
                "roles": {"prefill": shapes["prefill"][prefill], "decode": shapes["decode"][decode]},
                "benchmark": limits | {"start_concurrency": [20 * d for _, d in counts]},
            }
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    cluster = {"container_runtime": "none", "network_interface": "eth0", "max_queued_jobs": 3}
    (tmp_path / "srtslurm.yaml").write_text(yaml.safe_dump(cluster))
    folders = os.pathsep.join([str(tool("dynamo") / "bin"), os.environ["PATH"], "/usr/sbin"])
    env = {"PATH": folders, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}

    run = tmp_path / "tuned"
    command = ["tune", "tune.yaml", "--wait", "--output", run]
    kills = 0
    while True:
        with cli.start(*command, env=env) as process:
            this_round = f"points/r{kills + 1}_*/state.json"
            wait_for(lambda p=process, state=this_round: p.poll() is not None or list(run.glob(state)), 600)
            if process.poll() is not None:
                assert process.returncode == 0, process.stderr.read()
                break
            process.kill()
        kills += 1
        command = ["wait", run]
    tuned = read_tuning_run(run)
    (winner,) = tuned.winners()
    print(f"\n{kills} rounds, {len(tuned.trials)} jobs, {3600 * tuned.gpu_hours:.0f} GPU-s: {winner.trial}", flush=True)
    assert kills == tuned.trials[-1].round >= 2

    cli("submit", "sweep.yaml", "--wait", "--output", "swept", env=env, timeout=1200, status=None)
    frame = srtslurm.load_results(tmp_path / "swept")
    assert (frame["point_status"] == "ok").all()
    answers = frame[frame["answer"]]
    swept_gpu_hours = srtslurm.load_costs(frame)["gpu_hours"].sum()
    print(
        answers[["topology", "tput_per_gpu"]],
        f"\n{3600 * swept_gpu_hours:.0f} GPU-s; tuned",
        winner.row["tput_per_gpu"],
    )
    assert winner.row["tput_per_gpu"] >= 0.93 * answers["tput_per_gpu"].max()
    assert tuned.gpu_hours <= swept_gpu_hours / 3
