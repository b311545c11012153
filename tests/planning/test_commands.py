"""check, dry-run, migrate and schema, as users run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from srtslurm.convert.migrate import migrate
from srtslurm.planning.checks.review import Review
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site, load_cluster
from srtslurm.sweep import stream
from tests.conftest import ROOT
from tests.planning.recipes import SCHEMA_1

FLAGSHIP = ROOT / "configs/gb300-fp4-glm5-8k1k.yaml"


def test_dry_run_is_one_table(cli):
    lines = cli("dry-run", "-f", FLAGSHIP).stdout.splitlines()
    assert len(lines) == 11
    assert lines[8].split()[1:6] == ["1p17d", "18", "72", "216", "12"]
    assert "max-running-requests" in lines[8]


def test_dry_run_json_prints_the_good_files_among_bad(cli, tmp_path):
    (tmp_path / "bad.yaml").write_text("name: [")
    done = cli("dry-run", "--json", "bad.yaml", f"{FLAGSHIP}:*lowlat", "absent.yaml", status=1)
    points = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(point["group"], point["zip_index"], point["nodes"]) for point in points] == [
        ("8k1k_lowlat", index, nodes) for index, nodes in enumerate([4, 6, 10, 16, 18])
    ]
    assert points[0]["agg"] == {"workers": 0, "gpus_per_worker": 0}
    assert len(done.stderr.splitlines()) == 2


def test_dry_run_writes_the_scripts(cli, tmp_path):
    cli("dry-run", FLAGSHIP, "--output", "preview")
    assert len(list(tmp_path.glob("preview/jobs/*/job.sbatch"))) == 8


def test_strict_counts_warnings(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(SCHEMA_1.replace("v1.2", "latest"))
    assert "0 errors, 1 warning" in cli("check", tmp_path).stderr
    cli("check", "--strict", "a.yaml", status=1)


def test_a_bad_key_in_the_cluster_file_stops_everything(cli, tmp_path):
    (tmp_path / "site.yaml").write_text("default_account: a\ndefault_partiton: p\n")
    done = cli("dry-run", FLAGSHIP, status=1, env={"SRTSLURM_CONFIG": "site.yaml"})
    assert "site.yaml:2: error: unknown key default_partiton; did you mean default_partition?" in done.stderr
    assert not done.stdout


def test_the_example_cluster_file_is_valid_with_every_line_switched_on(tmp_path):
    lines = (ROOT / "configs/srtslurm.example.yaml").read_text().splitlines()
    (tmp_path / "all.yaml").write_text(
        "\n".join(line[1:] if line[:1] == "#" and line[1:2] != " " else line for line in lines)
    )
    assert len(load_cluster(str(tmp_path / "all.yaml")).model_fields_set) > 10


def test_every_mistake_in_a_cluster_file_shows_at_once(cli, tmp_path):
    (tmp_path / "srtslurm.yml").write_text(
        "cluster: a\ncluster: b\nlauncher: docker\ngpus_per_node: yes\nbinaries: {nats: /bin/nats}\n"
    )
    lines = cli("check", FLAGSHIP, status=1).stderr.splitlines()
    for line, words in zip(lines, ["twice", "--local", "not a number", "did you mean nats-server"], strict=True):
        assert words in line


def test_check_knows_a_cluster_file_and_its_paths_expand(cli, tmp_path, monkeypatch):
    (tmp_path / "srtslurm.yaml").write_text("launcher: slurm\noutput_dir: $SCRATCH/runs\n")
    assert cli("check", "srtslurm.yaml").stderr == "1 file, 0 points: 0 errors, 0 warnings\n"
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert load_cluster(str(tmp_path / "srtslurm.yaml")).output_dir == "/scratch/me/runs"


def test_a_point_that_two_selectors_match_is_counted_once(cli):
    assert "8 points" in cli("dry-run", FLAGSHIP, f"{FLAGSHIP}:*lowlat").stdout


def test_settings_whose_names_do_not_fit_keep_their_values(cli):
    table = cli("dry-run", ROOT / "configs/gb300-fp4-glm5-trtllm-8k1k.yaml").stdout
    assert "\n[1] " in table
    assert "..." not in table


def test_output_that_cannot_be_written_gives_no_traceback(cli, tmp_path):
    (tmp_path / "old.yaml").write_text(SCHEMA_1)
    assert cli("migrate", "old.yaml", "-o", "no/new.yaml", status=1).stderr.startswith("no/new.yaml: error: No such")
    assert "\\xe9" in cli("dry-run", "old.yaml", "--set", "name=é", env={"PYTHONIOENCODING": "ascii"}).stdout
    with Path("/dev/full").open("w") as full:
        argv = [Path(sys.executable).with_name("srtslurm"), "dry-run", FLAGSHIP]
        done = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "srtslurm: error: No space left on device\n")


def test_help_cuts_no_summary_short(cli):
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]


def test_migrate(cli, tmp_path):
    (tmp_path / "old.yaml").write_text(SCHEMA_1)
    new = yaml.safe_load(cli("migrate", "old.yaml").stdout)
    assert (new["schema"], new["roles"]["decode"]["workers"]) == (2, 2)
    assert "backend" not in new


def test_the_schema_accepts_our_configs_and_refuses_a_typo(cli):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").stdout))
    for path in ROOT.glob("configs/**/*.yaml"):
        if not path.name.startswith("srtslurm."):
            validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid({"schema": 2, "resources": {"gpus_per_nod": 4}})


@pytest.mark.slow
def test_every_published_recipe_conforms(shared):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, shared / "tools/conformance"], env=env, capture_output=True, text=True)
    assert done.stdout == "1338 of 1338 recipe files conform\n"


@pytest.mark.slow
def test_published_recipes_migrate(shared):
    """Every file with variants, and a share of the rest."""
    site, migrated = Site(Cluster()), 0
    for index, path in enumerate(sorted((shared / "corpus/recipes").rglob("*.yaml"))):
        review = Review(site)
        if (
            (index % 10 == 0 or "\nbase:" in f"\n{path.read_text()}")
            and list(stream(review, [path]))
            and not review.count("error")
        ):
            migrated += "schema: 2" in migrate(str(path), site)[0]
    assert migrated > 130


def test_each_schema_2_file_plans_or_names_what_we_lack(shared, tmp_path):
    defaults = tmp_path / "defaults.yaml"
    defaults.write_text("model: {path: /m, container: org/i:1}\nbenchmark: {type: custom, command: 'true'}\n")
    outcomes = []
    for path in sorted((shared / "corpus/recipes-schema2").rglob("*.yaml")):
        data = yaml.safe_load(path.read_text())
        fragment = "model" not in data.get("base", data)
        review = Review(Site(Cluster(dram={"total-gb": 800})))
        plans = [point.planned for point in stream(review, [path], [str(defaults)] if fragment else ())]
        errors = [str(finding) for finding in review.findings if finding.level == "error"]
        assert all("not supported" in error for error in errors), errors
        outcomes.append("fragment" if fragment and plans else "plans" if plans else "refused")
    assert [outcomes.count(kind) for kind in ("plans", "fragment", "refused")] == [9, 4, 3]
