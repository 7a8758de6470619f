// Several jobs on one chart.

import { get, poll } from "./api.js";
import { chartGrid } from "./charts.js";
import { badge, h, section, show, table, title } from "./dom.js";
import { number, since } from "./format.js";
import { jobLink, loss, progress } from "./overview.js";

/** As many as there are colours that can be told apart. */
export const MOST_COMPARED = 8;

export function compare(page) {
  const ids = (page.words[0] ?? "").split(",").filter(Boolean).slice(0, MOST_COMPARED);
  const [legend, charts] = [h("div"), chartGrid(page)];
  poll(page, 2, async () => {
    const jobs = await Promise.all(ids.map((id) => get(`/jobs/${id}`)));
    const key = (job) => h("span.key", { style: `background: var(--line-${jobs.indexOf(job)})` });
    const columns = [
      { label: "Name", cell: (job) => h("div.check", key(job), jobLink(job)) },
      { label: "State", cell: (job) => badge(job.state) },
      { label: "Steps", cell: progress },
      { label: "Loss", isNumber: true, cell: loss },
      { label: "Samples/s", isNumber: true, cell: (job) => number(job.throughput) },
      { label: "Took", isNumber: true, cell: (job) => since(job.started, job.ended) },
    ];
    show(legend, table(columns, jobs));
    charts.follow(jobs);
  });
  return h("div", h("h1", title("Compare")), legend, section("Curves", charts.element));
}
