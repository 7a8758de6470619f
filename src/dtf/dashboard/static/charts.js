// A chart for each metric of one job or several, with the controls that they share. Only those in sight are fetched.

import { Refused, get, poll } from "./api.js";
import { draw, loadPlotly } from "./chart.js";
import { empty, field, h, options, show } from "./dom.js";
import { count, number, size } from "./format.js";

const MOST_CHARTS = 12;
const MOST_MARKS = 20;
/** dtf's own, which follow the script's. */
const OWN = ["samples_per_second", "tokens_per_second", "mfu", "seconds", "gpu_utilization", "memory_bytes", "wait_seconds", "bytes_sent"];
const isSeldomWanted = (name) => /^(epoch|samples|tokens|flops)$|^(islands|across_ranks)\//.test(name);

export const colourKey = (index) => h("span.key", { style: `background: var(--line-${index})` });
/** The jobs' names, with the id where two are alike. */
export const labels = (jobs) => jobs.map((job) => (jobs.some((other) => other !== job && other.name === job.name) ? `${job.name} (${job.id})` : job.name));

/** For a request about one of several runs, which may have been renamed. */
export function nullIfRefused(error) {
  if (error instanceof Refused) return null;
  throw error;
}

function viewIn({ query, number }) {
  const [start, end] = ["from", "to"].map((name) => number(name) && Math.round(number(name)));
  const smoothing = Math.min(1, number("smoothing") ?? 0);
  return { start, end, isLog: query.get("scale") === "log", smoothing, run: query.get("run") ?? "", filter: (query.get("metrics") ?? "").toLowerCase() };
}

/** Call `follow` with the jobs as they are now, and any metric that should come first. `heard` is given the server's answers. */
export function chartGrid(page, heard = () => {}) {
  let view = viewIn(page);
  const [marks, grid, notes, charts] = [h("div"), h("div.charts"), h("div"), new Map()];
  let [jobs, leading, answers, runNames, asked] = [null, [], null, null, null];
  const place = (name) => (leading.includes(name) ? leading.indexOf(name) - 100 : OWN.indexOf(name));

  function follow(now, metric) {
    [jobs, leading] = [now, [...new Set([metric, ...now.map((job) => job.loss_name), "loss"])].filter(Boolean)];
    refresh();
  }

  const watcher = new IntersectionObserver((entries) => {
    for (const entry of entries) entry.target.chart.isSeen = entry.isIntersecting;
    refresh();
  }, { rootMargin: "100px" });

  function makeChart(name) {
    const [plot, last, legend] = [h("div.plot", { role: "img", "aria-label": `${name} by step` }), h("span.faint"), h("div.legend")];
    const figure = h("figure.card", h("figcaption", h("span.name", name), last), plot, legend);
    watcher.observe(figure);
    return (figure.chart = { figure, plot, last, legend, isSeen: false });
  }

  function dropChart(name) {
    const { figure, plot } = charts.get(name);
    watcher.unobserve(figure);
    window.Plotly?.purge(plot);
    figure.remove();
    charts.delete(name);
  }

  /** Which charts there are, and the words around them. */
  function arrange() {
    const all = [...new Set(answers.flatMap((answer) => answer.names))].sort((a, b) => place(a) - place(b));
    const matches = (name) => (view.filter ? name.toLowerCase().includes(view.filter) : !isSeldomWanted(name) || leading.includes(name));
    const names = all.filter(matches).slice(0, MOST_CHARTS);
    for (const name of charts.keys()) if (!names.includes(name)) dropChart(name);
    names.forEach((name, index) => {
      if (!charts.has(name)) charts.set(name, makeChart(name));
      if (grid.children[index] !== charts.get(name).figure) grid.insertBefore(charts.get(name).figure, grid.children[index]);
    });
    const rest = [...new Set(all.filter((name) => !names.includes(name)).map((name) => name.replace(/^(\w+\/).+/, "$1")))];
    const event = ([step, text]) => h("li", h("span.faint", `Step ${count(step)}: `), text);
    show(marks, events().length > 0 && h("ol.events", { "aria-label": "Restarts and joins" }, events().map(event)));
    show(
      notes,
      !all.length && empty(jobs.every((job) => job.ended) ? "No metrics were recorded" : "No curves yet", "Curves come from the steps of a dtf.Run, or from a dtf.History."),
      all.length > 0 && !names.length && view.filter && empty("No metric has that in its name"),
      rest.length > 0 && h("p.faint", `Type a name under Metrics to see: ${rest.slice(0, 12).join(", ")}`, rest.length > 12 && `, or ${rest.length - 12} more`),
    );
    controls.hidden = !all.length;
    runs.parentNode.hidden = jobs.length > 1 || answers[0].runs.length < 2;
    options(runs, answers[0].runs.map((run) => [run, run]), answers[0].run);
  }

  const events = () => (jobs.length === 1 ? answers[0].events.slice(-MOST_MARKS) : []);

  async function paint() {
    for (const [name, chart] of [...charts]) {
      const curves = answers.map((answer) => new Map(Object.entries(answer.curves)).get(name));
      if (!curves.every(Boolean) || !chart.plot.isConnected) continue;
      const fault = curves.some((curve) => curve.faults.length) && "red: NaN or infinite";
      show(chart.last, [fault, curves.length === 1 && !fault && (/bytes/.test(name) ? size : number)(curves[0].values.at(-1))].filter(Boolean).join(" · "));
      show(chart.legend, curves.length > 1 && runNames.map((run, index) => curves[index].steps.length > 0 && h("span", colourKey(index), run)));
      draw(chart.plot, curves, runNames, events().map(([step]) => step), view, zoom);
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))); // Each is seen once it is drawn.
    }
  }

  let isPainted = false;
  const refresh = poll(page, 1, async () => {
    if (!jobs?.length) return;
    const name = answers ? [...charts.keys()].filter((metric) => charts.get(metric).isSeen) : leading;
    const query = { name, run: view.run, start: view.start, end: view.end };
    const state = JSON.stringify([query, jobs.map((job) => [job.id, job.steps, job.loss, job.state])]);
    const plotly = loadPlotly().then(() => true, () => false);
    if (state !== asked) {
      const [names, got] = [labels(jobs), await Promise.all(jobs.map((job) => get(`/jobs/${job.id}/curves`, query, 60_000).catch(nullIfRefused)))];
      if (got.includes(null)) return; // The page will soon follow the jobs that are left.
      [answers, runNames, asked, isPainted] = [got, names, state, false];
    }
    if (isPainted || page.signal.aborted) return;
    arrange();
    heard(answers);
    if ((isPainted = await plotly)) await paint();
  });

  function change(changes) {
    page.keep(changes);
    [view, isPainted] = [viewIn(page), false];
    [from.value, to.value, reset.disabled] = [view.start ?? "", view.end ?? "", view.start == null && view.end == null];
    refresh();
  }

  function zoom(first, last) {
    if (last != null && first > last) [first, last] = [last, first];
    const [start, end] = [first, last].map((step) => (step == null ? null : Math.min(1e14, Math.max(0, Math.round(step)))));
    change({ from: start, to: end });
  }

  const typed = () => zoom(...[from, to].map((input) => (input.value === "" ? null : input.valueAsNumber)));
  const stepInput = (placeholder, value) => h("input.step", { type: "number", min: 0, placeholder, value, onchange: typed });
  const [from, to] = [stepInput("first", view.start), stepInput("last", view.end)];
  const reset = h("button", { disabled: view.start == null && view.end == null, onclick: () => zoom(null, null) }, "Reset zoom");
  const runs = h("select", { onchange: () => change({ run: runs.value }) });
  const smooth = ({ target }) => change({ smoothing: target.valueAsNumber || null });
  const controls = h(
    "div.controls",
    { hidden: true },
    field("Run (the figures above are the last one's)", runs),
    field("Metrics", h("input", { type: "search", placeholder: "all", value: page.query.get("metrics"), oninput: ({ target }) => change({ metrics: target.value }) })),
    field("Smoothing", h("input", { type: "range", min: 0, max: 1, step: 0.05, value: view.smoothing, oninput: smooth })),
    h("label.check", h("input", { type: "checkbox", checked: view.isLog, onchange: ({ target }) => change({ scale: target.checked ? "log" : null }) }), "Log scale"),
    h("div.zoom", { title: "Or drag across a chart" }, field("From step", from), field("To step", to), reset),
  );
  for (const kind of ["theme", "resize"]) addEventListener(kind, () => change({}), { signal: page.signal });
  page.signal.addEventListener("abort", () => [...charts.keys()].forEach(dropChart));
  return { element: h("div", controls, marks, grid, notes), follow };
}
