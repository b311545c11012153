"""Steps that expose the working GPUs' power, for the supervisor to sample."""

from collections import defaultdict

from srtslurm.engines.ports import Ports
from srtslurm.planning.context import Context
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe, Scrape, Step


def power_steps(context: Context, ports: Ports) -> list[Step]:
    if not context.recipe.telemetry.enabled or context.site.simulate:
        return []
    by_node = defaultdict(list)
    for _, node, gpu in context.working_gpus():
        by_node[node].append(gpu)
    return [_meter(context, node, gpus, ports) for node, gpus in by_node.items()]


def _meter(context: Context, node: int, gpus: list[int], ports: Ports) -> Step:
    telemetry = context.recipe.telemetry
    exporter = telemetry.dcgm_exporter
    host = tokens.ip(node)
    if not exporter:
        port = ports.one(node)
        container = None
        argv = [tokens.PYTHON, tokens.ZIPAPP, "runtime.power", context.roles.hardware.vendor, host, port]
    else:
        port = str(exporter.port)
        container = context.container(context.site.image(exporter.container_image))
        argv = ["dcgm-exporter", f"--collect-interval={telemetry.collect_interval_ms}", f"--address={host}:{port}"]
        if exporter.command:
            argv = ["sh", "-c", exporter.command.replace("{port}", port)]
    url = f"http://{host}:{port}/metrics"
    any_gpu = "|".join(map(str, gpus))
    return Step(
        f"power-{node}",
        "power",
        tuple(argv),
        (node,),
        container=container,
        ports=(port,),
        probes=(Probe("http", url),),
        timeout_s=telemetry.startup_timeout_seconds,
        critical=telemetry.required,
        scrape=Scrape(
            url,
            {"power_w": rf'DCGM_FI_DEV_POWER_USAGE\{{(.*,)?gpu="({any_gpu})"'},
            interval_s=telemetry.collect_interval_ms / 1000,
        ),
    )
