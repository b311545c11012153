"""What `dry-run --commands` prints."""

import textwrap

from srtslurm.cli.preview import with_plain_ports
from srtslurm.jobs import bundle
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.steps import Job, Step
from srtslurm.runtime import scripts
from srtslurm.site.site import Site
from srtslurm.text import counted


class CommandsText:
    """Writes points' steps as scripts. Most are the same as in the point before, and are not worked out again."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._last: dict[str, tuple[Step, Job, str]] = {}  # by the step's name

    def of(self, point: PlannedPoint) -> str:
        """Each step under a heading, with the files that it is given."""
        site = self._site
        facts = point.facts
        job = Job(
            name="",
            plans=(),
            nodes=point.allocation.nodes,
            launcher="local" if site.local else "slurm",
            container_runtime=bundle.container_runtime([point], site.cluster, site.local),
            container_args=site.cluster.container_args,
        )
        parts = [f"#### {facts.name}: {facts.topology} on {counted(facts.nodes, 'node')}\n"]
        for step in (*point.plan.steps, *point.plan.teardown):
            if step.argv:  # the supervisor makes the other checks itself
                parts.append(self._step_text(step, job))
        return "\n".join(parts)

    def _step_text(self, step: Step, job: Job) -> str:
        last_step, last_job, text = self._last.get(step.name, (None, None, ""))
        if step != last_step or job != last_job:
            text = with_plain_ports(_heading(step) + scripts.preview(step, job))
            self._last[step.name] = (step, job, text)
        return text


def _heading(step: Step) -> str:
    heading = f"## {step.name}"
    if step.after:
        heading += f", after {textwrap.shorten(', '.join(step.after), 100, placeholder=' ...')}"
    files = [f"# {name}:\n{textwrap.indent(text.rstrip(), '#   ')}\n" for name, text in step.files.items()]
    return "".join([heading, "\n", *files])
