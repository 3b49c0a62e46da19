// The form that adds or changes an endpoint.

import { card, h, link, toast } from "./parts.js";
import { get, post } from "./server.js";

const KEPT = "(unchanged)"; // stands for a header's stored value, which never comes back to a browser

let isSaving = false;

function headersIn(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const [, name, value] = line.match(/^([^:]*):(.*)$/s) ?? [];
      if (name === undefined) throw new Error("Write each header as Name: value.");
      return [name.trim(), value.trim() === KEPT ? null : value];
    }),
  );
}

async function save(event, id) {
  event.preventDefault();
  if (isSaving) return;
  isSaving = true;
  const typed = Object.fromEntries(new FormData(event.target));
  try {
    const topics = typed.topics.split(",").map((each) => each.trim()).filter(Boolean);
    const limit = event.target.elements.max_in_flight;
    const saved = await post(id ? `endpoints/${encodeURIComponent(id)}` : "endpoints", {}, {
      ...typed,
      topics: topics.length ? topics : ["*"],
      headers: headersIn(typed.headers),
      // An operator may have set more than a customer can.
      max_in_flight: limit.value === limit.defaultValue ? undefined : Number(limit.value),
      serial: "serial" in typed,
    });
    toast(id ? "Saved." : "Added. Reveal its secret to verify requests.");
    location.hash = `/endpoint?id=${saved.id}`;
  } catch (error) {
    toast(error.message);
  }
  isSaving = false;
}

const field = (label, attributes, hint) =>
  h("label", {}, label, h("input", { autocapitalize: "off", spellcheck: "false", ...attributes }), hint && h("small", {}, hint));

async function form({ id }) {
  const [offer, now] = await Promise.all([get("offer"), id ? get(`endpoints/${encodeURIComponent(id)}`) : {}]);
  const headers = (now.header_names ?? []).map((name) => `${name}: ${KEPT}`).join("\n");
  return card(
    null,
    h(
      "form.editor",
      { onsubmit: (event) => save(event, id), "data-key": id ?? "new" },
      field("URL", { name: "url", type: "url", required: "", value: now.url, placeholder: "https://example.com/hooks" }),
      field("Description", { name: "description", value: now.description }),
      field("Topics", { name: "topics", value: now.topics?.join(", "), placeholder: "*" }, `Separate them with commas; * stands for any text. On offer: ${offer.topics.join(", ")}`),
      h("label", {}, "Headers", h("textarea", { name: "headers", rows: 3, placeholder: "Authorization: Bearer …", spellcheck: "false" }, headers), h("small", {}, "One on each line. Values are stored encrypted, and are not shown again.")),
      h(
        "div.two",
        {},
        field("Requests at once", { name: "max_in_flight", type: "number", min: 1, value: now.max_in_flight, placeholder: "The default" }, `Up to ${offer.most_in_flight}.`),
        field("Rate limit", { name: "rate_limit", value: now.rate_limit && `${now.rate_limit}/s`, placeholder: "None" }, "Such as 10/s or 100/m."),
      ),
      h("label", {}, h("input", { name: "serial", type: "checkbox", checked: now.serial && "" }), "Strictly one at a time", h("small", {}, "A message that fails then holds back all the others, and not only those with its key.")),
      h("div.buttons", {}, h("button.primary", {}, id ? "Save" : "Add endpoint"), link(id ? "endpoint" : "", { id }, "Cancel")),
    ),
  );
}

export const add = { title: "Add an endpoint", tab: "", content: () => form({}) };
export const edit = { title: "Edit endpoint", tab: "", content: form };
