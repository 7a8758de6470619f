// A sweep: its trials, best first, and its metric against each setting.

import { get, poll } from "./api.js";
import { drawScatter, loadPlotly } from "./chart.js";
import { chartGrid } from "./charts.js";
import { MOST_COMPARED } from "./compare.js";
import { badge, empty, h, meter, section, show, table, title } from "./dom.js";
import { count, duration, number, setting } from "./format.js";
import { settingCell, stateCell } from "./runs.js";

const goal = (sweep) => `${sweep.mode === "min" ? "Lowest" : "Highest"} ${sweep.metric}`;
const best = ({ trials: [first] }) => (first?.value != null && first.state !== "failed" ? first : null);
const inWords = (params) => Object.entries(params).map(([name, value]) => `${name}=${setting(value)}`).join("  ");
const stateOf = (sweep) => ["running", "waiting", "done", "paused", "failed"].find((state) => sweep.trials.some((trial) => trial.state === state)) ?? "waiting";

function tally({ trials }) {
  const states = Object.entries(Object.groupBy(trials, (trial) => trial.state));
  const left = trials.filter((trial) => ["running", "waiting"].includes(trial.state)).length;
  return [states.map(([state, alike]) => `${alike.length} ${state}`).join(", "), left > 0 && meter(1 - left / trials.length, "Trials that have ended")];
}

export function sweepTable(sweeps) {
  const columns = [
    { label: "Sweep", cell: (sweep) => h("a.name", { href: `#/sweep/${sweep.id}` }, sweep.name) },
    { label: "State", cell: (sweep) => badge(stateOf(sweep)) },
    { label: "Trials", cell: tally },
    { label: "Best", cell: (sweep) => best(sweep) && [number(best(sweep).value), h("span.faint", ` ${sweep.metric}`)] },
    { label: "Best settings", cell: (sweep) => best(sweep) && h("code", inWords(best(sweep).params)) },
  ];
  return h("div.sweeps", table(columns, sweeps));
}

function trialTable(sweep, trials, names) {
  const link = ({ directory, run }) => (run ? h("a.name", { href: `#/job/${run.id}` }, directory) : h("span.name", directory));
  // A sweep that was killed still lists its trials as running.
  const state = ({ state, run, reason }) => [run && ["running", run.state].includes(state) ? stateCell(run) : badge(state), reason && h("div.faint.note", reason)];
  const columns = [
    { label: "Trial", cell: link },
    { label: sweep.metric, isNumber: true, cell: (trial) => number(trial.value) },
    { label: "At step", isNumber: true, cell: (trial) => count(trial.step) },
    ...names.map((name) => ({ label: name, isNumber: true, cell: (trial) => settingCell(trial.params, name) })),
    { label: "State", cell: state },
    { label: "Took", isNumber: true, cell: (trial) => duration(trial.run?.took_s) },
  ];
  return trials.length ? table(columns, trials) : empty("No trial yet");
}

export function sweep(page) {
  const [top, list, grid, plots] = [h("div"), h("div"), h("div.charts.even"), new Map()];
  const charts = chartGrid(page);
  const key = (kind, label) => h("span", h(`span.key.${kind}`), label);
  const legend = h("div.legend", key("best", "Best"), key("finished", "Finished"), key("unfinished", "Paused or running: the value is from an earlier step"));
  const [scatters, curves] = [section("", legend, grid), section("Curves of the best trials", charts.element)];
  let drawn = null;

  function plotOf(name, metric) {
    if (!plots.has(name)) {
      plots.set(name, h("div.plot", { role: "img", "aria-label": `${metric} by ${name}` }));
      grid.append(h("figure.card", h("figcaption", h("span.name", name)), plots.get(name)));
    }
    return plots.get(name);
  }

  const refresh = poll(page, 2, async () => {
    const sweep = await get(`/sweeps/${page.words[0] || "none"}`, {}, 60_000);
    if (page.signal.aborted) return;
    const trials = sweep.trials.map((trial, index) => ({ ...trial, run: sweep.runs[index] }));
    const [names, first] = [[...new Set(trials.flatMap((trial) => Object.keys(trial.params)))], best(sweep)];
    const tile = (label, value) => h("div.card", h("dt", label), h("dd", value));
    show(
      top,
      h("div.bar", h("div", h("h1", h("span", title(sweep.name)), badge(stateOf(sweep))), h("code.faint", sweep.command))),
      h("dl.figures.wide", tile(goal(sweep), number(first?.value) ?? "–"), first && tile("Best settings", inWords(first.params)), tile("Trials", tally(sweep))),
    );
    show(list, trialTable(sweep, trials, names));
    show(scatters.firstChild, `${sweep.metric} against each setting`);
    const scored = trials.filter((trial) => trial.value != null && trial.state !== "failed");
    const runs = trials.filter((trial) => trial.run).slice(0, MOST_COMPARED).map((trial) => ({ ...trial.run, name: trial.directory }));
    [scatters.hidden, curves.hidden] = [!scored.length, !runs.length];
    charts.follow(runs, sweep.metric);
    const points = (name) => scored.map((trial, place) => ({ x: trial.params[name], y: trial.value, label: `${trial.directory}: ${inWords(trial.params)}`, isBest: !place, isDone: trial.state === "done", id: trial.run?.id }));
    const state = JSON.stringify(names.map(points));
    if (state === drawn || !scored.length || !(await loadPlotly().then(() => true, () => false)) || page.signal.aborted) return;
    for (const name of names) drawScatter(plotOf(name, sweep.metric), points(name), ({ id }) => id && (location.hash = `#/job/${id}`));
    drawn = state;
  });
  for (const kind of ["theme", "resize"]) addEventListener(kind, () => ((drawn = null), refresh()), { signal: page.signal });
  page.signal.addEventListener("abort", () => plots.forEach((plot) => Plotly.purge(plot)));
  scatters.hidden = curves.hidden = true;
  return h("div", top, scatters, section("Trials, best first", list), curves);
}
