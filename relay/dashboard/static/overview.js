// The pages about the relay as a whole. A page has a `title`, perhaps `controls`, and `content`, which is
// called again at each refresh.

import { chart, roundUp } from "./chart.js";
import { action, age, badge, card, clipped, counted, h, link, number, table, time } from "./parts.js";
import { get } from "./server.js";

const SPANS = { "15 min": 900, "1 hour": 3600, "6 hours": 21_600, "1 day": 86_400 };

const named = (routes) => Object.entries(routes).map(([name, route]) => ({ name, ...route }));
const alarm = (count, route) => (count ? link("dead", { route }, h("b.alarm", {}, number(count))) : 0);

function topOfLag(seconds) {
  const unit = [86_400, 3600, 60].find((each) => seconds > each) ?? 1;
  return unit * roundUp(seconds / unit);
}

function figures(status, routes) {
  const total = (field) => routes.reduce((sum, route) => sum + route[field], 0);
  const figure = (label, value, note) => h("div.card.figure", {}, h("span", {}, label), h("strong", {}, value), h("small", {}, note));
  const live = status.workers.filter((worker) => worker.state !== "stale");
  const oldest = Math.max(status.outbox_oldest_seconds, ...routes.map((route) => route.oldest_seconds));
  return h(
    "div.figures",
    {},
    figure("Delivered", `${number(total("rate_out"))}/s`, `${number(total("rate_in"))}/s coming in`),
    figure("Pending", number(total("pending")), `${number(status.outbox)} more in the outbox`),
    figure("Oldest", age(oldest), `${number(status.delayed)} delayed, ${number(status.unrouted)} unrouted`),
    figure("Dead letters", number(total("dead")), `${counted(total("held_keys"), "key")} held`),
    figure("Workers", number(live.length), `on ${counted(new Set(live.map((worker) => worker.host)).size, "host")}`),
  );
}

function findings(found) {
  const item = ({ level, cause, fix }) => h("li", {}, badge(level), h("div", {}, cause, h("small", {}, fix)));
  return found.length > 0 && card(null, h("ul.findings", {}, found.map(item)));
}

const BACKLOG = {
  Route: (route) => link("", { route: route.name }, route.name),
  State: (route) => badge(route.state),
  "#In/s": (route) => route.rate_in,
  "#Out/s": (route) => route.rate_out,
  "#Pending": (route) => route.pending,
  "#Oldest": (route) => (route.oldest_seconds ? age(route.oldest_seconds) : 0),
  "#In flight": (route) => route.in_flight,
  "#Retrying": (route) => route.retrying,
  "#Held keys": (route) => route.held_keys,
  "#Dead": (route) => alarm(route.dead, route.name),
};
const NO_ROUTES = "No routes yet. Add one to relay.toml, and run relay migrate.";

export const overview = {
  title: "Overview",
  controls: ({ route, seconds = "900" }) =>
    h(
      "div.choices",
      {},
      route && link("", { seconds }, `${route} ×`),
      Object.entries(SPANS).map(([label, span]) => {
        const choice = link("", { route, seconds: span }, label);
        choice.ariaCurrent = `${span}` === seconds ? "true" : null;
        return choice;
      }),
    ),
  async content({ route, seconds }) {
    const [status, points] = await Promise.all([get("status"), get("traffic", { route, seconds })]);
    const routes = named(status.routes).filter(({ name }) => !route || name === route);
    return [
      figures(status, routes),
      findings(status.findings.filter((finding) => !route || [route, null].includes(finding.route))),
      h(
        "div.pair",
        {},
        chart("Messages a second", points, { rate_in: "in", rate_out: "out", rate_failed: "failed" }, number),
        chart("Lag", points, { lag_seconds: "oldest" }, age, topOfLag),
      ),
      card(null, table(BACKLOG, routes, NO_ROUTES)),
    ];
  },
};

function steering({ name, paused, retrying }) {
  const path = `routes/${encodeURIComponent(name)}`;
  const hurried = (count) => `Retrying ${counted(count, "message")} now.`;
  return [
    retrying > 0 && action("Retry now", `${path}/retry-now`, {}, hurried),
    paused
      ? action("Resume", `${path}/resume`, {}, () => `Route ${name} is resumed.`)
      : action("Pause", `${path}/pause`, {}, () => `Route ${name} is paused.`, `Pause ${name} on every host?`),
  ];
}

export const routes = {
  title: "Routes",
  async content() {
    const [status, definitions] = await Promise.all([get("status"), get("routes")]);
    const columns = {
      Route: BACKLOG.Route,
      State: BACKLOG.State,
      Topics: (route) => h("code", {}, route.topics.join(", ")),
      Order: (route) => (route.ordered ? "by key" : "none"),
      Hosts: (route) => route.hosts.join(", "),
      "#Pending": BACKLOG["#Pending"],
      "#Due": (route) => route.due,
      "Last error": (route) => route.last_error && [clipped(route.last_error), h("small", {}, time(route.last_error_at))],
      "": steering,
    };
    const known = definitions.filter(({ name }) => Object.hasOwn(status.routes, name));
    return card(null, table(columns, known.map((route) => ({ ...route, ...status.routes[route.name] })), NO_ROUTES));
  },
};

function doing(worker) {
  if (worker.state === "stale") return `No heartbeat for ${age(worker.silent_seconds)}`;
  const busy = Object.entries(worker.activity).map(([route, { in_flight, oldest_seconds }]) =>
    h("div", {}, `${route}: ${number(in_flight)} in flight, longest ${age(oldest_seconds)}`),
  );
  return busy.length ? busy : "Idle";
}

export const workers = {
  title: "Workers",
  async content() {
    const columns = {
      Host: (worker) => worker.host,
      Process: (worker) => `${worker.pid}`,
      State: (worker) => badge(worker.state),
      Started: (worker) => time(worker.started_at),
      Routes: (worker) => clipped(worker.routes.join(", ")),
      Doing: doing,
    };
    return card(null, table(columns, (await get("status")).workers, "No workers. Start a host with relay run."));
  },
};

export const schedules = {
  title: "Schedules",
  async content() {
    const columns = {
      Schedule: (schedule) => schedule.name,
      State: (schedule) => badge(schedule.served ? "ok" : "no_host"),
      When: (schedule) => h("code", {}, schedule.timing),
      Topic: (schedule) => schedule.topic,
      Last: (schedule) => time(schedule.last_at) ?? "Not yet",
      Next: (schedule) => time(schedule.next_at),
    };
    return card(null, table(columns, await get("schedules"), "No schedules. Add one under [schedules] in relay.toml."));
  },
};
