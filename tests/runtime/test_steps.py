"""A point that goes well: order, readiness, records, and text that arrives as it was written."""

import json
import platform
import random
import sys
from pathlib import Path

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Probe, Scrape, Step

PIECES = [
    "'",
    '"',
    "$(touch pwned)",
    "`id`",
    "${HOME}",
    "\\",
    "\n",
    " ",
    ":",
    ",",
    "{",
    "}",
    "é☃",
    "*",
    "#",
    "%j",
    "-n",
]
DUMP = "import json, os, sys; json.dump([sys.argv[2:], dict(os.environ)], open(sys.argv[1], 'w'))"


def dump(*args, **fields):
    argv = (sys.executable, "-S", "-c", DUMP, f"{tokens.LOGS}/dump.json", *args)
    return Step("dump", "check", argv, (0,), service=False, **fields)


def dumped(rig):
    return json.loads((rig.point.logs / "dump.json").read_text())


def test_a_point_is_served_measured_and_recorded(rig):
    answers = {
        "/list": (200, {"all": [{"up": True}, {"up": False}]}),
        "/v1": (200, {"usage": {"completion_tokens": 1}}),
    }
    scrape = Scrape(rig.url(9000, "/metrics", 1), {"total": r"load\b", "absent": "nothing"}, {"mean": r"load\b"})
    worker = rig.server("worker", 9000, 1, {"LOAD_S": "0.2"}, scrape=scrape, log_facts={"kv": r"has ([\d,]+) tokens"})
    router = rig.server("router", 8000, answers=answers, after=("worker",), role="frontend", worker=None)
    gate = rig.gate(
        Probe("tcp", f"{tokens.ip(0)}:{tokens.port(8000)}"),
        Probe("count", rig.url(8000, "/list"), items="all", where={"up": [True]}, count=1),
        Probe("generate", rig.url(8000, "/v1"), body={"prompt": "Hi"}),
        after=("router",),
    )
    state = rig(worker, router, gate, rig.benchmark(4, 8, go_after=("gate",)), env={"http_proxy": "http://127.0.0.1:1"})

    phases = [(entry["phase"], entry["concurrency"]) for entry in state["timeline"]]
    loads = [(phase, concurrency) for concurrency in (4, 8) for phase in ("warmup", "measure", "idle")]
    assert phases == [("setup", None), ("load", None), ("idle", None), *loads, ("stop", None)]
    assert state["steps"]["worker"]["log_facts"]["kv"] == 1024
    assert state["steps"]["worker"]["ready"] <= state["steps"]["router"]["started"]
    assert state["url"].startswith("http://") and not state["waiting_for"] and not state["failure"]
    assert state["provenance"]["nodes"]
    assert sorted(rig.measurements()) == [4, 8]
    assert "asked POST /v1" in rig.log("router")
    assert "stopped politely" in rig.log("worker") and "::srtslurm" not in rig.log("worker")
    assert (rig.point.logs / f"sweep_{rig.job_id}.log").read_text() == rig.log()
    assert not (rig.point.logs / f"sweep_{rig.job_id}.log").is_symlink()
    samples = [json.loads(line) for line in rig.point.metrics.read_text().splitlines()]
    assert sorted(sample["concurrency"] for sample in samples if sample["concurrency"] == 4)[:2] == [4, 4]
    assert all(sample["values"] == {"total": 5, "mean": 2.5} for sample in samples)


def test_a_log_line_can_show_readiness(local):
    script = 'sleep 0.2; touch "$1"; echo now serving; exec sleep 60'
    flag = f"{tokens.SCRATCH}/flag"
    service = local.shell("service", script, flag, service=True, probes=(Probe("log", "^now s"),))
    local(service, local.shell("user", 'test -e "$1"', flag, after=("service",)))


def test_scraping_keeps_its_interval_and_never_fails_a_point(local):
    good = local.server("good", 9000, scrape=Scrape(local.url(9000, "/metrics"), {"n": "requests"}, interval_s=0.05))
    deaf = local.server("deaf", 9001, scrape=Scrape(local.url(9002, "/metrics"), {"n": "requests"}, interval_s=0.05))
    hold = local.hold(1)
    local.start(local.plan(good, deaf, local.benchmark(1, go_after=("good", "deaf"))))
    local.until(lambda: local.point.metrics.exists() and local.point.metrics.read_text().count("\n") > 4)
    hold.unlink()
    local.finish("ok")
    assert "deaf" not in local.point.metrics.read_text()


def test_any_text_arrives_unchanged(rig, tmp_path):
    draw = random.Random(5)
    texts = ["", *PIECES, *("".join(draw.choices(PIECES, k=draw.randint(2, 8))) for _ in range(150))]
    env = {f"TEXT_{number}": text for number, text in enumerate(texts)}
    rig.move_to(tmp_path / "a \"b\" $(c), 'd':é")
    files = {"a.json": json.dumps({"logs": tokens.LOGS}), "b.txt": "".join(texts)}
    rig(dump(*texts, env=env, files=files, preamble=f"test -d {tokens.LOGS} # a comment"))
    argv, seen = dumped(rig)
    assert argv == texts
    assert env.items() <= seen.items()
    assert json.loads((rig.point.logs / "files/a.json").read_text()) == {"logs": str(rig.point.logs)}
    assert (rig.point.logs / "files/b.txt").read_text() == "".join(texts)


def test_a_steps_environment_wins_and_does_not_disturb_the_launcher(rig):
    env = {"PATH": "/nowhere", "SLURM_CONF": "/nowhere", "CUDA_VISIBLE_DEVICES": "2,3", "FROM_SHELL": "ours"}
    rig(dump(env=env, unset=("UNWANTED",)), env={"FROM_SHELL": "theirs", "UNWANTED": "1", "OTHER": "kept"})
    seen = dumped(rig)[1]
    assert {**env, "OTHER": "kept"}.items() <= seen.items()
    assert not [name for name in seen if name == "UNWANTED" or name.startswith("SRTSLURM_ENV_")]


def test_gpus_are_counted_among_those_that_the_job_was_given(local):
    local(dump(env={"CUDA_VISIBLE_DEVICES": "1"}), env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert dumped(local)[1]["CUDA_VISIBLE_DEVICES"] == "6"


def test_a_preamble_runs_in_the_steps_own_shell_and_can_fail_it(local):
    local(dump(env={"A": "1"}, preamble='[[ -n $A ]]\nexport B="$A+1"'))
    assert dumped(local)[1]["B"] == "1+1"
    local.point.state.unlink()
    state = local(dump(preamble="echo no such module; false"), status="failed")
    assert "no such module" in state["failure"]["error"]


def test_secrets_reach_their_process_and_nothing_else(rig):
    env = {"A": tokens.secret("key"), "B": f"Bearer {tokens.from_environment('OUTSIDE')}"}
    script = 'echo "$A and $B"; echo "$A $B" | wc -c; while [ -e "$1" ]; do sleep 0.02; done; echo "error: $A"; exit 3'
    hold = rig.hold(0)
    rig.start(rig.shell("user", script, str(hold), env=env), secrets={"key": "hunter22"}, env={"OUTSIDE": "sesame99"})
    rig.until(lambda: "25" in rig.log("user"))
    written = repr(rig.processes())
    hold.unlink()
    assert rig.finish("failed")["failure"]["error"] == "exited with status 3: error: ***"
    assert "*** and Bearer ***" in rig.log("user")
    for path in rig.run.path.rglob("*"):
        written += path.read_text(errors="replace") if path.is_file() and path.name != "secrets.json" else ""
    assert "hunter22" not in written and "sesame99" not in written


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (dump(tokens.secret("key")), "outside an environment"),
        (dump(env={"A": tokens.from_environment("NEVER_SET")}), "export NEVER_SET"),
        (dump(env={"A;B": "1"}), "cannot name a variable"),
        (dump(tokens.PYTHON), f"srtslurm setup --arch {platform.machine()}"),
        (Step("etcd", "service", ("no-such-etcd",), (0,)), "the program no-such-etcd is not on this node"),
        (dump(container=Container("image", ("/no/model:/model",))), "/no/model does not exist"),
    ],
    ids=["secret", "variable", "name", "python", "program", "mount"],
)
def test_what_is_missing_is_named_before_anything_starts(local, step, words):
    state = local(local.server("worker", 9000), step, secrets={"key": "value"}, status="failed")
    assert words in "{error}; {fix}".format(**state["failure"])
    assert not state["steps"]


def test_without_a_runtime_paths_in_the_container_become_the_hosts(local, tmp_path):
    container = Container("unused", (f"{tmp_path}:/model:ro", f"{tokens.SCRATCH}/x:/cache"))
    kept = ["/models", "http://host/model", "a/model"]
    args = ["/model", "--path=/model/a", '{"p": "/model"}', "/cache", *kept]
    local(dump(*args, container=container, env={"P": "/a:/model"}, files={"f": "path: /model\n"}, preamble="cd /cache"))
    argv, env = dumped(local)
    assert argv == [str(tmp_path), f"--path={tmp_path}/a", f'{{"p": "{tmp_path}"}}', env["PWD"], *kept]
    assert env["P"] == f"/a:{tmp_path}"
    assert (local.point.logs / "files/f").read_text() == f"path: {tmp_path}\n"
    assert not Path(env["PWD"]).parent.parent.exists()


def test_versions_are_recorded_and_held_against_the_recipes(local):
    argv = (sys.executable, "-c", "import time; time.sleep(60)")
    service = Step("worker", "agg", argv, (0,), versions=("pytest", "ruff", "no-such"))
    local.start(local.plan(service, hold=True, identity={"pytest": pytest.__version__, "ruff": "0.0", "no-such": "1"}))
    provenance = local.until(lambda: local.state.get("provenance", {}).get("versions") and local.state["provenance"])
    assert provenance["versions"]["pytest"] == pytest.__version__
    assert [text.split()[0] for text in provenance["mismatches"]] == ["ruff", "no-such"]


def test_a_chatty_step_loses_no_output(local):
    local(local.shell("chatty", "seq 500000; printf unfinished", fatal={"never": "-"}))
    assert local.log("chatty").split() == [*map(str, range(1, 500001)), "unfinished"]


def test_the_largest_of_a_logged_fact_counts(rig):
    script = "echo cache 8; sleep 0.1; echo cache 1,024; echo cache 16"
    assert (
        rig(rig.shell("task", script, log_facts={"kv": r"cache ([\d,]+)"}))["steps"]["task"]["log_facts"]["kv"] == 1024
    )


def test_an_images_bash_env_is_read_and_the_recipes_variables_still_win(local, tmp_path):
    (tmp_path / "bashrc").write_text("export LIBRARIES=/opt/lib SETTING=image")
    local(dump(container=Container("image"), env={"SETTING": "recipe"}), env={"BASH_ENV": str(tmp_path / "bashrc")})
    assert {"LIBRARIES": "/opt/lib", "SETTING": "recipe"}.items() <= dumped(local)[1].items()
