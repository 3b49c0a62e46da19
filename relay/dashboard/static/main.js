import { dead } from "./dead.js";
import { endpoint, endpoints } from "./endpoints.js";
import { start } from "./live.js";
import { message, messages } from "./messages.js";
import { overview } from "./overview.js";
import { card, h } from "./parts.js";
import { routes, sources, tenants } from "./routes.js";
import { hasToken, setToken, takeTokenFromLink } from "./server.js";
import { jobs, schedules, workers } from "./work.js";

const signIn = {
  title: "Sign in",
  trouble: () => (hasToken() ? "That token is wrong, or the dashboard has restarted with a new one." : ""),
  content() {
    const onsubmit = (event) => {
      event.preventDefault();
      setToken(event.target.elements.token.value);
      dispatchEvent(new Event("signin"));
    };
    const input = h("input", { name: "token", type: "password", required: "", autocomplete: "current-password" });
    return card(
      null,
      h("p.empty", {}, "Paste the link that relay dashboard printed, or the token from its settings."),
      h("form.filters.token", { onsubmit }, h("label", {}, "Token", input), h("button.primary", {}, "Sign in")),
    );
  },
};

takeTokenFromLink();
start({
  title: "outbox-relay",
  tabs: { "": overview, routes, sources, workers, jobs, tenants, messages, dead, schedules, endpoints },
  pages: { message, endpoint },
  signIn,
});
