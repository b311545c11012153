"""Plotly figures, as the plain data that its script draws. The page holds the styling that they share."""

import html
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import TypedDict

import numpy as np

from srtslurm.report import words
from srtslurm.report.words import figure, point_title
from srtslurm.results.files import ROLES, Row
from srtslurm.results.samples import PointSamples, Sample

COLORS = ("#2563eb", "#e8590c", "#0d9488", "#9333ea", "#be185d", "#65a30d", "#0891b2", "#a16207", "#475569", "#dc2626")
PLOT_PX = (1020, 360)  # roughly, for keeping labels apart
GAUGES = {"running_requests": ("running", COLORS[0]), "queued_requests": ("queued", COLORS[1])}
STEPS_DRAWN = 80  # for each measurement, however often it was sampled


class Figure(TypedDict):
    data: list[Row]
    layout: Row


def _text(*lines: object) -> str:
    """Plotly reads some markup in its labels."""
    return "<br>".join(html.escape(str(line), quote=False) for line in lines if line)


def grouped(rows: list[Row], key: Callable[[Row], object]) -> dict[object, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def assign_colors(rows: list[Row], runs: list[str]) -> None:
    """Colour by run where there are several; or else by point, or by group where points are many or mere dots."""
    points = grouped(rows, lambda row: (row["path"], row["name"])).values()
    curves = any(len({row["concurrency"] for row in point}) > 1 for point in points)
    few = len(points) <= 8 and (curves or len({row["group"] for row in rows}) == 1)
    for row in rows:
        if len(runs) > 1:
            row["series"] = row["run"]
        elif few:
            row["series"] = " ".join(filter(None, (words.elide(point_title(row), 64), row["topology"])))
        else:
            row["series"] = row["group"]
    names = runs if len(runs) > 1 else dict.fromkeys(row["series"] for row in rows)
    colors = {name: COLORS[number % len(COLORS)] for number, name in enumerate(names)}
    for row in rows:
        row["color"] = colors[row["series"]]


def _hover(row: Row) -> str:
    return _text(
        " · ".join(filter(None, (row["run"], point_title(row), row["topology"]))),
        f"concurrency {words.count(row['concurrency'])}, {figure(row['interactivity'])} tok/s/user",
        row["total_gpus"] and f"{figure(row['tput_per_gpu'])} tok/s/GPU on {row['total_gpus']:,} GPUs",
        f"median TTFT {figure(row['median_ttft_ms'])} ms, TPOT {figure(row['median_tpot_ms'])} ms",
        row["caveat"],
    )


def _curves(rows: list[Row], x: str, y: str, line: Row, **style: object) -> list[Row]:
    """A trace for each colour. Within it, a line joins each point's concurrencies and breaks between points."""
    traces = []
    for name, series in grouped([row for row in rows if row[x] and row[y]], lambda row: row["series"]).items():
        points = grouped(series, lambda row: (row["path"] if row["point_status"] else row["group"], row["name"]))
        path = [row for point in points.values() for row in (*point, None)]
        color = series[0]["color"]
        trace = {
            "x": [row and row[x] for row in path],
            "y": [row and row[y] for row in path],
            "hovertext": [row and _hover(row) for row in path],
            "name": _text(name),
            "legendgroup": _text(name),
            "mode": "lines+markers",
            "line": {"color": color} | line,
            "marker": {"color": color, "size": 8, "line": {"color": "#fff", "width": 1}},
        }
        traces.append(trace | style)
    return traces


def _needs_log_scale(values: list[float]) -> bool:
    return bool(values) and max(values) > 30 * min(values)


def _axis(title: str, log: bool = False) -> Row:
    if log:
        return {"title": {"text": f"{title} (log scale)"}, "type": "log", "dtick": "D2", "minorloglabels": "complete"}
    return {"title": {"text": title}, "rangemode": "tozero"}


def frontier_chart(rows: list[Row], frontier: list[Row], y: str) -> Figure:
    rows = [row for row in rows if row["interactivity"] and row[y]]
    log = _needs_log_scale([row[y] for row in rows])
    traces = []
    runs = grouped(frontier, lambda row: row["run"])
    overlay = len({row["run"] for row in rows}) > 1
    for best in runs.values():
        trace: Row = {
            "x": [row["interactivity"] for row in best],
            "y": [row[y] for row in best],
            "hoverinfo": "skip",
        }
        color = best[0]["color"] if overlay else "#0f172a"
        ring = {"symbol": "circle", "size": 14, "color": "#fff", "line": {"color": color, "width": 1.5}}
        trace |= {"mode": "lines+markers", "line": {"color": color, "width": 2}, "marker": ring}
        traces.append(trace | {"name": "frontier", "showlegend": not overlay, "legendrank": 2000})
        traces[-1]["legendgroup"] = _text(best[0]["run"]) if overlay else "frontier"
    traces += _curves(rows, "interactivity", y, {"width": 1, "dash": "dot"})
    title = "Total tokens per second per GPU" if y == "tput_per_gpu" else "Output tokens per second"
    slowest = min(row["interactivity"] for row in rows)
    fastest = max(row["interactivity"] for row in rows)
    spread = max(fastest - slowest, 0.1 * fastest)
    span = max(0, slowest - 0.12 * spread), fastest + 0.14 * spread  # with room for the labels
    layout = {"xaxis": _axis("Tokens per second per user") | {"range": span}, "yaxis": _axis(title, log)}
    return {"data": traces, "layout": layout | _labels([*frontier, *rows], span, y, log)}


def _labels(rows: list[Row], span: tuple[float, float], y: str, log: bool) -> Row:
    """Label the rows in order of importance, each in the first free place around it. The rest show on hovering."""
    scale = math.log10 if log else float
    bottom = scale(min(row[y] for row in rows)) if log else 0
    top = scale(max(row[y] for row in rows))
    per_x = PLOT_PX[0] / (span[1] - span[0])
    per_y = PLOT_PX[1] / (top - bottom)
    places = [((row["interactivity"] - span[0]) * per_x, (scale(row[y]) - bottom) * per_y) for row in rows]
    taken = [(x - 6, y - 6, x + 6, y + 6) for x, y in places]
    labels = []
    done = set()
    for row, (across, up) in zip(rows[:200], places, strict=False):
        index = f"[{row['zip_index']}]" if row["point_status"] else ""
        text = " ".join(filter(None, (row["topology"], index, f"c{row['concurrency']}" if row["concurrency"] else "")))
        width = 6.2 * len(text)
        for dx, dy in ((8, 12), (10, 0), (-8, -12), (8, -12), (-10, 0), (-8, 12)):
            left = across + dx - (width if dx < 0 else 0)
            box = (left, up + dy - 6, left + width, up + dy + 6)
            clear = not any(box[0] < b[2] and b[0] < box[2] and box[1] < b[3] and b[1] < box[3] for b in taken)
            if clear and 0 < left < PLOT_PX[0] - width and (across, up) not in done:
                done.add((across, up))
                taken.append(box)
                place = {"x": row["interactivity"], "y": scale(row[y]), "xshift": dx, "yshift": dy}
                style = {
                    "xanchor": "left" if dx > 0 else "right",
                    "showarrow": False,
                    "bgcolor": "#ffffffcc",
                    "font": {"size": 11, "color": row["color"]},
                }
                labels.append({"text": _text(text)} | place | style)
    return {"annotations": labels}


def latency_chart(rows: list[Row], latency: str) -> Figure:
    median = f"median_{latency}_ms"
    tail = f"p99_{latency}_ms"
    traces = _curves(rows, "concurrency", median, {"width": 2})
    faint = {"opacity": 0.45, "showlegend": False, "marker": {"size": 5, "symbol": "diamond"}}
    tails = _curves(rows, "concurrency", tail, {"width": 1, "dash": "dot"}, **faint)
    for trace in tails:
        trace["marker"] = trace["marker"] | {"color": trace["line"]["color"]}
        trace["hovertext"] = [value and f"p99: {figure(value)} ms" for value in trace["y"]]
    log = _needs_log_scale([row[key] for row in rows for key in (median, tail) if row[key]])
    ticks = sorted({row["concurrency"] for row in rows if row["concurrency"]})
    if len(ticks) > 8 or any(after < 1.5 * before for before, after in pairwise(ticks)):
        ticks = [2**power for power in range(0, 21, 2 if ticks[-1] > 128 * ticks[0] else 1)]
    xaxis = {"title": {"text": "Concurrency"}, "type": "log", "tickvals": ticks}
    layout = {"xaxis": xaxis, "yaxis": _axis(f"{latency.upper()}, ms", log), "showlegend": False}
    return {"data": tails + traces, "layout": layout}


def load_charts(rows: list[Row], series: PointSamples) -> list[Figure]:
    """For one point, a chart for each role: its requests running and queued, through each measurement in turn."""
    measurements = [(row, series.during(row)) for row in rows]
    charts: list[Figure] = []
    for role in ROLES:
        lines: dict[str, Row] = {}
        labels = []
        offset = 0.0
        for row, steps in measurements:
            if not (workers := [step for step in steps if step[0].role == role]):
                continue
            length = row["end_time"] - row["start_time"]
            seconds = np.linspace(0, length, min(STEPS_DRAWN, max(map(len, workers))))
            for gauge, (name, color) in GAUGES.items():
                if load := _summed(workers, gauge, (row["start_time"] + seconds).tolist()):
                    line = lines.setdefault(name, {"x": [], "y": [], "name": name, "line": {"color": color}})
                    line["x"] += [*(offset + seconds).round(2).tolist(), None]
                    line["y"] += [*load, None]
            label = {"text": f"c{row['concurrency']}" if row["concurrency"] else "", "x": offset + length / 2, "y": 1}
            style = {"yref": "paper", "yanchor": "bottom", "showarrow": False, "font": {"size": 11, "color": "#64748b"}}
            labels.append(label | style)
            offset += length * 1.04
        if lines:
            dots = {"hoverinfo": "y+name", "mode": "lines+markers", "marker": {"size": 3}}
            layout = {"xaxis": _axis("Seconds of measuring"), "yaxis": _axis(f"Requests on all {role} workers")}
            charts.append(
                {"data": [line | dots for line in lines.values()], "layout": layout | {"annotations": labels}}
            )
    return charts


def _summed(workers: list[list[Sample]], gauge: str, times: list[float]) -> list[float]:
    """Workers are not sampled at the same instants, so each is read between its samples."""
    readings = ({one.time: value for one in step if (value := one.values.get(gauge)) is not None} for step in workers)
    curves = [np.interp(times, list(each), list(each.values())) for each in readings if each]
    return np.sum(curves, axis=0).round(2).tolist() if curves else []
