// The page's data, and the wording of its numbers. PageData in srtslurm/report/page.py says what it holds.

const report = JSON.parse(document.getElementById("report-data").textContent);

/** Turns columns into objects. A column of text comes as its distinct values and a code for each row. */
function unpack(table) {
  const records = Array.from({length: table.length}, (_, index) => ({index}));
  for (const [name, column] of Object.entries(table.columns)) {
    for (const record of records) record[name] = valueAt(column, record.index);
  }
  return records;
}

function valueAt(column, index) {
  if (Array.isArray(column)) return column[index];
  return column.values[column.codes[index]] ?? null;
}

function linked(records) {
  for (const record of records) record.point = points[record.point];
  return records;
}

const points = unpack(report.points);
const rows = linked(unpack(report.rows));
const costs = linked(unpack(report.costs));
const advice = linked(unpack(report.advice));
const failures = linked(report.failures);
const loads = linked(report.loads);
const runs = [...new Set(points.map(point => point.run))];
const settingNames = Object.keys(report.settings.columns);

for (const point of points) point.label = runs.length > 1 ? `${point.run} · ${point.title}` : point.title;

function settingOf(point, name) {
  return valueAt(report.settings.columns[name], point.index);
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function distinct(values) {
  return [...new Set(values)].filter(value => value != null && value !== "");
}

function sum(values) {
  return values.reduce((total, value) => total + (value ?? 0), 0);
}

function maxBy(items, valueOf) {
  let best = null;
  for (const item of items) if (best === null || valueOf(item) > valueOf(best)) best = item;
  return best;
}

function extent(values) {
  return [maxBy(values, value => -value), maxBy(values, value => value)];
}

function joined(parts, separator = " · ") {
  return parts.filter(Boolean).join(separator);
}

const formats = Array.from({length: 7}, (_, digits) =>
  new Intl.NumberFormat("en-US", {minimumFractionDigits: digits, maximumFractionDigits: digits}));

/** Three significant digits, and every digit before the point. */
function figure(value) {
  if (value == null) return "-";
  const digits = value === 0 ? 0 : 2 - Math.floor(Math.log10(Math.abs(value)));
  return formats[Math.min(Math.max(digits, 0), 6)].format(value);
}

function count(value) {
  return value == null ? "-" : formats[0].format(value);
}

function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

function percent(share) {
  return share == null ? "-" : `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}%`;
}

/** A row's figure, with the range of its repeats if it has several. */
function withSpread(row, key) {
  if (row.repeats < 2 || row[`${key}_min`] == null) return figure(row[key]);
  return `${figure(row[key])} (${figure(row[`${key}_min`])} to ${figure(row[`${key}_max`])})`;
}

function describe(row) {
  return joined([row.point.label, row.point.topology, row.concurrency && `c${row.concurrency}`]);
}

/** Makes an element. Strings among its children become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(child => child != null && child !== false && child !== ""));
  return made;
}

function byId(id) {
  return document.getElementById(id);
}
