"""The step that keeps each GPU's power in the files that InferenceX's audit reads."""

from srtslurm import __version__
from srtslurm.benchmarks.base import Target
from srtslurm.evals.spec import MeteredGpu, PowerLog
from srtslurm.planning.context import Context
from srtslurm.rundir import records, tokens
from srtslurm.rundir.steps import Step

_NAME = "power-log"
_LONGEST_INTERVAL_S = 1  # the audit refuses a gap of over three seconds


def power_log_steps(context: Context, target: Target, clients: list[Step]) -> list[Step]:
    """The format vouches for DCGM's readings, so it is written only where the recipe names that exporter."""
    telemetry = context.recipe.telemetry
    senders = [step for step in clients if step.role == "benchmark"]
    if not (telemetry.dcgm_exporter and target.meters and senders):
        return []
    spec = PowerLog(
        point=tokens.POINT,
        load=senders[0].load,
        benchmark=context.recipe.benchmark.type,
        gpus=_metered_gpus(context, target.meters),
        interval_s=min(telemetry.collect_interval_ms / 1000, _LONGEST_INTERVAL_S),
        required=telemetry.required,
        exporter_image=context.site.image(telemetry.dcgm_exporter.container_image),
        producer=f"srtslurm-{__version__}",
    )
    step = Step(
        name=_NAME,
        role="benchmark",  # it outlasts the client, so the deployment must not wait for it to be ready
        argv=(tokens.PYTHON, tokens.ZIPAPP, "evals.power_log", f"{tokens.FILES}/{_NAME}.json"),
        nodes=(target.node,),
        service=False,
        files={f"{_NAME}.json": records.encode(spec).decode()},
        after=target.prepared,
        go_after=(senders[0].name,),
        critical=telemetry.required,
    )
    return [step]


def _metered_gpus(context: Context, meters: list[Step]) -> list[MeteredGpu]:
    urls = {meter.nodes[0]: meter.scrape.url for meter in meters if meter.scrape}
    return [
        MeteredGpu(urls[node], tokens.host(node), gpu, worker.role, worker.index, worker.nodes.index(node))
        for worker, node, gpu in context.working_gpus()
    ]
