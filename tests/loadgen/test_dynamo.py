"""Agreement with an independent client, on the real Dynamo frontend. Run as a script, this file takes the figures."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from perf import servers
from srtslurm.loadgen.session import Session
from srtslurm.loadgen.spec import Load

ISL, OSL, STREAMS, REQUESTS = 512, 32, 4, 24


def plain_request(url, number):
    """The standard library's client, parsing every event."""
    prompt = [1000 + number, *range(2000, 2000 + ISL - 1)]
    body = {"model": servers.MODEL, "prompt": prompt, "max_tokens": OSL, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    request = urllib.request.Request(url + "/v1/completions", data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.monotonic()
    with opener.open(request) as lines:
        events = [(time.monotonic(), json.loads(line[5:])) for line in lines if line.startswith(b"data: {")]
    times, tokens = [at for at, event in events if event["choices"]], events[-1][1]["usage"]["completion_tokens"]
    return (times[0] - start) * 1000, (times[-1] - times[0]) * 1000 / (tokens - 1), tokens


def plain_client(url, first):
    with ThreadPoolExecutor(STREAMS) as pool:
        numbers = range(first, first + REQUESTS)
        ttft, tpot, tokens = zip(*pool.map(plain_request, [url] * REQUESTS, numbers), strict=True)
    return {"ttft": statistics.median(ttft), "tpot": statistics.median(tpot), "tokens": sum(tokens)}


def take_figures():
    """Both clients run at once, so that they see the same server however busy the machine is."""
    figures = []
    settings = {"tokenizer": str(servers.TOKENIZER), "range_ratio": 1, "num_prompts": REQUESTS, "simulated": True}
    with servers.dynamo("--speedup-ratio", "0.2") as url, tempfile.TemporaryDirectory() as folder:
        for endpoint in ("/v1/completions", "/v1/chat/completions"):
            load = Load(url, servers.MODEL, folder, ISL, OSL, [STREAMS], endpoint=endpoint, num_warmup=0, **settings)
            session = Session(load)
            with ProcessPoolExecutor(1) as other:
                plain = other.submit(plain_client, url, len(figures) * REQUESTS)
                figures.append((session.run()[STREAMS], plain.result()))
    return figures


@pytest.mark.slurm
def test_figures_agree_with_another_client(tool):
    tool("dynamo"), tool("tokenizer")
    argv = [*servers.OWN_NETWORK, sys.executable, "-m", "tests.loadgen.test_dynamo"]
    figures = json.loads(subprocess.check_output(argv, cwd=Path(__file__).parents[2]))
    for result, plain in figures:
        assert result["status"] == "ok", result["reason"]
        assert result["total_output_tokens"] == plain["tokens"] == REQUESTS * OSL
        assert result["server_input_tokens"] == pytest.approx(REQUESTS * ISL, abs=REQUESTS)
        assert result["median_tpot_ms"] == pytest.approx(plain["tpot"], rel=0.1)
        assert result["median_ttft_ms"] == pytest.approx(plain["ttft"], rel=0.5, abs=60)


if __name__ == "__main__":
    print(json.dumps(take_figures()))
