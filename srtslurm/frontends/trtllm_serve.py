"""TensorRT-LLM's own disaggregation server, or with one aggregated worker, none."""

from collections.abc import Collection
from typing import Any, Literal

import yaml
from pydantic import Field

from srtslurm.engines.base import Serving
from srtslurm.engines.flags import flags
from srtslurm.engines.ports import Ports
from srtslurm.engines.trtllm import DECODE_ALONE_ENV
from srtslurm.frontends.base import Endpoint, RouterFrontend, RouterProcess, Workers, by_role
from srtslurm.rundir import tokens


class TensorRTLLMServe(RouterFrontend):
    type: Literal["trtllm_serve"] = "trtllm_serve"
    ctx_router: dict[str, Any] = Field(default_factory=dict, description="How to choose a prefill worker.")
    gen_router: dict[str, Any] = Field(default_factory=dict, description="How to choose a decode worker.")
    server_config_extra: dict[str, Any] = Field(default_factory=dict, description="More keys for the server's file.")

    replicates = False

    def router(self, roles: Collection[str]) -> RouterFrontend | None:
        return self if "decode" in roles else None

    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        roles = by_role(workers)
        config = {
            "context_servers": _servers(roles.get("prefill", {}), self.ctx_router),
            "generation_servers": _servers(roles["decode"], self.gen_router),
            **self.server_config_extra,
            "hostname": endpoint.host,
            "port": endpoint.port,
        }
        # Block style leaves the port's token unquoted, so that it reads as a number once filled in.
        files = {"trtllm_serve.yaml": yaml.dump(config, Dumper=yaml.CSafeDumper, default_flow_style=False)}
        args = {"request_timeout": 86400, **self.args}  # left alone, it ends every request after 180 seconds
        # The long form is --config_file up to 1.3.0rc3 at least, and --config later.
        argv = ["trtllm-serve", "disaggregated", "-c", f"{tokens.FILES}/trtllm_serve.yaml", *flags(args)]
        return RouterProcess(argv, files=files, defaults={} if "prefill" in roles else DECODE_ALONE_ENV)


def _servers(workers: Workers, router: dict[str, Any]) -> dict[str, Any]:
    section: dict[str, Any] = {"num_instances": len(workers), "urls": [process.address for process in workers.values()]}
    if router:
        section["router"] = router
    return section
