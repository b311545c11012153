"""One contract for every engine behind every frontend that it works with, then what is particular to each."""

import json
import re
import subprocess
from dataclasses import asdict

import pytest
import yaml

from srtslurm.engines import ENGINES
from srtslurm.frontends import FRONTENDS
from srtslurm.runtime import tokens
from tests.planning.recipes import flag

SHAPES = {"1a": [2, 4, 8], "3a": [1], "2p3d": [1, 4, 8]}
CASES = [
    (engine, frontend, topology, gpus)
    for engine, engine_model in ENGINES.items()
    for frontend, model in FRONTENDS.items()
    if issubclass(engine_model, model.engines)
    for topology, sizes in SHAPES.items()
    if topology == "1a" or not model.default().is_direct(["agg"] if "a" in topology else ["prefill", "decode"])
    for gpus in sizes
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

    ports = [port for step in steps for port in step.ports]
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
    step = plan.steps(engine="vllm", model={"container": f"vllm/vllm-openai:{image}"}, roles={"decode": {"gpus": 2}})[
        "decode-1"
    ]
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
    wrapper = plan.steps(engine="vllm", dynamo={"install": False})["prefill-0"].wrapper
    argv = [*wrapper, "echo", "dynamo.vllm", "--disaggregation-mode", "prefill"]
    assert subprocess.check_output(argv, cwd=tmp_path, text=True) == f"dynamo.vllm {expected}\n"
    assert not plan.steps(engine="vllm", dynamo={"source": {"pypi": "1.1.0"}})["prefill-0"].wrapper


def test_mpi_in_docker_is_refused_before_the_queue(plan):
    assert "MPI ranks in docker" in plan.findings(engine="trtllm", cluster={"container_runtime": "docker"})[0]
