"""Timed and untimed streams agree behind real HTTP servers. Run as a script, this file prints one's figures."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from perf import servers
from srtslurm.loadgen.session import Session
from srtslurm.loadgen.spec import Load

STREAMS = 300


def take_figures(name):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if name == "uvicorn":
            url = stack.enter_context(servers.uvicorn())
        else:
            url = stack.enter_context(servers.dynamo("--speedup-ratio", "0.15", "--max-num-seqs", "512"))
        if name.startswith("nginx"):
            url = stack.enter_context(servers.nginx(url, buffering=name.partition("-")[2]))
        settings = {"range_ratio": 1, "num_prompts": STREAMS, "num_warmup": 0, "length_check": False, "simulated": True}
        result = Session(Load(url, servers.MODEL, folder, 16, 80, [STREAMS], **settings)).run()[STREAMS]
        tpot_ms = pd.read_parquet(next(Path(folder).glob("*.parquet"))).groupby("timed")["tpot_ms"]
        return result | {"untimed_tpot_ms": tpot_ms.mean().get(False), "timed_tpot_ms": tpot_ms.mean()[True]}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("uvicorn", marks=pytest.mark.slurm),
        pytest.param("nginx-off", marks=pytest.mark.slurm),
        pytest.param("dynamo", marks=pytest.mark.engines),
        pytest.param("nginx-on", marks=pytest.mark.engines),
    ],
)
def test_untimed_streams_agree_with_timed_ones(tool, name):
    """nginx stands before Dynamo's frontend, with its buffering off or on."""
    tool("dynamo"), tool("tokenizer"), tool("routers")
    argv = [*servers.OWN_NETWORK, sys.executable, "-m", "tests.loadgen.test_real_servers", name]
    result = json.loads(subprocess.check_output(argv, cwd=Path(__file__).parents[2]))
    assert (result["status"], result["timed_requests"], result["total_output_tokens"]) == ("ok", 64, 80 * STREAMS)
    chance_ms = 5 * result["std_tpot_ms"] * (1 / 64 + 1 / (STREAMS - 64)) ** 0.5
    assert result["untimed_tpot_ms"] == pytest.approx(result["timed_tpot_ms"], rel=0.005, abs=chance_ms)
    assert result["held_back_share"] < 0.05


if __name__ == "__main__":
    print(json.dumps(take_figures(sys.argv[1])))
