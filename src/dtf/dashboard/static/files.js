// Choosing and downloading what a job has written.

import { ask, get } from "./api.js";
import { dialog, h, show } from "./dom.js";
import { count, size } from "./format.js";

export function openFiles(path) {
  const [body, problem] = [h("div", h("p.faint", "Looking…")), h("p.problem", { role: "alert" })];
  const complain = (error) => (problem.textContent = error.message);

  const download = (file) =>
    ask("POST", `${path}/downloads`, { body: { path: file }, patience: 60_000 })
      .then(({ url }) => h("a", { href: url, download: true }).click())
      .catch(complain);

  function list(found) {
    if (!found.count) return h("p", "There are no files yet. They come with the first checkpoint, and at the end.");
    const files = Object.entries(found.files);
    const row = ([file, bytes]) => h("li", h("button.link", { type: "button", onclick: () => download(file) }, file), h("span.faint", size(bytes)));
    return [
      h("button.primary", { type: "button", onclick: () => download(null) }, `All as a zip archive, ${size(found.size)}`),
      h("ul.files", files.map(row)),
      found.count > files.length && h("p.faint", `The archive has ${count(found.count - files.length)} more.`),
    ];
  }

  dialog("Download", [body, problem]);
  get(`${path}/files`, {}, 60_000).then((found) => show(body, list(found)), (error) => (show(body), complain(error)));
}
