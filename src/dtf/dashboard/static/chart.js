// One chart. Plotly reads markup in any text that it is given, so all text passes through `escaped`.

import { h } from "./dom.js";
import { setting } from "./format.js";

const OPTIONS = { displayModeBar: false, showTips: false, doubleClick: false };
const escaped = (text) => text.slice(0, 120).replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const colourIn = (element, name) => getComputedStyle(element).getPropertyValue(`--${name}`);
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

function traces(curve, name, color, smoothing) {
  const line = (x, y, width) => ({ x, y, mode: x.length === 1 ? "markers" : "lines", line: { color, width, simplify: false }, marker: { color } });
  const hover = { meta: escaped(name ?? ""), hovertemplate: "<b>%{y:.5~g}</b> %{meta}<extra></extra>" };
  const raw = line(curve.steps, curve.values, 1.5);
  if (!smoothing) return [{ ...raw, ...hover }];
  const smooth = line(curve.mean_steps, smoothed(curve.means, 1 - 100 ** -smoothing), 2);
  return [{ ...raw, opacity: 0.25, hoverinfo: "skip" }, { ...smooth, ...hover }];
}

/** What all charts share, with these additions to the axes. */
function frame(element, xaxis, yaxis) {
  const colour = (name) => colourIn(element, name);
  const axis = { gridcolor: colour("rule"), zeroline: false, ticklabelstandoff: 4, exponentformat: "SI", minorloglabels: "complete" };
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 52, r: 14, t: 18, b: 28 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: colour("faint") },
    showlegend: false,
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("rule"), font: { color: colour("text") } },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, automargin: true, fixedrange: true, ...yaxis },
  };
}

/** `curves` and `names` have one for each job. `marks` are steps, which are numbered. `view` is the chart grid's. */
export function draw(element, curves, names, marks, view, onzoom) {
  const colour = (name) => colourIn(element, name);
  const upright = (x, line) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
  const [steps, values] = ["steps", "values"].map((name) => new Set(curves.flatMap((curve) => curve[name])));
  const [only] = values.size === 1 && !view.isLog ? values : []; // Plotly would put a constant between itself and ±1.
  const range = view.end == null ? undefined : [view.start ?? 0, view.end];
  const span = range ? range[1] - range[0] : Math.max(...steps) - Math.min(...steps);
  const xaxis = { range, tickformat: ",d", hoverformat: ",d", dtick: span < 12 ? Math.ceil((span + 1) / 6) : undefined, tickangle: 0, nticks: element.clientWidth / 90, showspikes: false };
  const yaxis = { type: view.isLog ? "log" : "linear", range: only ? [Math.min(0, 2 * only), Math.max(0, 2 * only)] : undefined };
  const layout = {
    ...frame(element, xaxis, yaxis),
    hovermode: "x unified",
    // A finger must be able to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    shapes: [
      ...marks.map((step) => upright(step, { color: colour("faint"), width: 1, dash: "dot" })),
      ...curves.flatMap((curve) => curve.faults.map((step) => upright(step, { color: colour("bad"), width: 1 }))),
    ],
    annotations: marks.map((x, index) => ({ x, yref: "paper", y: 1, yanchor: "bottom", text: String(index + 1), showarrow: false })),
  };
  const data = curves.flatMap((curve, index) => traces(curve, curves.length > 1 ? names[index] : null, colour(`line-${index}`), view.smoothing));
  const isNew = !element.on;
  Plotly.react(element, data, layout, OPTIONS);
  if (!isNew) return;
  element.on("plotly_relayout", (change) => "xaxis.range[0]" in change && onzoom(change["xaxis.range[0]"], change["xaxis.range[1]"]));
  element.on("plotly_doubleclick", () => onzoom(null, null));
}

/** A sweep's metric against one setting. `points` are { x, y, label, isBest, isDone }, and `onclick` is given one. */
export function drawScatter(element, points, onclick) {
  const scale = (values) => (Math.min(...values) > 0 && Math.max(...values) >= 20 * Math.min(...values) ? "log" : "linear");
  const isNumber = points.every((point) => typeof point.x === "number");
  const tried = [...new Set(points.map((point) => point.x))].sort(isNumber ? (a, b) => a - b : undefined);
  const position = (x) => (isNumber ? x : tried.indexOf(x));
  const [x, y] = [points.map((point) => position(point.x)), points.map((point) => point.y)];
  const ticks = (!isNumber || tried.length <= 6) && { tickvals: tried.map(position), ticktext: tried.map((value) => escaped(setting(value).slice(0, 24))) };
  const xaxis = { type: isNumber ? scale(x) : "linear", range: isNumber ? undefined : [-0.5, tried.length - 0.5], exponentformat: "e", minorloglabels: "none", automargin: true, fixedrange: true, ...ticks };
  const marker = {
    size: points.map((point) => (point.isBest ? 13 : 9)),
    symbol: points.map((point) => (point.isDone ? "circle" : "circle-open")),
    color: points.map((point) => colourIn(element, point.isBest ? "line-1" : "line-0")),
    line: { width: points.map((point) => (point.isDone ? 0 : 1.5)) },
  };
  const trace = { x, y, marker, mode: "markers", customdata: points, text: points.map((point) => escaped(point.label)), hovertemplate: "<b>%{y:.5~g}</b> %{text}<extra></extra>" };
  const isNew = !element.on;
  Plotly.react(element, [trace], { ...frame(element, xaxis, { type: scale(y) }), hovermode: "closest", dragmode: false }, OPTIONS);
  if (isNew) element.on("plotly_click", (event) => onclick(event.points[0].customdata));
}
