const axis = {gridcolor: "#eef2f7", linecolor: "#cbd5e1", zeroline: false, ticklabelstandoff: 6, automargin: true, tickformat: ",~f", title: {standoff: 10, font: {size: 12.5}}};
const template = {
  data: {scatter: [{hoverinfo: "text"}]},
  layout: {
    font: {family: getComputedStyle(document.body).fontFamily, size: 12, color: "#475569"},
    margin: {l: 10, r: 14, t: 38, b: 10}, xaxis: axis, yaxis: axis, hovermode: "closest",
    hoverlabel: {bgcolor: "#0f172a", bordercolor: "#0f172a", font: {color: "#fff"}, align: "left"},
    legend: {orientation: "h", x: 0, y: 1.07, yanchor: "bottom", tracegroupgap: 0, traceorder: "normal"},
  },
};
// Drawn inside the chart, so that it survives being pasted elsewhere.
const watermark = {
  text: "SIMULATED", xref: "paper", yref: "paper", x: 1, y: 1, yshift: 16, xanchor: "right", yanchor: "bottom", showarrow: false,
  font: {size: 11, color: "#92400e"}, bgcolor: "#fef3c7", borderpad: 3, opacity: 0.9,
};

function draw() {
  for (const chart of document.querySelectorAll(".chart:not(.js-plotly-plot)")) {
    if (chart.closest("[hidden]")) continue;
    const {data, layout} = JSON.parse(chart.firstElementChild.textContent);
    layout.annotations = [...(layout.annotations || []), ...("simulated" in chart.dataset ? [watermark] : [])];
    chart.replaceChildren();
    Plotly.newPlot(chart, data, {...layout, template}, {
      responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]], toImageButtonOptions: {scale: 2},
    });
  }
}
draw();

document.getElementById("load")?.addEventListener("change", ({target}) => {
  document.querySelectorAll(".load").forEach((load, index) => { load.hidden = index !== target.selectedIndex; });
  draw();
});

const natural = new Intl.Collator("en", {numeric: true});
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1, body = heading.closest("table").tBodies[0];
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const value = row => { const cell = row.cells[heading.cellIndex]; return cell.dataset.value ?? cell.textContent; };
    const order = (a, b) => isNaN(a - b) ? natural.compare(a, b) : a - b;
    const rows = [...body.rows].map(row => [value(row), row]);
    rows.sort(([a], [b]) => (a === "") - (b === "") || sign * order(a, b));
    body.append(...rows.map(([, row]) => row));
  });
}
