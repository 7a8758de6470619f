// All jobs, or all runs of a folder: to search, to sort, and to choose some to compare.

import { get, poll } from "./api.js";
import { MOST_COMPARED } from "./compare.js";
import { badge, command, empty, h, show, table, title } from "./dom.js";
import { moment, since } from "./format.js";
import { howToSubmit, jobLink, loss, progress } from "./overview.js";

const PAGE = 50;
// These outlive the page, so that coming back finds it as it was.
const query = { search: "", sort: "submitted", descending: true, offset: 0 };
const chosen = new Set();
let owner = null;

export function history(page) {
  const isLocal = page.me.role === "local";
  const [body, actions] = [h("div"), h("div.buttons")];
  let jobs = null;
  if (owner !== page.me) chosen.clear(), Object.assign(query, { search: "", offset: 0 });
  owner = page.me;

  function change(changes) {
    Object.assign(query, { offset: 0 }, changes);
    refresh();
  }

  function sortable(label, sort, cell, isNumber) {
    const isUsed = query.sort === sort;
    const onclick = () => change({ sort, descending: isUsed ? !query.descending : ["submitted", "steps", "duration"].includes(sort) });
    return { label, cell, isNumber, head: h("button.sort", { onclick }, label), sorted: isUsed && (query.descending ? "descending" : "ascending") };
  }

  function name(job) {
    const checked = chosen.has(job.id);
    const onchange = () => (chosen.delete(job.id) || chosen.add(job.id), draw());
    const disabled = !checked && chosen.size >= MOST_COMPARED;
    return h("div.check", h("input", { type: "checkbox", checked, disabled, onchange, "aria-label": `Compare ${job.name}` }), jobLink(job));
  }

  function nothing() {
    if (query.search) return empty("Nothing matches", "Try fewer words.");
    if (!isLocal) return empty("No job yet", ...howToSubmit());
    return empty("No run in this folder yet", "Start one, and it appears here:", command("dtf launch -m dtf.examples.gpt"));
  }

  function draw() {
    const columns = [
      sortable("Name", "name", name),
      !isLocal && sortable("User", "user", (job) => job.user),
      sortable("State", "state", (job) => badge(job.state)),
      sortable("Steps", "steps", progress),
      sortable("Loss", "loss", loss, true),
      sortable(isLocal ? "Started" : "Submitted", "submitted", (job) => moment(job.submitted), true),
      sortable("Took", "duration", (job) => since(job.started, job.ended), true),
    ];
    const turn = (label, by, disabled) => h("button", { disabled, onclick: () => change({ offset: query.offset + by }) }, label);
    const pager = h("div.buttons.pager", turn("Previous", -PAGE, !query.offset), turn("Next", PAGE, jobs.length <= PAGE));
    show(body, jobs.length ? table(columns, jobs.slice(0, PAGE)) : nothing(), (query.offset > 0 || jobs.length > PAGE) && pager);
    show(
      actions,
      chosen.size ? h("button.quiet", { onclick: () => (chosen.clear(), draw()) }, "Clear") : h("span.faint", "Tick two or more"),
      h("button.primary", { disabled: chosen.size < 2, onclick: () => (location.hash = `#/compare/${[...chosen]}`) }, "Compare"),
    );
  }

  const refresh = poll(page, 3, async () => {
    jobs = await get("/jobs", { ...query, limit: PAGE + 1 }, 60_000);
    draw();
  });
  const oninput = (event) => change({ search: event.target.value });
  const search = h("input", { type: "search", value: query.search, maxlength: 200, placeholder: "Search", "aria-label": "Search", oninput });
  return h("div", h("h1", title(isLocal ? "Runs" : "History")), h("div.bar", search, actions), body);
}
