"""What Slurm says of its partitions, limits and blocks. Each question is asked once, and no answer means no limit."""

import functools
import getpass
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from srtslurm.jobs import slurm

_ASK_S = 5
_CHOICES = ("partition", "account", "qos")
_FIRST_WITH_SEGMENTS = (24, 5)
_WORKING = ("idle", "mix", "alloc", "comp", "plnd")  # sinfo's states of a node that will take jobs


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    is_up: bool
    nodes: str  # a host list
    node_count: int
    max_nodes: float
    max_time_s: float
    qos: str
    topology: str


@dataclass(frozen=True)
class Limit:
    """The most that one job may have of something."""

    most: float = math.inf
    source: str = ""  # "the QOS short"


@dataclass(frozen=True)
class JobLimits:
    """Slurm accepts a job that exceeds one of these, and then leaves it in the queue for ever."""

    time_s: Limit = Limit()
    nodes: Limit = Limit()
    gpus: Limit = Limit()
    min_gpus: int = 0


@dataclass(frozen=True)
class _Policy:
    """The limits of a QOS or an association, each None unless it is set there."""

    source: str
    time_s: float | None
    nodes: float | None
    gpus: float | None
    min_gpus: float | None = None
    flags: str = ""


def forget() -> None:
    """Ask again from now on. A long-lived program may outlast a change to the cluster."""
    _ask.cache_clear()
    _all_partitions.cache_clear()
    _job_limits.cache_clear()
    block_size.cache_clear()


def partitions(names: str) -> list[Partition]:
    """The partitions of a `--partition` option, or without one the default."""
    names = names or os.environ.get("SBATCH_PARTITION", "")
    if not names:
        return [partition for partition in _all_partitions() if partition.is_default]
    return [partition for partition in _all_partitions() if partition.name in names.split(",")]


def architecture(partition_names: str) -> str:
    """The `uname -m` of their nodes, if all have the same and Slurm says so."""
    nodes = ",".join(partition.nodes for partition in partitions(partition_names) if partition.node_count)
    if not nodes:
        return ""
    found: set[str] = set(re.findall(r"\bArch=(\w+)", _ask("scontrol", "show", "node", nodes)))
    return found.pop() if len(found) == 1 else ""


def unavailable_nodes(partition: Partition) -> int:
    """How many of its nodes are down, drained or reserved just now."""
    listing = _ask("sinfo", "--noheader", f"--partition={partition.name}", "--format=%t %D")
    counts = re.findall(r"^(\S+) (\d+)$", listing, re.MULTILINE)
    return sum(int(count) for state, count in counts if not state.startswith(_WORKING) or state.endswith(("*", "$")))


@functools.cache
def block_size(partition_names: str) -> int:
    """The nodes in one block of the cluster's topology; or 0 if it has no blocks, or its Slurm no `--segment`."""
    topologies = [partition.topology for partition in partitions(partition_names) if partition.topology]
    shown = _ask("scontrol", "show", "topology", *topologies[:1])
    block = re.search(r"^BlockName=\S+ .*?Nodes=(\S+)(?: BlockSize=(\d+))?", shown, re.MULTILINE)
    if not block:
        return 0
    version = re.search(r"(\d+)\.(\d+)", _ask("scontrol", "--version"))
    if not version or (int(version[1]), int(version[2])) < _FIRST_WITH_SEGMENTS:
        return 0
    if block[2]:
        return int(block[2])
    return len(_ask("scontrol", "show", "hostnames", block[1]).split())


def job_limits(directives: Mapping[str, str]) -> JobLimits:
    """The limits on a job with these sbatch options. Of several partitions, the one that allows most counts."""
    if "clusters" in directives:  # what this cluster says does not hold there
        return JobLimits()
    chosen = (directives.get(name) or os.environ.get(f"SBATCH_{name.upper()}", "") for name in _CHOICES)
    return _job_limits(*chosen)


def may_be_lifted(directives: Mapping[str, str]) -> bool:
    """Whether other limits may apply than `job_limits` finds: a site's plugin can move a job to another QOS."""
    plugins = re.search(r"^JobSubmitPlugins\s*= (?!\(null\))\S", _config(), re.MULTILINE)
    return bool(plugins) or "reservation" in directives


@functools.cache
def _job_limits(partition_names: str, account: str, qos: str) -> JobLimits:
    each = [_limits_in(partition, account, qos) for partition in partitions(partition_names)]
    if not each:
        return JobLimits()
    return JobLimits(
        time_s=max((limits.time_s for limits in each), key=lambda limit: limit.most),
        nodes=max((limits.nodes for limits in each), key=lambda limit: limit.most),
        gpus=max((limits.gpus for limits in each), key=lambda limit: limit.most),
        min_gpus=min(limits.min_gpus for limits in each),
    )


def _limits_in(partition: Partition, account: str, qos: str) -> JobLimits:
    policies = _policies(partition, account, qos)
    flags = ",".join(policy.flags for policy in policies)

    def first(values: list[float | None]) -> Limit:
        for policy, value in zip(policies, values, strict=True):
            if value is not None:
                return Limit(value, policy.source)
        return Limit()

    time_s = first([policy.time_s for policy in policies])
    nodes = first([policy.nodes for policy in policies])
    if "PartitionTimeLimit" not in flags and partition.max_time_s < time_s.most:
        time_s = Limit(partition.max_time_s, f"the partition {partition.name}")
    if "PartitionMaxNodes" not in flags and partition.max_nodes < nodes.most:
        nodes = Limit(partition.max_nodes, f"the partition {partition.name}")
    min_gpus = first([policy.min_gpus for policy in policies])
    return JobLimits(
        time_s, nodes, first([policy.gpus for policy in policies]), int(min_gpus.most) if min_gpus.source else 0
    )


def _policies(partition: Partition, account: str, qos: str) -> list[_Policy]:
    """Those that apply to a job, in Slurm's order: for each limit, the first that sets it decides."""
    enforced = re.search(r"^AccountingStorageEnforce\s*=.*(limits|safe|all)", _config(), re.MULTILINE)
    if not enforced:
        return []
    default_qos, association = _association(partition.name, account)
    qualities = dict(_qualities())
    own = qualities.get(qos or default_qos)
    if own is None:  # it might lift any of the others' limits
        return []
    order = [qualities.get(partition.qos), own]
    if "OverPartQOS" in own.flags:
        order.reverse()
    return [policy for policy in (*order, association) if policy]


def _association(partition: str, account: str) -> tuple[str, _Policy | None]:
    """The user's default QOS in that account and partition, and the limits there."""
    cluster = re.search(r"^ClusterName\s*= (\S+)", _config(), re.MULTILINE)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        return "", None
    columns = "defaultaccount,cluster,account,partition,defaultqos,qos,maxwall,maxtres"
    found: tuple[str, _Policy | None] = ("", None)
    for row in _accounts(columns, "user", user, "withassoc"):
        if not cluster or row["cluster"] != cluster[1] or row["account"] != (account or row["defaultaccount"]).lower():
            continue
        if row["partition"] not in ("", partition):
            continue
        allowed = row["qos"].split(",")
        fallback = allowed[0] if len(allowed) == 1 else "normal"
        policy = _Policy(
            source=f"the account {row['account']}",
            time_s=_seconds(row["maxwall"]),
            nodes=_least("node", row["maxtres"]),
            gpus=_least("gres/gpu", row["maxtres"]),
        )
        found = (row["defaultqos"] or fallback, policy)
        if row["partition"]:  # it beats the one for all partitions
            break
    return found


def _qualities() -> Iterator[tuple[str, _Policy]]:
    for row in _accounts("name,maxwall,maxtres,maxtresperuser,grptres,mintres,flags", "qos"):
        # One job cannot have more than all of a user's or the whole QOS's jobs together.
        ceilings = (row["maxtres"], row["maxtresperuser"], row["grptres"])
        policy = _Policy(
            source=f"the QOS {row['name']}",
            time_s=_seconds(row["maxwall"]),
            nodes=_least("node", *ceilings),
            gpus=_least("gres/gpu", *ceilings),
            min_gpus=_least("gres/gpu", row["mintres"]),
            flags=row["flags"],
        )
        yield row["name"], policy


def _accounts(columns: str, *what: str) -> list[dict[str, str]]:
    names = columns.split(",")
    listing = _ask("sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={columns}")
    rows = [line.split("|") for line in listing.splitlines()]
    return [dict(zip(names, row, strict=True)) for row in rows if len(row) == len(names)]


@functools.cache
def _all_partitions() -> list[Partition]:
    found = []
    for line in _ask("scontrol", "--all", "--oneliner", "show", "partition").splitlines():
        fields = dict(re.findall(r"(\w+)=(\S+)", line))
        if "PartitionName" not in fields:
            continue
        max_nodes = fields.get("MaxNodes", "")
        partition = Partition(
            name=fields["PartitionName"],
            is_default=fields.get("Default") == "YES",
            is_up=fields.get("State") != "DOWN",
            nodes=fields.get("Nodes", ""),
            node_count=int(fields.get("TotalNodes", 0)),
            max_nodes=int(max_nodes) if max_nodes.isdecimal() else math.inf,
            max_time_s=_seconds(fields.get("MaxTime", "")) or math.inf,
            qos=fields.get("QoS", ""),
            topology=fields.get("Topology", ""),
        )
        found.append(partition)
    return found


def _least(resource: str, *lists: str) -> int | None:
    """The smallest count of a resource in lists such as `cpu=8,node=2`."""
    counts = re.findall(rf"(?:^|,){resource}=(\d+)(K?)", ",".join(lists))
    return min((int(count) * (1024 if thousands else 1) for count, thousands in counts), default=None)


def _seconds(clock: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", clock)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _config() -> str:
    return _ask("scontrol", "show", "config")


@functools.cache
def _ask(*argv: str) -> str:
    try:
        return slurm.call(*argv, timeout_s=_ASK_S)
    except slurm.SlurmError:
        return ""
