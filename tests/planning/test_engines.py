"""One contract for every engine behind every frontend that it works with, then what is particular to each."""

import json
import os
import re
import subprocess
from dataclasses import asdict

import pytest
import yaml

from srtslurm.engines import ENGINES
from srtslurm.frontends import FRONTENDS
from srtslurm.rundir import tokens
from tests.planning.recipes import flag

NO_CACHE = {"kernel_cache": False}  # it has a wrapper of its own
SHAPES = {"1a": [2, 4, 8], "3a": [1], "2p3d": [1, 4, 8]}
CASES = [
    (engine, frontend, topology, gpus)
    for engine, engine_model in ENGINES.items()
    for frontend, model in FRONTENDS.items()
    if model.default().serves(engine_model.default())
    for topology, sizes in SHAPES.items()
    if topology == "1a" or model.default().router(["agg"] if "a" in topology else ["prefill", "decode"])
    for gpus in sizes
    if engine != "atom" or gpus <= 4  # its workers fit one node
]


def roles_of(topology, **role):
    names = ["agg"] if "a" in topology else ["prefill", "decode"]
    return {"prefill": None, "decode": None} | dict.fromkeys(names, role)


@pytest.fixture(params=CASES, ids=lambda case: "-".join(map(str, case)))
def point(request, plan):
    engine, frontend, topology, gpus = request.param
    roles = roles_of(topology, gpus=gpus, env={"MINE": "a b"}, args={"tensor_parallel_size": gpus, "my_setting": 77})
    return plan.point(engine=engine, frontend={"type": frontend}, topology=topology, roles=roles)


def test_contract(point):
    steps, facts = point.plan.steps, point.facts
    workers = [step for step in steps if step.worker is not None]
    assert len({step.name for step in steps}) == len(steps)
    assert [(s.role != "prefill", s.worker) for s in workers] == sorted(
        (s.role != "prefill", s.worker) for s in workers
    )

    gpus = [(node, gpu) for step in workers for node in step.nodes for gpu in step.gpus]
    assert len(set(gpus)) == len(gpus)
    assert len(gpus) == facts.total_gpus or facts.simulated
    assert {node for step in steps for node in step.nodes} <= set(range(facts.nodes))
    for step in workers:
        assert step.env["MINE"] == "a b"
        assert re.search(r"my.setting\W+77", " ".join([*step.argv, *step.files.values()]))
        assert step.timeout_s
        if len(step.gpus) < 4:
            assert ",".join(map(str, step.gpus)) in (step.env.get("CUDA_VISIBLE_DEVICES"), *step.argv)

    ports = [(node, port) for step in steps for node in step.nodes for port in step.ports]
    assert len(set(ports)) == len(ports)
    text = json.dumps(asdict(point.plan))
    assert "0.0.0.0" not in text
    assert "<<" not in tokens.PATTERN.sub("", text).replace("<<<", "")

    done = set()
    while ready := [step for step in steps if step.name not in done and done >= {*step.after, *step.go_after}]:
        done |= {step.name for step in ready}
    assert len(done) == len(steps), "a step waits for one that never comes"
    (serving,) = (step for step in steps if step.name == "serving")
    assert {step.name for step in workers} <= set(serving.after)
    assert (serving.probes[-1].kind, serving.probes[-1].target) == ("generate", f"{point.plan.url}/v1/completions")


def test_a_frontend_refuses_another_engine(plan):
    assert "cannot serve sglang workers" in plan.findings(frontend={"type": "vllm-router"})[0]


def test_flags(plan):
    args = {"on": True, "off": False, "none": None, "many": [1, 2], "json": {"a": [True]}, "port": 1, "a_b.c_d": "x y"}
    argv = plan.steps(roles={"decode": {"args": args, "extra_args": ["-v"]}})["decode-0"].argv
    assert argv[-10:] == (
        "--a-b.c_d",
        "x y",
        "--enable-metrics",
        "--json",
        '{"a": [true]}',
        "--many",
        "1",
        "2",
        "--on",
        "-v",
    )
    assert argv.count("--port") == 1


def test_sglang_ranks_meet_at_the_leader(plan):
    steps = plan.steps(roles={"decode": {"gpus": 8, "kv_events": True}})
    first, second = steps["decode-1.0"], steps["decode-1.1"]
    assert (
        flag(first, "--dist-init-addr")
        == flag(second, "--dist-init-addr")
        != flag(steps["decode-0.0"], "--dist-init-addr")
    )
    assert flag(first, "--dist-init-addr").startswith("<<ip:3>>")
    assert json.loads(flag(first, "--kv-events-config"))["topic"] == "kv-events"
    assert [probe.count for probe in steps["serving"].probes[:2]] == [1, 2]


def test_the_sglang_router_is_told_the_bootstrap_port_that_prefill_has(plan):
    steps = plan.steps(
        frontend={"type": "sglang-router"}, roles={"prefill": {"args": {"disaggregation-bootstrap-port": 9}}}
    )
    router = steps["frontend-0"].argv
    assert router[router.index("--prefill") + 2] == flag(steps["prefill-0"], "--disaggregation-bootstrap-port")


@pytest.mark.parametrize(
    ("engine", "args", "expected", "registered"),
    [
        ({}, {"data-parallel-size": 8}, [("--data-parallel-start-rank", rank) for rank in "04"], 2),
        (
            {"dp_launch_mode": "per_gpu"},
            {"data-parallel-size": 8},
            [("--data-parallel-rank", r) for r in "01234567"],
            8,
        ),
        ({}, {"tensor-parallel-size": 4, "pipeline-parallel-size": 2}, [("--node-rank", rank) for rank in "01"], 1),
    ],
)
def test_vllm_launch_modes_and_what_dynamo_must_list(plan, engine, args, expected, registered):
    steps = plan.steps(engine={"type": "vllm", **engine}, topology="1p1d", roles={"decode": {"gpus": 8, "args": args}})
    decode = [step for step in steps.values() if step.role == "decode"]
    assert [(name, flag(step, name)) for step, (name, _) in zip(decode, expected, strict=True)] == expected
    assert sum("--headless" not in step.argv for step in decode) == steps["serving"].probes[1].count == registered


def test_vllm_switches_off_what_is_on_by_default(plan):
    steps = plan.steps(engine="vllm", roles={"decode": {"args": {"enable_prefix_caching": False}}})
    assert "--no-enable-prefix-caching" in steps["decode-0"].argv


def test_moriio_workers_announce_themselves(plan):
    roles = {"decode": {"args": {"tensor-parallel-size": 2, "pipeline-parallel-size": 2}}}
    steps = plan.steps(engine={"type": "vllm", "connector": "moriio"}, frontend="vllm-router", roles=roles)
    assert [probe.kind for probe in steps["serving"].probes] == ["http", "generate"]
    extra = json.loads(tokens.PATTERN.sub(r"\2", flag(steps["decode-0"], "--kv-transfer-config")))[
        "kv_connector_extra_config"
    ]
    assert int(extra["notify_port"]) - int(extra["handshake_port"]) == 4


@pytest.mark.parametrize("args", [{"speculative-config": '{"method": "mtp"}'}, {"speculative_config.method": "mtp"}])
def test_vllm_speculation_is_recognised_in_each_form(plan, args):
    assert plan.point(engine="vllm", roles={"decode": {"args": args}}).facts.spec_decoding == "mtp"


def test_vllm_connectors(plan):
    assert "NixlConnector" in flag(plan.steps(engine="vllm")["decode-0"], "--kv-transfer-config")
    assert "--kv-transfer-config" not in plan.steps(engine={"type": "vllm", "connector": None})["decode-0"].argv
    assert "did you mean nixl" in plan.findings(engine={"type": "vllm", "connector": "nixel"})[0]


@pytest.mark.parametrize(("image", "masked"), [("v0.23.0", True), ("v0.24.0", False)])
def test_vllm_gets_device_ids_only_from_the_release_that_has_them(plan, image, masked):
    model = {"container": f"vllm/vllm-openai:{image}"}
    step = plan.steps(engine="vllm", model=model, dynamo={"install": False}, roles={"decode": {"gpus": 2}})["decode-1"]
    assert (step.env.get("CUDA_VISIBLE_DEVICES") if masked else flag(step, "--device-ids")) == "2,3"
    assert ("--device-ids" in step.argv) != ("CUDA_VISIBLE_DEVICES" in step.env)


def test_trtllm_is_one_mpi_step_with_its_yaml(plan):
    args = {"tensor_parallel_size": 8, "max_batch_size": 20, "cuda_graph_config": {"batch_sizes": "auto"}}
    point = plan.point(engine="trtllm", resources={"gpu_type": "gb200"}, roles={"decode": {"gpus": None, "args": args}})
    step = next(step for step in point.plan.steps if step.name == "decode-1")
    assert (step.nodes, step.tasks_per_node, step.mpi, step.argv[0]) == ((3, 4), 4, "pmix", "numactl")
    assert yaml.safe_load(step.files["trtllm_decode.yaml"])["cuda_graph_config"]["batch_sizes"] == [1, 2, 4, 8, 16, 20]
    assert point.allocation.directives["ntasks-per-node"] == "4"


def test_trtllm_workers_take_turns_on_a_node(plan):
    steps = plan.steps(engine={"type": "trtllm", "sequential_node_start": 1}, roles={"decode": {"gpus": 2}})
    assert "decode-0" in steps["decode-1"].after
    assert steps["decode-0"].probes


def test_trtllm_serve_lists_its_workers(plan):
    steps = plan.steps(engine="trtllm", frontend={"type": "trtllm_serve", "gen_router": {"type": "load_balancing"}})
    config = yaml.safe_load(tokens.PATTERN.sub(r"\2", steps["frontend-0"].files["trtllm_serve.yaml"]))
    assert (config["port"], config["generation_servers"]["num_instances"]) == (8000, 2)
    assert config["generation_servers"]["router"] == {"type": "load_balancing"}


@pytest.mark.parametrize(
    ("installed", "expected"),
    [("0.8.1", "--is-prefill-worker --connector none"), ("1.1.0", "--disaggregation-mode prefill")],
)
def test_workers_are_fitted_to_the_dynamo_in_the_image(plan, tmp_path, installed, expected):
    (tmp_path / "ai_dynamo-1.dist-info").mkdir()
    (tmp_path / "ai_dynamo-1.dist-info/METADATA").write_text(f"Name: ai-dynamo\nVersion: {installed}\n")
    wrapper = plan.steps(engine="vllm", dynamo={"install": False}, startup=NO_CACHE)["prefill-0"].wrapper
    argv = [*wrapper, "echo", "dynamo.vllm", "--disaggregation-mode", "prefill"]
    assert subprocess.check_output(argv, cwd=tmp_path, text=True) == f"dynamo.vllm {expected}\n"
    assert not plan.steps(engine="vllm", dynamo={"source": {"pypi": "1.6.1"}}, startup=NO_CACHE)["prefill-0"].wrapper


def test_mpi_in_docker_is_refused_before_the_queue(plan):
    assert "MPI ranks in docker" in plan.findings(engine="trtllm", cluster={"container_runtime": "docker"})[0]


@pytest.mark.parametrize("step", ["frontend-0", "decode-0"])
@pytest.mark.parametrize(("interface", "expected"), [("eth0", ""), ("eth", "eth"), ("lo", "lo")])
def test_old_dynamo_is_not_given_an_interface_with_a_link_local_address(plan, tmp_path, step, interface, expected):
    table = tmp_path / "if_inet6"
    table.write_text(f"{'0' * 31}1 01 80 10 80       lo\nfe80{'0' * 27}1 02 40 20 80     eth0\n")
    wrapper = plan.steps(dynamo={"source": {"pypi": "1.1.0"}}, startup=NO_CACHE)[step].wrapper
    argv = [word.replace("/proc/net/if_inet6", str(table)) for word in wrapper]
    name = "DYN_TCP_RESPONSE_STREAM_HOST"
    run = subprocess.run([*argv, "printenv", name], env={name: interface, "PATH": os.defpath}, capture_output=True)
    assert (run.stdout.decode().strip(), run.stderr) == (expected, b"")


@pytest.mark.parametrize(
    ("engine", "old", "new"),
    [
        ("sglang", "lmsysorg/sglang:v0.5.6.post2", "lmsysorg/sglang:v0.5.11-cu130"),
        ("vllm", "vllm/vllm-openai:v0.12.0", "vllm/vllm-openai:v0.23.0"),
    ],
)
def test_a_dynamo_that_cannot_start_in_the_image_is_flagged(plan, engine, old, new):
    def warnings(image, **dynamo):
        return plan.findings(engine=engine, model={"container": image}, dynamo=dynamo, level="warning")

    assert "too old to start in" in warnings(new, source={"pypi": "0.8.0"})[0]
    assert not warnings(old, source={"pypi": "0.8.0"})
    for dynamo in ({}, {"source": {"pypi": "1.3.1"}}, {"install": False}, {"source": {"rev": "abc123"}}):
        assert not warnings(new, **dynamo)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"environment": {"DYN_KVBM_CPU_CACHE_GB": 8}}, "DYN_KVBM_LEADER_ZMQ_PUB_PORT"),
        ({"dynamo": {"request_plane": "http"}}, "DYN_HTTP_RPC_PORT"),
    ],
)
def test_dynamo_workers_do_not_share_its_fixed_ports(plan, changes, name):
    steps = plan.steps(engine="vllm", roles={"decode": {"gpus": 2}}, **changes)
    assert steps["decode-0"].env[name] != steps["decode-1"].env[name]
    assert steps["decode-0"].env[name] in steps["decode-0"].ports
    assert name not in plan.steps(engine="vllm")["decode-0"].env


def test_kvbm_followers_are_pointed_at_their_leader(plan):
    steps = plan.steps(engine="vllm", roles={"decode": {"gpus": 8, "env": {"DYN_KVBM_CPU_CACHE_GB": 8}}})
    leader, follower = ({k: v for k, v in steps[f"decode-1.{rank}"].env.items() if "ZMQ" in k} for rank in "01")
    assert leader == follower
    assert leader["DYN_KVBM_LEADER_ZMQ_HOST"] == tokens.ip(3)


def test_sglang_advertises_the_address_that_it_listens_on(plan):
    step = plan.steps()["prefill-0"]
    assert step.env["SGLANG_HOST_IP"] == flag(step, "--host")


@pytest.mark.parametrize("attention", [True, False])
def test_sglang_replicas_choose_their_own_nccl_ports(plan, attention):
    args = {"tp-size": 4 if attention else 1, "dp-size": 4, "enable-dp-attention": attention}
    assert ("--nccl-port" in plan.steps(roles={"decode": {"args": args}})["decode-0"].argv) == attention


@pytest.mark.parametrize("ranks", [1, 8])
def test_every_node_with_attention_ranks_is_scraped(plan, ranks):
    args = {"tp-size": 8, "dp-size": ranks, "enable-dp-attention": True}
    step = plan.steps(roles={"decode": {"gpus": 8, "args": args}})["decode-0.1"]
    url = f"http://{tokens.ip(step.nodes[0])}:{step.env['DYN_SYSTEM_PORT']}/metrics"
    assert (step.scrape and step.scrape.url) == (url if ranks > 1 else None)


@pytest.mark.parametrize("mode", ["per_node", "per_gpu"])
def test_one_vllm_rank_is_not_balanced_from_outside(plan, mode):
    roles = {"decode": {"args": {"tensor-parallel-size": 4, "data-parallel-size": 1}}}
    argv = plan.steps(engine={"type": "vllm", "dp_launch_mode": mode}, roles=roles)["decode-0"].argv
    assert [word for word in argv if word.startswith("--data-parallel")] == ["--data-parallel-size"]


@pytest.mark.parametrize(("frontend", "path"), [("dynamo", ">>/metrics"), ("trtllm_serve", ">>/prometheus/metrics")])
def test_trtllm_is_scraped_where_it_speaks_prometheus(plan, frontend, path):
    assert plan.steps(engine="trtllm", frontend={"type": frontend})["decode-0"].scrape.url.endswith(path)


def test_trtllm_keeps_the_cpu_binding_that_it_is_given(plan):
    name = "TLLM_NUMA_AWARE_WORKER_AFFINITY"
    assert plan.steps(engine={"type": "trtllm", "numa_cpu_bind": True})["decode-0"].env[name] == "0"
    assert name not in plan.steps(engine="trtllm")["decode-0"].env


@pytest.mark.parametrize(("args", "expected"), [({}, "86400"), ({"request_timeout": 60}, "60")])
def test_trtllm_serve_lets_long_requests_finish(plan, args, expected):
    step = plan.steps(engine="trtllm", frontend={"type": "trtllm_serve", "args": args})["frontend-0"]
    assert flag(step, "--request_timeout") == expected


@pytest.mark.parametrize(
    ("engine", "line", "fatal"),
    [
        ("sglang", "Decode transfer failed for request rank=0 with exception KV transfer failed", False),
        ("sglang", "Failed to register memory of type FILE: NIXL_ERR_BACKEND", False),
        ("sglang", "nixl_cu13._bindings.nixlBackendError: NIXL_ERR_BACKEND", True),
        ("sglang", "Failed to register memory 0x7f0000000000: Bad address [14]", True),
        ("trtllm", "400 [{'type': 'extra_forbidden', 'msg': 'Extra inputs are not permitted'}]", False),
        ("trtllm", "  Extra inputs are not permitted [type=extra_forbidden, input_value=1]", True),
    ],
)
def test_one_requests_failure_does_not_end_the_point(plan, engine, line, fatal):
    assert any(re.search(pattern, line) for pattern in plan.steps(engine=engine)["decode-0"].fatal) == fatal
