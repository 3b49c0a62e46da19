// The pages about where messages come from and go: routes, sources and tenants.

import { endpointLink } from "./dead.js";
import { action, age, badge, card, clipped, counted, excerpt, filters, h, link, number, pager, table, time } from "./parts.js";
import { get } from "./server.js";

export const NO_ROUTES = "No routes yet. Add one to relay.toml, and run relay migrate.";

export const named = (things) => Object.entries(things).map(([name, thing]) => ({ name, ...thing }));
export const stateSince = ({ state, since }) => [badge(state), since && h("small", {}, "since ", time(since))];
export const waited = (seconds) => (seconds ? age(seconds) : 0);

const pathOf = (name) => `routes/${encodeURIComponent(name)}`;
export const retryNow = (name) => action("Retry now", `${pathOf(name)}/retry-now`, {}, (count) => `Retrying ${counted(count, "message")} now.`);
export const resume = (name) => action("Resume", `${pathOf(name)}/resume`, {}, () => `Route ${name} is resumed.`);
const pause = (name) => action("Pause", `${pathOf(name)}/pause`, {}, () => `Route ${name} is paused.`, `Pause ${name} on every host?`);

const DROPPED = {
  Route: (drops) => clipped(drops.route) ?? "In the outbox",
  As: (drops) => drops.how,
  "#In all": (drops) => drops.count,
  Last: (drops) => time(drops.last_at),
};

export const routes = {
  title: "Routes",
  async content() {
    const [status, definitions] = await Promise.all([get("status"), get("routes")]);
    const columns = {
      Route: ({ name, ordered }) => [link("", { route: name }, clipped(name)), h("small", {}, ordered ? "ordered by key" : "unordered")],
      State: stateSince,
      Topics: (route) => h("code", {}, clipped(route.topics.join(", "))),
      Hosts: (route) => clipped(route.hosts.join(", ")),
      "#Pending": (route) => route.pending,
      "#Due": (route) => route.due,
      "#Held": (route) => route.held,
      "Last error": (route) => route.last_error && [excerpt(route.last_error), h("small", {}, time(route.last_error_at))],
      "": ({ name, paused, retrying }) => [retrying > 0 && retryNow(name), paused ? resume(name) : pause(name)],
    };
    const known = definitions.filter(({ name }) => Object.hasOwn(status.routes, name));
    return [
      card(null, table(columns, known.map((route) => ({ ...route, ...status.routes[route.name] })), NO_ROUTES)),
      status.dropped.length > 0 && card("Dropped", table(DROPPED, status.dropped, "", ({ route, how }) => `${route} ${how}`)),
    ];
  },
};

export const SOURCE_COLUMNS = {
  Source: (source) => clipped(source.name),
  Kind: (source) => source.kind,
  State: stateSince,
  "#Waiting": (source) => source.waiting ?? "unknown",
  "#Lag": (source) => (source.lag_seconds === null ? "unknown" : waited(source.lag_seconds)),
  "#Refused": ({ refused }) => (refused ? h("b.alarm", {}, number(refused)) : 0),
};

export const sources = {
  title: "Sources",
  async content() {
    const columns = { ...SOURCE_COLUMNS, Trouble: ({ cause, fix }) => cause && h("span.prose", {}, cause, h("small", {}, fix)) };
    return card(null, table(columns, named(await get("sources")), "No sources. Add one under [sources] in relay.toml."));
  },
};

export const tenants = {
  title: "Tenants",
  controls: (values) => filters("tenants", { tenant: "part of a name", route: "" }, values),
  async content(values) {
    const { rows, next } = await get("tenants", values);
    const columns = {
      Tenant: ({ tenant, endpoint }) => [clipped(tenant) ?? "None", endpointLink(endpoint)],
      Route: ({ route }) => link("", { route }, clipped(route)),
      "#Pending": (row) => row.pending,
      "#In flight": (row) => row.in_flight,
      "#Oldest": (row) => waited(row.oldest_seconds),
    };
    return card(
      null,
      table(columns, rows, "No tenant has a backlog.", (row) => `${row.route} ${row.endpoint ?? row.tenant}`),
      pager("tenants", values, "offset", next, "Smaller backlogs"),
    );
  },
};
