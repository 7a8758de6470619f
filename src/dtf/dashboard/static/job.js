// One job, or one run.

import { ask, get, poll } from "./api.js";
import { chartGrid } from "./charts.js";
import { dialog, field, h, meter, section, show, table, title } from "./dom.js";
import { openFiles } from "./files.js";
import { brief, count, duration, moment, number, plain } from "./format.js";
import { logs } from "./logs.js";
import { loss, stall } from "./overview.js";
import { settingList, stateBadge } from "./runs.js";

const MOST_RESTARTS = 10;
const isActive = (job) => ["queued", "running"].includes(job.state);

function figures(job) {
  const tile = (label, value, more) => value != null && h("div.card", h("dt", label), h("dd", value, more));
  const outOf = job.total_steps && [h("small", ` of ${count(job.total_steps)}`), meter(job.steps / job.total_steps, "Steps taken")];
  return h(
    "dl.figures",
    tile("Steps", count(job.steps), outOf),
    tile(job.loss_name && job.loss_name !== "loss" ? job.loss_name : "Loss", loss(job)),
    tile("Samples a second", number(job.throughput)),
    tile("Time left", duration(job.time_left_s)),
    tile({ running: "Running for", queued: "Has run for" }[job.state] ?? "Took", duration(job.took_s)),
    tile("GPU utilisation", job.gpu_utilization == null ? null : `${count(job.gpu_utilization)}%`),
  );
}

/** What has happened to the job, where that is more than its state says. */
function notices(job) {
  const notice = (text) => h("p.notice", { role: "status" }, text);
  const prefix = { queued: "Waiting: ", running: "Now: " }[job.state] ?? "";
  const exit = job.exit_code ? `, with exit code ${job.exit_code}` : "";
  return [
    job.reason && notice(prefix + job.reason),
    job.stalled_s && notice(`There has been ${stall(job)}. It may be evaluating or saving, or it may hang.`),
    job.cancelled_by && notice(`Cancelled by ${job.cancelled_by}${job.cancel_reason ? `: ${job.cancel_reason}` : "."}`),
    job.state === "failed" && h("div.failure", h("strong", `It failed${exit}`), h("pre", plain(job.error ?? ""))),
    job.has_diverged && h("p.failure", "Its last loss is NaN or infinite. Red lines in the chart mark those steps."),
  ];
}

function restartTable({ restarts }) {
  const columns = [
    { label: "When", cell: (restart) => moment(restart.time) },
    { label: "From step", cell: (restart) => count(restart.step) },
    { label: "Cause", cell: (restart) => plain(restart.cause) },
  ];
  const heading = restarts.length > MOST_RESTARTS ? `The last ${MOST_RESTARTS} of ${count(restarts.length)} restarts` : "Restarts";
  return restarts.length > 0 && section(heading, h("div.restarts", table(columns, restarts.slice(-MOST_RESTARTS))));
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
  const [top, islands, settings, log] = [h("div"), h("div"), h("div"), logs(page, path)];
  const charts = chartGrid(page, ([answer]) => show(islands, islandTimes(answer.islands)));

  function cancel({ name }) {
    const words = h("p", h("strong", name), " saves a checkpoint if it is training, and ends. Its files can still be downloaded.");
    const why = field("Why, for the others in the room (optional)", h("input", { name: "reason", maxlength: 1000 }));
    dialog("Cancel this job?", [words, why], { verb: "Cancel the job", isDangerous: true, act: (body) => ask("POST", `${path}/cancel`, { body }).then(refresh) });
  }

  const refresh = poll(page, 1, async () => {
    const job = await get(path);
    if (page.signal.aborted) return;
    const where = job.state !== "queued" && job.workers?.length > 0 && `${count(job.ranks)} rank${job.ranks === 1 ? "" : "s"} on ${job.workers.join(", ")}`;
    const facts = [job.user, job.user && job.id, moment(job.submitted), where].filter(Boolean).join(" · ");
    const buttons = h(
      "div.buttons",
      h("button", { onclick: () => openFiles(job) }, "Download"),
      isActive(job) && job.is_yours && h("button.danger", { onclick: () => cancel(job) }, "Cancel"),
    );
    const sweep = job.sweep && [" · a trial of ", h("a", { href: `#/sweep/${job.sweep.id}` }, job.sweep.name)];
    show(
      top,
      h("div.bar", h("div", h("h1", h("span", title(job.name)), stateBadge(job)), h("p.faint", facts, sweep), h("code.faint", job.command)), buttons),
      h("div", notices(job)),
      figures(job),
      restartTable(job),
    );
    show(settings, Object.keys(job.settings).length > 0 && section("Settings", settingList(job.settings)));
    // A pool's log opens on all ranks.
    const failed = page.me.role === "local" && job.error?.match(/^Rank (\d+) /);
    if (failed) log.prefer(`rank-${failed[1]}`);
    charts.follow([job]);
  });
  return h("div", top, section("Curves", charts.element), islands, settings, section("Log", log.element));
}
