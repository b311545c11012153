"""The report: one HTML file, with its data, its styles and Plotly inside it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd

import srtslurm
from srtslurm.report import charts, words
from srtslurm.report.words import count, figure, point_title
from srtslurm.results.cost import PHASES, load_costs
from srtslurm.results.details import provenance_of, run_facts, settings_of, varying
from srtslurm.results.export import to_json
from srtslurm.results.files import Problems, Record
from srtslurm.results.load import records
from srtslurm.results.runs import UNFINISHED
from srtslurm.results.samples import Series
from srtslurm.results.select import pareto, valid, workloads
from srtslurm.text import counted

LOADS_DRAWN = 100  # points; past that, the page grows heavy and nobody opens them all
_FIGURES = {
    "tput_per_gpu": "Tok/s per GPU",
    "output_throughput": "Output tok/s",
    "interactivity": "Tok/s per user",
    "median_ttft_ms": "TTFT ms",
    "p99_ttft_ms": "p99 TTFT ms",
    "median_tpot_ms": "TPOT ms",
    "p99_tpot_ms": "p99 TPOT ms",
    "request_goodput": "Goodput req/s",
    "accept_length": "Accept length",
    "prefix_hit_rate": "Prefix hit rate",
    "joules_per_token": "Joules per token",
    "accuracy_score": "Accuracy",
}


@dataclass(frozen=True)
class Table:
    """Columns of (value to sort by, text to show). A column with nothing in it is left out."""

    columns: dict[str, list[tuple[object, str]]]
    rows: list[Record]

    @classmethod
    def of(cls, rows: list[Record], columns: dict[str, list[tuple[object, str]]]) -> "Table":
        return cls({title: cells for title, cells in columns.items() if any(v is not None for v, _ in cells)}, rows)


def _texts(values: Sequence[str | None]) -> list[tuple[object, str]]:
    return [(value, "-" if value is None else value) for value in values]


def render(frame: pd.DataFrame) -> str:
    rows = sorted(records(frame), key=lambda row: row["run"])
    runs = list(dict.fromkeys(row["run"] for row in rows))
    for row in rows:
        row["title"] = f"{row['run']} · {point_title(row)}" if len(runs) > 1 else point_title(row)
    points = list({(row["path"], row["name"]): row for row in rows}.values())
    models = list(dict.fromkeys(filter(None, (words.model_title(row["model"]) for row in rows))))
    package = Path(srtslurm.__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([package / "templates", package.parent / "templates"]),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
    )
    environment.filters.update(figure=figure, count=count, plural=counted, point=point_title, elide=words.elide)
    environment.filters["load"] = words.load_title
    # The standard encoder writes NaN, which a browser refuses.
    environment.policies["json.dumps_function"] = lambda value, **_: to_json(value, indent=-1).decode()
    return environment.get_template("report.html.j2").render(
        title=models[0] if len(models) == 1 else " and ".join(runs) if len(runs) < 3 else f"{len(runs)} runs",
        chips=[
            ", ".join(values)
            for key in ("gpu_type", "precision", "backend", "frontend")
            if all(values := list(dict.fromkeys(row[key] for row in rows))) and len(values) < 4
        ],
        runs=runs,
        rows=rows,
        points=points,
        simulated=[words.SIMULATED, *words.shortened(rows)] if frame["simulated"].any() else [],
        all_simulated=bool(frame["simulated"].all()),
        workloads=_workloads(frame, runs),
        failures=words.failures(rows),
        problems=frame.attrs.get("problems", []),
        advice=words.advised(rows),
        loads=_loads(rows),
        measurements=_measurements(rows),
        differences=_differences(points),
        costs=records(load_costs(frame).query("gpu_hours > 0")),
        phases=PHASES,
        unfinished=UNFINISHED,
        provenance={run: _provenance([point for point in points if point["run"] == run]) for run in runs},
        made=f"srtslurm {srtslurm.__version__}, {time.strftime('%Y-%m-%d %H:%M %Z')}",
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


def _workloads(frame: pd.DataFrame, runs: list[str]) -> list[Record]:
    sections = []
    measured = valid(frame).dropna(subset="output_throughput")
    # Rows without a GPU count have no place on an axis that is per GPU.
    for _, part in measured.groupby([workloads(measured), measured["total_gpus"].isna().to_numpy()]):
        y = "tput_per_gpu" if part["tput_per_gpu"].notna().any() else "output_throughput"
        rows, frontier = records(part), records(pareto(part, y=y, by="run"))
        charts.assign_colors(rows + frontier, runs)
        sections.append(
            {
                "title": words.workload_title(rows[0]),
                "simulated": rows[0]["simulated"],
                "evaluation": rows[0]["evaluation"],
                "y": y,
                "peak": max(frontier, key=lambda row: row[y], default=None),
                "fastest": max(frontier, key=lambda row: row["interactivity"], default=None),
                "frontier": charts.frontier_chart(rows, frontier, y) if frontier else None,
                "latencies": [charts.latency_chart(rows, latency) for latency in ("ttft", "tpot")],
            }
        )
    return sorted(sections, key=lambda section: section["evaluation"])


def _loads(rows: list[Record]) -> list[Record]:
    """The points with the most throughput come first."""
    measured = [row for row in rows if row["point_status"] and row["start_time"]]
    parts = charts.grouped(measured, lambda row: (row["path"], row["benchmark"], row["prefix_ratio"])).values()
    loads = []
    for part in sorted(parts, key=lambda part: -max(row["output_throughput"] or 0 for row in part))[:LOADS_DRAWN]:
        first = part[0]
        if drawn := charts.load_charts(part, Series(first["path"], Problems())):  # loading has named any bad file
            title = " · ".join(filter(None, (first["title"], first["topology"], *words.load_marks(first))))
            loads.append({"title": title, "charts": drawn, "simulated": first["simulated"]})
    return loads


def _measurements(rows: list[Record]) -> Table:
    columns = {"Point": _texts([row["title"] for row in rows]), "Topology": _texts([row["topology"] for row in rows])}
    for key, title in (("total_gpus", "GPUs"), ("concurrency", "Concurrency")):
        columns[title] = [(row[key], count(row[key])) for row in rows]
    columns |= {title: [(row.get(key), figure(row.get(key))) for row in rows] for key, title in _FIGURES.items()}
    notes = [", ".join([row["status"], *words.marks(row, True)]) for row in rows]
    return Table.of(rows, columns | {"Status": _texts(notes)})


def _differences(points: list[Record]) -> Table | None:
    settings = [settings_of(point) for point in points]
    columns = {key: _texts([each.get(key) for each in settings]) for key in varying(settings)}
    first = {"Point": _texts([row["title"] for row in points]), "Topology": _texts([row["topology"] for row in points])}
    return Table.of(points, first | columns) if columns else None


def _provenance(points: list[Record]) -> dict[str, str]:
    found: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for point in points:
        labels = {
            key: point[key] for key in ("model", "image", "precision", "gpu_type", "backend", "frontend", "job_id")
        }
        for key, value in (labels | provenance_of(point, placement=True)).items():
            if value:
                found[key.replace("_", " ")][value] = None
    listed = {key: ", ".join(list(values)[:20]) + " …" * (len(values) > 20) for key, values in found.items()}
    return run_facts(points[0]) | listed or {"source": "another tool's results, which record no provenance"}
