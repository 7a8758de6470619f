// The frame round every page, and which page an address shows.

import { Refused, get, poll, token } from "./api.js";
import { loadPlotly } from "./chart.js";
import { compare } from "./compare.js";
import { empty, h, show, title } from "./dom.js";
import { history } from "./history.js";
import { job } from "./job.js";
import { overview } from "./overview.js";
import { members, rooms } from "./rooms.js";
import { signIn } from "./signin.js";
import { sweep } from "./sweep.js";

/** By role: the pages, with their names in the menu. The first is home. */
const PAGES = {
  submitter: { overview: [overview, "Overview"], history: [history, "History"], room: [members, "Room"], job: [job], compare: [compare] },
  lender: { overview: [overview, "Overview"], room: [members, "Room"] },
  admin: { rooms: [rooms, "Rooms"] },
  local: { history: [history, "Runs"], job: [job], compare: [compare], sweep: [sweep] },
};
const [header, main, root] = [document.querySelector("header"), document.querySelector("main"), document.documentElement];
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let me = null;
let visit = new AbortController();

function applyTheme() {
  root.dataset.theme = localStorage.getItem("dtf theme") ?? (prefersDark.matches ? "dark" : "light");
  dispatchEvent(new Event("theme"));
}

function switchTheme() {
  const theme = root.dataset.theme === "dark" ? "light" : "dark";
  if ((theme === "dark") === prefersDark.matches) localStorage.removeItem("dtf theme");
  else localStorage.setItem("dtf theme", theme);
  applyTheme();
}

/** Go to the page that the address names now. A dialog belongs to the page that opened it. */
function navigate(reason) {
  for (const box of document.querySelectorAll("dialog")) box.close();
  open(reason);
}

function signOut(reason) {
  me = null;
  navigate(reason);
}

function showHeader(current) {
  const link = ([path, [, name]]) => name && h("a", { href: `#/${path}`, "aria-current": path === current && "page" }, name);
  const leave = () => (token.forget(), signOut());
  show(
    header,
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), "dtf"),
    h("nav", { "aria-label": "Pages" }, me && Object.entries(PAGES[me.role]).map(link)),
    h("span.who", me && (me.role === "local" ? me.name : [me.room, me.role].filter(Boolean).join(" · "))),
    h("button.quiet", { onclick: switchTheme, "aria-label": "Switch between light and dark", title: "Light or dark" }, h("span.moon")),
    me && me.role !== "local" && h("button.quiet", { onclick: leave }, "Sign out"),
  );
}

async function followRename() {
  const now = await get("/me");
  if (now.token_id === me?.token_id && now.room !== me.room) (me = now), open();
}

function open(reason) {
  const given = location.hash.match(/^#token=([\w-]+)$/)?.[1];
  // A link must not sign a pool's member in as someone else, so it takes only the token of `dtf dashboard`.
  if (given && !given.startsWith("dtf_") && !token.get()?.startsWith("dtf_")) token.set(given, true), (me = null);
  if (given) window.history.replaceState(null, "", "#/");
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [, place, search] = location.hash.slice(2).match(/^([^?]*)(.*)$/);
  const [path, ...words] = place.split("/").map((word) => word.replace(/[^\w,]/g, ""));
  const query = new URLSearchParams(search);
  const number = (name) => (/^\d{1,15}(\.\d+)?$/.test(query.get(name)) ? Number(query.get(name)) : null);
  const page = { me, words, query, number, signal, keep, fail };
  /** Put a page's choices in its address, so that a reload or a colleague gets the same view. Null or "" drops one. */
  function keep(changes) {
    for (const [name, value] of Object.entries(changes)) (value ?? "") === "" ? query.delete(name) : query.set(name, value);
    if (!signal.aborted) window.history.replaceState(null, "", `#/${place}${query.size ? `?${query}` : ""}`);
  }
  function fail(error) {
    if (signal.aborted) return;
    if (!(error instanceof Refused)) console.error(error);
    visit.abort();
    main.replaceChildren(empty(title("This cannot be shown"), error.message, h("a", { href: "#/", onclick: () => setTimeout(open) }, "Back to the start")));
  }
  const pages = PAGES[me?.role] ?? {};
  const current = Object.hasOwn(pages, path) ? path : Object.keys(pages)[0];
  showHeader(current);
  main.replaceChildren(me ? pages[current][0](page) : token.get() ? "" : signIn(reason, open));
  if (me) main.focus({ preventScroll: true }), scrollTo(0, 0);
  else if (!token.get()) main.querySelector("input").focus();
  else poll(page, 2, async () => ((me = await get("/me")), open()));
  if (me?.room) poll(page, 10, followRename);
  if (pages.job) setTimeout(() => loadPlotly().catch(() => {}), 200); // So that the first chart need not wait for it.
}

prefersDark.onchange = applyTheme;
addEventListener("hashchange", () => navigate());
addEventListener("signedout", (event) => signOut(event.detail));
applyTheme();
open();
