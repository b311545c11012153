"""Wherever a secret is typed, it reaches neither a plan nor a message."""

import pytest
import yaml

from srtslurm.errors import UserError
from tests.planning.recipes import RECIPE, SCHEMA_1

TOKEN = "hf_" + "hush" * 8


@pytest.mark.parametrize(
    "edit",
    [
        *(f"{key}={TOKEN}" for key in ("name", "slurm.account", "benchmark.isl", "identity.model.repo", "topology")),
        "sbatch_directives.export=ALL,HF_TOKEN=hushhush",
        "roles.decode.extra_args=[--api-key, hushhush]",
        "host_setup.commands=[export DB_PASSWORD='hushhush']",
        "extra_mount=[HF_TOKEN=hushhush]",
        "environment=HF_TOKEN:hush",
        "environment.HF_TOKEN:hush=",
        "model.container=docker://me:hush@host/a:1",
    ],
)
def test_a_secret_outside_an_environment_is_refused_unquoted(plan, edit):
    try:
        points, findings = plan.review(sets=[edit])
    except UserError as error:
        points, findings = [], [error]
    assert not points
    assert "hush" not in "".join(map(str, findings))


@pytest.mark.parametrize(
    "changes",
    [
        {"sweep": {"t": ["hush", "hush2"]}, "environment": {"HF_TOKEN": "{t}"}},
        {"sweep": {"t": [TOKEN]}, "environment": {"A": "{t}"}, "typo": 1},
        {"sweep": {"t": ["hush"]}, "frontend": {"args": {"api-key": "{t}"}}},
        {"evaluations": [{"type": "custom", "command": f"run {TOKEN}"}]},
    ],
)
def test_a_secret_in_a_grid_or_an_evaluation_is_refused_unquoted(plan, changes):
    (error,) = plan.findings(**changes)
    assert "secret" in error
    assert "hush" not in error


def test_a_zip_group_may_vary_a_secret(plan):
    text = yaml.safe_dump({"base": RECIPE, "zip_override_a": {"environment": {"HF_TOKEN": ["hush", "hush2"]}}})
    for point in plan.points(text):
        assert "hush" not in repr((point.plan, point.facts, point.recipe))


def test_stand_ins_and_references_are_no_secrets(plan):
    command = "OPENAI_API_KEY=not-needed HF_TOKEN=$HF_TOKEN run --api-key EMPTY --max-token=100000000"
    assert plan.points(benchmark={"type": "custom", "command": command})


def test_the_commands_print_no_secret(cli, tmp_path):
    (tmp_path / "old.yaml").write_text(SCHEMA_1 + "environment: {HF_TOKEN: hush}\n")
    (tmp_path / "site.yaml").write_text("default_bash_preamble: export HF_TOKEN=hushhush\n")
    for done in (
        cli("migrate", "old.yaml", status=1),
        cli("check", "old.yaml", "--set", "environment.HF_TOKEN hush", status=1),
        cli("dry-run", "--json", "old.yaml", status=1, env={"SRTSLURM_CONFIG": "site.yaml"}),
    ):
        assert "hush" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "command", ["curl -H 'Authorization: Bearer hushhush1' host", "login --token hushhush1", "PGPASSWORD=hush psql"]
)
def test_a_secret_in_a_command_is_refused_unquoted(plan, command):
    (error,) = plan.findings(benchmark={"type": "custom", "command": command})
    assert "benchmark.command holds a secret" in error and "hush" not in error


def test_a_literal_secret_does_not_stand_in_for_one_that_is_asked_for(plan):
    env = {"HF_TOKEN": "hush", "OTHER_TOKEN": "${env:HF_TOKEN}", "URL": "redis://:hushhush@${env:HOST}"}
    point = plan.point(environment=env)
    step = next(step for step in point.plan.steps if step.role == "decode")
    assert (step.env["HF_TOKEN"], step.env["OTHER_TOKEN"]) == ("<<secret:HF_TOKEN_>>", "<<env:HF_TOKEN>>")
    assert step.env["URL"] == "redis://:<<secret:URL>>@<<env:HOST>>"
    assert point.secrets == {"HF_TOKEN_": "hush", "URL": "hushhush"}
