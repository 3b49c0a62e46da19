// The pages about customers' endpoints. Addresses come masked, and secrets not at all.

import { action, badge, card, clipped, filters, h, link, messageLink, number, table, time } from "./parts.js";
import { get } from "./server.js";

const ROWS = 50;

function steering({ id, state, url }) {
  return state === "disabled"
    ? action("Enable", `endpoints/${id}/enable`, {}, () => "The endpoint is enabled.")
    : action("Disable", `endpoints/${id}/disable`, {}, () => "The endpoint is disabled.", `Disable ${url}? It gets no new messages.`);
}

const COLUMNS = {
  Endpoint: ({ id, url, description }) => [link("endpoint", { id }, clipped(url)), description && h("small", {}, clipped(description))],
  State: (endpoint) => badge(endpoint.state),
  Tenant: (endpoint) => clipped(endpoint.tenant),
  Topics: (endpoint) => h("code", {}, clipped(endpoint.topics.join(", "))),
  "#Pending": (endpoint) => endpoint.pending,
  "Last attempt": (endpoint) => time(endpoint.last_attempt_at),
  Trouble: (endpoint) => clipped(endpoint.disabled_reason ?? endpoint.last_error),
  "": steering,
};

export const endpoints = {
  title: "Endpoints",
  controls: (values) => filters("endpoints", { tenant: "", state: "active, failing, held or disabled" }, values),
  async content(values) {
    const found = await get("endpoints", values);
    const offset = Number(values.offset ?? 0) + ROWS;
    return card(
      null,
      table(COLUMNS, found, Object.keys(values).length ? "No endpoint matches." : "No endpoints. Add one with relay endpoints add."),
      found.length === ROWS && h("p.more", {}, link("endpoints", { ...values, offset }, "More endpoints")),
    );
  },
};

export const endpoint = {
  title: "Endpoint",
  tab: "endpoints",
  async content({ id = "" }) {
    const found = await get(`endpoints/${encodeURIComponent(id)}`);
    const columns = {
      Message: (attempt) => messageLink(attempt.message_id),
      Topic: (attempt) => clipped(attempt.topic),
      At: (attempt) => time(attempt.at),
      "#Attempt": (attempt) => attempt.attempt,
      "#Reply": (attempt) => `${attempt.status ?? "none"}`,
      "#Took": (attempt) => `${number(1000 * attempt.seconds)} ms`,
      Error: (attempt) => clipped(attempt.error),
    };
    return [card(null, table(COLUMNS, [found])), card("Latest attempts", table(columns, found.attempts, "None yet."))];
  },
};
