"""What we launch for an imported recipe, against the commands that vllm-project/recipes' own builder gives."""

import functools
import gzip
import json
import random
import re
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from srtslurm.convert import vllm_format
from srtslurm.convert.vllm_choice import ImportOptions, choose, features
from srtslurm.convert.vllm_recipe import convert
from srtslurm.errors import UserError
from srtslurm.planning.checks.examine import examine
from srtslurm.recipe import document
from srtslurm.recipe.expand import expand
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site

SITE = Site(Cluster())
WIRING_FLAGS = re.compile(
    r"--(host|port|nnodes|node-rank|master-\w+|headless|device-ids|data-parallel-(address|rpc-port))"
)
WIRING_ENV = re.compile(r"\w+_VISIBLE_DEVICES|VLLM_NIXL_SIDE_\w+|\w+_SOCKET_IFNAME|HEAD_NODE_IP|VLLM_(PORT|HOST_IP)")
RANKING = ("--data-parallel-size-local", "--data-parallel-start-rank", "--data-parallel-hybrid-lb")

read = functools.cache(vllm_format.read)


@pytest.fixture(scope="module")
def cases(shared):
    folder = shared / "corpus/vllm-recipes"
    with gzip.open(folder / "expected.jsonl.gz", "rt") as lines:
        return [case | {"model_file": str(folder / case["model_file"])} for case in map(json.loads, lines)]


def flags_of(argv, start=3):
    """Flag to values, as vLLM's parser sees them."""
    flags = {}
    for word in argv[start:]:
        if word.startswith("-"):
            name, *values = re.split("[= ]", word, maxsplit=1)
            head, dot, field = name.partition(".")
            name = head.replace("_", "-") + dot + field
            flags.pop(f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}", None)
            flags[name] = values
        else:
            values.append(word)
    return {name: values for name, values in flags.items() if not WIRING_FLAGS.fullmatch(name)}


def env_of(env):
    return {name: value for name, value in env.items() if not WIRING_ENV.fullmatch(name)}


def gpus_of(flags):
    tp, pp, dp = (int(flags.get(f"--{kind}-parallel-size", [1])[0]) for kind in ("tensor", "pipeline", "data"))
    return tp * pp * dp


def compare(case):
    """Returns what became of the case."""
    source, amd = read(case["model_file"]), case["hardware"].startswith("mi")
    options = ImportOptions(case["hardware"], case["variant"], case["strategy"])
    choice = choose(source, options)
    assert [name.partition("=")[0] for name in features(choice, options)] == case["features"]
    if case["recommended"] and case["fits_one_node"]:
        assert choose(source, replace(options, strategy="")).strategy == case["strategy"]
    theirs = [process for process in case["roles"] if process["role"] != "router"]
    nodes = max(-(-gpus_of(flags_of(process["argv"])) // choice.profile.gpu_count) for process in theirs)
    if choice.variant.vram_minimum_gb > nodes * choice.profile.vram_gb:
        with pytest.raises(UserError, match="cannot fit"):
            convert(source, options)
        return "refused"

    imported = convert(source, options)
    assert (f"{case['hardware']} is marked verified" in imported.text) == case["verified"]
    (point,) = expand(document.parse(imported.text, "imported.yaml"))
    steps = examine(point, SITE).planned.plan.steps
    for process in theirs:
        role = process["role"] if case["pd_nodes"] else "agg"
        workers = [step for step in steps if step.role == role]
        step = workers[min(process["rank"], len(workers) - 1)]
        flags, expected, env = flags_of(step.argv), flags_of(process["argv"]), env_of(process["env"])
        assert step.container.image == case["image"]
        assert list(step.argv[:3]) == process["argv"][:3]
        assert sum(len(step.gpus) for step in workers) == gpus_of(expected)
        if "--served-model-name" not in expected:
            del flags["--served-model-name"]
        if len(workers) == 1 or RANKING[2] not in expected or "follows the flags" in imported.text:
            flags, expected = ({k: v for k, v in given.items() if k not in RANKING} for given in (flags, expected))
        else:
            expected.setdefault(RANKING[1], ["0"])
        if amd:
            env = {"VLLM_ROCM_USE_AITER": "0", "HSA_NO_SCRATCH_RECLAIM": "1"} | env
        if amd and case["pd_nodes"]:
            assert "NixlConnector" in expected.pop("--kv-transfer-config")[0]
            assert "MoRIIOConnector" in flags.pop("--kv-transfer-config")[0]
            env["VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"] = "1"
        assert flags == expected
        ours = env_of(step.env)
        if ours.get("HF_HUB_CACHE", "").startswith("<<dir:"):  # where our job puts the model that it has fetched
            del ours["HF_HUB_CACHE"]
        assert ours == env
    if case["pd_nodes"]:
        ours, router = flags_of(next(s.argv for s in steps if s.role == "frontend"), 1), case["roles"][-1]["argv"]
        for name in ("--policy", "--intra-node-data-parallel-size"):
            assert ours.get(name, ["1"]) == flags_of(router, 1)[name]
    their_nodes = sum((case["pd_nodes"] or {}).values()) or case["node_count"]
    if len({step.nodes for step in steps if step.worker is not None}) != their_nodes:
        assert "each has its own" in imported.text or "follows the flags" in imported.text
        return "same flags, on the nodes that they need"
    return "same"


def run(cases):
    outcomes = Counter()
    for case in cases:
        try:
            outcomes[compare(case)] += 1
        except (AssertionError, UserError) as error:
            name = [case[key] for key in ("model_file", "hardware", "variant", "strategy")]
            raise AssertionError(f"{name}: {error}") from error
    return outcomes


def test_a_sample_of_each_strategy(cases):
    shuffled, taken = random.Random(7).sample(cases, len(cases)), Counter()
    sample = []
    for case in shuffled:
        taken[kind := (case["strategy"], case["fits_one_node"], str(case["pd_nodes"]))] += 1
        sample += [case] * (taken[kind] <= 25)
    assert len(run(sample)) == 3


@pytest.mark.slow
def test_every_case(cases):
    assert run(cases) == {"same": 5083, "same flags, on the nodes that they need": 126, "refused": 50}


def test_a_file_on_its_own_imports_as_it_does_in_a_checkout(cases, tmp_path):
    firsts = {(case["strategy"], case["hardware"]): case for case in cases if case["fits_one_node"]}
    for case in firsts.values():
        source, options = read(case["model_file"]), ImportOptions(case["hardware"], case["variant"], case["strategy"])

        shutil.copy(case["model_file"], tmp_path / "alone.yaml")
        alone = vllm_format.read(str(tmp_path / "alone.yaml"))
        assert source.checkout and not alone.checkout
        one, other = (document.parse(convert(given, options).text, "").data for given in (source, alone))
        assert one == other
    for name, ours in alone.profiles.items():
        theirs = source.profiles[name]
        assert (ours.brand, ours.family, ours.gpu_count) == (theirs.brand, theirs.family, theirs.gpu_count)
        assert ours.vram_gb == theirs.vram_gb
