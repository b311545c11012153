// Each section of the page, drawn from the selected points.

const FAILURES_SHOWN = 50;
const SETTING_COLUMNS = 7;  // with more, a point's settings are listed in one cell
const VALUES_LISTED = 12;  // of one fact in a run's provenance
const rowsByWorkload = groupBy(rows, row => row.workload);

function tile(label, value, unit, note) {
  return element("div", {className: "card tile"},
    element("div", {className: "label"}, label),
    element("div", {className: "value"}, `${value} `, element("small", {}, unit)),
    element("div", {className: "note"}, note));
}

function drawSummary() {
  const shown = selected(rows);
  const measurements = records => sum(records.map(row => Math.max(row.repeats, 1)));
  const leftOut = [...groupBy(shown.filter(row => row.left_out), row => row.left_out)];
  const reasons = leftOut.map(([reason, members]) => `${count(measurements(members))} ${reason}`);
  const standing = measurements(shown.filter(row => !row.left_out));
  const note = reasons.length ? `Left out of headlines and frontiers: ${reasons.join(", ")}` : "None was left out";
  const tiles = [tile("Measurements", count(standing), `of ${count(measurements(shown))} used`, note)];
  const hours = sum(selected(costs).map(cost => cost.gpu_hours));
  if (hours) {
    const measuring = sum(selected(costs).map(cost => cost.measuring_gpu_hours));
    tiles.push(tile("Cost", figure(hours), "GPU-hours", `${Math.round(100 * measuring / hours)}% of it spent measuring`));
  }
  byId("summary").replaceChildren(...tiles);
}

function headline(label, row, key, unit) {
  const card = tile(label, figure(row[key]), unit, joined([
    describe(row),
    row.slo && `within ${row.slo}`,
    row.repeats > 1 && `mean of ${row.repeats}, from ${figure(row[`${key}_min`])} to ${figure(row[`${key}_max`])}`,
    row.caveat,
  ]));
  return Object.assign(card, {className: "card tile clickable", onclick: () => showDetails(row)});
}

function drawWorkload(workload, index) {
  const section = byId(`workload-${index + 1}`);
  const members = rowsByWorkload.get(index);
  section.hidden = !members.some(row => row.point.matches);
  if (section.hidden) return;
  const eligible = contenders(workload, selected(members));
  const unit = workload.y === "tput_per_gpu" ? "tok/s per GPU" : "output tok/s";
  const tiles = [];
  if (eligible.length) {
    tiles.push(headline("Peak throughput", maxBy(eligible, row => row[workload.y]), workload.y, unit));
    tiles.push(headline("Fastest per user", maxBy(eligible, row => row[workload.x]), workload.x, "tok/s per user"));
  } else if (selected(members).some(row => row.over_limits)) {
    tiles.push(tile("Peak throughput", "None", "", `No measurement kept ${distinct(selected(members).map(row => row.slo)).join("; ")}`));
  }
  section.querySelector(".headlines").replaceChildren(...tiles);
  const keyed = distinct(members.filter(row => row.point.matches).map(row => row.point.series));
  section.querySelector(".latencies").classList.toggle("stacked", keyed.length > 12);
  draw(section.querySelector(".frontier"), frontierChart(workload, members));
  draw(section.querySelector(".ttft"), latencyChart(workload, members, "ttft", "Time to first token"));
  draw(section.querySelector(".tpot"), latencyChart(workload, members, "tpot", "Time per output token"));
}

function drawFailures() {
  const shown = selected(failures);
  const cards = shown.slice(0, FAILURES_SHOWN).map(failure => element("div", {className: "card failure"},
    element("h3", {}, joined([failure.point.label, failure.point.topology, failure.lost && `concurrency ${failure.lost}`]), " ", pill(failure.status, "bad")),
    element("pre", {}, failure.error),
    failure.fix && element("p", {}, element("strong", {}, "Fix: "), failure.fix)));
  if (shown.length > cards.length) cards.push(element("p", {}, `And ${count(shown.length - cards.length)} more; filter to see them.`));
  if (failures.length && !shown.length) cards.push(element("p", {}, "None among the selected points."));
  byId("failure-list").replaceChildren(...cards);
}

function meterColumn(title, key) {
  const cell = record => {
    const bar = element("i");
    bar.style.width = `${100 * record[key]}%`;
    return element("span", {}, element("span", {className: "meter"}, bar), `${Math.round(100 * record[key])}%`);
  };
  return {title, value: record => record[key], cell};
}

function drawAdvice() {
  drawTable(byId("advice"), [
    ...pointColumns(),
    {...numberColumn("Concurrency", "concurrency"), text: record => record.load},
    meterColumn("Prefill busy", "prefill_busy"), numberColumn("Prefill queue", "prefill_queued_requests", count),
    meterColumn("Decode full", "decode_full"), numberColumn("Decode queue", "decode_queued_requests", count),
    textColumn("Limit", "bottleneck", {cell: record => pill(record.bottleneck, record.bottleneck === "neither" ? "waiting" : "limit")}),
    textColumn("Next", "next", {prose: true}),
  ], selected(advice));
}

function drawLoad() {
  const offered = selected(loads);
  const load = offered.includes(loads[selection.load]) ? loads[selection.load] : offered[0];
  const options = offered.map(each => element("option", {value: loads.indexOf(each), selected: each === load},
    joined([each.point.label, each.point.topology, each.marks])));
  byId("load").replaceChildren(...options);
  byId("loads").hidden = !load;
  const boxes = [...byId("loads").querySelectorAll(".chart")];
  boxes.forEach((box, index) => { box.hidden = !load?.roles[index]; });  // first, as it decides the other's width
  boxes.forEach((box, index) => draw(box, load?.roles[index] && loadChart(load, load.roles[index])));
}

function spreadColumn(key, title) {
  const text = row => {
    const spread = row.repeats > 1 && row[`${key}_std`] != null;
    return spread ? `${figure(row[key])} ± ${figure(row[`${key}_std`])}` : figure(row[key]);
  };
  return {...numberColumn(title, key), text};
}

function sourcesOf(row) {
  return row.source_folder == null ? null : row.source_folder + row.source_file;
}

function drawMeasurements() {
  const shown = selected(rows);
  const repeated = shown.some(row => row.repeats > 1);
  drawTable(byId("results"), [
    ...pointColumns(),
    textColumn("Status", "status", {cell: row => pill(row.status, row.tone)}),
    textColumn("In / out", "lengths"),
    numberColumn("GPUs", "total_gpus", count),
    numberColumn("Concurrency", "concurrency", count),
    ...(repeated ? [numberColumn("Repeats", "repeats", count)] : []),
    ...Object.entries(report.figures).map(([key, title]) => spreadColumn(key, title)),
    {title: "Source", value: sourcesOf, cell: row => element("span", {title: sourcesOf(row) ?? ""}, row.source_file?.split("\n")[0] ?? "-")},
  ], shown, {onClick: showDetails});
}

/** Settings that differ among these points. Those that always have the same value as each other share an entry. */
function differingSettings(shown) {
  const byValues = new Map();
  for (const name of settingNames) {
    const values = shown.map(point => settingOf(point, name));
    if (values.every(value => value === values[0])) continue;
    const key = JSON.stringify(values);
    if (!byValues.has(key)) byValues.set(key, {names: [], usual: maxBy(groupBy(values, value => value), ([, same]) => same.length)[0]});
    byValues.get(key).names.push(name);
  }
  return [...byValues.values()];
}

function drawSettings() {
  const shown = points.filter(point => point.selected);
  const differing = differingSettings(shown);
  const varied = new Set(differing.flatMap(setting => setting.names));
  const same = settingNames.filter(name => !varied.has(name) && shown.length).map(name => [name, settingOf(shown[0], name)]);
  const compact = differing.length > SETTING_COLUMNS || differing.some(setting => setting.names.length > 4);
  let columns = differing.map(({names}) => ({title: names.join(", "), prose: true, value: point => settingOf(point, names[0])}));
  if (compact) {
    const unusual = point => differing.filter(({names, usual}) => settingOf(point, names[0]) !== usual)
      .flatMap(({names}) => names.map(name => `${name}: ${settingOf(point, name) ?? "not set"}`));
    const cell = point => element("span", {}, ...unusual(point).map(text => element("span", {className: "setting"}, text)));
    columns = [{title: "Where it departs from the usual values", prose: true, value: point => point.index, cell}];
  }
  byId("settings").hidden = !differing.length;
  drawTable(byId("settings"), [...pointColumns(point => point), ...columns], shown);
  byId("usual").hidden = !compact;
  byId("usual").lastElementChild.replaceWith(definitions(differing.flatMap(({names, usual}) => names.map(name => [name, usual ?? "not set"]))));
  const shared = [...Object.entries(report.shared), ...same].sort(([a], [b]) => natural.compare(a, b));
  byId("shared").lastElementChild.replaceWith(definitions(shared));
}

const PHASE_COLORS = {
  import: "#a78bfa", install: "#f0abfc", weights: "#0d9488", compile: "#65a30d", capture: "#bef264",
  waiting: "#f59e0b", warmup: "#93c5fd", measuring: "#2563eb", stopping: "#475569",
};

function drawCosts() {
  const shown = selected(costs);
  const phases = Object.entries(report.phases)
    .map(([name, title]) => ({key: `${name}_gpu_hours`, title, color: PHASE_COLORS[name] ?? "#cbd5e1"}))
    .filter(phase => shown.some(cost => cost[phase.key] > 0));
  const most = maxBy(shown, cost => cost.gpu_hours)?.gpu_hours;
  const swatch = (phase, className) => {
    const made = element("i", {className});
    made.style.background = phase.color;
    return made;
  };
  const timeline = cost => element("div", {className: "bar"}, ...phases.map(phase => {
    const part = swatch(phase, "");
    part.style.width = `${100 * cost[phase.key] / most}%`;
    part.title = `${phase.title}: ${figure(60 * cost[phase.key] / cost.allocated_gpus)} minutes`;
    return part;
  }));
  const hours = value => value.toFixed(most < 1 ? 3 : 2);
  const columns = [
    pointColumns()[0], numberColumn("GPUs", "allocated_gpus", count),
    ...(shown.some(cost => cost.attempts > 1) ? [numberColumn("Attempts", "attempts", count)] : []),
    {title: "Timeline", value: cost => cost.gpu_hours, cell: timeline},
    ...phases.map(phase => ({...numberColumn(phase.title, phase.key, hours), total: phase.key, swatch: () => swatch(phase, "key")})),
    {...numberColumn("All", "gpu_hours", hours), total: "gpu_hours"},
  ];
  const footer = column => {
    if (column === columns[0]) return "Total";
    return column.total ? hours(sum(shown.map(cost => cost[column.total]))) : "";
  };
  drawTable(byId("costs"), columns, shown, {footer});
}

function provenanceOf(point) {
  const labels = ["model", "image", "precision", "gpu_type", "backend", "frontend", "job_id", "tags"];
  const found = Object.entries(report.provenance[point.index] ?? {});
  return [...labels.map(key => [key, point[key]]), ...found].map(([key, value]) => [key.replaceAll("_", " "), value]);
}

/** A value that only some of a run's points have says how many, so that it is not taken for everyone's. */
function drawProvenance() {
  const cards = [...groupBy(points.filter(point => point.selected), point => point.run)].map(([run, members]) => {
    const facts = [...groupBy(members.flatMap(provenanceOf).filter(([, value]) => value), ([key]) => key)];
    const listed = facts.map(([key, pairs]) => {
      const values = [...groupBy(pairs, ([, value]) => value)];
      const eachItsOwn = values.length === members.length;
      const texts = values.slice(0, VALUES_LISTED).map(([value, same]) =>
        eachItsOwn || same.length === members.length ? value : `${value} (${count(same.length)} of ${counted(members.length, "point")})`);
      return [key, joined([...texts, values.length > VALUES_LISTED && "…"], ", ")];
    });
    return element("div", {className: "card"}, element("h3", {}, run), definitions([...Object.entries(report.runs[run]), ...listed]));
  });
  byId("provenance-list").replaceChildren(...cards);
}

/** All that is known of one measurement, and the files that it came from. */
function showDetails(row) {
  const point = row.point;
  const figures = Object.entries(report.figures).filter(([key]) => row[key] != null);
  byId("details-body").replaceChildren(
    element("h2", {}, describe(row), " ", pill(row.status, row.tone)),
    definitions([
      ["Name", point.full_name], ["Source", sourcesOf(row)], ["Recipe", point.recipe], ["Error", row.error],
      ["In / out", row.lengths], ["Limits", row.slo], ["Repeats", row.repeats > 1 ? row.repeats : null],
      ...figures.map(([key, title]) => [title, withSpread(row, key)]),
      ...settingNames.map(name => [name, settingOf(point, name)]),
      ...provenanceOf(point),
    ]));
  byId("details").showModal();
}
