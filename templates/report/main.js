// Wires the controls to the selection, and redraws the page whenever that changes.

function update() {
  applySelection();
  saveSelection();
  const shown = points.filter(point => point.selected).length;
  byId("query").value = selection.query;
  byId("coloring").value = selection.coloring;
  byId("merge").checked = selection.merge;
  byId("selected").textContent = `${count(shown)} of ${counted(points.length, "point")}`;
  byId("reset").disabled = shown === points.length;
  drawSummary();
  report.tuning.forEach(drawTuning);
  report.workloads.forEach(drawWorkload);
  if (report.trend) drawTrend();
  if (byId("failures")) drawFailures();
  if (advice.length) drawAdvice();
  if (loads.length) drawLoad();
  drawMeasurements();
  drawSettings();
  if (costs.length) drawCosts();
  drawProvenance();
}

function change(fields) {
  Object.assign(selection, fields);
  update();
}

let pendingUpdate = null;

function updateSoon() {
  clearTimeout(pendingUpdate);
  pendingUpdate = setTimeout(update, 150);
}

byId("coloring").append(...[...colorings.keys()].map(name => element("option", {value: name}, name.replace(/^setting /, ""))));
byId("coloring").onchange = ({target}) => change({coloring: target.value});
byId("merge").onchange = ({target}) => change({merge: target.checked});
byId("merge").parentElement.hidden = runs.length < 2;
byId("reset").onclick = () => change({hidden: new Set(), query: ""});
byId("query").oninput = ({target}) => {
  selection.query = target.value;
  updateSoon();
};
byId("load")?.addEventListener("change", ({target}) => change({load: Number(target.value)}));
byId("trend-metric")?.addEventListener("change", ({target}) => change({metric: target.value}));
byId("details").onclick = ({target}) => target === byId("details") && target.close();
addEventListener("hashchange", saveSelection);
addEventListener("resize", updateSoon);

restoreSelection();
update();
