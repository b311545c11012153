"""The report: one HTML file, with its data, its style, its script and Plotly inside it.

The page draws itself in the browser, so that one selection of points drives all of it. See templates/report/.
"""

import os
import time
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
import pandas as pd

import srtslurm
from srtslurm.errors import UserError
from srtslurm.report import words
from srtslurm.report.balance import PointLoad, advice_table, point_loads
from srtslurm.report.history import TrendSection, trend_section
from srtslurm.report.measurements import Workload, measurements
from srtslurm.report.packing import PackedTable, pack
from srtslurm.report.points import Points
from srtslurm.report.search import SearchSection, search_sections
from srtslurm.results.cost import load_costs
from srtslurm.results.details import provenance_of, run_facts
from srtslurm.results.files import as_text
from srtslurm.results.load import Source, as_frame, flat, records
from srtslurm.results.timeline import PHASES
from srtslurm.rundir.files import publish
from srtslurm.text import counted

PROVENANCE_POINTS = 1000  # for each, a file is read
PROBLEMS_LISTED = 200
_SCRIPTS = ("data", "selection", "plot", "charts", "tables", "sections", "trend", "tuning", "main")


@dataclass(frozen=True)
class FailureCard:
    point: int | None
    status: str
    lost: str  # the concurrencies
    error: str
    fix: str | None


@dataclass(frozen=True)
class PageData:
    """What the page's script is given. Whatever has a `point` is shown only while that point is selected."""

    made: str
    merge: bool
    points: PackedTable
    settings: PackedTable  # a row for each point
    shared: dict[str, str]  # the settings that have no column, since all rows have the same
    rows: PackedTable
    figures: dict[str, str]
    workloads: list[Workload]
    failures: list[FailureCard]
    advice: PackedTable
    loads: list[PointLoad]
    costs: PackedTable
    phases: dict[str, str]
    runs: dict[str, dict[str, str]]  # when and how each was submitted
    provenance: list[dict[str, str]]  # of the first points
    trend: TrendSection | None
    tuning: list[SearchSection]


def write_report(source: Source, output: str | os.PathLike[str] = "report.html", *, merge: bool = False) -> Path:
    """Write the page for some runs, or for any selection of a frame's rows. `merge` gives all runs one frontier."""
    path = Path(output).expanduser()
    page = render(as_frame(source), merge=merge)
    try:
        publish(path.resolve(), page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; give a file that you can write") from None
    return path


def render(frame: pd.DataFrame, *, merge: bool = False) -> str:
    if frame.empty:
        raise UserError("the frame has no rows to report on; loosen the filter that made it")
    table = flat(frame)
    if missing := [name for name in ("run", "status", "point_status", "tput_per_gpu", "path") if name not in table]:
        raise UserError(f"the frame lacks the column {missing[0]}; select rows of load_results, and keep its columns")
    points = Points(table)
    data = _page_data(frame, table, points, merge)
    problems = list(frame.attrs.get("problems", ()))
    if len(problems) > PROBLEMS_LISTED:
        problems[PROBLEMS_LISTED:] = [f"and {len(problems) - PROBLEMS_LISTED:,} more"]
    simulated = table[table["simulated"]][["isl", "osl", "sent_isl", "sent_osl"]]
    templates = _templates_folder()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates), undefined=jinja2.StrictUndefined, autoescape=True, trim_blocks=True
    )
    environment.filters["counted"] = counted
    return environment.get_template("report.html.j2").render(
        title=_title(points),
        chips=_chips(points.first_rows),
        simulated=[words.SIMULATED, *words.shortened(simulated)] if len(simulated) else [],
        all_simulated=len(simulated) == len(table),
        problems=problems,
        provenance_limit=PROVENANCE_POINTS if len(points.first_rows) > PROVENANCE_POINTS else None,
        data=data,
        data_json=msgspec.json.encode(data).replace(b"<", rb"\u003c").decode(),  # so that no name ends the script
        style=(templates / "report/style.css").read_text(encoding="utf-8"),
        script="\n".join((templates / f"report/{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


def _page_data(frame: pd.DataFrame, table: pd.DataFrame, points: Points, merge: bool) -> PageData:
    measured = measurements(frame, points)
    first_rows = points.first_rows[["run", "path", "point_status"]]
    return PageData(
        made=f"srtslurm {srtslurm.__version__}, {time.strftime('%Y-%m-%d %H:%M:%S %Z')}",
        merge=merge,
        points=pack(points.labels()),
        settings=pack(points.settings(frame.attrs.get("settings", ()))),
        shared={name: as_text(value) for name, value in frame.attrs.get("shared_settings", {}).items()},
        rows=pack(measured.rows),
        figures=measured.figures,
        workloads=measured.workloads,
        failures=[
            FailureCard(points.find(row), row["status"], row["lost"], row["error"], row["fix"])
            for row in words.failures(frame)
        ],
        advice=pack(advice_table(table, points)),
        loads=point_loads(table, points),
        costs=pack(_costs(frame, points)),
        phases=PHASES,
        runs={
            points.run_titles[row["run"]]: {"name": row["run"], **run_facts(row)}
            for row in records(first_rows.drop_duplicates("run"))
        },
        provenance=[provenance_of(row, placement=True) for row in records(first_rows[:PROVENANCE_POINTS])],
        trend=trend_section(frame, points),
        tuning=search_sections(points),
    )


def _costs(frame: pd.DataFrame, points: Points) -> pd.DataFrame:
    """A row for each point, over its repeats and the jobs that extended it."""
    costs = flat(load_costs(frame))
    costs = costs[costs["gpu_hours"] > 0]
    numbers = [points.find(row) for row in records(costs[["run", "group", "zip_index", "name"]])]
    sums = dict.fromkeys(["attempts", "gpu_hours", *(f"{phase}_gpu_hours" for phase in PHASES)], "sum")
    by_point = costs.assign(point=pd.array(numbers, dtype="Int64")).groupby("point", as_index=False)
    return by_point.agg({"allocated_gpus": "max", **sums})


def _templates_folder() -> Path:
    """A wheel holds the templates inside the package, and a checkout beside it."""
    package = Path(srtslurm.__file__).parent
    if (package / "templates" / "report.html.j2").exists():
        return package / "templates"
    return package.parent / "templates"


def _title(points: Points) -> str:
    models = {words.model_title(model) for model in points.first_rows["model"].dropna().unique()} - {""}
    if len(models) == 1:
        return models.pop()
    if len(points.run_titles) < 3:
        return " and ".join(points.run_titles.values())
    return f"{len(points.run_titles)} runs"


def _chips(points: pd.DataFrame) -> list[str]:
    """The hardware and software, where every point knows them and they are few."""
    chips = []
    for name in ("gpu_type", "precision", "backend", "frontend"):
        values = points[name].fillna("").unique().tolist()
        if all(values) and len(values) < 4:
            chips.append(", ".join(values))
    return chips
