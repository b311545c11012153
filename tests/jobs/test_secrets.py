"""No file that others can read holds a secret, wherever it was given and however a step's output was divided."""

import random
import shlex
import string
import sys

import pytest
import yaml

from tests.jobs.builders import recipe

# Prints every variable in pieces of random size, to both streams, and then fails with them as its last words.
SPILL = """
import os, random, sys, time
rng = random.Random(int(sys.argv[1]))
text = " ".join(value for name, value in os.environ.items() if "MADE_UP" in name or name == "HF_TOKEN").encode()
for stream in (1, 2):
    rest = text + b"\\n"
    while rest:
        size = rng.randint(1, 40)
        os.write(stream, rest[:size])
        rest = rest[size:]
        time.sleep(0.002)
sys.exit(f"error: {text.decode()}")
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_no_readable_file_or_message_holds_a_secret(cli, tmp_path, seed):
    rng = random.Random(seed)
    secrets = []

    def secret():
        secrets.append("".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(16, 48))))
        return secrets[-1]

    def name(place):
        return f"MADE_UP_{place}_{rng.choice(['TOKEN', 'API_KEY', 'PASSWORD', 'SECRET'])}"

    (tmp_path / "spill.py").write_text(SPILL)
    asked_for = name("ASKED")
    exported = {"HF_TOKEN": secret(), name("SHELL"): secret(), asked_for: secret()}
    exported["MADE_UP_URL"] = f"https://user:{secret()}@example.invalid/"
    site = {"hardware": {"gb300": {"env": {name("SITE"): secret()}}}}
    (tmp_path / "srtslurm.yaml").write_text(yaml.safe_dump(site | {"container_runtime": "none"}))
    spill = {
        "type": "custom",
        "command": shlex.join([sys.executable, str(tmp_path / "spill.py"), str(seed)]),
        "env": {name("CLIENT"): secret(), name("PASSED"): f"${{env:{asked_for}}}"},
    }
    roles = {"agg": {"nodes": 1, "workers": 1, "gpus": 1, "env": {name("ROLE"): secret()}}}
    file = recipe(
        tmp_path / "sweep.yaml",
        concurrencies=[2],
        roles=roles,
        environment={name("ALL"): secret()},
        evaluations=[spill],
    )
    options = ("--local", "--simulate")
    done = [
        cli("dry-run", file, "--json", env=exported),
        cli("dry-run", file, "--commands", env=exported),
        cli("dry-run", file, *options, "--output", "out/dry", env=exported),
        cli("submit", file, *options, "--output", "out/run", env=exported, status=1),
        cli("submit", file, *options, "--extend", "out/run", env=exported, status=1),
        cli("status", "out/run", "--json", status=None),
        cli("logs", "out/run", "*", "*"),
        cli("results", "out/run", "--format", "csv", status=None),
        cli("report", "out/run", "--output", "out/report.html", status=None),
    ]
    assert "error: ***" in done[6].stdout
    readable = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if is_readable_by_others(path)}
    readable |= {" ".join(map(str, each.args[1:3])): (each.stdout + each.stderr).encode() for each in done}
    pieces = [text[start : start + 12].encode() for text in secrets for start in range(0, len(text) - 11, 4)]
    assert [where for where, data in readable.items() if any(piece in data for piece in pieces)] == []


def is_readable_by_others(path):
    return path.is_file() and path.stat().st_mode & 0o044
