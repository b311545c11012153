"""No made-up secret reaches a file that others can read, wherever it was given and however a step printed it."""

import json
import random
import stat

import pytest
import yaml

NAMES = ("HF_TOKEN", "HF_TOKEN_2", "WANDB_API_KEY", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "DB_PASS")
FORMS = ("redis://:{}@127.0.0.1:1", "https://127.0.0.1/m?token={}", "Authorization=Bearer {}", "--api-key {}")

# Prints every variable, and each secret on its own, in writes that are cut at random, and then fails with one.
PRINTER = """
import os, random, re, sys, time
rng = random.Random(int(sys.argv[1]))
secrets = sorted(set(re.findall(r"madeup[0-9a-f]{16}", repr(dict(os.environ)))))
print("secrets seen:", len(secrets), flush=True)
parts = [repr(dict(os.environ)), *(f"\\n{name}={value}" for name, value in os.environ.items())]
parts += ["x" * rng.choice((1, 4090, 65530, 300000)) + secret for secret in secrets]
text = "".join(parts).encode()
cuts = {match.start() + rng.randrange(1, 20) for match in re.finditer(b"madeup", text)}
position = 0
for cut in [*sorted(cuts), len(text)]:
    while position < cut:
        position += os.write(1, text[position:cut])
    time.sleep(0.002)
sys.exit(f"\\nRuntimeError: refused {' '.join(secrets)}")
"""


def scatter(rng):
    """A recipe, a cluster file and an environment with secrets in every place that takes one, and those secrets."""
    secrets = []

    def variables(prefix):
        named, within = (f"madeup{rng.getrandbits(64):016x}" for _ in range(2))
        secrets.extend((named, within))
        return {f"{prefix}_{rng.choice(NAMES)}": named, f"{prefix}_SETTING": rng.choice(FORMS).format(within)}

    environment = variables("SHELL") | {"PLAIN": f"madeup{rng.getrandbits(64):016x}"}
    secrets.append(environment["PLAIN"])
    recipe = {
        "schema": 2,
        "name": "leaky",
        "model": {"path": "/models/small", "container": "org/engine:v1.2"},
        "resources": {"gpu_type": "h100", "gpus_per_node": 4},
        "topology": "1a",
        "roles": {"agg": {"env": variables("ROLE")}},
        "frontend": {"type": "sglang-router", "env": variables("ROUTER")},
        "environment": variables("ALL") | {"TAKEN_TOKEN": "${env:PLAIN}"},
        "benchmark": {"type": "custom", "command": "true", "env": variables("CLIENT")},
    }
    hardware = {"env": variables("NODE"), "engines": {"sglang": {"env": variables("ENGINE")}}}
    return recipe, {"hardware": {"h100": hardware}}, environment, secrets


@pytest.mark.parametrize(
    ("seed", "launcher"),
    [pytest.param(0, "local", marks=pytest.mark.slow), pytest.param(2, "slurm", marks=pytest.mark.slurm)],
)
def test_no_secret_is_in_any_file_that_others_can_read(cli, tmp_path, request, seed, launcher):
    if launcher == "slurm":
        request.getfixturevalue("slurm")
    local = "--local" if launcher == "local" else ""
    recipe, cluster, environment, secrets = scatter(random.Random(seed))
    (tmp_path / "printer.py").write_text(PRINTER)
    recipe["benchmark"]["command"] = f'set -x; test -n "$TAKEN_TOKEN"; python3 {tmp_path}/printer.py {seed}'
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "site.yaml").write_text(yaml.safe_dump(cluster))
    environment["SRTSLURM_CONFIG"] = "site.yaml"
    printed = []
    for status, command in (
        (0, "dry-run recipe.yaml --json --output out/dry"),
        (0, "dry-run recipe.yaml --commands"),
        (1, f"submit recipe.yaml {local} --simulate --wait --output out/run"),
        (1, "status out/run"),
        (None, "results out/run --format csv"),
        (None, "report out/run --output out/report.html"),
    ):
        done = cli(*command.split(), status=status, env=environment)
        printed.append(done.stdout + done.stderr)

    readable = [path for path in (tmp_path / "out").rglob("*") if path.is_file() and path.stat().st_mode & 0o077]
    texts = {str(path): path.read_bytes().decode(errors="replace") for path in readable} | dict(enumerate(printed))
    assert [(where, secret) for where, text in texts.items() for secret in secrets if secret in text] == []
    # The client did get and print them: those of the shell, the recipe and itself.
    assert any("secrets seen: 7" in text for text in texts.values())
    assert "RuntimeError: refused ***" in printed[3]
    assert (tmp_path / "out/report.html").exists()
    (kept,) = (tmp_path / "out/run").rglob("secrets.json")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert cluster["hardware"]["h100"]["env"]["NODE_SETTING"] in json.loads(kept.read_text()).values()
