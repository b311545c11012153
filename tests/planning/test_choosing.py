"""Choosing among a file's points, repeating them, and finishing a fragment."""

import json

import pytest
import yaml

import srtslurm
from srtslurm import sweep
from srtslurm.errors import UserError
from srtslurm.recipe.edits import merge, parse_set, parse_unset
from srtslurm.site.cluster import Cluster
from tests.planning.recipes import RECIPE, SCHEMA_1, flag

VARIANTS = {
    "schema": 2,
    "base": RECIPE,
    "override_long": {"benchmark": {"isl": 4096}},
    "zip_override_scale": {"topology": ["1p1d", "1p2d", "1p3d", "1p4d"]},
    "override_grid": {"sweep": {"osl": [8, 16, 32]}, "benchmark": {"osl": "{osl}"}},
}
GRID = merge(RECIPE, {"sweep": {"osl": [8, 16]}, "topology": ["1p1d", "1p3d"], "benchmark": {"osl": "{osl}"}})


@pytest.fixture
def write(tmp_path):
    def write(name, data):
        (tmp_path / name).write_text(data if isinstance(data, str) else yaml.safe_dump(data, sort_keys=False))
        return str(tmp_path / name)

    return write


def plan(*sources, edits=(), cluster=None, **options):
    return sweep.plan(sources, edits, cluster=Cluster(**cluster or {}), **options)


@pytest.mark.parametrize(
    ("recipe", "selector", "places"),
    [
        (VARIANTS, "scale[0,2]", "scale0 scale2"),
        (VARIANTS, "zip_override_scale[1-3]", "scale1 scale2 scale3"),
        (VARIANTS, "long,scale[3, 0]", "long0 scale0 scale3"),
        (VARIANTS, "grid[1]", "grid1"),
        (VARIANTS, "demo_scale_2", "scale2"),
        (VARIANTS, "demo_scale_2_repeat1", "scale2"),
        (VARIANTS, "demo_grid_osl32,base", "base0 grid2"),
        (VARIANTS, "*_osl*", "grid0 grid1 grid2"),
        (GRID, "[0,3]", "demo0 demo3"),
        (GRID, "demo[2]", "demo2"),
        (GRID, "demo_1p3d_*", "demo2 demo3"),
    ],
)
def test_a_selected_point_is_as_it_is_in_the_whole_file(write, recipe, selector, places):
    file = write("a.yaml", recipe)
    chosen = plan(f"{file}:{selector}")
    assert " ".join(f"{facts.group}{facts.zip_index}" for facts in chosen.facts) == places
    whole = {(facts.group, facts.zip_index): facts for facts in plan(file).facts}
    for facts in (facts for facts in chosen.facts if facts.group != "base"):
        same = whole[facts.group, facts.zip_index]
        assert (facts.name, facts.planned()) == (same.name, same.planned())
    assert chosen.is_partial


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("scale[0,4]", "scale has no point 4"),
        ("grid[3]", "grid has no point 3"),
        ("long,scael", "matches scael; did you mean scale"),
        ("demo_scale_7", "matches demo_scale_7"),
    ],
)
def test_every_part_of_a_selector_must_match(write, selector, message):
    with pytest.raises(UserError, match=message):
        plan(f"{write('a.yaml', VARIANTS)}:{selector}")


def test_max_gpus_leaves_out_larger_points_and_counts_them(cli, write):
    done = cli("dry-run", "--json", write("a.yaml", VARIANTS) + ":scale", "--max-gpus", "12")
    assert [json.loads(line)["topology"] for line in done.stdout.splitlines()] == ["1p1d", "1p2d"]
    assert "left out 2 of 4 points, which have more than 12 GPUs" in done.stderr
    with pytest.raises(UserError, match="every point has more than 4 GPUs"):
        plan(GRID, max_gpus=4)


def test_each_repeat_is_a_point_with_its_own_measurements():
    thrice = plan(merge(RECIPE, {"repeat": 3})).facts
    assert [(facts.name, facts.recipe_name, facts.group, facts.zip_index, facts.repeat) for facts in thrice] == [
        ("demo", "demo", "demo", 0, 0),
        ("demo_repeat1", "demo", "demo", 0, 1),
        ("demo_repeat2", "demo", "demo", 0, 2),
    ]
    assert len({measurement.id for facts in thrice for measurement in facts.planned()}) == 6
    assert thrice[0] == plan(RECIPE).facts[0]


@pytest.mark.slow
def test_packed_repeats_start_their_own_workers_and_a_run_can_be_given_more(tmp_path):
    recipe = merge(RECIPE, {"repeat": 2, "topology": "1p1d", "benchmark": {"concurrencies": [2]}})
    run = srtslurm.submit(recipe, output=tmp_path / "run", local=True, simulate=True, pack=True)
    assert run.wait()
    run = srtslurm.submit(recipe, extend=run.path, set={"repeat": 3}, local=True, simulate=True)
    assert run.wait()
    rows = run.results()
    assert sorted(zip(rows["repeat"], rows["status"], strict=True)) == [(0, "ok"), (1, "ok"), (2, "ok")]
    assert len(list(run.path.glob("points/*/logs/decode-0*"))) == 3
    assert not any(log.is_symlink() for log in run.path.glob("points/*/logs/decode-0*"))


FRAGMENT = {"schema": 2, "name": "part", "topology": "1p1d", "benchmark": {"env": {"ISL": "8"}}}
DEFAULTS = {
    "model": {"path": "/models/usual", "container": "org/engine:v1.2"},
    "benchmark": {"type": "custom", "command": "measure", "env": {"ISL": "1", "OSL": "2"}},
    "environment": {"A": "usual", "B": "usual"},
}


def test_defaults_go_beneath_the_recipe_its_variants_and_edits(write):
    bundle = {"base": FRAGMENT, "override_a": {"environment": {"A": None}}}
    site = write("site.yaml", DEFAULTS | {"slurm": {"account": "site"}})
    lane = write("lane.yaml", {"model": {"path": "/models/lane"}})
    edits = [parse_unset("environment.B"), parse_set("environment.C=edited")]
    planned = plan(bundle, edits=edits, defaults=[lane], cluster={"recipe_defaults": site})
    (recipe,) = (point.recipe for point in planned)
    assert recipe["model"] == {"path": "/models/lane", "container": "org/engine:v1.2"}
    assert recipe["benchmark"] == {"type": "custom", "command": "measure", "env": {"ISL": "8", "OSL": "2"}}
    assert (recipe["environment"], recipe["slurm"]) == ({"C": "edited"}, {"account": "site"})
    assert not [finding for finding in planned.findings if finding.level == "warning"]


def test_defaults_for_another_type_are_left_out(write):
    (point,) = plan(RECIPE, defaults=[write("d.yaml", DEFAULTS)])
    assert point.recipe["benchmark"] == RECIPE["benchmark"]


def test_a_mistake_in_the_defaults_is_reported_there(write):
    with pytest.raises(UserError, match=r"d\.yaml:3: error: demo: unknown key slurm.acount"):
        plan(write("a.yaml", RECIPE), defaults=[write("d.yaml", "slurm:\n  partition: a\n  acount: b\n")])
    with pytest.raises(UserError, match=r"d\.yaml:1: error: .*other schema"):
        plan(write("a.yaml", SCHEMA_1), defaults=[write("d.yaml", "roles: {decode: {env: {FOO: '2'}}}\n")])


def test_the_cluster_file_fills_in_fabric_and_dram():
    decode = {
        "env": {"NICS": "@fabric.rdma-devices", "HOST_GB": "@dram.total-gb"},
        "args": {"hicache-size": "@dram.per-gpu-gb", "extra": '{"bytes": "@dram.per-gpu-bytes"}'},
    }
    cluster = {"fabric": {"rdma-devices": ["mlx5_0", "mlx5_1"]}, "dram": {"total-gb": 800}}
    (point,) = plan(merge(RECIPE, {"roles": {"decode": decode}}), cluster=cluster)
    step = next(step for step in point.plan.steps if step.role == "decode")
    assert (step.env["NICS"], step.env["HOST_GB"], flag(step, "--hicache-size")) == ("mlx5_0,mlx5_1", "800", "200")
    assert json.loads(flag(step, "--extra")) == {"bytes": 200 * 10**9}


def test_resolved_files_plan_as_their_points_do(cli, write, tmp_path):
    file = write("a.yaml", merge(VARIANTS, {"base": {"environment": {"V": "008"}}}))
    cli("resolve-override", "-f", f"{file}:long,scale[1],grid[2]", "--set", "benchmark.isl=77")
    written = sorted(tmp_path.glob("a_*.yaml"))
    assert [path.name for path in written] == ["a_grid_2.yaml", "a_long.yaml", "a_scale_1.yaml"]
    expected = plan(f"{file}:long,scale[1],grid[2]", edits=[parse_set("benchmark.isl=77")])
    assert [point.plan for point in plan(*written)] == [point.plan for point in expected]
    written[1].write_text("mine\n")
    assert "would be lost" in cli("resolve-override", "-f", file, status=1).stderr
    assert written[1].read_text() == "mine\n"


def test_dry_run_shows_commands_and_no_secret(cli, write):
    secret = "environment.HF_TOKEN=madeup-0123456789"
    text = cli("dry-run", "--commands", write("a.yaml", RECIPE), "--set", secret, "--set", "environment.A=b c").stdout
    decode = text.partition("## decode-1")[2].partition("\n## ")[0]
    for part in ("srun", "--container-image=org/engine:v1.2", "/models/small:/model", "A='b c'", "dynamo.sglang"):
        assert part in decode
    assert "madeup" not in text


def test_a_type_that_is_swept_on_its_own_has_a_column():
    variants = {"base": RECIPE, "zip_override_a": {"engine": ["sglang", "vllm"], "repeat": [1, 2]}}
    assert [facts.settings for facts in plan(variants).facts] == [
        {"engine.type": e} for e in ("sglang", "vllm", "vllm")
    ]


def test_the_commands_of_a_sweep_are_those_of_its_points_alone(cli, write):
    varied = {"topology": ["1p2d", "1p2d", "1p3d"], "roles": {"decode": {"args": {"page-size": [16, 32, 32]}}}}
    file = write("a.yaml", {"base": RECIPE, "zip_override_z": varied})
    alone = [cli("dry-run", "--commands", f"{file}:z[{index}]").stdout for index in range(3)]
    assert cli("dry-run", "--commands", file).stdout == "".join(alone)
