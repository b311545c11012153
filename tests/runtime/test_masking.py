"""Secrets are hidden however output is divided, and hiding them changes nothing else."""

import asyncio
import os
import random
from dataclasses import replace

import pytest

from srtslurm.rundir import tokens
from srtslurm.runtime import pipes
from srtslurm.runtime.masking import Masker
from tests.runtime.conftest import STANDIN

TOKEN = "made-up-4f9a8c7d6e"


def test_no_division_of_a_long_line_lets_any_of_a_secret_through(monkeypatch):
    monkeypatch.setattr(pipes, "CHUNK", 64)
    draw, secrets = random.Random(7), ["SECRET", "SECRET-AND-LONGER", "OTHER"]
    masker = Masker(secrets)

    async def through_a_pipe(data):
        taken = []
        pipe = pipes.LinePipe(lambda part: taken.append(masker.mask(part)), masker.safe_cut)
        while data:
            size = draw.randint(1, 60)
            os.write(pipe.inlet, data[:size])
            data = data[size:]
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        os.close(pipe.inlet)
        pipe.close()
        return b"".join(taken)

    for _ in range(100):
        data = "".join(draw.choice([*secrets, "x" * draw.randint(1, 70)]) for _ in range(30)).encode()
        assert asyncio.run(through_a_pipe(data)) == masker.mask(data)


def test_a_secret_in_megabytes_without_a_newline(local):
    script = 'yes "abc$HF_TOKEN" | head -n 800000 | tr -d "\\n"'
    local(local.shell("task", script), env={"HF_TOKEN": "made-up-4f9a8c7d6e5b4a3f2e1d0c9b8a"})
    assert local.log("task") == "abc***" * 800000


@pytest.mark.parametrize(("name", "shown"), [("MAX_BATCH", "value-1024"), ("HF_TOKEN", "***")])
def test_a_value_from_the_environment_is_masked_only_if_it_is_a_secret(local, name, shown):
    step = local.shell("task", f'echo "${name}"', env={name: tokens.from_environment("MINE")})
    local(step, env={"MINE": "value-1024"})
    assert local.log("task").strip() == shown


def test_neither_a_mask_nor_a_flood_costs_a_message(rig):
    """The secret is part of every message, and the client's log is one endless line."""
    client = rig.benchmark(1024, go_after=("worker",))
    flood = ("sh", "-c", '(while :; do printf %4000s x; sleep 0.01; done) & exec "$@"', "sh", *client.argv)
    client = replace(client, argv=flood, env={**client.env, "KEY": tokens.secret("key")})
    hold = rig.hold(1024)
    rig.start(rig.server("worker", 9000, critical=False), client, secrets={"key": "1024"})
    rig.until_measuring(1024)
    os.kill(next(pid for pid, words in rig.processes().items() if words[2:4] == [STANDIN[-1], "serve"]), 9)
    rig.until(lambda: rig.state["disruptions"])
    hold.unlink()
    rig.finish("failed")
    assert rig.statuses() == {1024: "disrupted"}


def test_a_job_makes_its_own_secrets_and_keeps_them_to_its_owner(local):
    env = {"A": tokens.generated_secret("etcd"), "B": tokens.generated_secret("etcd")}
    local(local.shell("task", 'echo "$A"; [ "$A" = "$B" ] && echo ${#A}', env=env))
    assert local.log("task").split() == ["***", "32"]
    assert local.run.job("j").generated_secrets.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("cut", range(1, len(TOKEN)))
def test_a_secret_that_another_task_interrupts_is_hidden(cut):
    start, end = TOKEN[:cut], TOKEN[cut:]
    masked = Masker([TOKEN]).mask_ends(f"key={start}rank 1 is up\n{end}, port=1\n".encode())
    shown = [part if len(part) < 6 else "***" for part in (start, end)]
    assert masked.decode() == f"key={shown[0]}rank 1 is up\n{shown[1]}, port=1\n"


@pytest.mark.parametrize(("nodes", "shown"), [((0,), TOKEN[:10]), ((0, 1), "***")])
def test_only_a_step_of_several_tasks_has_parts_of_secrets_masked(local, nodes, shown):
    local(local.shell("task", f"echo {TOKEN[:10]}", nodes=nodes), env={"HF_TOKEN": TOKEN})
    assert local.log("task").strip() == shown


@pytest.mark.slurm
def test_a_secret_that_srun_cuts_in_two_is_hidden(cluster):
    """Each task's first 1,024 bytes end inside the secret, and are relayed before its line is finished."""
    script = 'printf "%1015s%s" "" "$HF_TOKEN"; sleep 1; echo'
    cluster(cluster.shell("task", script, nodes=(0, 1)), env={"HF_TOKEN": TOKEN})
    assert set(cluster.log("task")) == set("* \n")
