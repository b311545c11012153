"""What `dry-run` prints."""

import json
import re
import textwrap
from typing import Any

from srtslurm.fields import as_text
from srtslurm.planning.checks.examine import ValidPoint
from srtslurm.planning.sharing import sharing_steps
from srtslurm.recipe.findings import Finding
from srtslurm.recipe.model import ROLES
from srtslurm.rundir.facts import Facts, LoadKind
from srtslurm.rundir.steps import Step
from srtslurm.sweep import Sweep
from srtslurm.text import counted, inert, table

_MOST_TO_ESTIMATE = 200  # points; an estimate holds their plans in memory
_HEADINGS = ("point", "topology", "nodes", "GPUs", "GPU-h", "concurrency", "varies")
_RIGHT = (2, 3, 4)
_SHOWN = {f"{role}.{count}" for role in ROLES for count in ("workers", "nodes")}  # by the other columns
_FACT_KEYS = ("group", "zip_index", "repeat", "topology", "nodes", "backend", "frontend", "benchmark")
_STEP_KEYS = ("name", "role", "worker", "nodes", "gpus", "argv", "env", "files", "after")
_PORT = re.compile(r"<<port:(\d+)>>")
_ROOM = 72  # for the last column


def as_json(point: ValidPoint) -> str:
    facts = point.facts
    benchmark = point.context.recipe.benchmark
    line: dict[str, Any] = {"file": facts.file, "name": point.raw.name, "point": facts.name}
    line |= {key: getattr(facts, key) for key in _FACT_KEYS}
    line |= {"isl": benchmark.isl, "osl": benchmark.osl, "concurrencies": benchmark.concurrencies}
    for name in ROLES:
        role = getattr(facts, name)
        line[name] = {"workers": role.workers, "gpus_per_worker": role.held_gpus}
    line["steps"] = [_step_as_json(step) for step in point.planned.plan.steps]
    return with_plain_ports(json.dumps(line))


def _step_as_json(step: Step) -> dict[str, Any]:
    image = step.container.image if step.container else None
    return {key: getattr(step, key) for key in _STEP_KEYS} | {"image": image, "wrapper": step.wrapper}


def with_plain_ports(text: str) -> str:
    """Ports are shown as they will be under Slurm. Addresses are not known yet, and stay as named tokens."""
    return _PORT.sub(r"\1", text)


def cache_warnings(sweep: Sweep) -> list[Finding]:
    """Where an agentic load is expected to outgrow the KV cache, as `submit` would find."""
    from srtslurm.jobs import submission
    from srtslurm.rundir.layout import RunDir

    return submission.cache_warnings(sweep, RunDir(sweep.site.outputs / "run"))


class SweepTable:
    """Keeps a few words of each point, so that a large sweep needs little memory."""

    def __init__(self, pack: bool) -> None:
        self.pack = pack
        self.rows: list[tuple[list[str], dict[str, str]]] = []
        self.points: list[ValidPoint] = []
        self.deployments: set[tuple[str, int]] = set()
        self.gpu_hours = 0.0
        self.tuning_budget: float | None = None

    def add(self, point: ValidPoint) -> None:
        facts = point.facts
        hours = facts.nodes * facts.gpus_per_node * point.context.time_limit_s / 3600
        cells = [facts.name, facts.topology, str(facts.nodes), str(facts.total_gpus), f"{hours:,.0f}", _load(facts)]
        settings = {name: as_text(value) or "-" for name, value in facts.settings.items() if name not in _SHOWN}
        self.rows.append((cells, settings))
        self.gpu_hours += hours
        if point.raw.tuning:
            self.tuning_budget = float(point.raw.tuning.data["tune"]["budget_gpu_hours"])
        self.deployments.add((facts.deployment_id, facts.repeat))
        if self.pack or len(self.rows) <= _MOST_TO_ESTIMATE:
            self.points.append(point)

    def show(self) -> None:
        if not self.rows:
            return
        lines = []
        legends: dict[tuple[str, ...], int] = {}
        # Where the settings' names do not fit, the rows have only values, and the names follow the table.
        for _, settings in self.rows:
            if len(_varies(settings)) > _ROOM:
                legends.setdefault(tuple(settings), len(legends) + 1)
        for cells, settings in self.rows:
            varies = _varies(settings)
            if number := legends.get(tuple(settings)):
                varies = textwrap.shorten(f"[{number}] {', '.join(settings.values())}", _ROOM, placeholder="...")
            lines.append([*cells, varies])
        print(table([_HEADINGS, *lines], _RIGHT))
        for names, number in legends.items():
            legend = f"[{number}] {', '.join(names)}"
            print(textwrap.fill(legend, 120, subsequent_indent="    ", break_on_hyphens=False))
        count = len(self.rows)
        print(f"\n{counted(count, 'point')}, at most {self.gpu_hours:,.0f} GPU-hours at the time limit.")
        if count <= _MOST_TO_ESTIMATE:
            self._show_estimate()
        if self.tuning_budget:
            print(
                "This is the first round of a search. `srtslurm tune` chooses the later ones, "
                f"and spends at most {self.tuning_budget:g} GPU-hours in all."
            )
            return
        if self.pack:
            self._show_packing()
        elif len(self.deployments) < count:
            print("Some points share a deployment. With --pack they share its start; add it here to see the saving.")

    def _show_estimate(self) -> None:
        outputs = self.points[0].context.site.outputs
        if not any(outputs.glob("*/run.json")):
            return
        from srtslurm.jobs import estimate

        if text := estimate.describe([point.planned for point in self.points], outputs):
            print(f"{inert(text)}.")

    def _show_packing(self) -> None:
        from srtslurm.jobs import packing

        jobs = packing.group(list(sharing_steps(point.planned for point in self.points)), pack=True)
        hours = packing.saved_gpu_hours(jobs)
        print(f"Packed: {counted(len(jobs), 'job')}, and about {hours:,.1f} GPU-hours less of loading models.")


def _load(facts: Facts) -> str:
    load = facts.loads[0] if facts.loads else None
    if load and load.kind == LoadKind.SEARCH:
        return "search"
    if not load or not load.concurrencies:
        return facts.benchmark
    numbers = list(map(str, load.concurrencies))
    if len(numbers) < 5:
        return ",".join(numbers)
    return f"{numbers[0]}..{numbers[-1]} ({len(numbers)})"


def _varies(settings: dict[str, str]) -> str:
    """The last column, which says once what several settings of a role share."""
    merged: dict[tuple[str, str], list[str]] = {}
    for name, value in settings.items():
        role, _, rest = name.partition(".")
        if role not in ROLES:
            merged[name, value] = []
        else:
            merged.setdefault((f"{role}.", value), []).append(rest)
    return " ".join(f"{head}{','.join(names)}={value}" for (head, value), names in merged.items())
