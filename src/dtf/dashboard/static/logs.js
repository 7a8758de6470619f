// The end of a log, as it grows.

import { get, poll } from "./api.js";
import { field, h, options } from "./dom.js";
import { plain } from "./format.js";

const MOST_CHARACTERS = 400_000;
/** Polls between two looks for new ranks. */
const LOOK_EVERY = 5;

/** Call `prefer` with the source that the reader most likely wants. Their own choice stands. */
export function logs(page, path) {
  const pane = h("pre.card.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" });
  const select = h("select", { onchange: () => (page.keep({ output: select.value }), turnTo(select.value)) });
  const begin = (source) => ({ source, after: 0, polls: 0 });
  const turnTo = (source) => ((reading = begin(source)), refresh());
  let [reading, preferred] = [begin(/^[\w-]+$/.exec(page.query.get("output") ?? "")?.[0] ?? ""), null];

  function prefer(source) {
    if (source !== preferred && !page.query.has("output")) turnTo((preferred = source));
  }

  function append(text) {
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
    pane.append(text);
    let length = pane.textContent.length;
    while (length > MOST_CHARACTERS && pane.childNodes.length > 1) length -= pane.removeChild(pane.firstChild).length;
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  }

  const refresh = poll(page, 1, async () => {
    const asked = reading;
    if (asked.hasEnded) return;
    const isFirst = !asked.after;
    const got = await get(`${path}/logs`, { source: asked.source, after: asked.after, tail: isFirst });
    const sources = isFirst ? got : ++asked.polls % LOOK_EVERY && !got.ended ? null : await get(`${path}/logs`, { after: got.cursor, tail: true });
    if (asked !== reading) return;
    Object.assign(asked, { source: got.source, after: got.cursor, hasEnded: got.ended });
    if (sources) options(select, sources.sources.map((source) => [source, source.replace("rank-", "Rank ") || "All ranks"]), got.source);
    if (isFirst) pane.replaceChildren();
    if (got.text) append(plain(got.text));
    if (got.more) refresh();
  });
  return { element: [h("div.bar", field("Output of", select)), pane], prefer };
}
