// The section on a search by `srtslurm tune`.

for (const search of report.tuning) {
  linked(search.winners);
  linked(search.trials);
}

function predictionChart(search) {
  const predicted = search.trials.filter(trial => trial.predicted && trial.measured);
  if (!predicted.length) return null;
  const shown = selected(predicted);
  const values = predicted.flatMap(trial => [trial.predicted, trial.measured]);
  const [low, high] = extent(values);
  const traces = new Traces();
  const diagonal = [low / 2, high * 2];
  traces.add({x: diagonal, y: diagonal, mode: "lines", name: "as predicted", hoverinfo: "skip", legendrank: 2000, line: {color: "#cbd5e1", width: 1}});
  traces.addCurves(shown, "predicted", "measured", trial => lines(
    trial.point.label, trial.deployment,
    `predicted ${figure(trial.predicted)}, measured ${figure(trial.measured)} tok/s per GPU`,
  ), {line: {width: 0}});
  traces.addKey(predicted);
  return {
    ...traces, rows: null, title: "Prediction against measurement", name: `predictions ${search.workload}`,
    context: [contextOf(search.workload, shown), "Each search, as predicted when it was chosen and as measured end to end."],
    simulated: search.simulated, plotHeight: 320,
    xaxis: axisOf("Predicted tokens per second per GPU", values), yaxis: axisOf("Measured tokens per second per GPU", values),
    markers: shown.map(trial => ({x: trial.predicted, y: trial.measured})),
    labels: shown.map(trial => ({
      x: trial.predicted, y: trial.measured, color: trial.point.series.color,
      text: `${trial.point.topology} ${percent(trial.measured / trial.predicted - 1)}`,
    })),
  };
}

function drawTuning(search, index) {
  const section = byId(`tuning-${index + 1}`);
  const point = pointColumns()[0];
  drawTable(section.querySelector(".winners"), [
    point, numberColumn("Target, tok/s per user", "target"), textColumn("Deployment", "deployment"),
    numberColumn("GPUs", "total_gpus", count), numberColumn("Concurrency", "concurrency", count),
    numberColumn("Tok/s per user", "interactivity"), numberColumn("TTFT ms", "median_ttft_ms"),
    numberColumn("Tok/s per GPU", "tput_per_gpu"),
  ], selected(search.winners));
  draw(section.querySelector(".chart"), predictionChart(search));
  drawTable(section.querySelector(".trials"), [
    point, textColumn("Purpose", "purpose"), textColumn("Deployment", "deployment"), numberColumn("Target", "target"),
    numberColumn("Predicted tok/s per GPU", "predicted"), numberColumn("Measured", "measured"),
    numberColumn("GPU-hours", "gpu_hours"), textColumn("Why it gave nothing", "error", {prose: true}),
  ], selected(search.trials));
}
