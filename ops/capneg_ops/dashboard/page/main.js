// Tie the page together: signing in, the controls, the keys, and refreshing.

import { Refused, hasToken, setToken, takeToken } from "./api.js";
import { loadDetail } from "./detail.js";
import { byId, show } from "./dom.js";
import { LISTS } from "./lists.js";
import { loadOverview, showNoOverview } from "./overview.js";
import { amend, go, place } from "./place.js";

const REFRESH_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 200;
const HOLD_MILLISECONDS = 4000;
const THEMES = ["auto", "light", "dark"];

const [app, list, search] = ["app", "list", "search"].map(byId);
const tabs = [...byId("tabs").children];
const problems = new Map();
let isPaused = false;
let isSignedOut = false;
let heldUntil = 0;
let cursors = [];
let next = null;
let listed = null;
let typing = null;

/** `load` returns a function that draws. Only the latest call draws, and polls never pile up. */
function refresher(load, onError) {
  let latest = null;
  return async ({ isPoll = false } = {}) => {
    if (isPoll && latest) return;
    const mine = (latest = load());
    const result = await mine.catch((error) => error);
    if (mine !== latest) return;
    latest = null;
    if (isSignedOut) return;
    if (result instanceof Refused) return signOut("That token was refused.");
    app.hidden = false;
    byId("sign-in").hidden = true;
    if (result instanceof Error) problems.set(load, result.message);
    else problems.delete(load);
    const [problem] = problems.values();
    app.classList.toggle("stale", Boolean(problem));
    byId("trouble").hidden = !problem;
    show(byId("trouble"), problem && `Not up to date: ${problem}.`);
    if (result instanceof Error) onError?.(result);
    else result();
  };
}

const refreshOverview = refresher(() => loadOverview(place().range), showNoOverview);

const refreshDetail = refresher(loadDetail);

const refreshList = refresher(async () => {
  const here = place();
  const page = await LISTS[here.list].load(here, cursors.at(-1));
  return () => {
    next = page.next;
    list.removeAttribute("aria-busy");
    show(list, page.content);
    show(byId("extent"), page.extent);
    byId("previous").disabled = !cursors.length;
    byId("next").disabled = next === null;
    byId("previous").hidden = byId("next").hidden = !cursors.length && next === null;
  };
});

function poll() {
  if (isPaused || isSignedOut || document.hidden) return;
  refreshOverview({ isPoll: true });
  if (byId("detail").open) refreshDetail({ isPoll: true });
  // Rows must not move under a pointer that is about to click, or away from the keyboard.
  const isHeld = performance.now() < heldUntil || byId("detail").open;
  if (!isHeld || problems.size) refreshList({ isPoll: true });
}

function turnTo(pages) {
  cursors = pages;
  next = null;
  list.setAttribute("aria-busy", "true");
  list.scrollTop = 0;
  refreshList();
}

function arrive() {
  if (isSignedOut) return;
  const here = place();
  const { hint, turns } = LISTS[here.list];
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab.value === here.list);
    tab.tabIndex = tab.value === here.list ? 0 : -1;
  }
  for (const each of byId("ranges").children) each.setAttribute("aria-pressed", each.value === here.range);
  if (typing === null) search.value = here.q;
  search.placeholder = hint;
  byId("outcome").value = here.outcome;
  byId("outcome").hidden = here.list !== "negotiations";
  [byId("previous").textContent, byId("next").textContent] = turns;
  const wanted = JSON.stringify([here.list, here.q, here.outcome]);
  if (wanted !== listed) turnTo([]);
  else if (!here.record) refreshList();
  listed = wanted;
  refreshOverview();
  refreshDetail();
}

function signOut(problem) {
  isSignedOut = app.hidden = true;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  byId("sign-in").hidden = false;
  show(byId("sign-in-problem"), problem);
  byId("token").select();
}

function togglePause() {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
  byId("pause").classList.toggle("primary", isPaused);
  poll();
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
}

function moveRow(step) {
  const rows = [...list.querySelectorAll("a.opens")];
  const at = rows.findIndex((row) => row.closest("tr").contains(document.activeElement));
  rows[Math.max(0, Math.min(rows.length - 1, at + step))]?.focus();
}

function openTab(tab) {
  clearTimeout(typing);
  typing = null;
  tab.focus();
  go({ list: tab.value, q: "", outcome: "" });
}

const KEYS = {
  "/": () => (search.focus(), search.select()),
  j: () => moveRow(1),
  k: () => moveRow(-1),
  p: togglePause,
  Escape: () => document.activeElement.blur(),
  ...Object.fromEntries(tabs.map((tab, index) => [index + 1, () => openTab(tab)])),
};

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const across = { ArrowLeft: -1, ArrowRight: 1 }[key];
  const down = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (across && tabs.includes(target)) openTab(tabs.at((tabs.indexOf(target) + across) % tabs.length));
  else if (down && (target === search || list.contains(target))) moveRow(down);
  else if (KEYS[key] && !target.matches("input, select")) KEYS[key]();
  else return;
  event.preventDefault();
});

const on = (id, name, listener) => byId(id).addEventListener(name, listener);

for (const tab of tabs) tab.addEventListener("click", () => openTab(tab));
on("ranges", "click", ({ target }) => target.value && amend({ range: target.value }));
on("outcome", "change", ({ target }) => amend({ outcome: target.value }));
on("pause", "click", togglePause);
on("sign-out", "click", () => {
  setToken("");
  location.reload();
});
on("previous", "click", () => turnTo(cursors.slice(0, -1)));
on("next", "click", () => next !== null && turnTo([...cursors, next]));
on("theme", "click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
on("list", "click", ({ target }) => {
  if (!target.closest("a, button, details") && getSelection().isCollapsed) {
    target.closest("tr")?.querySelector("a.opens")?.click();
  }
});
for (const name of ["pointermove", "keydown", "wheel"]) {
  on("list", name, () => (heldUntil = performance.now() + HOLD_MILLISECONDS));
}
on("search", "input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    typing = null;
    amend({ q: search.value });
  }, TYPING_MILLISECONDS);
});
on("sign-in", "submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value.trim());
  isSignedOut = false;
  arrive();
});
addEventListener("hashchange", arrive);
addEventListener("changed", () => (refreshOverview(), refreshList(), refreshDetail()));
document.addEventListener("visibilitychange", poll);
setInterval(poll, REFRESH_MILLISECONDS);

setTheme(localStorage.getItem("theme") ?? THEMES[0]);
takeToken();
if (hasToken()) arrive();
else signOut("");
