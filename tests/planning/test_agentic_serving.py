"""What agentic loads need of the servers: routing by session, KV offload, and a forced acceptance length."""

import json

import pytest

from srtslurm.planning.reuse import can_empty_caches
from srtslurm.rundir import tokens
from tests.planning.recipes import flag
from tests.planning.test_identity import valid_points

AGENTX = {"type": "agentx", "isl": None, "osl": None, "concurrencies": [4]}
SPECULATION = {
    "sglang": {"speculative-algorithm": "EAGLE"},
    "vllm": {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 3}'},
    "trtllm": {"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 3}},
    "atom": {"method": "mtp", "num-speculative-tokens": 3},
}


def filled(text):
    return json.loads(tokens.PATTERN.sub(lambda token: token[2], text))


def forced(name, args, **more):
    frontend = {"type": "atomesh" if name == "atom" else "dynamo"}
    return {
        "engine": {"type": name, "acceptance_length": 2.5},
        "frontend": frontend,
        "roles": {"decode": {"args": args}},
    } | more


@pytest.mark.parametrize("name", SPECULATION)
def test_one_key_forces_the_acceptance_length_on_any_engine(plan, name):
    point = plan.point(**forced(name, SPECULATION[name]))
    steps = {step.name: step for step in point.plan.steps}
    decode = steps["decode-0"]
    assert point.facts.deployment["acceptance_length"] == 2.5
    assert "accept" not in str((steps["prefill-0"].argv, steps["prefill-0"].env)).lower()
    if name == "sglang":
        assert decode.env["SGLANG_SIMULATE_ACC_LEN"] == "2.5"
    elif name == "trtllm":
        assert decode.env["TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"] == "1.5"
    elif name == "atom":
        assert flag(decode, "--spec-decode-acceptance-length") == "2.5"
    else:
        assert json.loads(flag(decode, "--speculative-config")) == {
            "method": "mtp",
            "num_speculative_tokens": 3,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": 2.5,
        }


@pytest.mark.parametrize("name", [*SPECULATION, "mocker"])
def test_it_is_an_error_without_speculation(plan, name):
    assert "turn on no speculative decoding" in plan.findings(**forced(name, {}))[0]


def test_a_length_that_the_drafts_cannot_reach_is_an_error(plan):
    args = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}
    assert "at most 2 tokens in a step" in plan.findings(**forced("vllm", args))[0]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("sglang", {"env": {"SGLANG_SIMULATE_ACC_LEN": "2.5"}}),
        ("trtllm", {"env": {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "1.5"}}),
        ("vllm", {"extra_args": ["-sc.rejection_sample_method=synthetic", "-sc.synthetic_acceptance_length=2.5"]}),
    ],
)
def test_a_length_that_is_forced_by_hand_is_recorded_too(plan, name, role):
    point = plan.point(engine=name, roles={"decode": {"args": SPECULATION[name], **role}})
    assert point.facts.deployment["acceptance_length"] == 2.5


def test_dynamo_and_nginx_follow_sessions(plan):
    steps = plan.steps(benchmark=AGENTX, frontend={"env": {"DYN_ROUTER_SESSION_AFFINITY_TTL_SECS": "60"}})
    assert steps["frontend-0"].env["DYN_ROUTER_MODE"] == "kv"
    assert steps["frontend-0"].env["DYN_ROUTER_SESSION_AFFINITY_TTL_SECS"] == "60"
    assert "$http_x_dynamo_session_id" in steps["nginx"].files["nginx.conf"]
    assert "DYN_ROUTER_MODE" not in plan.steps()["frontend-0"].env


@pytest.mark.parametrize(
    ("engine", "policy", "header", "keep_alive", "usage"),
    [
        ("sglang", "manual", "x_smg_routing_key", "SGLANG_TIMEOUT_KEEP_ALIVE", "--enable-cache-report"),
        ("vllm", "consistent_hash", "x_session_id", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "--enable-prompt-tokens-details"),
    ],
)
def test_each_engines_router_follows_sessions(plan, engine, policy, header, keep_alive, usage):
    frontend = {"type": f"{engine}-router"}
    steps = plan.steps(benchmark=AGENTX, engine=engine, frontend=frontend)
    assert flag(steps["frontend-0"], "--policy") == policy
    assert f"$http_{header}" in steps["nginx"].files["nginx.conf"]
    assert steps["decode-0"].env[keep_alive] == "900"
    assert usage in steps["decode-0"].argv
    chosen = plan.steps(benchmark=AGENTX, engine=engine, frontend=frontend | {"args": {"policy": "random"}})
    assert flag(chosen["frontend-0"], "--policy") == "random"


def test_fresh_workers_are_neither_inherited_nor_handed_on(plan):
    first, second = (plan.steps(name=name, benchmark=AGENTX) for name in "ab")
    assert [name for name, step in first.items() if step.service and step == second[name]] == []


@pytest.mark.parametrize(
    ("changes", "possible"),
    [
        ({"frontend": {"type": "sglang-router"}}, True),
        ({"engine": "vllm", "dynamo": {"source": {"pypi": "1.3.1"}}}, True),
        ({"engine": "vllm", "dynamo": {"source": {"pypi": "1.2.1"}}}, False),
        ({"engine": {"type": "vllm", "connector": "kvbm"}, "dynamo": {"source": {"pypi": "1.3.1"}}}, False),
        ({"frontend": {"type": "sglang-router"}, "roles": {"prefill": {"args": {"enable-lmcache": True}}}}, False),
        ({"frontend": {"type": "sglang-router"}, "services": [{"name": "m", "type": "mooncake-master"}]}, False),
        ({"frontend": {"type": "sglang-router"}, "roles": {"prefill": {"args": {"enable-flexkv": True}}}}, False),
        ({"engine": "trtllm"}, False),
    ],
)
def test_caches_count_as_emptied_only_if_every_tier_is(plan, changes, possible):
    plan.point(**changes)
    (point,) = valid_points(plan.file)
    assert can_empty_caches(point.context) == possible


def test_vllm_opens_its_development_routes_only_to_empty_its_cache(plan):
    served = {"engine": "vllm", "frontend": {"type": "vllm-router"}}
    assert "VLLM_SERVER_DEV_MODE" not in plan.steps(**served, benchmark=AGENTX)["decode-0"].env
    decode = plan.steps(**served, benchmark=AGENTX | {"workers": "reuse"})["decode-0"]
    assert decode.env["VLLM_SERVER_DEV_MODE"] == "1"
    assert decode.reset[0].url.endswith("/reset_prefix_cache")


@pytest.mark.parametrize(
    ("engine", "args", "backend"),
    [
        ("sglang", {"cpu-offload-gb": 8}, "none"),  # of weights
        ("sglang", {"enable-hierarchical-cache": True}, "hicache"),
        ("sglang", {"enable-hicache": True}, "hicache"),
        ("sglang", {"disaggregation-decode-enable-offload-kvcache": True}, "hicache"),
        ("sglang", {"enable-flexkv": True}, "flexkv"),
        ("sglang", {"enable-unified-cache-external-linker": True}, "mooncake"),
        ("trtllm", {"kv_cache_config": {"host_cache_size": 1 << 30}}, "native"),
        ("trtllm", {"kv_connector_config": {"connector": "mooncake-store"}}, "mooncake"),
        ("trtllm", {"kv_connector_config": {"connector_module": "kvbm.trtllm_integration.connector"}}, "kvbm"),
        ("vllm", {"kv-transfer-config": {"kv_connector": "SimpleCPUOffloadConnector"}}, "vllm-simple"),
    ],
)
def test_rows_name_what_keeps_kv_outside_the_gpus(plan, engine, args, backend):
    assert plan.point(engine=engine, roles={"decode": {"args": args}}).facts.kv_offload == backend


@pytest.mark.parametrize(
    ("engine", "args"),
    [
        ("sglang", {"speculative-algorithm": "NGRAM"}),
        ("vllm", {"speculative-config": {"method": "ngram"}}),
        ("trtllm", {"speculative_config": {"decoding_type": "NGram"}}),
    ],
)
def test_drafts_from_the_text_are_not_labelled_mtp(plan, engine, args):
    assert plan.point(engine=engine, roles={"decode": {"args": args}}).facts.spec_decoding == "draft_model"


@pytest.mark.parametrize(
    ("prefill_ranks", "decode_ranks", "router_args", "expected"),
    [
        (4, 4, {}, "4"),
        (4, 4, {"intra_node_data_parallel_size": 1}, "1"),
        (1, 1, {}, None),
        (2, 4, {}, None),
        (8, 8, {}, None),  # each worker has a server on each of two nodes
    ],
)
def test_the_vllm_router_routes_to_ranks_where_it_can(plan, prefill_ranks, decode_ranks, router_args, expected):
    sizes = {"prefill": prefill_ranks, "decode": decode_ranks}
    roles = {role: {"gpus": ranks, "args": {"data-parallel-size": ranks}} for role, ranks in sizes.items()}
    router = plan.steps(engine="vllm", frontend={"type": "vllm-router", "args": router_args}, roles=roles)["frontend-0"]
    name = "--intra-node-data-parallel-size"
    assert (flag(router, name) if name in router.argv else None) == expected


def test_the_setup_script_can_install_the_vllm_router(plan):
    steps = plan.steps(engine="vllm", frontend={"type": "vllm-router"}, setup_script="install-router.sh")
    router = steps["frontend-0"]
    scripts = [steps[name] for name in router.after if name.startswith("setup-script")]
    assert any(script.container == router.container and router.nodes[0] in script.nodes for script in scripts)


def test_lmcache_gets_a_server_on_each_node_before_its_workers(plan):
    steps = plan.steps(
        engine={"type": "vllm", "connector": "lmcache-mp"},
        frontend={"type": "vllm-router"},
        topology="2a",
        roles={"prefill": None, "decode": None, "agg": {"gpus": 4}},
        setup_script="install-lmcache.sh",
    )
    server, worker = steps["lmcache-server-1"], steps["agg-1"]
    assert server.name in worker.after
    assert (server.nodes, server.container.name, server.critical) == (worker.nodes, worker.container.name, True)
    assert server.probes[0].target.endswith("/healthcheck")
    extra = filled(flag(worker, "--kv-transfer-config"))["kv_connector_extra_config"]
    assert extra["lmcache.mp.port"] == filled(flag(server, "--port")) == 8750


def test_each_trtllm_role_has_its_own_mooncake_settings(plan):
    connector = {"kv_connector_config": {"connector": "mooncake-store"}}
    roles = {
        "prefill": {"gpus": 8, "args": connector, "mooncake_store_config": {"global_segment_size": "100GiB"}},
        "decode": {"args": connector, "mooncake_store_config": {"role": "consumer"}},
    }
    master = {"name": "pool", "type": "mooncake-master", "options": {"store_config": {"global_segment_size": 0}}}
    steps = plan.steps(engine="trtllm", roles=roles, services=[master])
    stores = {}
    for role in roles:
        step = steps[f"{role}-0"]
        assert "pool" in step.after
        stores[role] = json.loads(step.files[step.env["MOONCAKE_CONFIG_PATH"].rpartition("/")[2]])
        assert stores[role]["master_server_address"] == step.env["MOONCAKE_MASTER"]
    assert (stores["prefill"]["global_segment_size"], stores["decode"]["global_segment_size"]) == ("100GiB", 0)
    assert "MOONCAKE_LOCAL_HOSTNAME" not in steps["prefill-0"].env  # its ranks are on two nodes
    assert "mooncake-master" in plan.steps(engine="trtllm", roles=roles)
    unused = plan.findings(engine="trtllm", roles={"prefill": {"mooncake_store_config": {"a": 1}}}, level="warning")
    assert "no connector that would use it" in unused[0]


def test_a_mounts_source_can_name_the_job(plan):
    point = plan.point(extra_mount=["/scratch/{job_id}/kv:/kv"])
    worker = next(step for step in point.plan.steps if step.worker is not None)
    assert f"/scratch/{tokens.JOB_ID}/kv:/kv" in worker.container.mounts
    assert point.facts.deployment_id == plan.point().facts.deployment_id


ATOM = {"engine": {"type": "atom", "mooncake_protocol": "tcp"}, "frontend": {"type": "atomesh"}}


def test_atom_fills_its_gpus_and_keeps_its_flags_spelling(plan):
    args = {"kv_cache_dtype": "fp8", "enable_prefix_caching": False, "-dp": 2}
    point = plan.point(**ATOM, roles={"decode": {"args": args}})
    decode = next(step for step in point.plan.steps if step.name == "decode-0")
    assert (flag(decode, "--tensor-parallel-size"), flag(decode, "--kv_cache_dtype")) == ("2", "fp8")
    assert "--no-enable_prefix_caching" in decode.argv
    assert (point.facts.total_gpus, point.facts.decode.tp, point.facts.prefill.tp) == (12, 2, 4)


def test_atom_joins_its_connectors(plan):
    steps = plan.steps(**ATOM, roles={"prefill": {"args": {"extra-kv-connectors": [{"kv_connector": "lmcache_mp"}]}}})
    mooncake, lmcache = filled(flag(steps["prefill-0"], "--kv-transfer-config"))["connectors"]
    assert (mooncake["kv_role"], mooncake["protocol"], type(mooncake["handshake_port"])) == ("kv_producer", "tcp", int)
    assert lmcache["kv_connector_extra_config"] == {"lmcache.mp.port": 8750}
    assert filled(flag(steps["decode-0"], "--kv-transfer-config"))["kv_role"] == "kv_consumer"
    assert "lmcache-server-0" in steps
    assert steps["frontend-0"].argv[:5] == ("atomesh", "launch", "--backend", "atom", "--pd-disaggregation")


def test_an_atom_worker_must_fit_one_node(plan):
    assert "must fit one node" in plan.findings(**ATOM, roles={"decode": {"gpus": 8}})[0]
