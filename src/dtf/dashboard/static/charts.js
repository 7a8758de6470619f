// A chart for each metric of one job or several, with the controls that they share. Only those in sight are fetched.

import { get, poll } from "./api.js";
import { draw, loadPlotly } from "./chart.js";
import { empty, field, h, options, show } from "./dom.js";
import { count, number, size } from "./format.js";

const MOST_CHARTS = 12;
const MOST_MARKS = 20;
/** dtf's own, which follow the script's. */
const OWN = ["samples_per_second", "tokens_per_second", "mfu", "seconds", "gpu_utilization", "memory_bytes", "wait_seconds", "bytes_sent"];
const isSeldomWanted = (name) => /^(epoch|samples|tokens|flops)$|^(islands|across_ranks)\//.test(name);
const place = (name) => (name === "loss" ? -2 : OWN.indexOf(name));

/** Call `follow` with the jobs as they are now. `heard` is given the server's answers. */
export function chartGrid(page, heard = () => {}) {
  const view = { start: null, end: null, isLog: false, smoothing: 0, run: "", filter: "" };
  const [marks, grid, notes, charts] = [h("div"), h("div.charts"), h("div"), new Map()];
  let [jobs, answers, asked] = [null, null, null];

  const watcher = new IntersectionObserver((entries) => {
    for (const entry of entries) entry.target.chart.isSeen = entry.isIntersecting;
    refresh();
  }, { rootMargin: "100px" });

  function makeChart(name) {
    const [plot, last] = [h("div.plot", { role: "img", "aria-label": `${name} by step` }), h("span.faint")];
    const figure = h("figure.card", h("figcaption", h("span.name", name), last), plot);
    watcher.observe(figure);
    return (figure.chart = { figure, plot, last, isSeen: false });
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
    const matches = (name) => (view.filter ? name.toLowerCase().includes(view.filter) : !isSeldomWanted(name));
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
      draw(chart.plot, curves, events().map(([step]) => step), view, zoom);
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))); // Each is seen once it is drawn.
    }
  }

  let isPainted = false;
  const refresh = poll(page, 1, async () => {
    if (!jobs?.length) return;
    const name = answers ? [...charts.keys()].filter((metric) => charts.get(metric).isSeen) : ["loss"];
    const query = { name, run: view.run, start: view.start, end: view.end };
    const state = JSON.stringify([query, jobs.map((job) => [job.steps, job.loss, job.state])]);
    const plotly = loadPlotly().then(() => true, () => false);
    if (state !== asked) {
      answers = await Promise.all(jobs.map((job) => get(`/jobs/${job.id}/curves`, query, 60_000)));
      [asked, isPainted] = [state, false];
    }
    if (isPainted || page.signal.aborted) return;
    arrange();
    heard(answers);
    if ((isPainted = await plotly)) await paint();
  });

  function change(changes) {
    Object.assign(view, changes);
    isPainted = false;
    reset.disabled = view.start == null && view.end == null;
    refresh();
  }

  function zoom(first, last) {
    if (last != null && first > last) [first, last] = [last, first];
    const [start, end] = [first, last].map((step) => (step == null ? null : Math.min(2 ** 53, Math.max(0, Math.round(step)))));
    [from.value, to.value] = [start ?? "", end ?? ""];
    change({ start, end });
  }

  const typed = () => zoom(...[from, to].map((input) => (input.value === "" ? null : input.valueAsNumber)));
  const [from, to] = ["first", "last"].map((placeholder) => h("input.step", { type: "number", min: 0, placeholder, onchange: typed }));
  const reset = h("button", { disabled: true, onclick: () => zoom(null, null) }, "Reset zoom");
  const runs = h("select", { onchange: () => change({ run: runs.value }) });
  const smooth = ({ target }) => change({ smoothing: 1 - 100 ** -target.valueAsNumber });
  const controls = h(
    "div.controls",
    { hidden: true },
    field("Run (the figures above are the last one's)", runs),
    field("Metrics", h("input", { type: "search", placeholder: "all", oninput: ({ target }) => change({ filter: target.value.toLowerCase() }) })),
    field("Smoothing", h("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0, oninput: smooth })),
    h("label.check", h("input", { type: "checkbox", onchange: ({ target }) => change({ isLog: target.checked }) }), "Log scale"),
    h("div.zoom", { title: "Or drag across a chart" }, field("From step", from), field("To step", to), reset),
  );
  for (const kind of ["theme", "resize"]) addEventListener(kind, () => change({}), { signal: page.signal });
  page.signal.addEventListener("abort", () => [...charts.keys()].forEach(dropChart));
  return { element: h("div", controls, marks, grid, notes), follow: (now) => ((jobs = now), refresh()) };
}
