// The section on each measurement's trend over the runs.

const TREND_LINES = 20;  // those that changed most

// A series may have moved to a place in the sweep that its older runs did not have.
const trendHistory = linked((report.trend?.history ?? []).filter(line => line.point != null));
const drifts = linked((report.trend?.drifts ?? []).filter(drift => drift.point != null));

function trendChart(metric) {
  const every = [...groupBy(trendHistory.filter(line => line.metric === metric && line.point.matches), line => line.series)];
  const moved = ([, history]) => Math.abs(Math.log(history.at(-1).value / history[0].value)) || 0;
  const drawn = every.toSorted((a, b) => moved(b) - moved(a)).slice(0, TREND_LINES).sort(([a], [b]) => a - b);
  const traces = new Traces();
  drawn.forEach(([number, history], rank) => {
    const shown = selected(history);
    const change = value => value / shown[0].value - 1;
    const color = COLORS[rank % COLORS.length];
    const began = drifts.find(drift => drift.series === number && drift.metric === metric)?.began;
    traces.add({
      name: plain(report.trend.titles[number]), mode: "lines+markers", visible: shown.length ? true : "legendonly",
      x: shown.length ? shown.map(line => report.trend.runs.indexOf(line.run)) : [null],
      y: shown.length ? shown.map(line => change(line.value)) : [null],
      line: {color, width: 1.5},
      marker: {color, symbol: SYMBOLS[Math.floor(rank / COLORS.length)], size: shown.map(line => line.run === began ? 13 : 6)},
      error_y: {
        type: "data", color, thickness: 1, width: 0,
        array: shown.map(line => change(line.high) - change(line.value)),
        arrayminus: shown.map(line => change(line.value) - change(line.low)),
      },
      hovertext: shown.map(line => lines(report.trend.titles[number], line.run, `${metric} ${figure(line.value)} (${percent(change(line.value))})`)),
    }, {points: history.map(line => line.point)});
  });
  const step = Math.ceil(report.trend.runs.length / 20);
  const ticks = report.trend.runs.map((_, index) => index).filter(index => index % step === 0);
  const widest = Math.max(...report.trend.runs.map(run => textWidth(run, 12)));
  const slanted = widest * ticks.length > 700;
  const titles = distinct(selected(rows).map(row => report.workloads[row.workload]?.title));
  return {
    ...traces, rows: null, title: `Trend of ${metric}`, name: `trend ${metric} ${titles[0] ?? ""}`,
    context: [
      contextOf(titles.length > 2 ? `${titles.length} workloads` : titles.join("; "), selected(trendHistory)),
      joined(["A large marker shows where a change began.",
        every.length > drawn.length && `These ${drawn.length} of ${count(every.length)} measurements changed most.`], " "),
    ],
    simulated: report.trend.simulated, plotHeight: 320, tickRoom: slanted ? Math.min(0.6 * widest, 160) - 20 : 0,
    xaxis: {tickvals: ticks, ticktext: ticks.map(index => plain(report.trend.runs[index])), tickangle: slanted ? -35 : 0, ticklabeloverflow: "allow"},
    yaxis: {title: {text: "Change from the first run"}, tickformat: "+.1~%", zeroline: true, zerolinecolor: "#94a3b8"},
  };
}

function drawTrend() {
  const metric = selection.metric ?? report.trend.metrics[0];
  byId("trend-metric").value = metric;
  draw(byId("trend").querySelector(".chart"), trendChart(metric));
  const tones = {regression: "bad", missing: "bad", better: "ok"};
  byId("drifts").hidden = !drifts.length;
  drawTable(byId("drifts"), [
    {title: "Measurement", value: drift => report.trend.titles[drift.series]},
    textColumn("Figure", "metric"), numberColumn("Was", "baseline"), numberColumn("Is", "latest"),
    numberColumn("Change", "change", percent),
    textColumn("Verdict", "verdict", {cell: drift => pill(drift.verdict, tones[drift.verdict] ?? "waiting")}),
    textColumn("Began in", "began"), textColumn("As", "shape"),
    {title: "What differed there", prose: true, value: drift => drift.differed ?? drift.error},
  ], selected(drifts));
}
