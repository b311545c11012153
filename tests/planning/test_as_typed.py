"""What was typed is what runs, or else a message names the cause."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from srtslurm import sweep
from srtslurm.errors import UserError
from srtslurm.recipe.edits import from_mapping
from srtslurm.site.cluster import Cluster
from tests.planning.recipes import SCHEMA_1, flag

TEXT = """\
schema: 2
name: demo
model: {path: /models/small, container: "org/engine:v1.2"}
topology: 1a
frontend: sglang
benchmark: {type: sa-bench, isl: 128, osl: 32, concurrencies: [4, 8]}
roles:
  agg:
    args:
      tensor-parallel-size: 4
"""


def worker(point):
    return next(step for step in point.plan.steps if step.worker is not None)


def test_edits_apply_in_the_order_typed(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(TEXT + "      page-size: 64\n")

    def argv(*edits):
        return json.loads(cli("dry-run", "--json", "a.yaml", *edits).stdout)["steps"][0]["argv"]

    unset = ("--unset", "roles.agg.args")
    set_ = ("--set=roles.agg.args.tensor-parallel-size=8",)
    assert argv(*unset, *set_)[-2:] == ["--tensor-parallel-size", "8"]
    assert "--page-size" not in argv(*unset, *set_)
    assert "--tensor-parallel-size" not in argv(*set_, *unset)
    again = ("--set", "benchmark.type=sa-bench", "--set", "benchmark.isl=5", "--set", "benchmark.osl=6")
    line = json.loads(
        cli("dry-run", "--json", "a.yaml", "--unset", "benchmark", *again, "--set", "benchmark.concurrencies=2").stdout
    )
    assert (line["benchmark"], line["isl"], line["concurrencies"]) == ("sa-bench", 5, [2])


def test_an_edit_of_a_nested_flag_keeps_its_neighbours_in_schema_1(plan):
    text = SCHEMA_1.replace(
        "      context-length", "      model-loader-extra-config: {a: 1, b: 2}\n      context-length"
    )
    steps = plan.steps(text, sets=["roles.decode.args.model-loader-extra-config.b=3"])
    assert json.loads(flag(steps["decode-0"], "--model-loader-extra-config")) == {"a": 1, "b": 3}


def test_a_grids_value_keeps_its_spelling_in_text_and_its_type_elsewhere(plan):
    text = TEXT.replace("v1.2", "v{v}") + '      mem-fraction-static: "{share}"\n'
    text += 'environment: {V: "{v}"}\nsweep: {v: [0.9, 0.10, 007], share: 0.80}\n'
    points = plan.points(text)
    assert [worker(point).container.image for point in points] == [f"org/engine:v{v}" for v in ("0.9", "0.10", "007")]
    assert [worker(point).env["V"] for point in points] == ["0.9", "0.10", "007"]
    assert points[1].facts.name == "demo_v0.10_share0.8"
    assert points[1].facts.settings == {"v": "0.10", "share": 0.8}
    assert points[1].recipe["roles"]["agg"]["args"]["mem-fraction-static"] == 0.8
    (edited,) = plan.points(text, sets=["sweep.v=[1.20]"])
    assert worker(edited).container.image == "org/engine:v1.20"
    yaml.safe_dump([point.recipe for point in points])  # nothing of ours is left in them


@pytest.mark.parametrize("by_edit", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("args.served-model-name", "3.10", "3.10"),
        ("args.tokenizer-revision", "0123456", "0123456"),
        ("args.tool-call-parser", '"off"', "off"),
        ("extra_args", "[--level, 1.10, --verbosity, off]", "1.10"),
        ("extra_args", "[--level, 1.10, --verbosity, off]", "off"),
    ],
)
def test_labels_and_words_keep_their_spelling(plan, key, value, word, by_edit):
    line = f"    {key.replace('args.', '  ')}: {value}\n"
    point = plan.point(TEXT, sets=[f"roles.agg.{key}={value}"]) if by_edit else plan.point(TEXT + line)
    assert word in worker(point).argv


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("/models/small", "\u201c/models/small\u201d", ":3: error: curly quotes"),
        ("/models/small", "\u2018/models/small\u2019", ":3: error: curly quotes"),
        ("/models/small", "/models/small\u200b", ":3: error: the text holds an invisible"),
        ("name: demo", "name: demo\xa0", ":2: error: the text holds a no-break space"),
        ("size: 4", "size: 4\n      \u2013page-size: 4", ":11: error: a long dash"),
        ("size: 4", "size: 4\n      reasoning-parser: off", ':11: error: reasoning-parser: off could be .*"off"'),
        ("size: 4", "size: 4\n      tool-choice: No", ":11: error: tool-choice: No could be"),
        ("size: 4", 'size: 4\n      level: "{a}"\nsweep: {a: [low, off]}', ":12: error: level: off could be"),
        ("[4, 8]", "[1,024]", ":6: error: 1,024 could be one number or two; write 1024"),
        ("[4, 8]", "[512, 8,192]", ":6: error: 8,192 could be one number or two"),
        ("[4, 8]", '"512x16,384"', "16,384 could be one number or two"),
        ("size: 4", "size: 4\n      extra: {share: 0,85}", ":11: error: a comma cuts a number short"),
        ("size: 4", "size: 4\n    env: {NIC: '@fabric.socket-ifname'}", ":11: error: .*@fabric.socket-ifname is a"),
        ("size: 4", "size: 4\n      size: '@storage.size'", ":11: error: .*@storage.size is another tool's"),
        ("v1.2", "{{ tag }}", ":3: error: .*{{ tag }} is another tool's"),
        ("size: 4", "size: 4\n    env: {A: '${{ inputs.a }}'}", ":11: error: .*inputs.a"),
    ],
)
def test_a_slip_of_typing_or_pasting_is_an_error_that_names_it(plan, old, new, cause):
    plan.file.write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(UserError, match=cause):
        sweep.plan([plan.file], cluster=Cluster())


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("model.path=\u201c/m\u201d", "curly quotes"),
        ("roles.agg.args.level=off", "a switch or a word"),
        ("benchmark.concurrencies=[1,024]", "one number or two"),
    ],
)
def test_an_edit_is_read_as_a_file_is(plan, edit, cause):
    with pytest.raises(UserError, match=cause):
        plan.review(TEXT, sets=[edit])


def test_bench_reads_concurrencies_as_a_recipe_does(cli):
    lengths = ("--isl", "8", "--osl", "8", "--tokenizer", "./absent")
    done = cli("bench", "--url", "http://127.0.0.1:1", "--model", "m", *lengths, "--concurrency", "1,024", status=2)
    assert "1,024 could be one number or two" in done.stderr


def test_what_is_plain_is_left_alone(plan):
    text = TEXT.replace("[4, 8]", "[64,128,256]") + "      enable-metrics: no\n      trust-remote-code: yes\n"
    text += "      chat-template: '{{ messages }}'\n    env: {MODE: off, NOTE: caf\u00e9}\n"
    (point,), findings = plan.review(text)
    assert not findings
    assert point.facts.loads[0].concurrencies == (64, 128, 256)
    assert "--trust-remote-code" in worker(point).argv and "--enable-metrics" not in worker(point).argv
    assert worker(point).env["MODE"] == "off"
    (point,) = sweep.plan([plan.file], from_mapping({"roles.agg.args.level": "off"}), cluster=Cluster())
    assert flag(worker(point), "--level") == "off"


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        ("roles.agg.env.PATH=/opt/bin:$PATH", "no shell expands $PATH"),
        ("roles.agg.args.download-dir=${SCRATCH}/hub", "no shell expands ${SCRATCH}"),
        ("slurm.account=<YOUR_ACCOUNT>", "looks like a placeholder"),
        ("slurm.time_limit=4:00", "as 4 minutes"),
        ("benchmark.random_range_ratio=0", "random_range_ratio"),
        ("benchmark.req_rate=0", "req_rate"),
    ],
)
def test_a_value_that_srtctl_runs_and_few_mean_is_a_warning(plan, edit, warning):
    points, findings = plan.review(TEXT, sets=[edit])
    assert len(points) == 1
    assert [warning in str(finding) for finding in findings if finding.level == "warning"] == [True]


@pytest.mark.parametrize(
    "benchmark",
    [
        {"type": "sa-bench", "isl": 0, "osl": 0, "dataset_name": "custom", "dataset_path": "/d", "concurrencies": 1},
        {"type": "sa-bench", "isl": 1, "osl": 1, "concurrencies": 1, "slow_down_sleep_time": 0, "num_warmup_mult": 0},
        {"type": "mmlu", "num_examples": 0, "max_tokens": 0, "repeat": 0, "num_threads": 0},
        {"type": "gsm8k", "top_k": 0, "top_p": 0, "temperature": 0, "num_shots": 0},
        {"type": "longbenchv2", "max_context_length": 0},
    ],
)
def test_no_value_that_srtctl_runs_is_refused_for_its_range(plan, benchmark):
    assert plan.points(yaml.safe_dump(yaml.safe_load(TEXT) | {"benchmark": benchmark}), sets=["slurm.time_limit=0"])


def test_a_finding_names_its_key_as_the_file_spells_it(plan):
    (error,) = plan.findings(SCHEMA_1.replace("context-length: 4096", "context_length: 64"))
    assert error.endswith("raise it [backend.sglang_config.decode.context_length]")


TRTLLM = "engine: trtllm\nfrontend: dynamo\nroles: {agg: {args: {cuda_graph_config: {batch_sizes: auto}, %s}}}\n"
HEAD = TEXT.partition("frontend")[0]
LONG = "a" * 500_000
TOO_LARGE = {
    "nodes": HEAD.replace("1a", "512p513d") + "roles: {prefill: {gpus: 4}, decode: {gpus: 4}}\n",
    "stated-nodes": HEAD + "roles: {agg: {gpus: 4, nodes: 1000000000}}\n",
    "node-size": HEAD + "resources: {gpus_per_node: 1000000000}\n",
    "parallelism": TEXT.replace("size: 4", "size: 1000000000"),
    "data-parallelism": HEAD + "engine: vllm\nroles: {agg: {gpus: 4, args: {data-parallel-size: 1000000000000}}}\n",
    "batch-cap": HEAD + TRTLLM % "max_batch_size: 1000000000",
    "graph-sizes": HEAD + TRTLLM % "max_batch_size: 900000000",
    "aliases": TEXT + f"x-a: &a {LONG}\nextra_mount: [{','.join(['*a'] * 100_000)}]\n",
    "placeholders": TEXT + f"sweep: {{a: [{LONG}]}}\nenvironment: {{A: '{'{a}' * 100_000}'}}\n",
    "long-points": TEXT + f"sweep: {{a: {list(range(20_000))}}}\nenvironment: {{A: '{{a}}{LONG}'}}\n",
    "repeats": TEXT + f"repeat: 100\nsweep: {{a: {list(range(201))}}}\nenvironment: {{A: '{{a}}'}}\n",
}


def test_input_past_a_limit_is_refused_within_little_time_and_memory(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    for name, text in TOO_LARGE.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    command = [Path(sys.executable).with_name("srtslurm"), "check", "."]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    errors = [line for line in done.stderr.splitlines() if ": error: " in line]
    assert {line.partition(".yaml")[0] for line in errors} == TOO_LARGE.keys()
    assert all(re.search("limit|less than|too many", line) for line in errors), errors
