import { ask, token } from "./api.js";
import { field, h, title } from "./dom.js";
import { isLocal } from "./server.js";

const [ADVICE, EXAMPLE] = isLocal
  ? [["Paste the address that ", h("code", "dtf dashboard"), " printed, or the token at its end. The token is new at each start."], "http://127.0.0.1:4462/#token=…"]
  : ["Paste the token from your invitation. A pool's host finds one in admin-token, in the server's folder.", "dtf_submitter_…"];

export function signIn(reason, proceed) {
  const input = h("input", { type: "password", required: true, autocomplete: "current-password", placeholder: EXAMPLE });
  const keep = h("input", { type: "checkbox", checked: isLocal });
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
    h("p.faint", ADVICE),
    field("Token", input),
    h("label.check", keep, "Stay signed in on this device"),
    problem,
    h("button.primary", "Sign in"),
  );
}
