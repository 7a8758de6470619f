// Numbers as people read them. What is not known stays null.

const known = (format) => (value) => (value == null ? null : format(value));

export const count = known((value) => Math.round(value).toLocaleString("en"));

export const number = known((value) => {
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-3)) return value.toExponential(2);
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(4)));
});

/** A setting as it was given. Only a float's noise, as in 0.30000000000000004, is cut. */
export function setting(value) {
  if (typeof value !== "number") return value === undefined ? "–" : String(value);
  const short = Number.isInteger(value) ? value : Number(value.toPrecision(6));
  return short && Math.abs(short) < 1e-3 ? short.toExponential() : String(short);
}

const scaled = (units) =>
  known((value) => {
    const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(value * 1.0005) / 3)));
    return `${Number((value / 1000 ** power).toPrecision(3))} ${units[power]}`;
  });

export const size = scaled(["B", "kB", "MB", "GB", "TB", "PB"]);
export const speed = known((bytes) => scaled(["bit/s", "kbit/s", "Mbit/s", "Gbit/s"])(8 * bytes));

export const duration = known((seconds) => {
  const whole = Math.max(0, Math.round(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days) return `${count(days)} d ${hours} h`;
  if (hours) return `${hours} h ${minutes} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
});

export const brief = known((seconds) => (seconds < 1 ? `${Number((1000 * seconds).toPrecision(3))} ms` : `${number(seconds)} s`));

export const moment = known((time) => {
  const date = new Date(1000 * time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
});

export const since = (start, end) => (start == null ? null : duration((end ?? Date.now() / 1000) - start));

/** As one word of a shell command. */
export const quoted = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);

/** What a terminal would be left showing: no colours, and only the last state of a progress bar. */
export const plain = (text) =>
  text
    .replace(/\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/g, "")
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");
