// Several jobs on one chart, and the settings in which they differ.

import { get, poll } from "./api.js";
import { chartGrid, colourKey, labels, nullIfRefused } from "./charts.js";
import { h, section, show, table, title } from "./dom.js";
import { runTable, settingCell, settingList, settingNames, sorted } from "./runs.js";

/** As many as there are colours that can be told apart. */
export const MOST_COMPARED = 8;

export function compare(page) {
  const ids = [...new Set((page.words[0] ?? "").split(",").filter(Boolean))].slice(0, MOST_COMPARED);
  const [top, bottom, charts, runs] = [h("div"), h("div"), chartGrid(page), runTable(page, "", () => refresh())];
  const curves = section("Curves", charts.element);
  const refresh = poll(page, 2, async () => {
    const jobs = (await Promise.all(ids.map((id) => get(`/jobs/${id}`).catch(nullIfRefused)))).filter(Boolean);
    const [missing, names, { differing, same }] = [ids.length - jobs.length, labels(jobs), settingNames(jobs)];
    const column = (job, index) => ({ label: names[index], head: [colourKey(index), names[index]], cell: (name) => settingCell(job.settings, name) });
    const differences = table([{ label: "Setting", cell: (name) => h("span.name", name) }, ...jobs.map(column)], differing);
    const words = `${missing} of these ${ids.length} cannot be found, and may have been renamed or deleted.`;
    show(
      top,
      h("div", missing > 0 && h("p.notice", { role: "status" }, words)),
      jobs.length > 0 && runs.draw(sorted(jobs, runs.order()), (job) => colourKey(jobs.indexOf(job)), { hasSettings: false }),
      differing.length > 0 && section("Settings that differ", h("div.differences", differences)),
    );
    show(bottom, same.length > 0 && section("Settings that are the same", settingList(Object.assign({}, ...jobs.map((job) => job.settings)), same)));
    curves.hidden = !jobs.length;
    charts.follow(jobs);
  });
  return h("div", h("div.bar", h("h1", title("Compare")), runs.menu), top, curves, bottom);
}
