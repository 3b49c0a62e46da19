// The pages about customers' endpoints. Addresses come masked, and secrets not at all.

import { action, badge, card, clipped, duration, excerpt, filters, h, link, messageLink, pager, shortId, table, time } from "./parts.js";
import { get } from "./server.js";

function steering({ id, state, url, tenant }) {
  const name = `endpoint ${id} (${url}${tenant ? `, tenant ${tenant}` : ""})`;
  return [
    ["disabled", "held"].includes(state) && action("Enable", `endpoints/${id}/enable`, {}, () => `Enabled ${name}.`),
    state !== "disabled" && action("Disable", `endpoints/${id}/disable`, {}, () => `Disabled ${name}.`, `Disable ${name}? It gets no new messages.`),
  ];
}

const COLUMNS = {
  Endpoint: ({ id, url, description }) => [link("endpoint", { id }, clipped(url)), h("small", {}, shortId(id), clipped(description))],
  State: ({ state, failing_since }) => [badge(state), state === "failing" && failing_since && h("small", {}, "since ", time(failing_since))],
  Tenant: (endpoint) => clipped(endpoint.tenant),
  Topics: (endpoint) => h("code", {}, clipped(endpoint.topics.join(", "))),
  "#Pending": (endpoint) => endpoint.pending,
  "Last attempt": (endpoint) => time(endpoint.last_attempt_at),
  Trouble: (endpoint) => excerpt(endpoint.disabled_reason ?? endpoint.last_error),
  "": steering,
};

export const endpoints = {
  title: "Endpoints",
  controls: (values) => filters("endpoints", { search: "part of a tenant, host, description or id", state: "active, failing, held or disabled" }, values),
  async content(values) {
    const { rows, next } = await get("endpoints", values);
    return card(
      null,
      table(COLUMNS, rows, Object.keys(values).length ? "No endpoint matches." : "No endpoints. Add one with relay endpoints add."),
      pager("endpoints", values, "offset", next, "More endpoints"),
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
      "#Took": (attempt) => duration(attempt.seconds),
      Error: (attempt) => excerpt(attempt.error),
    };
    return [
      card(null, table(COLUMNS, [found])),
      card("Latest attempts", table(columns, found.attempts, "None yet.", ({ at, message_id }) => `${at} ${message_id}`)),
    ];
  },
};
