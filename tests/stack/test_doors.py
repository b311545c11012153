"""What someone outside a job can do to it, with the real Dynamo frontend, etcd and NATS."""

import json
import socket
import threading
import time
from urllib.parse import urlsplit

import pytest
import yaml

from srtslurm import load_results, web
from srtslurm.errors import UserError
from srtslurm.runtime import etcd

pytestmark = pytest.mark.slurm

LOAD = {"type": "sa-bench", "isl": 64, "osl": 1, "num_prompts_mult": 2}
PAUSE = "touch $SRT_LOG_DIR/paused; until [ -e $SRT_LOG_DIR/go ]; do sleep 0.1; done"


def nats_answer(host, **login):
    with socket.create_connection((host, 4222), timeout=30) as connection, connection.makefile("rwb") as stream:
        stream.readline()
        stream.write(f"CONNECT {json.dumps({'verbose': False, **login})}\r\nPUB a 1\r\nx\r\nPING\r\n".encode())
        stream.flush()
        return stream.readline().decode()


def send_until(stop, url, model, answered):
    while not stop.is_set():
        try:
            web.request(f"{url}/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 1}, timeout_s=30)
        except UserError:
            return
        answered.release()


def test_another_user_cannot_write_to_etcd_or_nats_and_their_requests_are_noticed(
    submit_to_cluster, cli, tool, tmp_path
):
    model = str(tool("tokenizer"))
    recipe = {
        "schema": 2,
        "name": "mock",
        "model": {"path": model},
        "topology": "1p2d",
        "engine": {"type": "mocker", "speedup_ratio": 10},
        "dynamo": {"request_plane": "nats", "event_plane": "nats"},
        "health_check": {"max_attempts": 24},
        "benchmark": {**LOAD, "concurrencies": list(range(1, 21))},
        "evaluations": [{"type": "custom", "command": PAUSE}, {**LOAD, "concurrencies": [2], "num_prompts_mult": 40}],
    }
    (tmp_path / "mock.yaml").write_text(yaml.safe_dump(recipe))
    run = submit_to_cluster("mock.yaml", path=[tool("dynamo") / "bin"])
    point = run / "points/mock"
    deadline = time.monotonic() + 240
    while not (point / "logs/paused").exists():
        state = json.loads((point / "state.json").read_text()) if (point / "state.json").exists() else {}
        assert time.monotonic() < deadline and not state.get("failure"), state
        time.sleep(0.2)
    url = json.loads((point / "state.json").read_text())["url"]
    host = urlsplit(url).hostname

    with pytest.raises(etcd.EtcdError, match="user name is empty"):
        etcd.call(f"http://{host}:2379", "kv/put", {"key": "YQ==", "value": "Yg=="})
    assert "Authorization Violation" in nats_answer(host)
    assert "Authorization Violation" in nats_answer(host, **{"user": "user", "pass": "user"})  # Dynamo's default

    stop = threading.Event()
    answered = threading.Semaphore(0)
    stranger = threading.Thread(target=send_until, args=(stop, url, model, answered))
    stranger.start()
    try:
        assert answered.acquire(timeout=60)
        (point / "logs/go").touch()
        cli("wait", run, status=1)
    finally:
        stop.set()
        stranger.join()

    rows = load_results(run).query("benchmark == 'sa-bench'")
    assert rows.status.value_counts().to_dict() == {"ok": 20, "disrupted": 1}
    assert rows.query("status != 'ok'").completed.tolist() == [80]
