"""Steps that expose the working GPUs' power, for the supervisor to sample."""

from srtslurm.planning.context import Context
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe, Scrape, Step


def power_steps(context: Context) -> list[Step]:
    telemetry = context.recipe.telemetry
    if not telemetry.enabled or context.site.simulate:
        return []
    working: dict[int, list[int]] = {}
    for role in context.roles:
        for worker in context.layout.workers[role.name]:
            places = [(node, gpu) for node in worker.nodes for gpu in worker.gpus]
            for node, gpu in places[: role.working_gpus]:
                working.setdefault(node, []).append(gpu)
    steps, exporter = [], telemetry.dcgm_exporter
    for node, gpus in working.items():
        host, port = tokens.ip(node), str(exporter.port) if exporter else context.ports.one()
        argv = [tokens.PYTHON, tokens.ZIPAPP, "runtime.power", context.roles.hardware.vendor, host, port]
        if exporter and exporter.command:
            argv = ["sh", "-c", exporter.command.replace("{port}", port)]
        elif exporter:
            argv = ["dcgm-exporter", f"--collect-interval={telemetry.collect_interval_ms}", f"--address={host}:{port}"]
        url = f"http://{host}:{port}/metrics"
        steps.append(
            Step(
                f"power-{node}",
                "power",
                tuple(argv),
                (node,),
                container=context.container(context.site.image(exporter.container_image)) if exporter else None,
                ports=(port,),
                probes=(Probe("http", url),),
                timeout_s=telemetry.startup_timeout_seconds,
                critical=telemetry.required,
                scrape=Scrape(url, {"power_w": rf'DCGM_FI_DEV_POWER_USAGE\{{(.*,)?gpu="({"|".join(map(str, gpus))})"'}),
            )
        )
    return steps
