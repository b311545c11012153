// The figures of a workload, its frontier and latencies, and that of a point's load.

const MOST_DRAWN = 1500;  // measurements in one chart
const ALL_LABELLED = 24;  // with more measurements than this, only the frontier's are labelled
const WITH_TAILS = 120;  // with more, p99 shows only on hovering
const INK = "#0f172a";

/** What a picture must say to stand alone: the workload, the hardware, the software and the runs. */
function contextOf(title, shown) {
  const shownPoints = distinct(shown.map(record => record.point));
  const listed = key => {
    const values = distinct(shownPoints.map(point => point[key]));
    const partial = values.length && shownPoints.some(point => !point[key]) ? ["unknown"] : [];
    return values.length > 4 ? `${values.length} ${key.replace("_", " ")}s` : [...values, ...partial].join(", ");
  };
  return joined([title, ...["gpu_type", "precision", "backend", "frontend", "run"].map(listed)]);
}

function hoverText(row, workload, extra) {
  return lines(
    joined([row.point.label, row.point.topology]),
    extra,
    `concurrency ${count(row.concurrency)}, ${withSpread(row, workload.x)} tok/s per user`,
    row.total_gpus && `${withSpread(row, "tput_per_gpu")} tok/s per GPU on ${count(row.total_gpus)} GPUs`,
    `median TTFT ${figure(row.median_ttft_ms)} ms, TPOT ${figure(row.median_tpot_ms)} ms`,
    row.repeats > 1 && `mean and range of ${row.repeats} repeats`,
    row.status !== "ok" && row.status,
    "Click for its source",
  );
}

function errorBars(path, key, color) {
  if (!path.some(row => row?.repeats > 1 && row[`${key}_min`] != null)) return undefined;
  const distance = (row, end) => row?.repeats > 1 ? Math.abs(row[`${key}_${end}`] - row[key]) : null;
  const array = path.map(row => distance(row, "max"));
  return {type: "data", array, arrayminus: path.map(row => distance(row, "min")), color, thickness: 1, width: 3};
}

/** Collects traces, with the series and the rows behind each. */
class Traces {
  data = [];
  series = [];
  rows = [];

  add(trace, series = null, path = null) {
    this.data.push({hoverinfo: "text", ...trace});
    this.series.push(series);
    this.rows.push(path);
  }

  /** A trace for each series. Within it, a line joins each point's concurrencies and breaks between points. */
  addCurves(shown, x, y, hover, {line, faint = false}) {
    for (const [series, members] of groupBy(shown, row => row.point.series)) {
      const path = [...groupBy(members, row => row.point).values()].flatMap(curve => [...curve, null]);
      const symbol = path.map(row => faint || row?.over_limits ? `${series.symbol}-open` : series.symbol);
      this.add({
        x: path.map(row => row?.[x] ?? null), y: path.map(row => row?.[y] ?? null),
        hovertext: path.map(row => row && hover(row)), mode: "lines+markers", showlegend: false,
        line: {color: series.color, ...line}, marker: {color: series.color, symbol, size: faint ? 6 : 8},
        opacity: faint ? 0.5 : 1,
        error_x: errorBars(path, x, series.color), error_y: errorBars(path, y, series.color),
      }, series, path);
    }
  }

  /** An entry in the key for each series that the filter leaves, greyed if it is hidden. */
  addKey(records) {
    const groups = [...groupBy(records.filter(record => record.point.matches), record => record.point.series)];
    for (const [series, members] of groups.sort(([a], [b]) => a.rank - b.rank)) {
      this.add({
        x: [null], y: [null], name: plain(series.name), mode: "markers",
        marker: {color: series.color, symbol: series.symbol, size: 9},
        visible: members.some(record => record.point.selected) ? true : "legendonly",
      }, series);
    }
  }
}

/** Whole points, evenly spread, if there are more measurements than a browser draws quickly. */
function thinned(shown, kept = []) {
  if (shown.length <= MOST_DRAWN) return shown;
  const stride = Math.ceil(shown.length / MOST_DRAWN);
  const sample = distinct(shown.map(row => row.point)).filter((_, index) => index % stride === 0);
  const sampled = new Set(sample);
  const important = new Set(kept);
  return shown.filter(row => sampled.has(row.point) || important.has(row));
}

function notes(all, drawn) {
  const limits = distinct(all.map(row => row.slo));
  return joined([
    limits.length && `Searched within ${limits.length > 2 ? `${limits.length} sets of limits` : limits.join("; ")}.`,
    drawn.some(row => row.over_limits) && "Hollow markers broke their limits.",
    drawn.some(row => row.repeats > 1) && "Markers are means, and bars the range of the repeats.",
    drawn.length < all.length && `${count(drawn.length)} of ${count(all.length)} measurements are drawn; filter to see the rest.`,
  ], " ");
}

/** The rows that may stand in a headline or on a frontier. */
function contenders(workload, shown) {
  return shown.filter(row => !row.over_limits && row[workload.x] > 0 && row[workload.y] > 0);
}

function frontierChart(workload, members) {
  const {x, y} = workload;
  const placed = members.filter(row => row[x] > 0 && row[y] > 0);
  if (!placed.length) return null;
  const shown = selected(placed);
  const eligible = contenders(workload, shown);
  const overall = frontierOf(eligible, x, y);
  const byRun = [...groupBy(eligible, row => row.point.run).values()];
  const apart = byRun.length > 1 && !selection.merge;
  const frontiers = apart ? byRun.map(each => frontierOf(each, x, y)) : [overall];
  const drawn = thinned(shown, frontiers.flat());
  const traces = new Traces();
  for (const frontier of frontiers) {
    const color = apart && selection.coloring === "run" ? frontier[0].point.series.color : INK;
    traces.add({
      x: frontier.map(row => row[x]), y: frontier.map(row => row[y]), name: "frontier", hoverinfo: "skip",
      mode: apart ? "lines" : "lines+markers", showlegend: !apart, legendrank: 2000, line: {color, width: apart ? 1.5 : 2},
      marker: {size: 15, color: "#fff", line: {color, width: 1.5}},
    });
  }
  traces.addCurves(drawn, x, y, row => hoverText(row, workload), {line: {width: drawn.length > WITH_TAILS ? 0.4 : 1, dash: "dot"}});
  traces.addKey(placed);
  const labelled = distinct([...overall.toReversed(), ...(drawn.length <= ALL_LABELLED && !apart ? drawn : [])]);
  const ends = key => drawn.flatMap(row => [row[key], row[`${key}_min`], row[`${key}_max`]]);
  return {
    ...traces, title: "Throughput against speed per user", name: `frontier ${workload.title}`,
    context: [
      contextOf(workload.title, shown),
      joined([apart ? "Solid lines are each run's frontier." : "Ringed measurements form the frontier.",
        "Labels give topology, [zip index] and concurrency.", notes(shown, drawn)], " "),
    ],
    simulated: workload.simulated, plotHeight: 400,
    xaxis: axisOf(workload.x_title, ends(x), {fromZero: false}), yaxis: axisOf(workload.y_title, ends(y)),
    markers: drawn.map(row => ({x: row[x], y: row[y]})),
    labels: labelled.slice(0, 100).map(row => ({x: row[x], y: row[y], text: labelText(row), color: row.point.series.color})),
  };
}

function labelText(row) {
  return joined([row.point.topology, row.point.position, row.concurrency && `c${row.concurrency}`], " ");
}

function concurrencyAxis(concurrencies) {
  let ticks = distinct(concurrencies).sort((a, b) => a - b);
  const range = [Math.log10((ticks[0] ?? 1) / 1.3), Math.log10((ticks.at(-1) ?? 1) * 1.3)];
  if (ticks.length > 8 || ticks.some((tick, index) => tick < 1.5 * ticks[index - 1])) {
    const step = ticks.at(-1) > 256 * ticks[0] ? 4 : 2;
    const narrow = ticks.at(-1) < 4 * ticks[0];
    ticks = narrow ? [ticks[0], ticks.at(-1)] : Array.from({length: 21}, (_, power) => step ** power);
  }
  return {title: {text: "Concurrency"}, type: "log", tickvals: ticks, range};
}

/** The limits that the rows' searches set on one latency, as [figure, value] pairs. */
function limitsOn(latency, shown) {
  const limits = distinct(distinct(shown.map(row => row.slo)).flatMap(text => text.split(", ")));
  const parsed = limits.map(text => text.split(" <= "));
  return parsed.filter(([name, value]) => name.endsWith(`_${latency}_ms`) && value > 0).slice(0, 3);
}

function latencyChart(workload, members, latency, title) {
  const median = `median_${latency}_ms`;
  const tail = `p99_${latency}_ms`;
  const placed = members.filter(row => row.concurrency && row[median] > 0);
  if (!placed.length) return null;
  const shown = selected(placed);
  const drawn = thinned(shown);
  const name = latency.toUpperCase();
  const traces = new Traces();
  const tailHover = row => hoverText(row, workload, `p99 ${name} ${figure(row[tail])} ms`);
  const withTails = drawn.length <= WITH_TAILS;
  if (withTails) traces.addCurves(drawn, "concurrency", tail, tailHover, {line: {width: 1, dash: "dot"}, faint: true});
  traces.addCurves(drawn, "concurrency", median, tailHover, {line: {width: withTails ? 2 : 1}});
  traces.addKey(placed);
  const limits = limitsOn(latency, shown);
  const values = drawn.flatMap(row => [row[median], row[`${median}_max`], withTails && row[tail]]);
  const yaxis = axisOf(`${name}, ms`, [...values, ...limits.map(([, value]) => Number(value))]);
  const across = {xref: "paper", x0: 0, x1: 1, type: "line", line: {color: "#dc2626", width: 1, dash: "dash"}};
  return {
    ...traces, title, name: `${latency} ${workload.title}`, simulated: workload.simulated, plotHeight: 280,
    context: [contextOf(workload.title, shown), joined([withTails ? "Median, with p99 fainter." : "Median.", notes(shown, drawn)], " ")],
    xaxis: concurrencyAxis(drawn.map(row => row.concurrency)), yaxis,
    shapes: limits.map(([, value]) => ({...across, y0: Number(value), y1: Number(value)})),
    annotations: limits.map(([limited, value]) => ({
      text: plain(`limit on ${limited}`), xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", showarrow: false,
      y: yaxis.type === "log" ? Math.log10(value) : Number(value), font: {size: 11, color: "#dc2626"},
    })),
  };
}

function loadChart(load, role) {
  const above = {yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: {size: 11, color: "#64748b"}};
  return {
    title: `Requests on all ${role.name} workers`, name: `load ${role.name} ${load.point.label}`,
    context: [joined([load.point.label, load.point.topology]), contextOf(load.workload, [load])],
    simulated: load.simulated, plotHeight: 240,
    data: role.lines.map((line, index) => ({
      ...line, mode: "lines+markers", hoverinfo: "y+name", marker: {size: 3}, line: {color: COLORS[index]},
    })),
    xaxis: {title: {text: "Seconds of measuring"}, rangemode: "tozero"},
    yaxis: {title: {text: "Requests"}, rangemode: "tozero"},
    annotations: role.marks.map(mark => ({...above, ...mark})),
  };
}
