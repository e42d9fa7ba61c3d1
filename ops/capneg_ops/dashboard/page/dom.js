// Build elements. A string always becomes a text node, so nothing that an agent wrote is markup.

export const byId = (id) => document.getElementById(id);

// Characters that hide or reorder their neighbours could make one path read as another.
const INVISIBLE = /[^\P{Cc}\n]|[\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
const visible = (text) => text.replace(INVISIBLE, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  const shown = children.flat(Infinity).filter((child) => child != null && child !== false);
  node.append(...shown.map((child) => (child instanceof Node ? child : visible(String(child)))));
  return node;
}

/** `tag` may carry classes, as in "td.number". A function among the attributes is a listener. */
export function el(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const node = fill(document.createElement(name), attributes, children);
  node.classList.add(...classes);
  return node;
}

export const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

/** Replace the content if it differs. The focus stays with the element of the same `data-key`. */
export function show(parent, ...children) {
  const fresh = el("div", children).childNodes;
  const held = parent.childNodes;
  if (fresh.length === held.length && [...fresh].every((n, i) => n.isEqualNode(held[i]))) return;
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...fresh);
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

const NEWS_MILLISECONDS = 8000;
let fading = null;

export function announce(words) {
  show(byId("news"), words);
  clearTimeout(fading);
  fading = setTimeout(() => show(byId("news")), NEWS_MILLISECONDS);
}

/** Each heading is its text and its column's class. */
export function table(name, headings, rows) {
  const cells = headings.map(([text, kind]) => el(`th.${kind}`, { scope: "col" }, text));
  return el(`table.${name}`, el("thead", el("tr", cells)), el("tbody", rows));
}

export const empty = (title, ...advice) => el("div.empty", el("strong", title), el("p", advice));

export const badge = (word) => el("span.badge", { "data-state": word }, word);

export const pair = (from, to) =>
  el("span.pair", el("span", from), el("span.muted", " → "), el("span", to));
