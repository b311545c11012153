"""A recipe's `services`: processes that run beside the workers."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, model_validator

from srtslurm.errors import did_you_mean
from srtslurm.fields import Count, Environment, Model, Options, Pattern, Port, Words

INFRASTRUCTURE = ("etcd", "nats", "mooncake-master")
_OPTIONS = {
    "generic": (),
    "etcd": ("authenticate",),
    "nats": ("max_payload_mb", "authenticate"),
    "mooncake-master": ("store_config", "device_names_by_gpu"),
    "mooncake-store": (),
    "lmcache-server": (),
    "dcgm-exporter": ("port", "collect_interval_ms"),
    "node-exporter": ("port",),
    "process-exporter": ("port", "binary"),
}
_OPTION_TYPES = {"store_config": dict, "device_names_by_gpu": list, "binary": str, "authenticate": bool}  # else int


class TcpProbe(Model):
    port: Port


class HttpProbe(TcpProbe):
    path: str = "/health"
    status: int = 200


class LogProbe(Model):
    pattern: Pattern


class Readiness(Model):
    port: Port | None = Field(None, description="Ready once this port accepts a connection.")
    tcp: TcpProbe | None = Field(None, description="The same.")
    http: HttpProbe | None = Field(None, description="Ready once `path` answers `status`.")
    log: LogProbe | None = Field(None, description="Ready once it prints a match for `pattern`.")
    timeout_seconds: PositiveFloat = Field(120, description="The deadline.")
    interval_seconds: PositiveFloat = Field(2, description="Accepted; readiness is seen at once.")

    @property
    def probed_port(self) -> int | None:
        probe = self.tcp or self.http
        return probe.port if probe else self.port

    @model_validator(mode="after")
    def _one_probe(self) -> "Readiness":
        if sum(map(bool, (self.port, self.tcp, self.http, self.log))) != 1:
            raise ValueError("readiness is one probe; give just one of port, tcp, http and log")
        return self


class ServicePlacement(Model):
    node: Literal["head", "infra", "dedicated", "prefill", "decode", "agg", "workers", "compute", "all"] | None = Field(
        None, description="One instance on each such node; by default the type's."
    )
    per: Literal["node", "worker"] = Field("node", description="Or one for each worker, with that worker's GPUs.")


class Service(Model):
    name: str = Field(pattern=r"^\w[\w.-]*$", description="Unique. `etcd` and `nats` replace the implied ones.")
    type: str = Field("generic", description=f"One of {', '.join(_OPTIONS)}.")
    options: dict[str, Any] = Field(default_factory=dict, description="The type's own settings.")
    command: Words = Field((), description="Its arguments, with no shell; by default the type's.")
    args: Words = Field((), description="Appended to the command.")
    container: str | None = Field(None, description="By default the model's; etcd and NATS run on the host.")
    env: Environment = Field(default_factory=dict, description="Its variables.")
    preamble: str = Field("", description="Shell to run first.")
    enabled: bool = Field(True, description="False drops it, an implied one too.")
    external: str | None = Field(None, description="The address of a running etcd, NATS or Mooncake master.")
    placement: ServicePlacement = ServicePlacement.default()
    readiness: Readiness | None = None
    start: Literal["infra", "before_workers", "after_frontend"] | None = Field(None, description="When it starts.")
    critical: bool | None = Field(None, description="Whether its end fails the point; by default not for generic ones.")
    terminal: bool = Field(False, description="The point ends when it does. The benchmark must be `manual`.")
    inherit_discovery_env: bool = Field(True, description="Pass it `ETCD_ENDPOINTS` and `NATS_SERVER`.")
    cpus_per_task: Count | None = Field(None, description="For srun.")
    cpu_bind: str | None = Field(None, description="For srun.")
    srun_options: Options = Field(default_factory=dict, description="For srun.")

    @model_validator(mode="after")
    def _fits_type(self) -> "Service":
        if self.type not in _OPTIONS:
            raise ValueError(f"no service type is named {self.type}; {did_you_mean(self.type, _OPTIONS)}")
        for name, value in self.options.items():
            if name not in _OPTIONS[self.type]:
                fix = did_you_mean(name, _OPTIONS[self.type]) if _OPTIONS[self.type] else "remove it"
                raise ValueError(f"{self.type} has no option {name}; {fix}")
            kind = _OPTION_TYPES.get(name, int)
            if not isinstance(value, kind):
                raise ValueError(f"the option {name} is {value!r}; give a value of type {kind.__name__}")
        if self.enabled and not self.command and self.type in ("generic", "mooncake-store"):
            raise ValueError(f"{self.name} has nothing to run; give it a command, as a list")
        if (self.external or self.placement.node == "dedicated") and self.type not in INFRASTRUCTURE:
            raise ValueError(f"only {', '.join(INFRASTRUCTURE)} can be external or dedicated; place it elsewhere")
        return self
