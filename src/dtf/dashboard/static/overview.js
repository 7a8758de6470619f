// The room now: what runs, what waits and why, and the machines.

import { address, get, poll } from "./api.js";
import { badge, command, empty, h, meter, section, show, table, title } from "./dom.js";
import { count, duration, number, quoted, since, size, speed } from "./format.js";

const MOST_JOBS = 200;

export const jobLink = (job) => h("div", h("a.name", { href: `#/job/${job.id}` }, job.name), job.user && h("div.faint", job.id));
export const loss = (job) => (job.has_diverged ? h("span.bad", "NaN") : number(job.loss));
export const howToSubmit = () => [
  "Submit one from your project's folder, with your token in DTF_TOKEN:",
  command(`dtf submit --server ${quoted(address)} -- python train.py`),
];

export function progress(job) {
  if (job.steps == null) return null;
  if (!job.total_steps) return `${count(job.steps)} steps`;
  return [`${count(job.steps)} of ${count(job.total_steps)}`, meter(job.steps / job.total_steps, "Steps taken")];
}

const JOB = [{ label: "Job", cell: jobLink }, { label: "User", cell: (job) => job.user }];
const RUNNING = [
  ...JOB,
  { label: "Progress", cell: (job) => [progress(job), h("div.faint", job.reason ?? (job.steps == null && "no step yet"))] },
  { label: "Time left", isNumber: true, cell: (job) => duration(job.time_left_s) },
  { label: "Loss", isNumber: true, cell: loss },
  { label: "Samples/s", isNumber: true, cell: (job) => number(job.throughput) },
  { label: "Workers", cell: (job) => job.workers.join(", ") },
];
const QUEUED = [
  ...JOB,
  { label: "Why it waits", cell: (job) => job.reason },
  { label: "Ranks", isNumber: true, cell: (job) => job.ranks ?? "all" },
  { label: "Waiting for", isNumber: true, cell: (job) => since(job.submitted) },
];

const total = (devices, name) => devices.reduce((sum, device) => sum + device[name], 0);

function devices(worker) {
  const models = Object.entries(Object.groupBy(worker.devices, (device) => device.model));
  return models.map(([model, alike]) => h("div", `${alike.length} × ${model}`));
}

function memory({ devices }) {
  const [whole, free] = [total(devices, "memory"), total(devices, "free_memory")];
  return whole ? [`${size(free)} free of ${size(whole)}`, meter(1 - free / whole, "Memory in use")] : null;
}

function utilisation(worker) {
  const known = worker.devices.filter((device) => device.utilization != null);
  const percent = total(known, "utilization") / known.length;
  return known.length ? [`${count(percent)}%`, meter(percent / 100, "Utilisation")] : null;
}

const WORKERS = [
  { label: "Worker", cell: (worker) => h("span.name", worker.name) },
  { label: "State", cell: (worker) => badge(worker.state) },
  { label: "Devices", cell: devices },
  { label: "Memory", cell: memory },
  { label: "Utilisation", cell: utilisation },
  { label: "Link", isNumber: true, cell: ({ link }) => link && [h("div", `${speed(link.up)} up`), h("div.faint", `${speed(link.down)} down`)] },
];

export function overview(page) {
  const body = h("div");
  const seesJobs = page.me.role === "submitter";
  poll(page, 2, async () => {
    const [workers, jobs] = await Promise.all([
      get("/workers"),
      seesJobs ? get("/jobs", { active: true, descending: false, limit: MOST_JOBS }) : [],
    ]);
    const { running = [], queued = [] } = Object.groupBy(jobs, (job) => job.state);
    const lend = command(`dtf worker --server ${quoted(address)} -rt TOKEN`);
    show(
      body,
      seesJobs && section("Running", running.length ? table(RUNNING, running) : empty("No job is running", ...(queued.length ? [] : howToSubmit()))),
      seesJobs && section("Queue", queued.length ? table(QUEUED, queued) : empty("No job is waiting")),
      jobs.length === MOST_JOBS && h("p.faint", `These are the oldest ${MOST_JOBS} jobs. History has all.`),
      section("Workers", workers.length ? table(WORKERS, workers) : empty("No machine is lent", "To lend one, run this on it, with a lender's token:", lend)),
      !seesJobs && h("p.faint", "Jobs are shown to submitters alone."),
    );
  });
  return h("div", h("h1", title("Overview")), body);
}
