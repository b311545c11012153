// The one selection that every chart, label and table follows.

const COLORS = ["#2563eb", "#e8590c", "#0d9488", "#9333ea", "#be185d", "#65a30d", "#0891b2", "#a16207", "#475569", "#dc2626"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon"];
const MOST_SERIES = COLORS.length * SYMBOLS.length;
const OTHERS = "others";

const colorings = new Map([
  ["point", point => joined([point.label, point.topology], " ")],
  ["run", point => point.run],
  ["group", point => point.group],
  ["topology", point => point.topology ?? "unknown"],
  ...settingNames.map(name => [`setting ${name}`, point => `${name}: ${settingOf(point, name) ?? "not set"}`]),
]);

function defaultColoring() {
  if (runs.length > 1) return "run";
  return points.length <= MOST_SERIES ? "point" : "group";
}

const selection = {
  hidden: new Set(),  // the indices of points
  query: "",
  coloring: defaultColoring(),
  merge: report.merge,
  load: 0,
  metric: null,  // of the trend
};

/** The browser keeps this with the page's place in its history, so that Back returns to what was shown. */
function saveSelection() {
  history.replaceState({...selection, hidden: [...selection.hidden], made: report.made}, "");
}

function restoreSelection() {
  if (history.state?.made !== report.made) return;
  Object.assign(selection, history.state, {hidden: new Set(history.state.hidden)});
}

function searchText(point) {
  const settings = settingNames.map(name => `${name}=${settingOf(point, name) ?? ""}`);
  point.searchText ??= [point.label, point.full_name, point.topology, point.gpu_type, point.backend, point.tags, ...settings]
    .join(" ").toLowerCase();
  return point.searchText;
}

/** Sets `matches`, `selected` and `series` on each point. */
function applySelection() {
  const words = selection.query.toLowerCase().split(/\s+/).filter(Boolean);
  for (const point of points) {
    point.matches = words.every(word => searchText(point).includes(word));
    point.selected = point.matches && !selection.hidden.has(point.index);
  }
  // Colours are dealt over all the points where they suffice, so that a filter does not change them.
  const nameOf = colorings.get(selection.coloring);
  let groups = groupBy(points, nameOf);
  if (groups.size > MOST_SERIES) groups = groupBy(points.filter(point => point.matches), nameOf);
  const others = {name: OTHERS, color: "#94a3b8", symbol: "circle", points: [], rank: MOST_SERIES};
  for (const point of points) point.series = others;
  let rank = 0;
  for (const [name, members] of groups) {
    if (rank === MOST_SERIES - 1 && groups.size > MOST_SERIES) {
      for (const point of members) others.points.push(point);
      continue;
    }
    const symbol = SYMBOLS[Math.floor(rank / COLORS.length)];
    const series = {name, color: COLORS[rank % COLORS.length], symbol, points: members, rank};
    for (const point of members) point.series = series;
    rank += 1;
  }
}

function selected(records) {
  return records.filter(record => record.point.selected);
}

function toggleSeries(series) {
  const shown = series.points.some(point => point.selected);
  for (const point of series.points) {
    if (shown) selection.hidden.add(point.index);
    else selection.hidden.delete(point.index);
  }
}

function showOnly(series) {
  const kept = new Set(series.points);
  selection.hidden = new Set(points.filter(point => !kept.has(point)).map(point => point.index));
}

/** The rows that no other beats on both figures, slowest first. It agrees with srtslurm.pareto. */
function frontierOf(candidates, x, y) {
  const ranked = candidates.toSorted((a, b) => b[x] - a[x] || b[y] - a[y]);
  const frontier = [];
  for (const row of ranked) {
    if (!frontier.length || row[y] > frontier.at(-1)[y]) frontier.push(row);
  }
  return frontier.reverse();
}
