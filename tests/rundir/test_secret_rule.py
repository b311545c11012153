"""What counts as a secret, and what only looks like one. Every value here is made up."""

import pytest

from srtslurm.rundir import secrets

S = "madeup-0123456789"


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "HF_TOKEN_2", "HF_TOKEN_READ", "OPENAI_API_KEY", "OPENAI_APIKEY", "PGPASSWORD", "MYSQL_PWD"),
        *("AWS_SECRET_ACCESS_KEY", "SECRET_KEY_BASE", "DB_PASS", "GITHUB_PAT", "SLURM_JWT", "my_token", "NATS_AUTH"),
    ],
)
def test_a_variable_is_a_secret_by_its_name(name):
    assert secrets.is_secret(name, S)
    assert secrets.in_environment({name: S, "HOME": "/home/me"}) == {S}


@pytest.mark.parametrize(
    "text",
    [
        f"redis://:{S}@127.0.0.1:6379",
        f"postgres://me:{S}@db/x",
        f"https://{S}@host/repo.git",
        f"https://host/m.tar?token={S}&part=1",
        f"https://host/m.tar?a=1&X-Amz-Signature={S}",
        f"https://host/m.tar?sv=1&sig={S}",
        f"Authorization=Bearer {S}",
        f"Authorization=Basic%20{S},other=1",
        f"curl -H 'Authorization: Bearer {S}' host",
        f'curl -H "x-api-key: {S}" host',
        f"curl -u me:{S} host",
        f"hf auth login --token {S}",
        f"run --hf-token={S} --fast",
        f"run --password '{S}'",
        f"export WANDB_KEY={S}; run",
        f"--export=ALL,HF_TOKEN={S}",
        f"host=db password={S}",
        f'{{"url": "x", "api_key": "{S}"}}',
        f'{{\\"secret\\": \\"{S}\\"}}',
    ],
)
def test_a_secret_is_found_within_text(text):
    assert set(secrets.find(text)) == {S}
    assert secrets.redact(text) == text.replace(S, "***")
    assert secrets.is_secret("ANYTHING", text)


@pytest.mark.parametrize("token", ["hf_" + "aB3" * 11, "sk-" + "a-3" * 11, "ghp_" + "a" * 36, "AKIA" + "A1" * 8])
def test_a_token_is_known_by_its_form(token):
    assert secrets.redact(f"no model is named {token}; try again") == "no model is named ***; try again"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_BATCH", "1024"),
        ("PWD", "/x"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-aB3dE6gH9/agent.1"),
        ("HF_TOKEN_PATH", "/home/me/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/me/key.json"),
        ("OPENAI_API_KEY", "EMPTY"),
        ("EOS_TOKEN", "</s>"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", "1024"),
        ("TOKEN_DISPATCH_BACKEND", "flashinfer_all2allv"),
        ("IMAGE", "docker://ubuntu:22.04@sha256:" + "ab" * 32),
        ("REPO", "ssh://git@host:22/a.git"),
        ("COMMAND", "run --api-key $KEY --max-token=100000000 --eos-token '<|endoftext|>' --user 1000:10001000"),
        ("COMMAND", 'curl -H "Authorization: Bearer ${OPENAI_API_KEY}" --tokenizer /models/a-12345678'),
        ("CONFIG", '{"cache_key": "prefix_sha256_v2", "kv_role": "kv_both"}'),
    ],
)
def test_settings_are_not_secrets(name, value):
    assert not secrets.is_secret(name, value)
