"""TensorRT-LLM's own disaggregation server, or with one aggregated worker, none."""

from collections.abc import Collection
from typing import Any, Literal

import yaml
from pydantic import Field

from srtslurm.engines.base import ServerProcess, Serving, flags
from srtslurm.engines.trtllm import TensorRTLLM
from srtslurm.frontends.base import Frontend, Workers, by_role
from srtslurm.rundir import tokens


class TensorRTLLMServe(Frontend):
    type: Literal["trtllm_serve"] = "trtllm_serve"
    ctx_router: dict[str, Any] = Field({}, description="How to choose a prefill worker.")
    gen_router: dict[str, Any] = Field({}, description="How to choose a decode worker.")
    server_config_extra: dict[str, Any] = Field({}, description="More keys for the server's file.")

    engines = (TensorRTLLM,)
    replicates = False

    def is_direct(self, roles: Collection[str]) -> bool:
        return "agg" in roles

    def launch(self, workers: Workers, node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        def servers(role: str, router: dict[str, Any]) -> dict[str, Any]:
            urls = [process.address for process in by_role(workers)[role].values()]
            return {"num_instances": len(urls), "urls": urls, **({"router": router} if router else {})}

        config = {
            "context_servers": servers("prefill", self.ctx_router),
            "generation_servers": servers("decode", self.gen_router),
            **self.server_config_extra,
            "hostname": host,
            "port": port,
        }
        # Block style leaves the port's token unquoted, so that it reads as a number once filled in.
        files = {"trtllm_serve.yaml": yaml.dump(config, Dumper=yaml.CSafeDumper, default_flow_style=False)}
        args = {"request_timeout": 86400, **self.args}  # left alone, it ends every request after 180 seconds
        # The long form is --config_file up to 1.3.0rc3 at least, and --config later.
        argv = ["trtllm-serve", "disaggregated", "-c", f"{tokens.FILES}/trtllm_serve.yaml", *flags(args)]
        return ServerProcess(argv, (node,), ports=[port], files=files, http=port)
