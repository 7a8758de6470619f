// Rooms: an admin's invitations, and the hours that each member has lent and used.

import { ask, get, poll, token } from "./api.js";
import { badge, command, dialog, empty, field, h, section, show, table, title } from "./dom.js";
import { moment, quoted, size } from "./format.js";

const LIFETIMES = [["", "Never"], [86400, "In a day"], [7 * 86400, "In a week"], [30 * 86400, "In 30 days"], [365 * 86400, "In a year"]];
const PURPOSES = { lender: "To lend a machine:", submitter: "To submit a job:", admin: "To manage the pool:" };

function invitation(role, server, secret) {
  const flags = `--server ${quoted(server)} -rt ${secret}`;
  const text = { lender: `dtf worker ${flags}`, submitter: `dtf submit ${flags} -- python train.py`, admin: `dtf room list ${flags}` };
  return [h("p", PURPOSES[role]), command(text[role])];
}

function reveal(heading, server, invitations) {
  const isLocal = server.startsWith("http://");
  dialog(heading, [
    invitations.map(([role, secret]) => invitation(role, server, secret)),
    h("p.faint", "This is shown only now. Pass it on in private; it also signs in here."),
    isLocal && h("p.notice", "Only the server's own machine reaches that address. For others, start it with --host or --public-url."),
  ]);
}

function hoursTable(hours) {
  if (!hours.length) return empty("No hours yet", "They are counted while jobs run.");
  const column = (label, kind, side) =>
    (kind === "gpu" || hours.some((row) => row.kind === kind)) && {
      label,
      isNumber: true,
      cell: ([, rows]) => (rows.find((row) => row.kind === kind)?.[side] ?? 0).toFixed(2),
    };
  const columns = [
    { label: "Member", cell: ([name]) => h("span.name", name) },
    column("GPU hours lent", "gpu", "lent"),
    column("GPU hours used", "gpu", "used"),
    column("CPU hours lent", "cpu", "lent"),
    column("CPU hours used", "cpu", "used"),
  ];
  return table(columns, [...Map.groupBy(hours, (row) => row.member)]);
}

export function members(page) {
  const body = h("div");
  poll(page, 15, async () => show(body, hoursTable(await get("/hours"))));
  return h("div", h("h1", title(page.me.room)), section("Hours", body), h("p.faint", "The pool's host invites new members."));
}

export function rooms(page) {
  const body = h("div");
  const name = (label) => field(label, h("input", { name: "name", required: true, maxlength: 100, autocomplete: "off" }));
  const choice = (label, name, choices) => field(label, h("select", { name }, choices.map(([value, text]) => h("option", { value }, text))));
  const change = (method, path, body) => ask(method, path, { body }).finally(() => setTimeout(refresh));

  function create() {
    async function act(values) {
      const made = await change("POST", "/rooms", values);
      return () => reveal("The room is made", made.server, [["lender", made.worker_token], ["submitter", made.submit_token]]);
    }
    dialog("New room", name("Name"), { verb: "Make the room", act });
  }

  function invite(room) {
    async function act({ name, role = "admin", life }) {
      const made = await change("POST", "/tokens", { name, role, room, expires_in_s: Number(life) || null });
      return () => reveal(`Invitation for ${made.name}`, made.server, [[role, made.token]]);
    }
    const role = room != null && choice("Role", "role", [["lender", "Lends a machine"], ["submitter", "Submits jobs"]]);
    dialog(room == null ? "Invite an admin" : `Invite to ${room}`, [name("Who"), role, choice("Expires", "life", LIFETIMES)], { verb: "Invite", act });
  }

  function rotate(entry) {
    async function act() {
      isRotating = true;
      const made = await change("POST", `/tokens/${entry.id}/rotate`).finally(() => (isRotating = false));
      if (entry.id === page.me.token_id) token.set(made.token, token.isKept());
      return () => reveal(`New token for ${made.name}`, made.server, [[made.role, made.token]]);
    }
    const effect = { lender: "Its workers are dropped until they are given the new one.", submitter: "Its jobs go on." }[entry.role];
    dialog(`Rotate the token of ${entry.name}?`, h("p", "The old secret stops working at once. ", effect), { verb: "Rotate", act });
  }

  function revoke(entry) {
    const effect = { lender: "Its workers are dropped.", submitter: "Its jobs are cancelled." }[entry.role];
    const words = h("p", "This cannot be undone. ", effect, entry.id === page.me.token_id && "You are signed in with it.");
    dialog(`Revoke the token of ${entry.name}?`, words, { verb: "Revoke", isDangerous: true, act: () => change("DELETE", `/tokens/${entry.id}`) });
  }

  const button = (entry, verb, act) => h("button.small", { onclick: () => act(entry), "aria-label": `${verb} the ${entry.role} token of ${entry.name}` }, verb);
  const columns = [
    { label: "Token of", cell: (entry) => h("span.name", entry.name) },
    { label: "Role", cell: (entry) => entry.role },
    { label: "State", cell: (entry) => badge(entry.state) },
    { label: "Expires", cell: (entry) => moment(entry.expires_at) ?? "never" },
    { label: "Change", isNumber: true, cell: (entry) => (entry.state === "revoked" ? null : [button(entry, "Rotate", rotate), button(entry, "Revoke", revoke)]) },
  ];

  let isRotating = false; // A request with the admin's own old secret would sign it out.
  const refresh = poll(page, 5, async () => {
    if (isRotating) return;
    const [found, tokens, hours] = await Promise.all(["/rooms", "/tokens", "/hours"].map((path) => get(path)));
    const part = (room, heading, facts, ...more) =>
      h(
        "section",
        h("div.bar", h("div", h("h2", heading), h("p.faint", facts)), h("button", { onclick: () => invite(room) }, "Invite")),
        table(columns, tokens.filter((entry) => entry.room === room)),
        more,
      );
    const facts = (room) => `${room.workers} worker${room.workers === 1 ? "" : "s"} · ${size(room.stored_bytes)} stored`;
    show(
      body,
      h("div", found.map((room) => part(room.name, room.name, facts(room), hoursTable(hours.filter((row) => row.room === room.name))))),
      h("div", !found.length && empty("No room yet", "A room is a group that shares machines. Make one, and you get its invitations.")),
      part(null, "Admins", "They manage rooms and tokens. To see a room's jobs, sign in as one of its submitters."),
    );
  });
  return h("div", h("div.bar", h("h1", title("Rooms")), h("button.primary", { onclick: create }, "New room")), body);
}
