// Rooms: an admin's invitations, and the hours that each member has lent and used.

import { ask, get, poll, token } from "./api.js";
import { badge, command, dialog, empty, field, h, section, show, table, title } from "./dom.js";
import { moment, quoted, size } from "./format.js";

const LIFETIMES = [["", "Never"], [86400, "In a day"], [7 * 86400, "In a week"], [30 * 86400, "In 30 days"], [365 * 86400, "In a year"]];
const MOST_NAMES = 8;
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

function usedBy({ workers, logins }) {
  const names = [...workers, ...logins];
  const more = names.length - MOST_NAMES;
  return names.length ? [names.slice(0, MOST_NAMES).join(", "), more > 0 && h("span.faint", ` and ${more} more`)] : null;
}

export function members(page) {
  const body = h("div");
  poll(page, 15, async () => show(body, hoursTable(await get("/hours"))));
  return h("div", h("h1", title(page.me.room)), section("Hours", body), h("p.faint", "The pool's host invites new members."));
}

export function rooms(page) {
  const body = h("div");
  const name = (label, value) => field(label, h("input", { name: "name", value, required: true, maxlength: 100, autocomplete: "off" }));
  const choice = (label, name, choices) => field(label, h("select", { name }, choices.map(([value, text]) => h("option", { value }, text))));
  const change = (method, path, body) => ask(method, path, { body }).finally(() => setTimeout(refresh));

  function create() {
    async function act(values) {
      const made = await change("POST", "/rooms", values);
      return () => reveal("The room is made", made.server, [["lender", made.worker_token], ["submitter", made.submit_token]]);
    }
    dialog("New room", name("Name"), { verb: "Make the room", act });
  }

  function rename(room) {
    const words = h("p.faint", "Its tokens, workers and jobs stay.");
    dialog(`Rename ${room.name}`, [name("Name", room.name), words], { verb: "Rename", act: (values) => change("PUT", `/rooms/${room.id}/name`, values) });
  }

  function remove(room) {
    async function act(values) {
      if (values.name.trim() !== room.name) throw new Error("That is not the room's name.");
      await change("DELETE", `/rooms/${room.id}`);
    }
    const words = h("p", `This cannot be undone. Its tokens, its jobs and ${size(room.stored_bytes)} of files are deleted. Its workers kill their jobs and exit.`);
    dialog(`Delete the room ${room.name}?`, [words, name("To confirm, type its name")], { verb: "Delete the room", isDangerous: true, act });
  }

  function invite(room) {
    async function act({ name, role = "admin", life }) {
      const made = await change("POST", "/tokens", { name, role, room, expires_in_s: Number(life) || null });
      return () => reveal(`Invitation for ${made.name}`, made.server, [[role, made.token]]);
    }
    const role = room != null && choice("Role", "role", [["lender", "Lends a machine"], ["submitter", "Submits jobs"]]);
    dialog(room == null ? "Invite an admin" : `Invite to ${room}`, [name("Who"), role, choice("Expires", "life", LIFETIMES)], { verb: "Invite", act });
  }

  const facts = (entry) => h("p.faint", `The ${entry.role} token ${entry.id}, made ${moment(entry.created_at)}`, usedBy(entry) && [", used by ", usedBy(entry)], ".");

  function rotate(entry) {
    async function act({ life }) {
      isRotating = true;
      const expiry = life === "same" ? undefined : { expires_in_s: Number(life) || null };
      const made = await change("POST", `/tokens/${entry.id}/rotate`, expiry).finally(() => (isRotating = false));
      if (entry.id === page.me.token_id) token.set(made.token, token.isKept());
      return () => reveal(`New token for ${made.name}`, made.server, [[made.role, made.token]]);
    }
    const effect = { lender: "Its workers are dropped until they are given the new one.", submitter: "Its jobs go on." }[entry.role];
    const isExpired = entry.state === "expired";
    const words = isExpired ? h("p", "It has expired, so the new secret needs a new date.") : h("p", "The old secret stops working at once. ", effect);
    // The shortest comes first, so that one click does not turn a guest into a member for good.
    const lifetimes = isExpired ? [...LIFETIMES.slice(1), LIFETIMES[0]] : [["same", "As before"], ...LIFETIMES];
    dialog(`Rotate the token of ${entry.name}?`, [facts(entry), words, choice("Expires", "life", lifetimes)], { verb: "Rotate", act });
  }

  function revoke(entry) {
    if (entry.id === onlyAdmin) {
      const advice = ["Rotate it, or invite another admin first. If every admin token is lost, start the server with ", h("code", "--reset-admin"), "."];
      return dialog("This is the only valid admin token", h("p", advice));
    }
    const effect = { lender: "Its workers are dropped.", submitter: "Its jobs are cancelled." }[entry.role];
    const words = h("p", "This cannot be undone. ", effect, entry.id === page.me.token_id && "You are signed in with it.");
    dialog(`Revoke the token of ${entry.name}?`, [facts(entry), words], { verb: "Revoke", isDangerous: true, act: () => change("DELETE", `/tokens/${entry.id}`) });
  }

  const button = (entry, verb, act) => h("button.small", { onclick: () => act(entry), "aria-label": `${verb} the ${entry.role} token of ${entry.name}` }, verb);
  const columns = [
    { label: "Token of", cell: (entry) => h("span.name", entry.name) },
    { label: "Id", cell: (entry) => h("code", entry.id) },
    { label: "Role", cell: (entry) => entry.role },
    { label: "State", cell: (entry) => badge(entry.state) },
    { label: "Used by", cell: usedBy },
    { label: "Made", cell: (entry) => moment(entry.created_at) },
    { label: "Expires", cell: (entry) => moment(entry.expires_at) ?? "never" },
    { label: "Change", isNumber: true, cell: (entry) => (entry.state === "revoked" ? null : [button(entry, "Rotate", rotate), button(entry, "Revoke", revoke)]) },
  ];

  let onlyAdmin = null;
  let isRotating = false; // A request with the admin's own old secret would sign it out.
  const refresh = poll(page, 5, async () => {
    if (isRotating) return;
    const [found, tokens, hours] = await Promise.all(["/rooms", "/tokens", "/hours"].map((path) => get(path)));
    const admins = tokens.filter((entry) => entry.role === "admin" && entry.state === "valid");
    onlyAdmin = admins.length === 1 ? admins[0].id : null;
    const part = (room, heading, summary, buttons, ...more) =>
      h(
        "section",
        h("div.bar", h("div", h("h2", heading), h("p.faint", summary)), h("div.buttons", h("button", { onclick: () => invite(room) }, "Invite"), buttons)),
        table(columns, tokens.filter((entry) => entry.room === room)),
        more,
      );
    function roomPart(room) {
      const summary = `${room.workers} worker${room.workers === 1 ? "" : "s"} · ${size(room.stored_bytes)} stored`;
      const buttons = [["Rename", rename], ["Delete", remove]].map(([verb, act]) => h("button", { onclick: () => act(room), "aria-label": `${verb} ${room.name}` }, verb));
      return part(room.name, room.name, summary, buttons, hoursTable(hours.filter((row) => row.room === room.name)));
    }
    show(
      body,
      h("div", found.map(roomPart)),
      h("div", !found.length && empty("No room yet", "A room is a group that shares machines. Make one, and you get its invitations.")),
      part(null, "Admins", "They manage rooms and tokens. To see a room's jobs, sign in as one of its submitters."),
    );
  });
  return h("div", h("div.bar", h("h1", title("Rooms")), h("button.primary", { onclick: create }, "New room")), body);
}
