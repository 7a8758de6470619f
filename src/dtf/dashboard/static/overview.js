// The room now: what runs, what waits and why, and the machines.

import { address, get, poll } from "./api.js";
import { command, empty, h, meter, section, show, table, title } from "./dom.js";
import { count, duration, number, quoted, since } from "./format.js";
import { workersSection } from "./workers.js";

const MOST_JOBS = 200;

export const jobLink = (job) => h("div", h("a.name", { href: `#/job/${job.id}` }, job.name), job.user && h("div.faint", job.id));
export const loss = (job) => (job.has_diverged ? h("span.bad", "NaN") : job.loss == null ? null : h("span", { title: job.loss_name }, number(job.loss)));
export const stall = (job) => job.stalled_s && `no step for ${duration(job.stalled_s)}`;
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
  { label: "Progress", cell: (job) => [progress(job), h("div.faint", job.reason ?? stall(job) ?? (job.steps == null && "no step yet"))] },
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

export function overview(page) {
  const body = h("div");
  const seesJobs = page.me.role === "submitter";
  poll(page, 2, async () => {
    const [workers, jobs] = await Promise.all([
      get("/workers"),
      seesJobs ? get("/jobs", { active: true, descending: false, limit: MOST_JOBS }) : [],
    ]);
    const { running = [], queued = [] } = Object.groupBy(jobs, (job) => job.state);
    show(
      body,
      seesJobs && section("Running", running.length ? table(RUNNING, running) : empty("No job is running", ...(queued.length ? [] : howToSubmit()))),
      seesJobs && section("Queue", queued.length ? table(QUEUED, queued) : empty("No job is waiting")),
      jobs.length === MOST_JOBS && h("p.faint", `These are the oldest ${MOST_JOBS} jobs. History has all.`),
      workersSection(workers),
      !seesJobs && h("p.faint", "Jobs are shown to submitters alone."),
    );
  });
  return h("div", h("h1", title("Overview")), body);
}
