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
_REPLY_PART = 900  # srun relays a line of over 1,024 bytes in pieces, and other nodes' lines can come between them
_SIOCGIFADDR = 0x8915
_PORT_WAIT_S = 1
_COMMAND_S = 120
_IDLE_GPU_MIB = 1024  # monitors and MPS servers stay below this
_IDLE_VRAM_SHARE = 0.02  # an engine sizes its KV cache from what is free, so more than this would move the figures
_COMPILERS = ("nvcc", "cicc", "ptxas", "cudafe", "nvlink", "hipcc", "clang", "cc1", "gcc", "g++", "c++", "ninja")
SYSFS = "/sys/class"


def interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found[name] = socket.inet_ntoa(ifreq[20:24])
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
    if wanted:
        candidates = [wanted]
        problem = f"{wanted} has no usable IPv4 address"
    else:
        candidates = [nic for nic in outward if usable[nic] in named] + routed
        if len(outward) == 1:
            candidates += outward
        problem = "no interface is clearly the cluster's"
    for nic in candidates:
        if nic in usable:
            return nic, usable[nic]
    listing = ", ".join(f"{nic} ({ip})" for nic, ip in usable.items()) or "none"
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


def nvidia_smi(query: str) -> list[list[str]]:
    table = run(["nvidia-smi", query, "--format=csv,noheader,nounits"])
    return [line.split(", ") for line in table.splitlines()]


def read(path: str) -> bytes:
    try:
        with io.FileIO(path) as file:
            return file.readall()
    except OSError:
        return b""


def amd_devices() -> list[str]:
    """The sysfs folder of each AMD GPU that this job may use, in ROCm's order."""
    folders = []
    for node in sorted(Path(f"{SYSFS}/kfd/kfd/topology/nodes").glob("[0-9]*"), key=lambda path: int(path.name)):
        words = read(f"{node}/properties").decode().split()  # a GPU of another job cannot be read
        properties = dict(zip(words[::2], words[1::2]))
        if properties.get("simd_count", "0") != "0":
            folders.append(f"{SYSFS}/drm/renderD{properties['drm_render_minor']}/device")
    return folders


def hardware() -> dict[str, object]:
    if rows := nvidia_smi("--query-gpu=name,driver_version"):
        return {"gpus": [row[0] for row in rows], "driver": rows[0][-1], "nvidia": True}
    names = [read(f"{device}/product_name").decode().strip() for device in amd_devices()]
    driver = read("/sys/module/amdgpu/version").decode().strip()
    return {"gpus": [name for name in names if name], "driver": driver, "nvidia": False}


def block() -> str:
    """This node's block in Slurm's topology, or else its NVLink domain if that reaches beyond the node."""
    if os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN") == "block.node":
        return os.environ["SLURM_TOPOLOGY_ADDR"].partition(".")[0]
    if os.uname().machine == "aarch64":  # only Grace systems have such domains
        for row in nvidia_smi("--query-gpu=fabric.clusterUuid,fabric.cliqueId"):
            if row[-1].isdecimal() and row[0].strip("0-"):
                return ".".join(row)
    return ""


def describe(interface: str, local: bool) -> dict[str, object]:
    """The fields of a `launchers.Node`; or in place of its address, an error."""
    hostname = socket.gethostname()
    facts = {
        "name": hostname if local else os.environ.get("SLURMD_NODENAME", hostname),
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
    return {**facts, "nic": nic, "ip": ip, "block": block()}


def taken(address: str, ports: list[int]) -> list[int]:
    """Those of the ports that a server could not listen on."""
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
    """Describe what holds memory on these GPUs, which are given by index or UUID."""
    if not gpus:
        return []
    return nvidia_holders(gpus) + amd_holders(gpus)


def amd_holders(gpus: list[str]) -> list[str]:
    """AMD's driver goes on clearing memory for minutes after its process has gone, so the memory itself is read."""
    holders = []
    for index, device in enumerate(amd_devices()):
        used = int(read(f"{device}/mem_info_vram_used") or 0)
        total = int(read(f"{device}/mem_info_vram_total") or 0)
        if str(index) in gpus and used > max(total * _IDLE_VRAM_SHARE, _IDLE_GPU_MIB << 20):
            holders.append(f"{used >> 20} MiB of GPU {index} are in use")
    return holders


def nvidia_holders(gpus: list[str]) -> list[str]:
    processes = [row for row in nvidia_smi("--query-compute-apps=gpu_uuid,pid,used_memory") if len(row) == 3]
    if not processes:
        return []
    listing = [row for row in nvidia_smi("--query-gpu=index,uuid") if len(row) == 2]
    indices = {uuid: index for index, uuid in listing if index in gpus or uuid in gpus}
    return [
        f"process {pid} holds {mib} MiB of GPU {indices[uuid]}"
        for uuid, pid, mib in processes
        if uuid in indices and mib.isdecimal() and int(mib) > _IDLE_GPU_MIB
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
    """Meet a `nodes.Needs`, and return the fields of a `nodes.Unmet`. A port in use gets a moment to be let go."""
    for folder in folders:
        with contextlib.suppress(OSError):  # a file is mounted as it is, and a failure is reported below
            Path(folder).mkdir(parents=True)
    for link, target in links.items():
        with contextlib.suppress(FileExistsError):
            Path(link).symlink_to(target)
    start = time.monotonic()
    while (busy := taken(address, ports)) and time.monotonic() < start + _PORT_WAIT_S:
        time.sleep(0.1)
    return {
        "ports": busy,
        "gpus": gpu_holders(gpus),
        "paths": [path for path in paths + folders if not os.access(path, os.F_OK)],
        "programs": [name for name, path in programs.items() if not shutil.which(name, path=path)],
    }


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def processes() -> list[int]:
    if not Path("/proc").is_dir():
        return []
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()]


def owned(owners: list[str]) -> list[int]:
    """The processes that those launches started, even those that have left their process group."""
    marks = [f"{OWNER}={owner}".encode() for owner in owners]
    found = []
    for pid in processes() if marks else ():
        environment = read(f"/proc/{pid}/environ")
        if any(mark in environment for mark in marks):
            found.append(pid)
    return found


def kill_owned(owners: list[str]) -> None:
    for pid in owned(owners):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def terminate_owned(owner: str) -> None:
    """Ask a launch's command to stop. Its children are left for it to stop, as Slurm leaves them."""
    pids = owned([owner])
    # All are looked up first, as a process that has stopped passes its children on to another parent.
    for pid in [pid for pid in pids if parent(pid) not in pids]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)


def parent(pid: int) -> int:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else 0


def compiling(key: str) -> bool:
    """Whether a compiler of this job's is running. One of root's may be in Docker, which hides whose it is."""
    for pid in processes():
        if read(f"/proc/{pid}/comm").decode(errors="replace").startswith(_COMPILERS):
            environment = read(f"/proc/{pid}/environ")
            if not environment or f"{OWNER}={key}/".encode() in environment:
                return True
    return False


def remove_tree(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if Path(path).exists():  # overlays and unpacked images hold folders that their owner may not enter
        run(["chmod", "-R", "u+rwX", path])
        shutil.rmtree(path, ignore_errors=True)


class Agent:
    """Serves the requests of `nodes.Agents`."""

    def __init__(self, index: int, key: str, scratch: str) -> None:
        self._index = index
        self._key = key
        self._scratch = scratch
        self._groups: list[int] = []
        self._at_exit: dict[str, tuple[list[str], dict[str, str]]] = {}

    def reply(self, number: int, answer: object) -> None:
        """Print an answer in parts, each on a line that names this agent. An empty part ends it."""
        text = json.dumps([number, answer])
        for start in range(0, len(text), _REPLY_PART):
            print(f"{REPLY}{self._index}:{text[start : start + _REPLY_PART]}")
        print(f"{REPLY}{self._index}:", flush=True)

    def serve(self, line: str) -> None:
        number, verb, by_agent = json.loads(line)
        details = by_agent.get(str(self._index))
        if details is None:
            return
        if verb == "check":
            self.reply(number, check(**details))
        elif verb == "run":
            self.reply(number, run(details, timeout_s=_COMMAND_S))
        elif verb == "compiling":
            self.reply(number, compiling(self._key))
        elif verb == "terminate":
            terminate_owned(details)
        elif verb == "kill":
            kill_owned([details])
        elif verb == "watch_groups":
            self._groups = details
        elif verb == "at_exit":
            name, argv, env = details
            self._at_exit[name] = (argv, env)
        elif verb == "cancel_at_exit":
            self._at_exit.pop(details, None)

    def clean_up(self) -> None:
        for leader in self._groups:
            kill_group(leader)
        kill_owned([f"{self._key}/"])
        for name in sorted(self._at_exit):
            argv, env = self._at_exit[name]
            run(argv, env, _COMMAND_S)
        remove_tree(self._scratch)


def main(key: str, scratch: str, interface: str, first_node: str) -> None:
    """`first_node` is the index of the first node of this component of the job, or "local"."""
    local = first_node == "local"
    index = 0 if local else int(first_node) + int(os.environ["SLURM_NODEID"])
    agent = Agent(index, key, scratch)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        Path(scratch).mkdir(0o700, exist_ok=True)
        agent.reply(0, describe(interface, local))
        for line in sys.stdin:
            agent.serve(line)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        agent.clean_up()


if __name__ == "__main__":
    main(*sys.argv[1:])
