// What pages are made of. Children are appended as nodes or as text, and nothing is ever parsed as HTML.

import { post, query } from "./server.js";

const SVG = ["svg", "path"];

export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes);
  for (const [attribute, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[attribute] = value;
    else if (value != null && value !== false) node.setAttribute(attribute, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function age(seconds) {
  if (seconds < 60) return `${number(seconds)} s`;
  if (seconds < 3600) return `${number(seconds / 60)} min`;
  return seconds < 172_800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86_400)} d`;
}

export function time(moment) {
  if (!moment) return null;
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  return h("time", { datetime: moment, title: moment }, new Date(moment).toLocaleString("en", parts));
}

const TONES = {
  good: ["ok", "running", "delivered", "active"],
  bad: ["down", "no_host", "stale", "stuck", "dead", "held", "problem", "disabled"],
  warn: ["paused", "retrying", "draining", "unrouted", "failing", "note"],
};

export function badge(state, label = "") {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "plain";
  return h(`span.badge.${tone}`, {}, label, state.replace("_", " "));
}

export const link = (page, values, ...children) => h("a", { href: `#/${page}${query(values)}` }, children);
export const messageLink = (id) => link("message", { id }, h("code", { title: id }, id.slice(0, 8), "…", id.slice(-4)));
export const clipped = (text) => text && h("span.clipped", { title: text }, text);
export const card = (title, ...children) => h("section.card", {}, title && h("h2", {}, title), children);
export const empty = (text) => h("p.empty", {}, text);

// `columns` maps each heading to a function of the row. A heading that starts with # holds numbers.
export function table(columns, rows, whenEmpty) {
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
  const head = h("thead", {}, h("tr", {}, kinds.map(({ label, style }) => h(`th${style}`, {}, label))));
  return h("div.scroller", {}, h("table", {}, head, h("tbody", {}, rows.map((row) => h("tr", {}, cells(row))))));
}

// `fields` maps each name to its example. Submitting puts the values in the address.
export function filters(page, fields, values) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = `/${page}${query(Object.fromEntries(new FormData(event.target)))}`;
    dispatchEvent(new Event("refresh"));
  };
  const inputs = Object.entries(fields).map(([name, placeholder]) =>
    h("label", {}, name, h("input", { name, placeholder, value: values[name], autocapitalize: "off", spellcheck: "false" })),
  );
  return h("form.filters", { onsubmit }, inputs, h("button.primary", {}, "Search"));
}

let toastTimer;

function toast(text) {
  const node = document.getElementById("toast");
  node.textContent = text;
  node.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (node.hidden = true), 6000);
}

// A button that changes something. `told` words the result, and `question` is asked first.
export function action(label, path, values, told, question) {
  const onclick = async ({ currentTarget: button }) => {
    if (question && !confirm(question)) return;
    button.disabled = true;
    await post(path, values).then(({ count }) => toast(told(count)), (error) => toast(error.message));
    button.disabled = false;
    dispatchEvent(new Event("refresh"));
  };
  const key = [path, values.id, values.route, values.key].join();
  return h("button", { type: "button", onclick, "data-key": key }, label);
}
