"""A standing server, benchmarked twice, refused once, and stopped."""

import json
import os
import socket
from urllib.parse import urlsplit

import pytest
import yaml

from srtslurm import load_results, web
from tests.planning.recipes import RECIPE


@pytest.mark.parametrize(
    "where", [pytest.param("--local", marks=pytest.mark.slow), pytest.param("slurm", marks=pytest.mark.slurm)]
)
def test_serve(cli, tmp_path, request, where):
    options = ["--simulate", where] if where == "--local" else ["--simulate"]
    if where == "slurm":
        request.getfixturevalue("slurm")
    (tmp_path / "srtslurm.yaml").write_text(f"tools_dir: {tmp_path}/tools")
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(RECIPE))
    (tmp_path / "client.yaml").write_text(yaml.safe_dump({key: RECIPE[key] for key in ("name", "model", "benchmark")}))
    state = tmp_path / "server/points/demo/state.json"

    started = cli("serve", "r.yaml", *options, "--output", "server")
    url = started.stdout.strip()
    try:
        assert "srtslurm cancel" in started.stderr
        workers = json.loads(state.read_text())["steps"]
        for run, server, isl in (("first", url, 128), ("second", "server", 256)):
            cli("submit", "r.yaml", *options, "--server", server, "--set", f"benchmark.isl={isl}", "--wait", "-o", run)
            frame = load_results(tmp_path / run)
            assert frame[["status", "simulated", "isl", "total_gpus"]].values.tolist() == [["ok", True, isl, 12]] * 2
        assert json.loads(state.read_text())["steps"] == workers

        refused = cli("submit", "r.yaml", *options, "--server", url, "--set", "topology=1p3d", "-o", "third", status=1)
        assert "decode.workers: the server has 2, and the recipe 3" in refused.stderr
        assert not (tmp_path / "third").exists()
        assert "add --simulate" in cli("submit", "r.yaml", "--local", "--server", url, status=1).stderr

        # To another user it is just a URL.
        (tmp_path / "srtslurm.yaml").write_text(f"tools_dir: {tmp_path}/others")
        assert "401" in cli("submit", "client.yaml", *options, "--server", url, status=1).stderr
        key = (tmp_path / "server/api-key").read_text()
        cli("submit", "client.yaml", *options, "--server", url, "--wait", "-o", "remote", env={"OPENAI_API_KEY": key})
        holders = [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
        assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
        assert key not in started.stderr
        row = load_results(tmp_path / "remote").iloc[0]
        assert row.status == "ok"
        assert "unverified" in row.server
        assert row.isna().tput_per_gpu
        assert json.loads(state.read_text())["status"] == "running"
    finally:
        cli("cancel", "server")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((urlsplit(url).hostname, urlsplit(url).port))


@pytest.mark.slurm
def test_real_dynamo_behind_nginx_wants_the_key_and_a_client_needs_no_image(cli, slurm, tool, tmp_path):
    client = {
        "schema": 2,
        "name": "mock",
        "model": {"path": str(tool("tokenizer"))},
        "benchmark": {"type": "sa-bench", "isl": 128, "osl": 128, "concurrencies": 8, "num_prompts_mult": 3},
    }
    server = client | {
        "topology": "1p2d",
        "engine": {"type": "mocker", "speedup_ratio": 1},
        "frontend": {"num_additional_frontends": 1},
    }
    (tmp_path / "server.yaml").write_text(yaml.safe_dump(server))
    named = {"roles": {"agg": {"args": {"served-model-name": client["model"]["path"]}}}}
    (tmp_path / "client.yaml").write_text(yaml.safe_dump(client | named))
    site = f"tools_dir: {tmp_path}/tools\nnetwork_interface: eth0\n"
    (tmp_path / "srtslurm.yaml").write_text(f"{site}container_runtime: none\n")
    env = {"PATH": f"{tool('dynamo')}/bin:{os.environ['PATH']}:/usr/sbin", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    url = cli("serve", "server.yaml", "--output", "server", env=env).stdout.strip()
    assert "nginx" in json.loads((tmp_path / "server/points/mock/state.json").read_text())["steps"]
    with pytest.raises(web.Refused, match="401"):
        web.request(f"{url}/v1/completions", {"model": "any", "prompt": "Hello"})

    # As a colleague would, who has the key and the site's default container runtime.
    (tmp_path / "srtslurm.yaml").write_text(site.replace("/tools", "/others"))
    key = {"OPENAI_API_KEY": (tmp_path / "server/api-key").read_text()}
    cli("submit", "client.yaml", "--server", url, "--wait", "--output", "load", env=key)
    assert load_results(tmp_path / "load")[["status", "completed"]].values.tolist() == [["ok", 24]]
