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

/**
 * Change only what differs, so that the rest keeps its scroll, focus and selection. If the focused
 * element is replaced, the focus goes to the one of the same `data-key`.
 */
export function show(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  update(parent, el("div", children));
  if (focused?.dataset?.key && !focused.isConnected) {
    parent.querySelector(`[data-key="${CSS.escape(focused.dataset.key)}"]`)?.focus({ preventScroll: true });
  }
}

/** An element stays, with its listeners, only if all its attributes do. */
function update(parent, wanted) {
  const [held, fresh] = [[...parent.childNodes], [...wanted.childNodes]];
  for (const [index, node] of fresh.entries()) {
    const old = held[index];
    if (old instanceof HTMLDetailsElement && node instanceof HTMLDetailsElement) node.open = old.open;
    if (!old) parent.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, node);
    else old.replaceWith(node);
  }
  for (const old of held.slice(fresh.length)) old.remove();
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

/** Lines for a shell. One click selects them all. */
export const commandLines = (lines) => lines.length > 0 && el("code.commands", lines.join("\n"));

/** It is cut short to the eye, but one click selects it whole, and a whole id can be looked up. */
export const wholeId = (id) => id && el("code.whole-id.muted", { title: id }, id);

export const badge = (word) => el("span.badge", { "data-state": word }, word);

/** An agent, with enough of its instance's id to tell it from the others. */
export const party = (name, instance) =>
  instance ? [name, el("span.muted", { title: `${name}~${instance}` }, `~${instance.slice(0, 6)}`)] : name;

export const pair = (from, to) =>
  el("span.pair", el("span", from), el("span.muted", " → "), el("span", to));
