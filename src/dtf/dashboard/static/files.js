// Choosing and downloading what a job has written. The trained model comes first.

import { ask, get } from "./api.js";
import { command, dialog, h, show } from "./dom.js";
import { count, quoted, size } from "./format.js";
import { isLocal } from "./server.js";

export function openFiles(job) {
  const path = `/jobs/${job.id}`;
  const [body, problem] = [h("div", h("p.faint", "Looking…")), h("p.problem", { role: "alert" })];
  const complain = (error) => (problem.textContent = error.message);

  // A large model is verified first, which takes minutes.
  const download = (route, file) => async ({ currentTarget: button }) => {
    [button.disabled, problem.textContent] = [true, ""];
    await ask("POST", `${path}/${route}`, { body: { path: file }, patience: 1_800_000 }).then(({ url }) => h("a", { href: url, download: true }).click(), complain);
    button.disabled = false;
  };
  const row = (label, note, onclick) => h("li", h("button.link", { type: "button", onclick }, label), h("span.faint", note));
  const rows = (sizes) => Object.entries(sizes).map(([file, bytes]) => row(file, size(bytes), download("downloads", file)));

  function models({ models, checkpoint }) {
    const { path: folder, step } = checkpoint ?? {};
    const offers = [...rows(models), ...(checkpoint && isLocal ? [row(`model-step-${step}.safetensors`, "from the last checkpoint", download("weights"))] : [])];
    if (offers.length) return [h("h3", "The trained model"), h("ul.files", offers)];
    const steps = `dtf fetch ${job.id} -o job && dtf checkpoint export ${quoted(`job/${folder}`)} -o model.safetensors`;
    return checkpoint && [h("h3", "The trained model"), h("p.faint", `The script has saved none. To get it from the checkpoint of step ${count(step)}:`), command(steps)];
  }

  function list(found) {
    if (!found.count) return h("p", "There are no files yet. They come with the first checkpoint, and at the end.");
    return [
      models(found),
      Object.keys(found.files).length > 0 && [h("h3", "Other files"), h("ul.files", rows(found.files))],
      h("h3", "Everything"),
      found.checkpoint && h("p.faint", "The archive also has the checkpoints, from which the run can be resumed."),
      h("button", { type: "button", onclick: download("downloads", null) }, `All as a zip archive, ${size(found.size)}`),
    ];
  }

  dialog("Download", [body, problem]);
  get(`${path}/files`, {}, 60_000).then((found) => show(body, list(found)), (error) => (show(body), complain(error)));
}
