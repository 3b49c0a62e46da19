// A customer's endpoints, and one endpoint with its secret and attempts.

import { add, edit } from "./editor.js";
import { start } from "./live.js";
import { action, badge, card, clipped, counted, duration, excerpt, h, link, pager, shortId, table, time, toast } from "./parts.js";
import { get, post } from "./server.js";

const revealed = new Map();
addEventListener("hashchange", () => revealed.clear());

const go = (hash) => () => (location.hash = hash);
const button = (label, onclick) => h("button", { type: "button", onclick, "data-key": label }, label);
const note = (text) => h("p.note", {}, text);

const endpoints = {
  title: "Endpoints",
  controls: () => h("button.primary", { type: "button", onclick: go("/add") }, "Add an endpoint"),
  async content() {
    const columns = {
      Endpoint: ({ id, url, description }) => [link("endpoint", { id }, clipped(url)), h("small", {}, clipped(description))],
      State: ({ state }) => badge(state),
      Topics: ({ topics }) => h("code", {}, clipped(topics.join(", "))),
      "#Pending": ({ pending, missed }) => pending + missed,
      "#Given up": ({ dead }) => dead,
      "Last attempt": ({ last_attempt_at }) => time(last_attempt_at),
      Trouble: (each) => excerpt(each.disabled_reason ?? each.last_error),
    };
    return card(null, table(columns, await get("endpoints"), "No endpoints yet. Add one to be sent events."));
  },
};

function summary(found, path) {
  const facts = {
    URL: h("code", {}, found.url),
    Description: found.description,
    State: [badge(found.state), " ", found.disabled_reason ?? (found.failing_since && found.last_error)],
    "Failing since": time(found.failing_since),
    "Next attempt": time(found.next_attempt_at),
    Topics: h("code", {}, found.topics.join(", ")),
    Headers: found.header_names.join(", "),
    "At once": found.serial ? "Strictly one" : found.max_in_flight,
    "Rate limit": found.rate_limit && `${Number(found.rate_limit.toPrecision(3))} a second`,
    Pending: counted(found.pending, "message"),
    Missed: found.missed && `${counted(found.missed, "message")}, sent when it is enabled`,
    "Too old to recover": found.unrecoverable && counted(found.unrecoverable, "message"),
  };
  const remove = () =>
    confirm("Remove this endpoint, with its pending messages and attempts?") &&
    post(`${path}/remove`).then(go("/"), (error) => toast(error.message));
  return card(
    null,
    h("dl", {}, Object.entries(facts).map(([name, value]) => value ? [h("dt", {}, name), h("dd", {}, value)] : [])),
    h(
      "div.buttons",
      {},
      action("Send a test event", `${path}/test`, {}, () => "Sent. Its attempt will show below."),
      button("Edit", go(`/edit?id=${found.id}`)),
      found.state !== "active" && action(found.state === "disabled" ? "Enable" : "Retry now", `${path}/enable`, {}, () => "Its messages are being sent."),
      found.state !== "disabled" && action("Disable", `${path}/disable`, {}, () => "Disabled.", "Stop sending to this endpoint?"),
      button("Remove", remove),
    ),
  );
}

function secret(path) {
  const show = (what, values, question) => async () => {
    if (question && !confirm(question)) return;
    await post(`${path}/${what}`, values).then((answer) => revealed.set(path, answer.secret), (error) => toast(error.message));
    dispatchEvent(new Event("refresh"));
  };
  const hide = () => revealed.delete(path) && dispatchEvent(new Event("refresh"));
  return card(
    "Signing secret",
    note("Verify requests with any Standard Webhooks library."),
    revealed.has(path) && h("p.note", {}, h("code.secret", {}, revealed.get(path))),
    h(
      "div.buttons",
      {},
      revealed.has(path) ? button("Hide", hide) : button("Reveal", show("secret", {})),
      button("Rotate", show("rotate", {}, "Make a new secret? The present one signs too for one more day.")),
      button("Revoke", show("rotate", { at_once: 1 }, "Make a new secret, and stop signing with the present one now?")),
    ),
  );
}

const endpoint = {
  title: "Endpoint",
  tab: "",
  async content({ id = "", failed, message, before }) {
    const path = `endpoints/${encodeURIComponent(id || "none")}`;
    const [found, attempts] = await Promise.all([get(path), get(`${path}/attempts`, { failed, message, before })]);
    const resend = ({ message_id }) => action("Resend", `${path}/messages/${message_id}/resend`, {}, () => "It is being sent again.");
    const skip = ({ message_id }) => action("Skip", `${path}/messages/${message_id}/skip`, {}, () => "Skipped.", "Give up on this message?");
    const common = {
      Message: ({ message_id }) => link("endpoint", { id, message: message_id }, shortId(message_id)),
      Topic: ({ topic }) => clipped(topic),
    };
    const stuck = {
      ...common,
      Key: ({ key }) => clipped(key),
      "#Attempts": (each) => each.attempts,
      "Next attempt": (each) => time(each.next_attempt_at) ?? "Given up",
      Error: ({ error }) => excerpt(error),
      "": (each) => [resend(each), skip(each)],
    };
    const made = {
      ...common,
      At: ({ at }) => time(at),
      "#Attempt": ({ attempt }) => attempt,
      Status: ({ status, error }) => h(`span.badge.${error ? "bad" : "good"}`, {}, `${status ?? "no reply"}`),
      "#Took": ({ seconds }) => duration(seconds),
      Reply: ({ reply, error }) => excerpt(reply ?? error),
      "": (each) => each.topic !== "relay.test" && resend(each),
    };
    const choice = (label, values, isCurrent) => Object.assign(link("endpoint", { id, ...values }, label), { ariaCurrent: isCurrent ? "true" : null });
    return [
      summary(found, path),
      secret(path),
      found.stuck.length > 0 && card("Failing messages", note("Each holds back the later messages with its key."), table(stuck, found.stuck, "", (each) => each.message_id)),
      card(
        null,
        h("div.spread", {}, h("h2", {}, message ? "Attempts of one message" : "Attempts"), h("div.choices", {}, choice("All", {}, !failed && !message), choice("Failed", { failed: 1 }, failed))),
        table(made, attempts.rows, "None.", (each) => `${each.at} ${each.message_id}`),
        pager("endpoint", { id, failed, message, before }, "before", attempts.next, "Older attempts"),
      ),
    ];
  },
};

start({ title: "Webhooks", tabs: { "": endpoints }, pages: { endpoint, add, edit } });
