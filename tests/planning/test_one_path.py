"""Planning from Python: dicts, edits, findings, threads, and the names that a run gives its points."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml

from srtslurm import load_results, sweep
from srtslurm.recipe.edits import from_mapping, merge, parse_set
from srtslurm.recipe.findings import InvalidRecipeError
from srtslurm.site.cluster import Cluster
from tests.planning.recipes import RECIPE


def plan(*sources, edits=()):
    return sweep.plan(sources, edits, cluster=Cluster())


def write(path, recipe):
    path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return path


def test_a_dict_and_its_file_give_the_same_plan(tmp_path):
    (from_file,) = plan(write(tmp_path / "recipe.yaml", RECIPE))
    (from_dict,) = plan(RECIPE)
    assert from_dict.plan == from_file.plan
    assert from_dict.facts.planned() == from_file.facts.planned()


def test_a_dict_may_hold_paths_tuples_ranges_and_numpy_values():
    changes = {
        "model": {"path": Path("/models/big")},
        "benchmark": {"isl": np.int64(64), "concurrencies": 2 ** np.arange(3)},
        "sweep": {"osl": range(8, 10)},
        "environment": {"ON": True, "TIME": "4:00:00", "VERSION": "1.10"},
    }
    points = plan(merge(RECIPE, changes), edits=from_mapping({"benchmark.osl": "{osl}"})).points
    assert [(load.isl, load.osl, load.concurrencies) for point in points for load in point.facts.loads] == [
        (64, 8, (1, 2, 4)),
        (64, 9, (1, 2, 4)),
    ]
    assert points[0].recipe["model"]["path"] == "/models/big"
    assert points[0].recipe["environment"] == {"ON": "true", "TIME": "4:00:00", "VERSION": "1.10"}


def test_edits_apply_in_order_and_leave_the_callers_dict_alone():
    before = json.dumps(RECIPE)
    edits = [*from_mapping({"roles.decode": None, "roles.decode.args": {"tp-size": 2}}), parse_set("benchmark.isl=7")]
    (point,) = plan(RECIPE, edits=edits)
    assert point.recipe["roles"]["decode"] == {"args": {"tp-size": 2}}
    assert point.facts.loads[0].isl == 7
    assert json.dumps(RECIPE) == before


def test_an_invalid_recipe_raises_its_findings_and_prints_nothing(capfd):
    faulty = merge(RECIPE, {"benchmark": {"isl": "long"}, "model": {"container": "org/engine:latest"}})
    with pytest.raises(InvalidRecipeError) as raised:
        plan(faulty, "absent.yaml")
    findings = [each for each in pickle.loads(pickle.dumps(raised.value)).findings if each.level != "note"]
    assert [(finding.level, finding.where) for finding in findings] == [
        ("warning", "dict['model']['container']"),
        ("error", "absent.yaml"),
        ("error", "dict['benchmark']['isl']"),
    ]
    assert capfd.readouterr() == ("", "")


def test_what_is_no_recipe_is_refused():
    endless = dict(RECIPE)
    endless["x-self"] = endless
    for source, cause in ((endless, "past the limit"), ({"name": {1}}, "name is a set"), (7, "give a path or a dict")):
        with pytest.raises(InvalidRecipeError, match=cause):
            plan(source)


def test_threads_plan_alike():
    grid = merge(RECIPE, {"topology": ["1p1d", "1p2d", "2p3d"]})
    with ThreadPoolExecutor(4) as pool:
        sweeps = list(pool.map(plan, [grid] * 8))
    assert len(sweeps[0]) == 3
    assert all(each.points == sweeps[0].points for each in sweeps)


def test_a_dry_run_names_points_as_the_run_does(tmp_path):
    files = [write(tmp_path / f"{name}.yaml", merge(RECIPE, {"topology": name})) for name in ("1p1d", "1p2d")]
    command = [Path(sys.executable).with_name("srtslurm"), "dry-run", "--json", *files, "--output", tmp_path / "run"]
    lines = list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))
    shown = [(line["group"], line["name"], line["point"]) for line in lines]
    assert shown == [("1p1d/demo", "demo", "demo"), ("1p2d/demo", "demo", "demo~2")]
    rows = load_results(tmp_path / "run").reset_index()[["group", "name", "point"]].drop_duplicates()
    assert list(rows.itertuples(index=False, name=None)) == shown
    assert sorted(path.name for path in (tmp_path / "run/points").iterdir()) == ["demo", "demo~2"]
