// What pages are made of. Children are appended as nodes or as text, and nothing is ever parsed as HTML.
//
// A refresh copies new nodes' handlers onto the old nodes, so a handler finds its node through its event.

import { post, query } from "./server.js";

const SVG = ["svg", "path"];
const TEXT_ONLY = ["option", "textarea"];
const DIRECTION_MARKS = /[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;
const RIGHT_TO_LEFT = "[\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc\\u{10800}-\\u{10fff}\\u{1e800}-\\u{1efff}]+";
const RIGHT_TO_LEFT_WORDS = new RegExp(`(${RIGHT_TO_LEFT}(?: +${RIGHT_TO_LEFT})*)`, "u");

const unmarked = (text) => text.replace(DIRECTION_MARKS, (mark) => `\\u${mark.charCodeAt().toString(16).padStart(4, "0")}`);

// Hebrew or Arabic words would pull the digits and punctuation around them out of order.
function isolated(text) {
  return unmarked(text).split(RIGHT_TO_LEFT_WORDS).map((part, nth) => {
    return nth % 2 ? Object.assign(document.createElement("bdi"), { textContent: part }) : part;
  });
}

export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.handlers = {};
  for (const [attribute, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[attribute] = node.handlers[attribute] = value;
    else if (value != null && value !== false) node.setAttribute(attribute, value);
  }
  const parts = children.flat(Infinity).flatMap((child) => (typeof child === "string" && !TEXT_ONLY.includes(tag) ? isolated(child) : child));
  for (const part of parts) if (part || part === 0) node.append(part);
  return node;
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function age(seconds) {
  if (seconds < 60) return `${number(seconds)} s`;
  if (seconds < 3600) return `${number(seconds / 60)} min`;
  return seconds < 172_800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86_400)} d`;
}

export const duration = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : age(seconds));

// Always UTC, as in the commands and the logs, and in a form that the filters take.
export const utc = (moment) => `${new Date(moment).toISOString().slice(0, 19).replace("T", " ")} UTC`;
export const time = (moment) => (moment ? h("time", { datetime: moment }, utc(moment)) : null);

// The server's sentences have times as the commands print them.
export const withTimes = (text) => text.split(/(\d{4}-[01]\d-[0-3]\dT[\d:]{8}Z)/).map((part, nth) => (nth % 2 && Date.parse(part) ? time(part) : part));

const TONES = {
  good: ["ok", "running", "delivered", "active", "succeeded"],
  bad: ["down", "no_host", "stale", "stuck", "crashed", "dead", "held", "problem", "disabled", "failing", "overdue"],
  warn: ["paused", "retrying", "draining", "unrouted", "note", "held_back", "slowed", "sent_to_nobody", "expired", "cancelling"],
};

export function badge(state, label = "") {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "plain";
  return h(`span.badge.${tone}`, {}, label, state.replaceAll("_", " "));
}

export const link = (page, values, ...children) => h("a", { href: `#/${page}${query(values)}` }, children);
export const shortId = (id) => h("code", { title: id }, `${id.slice(0, 8)}…${id.slice(-4)}`);
export const messageLink = (id) => link("message", { id }, shortId(id));
export const clipped = (name) => name && h("span.clipped", { title: name }, name);
export const excerpt = (sentences) => sentences && h("span.excerpt", { title: sentences }, sentences);
export const card = (title, ...children) => h("section.card", {}, title && h("h2", {}, title), children);
export const empty = (text) => h("p.empty", {}, text);

// `columns` maps each heading to a function of the row. A heading that starts with # holds numbers, and the
// empty one holds buttons. A refresh knows a row by `keyOf`.
export function table(columns, rows, whenEmpty, keyOf = (row) => row.id ?? row.name) {
  if (!rows.length) return empty(whenEmpty);
  const kinds = Object.entries(columns).map(([heading, cell]) => ({
    label: heading.replace("#", ""),
    style: heading.startsWith("#") ? ".number" : heading ? "" : ".actions",
    cell,
  }));
  const cells = (row) =>
    kinds.map(({ label, style, cell }) => {
      const value = cell(row);
      const shown = typeof value === "number" ? h(value ? "span" : "span.zero", {}, number(value)) : value;
      return h(`td${style}`, { "data-label": label }, shown);
    });
  const headings = kinds.map(({ label, style }) => h(`th${style}`, {}, label || h("span.unseen", {}, "Actions")));
  const body = rows.map((row) => h("tr", { "data-row": "", "data-key": keyOf(row), tabindex: -1 }, cells(row)));
  return h("div.scroller", { tabindex: 0 }, h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, body)));
}

// Links to the first and the next part of a list. `name` is the parameter that says where a part starts.
export function pager(page, values, name, next, label) {
  const links = [values[name] && link(page, { ...values, [name]: null }, "Back to the first"), next != null && link(page, { ...values, [name]: next }, label)];
  return links.some(Boolean) && h("p.more", {}, links);
}

// `fields` maps each name to its example. Submitting puts the values in the address, with those `kept`.
export function filters(page, fields, values, kept = {}) {
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = `/${page}${query({ ...kept, ...Object.fromEntries(typed) })}`;
    dispatchEvent(new Event("refresh"));
  };
  const inputs = Object.entries(fields).map(([name, placeholder]) =>
    h("label", {}, name, h("input", { name, placeholder, value: values[name], autocapitalize: "off", spellcheck: "false" })),
  );
  return h("form.filters", { onsubmit }, inputs, h("button.primary", {}, "Search"));
}

let toastTimer;
let isActing = false;

export function toast(text) {
  const node = document.getElementById("toast");
  node.textContent = text;
  node.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (node.hidden = true), 6000);
}

// A button that changes something. `told` words the result, and `question` is asked first.
export function action(label, path, values, told, question) {
  const onclick = async ({ detail: clicks }) => {
    if (clicks > 1) return; // the second half of a double click may have met another button
    if (isActing) return toast("The last action has yet to finish.");
    if (question && !confirm(unmarked(question))) return;
    isActing = true;
    await post(path, values).then(({ count }) => toast(told(count)), (error) => toast(error.message));
    isActing = false;
    dispatchEvent(new Event("refresh"));
  };
  return h("button", { type: "button", onclick, "data-key": path }, label);
}
