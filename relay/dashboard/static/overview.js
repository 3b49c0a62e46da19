// The first page: what is wrong, and the figures of the whole relay or of one route.

import { chart, roundUp } from "./chart.js";
import { age, badge, card, clipped, counted, h, link, number, table, withTimes } from "./parts.js";
import { NO_ROUTES, SOURCE_COLUMNS, named, resume, retryNow, stateSince, waited } from "./routes.js";
import { get } from "./server.js";

const SPANS = { "15 min": 900, "1 hour": 3600, "6 hours": 21_600, "1 day": 86_400 };

function topOfLag(seconds) {
  const unit = [86_400, 3600, 60].find((each) => seconds > each) ?? 1;
  return unit * roundUp(seconds / unit);
}

function figures(status, routes, now, onlyRoute) {
  const total = (field) => routes.reduce((sum, route) => sum + route[field], 0);
  const figure = (label, value, note) => h("div.card.figure", {}, h("span", {}, label), h("strong", {}, value), h("small", {}, note));
  const live = status.workers.filter(({ state, routes }) => state !== "stale" && (!onlyRoute || routes.includes(onlyRoute)));
  const others = onlyRoute ? `${number(total("retrying"))} retrying` : `${number(status.delayed)} delayed, ${number(status.unrouted)} unrouted`;
  return h(
    "div.figures",
    {},
    figure("Delivered", `${number(now.rate_out)}/s`, `${number(now.rate_in)}/s coming in`),
    figure("Pending", number(total("pending")), `${number(onlyRoute ? total("outbox") : status.outbox)} more in the outbox`),
    figure("Oldest", age(now.lag_seconds), others),
    figure("Dead letters", number(total("dead")), `${counted(total("held_keys"), "key")} held`),
    figure("Workers", number(live.length), `on ${counted(new Set(live.map((worker) => worker.host)).size, "host")}`),
  );
}

// The button that mends a finding, or the page that has it.
function remedy({ check, route }, status) {
  if (["paused", "slowed"].includes(check)) return resume(route);
  if (["dead_letters", "keys_held"].includes(check)) return link("dead", { route }, "Dead letters");
  if (check === "endpoints") return link("endpoints", {}, "Endpoints");
  if (check.startsWith("worker_")) return link("workers", {}, "Workers");
  if (["source_failing", "refused"].includes(check)) return link("sources", {}, "Sources");
  if (check.startsWith("schedule_")) return link("schedules", {}, "Schedules");
  if (status.routes[route]?.retrying) return retryNow(route);
  return Object.hasOwn(status.routes, route) && link("routes", {}, "Routes");
}

function findings(found, status) {
  const item = (finding) =>
    h(
      "li",
      { "data-row": "", "data-key": `${finding.check} ${finding.route}`, tabindex: -1 },
      badge(finding.level),
      h("div", {}, withTimes(finding.cause), h("small", {}, finding.fix)),
      h("div.actions", {}, remedy(finding, status)),
    );
  const byLevel = ["problem", "note"].flatMap((level) => found.filter((finding) => finding.level === level));
  return found.length > 0 && h("ul.card.findings", { "aria-label": "Findings" }, byLevel.map(item));
}

const backlog = (seconds) => ({
  Route: ({ name }) => link("", { route: name, seconds }, clipped(name)),
  State: stateSince,
  "#In/s": (route) => route.rate_in,
  "#Out/s": (route) => route.rate_out,
  "#Pending": (route) => route.pending,
  "#Oldest": (route) => waited(Math.max(route.oldest_seconds, route.outbox_oldest_seconds)),
  "#In flight": (route) => route.in_flight,
  "#Retrying": (route) => route.retrying,
  "#Held": (route) => route.held,
  "#Dead": ({ dead, name }) => (dead ? link("dead", { route: name }, h("b.alarm", {}, number(dead))) : 0),
});

export const overview = {
  title: "Overview",
  controls: ({ route, seconds = "900" }) =>
    h(
      "div.choices",
      {},
      route && h("span", {}, link("", { seconds }, clipped(`${route} ×`))),
      Object.entries(SPANS).map(([label, span]) =>
        Object.assign(link("", { route, seconds: span }, label), { ariaCurrent: `${span}` === seconds ? "true" : null }),
      ),
    ),
  async content({ route, seconds }) {
    const { status, points } = await get("overview", { route, seconds });
    const routes = named(status.routes).filter(({ name }) => !route || name === route);
    const sources = route ? [] : named(status.sources);
    return [
      figures(status, routes, points.at(-1), route),
      findings(status.findings.filter((finding) => !route || [route, null].includes(finding.route)), status),
      h(
        "div.pair",
        {},
        chart("Messages a second", points, { rate_in: "in", rate_out: "out", rate_failed: "failed" }, number),
        chart("Lag", points, { lag_seconds: "oldest" }, age, topOfLag),
      ),
      card(null, table(backlog(seconds), routes, NO_ROUTES)),
      sources.length > 0 && card(null, table(SOURCE_COLUMNS, sources)),
    ];
  },
};
