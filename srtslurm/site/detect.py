"""Finds this machine's GPUs, for `--local`."""

import contextlib
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

from srtslurm.site.hardware import TABLE, row_name

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")

# PCI device ids, with those of virtual functions. The architecture alone cannot tell an MI300X from an MI325X.
_INSTINCT = {"mi300x": (0x74A1, 0x74A9, 0x74B5, 0x74BD), "mi325x": (0x74A5, 0x74B9), "mi355x": (0x75A3, 0x75B3)}


def detect(kfd_nodes: Path = KFD_NODES) -> tuple[str, int] | None:
    """The GPU type and how many are visible. The type is a row of the hardware table if one fits, or else a label."""
    nvidia = _nvidia()
    if not (found := Counter(nvidia or _amd(kfd_nodes))):
        return None
    # A machine may also have a display adapter or a processor's own graphics, so known and numerous types come first.
    gpu_type = max(found, key=lambda name: (name in TABLE, found[name]))
    mask = os.environ.get("CUDA_VISIBLE_DEVICES" if nvidia else "ROCR_VISIBLE_DEVICES")  # neither source heeds it
    if mask:
        return gpu_type, min(found[gpu_type], len(mask.split(",")))
    return gpu_type, found[gpu_type]


def _nvidia() -> list[str]:
    argv = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.run(argv, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [_nvidia_type(name) for name in names.lower().splitlines() if name.strip()]


def _nvidia_type(name: str) -> str:
    for word in re.findall(r"\w+", name):
        if word in TABLE:
            return str(word)
    return row_name(name.removeprefix("nvidia"))


def _amd(kfd_nodes: Path) -> list[str]:
    types = []
    for file in sorted(kfd_nodes.glob("*/properties")):
        with contextlib.suppress(OSError):  # the kernel refuses to describe a GPU that this cgroup may not use
            facts = {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d+)$", file.read_text())}
            if version := facts.get("gfx_target_version"):  # 0 for a CPU; 110501 is gfx1151
                arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                types.append(next((name for name, ids in _INSTINCT.items() if facts.get("device_id") in ids), arch))
    return types
