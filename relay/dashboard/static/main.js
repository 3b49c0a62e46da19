// Shows the page that the address names, and keeps it fresh.

import { endpoint, endpoints } from "./endpoints.js";
import { dead, message, messages } from "./messages.js";
import { overview, routes, schedules, workers } from "./overview.js";
import { card, h, link } from "./parts.js";
import { hasToken, setToken, takeTokenFromLink } from "./server.js";

const TABS = { "": overview, routes, workers, messages, dead, schedules, endpoints };
const PAGES = new Map(Object.entries({ ...TABS, message, endpoint }));
const REFRESH_EVERY = 2000;

const [heading, trouble, content, pulse] = ["heading", "trouble", "content", "pulse"].map((id) => document.getElementById(id));
let timer;
let turn = 0;
let isPressing = false;

function current() {
  const [name, search] = location.hash.replace(/^#\/?/, "").split("?");
  const values = Object.fromEntries(new URLSearchParams(search));
  return PAGES.has(name) ? { name, page: PAGES.get(name), values } : { name: "", page: overview, values: {} };
}

function open() {
  const { name, page, values } = current();
  document.title = `${page.title} · outbox-relay`;
  const tabs = Object.entries(TABS).map(([each, { title }]) =>
    Object.assign(link(each, {}, title), { ariaCurrent: each === (page.tab ?? name) ? "page" : null }),
  );
  document.querySelector("nav").replaceChildren(...tabs);
  document.querySelector("nav [aria-current]").scrollIntoView({ block: "nearest", inline: "center" });
  heading.replaceChildren(h("h1", {}, page.title), page.controls?.(values) ?? "");
  content.replaceChildren();
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const { page, values } = current();
  const result = await page.content(values).catch((error) => error);
  if (mine !== turn) return;
  const failed = result instanceof Error;
  if (result.status === 401) return askForToken();
  trouble.hidden = !failed;
  trouble.textContent = failed ? result.message : "";
  const isCutOff = failed && ![400, 404].includes(result.status);
  pulse.textContent = isCutOff ? "Out of date" : "Live";
  pulse.className = isCutOff ? "bad" : "good";
  if (!isCutOff) draw(failed ? [] : result);
  // A database that is slow to answer is asked less often.
  const pause = Math.max(REFRESH_EVERY, 4 * Math.min(performance.now() - began, 5000));
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

// Replacing nodes would lose a click or a selection that is under way, and the keyboard's place.
function draw(nodes) {
  const selection = getSelection();
  if (isPressing || (!selection.isCollapsed && content.contains(selection.anchorNode))) return;
  const nameOf = (node) => node.dataset.key ?? node.getAttribute("href");
  const focused = content.contains(document.activeElement) && nameOf(document.activeElement);
  const scrolled = [...content.querySelectorAll(".scroller")].map((node) => node.scrollLeft);
  content.replaceChildren(...h("div", {}, nodes).childNodes);
  content.querySelectorAll(".scroller").forEach((node, nth) => (node.scrollLeft = scrolled[nth] ?? 0));
  if (focused) [...content.querySelectorAll("a, button")].find((node) => nameOf(node) === focused)?.focus({ preventScroll: true });
}

function askForToken() {
  if (content.querySelector("form.token")) return;
  const input = h("input", { type: "password", required: "", autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value);
    open();
  };
  trouble.hidden = !hasToken();
  trouble.textContent = "That token is wrong, or the dashboard has restarted with a new one.";
  pulse.className = pulse.textContent = "";
  heading.replaceChildren(h("h1", {}, "Sign in"));
  const hint = h("p.empty", {}, "Open the link that relay dashboard printed, or give the token from its settings.");
  content.replaceChildren(card(null, hint, h("form.filters.token", { onsubmit }, h("label", {}, "Token", input), h("button.primary", {}, "Sign in"))));
  input.focus();
}

addEventListener("hashchange", open);
addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("pointerdown", ({ button }) => (isPressing = button === 0));
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => (isPressing = false));
takeTokenFromLink();
open();
