// The table of runs or jobs, in the list and in Compare, and their settings.

import { badge, field, h, options, table } from "./dom.js";
import { moment, duration, number, setting } from "./format.js";
import { jobLink, loss, progress } from "./overview.js";

const MOST_SETTING_COLUMNS = 4;
const FALLS_FIRST = /^(submitted|steps|duration)$|^metric:.*(acc|auc|f1|bleu|rouge|reward|score|per_second|mfu)/i;
const entry = (values, name) => (Object.hasOwn(values, name) ? values[name] : undefined);
const namesIn = (tables) => [...new Set(tables.flatMap(Object.keys))];

/** A job that has ended with a loss of NaN is not "done", and one that takes no steps is not "running". */
export function stateBadge(job) {
  if (job.has_diverged && ["done", "ended"].includes(job.state)) return badge("diverged");
  return badge(job.stalled_s ? "stalled" : job.state);
}

export function stateCell(job) {
  const times = job.restarts.length;
  return [stateBadge(job), times > 0 && h("div.faint.note", { title: job.restarts.at(-1).cause }, `${times} restart${times > 1 ? "s" : ""}`)];
}

/** Names of settings: those with several values, those that only some jobs have, and those that all have alike. */
export function settingNames(jobs) {
  const tables = jobs.map((job) => job.settings).filter((settings) => Object.keys(settings).length);
  const [varied, partial, same] = [[], [], []];
  // `lr`, `--lr` and `optimizer.lr` are often one setting.
  const stem = (name) => name.replace(/^-+|^optimizer\./, "").replaceAll("-", "_");
  const repeats = (name, other) => stem(name) === stem(other) && tables.every((settings) => [undefined, entry(settings, other)].includes(entry(settings, name)));
  for (const name of namesIn(tables)) {
    const values = tables.map((settings) => entry(settings, name));
    const distinct = new Set(values.filter((value) => value !== undefined)).size;
    const kind = distinct > 1 ? varied : values.includes(undefined) ? partial : same;
    if (kind === same || !kind.some((other) => repeats(name, other))) kind.push(name);
  }
  return { differing: [...varied, ...partial], same };
}

export const settingCell = (settings, name) => h("code", setting(entry(settings, name)));
export const settingList = (settings, names = Object.keys(settings)) =>
  h("dl.card.settings", names.map((name) => h("div", h("dt", name), h("dd", settingCell(settings, name)))));

/** For sorting in the browser, as a server does it. What is not known comes last. */
export function sorted(jobs, { sort, descending }) {
  const [, kind, name] = sort.match(/^(\w*):?(.*)$/s);
  const key = (job) => ({ metric: entry(job.metrics, name), setting: entry(job.settings, name), duration: job.took_s })[kind] ?? job[kind];
  const known = jobs.filter((job) => key(job) != null).sort((a, b) => (descending ? -1 : 1) * ((key(a) > key(b)) - (key(a) < key(b))));
  return [...known, ...jobs.filter((job) => key(job) == null)];
}

/** A table that sorts by any column, and a menu that adds any metric to it. Both keep their state in the address. */
export function runTable(page, defaultSort, onchange) {
  const isLocal = page.me.role === "local";
  const select = h("select", { onchange: () => change({ metric: select.value, ...(select.value ? first(`metric:${select.value}`) : unsorted()) }) });
  const first = (sort) => ({ sort, order: FALLS_FIRST.test(sort) ? "down" : "up" });
  const unsorted = () => (order().sort.startsWith("metric:") ? { sort: null, order: null } : {});
  const order = () => ({ sort: page.query.get("sort") ?? defaultSort, descending: page.query.get("order") !== "up" });
  const change = (changes) => (page.keep(changes), onchange());

  function column(label, sort, cell, isNumber) {
    const [isUsed, { descending }] = [order().sort === sort, order()];
    const onclick = () => change(isUsed ? { sort, order: descending ? "up" : "down" } : first(sort));
    return { label, cell, isNumber, head: h("button.sort", { onclick }, label), sorted: isUsed && (descending ? "descending" : "ascending") };
  }

  /** `mark` gives what stands before a job's name. */
  function draw(jobs, mark, { hasSettings }) {
    const metric = page.query.get("metric") ?? "";
    options(select, ["", ...new Set([...namesIn(jobs.map((job) => job.metrics)), metric].filter(Boolean).sort())].map((name) => [name, name || "Choose…"]), metric);
    const { differing, same } = settingNames(jobs);
    const shown = new Set([...differing, ...same].slice(0, hasSettings ? MOST_SETTING_COLUMNS : 0));
    if (order().sort.startsWith("setting:")) shown.add(order().sort.replace("setting:", ""));
    const value = (job) => (entry(job.metrics, metric) === null ? h("span.bad", "NaN") : number(entry(job.metrics, metric)));
    const columns = [
      column("Name", "name", (job) => h("div.check", mark(job), jobLink(job))),
      !isLocal && column("User", "user", (job) => job.user),
      column("State", "state", stateCell),
      column("Steps", "steps", progress),
      column("Loss", "loss", loss, true),
      metric && column(metric, `metric:${metric}`, value, true),
      ...[...shown].map((name) => column(name, `setting:${name}`, (job) => settingCell(job.settings, name), true)),
      !hasSettings && { label: "Samples/s", isNumber: true, cell: (job) => number(job.throughput) },
      column(isLocal ? "Started" : "Submitted", "submitted", (job) => moment(job.submitted), true),
      column("Took", "duration", (job) => duration(job.took_s), true),
    ];
    return h("div.runs", table(columns, jobs));
  }

  return { menu: field("Sort by a metric", select), order, draw };
}
