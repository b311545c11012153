"""The report: one HTML file, with its data, its styles and Plotly inside it."""

import time
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd

import srtslurm
from srtslurm.report import charts, words
from srtslurm.report.tables import differences_table, measurements_table
from srtslurm.report.words import count, figure, point_title
from srtslurm.results.cost import PHASES, load_costs
from srtslurm.results.details import provenance_of, run_facts
from srtslurm.results.export import to_json
from srtslurm.results.files import Problems, Row
from srtslurm.results.load import records
from srtslurm.results.runs import UNFINISHED
from srtslurm.results.samples import PointSamples
from srtslurm.results.select import pareto, valid, workloads
from srtslurm.rundir.layout import PointDir
from srtslurm.text import counted

LOADS_DRAWN = 100  # points; past that, the page grows heavy and nobody opens them all
VALUES_LISTED = 20  # of one fact in a run's provenance


@dataclass(frozen=True)
class WorkloadSection:
    title: str
    simulated: bool
    evaluation: bool
    y: str  # the column of its throughput axis
    peak: Row | None
    fastest: Row | None
    frontier: charts.Figure | None
    latencies: list[charts.Figure]


@dataclass(frozen=True)
class LoadSection:
    title: str
    simulated: bool
    charts: list[charts.Figure]


def render(frame: pd.DataFrame) -> str:
    rows = sorted(records(frame), key=lambda row: row["run"])
    runs = list(dict.fromkeys(row["run"] for row in rows))
    for row in rows:
        row["title"] = point_title(row)
        if len(runs) > 1:
            row["title"] = f"{row['run']} · {row['title']}"
    points = list({(row["path"], row["name"]): row for row in rows}.values())
    simulated = []
    if frame["simulated"].any():
        simulated = [words.SIMULATED, *words.shortened(rows)]
    templates = _templates_folder()
    template = _environment(templates).get_template("report.html.j2")
    return template.render(
        title=_title(rows, runs),
        chips=_chips(rows),
        runs=runs,
        rows=rows,
        points=points,
        simulated=simulated,
        all_simulated=bool(frame["simulated"].all()),
        workloads=_workloads(frame, runs),
        failures=words.failures(rows),
        problems=frame.attrs.get("problems", []),
        advice=words.advised(rows),
        loads=_loads(rows),
        measurements=measurements_table(rows),
        differences=differences_table(points),
        costs=records(load_costs(frame).query("gpu_hours > 0")),
        phases=PHASES,
        unfinished=UNFINISHED,
        provenance={run: _provenance([point for point in points if point["run"] == run]) for run in runs},
        made=f"srtslurm {srtslurm.__version__}, {time.strftime('%Y-%m-%d %H:%M %Z')}",
        style=(templates / "report.css").read_text(encoding="utf-8"),
        script=(templates / "report.js").read_text(encoding="utf-8"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


def _templates_folder() -> Path:
    """A wheel holds the templates inside the package, and a checkout beside it."""
    package = Path(srtslurm.__file__).parent
    if (package / "templates" / "report.html.j2").exists():
        return package / "templates"
    return package.parent / "templates"


def _environment(templates: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates), undefined=jinja2.StrictUndefined, autoescape=True, trim_blocks=True
    )
    environment.filters.update(figure=figure, count=count, plural=counted, point=point_title, elide=words.elide)
    environment.filters["load"] = words.load_title
    # The standard encoder writes NaN, which a browser refuses.
    environment.policies["json.dumps_function"] = lambda value, **_: to_json(value, indent=-1).decode()
    return environment


def _title(rows: list[Row], runs: list[str]) -> str:
    models = {words.model_title(row["model"]) for row in rows} - {""}
    if len(models) == 1:
        return models.pop()
    if len(runs) < 3:
        return " and ".join(runs)
    return f"{len(runs)} runs"


def _chips(rows: list[Row]) -> list[str]:
    """The hardware and software, where every row knows them and they are few."""
    chips = []
    for key in ("gpu_type", "precision", "backend", "frontend"):
        values = list(dict.fromkeys(row[key] for row in rows))
        if all(values) and len(values) < 4:
            chips.append(", ".join(values))
    return chips


def _workloads(frame: pd.DataFrame, runs: list[str]) -> list[WorkloadSection]:
    measured = valid(frame).dropna(subset="output_throughput")
    # Rows without a GPU count have no place on an axis that is per GPU.
    parts = measured.groupby([workloads(measured), measured["total_gpus"].isna().to_numpy()])
    sections = [_workload(part, runs) for _, part in parts]
    return sorted(sections, key=lambda section: section.evaluation)


def _workload(frame: pd.DataFrame, runs: list[str]) -> WorkloadSection:
    y = "tput_per_gpu" if frame["tput_per_gpu"].notna().any() else "output_throughput"
    rows = records(frame)
    frontier = records(pareto(frame, y=y, by="run"))
    charts.assign_colors(rows + frontier, runs)
    return WorkloadSection(
        title=words.workload_title(rows[0]),
        simulated=rows[0]["simulated"],
        evaluation=rows[0]["evaluation"],
        y=y,
        peak=max(frontier, key=lambda row: row[y], default=None),
        fastest=max(frontier, key=lambda row: row["interactivity"], default=None),
        frontier=charts.frontier_chart(rows, frontier, y) if frontier else None,
        latencies=[charts.latency_chart(rows, latency) for latency in ("ttft", "tpot")],
    )


def _loads(rows: list[Row]) -> list[LoadSection]:
    """The load over time of each point, those with the most throughput first."""
    measured = [row for row in rows if row["point_status"] and row["start_time"]]
    parts = charts.grouped(measured, lambda row: (row["path"], row["benchmark"], row["prefix_ratio"])).values()
    ranked = sorted(parts, key=lambda part: max(row["output_throughput"] or 0 for row in part), reverse=True)
    sections = []
    for part in ranked[:LOADS_DRAWN]:
        first = part[0]
        drawn = charts.load_charts(
            part, PointSamples(PointDir(Path(first["path"])), Problems())
        )  # loading has named any bad file
        if drawn:
            title = " · ".join(filter(None, (first["title"], first["topology"], *words.load_marks(first))))
            sections.append(LoadSection(title, first["simulated"], drawn))
    return sections


def _provenance(points: list[Row]) -> dict[str, str]:
    found: defaultdict[str, list[str]] = defaultdict(list)
    for point in points:
        labels = {
            key: point[key] for key in ("model", "image", "precision", "gpu_type", "backend", "frontend", "job_id")
        }
        for key, value in (labels | provenance_of(point, placement=True)).items():
            if value:
                found[key.replace("_", " ")].append(value)
    facts = run_facts(points[0]) | {key: _listed(values) for key, values in found.items()}
    return facts or {"source": "another tool's results, which record no provenance"}


def _listed(values: list[str]) -> str:
    distinct = list(dict.fromkeys(values))
    text = ", ".join(distinct[:VALUES_LISTED])
    if len(distinct) > VALUES_LISTED:
        text += " …"
    return text
