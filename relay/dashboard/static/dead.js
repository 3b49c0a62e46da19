// The page of dead letters, and the buttons that resolve them.

import { action, card, clipped, counted, empty, excerpt, filters, h, link, messageLink, number, pager, shortId, table, time } from "./parts.js";
import { get } from "./server.js";

export const TIMES = { since: "2h", until: "2027-01-03 09:00 UTC" };

const told = (verb) => (done) => `${verb} ${counted(done, "dead letter")}.`;

export function resolvingOne({ id, route, seq, topic, key }) {
  const question = `Discard message ${id} (${topic}${key ? `, key ${key}` : ""}) from route ${route}? This gives up its delivery.`;
  const which = { id, route, seq };
  return [action("Retry", "dead/retry", which, told("Retried")), action("Discard", "dead/discard", which, told("Discarded"), question)];
}

// `which` is the filter as the server applied it, with fixed times.
function resolvingAll(which, count) {
  const [shown, letters] = [{ ...which, count }, `all ${counted(count, "dead letter")} of this list`];
  return [
    action(`Retry all ${number(count)}`, "dead/retry", shown, told("Retried"), `Retry ${letters}?`),
    action(`Discard all ${number(count)}`, "dead/discard", shown, told("Discarded"), `Discard ${letters}? This gives up their delivery.`),
  ];
}

export const endpointLink = (id) => id && h("small", {}, "endpoint ", link("endpoint", { id }, shortId(id)));

const LETTERS = {
  Message: (letter) => messageLink(letter.id),
  Route: (letter) => [clipped(letter.route), endpointLink(letter.endpoint)],
  Topic: (letter) => clipped(letter.task ?? letter.topic),
  Key: (letter) => [clipped(letter.message_key), letter.holds_key && h("small", {}, "held")],
  Died: (letter) => time(letter.died_at),
  Error: (letter) => excerpt(letter.error),
  "": (letter) => resolvingOne({ ...letter, key: letter.message_key }),
};

export const dead = {
  title: "Dead letters",
  controls: (values) => [
    values.fingerprint && h("div.choices", {}, link("dead", { ...values, fingerprint: null, after: null }, "One group ×")),
    filters("dead", { route: "", topic: "order.*", key: "", error: "timeout", ...TIMES }, values, { fingerprint: values.fingerprint }),
  ],
  async content(values) {
    const { which, count, groups, letters, next } = await get("dead", values);
    if (!count) return card(null, empty(Object.keys(values).length ? "No dead letter matches." : "No dead letters."));
    const groupLink = ({ route, fingerprint, error }) => link("dead", { ...values, route, fingerprint, after: null, offset: null }, excerpt(error));
    const byCause = {
      Error: (group) => [groupLink(group), h("small.prose", {}, [group.task, group.place].filter(Boolean).join(": "))],
      Route: (group) => clipped(group.route),
      "#Count": (group) => group.count,
      First: (group) => time(group.first_at),
      Last: (group) => time(group.last_at),
    };
    const title = count > letters.length ? `${letters.length} of ${counted(count, "dead letter")}` : counted(count, "dead letter");
    return [
      card(
        "By cause",
        table(byCause, groups.rows, "No more groups.", (group) => `${group.route} ${group.fingerprint}`),
        pager("dead", values, "offset", groups.next, "More groups"),
      ),
      card(
        null,
        h("div.spread", { "data-row": "", tabindex: -1 }, h("h2", {}, title), h("div.actions", {}, resolvingAll(which, count))),
        table(LETTERS, letters, "No more letters.", (letter) => `${letter.route} ${letter.seq}`),
        pager("dead", values, "after", next, "More letters"),
      ),
    ];
  },
};
