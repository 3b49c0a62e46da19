// The pages about single messages.

import { action, badge, card, clipped, counted, empty, filters, h, link, messageLink, number, table, time } from "./parts.js";
import { get } from "./server.js";

const TIMES = { since: "2h", until: "2027-01-03T09:00Z" };

// `which` is one letter, or a filter that `count` letters match.
function resolving(which, count) {
  const letters = counted(count ?? 1, "dead letter");
  const label = (verb) => (count ? `${verb} all ${number(count)}` : verb);
  const told = (verb) => (done) => `${verb} ${counted(done, "dead letter")}.`;
  return [
    action(label("Retry"), "dead/retry", which, told("Retried"), count && `Retry ${letters}?`),
    action(label("Discard"), "dead/discard", which, told("Discarded"), `Discard ${letters}? This gives up delivery.`),
  ];
}

export const message = {
  title: "Message",
  tab: "messages",
  async content({ id = "" }) {
    const found = await get(`messages/${encodeURIComponent(id.trim())}`);
    const facts = [
      ["Id", h("code", {}, found.id)],
      ["Topic", found.topic],
      ["Key", found.key && link("messages", { key: found.key }, found.key)],
      ["Enqueued", time(found.created_at)],
      ["Headers", found.headers && h("code", {}, JSON.stringify(found.headers))],
    ].filter(([, value]) => value);
    const columns = {
      Route: (delivery) => delivery.route ?? "None yet",
      State: (delivery) => badge(delivery.state),
      Story: (delivery) => h("span.prose", {}, delivery.detail, " ", delivery.behind && messageLink(delivery.behind)),
      "": ({ state, route, key }) => state === "dead" && resolving({ id: found.id, route, key }),
    };
    const about = `${counted(found.size, "byte")}${found.is_binary ? ", in hex" : ""}${found.is_cut ? ", cut short" : ""}`;
    return [
      card(null, h("dl", {}, facts.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]))),
      card(null, table(columns, found.deliveries, "Its routes have been removed.")),
      card(`Payload, ${about}`, h("pre", {}, found.payload)),
    ];
  },
};

export const messages = {
  title: "Messages",
  controls: (values) => filters("messages", { id: "", topic: "order.*", key: "", ...TIMES }, values),
  async content(values) {
    if (values.id) return message.content(values);
    const { messages: found, cursor } = await get("messages", values);
    const columns = {
      Message: (entry) => [messageLink(entry.id), entry.is_copy && " (copy)"],
      Topic: (entry) => clipped(entry.topic),
      Key: (entry) => clipped(entry.key),
      "Taken in": (entry) => time(entry.taken_at),
      Routes: (entry) => h("div.badges", {}, entry.deliveries.map(({ state, route }) => badge(state, route ? `${route}: ` : ""))),
    };
    return card(
      null,
      table(columns, found, cursor === null ? "No retained message matches." : "No match so far."),
      cursor !== null && h("p.more", {}, link("messages", { ...values, cursor }, "Older messages")),
    );
  },
};

export const dead = {
  title: "Dead letters",
  controls: (values) => filters("dead", { route: "", topic: "order.*", key: "", error: "timeout", ...TIMES }, values),
  async content(values) {
    const { count, groups, letters, until } = await get("dead", values);
    if (!count) return card(null, empty(Object.keys(values).length ? "No dead letter matches." : "No dead letters."));
    const byError = {
      Error: (group) => link("dead", { ...values, route: group.route, error: group.prefix.slice(0, 200) }, clipped(group.error)),
      Route: (group) => group.route,
      "#Count": (group) => group.count,
      First: (group) => time(group.first_at),
      Last: (group) => time(group.last_at),
    };
    const each = {
      Message: (letter) => messageLink(letter.id),
      Route: (letter) => letter.route,
      Topic: (letter) => clipped(letter.topic),
      Key: (letter) => letter.key && [clipped(letter.key), letter.holds_key && h("small", {}, "held")],
      Died: (letter) => time(letter.died_at),
      Error: (letter) => clipped(letter.error),
      "": ({ id, route, key }) => resolving({ id, route, key }),
    };
    const title = count > letters.length ? `The first ${letters.length} of ${number(count)}` : counted(count, "dead letter");
    const all = h("div.actions", {}, resolving({ ...values, until }, count));
    return [card("By error", table(byError, groups)), card(null, h("div.spread", {}, h("h2", {}, title), all), table(each, letters))];
  },
};
