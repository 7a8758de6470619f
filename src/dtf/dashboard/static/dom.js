// Building pages. Every string becomes a text node, so nothing that a user has named can be markup.

const PROPERTIES = ["onclick", "onchange", "oninput", "onsubmit", "checked"];

/** h("a.button", { href }, "text", node, [more]). Attributes and children that are null or false are left out. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || PROPERTIES.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));

/** Give `parent` these children, changing only what differs, so that focus and selected text outlive a refresh. */
export function show(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old instanceof Text) old.data === next.data || (old.data = next.data);
    else {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      for (const name of PROPERTIES) if (name in next) old[name] = next[name];
      show(old, ...next.childNodes);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function title(text) {
  document.title = `${text} · dtf`;
  return text;
}

export const section = (heading, ...children) => h("section", h("h2", heading), children);
export const field = (label, control) => h("label.field", h("span", label), control);
export const badge = (state) => h("span.badge", { "data-state": state }, state);
export const empty = (heading, ...advice) => h("div.empty", h("strong", heading), advice.map((line) => h("div", line)));
export const options = (select, choices, chosen) => {
  show(select, choices.map(([value, text]) => h("option", { value }, text)));
  select.value = chosen;
};

export function meter(share, label) {
  const now = Math.round(100 * Math.min(1, Math.max(0, share)));
  const attributes = { role: "progressbar", "aria-label": label, "aria-valuenow": now };
  return h("div.meter", attributes, h("div", { style: `width: ${now}%` }));
}

/** `columns` are { label, cell(row), head?, sorted?, isNumber? }. On a phone, each row is a card. */
export function table(columns, rows) {
  const kind = (column) => (column.isNumber ? ".number" : "");
  const head = (column) => h(`th${kind(column)}`, { scope: "col", "aria-sort": column.sorted }, column.head ?? column.label);
  const cell = (column, row) => h(`td${kind(column)}`, { "data-label": column.label }, h("div", column.cell(row) ?? "–"));
  const used = columns.filter(Boolean);
  const body = rows.map((row) => h("tr", used.map((column) => cell(column, row))));
  return h("div.card.table", h("table", h("thead", h("tr", used.map(head))), h("tbody", body)));
}

export function command(text) {
  async function copy({ currentTarget: button }) {
    getSelection().selectAllChildren(button.previousSibling);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Press Ctrl-C";
    }
  }
  return h("div.command", h("code", text), h("button", { type: "button", onclick: copy }, "Copy"));
}

/** A dialog. `act` is given the form's values, and may return what opens the next. If it fails, the dialog says why. */
export function dialog(heading, content, { verb, act, isDangerous } = {}) {
  const problem = h("p.problem", { role: "alert" });
  const confirm = verb && h(`button.${isDangerous ? "danger" : "primary"}`, verb);
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      const next = await act(Object.fromEntries(new FormData(event.target)));
      box.close();
      if (next instanceof Function) next();
    } catch (error) {
      problem.textContent = error.message;
    }
    confirm.disabled = false;
  }
  const leave = h("button", { type: "button", onclick: () => box.close() }, verb ? "Go back" : "Close");
  const form = h("form", { onsubmit }, h("h2", heading), content, problem, h("div.buttons", leave, confirm));
  const box = h("dialog", { "aria-label": heading, onclose: () => box.remove() }, form);
  document.body.append(box);
  box.showModal();
}
