// One chart. Plotly reads markup in any text that it is given, so it is given numbers alone.

import { h } from "./dom.js";

let loading = null;

export function loadPlotly() {
  return (loading ??= new Promise((resolve, reject) => {
    const onerror = () => ((loading = null), reject(new Error("The charts could not be loaded.")));
    document.head.append(h("script", { src: "static/plotly.js", onload: resolve, onerror }));
  }));
}

/** A moving mean that does not start from zero. */
function smoothed(values, weight) {
  let [sum, whole] = [0, 0];
  return values.map((value) => (sum = sum * weight + value) / (whole = whole * weight + 1));
}

function traces(curve, color, smoothing) {
  const line = (x, y, width) => ({ x, y, mode: x.length === 1 ? "markers" : "lines", line: { color, width, simplify: false }, marker: { color } });
  const hovertemplate = "%{y:.5~g}<extra></extra>";
  const raw = line(curve.steps, curve.values, 1.5);
  if (!smoothing) return [{ ...raw, hovertemplate }];
  const smooth = line(curve.mean_steps, smoothed(curve.means, smoothing), 2);
  return [{ ...raw, opacity: 0.25, hoverinfo: "skip" }, { ...smooth, hovertemplate }];
}

/** `curves` has one for each job. `marks` are steps, which are numbered. `view` is the chart grid's. */
export function draw(element, curves, marks, view, onzoom) {
  const style = getComputedStyle(element);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const upright = (x, line) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
  const axis = { gridcolor: colour("rule"), zeroline: false, ticklabelstandoff: 4, exponentformat: "SI" };
  const [steps, values] = ["steps", "values"].map((name) => new Set(curves.flatMap((curve) => curve[name])));
  const [only] = values.size === 1 && !view.isLog ? values : []; // Plotly would put a constant between itself and ±1.
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 52, r: 14, t: 18, b: 28 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: style.fontFamily, size: 11, color: colour("faint") },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("rule"), font: { color: colour("text") } },
    // A finger must be able to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, hoverformat: ",d", dtick: Math.max(...steps) - Math.min(...steps) < 6 && view.end == null ? 1 : undefined, showspikes: false, range: view.end == null ? undefined : [view.start ?? 0, view.end] },
    yaxis: { ...axis, type: view.isLog ? "log" : "linear", range: only ? [Math.min(0, 2 * only), Math.max(0, 2 * only)] : undefined, automargin: true, fixedrange: true, minorloglabels: "complete" },
    shapes: [
      ...marks.map((step) => upright(step, { color: colour("faint"), width: 1, dash: "dot" })),
      ...curves.flatMap((curve) => curve.faults.map((step) => upright(step, { color: colour("bad"), width: 1 }))),
    ],
    annotations: marks.map((x, index) => ({ x, yref: "paper", y: 1, yanchor: "bottom", text: String(index + 1), showarrow: false })),
  };
  const data = curves.flatMap((curve, index) => traces(curve, colour(`line-${index}`), view.smoothing));
  const isNew = !element.on;
  Plotly.react(element, data, layout, { displayModeBar: false, showTips: false, doubleClick: false });
  if (!isNew) return;
  element.on("plotly_relayout", (change) => "xaxis.range[0]" in change && onzoom(change["xaxis.range[0]"], change["xaxis.range[1]"]));
  element.on("plotly_doubleclick", () => onzoom(null, null));
}
