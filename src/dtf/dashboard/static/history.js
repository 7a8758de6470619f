// All jobs, or all runs and sweeps of a folder: to search, to sort, and to choose some to compare.

import { get, poll } from "./api.js";
import { MOST_COMPARED } from "./compare.js";
import { command, empty, h, show, title } from "./dom.js";
import { howToSubmit } from "./overview.js";
import { runTable } from "./runs.js";
import { sweepTable } from "./sweep.js";

const PAGE = 50;
// It outlives the page, so that coming back finds the same jobs ticked.
const chosen = new Set();
let owner = null;

export function history(page) {
  const isLocal = page.me.role === "local";
  const [body, actions, runs] = [h("div"), h("div.buttons"), runTable(page, "submitted", () => change({}))];
  const query = () => ({ search: page.query.get("search") ?? "", offset: page.number("offset") ?? 0, ...runs.order() });
  let [jobs, sweeps] = [null, null];
  if (owner !== page.me) chosen.clear();
  owner = page.me;

  function change(changes) {
    page.keep({ offset: null, ...changes });
    refresh();
  }

  function tick(job) {
    const checked = chosen.has(job.id);
    const onchange = () => (chosen.delete(job.id) || chosen.add(job.id), draw());
    const disabled = !checked && chosen.size >= MOST_COMPARED;
    return h("input", { type: "checkbox", checked, disabled, onchange, "aria-label": `Compare ${job.name}` });
  }

  function nothing() {
    if (query().search) return empty("Nothing matches", "Try fewer words.");
    if (!isLocal) return empty("No job yet", ...howToSubmit());
    return empty("No run in this folder yet", "Start one, and it appears here:", command("dtf launch -m dtf.examples.gpt"));
  }

  function draw() {
    const { search, offset } = query();
    const turn = (label, by, disabled) => h("button", { disabled, onclick: () => change({ offset: Math.max(0, offset + by) || null }) }, label);
    const pager = h("div.buttons.pager", turn("Previous", -PAGE, !offset), turn("Next", PAGE, jobs.length <= PAGE));
    const matching = sweeps.filter(({ name }) => !offset && search.toLowerCase().split(" ").every((word) => name.toLowerCase().includes(word)));
    show(
      body,
      h("div", matching.length > 0 && sweepTable(matching)),
      jobs.length ? runs.draw(jobs.slice(0, PAGE), tick, { hasSettings: true }) : nothing(),
      (offset > 0 || jobs.length > PAGE) && pager,
    );
    show(
      actions,
      chosen.size ? h("button.quiet", { onclick: () => (chosen.clear(), draw()) }, "Clear") : h("span.faint", "Tick two or more"),
      h("button.primary", { disabled: chosen.size < 2, onclick: () => (location.hash = `#/compare/${[...chosen]}`) }, "Compare"),
    );
    runs.menu.hidden = !jobs.length;
  }

  const refresh = poll(page, 3, async () => {
    [jobs, sweeps] = await Promise.all([get("/jobs", { ...query(), limit: PAGE + 1 }, 60_000), isLocal ? get("/sweeps", {}, 60_000) : []]);
    draw();
  });
  const oninput = (event) => change({ search: event.target.value });
  const search = h("input", { type: "search", value: query().search, maxlength: 200, placeholder: "Search", "aria-label": "Search", oninput });
  return h("div", h("h1", title(isLocal ? "Runs" : "History")), h("div.bar.filters", search, runs.menu, actions), body);
}
