// Sortable tables, which show their rows a page at a time.
//
// A column is {title, value(record), and optionally text(record), cell(record), number, prose}.

const PAGE_ROWS = 200;
const natural = new Intl.Collator("en", {numeric: true});

function compareValues(a, b) {
  return isNaN(a - b) ? natural.compare(a, b) : a - b;
}

function sortedRecords(records, column, sign) {
  const keyed = records.map(record => [column.value(record), record]);
  keyed.sort(([a], [b]) => (a == null) - (b == null) || sign * compareValues(a, b));
  return keyed.map(([, record]) => record);
}

function cellOf(column, record) {
  const value = column.value(record);
  const className = joined([column.number && "number", column.prose && "prose", value == null && "none"], " ");
  if (column.cell) return element("td", {className}, column.cell(record));
  const text = column.text ? column.text(record) : String(value ?? "-");
  return element("td", {className}, text);
}

/** A column that is empty for every record is left out. The box remembers how it was sorted. */
function drawTable(box, allColumns, records, {footer = null, onClick = null} = {}) {
  const columns = allColumns.filter(column => records.some(record => column.value(record) != null));
  const state = box.state ??= {title: null, sign: 1, shown: PAGE_ROWS};
  const again = () => drawTable(box, allColumns, records, {footer, onClick});
  const sortedBy = columns.find(column => column.title === state.title);
  const ordered = sortedBy ? sortedRecords(records, sortedBy, state.sign) : records;
  const headings = columns.map(column => {
    const button = element("button", {type: "button"}, ...breakable(column.title));
    button.onclick = () => {
      state.sign = column === sortedBy ? -state.sign : 1;
      state.title = column.title;
      again();
      box.querySelector("th[aria-sort] button").focus();
    };
    const heading = element("th", {className: column.number ? "number" : ""}, column.swatch?.(), button);
    if (column === sortedBy) heading.ariaSort = state.sign > 0 ? "ascending" : "descending";
    return heading;
  });
  const body = ordered.slice(0, state.shown).map(record => {
    const line = element("tr", {}, ...columns.map(column => cellOf(column, record)));
    if (onClick) {
      Object.assign(line, {className: "clickable", tabIndex: 0, onclick: () => onClick(record)});
      line.onkeyup = event => event.key === "Enter" && onClick(record);
    }
    return line;
  });
  const totals = footer && element("tfoot", {}, element("tr", {}, ...columns.map(column =>
    element("td", {className: column.number ? "number" : ""}, footer(column)))));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...body), totals);
  box.replaceChildren(records.length ? table : element("p", {className: "empty"}, "Nothing among the selected points."));
  if (ordered.length > state.shown) {
    const more = element("button", {type: "button", className: "more"}, `Show more (${count(state.shown)} of ${count(ordered.length)} shown)`);
    more.onclick = () => {
      state.shown += 5 * PAGE_ROWS;
      again();
    };
    box.append(more);
  }
}

/** Lets a long name wrap after its dots and underscores. */
function breakable(text) {
  return text.split(/(?<=[._])/).flatMap(part => [part, element("wbr")]);
}

function pointColumns(pointOf = record => record.point) {
  const cell = record => {
    const point = pointOf(record);
    const swatch = element("i", {className: "key"});
    swatch.style.background = point.series.color;
    return element("span", {title: point.full_name}, swatch, point.label);
  };
  return [
    {title: "Point", value: record => pointOf(record).label, cell},
    {title: "Topology", value: record => pointOf(record).topology},
  ];
}

function numberColumn(title, key, format = figure) {
  return {title, number: true, value: record => record[key], text: record => format(record[key])};
}

function textColumn(title, key, more = {}) {
  return {title, value: record => record[key], ...more};
}

function pill(text, tone) {
  return element("span", {className: `status ${tone}`}, text);
}

function definitions(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "");
  return element("dl", {}, ...known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, String(value))]));
}
