"""Placement, services, set-up, secrets and the allocation."""

import json
import subprocess
from dataclasses import asdict

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import srtslurm
from srtslurm.rundir import tokens
from tests.planning.recipes import flag


def places(point):
    return {step.name: (step.nodes, step.gpus) for step in point.plan.steps if step.worker is not None}


def test_nodes_follow_from_topology_and_parallelism(plan):
    point = plan.point(
        topology="3p1d", roles={"prefill": {"gpus": 2}, "decode": {"gpus": None, "args": {"tp-size": 8}}}
    )
    assert point.facts.nodes == 4
    assert places(point) == {
        "prefill-0": ((0,), (0, 1)),
        "prefill-1": ((0,), (2, 3)),
        "prefill-2": ((1,), (0, 1)),
        "decode-0.0": ((2,), (0, 1, 2, 3)),
        "decode-0.1": ((3,), (0, 1, 2, 3)),
    }


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 5), st.integers(1, 5), *[st.sampled_from([1, 2, 3, 4, 8])] * 2, st.booleans(), st.booleans())
def test_no_gpu_is_given_twice_and_no_node_is_idle(plan, p, d, p_gpus, d_gpus, colocate, spread):
    roles = {"prefill": {"gpus": p_gpus}, "decode": {"gpus": d_gpus, "nodes": "colocate" if colocate else None}}
    point = plan.point(topology=f"{p}p{d}d", roles=roles, resources={"spread_workers": spread})
    gpus = [(node, gpu) for nodes, gpus in places(point).values() for node in nodes for gpu in gpus]
    assert len(set(gpus)) == len(gpus) == p * p_gpus + d * d_gpus
    assert {node for node, _ in gpus} == set(range(point.facts.nodes))


def test_only_the_gpus_that_work_are_counted(plan):
    facts = plan.point(roles={"prefill": {"args": {"tp-size": 4}}, "decode": {"args": {"tp-size": 2}}}).facts
    assert (facts.total_gpus, facts.decode.working_gpus, facts.decode.held_gpus) == (8, 2, 4)


@pytest.mark.parametrize(("together", "nodes", "client"), [(True, 4, 0), (False, 6, 2)])
def test_dedicated_nodes(plan, together, nodes, client):
    own = {"placement": {"node": "dedicated"}}
    point = plan.point(
        frontend=own,
        benchmark={**own, "colocate_with_frontend": together},
        services=[{"name": "etcd", "type": "etcd", **own}],
    )
    steps = {step.name: step for step in point.plan.steps}
    assert (point.facts.nodes, steps["benchmark"].nodes, steps["etcd"].nodes) == (nodes, (client,), (0,))
    assert steps["prefill-0"].nodes == (nodes - 3,)


def test_heterogeneous_jobs(plan):
    assert plan.point(cluster={"use_het_jobs": True}).allocation.nodes == (1, 2)
    roles = {"prefill": {"gpus": 2}, "decode": {"gpus": 1, "nodes": "colocate"}}
    assert plan.point(cluster={"use_het_jobs": True}, roles=roles).allocation.nodes == (1,)
    assert "cannot be a heterogeneous job" in plan.findings(resources={"het_jobs": True}, roles=roles)[0]


def test_a_plain_cluster_gets_no_invented_account_or_partition(plan):
    allocation = plan.point().allocation
    assert allocation.directives == {"ntasks-per-node": "1", "gpus-per-node": "4", "exclusive": "", "mem": "0"}
    assert allocation.segment is None


def test_the_cluster_file_fills_in_and_the_recipe_wins(plan):
    cluster = {
        "default_account": "a",
        "default_partition": "p",
        "default_sbatch_directives": {"mem": 0, "qos": "low"},
        "model_paths": {"small": "$ROOT/small"},
        "containers": {"engine": "images/e.sqsh"},
        "default_mounts": {"~/cache": "/cache"},
    }
    site = {"cwd": "/here", "environ": {"ROOT": "/models", "HOME": "/home/u"}}
    changes = {"model": {"path": "small", "container": "engine"}, "slurm": {"partition": "q"}}
    point = plan.point(cluster=cluster, site=site, sbatch_directives={"qos": "high"}, **changes)
    assert point.allocation.directives.items() >= {"account": "a", "partition": "q", "mem": "0", "qos": "high"}.items()
    container = next(step.container for step in point.plan.steps if step.worker == 0)
    assert (container.image, container.mounts[:2]) == (
        "/here/images/e.sqsh",
        ("/models/small:/model", "/home/u/cache:/cache"),
    )


def test_several_frontends_stand_behind_nginx(plan):
    steps = plan.steps(topology="1p5d", frontend={"num_additional_frontends": 2, "nginx_session_affinity": True})
    assert [step.nodes for step in steps.values() if step.role == "frontend"] == [(1,), (2,), (3,)]
    assert steps["nginx"].files["nginx.conf"].count("server <<ip") == 3
    assert "$http_x_dynamo_session_id" in steps["nginx"].files["nginx.conf"]
    assert "nginx" not in plan.steps(frontend={"enable_multiple_frontends": False})


@pytest.mark.parametrize(
    ("dynamo", "nats"),
    [
        ({"source": {"pypi": "1.1.0"}}, True),
        ({"source": {"pypi": "1.6.1"}}, False),
        ({"source": {"pypi": "1.6.1"}, "request_plane": "nats"}, True),
        ({"install": False, "event_plane": "zmq"}, False),
    ],
)
def test_nats_runs_where_dynamo_needs_it(plan, dynamo, nats):
    steps = plan.steps(dynamo=dynamo)
    assert ("nats" in steps) == ("NATS_SERVER" in steps["decode-0"].env) == nats
    assert "etcd" in steps["decode-0"].after


@pytest.mark.parametrize(
    "dynamo", [{}, {"source": {"wheel": "1.2.0.dev1"}}, {"source": {"rev": "abc"}}, {"top_of_tree": True}]
)
def test_each_node_is_prepared_once_before_its_steps(plan, dynamo):
    steps = plan.steps(dynamo=dynamo, setup_script="deps.sh", roles={"decode": {"gpus": 2}})
    installs = [step for step in steps.values() if step.name.startswith("install-dynamo")]
    assert sorted(node for step in installs for node in step.nodes) == [0, 1]
    for install in installs:
        assert steps[install.after[0]].argv[-2] == "deps.sh"
        assert subprocess.run(["bash", "-n", "-c", install.argv[2]]).returncode == 0
    for step in steps.values():
        if step.role in ("prefill", "decode", "frontend"):
            (own,) = (install for install in installs if step.nodes[0] in install.nodes)
            assert own.name in step.after
            assert own.container.name == step.container.name != ""


def test_nothing_is_installed_onto_a_host(plan):
    assert not [name for name in plan.steps(cluster={"container_runtime": "none"}) if "install" in name]


def test_services_get_their_placeholders_probes_and_order(plan):
    services = [
        {
            "name": "first",
            "command": ["a", "{head_ip}", "{other}"],
            "start": "before_workers",
            "readiness": {"port": 9000},
        },
        {"name": "side", "command": ["b", "{worker_gpus}"], "placement": {"node": "decode", "per": "worker"}},
        {"name": "etcd", "type": "etcd", "external": "db:2379"},
    ]
    steps = plan.steps(services=services, roles={"decode": {"gpus": 2}}, benchmark={"type": "custom", "command": "run"})
    assert steps["first"].argv == ("a", "<<ip:0>>", "{other}")
    assert steps["first"].probes[0].target == "<<ip:0>>:9000"
    assert "first" in steps["prefill-0"].after
    assert (steps["side-1"].argv, steps["side-1"].after, steps["side-1"].critical) == (
        ("b", "2,3"),
        ("serving",),
        False,
    )
    assert "etcd" not in steps
    assert steps["decode-0"].env["ETCD_ENDPOINTS"] == "http://db:2379"
    env = steps["custom"].env
    assert (env["SRT_DECODE_IPS"], env["SRT_SERVICE_SIDE_NODE_COUNT"]) == ("<<ip:1>>,<<ip:1>>", "1")


def test_two_services_cannot_share_a_port(plan):
    services = [{"name": name, "command": ["x"], "readiness": {"tcp": {"port": 9000}}} for name in "ab"]
    assert "a and b both want port 9000" in plan.findings(services=services)[0]


def test_a_mooncake_store_is_pointed_at_the_master_and_runs_in_its_image(plan):
    master = {"name": "m", "type": "mooncake-master", "container": "org/mooncake:1"}
    store = {"name": "s", "type": "mooncake-store", "command": ["store"], "env": {"MOONCAKE_MASTER": "stale:1"}}
    steps = plan.steps(services=[master, store])
    for name in ("MOONCAKE_MASTER", "MOONCAKE_TE_META_DATA_SERVER", "MOONCAKE_LOCAL_HOSTNAME"):
        assert steps["s-1"].env[name] == steps["decode-0"].env[name]
    assert steps["s-1"].container.image == "org/mooncake:1"


def test_exporters_run_where_their_programs_are(plan):
    services = [{"name": name, "type": f"{name}-exporter"} for name in ("dcgm", "node", "process")]
    steps = plan.steps(services=services)
    assert "/dcgm-exporter:" in steps["dcgm-0"].container.image
    assert "/node-exporter:" in steps["node-0"].container.image
    assert steps["process-0"].container is None
    steps = plan.steps(services=[service | {"container": "org/mine:1"} for service in services])
    assert {steps[f"{service['name']}-0"].container.image for service in services} == {"org/mine:1"}


def test_mooncake(plan):
    master = {"name": "m", "type": "mooncake-master", "options": {"store_config": {"protocol": "rdma"}}}
    worker = plan.steps(engine="vllm", services=[master])["decode-0"]
    assert "m" in worker.after
    store = json.loads(worker.files[worker.env["MOONCAKE_CONFIG_PATH"].rpartition("/")[2]])
    assert store == {"protocol": "rdma", "master_server_address": worker.env["MOONCAKE_MASTER"]}


def test_the_environment_wins_over_a_role_and_json_survives(plan):
    env = plan.steps(environment={"A": '{"a":1}', "B": "/tmp/{node_id}"}, roles={"decode": {"env": {"A": "x"}}})[
        "decode-1"
    ].env
    assert (env["A"], env["B"]) == ('{"a":1}', "/tmp/2")


def test_secrets_are_only_in_the_secrets(plan):
    point = plan.point(
        environment={
            "HF_TOKEN": "hush-one",
            "OTHER": "${env:FROM_SHELL}",
            "WANDB_API_KEY": "$WANDB",
            "TOKENS_PER_KEY": 4,
        },
        roles={"decode": {"env": {"INDEX": "https://me:hush-two@example.com"}}},
    )
    assert sorted(point.secrets.values()) == ["https://me:hush-two@example.com", "hush-one"]
    assert "hush" not in json.dumps([asdict(point.plan), asdict(point.facts), point.recipe])
    env = next(step.env for step in point.plan.steps if step.role == "decode")
    assert (env["HF_TOKEN"], env["OTHER"], env["TOKENS_PER_KEY"]) == ("<<secret:HF_TOKEN>>", "<<env:FROM_SHELL>>", "4")
    assert point.environment == ("FROM_SHELL", "WANDB")


def test_a_swept_secret_is_not_a_label(plan):
    base = yaml.safe_load(yaml.safe_dump(plan.point().recipe))
    text = yaml.safe_dump({"base": base, "zip_override_z": {"environment": {"HF_TOKEN": ["hush-one", "hush-two"]}}})
    assert "hush" not in repr([point.facts for point in plan.points(text)])


def test_a_fractional_rate_reaches_the_client(plan):
    load = json.loads(plan.steps(benchmark={"req_rate": 0.5})["benchmark"].files["load.json"])
    assert (load["request_rate"], load["wait_for_go"]) == (0.5, True)


def test_simulation_needs_no_image_model_or_infrastructure(plan):
    point = plan.point(site={"simulate": True}, roles={"decode": {"gpus": 8}})
    assert [step.name for step in point.plan.steps if step.argv] == [
        "prefill-0",
        "decode-0",
        "decode-1",
        "frontend-0",
        "benchmark",
    ]
    assert (point.images, point.paths, point.facts.simulated, point.facts.nodes) == ((), {}, True, 5)


def test_local_refuses_real_workers_on_several_nodes(plan):
    assert "--local has one machine" in plan.findings(site={"local": True})[0]


@pytest.mark.parametrize(
    ("version", "route"), [("1.1.0", "/engine/start_profile"), ("1.6.1", "/engine/control/start_profile")]
)
def test_profiling_wraps_only_the_chosen_worker(plan, version, route):
    chosen = {"start_step": 5, "stop_step": 9, "capture_scope": "selected", "worker_index": 1}
    point = plan.point(profiling={"type": "nsys", "decode": chosen}, dynamo={"source": {"pypi": version}})
    assert [step.name for step in point.plan.steps if "nsys" in step.argv] == ["decode-1"]
    (call,) = json.loads(next(step for step in point.plan.steps if step.reports).files["load.json"])["before"]
    assert call["url"].endswith(route)
    assert (call["body"]["start_step"], call["body"]["num_steps"], point.facts.profiled) == (5, 4, True)


def test_vllm_and_trtllm_are_told_their_steps_at_launch(plan):
    profiling = {"type": "torch", "decode": {"start_step": 5, "stop_step": 9}}
    config = json.loads(flag(plan.steps(engine="vllm", profiling=profiling)["decode-0"], "--profiler-config"))
    assert (config["delay_iterations"], config["torch_profiler_dir"]) == (5, f"{tokens.LOGS}/profiles/decode")
    assert plan.steps(engine="trtllm", profiling=profiling)["decode-0"].env["TLLM_PROFILE_START_STOP"] == "5-9"


def test_packed_points_keep_workers_only_where_no_prompt_can_repeat(plan):
    def workers(name, **benchmark):
        return plan.steps(name=name, benchmark=benchmark)["decode-0"]

    assert workers("a", isl=64) == workers("b", isl=256)
    assert workers("a", seed=1) != workers("b", seed=1)


@pytest.mark.parametrize(("payload_mb", "pending_mb"), [(8, 64), (128, 128)])
def test_nats_may_hold_its_largest_message(plan, payload_mb, pending_mb):
    services = [{"name": "nats", "type": "nats", "options": {"max_payload_mb": payload_mb}}]
    config = yaml.safe_load(plan.steps(services=services)["nats"].files["nats.conf"])
    assert (config["max_payload"], config["max_pending"]) == (payload_mb << 20, pending_mb << 20)


@pytest.mark.parametrize(("tag", "release"), [("v0.5.8", "0.8.0"), ("v0.5.12-cu130", "1.2.1"), ("v1.0.1", "1.6.1")])
def test_the_default_dynamo_fits_the_image(plan, tag, release):
    assert (
        plan.steps(model={"container": f"lmsysorg/sglang:{tag}"})["install-dynamo-prefill-0"].argv[-2]
        == f"ai-dynamo=={release}"
    )


@pytest.mark.parametrize(("frontend", "path"), [("trtllm_serve", "/prometheus/metrics"), ("dynamo", "/metrics")])
def test_clients_are_told_the_metrics_that_we_scrape(plan, frontend, path):
    steps = plan.steps(engine="trtllm", frontend=frontend)
    urls = [step.scrape.url for step in steps.values() if step.worker is not None]
    assert steps["benchmark"].env["AIPERF_SERVER_METRICS_URLS"].split(",") == urls
    assert all(url.endswith(f">>{path}") for url in urls)


def test_the_serving_check_is_given_the_api_key_as_a_secret(plan):
    point = plan.point(environment={"OPENAI_API_KEY": "open-sesame"})
    (check,) = (step for step in point.plan.steps if step.name == "serving")
    assert check.env == {"OPENAI_API_KEY": tokens.secret("OPENAI_API_KEY")}


def test_later_loads_are_among_the_facts(plan):
    first, later = plan.point(evaluations=[{"type": "router", "prefix_ratios": [0.5]}]).facts.loads
    assert (first.benchmark, first.concurrencies, first.evaluation) == ("sa-bench", (4, 8), False)
    assert (later.benchmark, later.concurrencies, later.prefix_ratio, later.evaluation) == ("router", (20,), 0.5, True)


def test_a_standing_servers_tokenizer_is_read_from_the_host_when_there_is_no_image(plan):
    steps = plan.steps(model={"container": None}, site={"server": "http://127.0.0.1:8000"})
    planned = json.dumps([(step.argv, step.files) for step in steps.values()])
    assert "/models/small" in planned
    assert "=/model" not in planned.replace("=/models", "")


def test_nginx_is_found_in_its_image_by_a_user_who_is_not_root(plan):
    step = plan.steps(topology="1p5d")["nginx"]
    path_after_debians_profile = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
    path = subprocess.check_output([*step.wrapper, "printenv", "PATH"], env=path_after_debians_profile, text=True)
    assert "/usr/sbin" in path.strip().split(":")


def test_sharing_steps_changes_no_plan_of_the_published_sweep(shared):
    sweep = srtslurm.plan(shared / "corpus/recipes/pr175/recipes/gb300-fp4/glm5.yaml")
    assert [point.plan for point in sweep] == [point.planned.plan for point in sweep.valid_points]
    etcds = {id(step) for point in sweep for step in point.plan.steps if step.name == "etcd-password"}
    assert len(etcds) < len(sweep)
