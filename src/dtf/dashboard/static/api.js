// Requests. The token travels in a header and never in a cookie, so no other site can make one in the user's name.

const KEY = `dtf token ${location.pathname}`;
const PATIENCE_MS = 10_000;
const banner = document.getElementById("offline");
let heardAt = new Date();

/** The server's address, as this browser reaches it. */
export const address = (location.origin + location.pathname).replace(/\/$/, "");

// All tabs share localStorage. A tab reads its token once, so that a sign-in elsewhere cannot change whose data it shows.
const stored = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
let own = stored();

export const token = {
  get: () => own,
  isKept: () => sessionStorage.getItem(KEY) === null,
  set(value, isKept) {
    (isKept ? localStorage : sessionStorage).setItem(KEY, (own = value));
    if (isKept) sessionStorage.removeItem(KEY);
  },
  forget() {
    for (const storage of [sessionStorage, localStorage]) if (storage.getItem(KEY) === own) storage.removeItem(KEY);
    own = stored();
  },
};

function signOut(reason) {
  token.forget();
  dispatchEvent(new CustomEvent("signedout", { detail: reason }));
}

/** If another tab has signed the device out, follow it. If it has stored another token, keep ours for this tab. */
function followOtherTabs() {
  if (own === null || own === stored()) return;
  if (stored() === null) signOut("You have signed out in another tab.");
  else token.set(own, false);
}
addEventListener("storage", followOtherTabs);
addEventListener("pageshow", followOtherTabs);

export class Refused extends Error {}
class Unreachable extends Error {}

export async function ask(method, path, { query = {}, body, as = token.get(), patience = PATIENCE_MS } = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values ?? []].flat().map((value) => [name, value]));
  const headers = { Authorization: `Bearer ${as}`, "Content-Type": "application/json" };
  const settings = { method, headers, body: JSON.stringify(body), cache: "no-store", signal: AbortSignal.timeout(patience) };
  let response, answer;
  try {
    response = await fetch(`api/v1${path}?${new URLSearchParams(pairs)}`, settings);
    answer = await response.json();
  } catch {
    // A proxy whose server is away answers too, but not in JSON.
  }
  if (answer === undefined || (!response.ok && !answer?.error)) {
    banner.textContent = `The connection is lost. This is how things stood at ${heardAt.toLocaleTimeString()}. Still trying…`;
    throw new Unreachable("The server does not answer.");
  }
  [banner.textContent, heardAt] = ["", new Date()];
  if (response.ok) return answer;
  if (response.status === 401 && as === own) signOut(answer.error);
  throw new (response.status === 429 || response.status >= 500 ? Unreachable : Refused)(answer.error);
}

export const get = (path, query, patience) => ask("GET", path, { query, patience });

/**
 * Run `refresh` now and every so often, one at a time, while the page is open and seen. It ends the page if it fails
 * for any reason but an outage. Returns a function that runs it again at once.
 */
export function poll(page, seconds, refresh) {
  let timer, isBusy, isWanted;
  async function run() {
    clearTimeout(timer);
    if (page.signal.aborted) return;
    if (isBusy) return void (isWanted = true);
    [isBusy, isWanted] = [true, false];
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof Unreachable)) page.fail(error);
    }
    isBusy = false;
    timer = setTimeout(() => document.hidden || run(), isWanted ? 0 : 1000 * seconds);
  }
  document.addEventListener("visibilitychange", () => document.hidden || run(), { signal: page.signal });
  queueMicrotask(run);
  return run;
}
