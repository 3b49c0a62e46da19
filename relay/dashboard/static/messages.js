// The pages that find messages and tell their stories.

import { TIMES, endpointLink, resolvingOne } from "./dead.js";
import { badge, card, clipped, counted, duration, filters, h, link, messageLink, pager, table, time, withTimes } from "./parts.js";
import { get } from "./server.js";
import { cancel, progress } from "./work.js";

const OWED = ["after_group", "in_outbox", "delayed", "unrouted", "pending", "in_flight", "retrying", "held"];

function facts(found) {
  const canCancel = found.deliveries.some(({ state }) => OWED.includes(state));
  const pairs = [
    ["Id", h("code", {}, found.id)],
    ["Topic", found.topic],
    ["Key", found.key && link("messages", { key: found.key }, found.key)],
    ["Enqueued", time(found.created_at)],
    ["Headers", found.headers && h("code", {}, JSON.stringify(found.headers))],
  ].filter(([, value]) => value);
  const list = h("dl", {}, pairs.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
  return card(null, h("div.story", {}, list, canCancel && cancel(found.id, found.topic)));
}

function deliveries(found) {
  const columns = {
    Route: ({ route, endpoint }) => [clipped(route) ?? "None", endpointLink(endpoint)],
    State: ({ state, how }) => badge(how ?? state),
    Story: ({ detail, behind, repeated, job }) => [
      h("span.prose", {}, withTimes(detail), " ", (behind ?? repeated) && messageLink(behind ?? repeated)),
      job?.progress != null && h("div", {}, progress(job.progress)),
    ],
    "": ({ state, route, seq }) => state === "dead" && resolvingOne({ ...found, route, seq }),
  };
  return card(null, table(columns, found.deliveries, "Its routes have been removed.", ({ route, seq }) => `${route} ${seq}`));
}

function failures(found) {
  const attempts = found.deliveries.flatMap(({ route, failures }) => failures.map((failure) => ({ route, ...failure })));
  const columns = {
    Route: (attempt) => clipped(attempt.route),
    "#Attempt": (attempt) => attempt.number,
    At: (attempt) => time(attempt.at),
    Host: (attempt) => clipped(attempt.host),
    "#Took": ({ seconds }) => seconds !== null && duration(seconds),
    Error: ({ error, traceback }) =>
      traceback ? h("details", {}, h("summary.prose", {}, error), h("pre", {}, traceback)) : h("span.prose", {}, error),
  };
  return attempts.length > 0 && h("section.card.failures", {}, h("h2", {}, "Failed attempts"), table(columns, attempts, "", ({ route, at }) => `${route} ${at}`));
}

function payload({ payload, size, form, is_cut }) {
  const about = [counted(size, "byte"), { text: "as UTF-8", hex: "in hex" }[form], is_cut && "cut short"].filter(Boolean);
  return payload !== null && card(`Payload, ${about.join(", ")}`, h("pre", {}, payload));
}

export const message = {
  title: "Message",
  tab: "messages",
  async content({ id = "" }) {
    const found = await get(`messages/${encodeURIComponent(id.trim())}`);
    return [facts(found), deliveries(found), failures(found), payload(found)];
  },
};

const COLUMNS = {
  Message: (entry) => [messageLink(entry.id), entry.is_copy && h("small", {}, "copy")],
  Topic: (entry) => clipped(entry.topic),
  Key: (entry) => clipped(entry.message_key),
  "Taken in": (entry) => time(entry.taken_at) ?? "Not yet",
  Routes: (entry) => h("div.badges", {}, entry.deliveries.map(({ state, how, route }) => badge(how ?? state, route ? `${route}: ` : ""))),
};

export const messages = {
  title: "Messages",
  controls: (values) => filters("messages", { id: "", topic: "order.*", key: "", ...TIMES }, values),
  async content(values) {
    if (values.id) return message.content(values);
    const { messages: found, cursor, outbox_cursor } = await get("messages", values);
    return card(
      null,
      table(COLUMNS, found, cursor === null ? "No message matches." : "No match so far.", (entry) => entry.seq ?? entry.id),
      pager("messages", values, "outbox_cursor", outbox_cursor, "More from the outbox"),
      pager("messages", values, "cursor", cursor, "Older messages"),
    );
  },
};
