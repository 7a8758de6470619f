import { ask, token } from "./api.js";
import { field, h, title } from "./dom.js";

export function signIn(reason, proceed) {
  const input = h("input", { type: "password", required: true, autocomplete: "current-password", placeholder: "dtf_submitter_…" });
  const keep = h("input", { type: "checkbox" });
  const problem = h("p.problem", { role: "alert" }, reason);
  async function onsubmit(event) {
    event.preventDefault();
    // People paste the whole invitation, or the whole address.
    const text = input.value.match(/dtf_[a-z]+_\w+|(?<=#token=)[\w-]+/)?.[0] ?? input.value.replace(/[^\w-]/g, "");
    try {
      await ask("GET", "/me", { as: text });
    } catch (error) {
      problem.textContent = error.message;
      return input.select();
    }
    token.set(text, keep.checked);
    proceed();
  }
  return h(
    "form.card.signin",
    { onsubmit },
    h("h1", title("Sign in")),
    h("p.faint", "Paste the token from your invitation. A pool's host finds one in admin-token, in the server's folder."),
    field("Token", input),
    h("label.check", keep, "Stay signed in on this device"),
    problem,
    h("button.primary", "Sign in"),
  );
}
