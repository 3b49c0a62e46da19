// Shows the page that the address names, keeps it fresh, and says so when it is not.
//
// A page has a `title`, perhaps `controls(values)` and the name of its `tab`, and `content(values)`, which is
// called again at each refresh.

import { h, link, utc } from "./parts.js";
import { patch, redraw } from "./patch.js";

const REFRESH_EVERY = 2000;
const STALE_AFTER = 5000;
const PLACES_KEPT = 20;

const [heading, trouble, content, pulse] = ["heading", "trouble", "content", "pulse"].map((id) => document.getElementById(id));
const nodesOf = (...children) => h("div", {}, children).childNodes;
const places = new Map(); // where the user was at each address, for Back
let site, shownAt, refreshTimer, staleTimer;
let turn = 0;

// `tabs` and `pages` map names to pages, and the tab "" comes first. `signIn` is a page for a missing token.
export function start({ title, tabs, pages = {}, signIn }) {
  site = { title, tabs, signIn, pages: new Map(Object.entries({ ...tabs, ...pages })) };
  history.scrollRestoration = "manual";
  content.tabIndex = -1;
  addEventListener("hashchange", ({ oldURL }) => {
    remember(new URL(oldURL).hash);
    open();
  });
  addEventListener("refresh", refresh);
  addEventListener("signin", open);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  open();
}

function current() {
  const [name, search] = location.hash.replace(/^#\/?/, "").split("?");
  const values = Object.fromEntries(new URLSearchParams(search));
  return site.pages.has(name) ? { name, page: site.pages.get(name), values } : { name: "", page: site.tabs[""], values: {} };
}

function open() {
  const { name, page, values } = current();
  const tabs = Object.entries(site.tabs).map(([each, { title }]) =>
    Object.assign(link(each, {}, title), { ariaCurrent: each === (page.tab ?? name) ? "page" : null }),
  );
  patch(document.querySelector("nav"), tabs);
  showHeading(page, values);
  showTrouble("");
  restore(history.state?.visited && places.get(location.hash));
  history.replaceState({ visited: true }, "");
  showPulse("plain", "Loading");
  expectNews();
  refresh();
}

function remember(address) {
  const { anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  const selection = anchorNode && [anchorNode, anchorOffset, focusNode, focusOffset];
  places.delete(address);
  places.set(address, { nodes: [...content.childNodes], shownAt, scroll: scrollY, focused: document.activeElement, selection });
  if (places.size > PLACES_KEPT) places.delete(places.keys().next().value);
}

function restore(place) {
  content.replaceChildren(...(place?.nodes ?? []));
  shownAt = place?.shownAt;
  scrollTo(0, place?.scroll ?? 0);
  place?.focused?.focus({ preventScroll: true });
  if (place?.selection && content.contains(place.selection[0])) getSelection().setBaseAndExtent(...place.selection);
}

async function refresh() {
  clearTimeout(refreshTimer);
  const mine = ++turn;
  const began = performance.now();
  const { page, values } = current();
  const result = await page.content(values).catch((error) => error);
  if (mine !== turn) return;
  const failed = result instanceof Error;
  if (failed && result.status === 401 && site.signIn) return askToSignIn();
  showTrouble(failed ? result.message : "");
  if (failed && ![400, 404].includes(result.status)) {
    showStale();
  } else {
    redraw(content, nodesOf(failed ? [] : result));
    shownAt = new Date();
    showPulse("good", "Live");
    expectNews();
  }
  // A database that is slow to answer is asked less often.
  const pause = Math.max(REFRESH_EVERY, 2 * Math.min(performance.now() - began, 10_000));
  refreshTimer = setTimeout(() => document.hidden || refresh(), pause);
}

// On a timer of its own, since a frozen server neither answers nor fails.
function expectNews() {
  clearTimeout(staleTimer);
  staleTimer = setTimeout(showStale, STALE_AFTER);
}

function showStale() {
  showPulse("bad", shownAt ? `Out of date: as of ${utc(shownAt)}` : "No answer");
}

function askToSignIn() {
  clearTimeout(staleTimer);
  showPulse("good", "");
  showHeading(site.signIn, {});
  showTrouble(site.signIn.trouble());
  patch(content, nodesOf(site.signIn.content()));
  content.querySelector("input").focus();
}

function showHeading(page, values) {
  document.title = `${page.title} · ${site.title}`;
  patch(heading, nodesOf(h("h1", {}, page.title), page.controls?.(values)));
  heading.querySelector("form")?.reset();
}

function showTrouble(text) {
  trouble.hidden = !text;
  patch(trouble, nodesOf(text));
}

function showPulse(tone, text) {
  pulse.className = tone;
  patch(pulse, text ? nodesOf(text) : []);
  content.classList.toggle("stale", tone !== "good");
}
