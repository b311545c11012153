"""Runs on each node for the length of a job: describes the node, answers checks, and cleans up after the job.

Requests are lines of JSON on standard input. When that closes, even because the supervisor was killed, it cleans up.
It starts on every node at once and ahead of everything else, so it imports little.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import json
import os
import shutil
import signal
import socket
import struct
import sys
import time
from pathlib import Path

REPLY = "::srtslurm-node:: "
OWNER = "SRTSLURM_STEP"  # in the environment of all that a step starts: the job's key, a slash, and the launch
GPU_MASKS = ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_SIOCGIFADDR = 0x8915
_PORT_WAIT_S, _GPU_WAIT_S, _CHORE_S = 1, 30, 120


def interfaces() -> dict[str, str]:
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                found[name] = socket.inet_ntoa(
                    fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))[20:24]
                )
    return found


def default_routes() -> list[str]:
    rows = map(str.split, read("/proc/net/route").decode().splitlines())
    return [row[0] for row in rows if row[1] == "00000000"]


def own_addresses() -> list[str]:
    try:
        return socket.gethostbyname_ex(socket.gethostname())[2]
    except OSError:
        return []


def choose_address(wanted: str, known: dict[str, str], named: list[str], routed: list[str]) -> tuple[str, str]:
    """The interface and address that other nodes should use. Raises LookupError rather than guess."""
    usable = {nic: ip for nic, ip in known.items() if not ip.startswith("169.254.")}
    # The node's name may lead to loopback, as Debian's 127.0.1.1 does, and that is no use to another node.
    outward = [nic for nic, ip in usable.items() if not ip.startswith("127.")]
    by_name = [nic for nic in outward if usable[nic] in named]
    for nic in [wanted] if wanted else [*by_name, *routed, *(outward if len(outward) == 1 else ())]:
        if nic in usable:
            return nic, usable[nic]
    listing = ", ".join(f"{nic} ({ip})" for nic, ip in usable.items()) or "none"
    problem = f"{wanted} has no usable IPv4 address" if wanted else "no interface is clearly the cluster's"
    raise LookupError(f"{problem}; this node has {listing}")


def run(argv: list[str], env: dict[str, str] | None = None, timeout_s: float = 20) -> str:
    """What a command prints, or nothing if it fails."""
    if not shutil.which(argv[0]):
        return ""
    import subprocess

    try:
        done = subprocess.run(
            argv, env={**os.environ, **(env or {})}, input=b"", capture_output=True, timeout=timeout_s, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def nvidia(query: str) -> list[list[str]]:
    return [line.split(", ") for line in run(["nvidia-smi", query, "--format=csv,noheader,nounits"]).splitlines()]


def read(path: str) -> bytes:
    try:
        with io.FileIO(path) as file:
            return file.readall()
    except OSError:
        return b""


def hardware() -> dict[str, object]:
    if rows := nvidia("--query-gpu=name,driver_version"):
        return {"gpus": [row[0] for row in rows], "driver": rows[0][-1], "nvidia": True}
    names = (read(f"/sys/class/drm/renderD{minor}/device/product_name") for minor in range(128, 192))
    driver = read("/sys/module/amdgpu/version").decode().strip()
    return {"gpus": [name.decode().strip() for name in names if name], "driver": driver, "nvidia": False}


def describe(interface: str, local: bool) -> dict[str, object]:
    facts = {
        "name": os.environ.get("SLURMD_NODENAME", "") * (not local) or socket.gethostname(),
        "arch": os.uname().machine,
        "masks": {name: os.environ[name].split(",") for name in GPU_MASKS if os.environ.get(name)},
        **hardware(),
    }
    if local:
        return {**facts, "nic": socket.if_indextoname(1), "ip": "127.0.0.1"}
    try:
        nic, ip = choose_address(interface, interfaces(), own_addresses(), default_routes())
    except LookupError as error:
        return {**facts, "error": str(error)}
    return {**facts, "nic": nic, "ip": ip}


def taken(address: str, ports: list[int]) -> list[int]:
    found = []
    for port in ports:
        with socket.socket() as probe:
            # As servers do, so that connections still winding down do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((address, port))
            except OSError:
                found.append(port)
    return found


def gpu_holders(gpus: list[str]) -> list[str]:
    """Processes with more than a GiB on these GPUs. Monitors and MPS servers stay below that."""
    if not gpus or not (holders := nvidia("--query-compute-apps=gpu_uuid,pid,used_memory")):
        return []
    ours = {row[-1]: row[0] for row in nvidia("--query-gpu=index,uuid") if row[0] in gpus or row[-1] in gpus}
    return [
        f"process {row[1]} holds {row[2]} MiB of GPU {ours[row[0]]}"
        for row in holders
        if row[0] in ours and row[-1].isdecimal() and int(row[-1]) > 1024
    ]


def check(
    address: str,
    ports: list[int],
    gpus: list[str],
    folders: list[str],
    links: dict[str, str],
    paths: list[str],
    programs: dict[str, str | None],
) -> dict[str, object]:
    """Make what steps need here, and say what is missing or in use. What is in use gets a moment to be let go."""
    for folder in folders:
        with contextlib.suppress(FileExistsError):  # a file is mounted as it is
            Path(folder).mkdir(parents=True)
    for link, target in links.items():
        with contextlib.suppress(FileExistsError):
            Path(link).symlink_to(target)
    start = time.monotonic()
    while (busy := taken(address, ports)) and time.monotonic() < start + _PORT_WAIT_S:
        time.sleep(0.1)
    while (holders := gpu_holders(gpus)) and time.monotonic() < start + _GPU_WAIT_S:
        time.sleep(1)
    return {
        "ports": busy,
        "gpus": holders,
        "paths": [path for path in paths if not os.access(path, os.F_OK)],
        "programs": [name for name, path in programs.items() if not shutil.which(name, path=path)],
    }


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_owned(owners: list[str]) -> None:
    """Kill whatever those launches started, even if it left their process group."""
    marks = [f"{OWNER}={owner}".encode() for owner in owners]
    if not (marks and Path("/proc").is_dir()):
        return
    for entry in os.scandir("/proc"):
        if entry.name.isdecimal() and any(map(read(f"{entry.path}/environ").__contains__, marks)):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(int(entry.name), signal.SIGKILL)


def remove_tree(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if Path(path).exists():  # overlays and unpacked images hold folders that their owner may not enter
        run(["chmod", "-R", "u+rwX", path])
        shutil.rmtree(path, ignore_errors=True)


def main(key: str, scratch: str, interface: str, first: str) -> None:
    local = first == "local"
    index = 0 if local else int(first) + int(os.environ["SLURM_NODEID"])
    groups: list[int] = []
    chores: dict[str, list[tuple[list[str], dict[str, str]]]] = {}

    def reply(number: int, answer: object) -> None:
        print(REPLY + json.dumps([number, index, answer]), flush=True)

    def leave(*_: object) -> None:
        sys.exit(0)

    signal.signal(signal.SIGTERM, leave)
    try:
        Path(scratch).mkdir(0o700, exist_ok=True)
        reply(0, describe(interface, local))
        for number, verb, by_node in map(json.loads, sys.stdin):
            if (details := by_node.get(str(index))) is None:
                continue
            if verb == "check":
                reply(number, check(**details))
            elif verb == "run":
                reply(number, run(details, timeout_s=_CHORE_S))
            elif verb == "sweep":
                kill_owned([details])
            elif verb == "groups":
                groups = details
            else:
                chores.update(details)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for leader in groups:
            kill_group(leader)
        kill_owned([f"{key}/"])
        for name in sorted(chores):
            for argv, env in chores[name]:
                run(argv, env, _CHORE_S)
        remove_tree(scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
