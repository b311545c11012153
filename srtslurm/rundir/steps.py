"""What a job is made of: the planner builds these records, and the supervisor runs them.

Any text in them may hold the tokens of `tokens.py`. Nodes are indices into the allocation.
"""

from dataclasses import field
from typing import Any, Optional

from srtslurm.rundir.records import value_class

API_KEY = "OPENAI_API_KEY"


@value_class
class Container:
    image: str  # a file or folder, or a registry reference in either spelling (nvcr.io/a/b:1, nvcr.io#a/b:1)
    mounts: tuple[str, ...] = ()  # SOURCE:TARGET[:FLAGS]
    # Steps on one node that give the same name start from the file system that the setup tasks of that name
    # which they start after have left, as root unless they are MPI ranks. That is
    # how software is installed once per node.
    name: str = ""
    devices: tuple[str, ...] = ()  # device files to pass in; none means NVIDIA's own hook


@value_class
class Call:
    """An HTTP request: a POST of `body` as JSON, or a GET when there is none."""

    url: str
    body: Optional[dict[str, Any]] = None


@value_class
class Probe:
    """One condition for being ready.

    tcp       `target` is HOST:PORT, and accepts a connection
    http      `target` is a URL, and answers `status`
    log       `target` is a regular expression, and the step has printed a match
    count     `target` answers JSON whose list `items` has at least `count` entries that fit `where`
    generate  a POST of `body` to `target` answers with at least one generated token; it carries API_KEY, from
              the step's `env` or else the job's
    """

    kind: str
    target: str
    status: int = 200
    body: Optional[dict[str, Any]] = None
    label: str = ""  # what is awaited, for messages: "decode workers"
    items: str = ""
    where: dict[str, list[Any]] = field(default_factory=dict)  # field name to its accepted values
    count: int = 0
    patience_s: float = 240  # a generate probe fails once it has waited this long with no sign of life
    members: dict[str, str] = field(default_factory=dict)  # step name to text in its entry, to name who is missing


@value_class
class Restart:
    """All steps of one worker restart together."""

    policy: str = "never"  # or on-failure, always
    max_restarts: int = 3
    backoff_s: float = 10
    max_backoff_s: float = 300


@value_class
class Scrape:
    """Prometheus figures to sample during measurements: our name for each, to a pattern for its sample lines."""

    url: str
    sums: dict[str, str] = field(default_factory=dict)
    means: dict[str, str] = field(default_factory=dict)
    interval_s: Optional[float] = None  # None samples seldom enough not to disturb a server


@value_class
class Audit:
    """Counters that are held against what the client sent. Patterns are as in Scrape, and are summed over `urls`."""

    name: str  # whose they are, for messages: "the decode workers"
    urls: tuple[str, ...]
    requests: str = ""  # it must count each generation once
    cache_hits: str = ""
    cache_queries: str = ""
    health_checks: bool = False  # something checks these servers by generating, and is counted too


@value_class
class Step:
    """One launch. A service is ready once its probes pass, and must then stay up; a task, once it exits with 0.

    A task without `argv` launches nothing, and is ready once its probes pass.
    """

    name: str  # unique in the plan; names the log file
    role: str  # prefill, decode, agg, frontend, proxy, service, power, setup, check or benchmark
    argv: tuple[str, ...]
    nodes: tuple[int, ...]
    service: bool = True
    worker: Optional[int] = None
    gpus: tuple[int, ...] = ()  # on each node; the plan masks them itself, in `env`
    tasks_per_node: int = 1
    mpi: str = ""  # srun's --mpi
    env: dict[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()  # variables to remove, the image's own included
    files: dict[str, str] = field(default_factory=dict)  # name to text, written to tokens.FILES
    preamble: str = ""  # shell that the user asked for, run by bash ahead of argv and in its container
    wrapper: tuple[str, ...] = ()  # a command that is given argv, and runs it once it has fitted it to the image
    container: Optional[Container] = None
    srun_options: dict[str, str] = field(default_factory=dict)  # an empty value gives a bare flag
    ports: tuple[str, ...] = ()  # it listens on these, on each of its nodes
    after: tuple[str, ...] = ()  # it starts when these steps are ready
    go_after: tuple[str, ...] = ()  # it gets a line on its standard input when these are: it can prepare until then
    probes: tuple[Probe, ...] = ()
    timeout_s: Optional[float] = None  # to become ready; None leaves only the job's time limit
    critical: bool = True  # if not, the point outlives this step's failure
    restart: Restart = Restart()
    fatal: dict[str, str] = field(default_factory=dict)  # pattern of a log line that ends the point, to the likely fix
    suspect: dict[str, str] = field(default_factory=dict)  # likewise, for lines that only explain an exit or a stall
    log_facts: dict[str, str] = field(default_factory=dict)  # name to a pattern for a number; the largest counts
    expected_facts: dict[str, float] = field(default_factory=dict)  # the point fails if it logs another value
    scrape: Optional[Scrape] = None
    reset: tuple[Call, ...] = ()  # empties its caches, when it is kept running for the next point
    versions: tuple[str, ...] = ()  # Python distributions whose versions to record from its container
    # The id of the load that it sends, if its role is benchmark, or else prepares. It is left out once that is done.
    load: str = ""
    reports: bool = False  # it sends its phases and measurements, as control.py describes
    # Before it is signalled to stop, it gets a line on its standard input, and time for each task to print this.
    drained: str = ""
    cache_entry: str = ""  # KIND/KEY in the site's cache: this task only fills it, and is left out if it is there
    reuse_key: str = ""  # a packed job keeps a service running only if this is equal too
    registry: bool = False  # workers register with it, so it is kept running only if they are the same


@value_class
class Plan:
    """One point. It ends when every task has, or with `hold`, when it is cancelled."""

    name: str
    steps: tuple[Step, ...]
    url: str  # the public endpoint
    hold: bool = False
    teardown: tuple[Step, ...] = ()  # tasks to run once all else has stopped, whatever happened
    identity: dict[str, str] = field(default_factory=dict)  # distribution, or "image", to what the recipe expects
    audits: tuple[Audit, ...] = ()

    @property
    def workers(self) -> list[Step]:
        return [step for step in self.steps if step.worker is not None]


@value_class
class Job:
    """One allocation. Its plans run in turn, and a service that the next plan would start unchanged keeps running."""

    name: str
    plans: tuple[Plan, ...]
    nodes: tuple[int, ...]  # one count for each component of a heterogeneous job
    run: str = ""  # the run's id
    zipapp: str = "srtslurm.pyz"  # relative to the run
    launcher: str = "slurm"  # or local
    container_runtime: str = "pyxis"  # or apptainer, docker, podman, none
    container_args: tuple[str, ...] = ()  # the site's extra options for that runtime
    interface: str = ""  # empty: the one that the node's own name or default route leads to
    pythons: dict[str, str] = field(default_factory=dict)  # architecture (`uname -m`) to tokens.PYTHON
    pins: dict[str, str] = field(default_factory=dict)  # each tokens.pin, to its value
    cache_dir: str = ""  # the site's cache; without one, the run has its own
    cache_limit_bytes: int = 0
    hold_on_failure_s: float = 0  # how long a failed point's steps are left running, to be looked into
    time_limit_s: Optional[int] = None
    stalled_start_s: float = 600  # how long a start may show no life after a suspect line
    stop_grace_s: float = 10  # between asking a step to stop and killing it
