"""Dynamo's wheels are fetched once, and nodes install them without a network. pip is real; the wheels are made up."""

import os
import subprocess
import venv
import zipfile

import pytest

from srtslurm.rundir import tokens
from tests.planning.recipes import SCHEMA_1


def write_wheel(index, name, version, *requirements):
    folder = index / name
    folder.mkdir(parents=True)
    stem = f"{name.replace('-', '_')}-{version}"
    (folder / "index.html").write_text(f'<a href="{stem}-py3-none-any.whl">wheel</a>')
    requires = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def shell_of(step, entry):
    """The step's script and its arguments, with `entry` as its place in the cache."""
    argv = [word.replace("https://pypi.nvidia.com", "file:///none") for word in step.argv[step.argv.index("bash") :]]
    return [str(entry) if word.startswith(tokens.CACHE_INSIDE) else word for word in argv]


def test_one_node_fetches_for_all_and_needs_nothing_of_the_deployment(plan):
    steps = plan.steps(topology="2p4d", environment={"PIP_INDEX_URL": "https://mirror.example/simple"})
    (fetch,) = (step for step in steps.values() if step.name.startswith("fetch-dynamo"))
    installs = [step for step in steps.values() if step.name.startswith("install-dynamo")]
    assert (len(fetch.nodes), fetch.after, sum(len(step.nodes) for step in installs)) == (1, (), 6)
    assert all(
        fetch.name in step.after and f"{tokens.CACHE_INSIDE}/{fetch.cache_entry}" in step.argv for step in installs
    )
    assert fetch.env["PIP_INDEX_URL"] and "<<" not in str(fetch.env)
    assert fetch.container.name != installs[0].container.name


def test_an_entry_is_kept_by_all_that_decides_its_wheels(plan):
    def entry(**changes):
        return plan.steps(**changes)["fetch-dynamo-prefill-0"].cache_entry

    variants = [
        {},
        {"model": {"container": "org/engine:v2"}},
        {"resources": {"gpu_type": "gb200"}},
        {"dynamo": {"source": {"pypi": "1.1.0"}}},
        {"dynamo": {"source": {"wheel": "1.1.0"}}},
        {"dynamo": {"source": {"rev": "abc"}}},
        {"dynamo": {"source": {"rev": "abc", "patches": ['serde = "1"']}}},
    ]
    assert len({entry(**changes) for changes in variants}) == len(variants)
    assert entry(topology="3p1d", name="other") == entry()
    assert entry(dynamo={"top_of_tree": True}).count("<<pin:") == 2 == entry().count("<<pin:") + 1


@pytest.mark.slow
def test_only_what_the_image_lacks_is_fetched_and_then_installed_offline(plan, tmp_path):
    index, entry = tmp_path / "index", tmp_path / "entry"
    write_wheel(index, "ai-dynamo", "1.1.0", "ai-dynamo-runtime==1.1.0", "missing", "present")
    for name in ("ai-dynamo-runtime", "missing", "present"):
        write_wheel(index, name, "1.1.0")
    venv.create(tmp_path / "image", with_pip=True)
    offline = {
        "PATH": f"{tmp_path}/image/bin:{os.defpath}",
        "PIP_INDEX_URL": "file:///none",
        "PIP_CONFIG_FILE": os.devnull,
    }
    online = offline | {"PIP_INDEX_URL": index.as_uri(), "SRTSLURM_DRAFT": str(entry)}
    subprocess.run(["python3", "-m", "pip", "install", "-q", "present"], env=online, check=True)
    entry.mkdir()
    steps = plan.steps(dynamo={"source": {"pypi": "1.1.0"}})

    subprocess.run(shell_of(steps["fetch-dynamo-prefill-0"], entry), env=online, check=True)
    assert sorted(path.name.partition("-")[0] for path in entry.iterdir()) == [
        "ai_dynamo",
        "ai_dynamo_runtime",
        "missing",
    ]
    subprocess.run(shell_of(steps["install-dynamo-decode-1"], entry), env=offline, check=True)
    assert len(list(tmp_path.glob("image/lib/*/site-packages/*-1.1.0.dist-info"))) == 4


def test_a_build_is_for_the_processor_and_a_node_with_another_builds_its_own(plan, tmp_path):
    programs = {
        **dict.fromkeys(("apt-get", "cargo"), ""),
        "git": "mkdir -p lib/bindings/python",
        "maturin": f'mkdir -p "$4"; echo "$RUSTFLAGS" >> {tmp_path}/builds',
        "python3": f'[ "$1" != -c ] || exit 0; echo "$*" >> {tmp_path}/pip',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    entry = tmp_path / "entry"
    env = {
        "PATH": f"{tmp_path}:{os.defpath}",
        "SRTSLURM_DRAFT": str(entry),
        "TMPDIR": str(tmp_path),
        "HOME": str(tmp_path),
    }
    steps = plan.steps(dynamo={"source": {"rev": "abc"}})

    def builds_after(name):
        subprocess.run(shell_of(steps[name], entry), env=env, check=True)
        return (tmp_path / "builds").read_text().splitlines()

    assert "-C target-cpu=native" in builds_after("fetch-dynamo-prefill-0")[0]
    assert len(builds_after("install-dynamo-decode-1")) == 1
    (entry / "built/cpu-features").write_text("no_such_feature\n")
    assert len(builds_after("install-dynamo-decode-1")) == 2


def test_an_older_recipe_is_told_which_defaults_have_changed(plan):
    vllm = SCHEMA_1.replace("sglang_config", "type: vllm\n  vllm_config").replace("tensor-parallel", "data-parallel")
    notes = "\n".join(plan.findings(vllm, level="note"))
    assert "sent them through NATS" in notes and "gave each its own" in notes
    stated = vllm.replace("  type: vllm", "  type: vllm\n  dp_launch_mode: per_gpu") + "dynamo: {request_plane: tcp}\n"
    assert "2026" not in "\n".join(plan.findings(stated, level="note") + plan.findings(level="note"))
