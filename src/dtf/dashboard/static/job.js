// One job, or one run.

import { ask, get, poll } from "./api.js";
import { chartGrid } from "./charts.js";
import { badge, dialog, h, meter, section, show, table, title } from "./dom.js";
import { openFiles } from "./files.js";
import { brief, count, duration, moment, number, plain, since } from "./format.js";
import { logs } from "./logs.js";
import { loss } from "./overview.js";

const isActive = (job) => ["queued", "running"].includes(job.state);

function figures(job) {
  const tile = (label, value, more) => value != null && h("div.card", h("dt", label), h("dd", value, more));
  const outOf = job.total_steps && [h("small", ` of ${count(job.total_steps)}`), meter(job.steps / job.total_steps, "Steps taken")];
  return h(
    "dl.figures",
    tile("Steps", count(job.steps), outOf),
    tile("Loss", loss(job)),
    tile("Samples a second", number(job.throughput)),
    tile("Time left", duration(job.time_left_s)),
    tile({ running: "Running for", queued: "Since its start" }[job.state] ?? "Took", since(job.started, job.ended)),
    tile("GPU utilisation", job.gpu_utilization == null ? null : `${count(job.gpu_utilization)}%`),
  );
}

function islandTimes(islands) {
  const whole = (island) => island.compute_seconds + island.wait_seconds;
  const longest = Math.max(...islands.map(whole));
  const newest = Math.max(...islands.map((island) => island.last_step));
  const part = (kind, seconds) => h(`div.${kind}`, { style: `width: ${(100 * seconds) / longest}%` });
  const keyed = (kind, label) => h("span", h(`span.key.${kind}`), label);
  const columns = [
    { label: "Island", cell: (island) => [h("span.name", island.name), island.last_step < newest && h("span.faint", ` until step ${count(island.last_step)}`)] },
    { label: "A recent step", cell: (island) => h("div.split", part("computing", island.compute_seconds), part("waiting", island.wait_seconds)) },
    { label: "Computing", head: keyed("computing", "Computing"), isNumber: true, cell: (island) => brief(island.compute_seconds) },
    { label: "Waiting", head: keyed("waiting", "Waiting"), isNumber: true, cell: (island) => brief(island.wait_seconds) },
  ];
  const note = h("p.faint", "Waiting is for the others' gradients. Waits inside a split model count as computing; --profile tells them apart.");
  return islands.length > 0 && section("Computing and waiting", table(columns, islands), note);
}

export function job(page) {
  const path = `/jobs/${page.words[0] || "none"}`;
  const [top, islands] = [h("div"), h("div")];
  const charts = chartGrid(page, ([answer]) => show(islands, islandTimes(answer.islands)));

  function cancel({ name }) {
    const words = h("p", h("strong", name), " saves a checkpoint if it is training, and ends. Its files can still be downloaded.");
    dialog("Cancel this job?", words, { verb: "Cancel the job", isDangerous: true, act: () => ask("POST", `${path}/cancel`).then(refresh) });
  }

  const refresh = poll(page, 1, async () => {
    const job = await get(path);
    if (page.signal.aborted) return;
    const where = job.state !== "queued" && job.workers?.length > 0 && `${count(job.ranks)} rank${job.ranks === 1 ? "" : "s"} on ${job.workers.join(", ")}`;
    const facts = [job.user, job.user && job.id, moment(job.submitted), where].filter(Boolean).join(" · ");
    const buttons = h(
      "div.buttons",
      h("button", { onclick: () => openFiles(path) }, "Download"),
      isActive(job) && job.is_yours && h("button.danger", { onclick: () => cancel(job) }, "Cancel"),
    );
    const exit = job.exit_code ? `, with exit code ${job.exit_code}` : "";
    show(
      top,
      h("div.bar", h("div", h("h1", h("span", title(job.name)), badge(job.state)), h("p.faint", facts), h("code.faint", job.command)), buttons),
      h("div", job.reason && h("p.notice", { role: "status" }, `${job.state === "queued" ? "Waiting" : "Now"}: ${job.reason}`)),
      h("div", job.state === "failed" && h("div.failure", h("strong", `It failed${exit}`), h("pre", plain(job.error ?? "")))),
      figures(job),
    );
    charts.follow([job]);
  });
  return h("div", top, section("Curves", charts.element), islands, section("Log", logs(page, path)));
}
