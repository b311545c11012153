"""The shipped sweeps plan what the recipes that they were written from plan."""

import json
import re
from pathlib import Path

import yaml

from srtslurm.planning.checks.examine import examine
from srtslurm.recipe import document
from srtslurm.recipe.expand import expand
from srtslurm.recipe.model import Recipe
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site

CONFIGS = Path(__file__).parents[2] / "configs"
TRTLLM = sorted(CONFIGS.glob("*-glm5-trtllm-*.yaml"))


def plan(files):
    site = Site(Cluster())
    verdicts = [examine(point, site) for file in files for point in expand(document.read(str(file)))]
    assert all(verdict.planned for verdict in verdicts)
    return verdicts


def benchmark(verdict):
    """With defaults filled in."""
    return Recipe.model_validate(verdict.planned.recipe).benchmark.model_dump()


def launched(step):
    """A step, with its YAML files as data, since the order of their keys means nothing."""
    files = {name: yaml.load(text, yaml.CSafeLoader) for name, text in step.files.items() if name.endswith(".yaml")}
    if "load.json" in step.files:  # the salt of its prompts is the point's name, and ours have other names
        files["load.json"] = json.loads(step.files["load.json"]) | {"prompt_salt": ""}
    return vars(step) | {"files": step.files | files}


def test_four_sweeps_plan_the_66_tensorrt_llm_recipes(shared):
    def by_deployment(verdicts):
        facts = [verdict.planned.facts for verdict in verdicts]
        keys = [
            (f.gpu_type, f.loads[0].isl, f.topology, f.decode.tp, f.decode.max_batch, f.spec_decoding) for f in facts
        ]
        assert len(set(keys)) == len(keys) == 66
        return dict(zip(keys, verdicts, strict=True))

    ours, theirs = by_deployment(plan(TRTLLM)), by_deployment(plan(shared.glob("corpus/recipes/pr48/**/*.yaml")))
    assert ours.keys() == theirs.keys()
    for key, published in theirs.items():
        one, other = ours[key].planned, published.planned
        assert benchmark(ours[key]) == benchmark(published), key
        assert one.allocation == other.allocation, key
        assert [launched(step) for step in one.plan.steps] == [launched(step) for step in other.plan.steps], key


def test_derived_graph_sizes_are_those_typed_in_the_published_files(shared):
    """Read without our planner, which would otherwise be on both sides of the comparison."""
    files = (shared / "corpus/recipes/pr48").rglob("*.yaml")
    theirs = [yaml.load(file.read_bytes(), yaml.CSafeLoader)["backend"]["trtllm_config"]["decode"] for file in files]
    steps = [next(step for step in verdict.planned.plan.steps if step.role == "decode") for verdict in plan(TRTLLM)]
    ours = [launched(step)["files"]["trtllm_decode.yaml"] for step in steps]
    assert sorted(json.dumps(one, sort_keys=True) for one in ours) == sorted(
        json.dumps(one, sort_keys=True) for one in theirs
    )


def test_the_tensorrt_llm_sweeps_are_short():
    text = "".join(file.read_text() for file in TRTLLM)
    assert len(text.splitlines()) < 900
    assert set(re.findall(r"batch_sizes: (\w*)", text)) == {"auto"}


def test_two_sweeps_plan_the_13_sglang_points(shared):
    def workers(verdict):
        """A JSON flag may be spaced in any way."""
        return [
            (step.name, step.nodes, step.gpus, step.env, [json.loads(w) if w[:1] == "{" else w for w in step.argv])
            for step in verdict.planned.plan.steps
            if step.worker is not None
        ]

    def by_point(verdicts):
        return {(verdict.planned.facts.group, verdict.planned.facts.zip_index): verdict for verdict in verdicts}

    ours = by_point(plan(CONFIGS.glob("gb300-fp4-glm5-?k1k.yaml")))
    theirs = by_point(plan(shared.glob("corpus/recipes/pr175/**/*.yaml")))
    assert len(ours) == 13 and ours.keys() == theirs.keys()
    for key, published in theirs.items():
        assert workers(ours[key]) == workers(published), key
        assert ours[key].planned.facts.nodes == published.planned.facts.nodes, key
        assert benchmark(ours[key]) == benchmark(published), key
