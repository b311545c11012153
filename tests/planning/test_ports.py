"""A deployment's ports stay clear of each other, and of those that a node gives to outgoing connections."""

import json
import random
from collections import Counter
from dataclasses import asdict

import pytest

from srtslurm.engines.ports import Ports
from srtslurm.rundir import tokens

FIRST_EPHEMERAL = 9000  # on GB200 nodes


def numbers(text):
    return [int(name) for kind, name in tokens.PATTERN.findall(text) if kind == "port"]


@pytest.mark.parametrize(
    ("engine", "frontend", "topology", "args"),
    [
        ("vllm", "dynamo", "200p400d", {"-tp": 1}),
        ("vllm", "vllm-router", "200p400d", {"-tp": 1}),
        ({"type": "vllm", "dp_launch_mode": "per_gpu"}, "dynamo", "1p1d", {"-dp": 256}),
        ("sglang", "sglang-router", "200p400d", {"tp": 1}),
        ("sglang", "dynamo", "20p20d", {"tp": 32, "dp": 32, "enable-dp-attention": True}),
        ("trtllm", "dynamo", "200p400d", {"tensor_parallel_size": 1}),
    ],
)
def test_any_number_of_workers_stays_below_the_ephemeral_range(plan, engine, frontend, topology, args):
    role = {"gpus": None, "args": args, "kv_events": True}
    steps = plan.steps(
        engine=engine,
        frontend={"type": frontend},
        topology=topology,
        resources={"gpus_per_node": 8},
        roles={"prefill": role, "decode": role},
        telemetry={"enabled": True},
    ).values()
    held = Counter((node, port) for step in steps for node in step.nodes for port in numbers(" ".join(step.ports)))
    for step in steps:
        if step.service and "VLLM_PORT" in step.env:
            held.update((step.nodes[0], int(step.env["VLLM_PORT"]) + offset) for offset in range(50))
    assert max(held.values()) == 1
    assert max(port for _, port in held) < FIRST_EPHEMERAL
    assert max(numbers(json.dumps([step.argv + tuple(step.env.values()) for step in steps]))) < FIRST_EPHEMERAL


def test_on_one_machine_no_port_is_given_twice(plan):
    steps = plan.steps(topology="40p80d", site={"local": True, "simulate": True}).values()
    ports = [port for step in steps for port in step.ports]
    assert len(set(ports)) == len(ports) > 120


def test_a_services_own_port_is_given_to_nothing_else(plan):
    (taken, *_) = numbers(plan.steps()["decode-0"].env["DYN_SYSTEM_PORT"])
    steps = plan.steps(services=[{"name": "mine", "command": ["x"], "readiness": {"port": taken}}])
    assert taken not in numbers(json.dumps([asdict(step) for step in steps.values()]))


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_on_a_node(seed):
    chance = random.Random(seed)
    ports = Ports()
    held = Counter()
    for _ in range(300):
        nodes = chance.sample(range(6), chance.randint(1, 3))
        size = chance.choice([1, 1, 2, 16, 50])
        first = ports.block(size, nodes)
        held.update((node, port) for node in nodes for port in range(first, first + size))
    assert max(held.values()) == 1


def test_vllm_workers_on_different_nodes_can_share_compiled_code(plan):
    name = "VLLM_NIXL_SIDE_CHANNEL_PORT"
    steps = plan.steps(engine="vllm", topology="1p4d", roles={"decode": {"gpus": 2}})
    first, second, third, fourth = (steps[f"decode-{index}"].env[name] for index in range(4))
    assert first == third != second == fourth
    lone = {"topology": "1a", "frontend": {"type": "vllm"}, "roles": {"prefill": None, "decode": None, "agg": {}}}
    assert name not in plan.steps(engine="vllm", **lone)["agg-0"].env
