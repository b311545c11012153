"""What the supervisor decides about nodes, ports, images and Slurm's messages, without a job."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import pytest

from srtslurm.rundir.state import ImageFacts
from srtslurm.rundir.steps import Step
from srtslurm.runtime import agent, images, launchers, nodes, ports, preflight
from srtslurm.runtime.failure import Failure

NICS = {"lo": "127.0.0.1", "usb0": "169.254.3.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5"}


@pytest.mark.parametrize(
    ("wanted", "named", "routed", "chosen"),
    [
        ("ib0", ["10.0.0.5"], [], "ib0"),
        ("", ["10.1.0.5"], ["eth0"], "ib0"),
        ("", ["127.0.0.1"], ["usb0", "eth0"], "eth0"),
    ],
)
def test_the_address_is_the_configured_named_or_routed_one(wanted, named, routed, chosen):
    assert agent.choose_address(wanted, NICS, named, routed) == (chosen, NICS[chosen])


@pytest.mark.parametrize("wanted", ["usb0", "ib9", ""])
def test_an_address_is_never_link_local_nor_guessed(wanted):
    with pytest.raises(LookupError, match=r"eth0 \(10.0.0.5\)"):
        agent.choose_address(wanted, NICS, ["169.254.3.1"], [])


def test_only_large_holders_of_our_gpus_count(monkeypatch):
    holders = [["GPU-a", "1", "30"], ["GPU-a", "2", "9000"], ["GPU-b", "3", "9000"], ["GPU-a", "4", "[N/A]"]]
    gpus = [["0", "GPU-a"], ["1", "GPU-b"]]
    monkeypatch.setattr(agent, "nvidia_smi", lambda query: holders if "apps" in query else gpus)
    assert agent.gpu_holders(["0"]) == ["process 2 holds 9000 MiB of GPU 0"]


def test_local_jobs_get_ranges_of_their_own_that_keep_near_ports_near():
    draw = random.Random(1)
    planned = sorted({2379, 2380, 8000, *draw.sample(range(25000, 25200), 30)})
    with contextlib.ExitStack() as leases:
        maps = [asyncio.run(ports.relocate(planned, leases)) for _ in range(3)]
    assert len({port for moved in maps for port in moved.values()}) == 3 * len(planned)
    for moved in maps:
        assert moved[2380] == moved[2379] + 1
        assert len({moved[port] - port for port in planned if port >= 25000}) == 1


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("", "cancelled"),
        (" DUE to SIGNAL Terminated", "cancelled"),
        (" DUE TO TIME LIMIT", "timeout"),
        (" DUE TO PREEMPTION", "preempted"),
        (" DUE TO TASK FAILURE", None),
    ],
)
def test_slurms_reason_for_ending_a_job(reason, status):
    assert (
        launchers.slurm_ending(f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00{reason} ***")
        == status
    )


def test_an_image_is_held_against_the_recipes_by_name_or_digest():
    ran = {"nvcr.io#a/b:1": ImageFacts("sha256:ab")}
    assert not images.mismatches({"image": "nvcr.io/a/b:1"}, ran, {})
    assert not images.mismatches({"image": "nvcr.io/a/b@sha256:ab"}, ran, {})
    assert images.mismatches({"image": "nvcr.io/a/b:2"}, ran, {})
    assert not images.mismatches({"image": "nvcr.io/a/b:2"}, {"/images/b.sqsh": ImageFacts()}, {})


def test_local_ports_stay_below_a_low_ephemeral_range(monkeypatch):
    monkeypatch.setattr(agent, "read", lambda _: b"9000\t65000\n")
    with contextlib.ExitStack() as leases:
        moved = asyncio.run(ports.relocate(range(3000, 3600), leases))
    assert len(set(moved.values())) == 600 and max(moved.values()) < 9000


@pytest.fixture
def amd_gpus(tmp_path, monkeypatch):
    """The sysfs files of a CPU and two MI355X, whose order in ROCm is not that of their device files."""
    for node, properties in enumerate(
        ["simd_count 0", "simd_count 1024\ndrm_render_minor 136", "simd_count 1024\ndrm_render_minor 128"]
    ):
        folder = tmp_path / f"kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"cpu_cores_count 0\n{properties}\n")
    devices = [tmp_path / f"drm/renderD{minor}/device" for minor in (136, 128)]
    for device in devices:
        device.mkdir(parents=True)
        (device / "product_name").write_text("AMD Instinct MI355X\n")
        (device / "mem_info_vram_total").write_text(f"{288 << 30}\n")
        (device / "mem_info_vram_used").write_text(f"{300 << 20}\n")
    monkeypatch.setattr(agent, "SYSFS", str(tmp_path))
    monkeypatch.setattr(agent, "nvidia_smi", lambda _: [])
    return devices


def test_amd_memory_is_waited_for_until_it_has_drained(amd_gpus, monkeypatch):
    used = amd_gpus[1] / "mem_info_vram_used"
    used.write_text(f"{200 << 30}\n")
    assert agent.hardware()["gpus"] == ["AMD Instinct MI355X"] * 2
    assert agent.gpu_holders(["0"]) == []
    assert agent.gpu_holders(["0", "1"]) == ["204800 MiB of GPU 1 are in use"]

    clock = SimpleNamespace(now=0)

    async def sleep(seconds):
        clock.now += seconds
        used.write_text(str(max(0, 200 - clock.now // 3) << 30))

    async def check(needs):
        return {0: nodes.Unmet(**agent.check(**vars(needs[0])))}

    monkeypatch.setattr(preflight, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(preflight, "asyncio", SimpleNamespace(sleep=sleep))
    node = launchers.Node("n1", "127.0.0.1", "lo", "x86_64", [], "", nvidia=False, masks={})
    allocation = SimpleNamespace(agents=SimpleNamespace(nodes=[node], check=check))
    step = Step("decode-0", "decode", (), (0,))
    asyncio.run(preflight._wait_for_gpus(allocation, step, 0, nodes.Needs("127.0.0.1", gpus=["1"])))
    assert clock.now == 585  # when 5 GiB were left

    amd_gpus[0].joinpath("mem_info_vram_used").write_text(f"{20 << 30}\n")
    with pytest.raises(Failure, match="20480 MiB of GPU 0"):
        asyncio.run(preflight._wait_for_gpus(allocation, step, 0, nodes.Needs("127.0.0.1", gpus=["0"])))


def test_long_answers_of_several_nodes_survive_sruns_relaying(capsys):
    """srun passes on at most 1,024 bytes of a task's line at once, and takes the tasks in any order."""
    answers = {index: f"node {index}: " * 400 for index in range(2)}
    pieces = []
    for index, answer in answers.items():
        agent.Agent(index, "key", "scratch").reply(1, answer)
        lines = capsys.readouterr().out.encode().splitlines(keepends=True)
        pieces.append([line[start : start + 1024] for line in lines for start in range(0, len(line), 1024)])

    async def read():
        stream = asyncio.StreamReader()
        stream.feed_data(b"".join(first + second for first, second in zip(*pieces, strict=True)))
        stream.feed_eof()
        agents = nodes.Agents(launchers.LocalLauncher(), 2)
        await agents._read_answers(stream)
        return await agents._collect(1, answers)

    assert asyncio.run(read()) == answers
