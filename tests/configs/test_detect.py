"""GPU detection, on stand-ins for nvidia-smi and for the KFD topology."""

import pytest

from srtslurm.site.detect import detect

CPU, STRIX_HALO, SMALL_APU = (0, 0), (110501, 0x1586), (100306, 0x164E)
MI300X, MI325X, MI355X = (90402, 0x74A1), (90402, 0x74A5), (90500, 0x75A3)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for mask in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(mask, raising=False)

    def build(nvidia=None, status=0, kfd=()):
        if nvidia is not None:
            lines = "".join(f"echo '{name}'\n" for name in nvidia)
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}exit {status}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        for index, (version, device) in enumerate(kfd):
            (folder := tmp_path / f"nodes/{index}").mkdir(parents=True)
            (folder / "properties").write_text(f"cpu_cores_count 0\ngfx_target_version {version}\ndevice_id {device}\n")
        return tmp_path / "nodes"

    return build


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["NVIDIA H100 80GB HBM3"] * 8, ("h100", 8)),
        (["NVIDIA GB200"] * 4, ("gb200", 4)),
        (["NVIDIA B300 SXM6 AC"] * 8, ("b300", 8)),
        (["NVIDIA GH200 480GB"], ("gh200480gb", 1)),
        (["NVIDIA T400", "NVIDIA H200 NVL"], ("h200", 1)),
    ],
)
def test_nvidia(machine, names, found):
    assert detect(machine(names, kfd=[CPU, SMALL_APU])) == found


@pytest.mark.parametrize(
    ("nodes", "found"),
    [
        ([CPU, CPU, *[MI300X] * 8], ("mi300x", 8)),
        ([CPU, CPU, *[MI325X] * 8], ("mi325x", 8)),
        ([CPU, SMALL_APU, MI355X], ("mi355x", 1)),
        ([CPU, STRIX_HALO], ("gfx1151", 1)),
        ([CPU, (90010, 0x740F)], ("gfx90a", 1)),
        ([CPU], None),
        ([], None),
    ],
)
def test_amd(machine, nodes, found):
    assert detect(machine(kfd=nodes)) == found


def test_nvidia_smi_without_a_driver_is_no_gpu(machine):
    assert detect(machine(["NVIDIA-SMI has failed"], status=9, kfd=[STRIX_HALO])) == ("gfx1151", 1)


def test_a_gpu_that_cannot_be_read_is_not_counted(machine):
    nodes = machine(kfd=[MI300X])
    (nodes / "1/properties").mkdir(parents=True)
    assert detect(nodes) == ("mi300x", 1)


def test_only_visible_gpus_are_counted(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert detect(machine(["NVIDIA H200"] * 8)) == ("h200", 2)
