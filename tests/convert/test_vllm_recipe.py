"""The importer's choices, mends and refusals, on a model file of our own."""

import pytest
import yaml

from srtslurm.convert.vllm_choice import ImportOptions
from srtslurm.convert.vllm_format import read
from srtslurm.convert.vllm_layers import parse
from srtslurm.convert.vllm_recipe import convert
from srtslurm.errors import UserError
from srtslurm.recipe.edits import merge

MODEL = """
meta:
  hardware: {h200: verified, h100: unsupported}
model:
  model_id: org/Model
  docker_image: {nvidia: {cu129: org/vllm:old, cu130: org/vllm:new}, amd: "org/rocm:nightly-0123456789abcdef"}
  base_args: [--kv-cache-dtype, fp8]
variants:
  default: {precision: fp8, vram_minimum_gb: 400}
  large: {precision: bf16, vram_minimum_gb: 2500}
  small: {precision: nvfp4, vram_minimum_gb: 100}
features:
  tools: {args: [--enable-auto-tool-choice]}
  drafts:
    default_mode: mtp
    modes:
      eagle: {args: [--spec-method, eagle], hardware: {default: unsupported, hopper: supported}}
      mtp: {args: [--spec-method, mtp]}
opt_in_features: [drafts]
compatible_strategies: [single_node_tp, single_node_dep, multi_node_tp, multi_node_dep, pd_cluster]
"""


@pytest.fixture
def run(tmp_path):
    def imported(hardware="h200", changes=None, **options):
        file = tmp_path / "model.yaml"
        file.write_text(yaml.safe_dump(merge(yaml.safe_load(MODEL), changes or {}), sort_keys=False))
        result = convert(read(str(file)), ImportOptions(hardware, **options))
        return yaml.safe_load(result.text), "\n".join(result.messages)

    return imported


def test_the_command_prints_a_recipe_that_passes_check(cli, tmp_path):
    (tmp_path / "model.yaml").write_text("\ufeff" + MODEL, encoding="utf-8", newline="\r\n")
    result = cli("import", "vllm-recipe", "model.yaml", "--hardware", "H200", "--feature", "drafts=eagle")
    assert "h200 is marked verified" in result.stderr and "container: org/vllm:new" in result.stdout
    (tmp_path / "recipe.yaml").write_text(result.stdout)
    cli("check", "recipe.yaml", "--strict")
    assert "did you mean h200?" in cli("import", "vllm-recipe", "model.yaml", "--hardware", "h2000", status=1).stderr
    cli("import", "magpie", "model.yaml", "--hardware", "h200", status=2)


def test_a_pruned_nightly_and_unverified_hardware_are_said(run):
    _, messages = run("mi325x")
    assert "warning: org/rocm:nightly-0123456789abcdef" in messages and "mi325x is not marked verified" in messages


def test_features(run):
    recipe, _ = run(features=["drafts"], without=["tools"])
    assert recipe["roles"]["agg"]["args"] == {"kv-cache-dtype": "fp8", "tensor-parallel-size": 8, "spec-method": "mtp"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "h100"}, r":4: error: the model is not offered on h100"),
        ({"variant": "larg"}, "did you mean large"),
        ({"variant": "small"}, "needs NVIDIA blackwell, not h200; use --variant default or large"),
        ({"variant": "large", "strategy": "single_node_tp"}, "needs 2500 GB, and 1 h200 node has 1128; it cannot fit"),
        ({"variant": "large"}, "2 h200 nodes have 2256; .* more --nodes"),
        ({"strategy": "single_node_tep"}, "not offered .* use one of: single_node_tp,"),
        ({"strategy": "single_node_tp", "nodes": 2}, "cannot have --nodes 2"),
        ({"features": ["draft"]}, "did you mean drafts"),
        ({"features": ["drafts=ngram"]}, "no mode of drafts is named ngram"),
        ({"hardware": "b200", "features": ["drafts=eagle"]}, "eagle is not offered"),
        ({"features": ["tools"], "without": ["tools"]}, "both on and off"),
        ({"changes": {"meta": {"tasks": ["omni"]}}}, "vLLM-Omni"),
        ({"changes": {"model": None}}, "model is missing; give a file in the format of"),
        ({"changes": {"model": {"base_args": "--a 1"}}}, r":\d+: error: model.base_args is .* not a list"),
        ({"changes": {"variants": {"default": {"tp": [1]}}}}, "variants.default.tp is a list, not a whole .* alone$"),
        ({"changes": {"model": {"base_args": ["stray"]}}}, "stray follows no flag"),
        ({"changes": {"model": {"base_args": ["--max-num-seqs", "many"]}}}, "not a whole number"),
        ({"changes": {"strategy_min_gpus": 16}, "strategy": "single_node_tp"}, "not offered"),
    ],
)
def test_refusals(run, options, message):
    with pytest.raises(UserError, match=message):
        run(**options)


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ({"variant": "large", "nodes": 4}, 32),
        ({"variant": "large", "hardware": "b200"}, 16),
        ({"nodes": 2}, 16),
        ({"changes": {"strategy_min_gpus": {"multi_node_tp": 16, "h200": 32}}}, 32),
    ],
)
def test_the_default_strategy_widens_to_the_nodes_needed(run, options, gpus):
    assert run(**options)[0]["roles"]["agg"]["args"]["tensor-parallel-size"] == gpus


def test_unknown_keys_are_reported_with_their_lines(run):
    changes = {"model": {"default_frontend": "rust"}, "features": {"tools": {"argz": []}}, "hardware_notes": {}}
    _, messages = run(changes=changes | {"dependencies": [{"command": "pip install x", "note": "why"}]})
    assert messages.count("unknown key") == 3 and "`pip install x`" in messages
    assert "unknown key features.tools.argz on line" in messages


def test_the_files_text_cannot_leave_a_comment(run):
    recipe, _ = run(changes={"dependencies": [{"command": "a\nsetup_script: one\u2028slurm: two"}]})
    assert "setup_script" not in recipe


def test_flags_that_only_the_guide_has_are_named(run):
    _, messages = run(changes={"guide": "vllm serve m \\\n  --kv-cache-dtype fp8 \\\n  --max-num-seqs 32\nls --all"})
    assert "guide also set max-num-seqs;" in messages


def test_pools_share_a_node_only_if_their_ranks_fit(run):
    assert run(strategy="pd_cluster")[0]["roles"]["decode"]["nodes"] == "colocate"
    changes = {"strategy_overrides": {"pd_cluster": {"decode": {"parallelism": "dep"}}}}
    recipe, messages = run(strategy="pd_cluster", changes=changes)
    assert "nodes" not in recipe["roles"]["decode"] and "each has its own" in messages
    assert "intra-node-data-parallel-size" not in recipe["frontend"]["args"]  # prefill has no ranks to name


def test_amd_pools_use_mori(run):
    recipe, _ = run("mi355x", strategy="pd_cluster")
    assert recipe["engine"]["connector"] == "moriio" and "Nixl" not in str(recipe)


def test_the_benchmark_fits_the_server(run):
    recipe, _ = run(changes={"model": {"base_args": ["--max-model-len=448", "--max-num-seqs", 4]}})
    assert recipe["benchmark"] == {"type": "sa-bench", "isl": 224, "osl": 224, "concurrencies": [1, 4]}


def test_a_checkouts_own_strategies_and_hardware_are_used(run, tmp_path):
    profiles = {"card": {"brand": "NVIDIA", "generation": ["ada"], "gpu_count": 2, "vram_gb": 500}}
    (tmp_path / "taxonomy.yaml").write_text(yaml.safe_dump({"hardware_profiles": profiles}))
    (tmp_path / "strategies").mkdir()
    (tmp_path / "strategies/single_node_tp.yaml").write_text("env: {FROM_STRATEGY: 1}")
    recipe, _ = run("card")
    assert recipe["resources"]["gpus_per_node"] == 2 and recipe["roles"]["agg"]["env"] == {"FROM_STRATEGY": "1"}


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (["--max-model-len auto"], {"max-model-len": "auto"}),
        (["--block_size=1", "--block-size", "64"], {"block-size": 64}),
        (["--tensor-parallel-size", "8", "-tp", "2"], {"tensor-parallel-size": 2}),
        (["--no-a", "--a", "--b", "--no-b"], {"a": True, "no-b": True}),
        (["--seed", "-1", "", "--share", "0.90", "--id", "007"], {"seed": -1, "share": "0.90", "id": "007"}),
        (["--names", "a", "b", "-cc.use_x=True"], {"names": ["a", "b"], "-cc.use_x": "True"}),
    ],
)
def test_flags_are_read_as_vllm_reads_them(words, flags):
    assert parse(words) == flags
