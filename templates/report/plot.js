// Draws a figure with Plotly. Its title, context and key are inside it, so that a saved picture stands alone.
//
// A figure is {title, context: [lines], name, simulated, data, xaxis, yaxis, plotHeight, shapes, annotations, labels}.

const FONT = getComputedStyle(document.body).fontFamily;
const MARGIN = {l: 82, r: 18, b: 62};
const INSET = 8;  // of the title
const LEGEND_ROW_PX = 19;
const PICTURE_WIDTH = 1200;
const ruler = document.createElement("canvas").getContext("2d");

/** Plotly reads some markup in its labels. */
function plain(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function lines(...texts) {
  return texts.filter(Boolean).map(plain).join("<br>");
}

function textWidth(text, size) {
  ruler.font = `${size}px ${FONT}`;
  return ruler.measureText(text).width;
}

function wrap(text, size, width) {
  const wrapped = [""];
  for (const word of text.match(/\S{1,40}\s*/g) ?? []) {
    if (wrapped.at(-1) && textWidth(wrapped.at(-1) + word, size) > width) wrapped.push("");
    wrapped[wrapped.length - 1] += word;
  }
  return wrapped;
}

function axisOf(title, values, {fromZero = true} = {}) {
  const [low, high] = extent(values.filter(value => value > 0));
  if (low && high > 30 * low) {
    const pad = 0.06 * Math.log10(high / low);
    const range = [Math.log10(low) - pad, Math.log10(high) + 1.5 * pad];
    const dtick = high > 1e4 * low ? 1 : "D2";
    return {title: {text: `${title} (log scale)`}, type: "log", dtick, minorloglabels: "complete", range};
  }
  const span = Math.max(high - low, 0.1 * high);
  const range = fromZero ? [0, 1.1 * high] : [Math.max(0, low - 0.1 * span), high + 0.14 * span];
  return {title: {text: title}, range: high ? range : [0, 1]};
}

function layoutOf(chart, data, width) {
  const title = wrap(chart.title, 16, width - (chart.simulated ? 170 : 90));
  const context = chart.context.filter(Boolean).flatMap(line => wrap(line, 12, width - 4 * INSET));
  const top = 22 * title.length + 16 * context.length + 32;
  const keyed = data.filter(trace => trace.showlegend !== false);
  const entry = Math.min(width - 60, 8 + Math.max(30, ...keyed.map(trace => textWidth(trace.name, 12))));
  const columns = Math.max(1, Math.floor((width - MARGIN.l - MARGIN.r) / (entry + 46)));
  const keyHeight = keyed.length ? Math.ceil(keyed.length / columns) * LEGEND_ROW_PX + 16 : 0;
  const plot = {width: width - MARGIN.l - MARGIN.r, height: chart.plotHeight};
  const heading = {xref: "paper", yref: "paper", x: 0, y: 1, xshift: INSET - MARGIN.l, xanchor: "left", yanchor: "top", align: "left", showarrow: false};
  const annotations = [
    {...heading, name: "title", text: `<b>${lines(...title)}</b>`, yshift: top - INSET, font: {size: 15, color: "#0f172a"}},
    {...heading, name: "context", text: lines(...context), yshift: top - INSET - 22 * title.length - 2, font: {size: 12, color: "#64748b"}},
    ...(chart.annotations ?? []),
    ...(chart.labels ? placeLabels(chart, plot) : []),
  ];
  if (chart.simulated) {
    annotations.push({
      ...heading, text: "SIMULATED", x: 1, xshift: -50, xanchor: "right", yshift: top - INSET,
      font: {size: 11, color: "#92400e"}, bgcolor: "#fef3c7", borderpad: 3,
    });
  }
  const axis = {gridcolor: "#eef2f7", linecolor: "#cbd5e1", zeroline: false, ticklabelstandoff: 6, tickformat: ",~f"};
  const bottom = MARGIN.b + (chart.tickRoom ?? 0);
  return {
    width, height: top + plot.height + bottom + keyHeight, annotations, shapes: chart.shapes ?? [],
    margin: {...MARGIN, t: top, b: bottom + keyHeight, autoexpand: false},
    font: {family: FONT, size: 12, color: "#475569"},
    xaxis: {...axis, ...structuredClone(chart.xaxis), title: {...chart.xaxis.title, standoff: 10}},
    yaxis: {...axis, ...structuredClone(chart.yaxis), title: {...chart.yaxis.title, standoff: 10}},
    hovermode: "closest",
    hoverlabel: {bgcolor: "#0f172a", bordercolor: "#0f172a", font: {color: "#fff"}, align: "left"},
    showlegend: keyed.length > 0,
    legend: {
      orientation: "h", x: 0, y: -bottom / plot.height, yanchor: "top", entrywidth: entry, traceorder: "normal",
      maxheight: keyHeight + 200,
    },
  };
}

function savePicture(chart) {
  const data = structuredClone(chart.data.filter(trace => trace.visible !== "legendonly"));
  const layout = layoutOf({...chart, plotHeight: Math.max(chart.plotHeight, 440)}, data, PICTURE_WIDTH);
  const words = joined([chart.simulated && "simulated", chart.name], " ").toLowerCase().match(/[\p{L}\p{N}.]+/gu);
  const filename = words.join("-").slice(0, 150);
  return Plotly.downloadImage({data, layout}, {format: "png", filename, width: layout.width, height: layout.height, scale: 2});
}

/** `chart.series` and `chart.rows` hold, for each trace, its series and the row behind each of its markers. */
function draw(box, chart) {
  box.hidden = !chart;
  if (!chart) return;
  const fresh = !box.chart;
  box.chart = chart;
  const save = {name: "save", title: "Save as PNG", icon: Plotly.Icons.camera, click: () => savePicture(box.chart)};
  const config = {displaylogo: false, displayModeBar: true, modeBarButtons: [[save, "resetScale2d"]], showTips: false};
  Plotly.react(box, chart.data, layoutOf(chart, chart.data, box.clientWidth), config);
  if (!fresh) return;
  // The browser counts the clicks. Plotly times them, and misses a second one that had to wait for the redraw.
  const onKey = ({curveNumber, event}) => {
    const series = box.chart.series?.[curveNumber];
    if (series) {
      if (event.detail > 1) showOnly(series);
      else toggleSeries(series);
      setTimeout(update);  // Plotly is still using the legend that an update replaces
    }
    return !box.chart.series;
  };
  box.on("plotly_legendclick", onKey);
  box.on("plotly_legenddoubleclick", onKey);
  box.on("plotly_click", ({points: [{curveNumber, pointNumber}]}) => {
    const row = box.chart.rows?.[curveNumber]?.[pointNumber];
    if (row) showDetails(row);
  });
}

const LABEL_OFFSETS = [[9, 12], [11, 0], [-9, -12], [9, -12], [-11, 0], [-9, 12], [9, 25], [-9, -25]];

/** Puts each of `chart.labels`, in order, in the first free place around its marker. The rest show on hovering. */
function placeLabels(chart, plot) {
  const scaled = (axis, value) => axis.type === "log" ? Math.log10(value) : value;
  const share = (axis, value) => (scaled(axis, value) - axis.range[0]) / (axis.range[1] - axis.range[0]);
  const pixels = ({x, y}) => [plot.width * share(chart.xaxis, x), plot.height * share(chart.yaxis, y)];
  const taken = chart.markers.map(pixels).map(([x, y]) => ({left: x - 5, right: x + 5, bottom: y - 5, top: y + 5}));
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.bottom < b.top && b.bottom < a.top;
  const annotations = [];
  for (const label of chart.labels) {
    const [x, y] = pixels(label);
    const width = textWidth(label.text, 11) + 4;
    for (const [dx, dy] of LABEL_OFFSETS) {
      const left = dx > 0 ? x + dx : x + dx - width;
      const box = {left, right: left + width, bottom: y + dy - 8, top: y + dy + 8};
      const inside = box.left > 0 && box.right < plot.width && box.bottom > 0 && box.top < plot.height + 10;
      if (!inside || taken.some(other => overlap(box, other))) continue;
      taken.push(box);
      annotations.push({
        name: "label", text: plain(label.text), x: scaled(chart.xaxis, label.x), y: scaled(chart.yaxis, label.y),
        xshift: dx, yshift: dy, xanchor: dx > 0 ? "left" : "right", showarrow: false, borderpad: 0,
        bgcolor: "#ffffffcc", font: {size: 11, color: label.color},
      });
      break;
    }
  }
  return annotations;
}
