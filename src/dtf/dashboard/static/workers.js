// The machines that are lent to a room.

import { address } from "./api.js";
import { badge, command, empty, h, meter, section, table } from "./dom.js";
import { count, moment, quoted, since, size, speed } from "./format.js";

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

const isLost = (worker) => worker.state === "lost";
const unlessLost = (cell) => (worker) => (isLost(worker) ? null : cell(worker));
const lastHeard = ({ last_heard }) => h("div.faint", { title: moment(last_heard) }, `last heard ${since(last_heard)} ago`);

const WORKERS = [
  { label: "Worker", cell: (worker) => [h("span.name", worker.name), worker.lender !== worker.name && h("div.faint", `lent by ${worker.lender}`)] },
  { label: "State", cell: (worker) => [badge(worker.state), isLost(worker) && lastHeard(worker)] },
  { label: "Devices", cell: devices },
  { label: "Memory", cell: unlessLost(memory) },
  { label: "Utilisation", cell: unlessLost(utilisation) },
  { label: "Link", isNumber: true, cell: ({ link }) => link && [h("div", `${speed(link.up)} up`), h("div.faint", `${speed(link.down)} down`)] },
];

export function workersSection(workers) {
  const lend = command(`dtf worker --server ${quoted(address)} -rt TOKEN`);
  return section("Workers", workers.length ? table(WORKERS, workers) : empty("No machine is lent", "To lend one, run this on it, with a lender's token:", lend));
}
