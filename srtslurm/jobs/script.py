"""A job's sbatch script."""

import functools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from srtslurm.errors import UserError
from srtslurm.fields import clock
from srtslurm.jobs import limits, packing, segments, staging
from srtslurm.planning.records import AllocationRequest, PlannedPoint
from srtslurm.rundir.layout import JOB_LOG, RunDir
from srtslurm.site.cluster import Cluster

PACKAGE = Path(__file__).parent.parent
_TEMPLATE = "job.sbatch.j2"
_LONGEST_NOTICE_S = 60  # of the time limit, for the supervisor to stop its steps in


class ScriptWriter:
    """Renders the scripts of one batch. `zipapp` is that batch's, relative to the run."""

    def __init__(self, run: RunDir, cluster: Cluster, title: str = "", zipapp: str = "srtslurm.pyz") -> None:
        if "\\" in str(run.path):
            raise UserError(f"{run.path}: Slurm cannot log to a path with a backslash; choose another --output")
        self._run = run
        self._cluster = cluster
        self._title = title
        # The zipapp's bytecode is for our own and the staged Pythons, so they go first unless the site names one.
        preferred_pythons = {} if "python" in cluster.model_fields_set else staging.pythons(cluster)
        self._common = {
            "preferred_pythons": preferred_pythons,
            "tools": staging.root(cluster),
            "zipapp": run.path / zipapp,
            "cluster": cluster,
        }

    def render(self, points: Sequence[PlannedPoint]) -> str:
        """The script of the job that runs these points."""
        job = self._run.job(points[0].facts.name)
        allocation = points[0].allocation
        limit_s = packing.time_limit_s(points)
        notice_s = min(_LONGEST_NOTICE_S, max(1, limit_s // 10))
        whole_job = {
            "job-name": self._title or job.path.name,
            "output": str(job.path).replace("%", "%%") + "/" + JOB_LOG.format(job_id="%j"),
            "open-mode": "append",  # a requeued job keeps its log
            "signal": f"B:USR2@{notice_s}",
        }
        shapes = zip(allocation.nodes, segments.sizes(points), strict=True)
        components = [_component(allocation, nodes, segment, limit_s) for nodes, segment in shapes]
        components[0] = whole_job | components[0]
        try:
            return self._template.render(self._common, components=components, job=job.path)
        except jinja2.TemplateError as error:
            where = _TEMPLATE
            if isinstance(error, jinja2.TemplateSyntaxError):
                where = f"{error.filename}:{error.lineno}"
            raise UserError(f"{where}: {error}; correct the template in {self._cluster.templates}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        return _templates(self._cluster.templates).get_template(_TEMPLATE)


def _component(allocation: AllocationRequest, nodes: int, segment: int | None, limit_s: int) -> dict[str, str]:
    options = {"nodes": str(nodes), "time": clock(limit_s)}
    if segment:
        options["segment"] = str(segment)
    return options | with_required_gpus(allocation.directives)


def with_required_gpus(directives: dict[str, str]) -> dict[str, str]:
    """These sbatch options, with a GPU if they ask for none and the QOS refuses such a job."""
    if any(name.startswith(("gres", "gpus", "tres-per")) for name in directives):
        return directives
    if least := limits.job_limits(directives).min_gpus:
        return directives | {"gpus-per-node": str(least)}
    return directives


def _one_line(text: str) -> str:
    if re.search(r"[\n\r\0]", text):
        raise UserError(f"{text!r} cannot go into an sbatch script; write it on one line")
    return text


@functools.lru_cache(maxsize=256)
def _directive(option: tuple[str, str]) -> str:
    """sbatch has a quoting of its own, in which a backslash escapes even between quotes."""
    name, value = option
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(f"{name!r} is not an sbatch option; write its long name, and its value after a colon")
    if not re.fullmatch(r"[\w@%+=:,./-]*", _one_line(value), re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"--{name}={value}" if value else f"--{name}"


@functools.lru_cache(maxsize=256)
def _quoted(text: str) -> str:
    return shlex.quote(_one_line(text))


@functools.cache
def _templates(overrides: str) -> jinja2.Environment:
    if overrides and not Path(overrides).is_dir():
        raise UserError(f"{overrides} is not a folder; correct `templates` in the cluster file")
    ours = PACKAGE / "templates"
    if not ours.is_dir():
        ours = PACKAGE.parent / "templates"  # in a checkout
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([overrides, ours] if overrides else [ours]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(directive=_directive, quote=lambda value: _quoted(str(value)))
    return environment
