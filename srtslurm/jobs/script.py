"""A job's sbatch script."""

import functools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from srtslurm.errors import UserError
from srtslurm.fields import clock
from srtslurm.jobs import packing, slurm, staging
from srtslurm.planning.records import AllocationRequest, PlannedPoint
from srtslurm.rundir.layout import RunDir
from srtslurm.site.cluster import Cluster

PACKAGE = Path(__file__).parent.parent


def render(run: RunDir, points: Sequence[PlannedPoint], cluster: Cluster, title: str = "") -> str:
    job = run.job(points[0].facts.name)
    if "\\" in str(job.path):
        raise UserError(f"{run.path}: Slurm cannot log to a path with a backslash; choose another --output")
    log = str(job.path).replace("%", "%%") + "/" + job.log("%j").name
    limit_s = packing.time_limit_s(points)
    components = [_component(points[0].allocation, nodes, limit_s) for nodes in points[0].allocation.nodes]
    components[0] = {
        "job-name": title or job.path.name,
        "output": log,
        "open-mode": "append",  # a requeued job keeps its log
        "signal": f"B:USR2@{min(60, max(1, limit_s // 10))}",
    } | components[0]
    chosen = "python" in cluster.model_fields_set
    try:
        return _templates(cluster.templates).get_template("job.sbatch.j2").render(
            components=components,
            preferred_pythons={} if chosen else staging.pythons(cluster),  # the zipapp's bytecode is for these
            tools=staging.root(cluster),
            zipapp=run.zipapp,
            job=job.path,
            cluster=cluster,
        )  # fmt: skip
    except jinja2.TemplateError as error:
        where = f"{error.filename}:{error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else "job.sbatch.j2"
        raise UserError(f"{where}: {error}; correct the template in {cluster.templates}") from None


def _component(allocation: AllocationRequest, nodes: int, limit_s: int) -> dict[str, str]:
    options = {"nodes": str(nodes), "time": clock(limit_s)}
    if slurm.knows_segment() if allocation.segment is None else allocation.segment:
        options["segment"] = str(nodes)
    return options | allocation.directives


def _one_line(text: str) -> str:
    if re.search(r"[\n\r\0]", text):
        raise UserError(f"{text!r} cannot go into an sbatch script; write it on one line")
    return text


def _directive(option: tuple[str, str]) -> str:
    """sbatch has a quoting of its own, in which a backslash escapes even between quotes."""
    name, value = option
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(f"{name!r} is not an sbatch option; write its long name, and its value after a colon")
    if not re.fullmatch(r"[\w@%+=:,./-]*", _one_line(value), re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"--{name}={value}" if value else f"--{name}"


@functools.cache
def _templates(overrides: str) -> jinja2.Environment:
    if overrides and not Path(overrides).is_dir():
        raise UserError(f"{overrides} is not a folder; correct `templates` in the cluster file")
    ours = PACKAGE / "templates" if (PACKAGE / "templates").is_dir() else PACKAGE.parent / "templates"  # in a checkout
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([overrides, ours] if overrides else [ours]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(directive=_directive, quote=lambda value: shlex.quote(_one_line(str(value))))
    return environment
