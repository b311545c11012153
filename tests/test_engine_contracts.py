"""Behaviour of TensorRT-LLM and Nsight Systems that our commands and patterns have to fit."""

import os
import re
import subprocess

import pytest

from srtslurm.rundir import tokens
from tests.planning.recipes import Planner, flag

# Like `nsys profile --kill=none --duration=N`, it names its report and leaves while the program runs on.
NSYS = """\
#!/bin/bash
[ "$1" = profile ] || exit 1
until [[ $1 == --output=* ]]; do shift; done
[[ ${1#*=} =~ (.*)%q\\{(.*)\\} ]] && touch "${BASH_REMATCH[1]}${!BASH_REMATCH[2]}.nsys-rep"
shift
"$@" &
"""
TIMED = {"type": "nsys-time", "delay_secs": 1, "duration_secs": 1}


@pytest.fixture
def plan(tmp_path):
    return Planner(tmp_path)


@pytest.fixture
def run_rank(tmp_path):
    """Runs a TensorRT-LLM worker's planned command with `script` in place of the engine, and gives its folder."""

    def run(step, script, **env):
        for name, text in {"nsys": NSYS, "trtllm-llmapi-launch": f"#!/bin/sh\n{script}\n"}.items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        env |= {name: value.replace(tokens.LOGS, str(tmp_path)) for name, value in step.env.items()}
        argv = [word.replace(tokens.LOGS, str(tmp_path)) for word in step.argv]
        subprocess.run(
            argv,
            env=env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            check=True,
        )
        return tmp_path / "profiles/decode"

    return run


def test_a_worker_outlives_its_timed_recording(plan, run_rank, tmp_path):
    run_rank(plan.steps(engine="trtllm", profiling=TIMED)["decode-0"], "sleep 0.3; touch served")
    assert (tmp_path / "served").exists()


@pytest.mark.parametrize("variable", ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK"])
@pytest.mark.parametrize("profiling", [TIMED, {"type": "torch", "decode": {"stop_step": 5}}], ids=["nsys", "torch"])
def test_each_rank_of_each_worker_has_its_own_trace(plan, run_rank, profiling, variable):
    steps = plan.steps(engine="trtllm", profiling=profiling)
    script = 'test -z "$TLLM_TORCH_PROFILE_TRACE" || touch "$TLLM_TORCH_PROFILE_TRACE"'
    (folder,) = {run_rank(steps[f"decode-{worker}"], script, **{variable: rank}) for worker in "01" for rank in "01"}
    assert sorted(path.stem for path in folder.iterdir()) == [f"worker{w}-0-{r}" for w in "01" for r in "01"]


def test_the_disaggregation_server_gets_its_file_as_every_release_spells_it(plan):
    steps = plan.steps(engine="trtllm", frontend={"type": "trtllm_serve"})
    (server,) = (step for step in steps.values() if "disaggregated" in step.argv)
    assert flag(server, "-c").endswith("trtllm_serve.yaml")


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: LLM got invalid argument: max_batch",
        "  Extra inputs are not permitted [type=extra_forbidden, input_value=8, input_type=int]",
    ],
    ids=["top level", "within a section"],
)
def test_an_unknown_trtllm_key_is_explained(plan, line):
    fatal = plan.steps(engine="trtllm")["decode-0"].fatal
    assert any("does not know a key" in fix for pattern, fix in fatal.items() if re.search(pattern, line))
