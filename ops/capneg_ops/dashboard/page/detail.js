// One negotiation: asked, offered, allowed and agreed side by side, and why they differ.

import { Refused, get } from "./api.js";
import { badge, byId, el, pair, party, show, table } from "./dom.js";
import { NOTHING, moment } from "./format.js";
import { amend, link, place } from "./place.js";
import { revokeButton } from "./revoke.js";

const dialog = byId("detail");
const SIDES = ["asked", "offered", "allowed", "agreed"];
const TONES = new Map([["yes", "good"], ["part", "warn"], ["no", "bad"], ["0", "bad"]]);
const HAS_VERDICTS = /^(tool|skill|feature|read|write):/;
let shown = null;

dialog.addEventListener("close", () => {
  if (dialog.open) return;
  shown = null;
  if (place().record) amend({ record: "" });
});
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());

/** Returns a function that draws. For the open record, it asks only for what can have changed. */
export async function loadDetail() {
  const { record: name } = place();
  if (!name) return () => dialog.close();
  const known = shown?.name === name ? shown : null;
  let record = known;
  let problem = null;
  try {
    const parameters = known ? { sequence: known.sequence } : { [name.length === 32 ? "id" : "sequence"]: name };
    record = { ...known, ...(await get(known ? "standing" : "negotiation", parameters)), name };
  } catch (error) {
    if (error instanceof Refused) throw error;
    problem = error.message;
  }
  return () => {
    if (place().record !== name) return;
    shown = record;
    if (dialog.dataset.record !== name) dialog.replaceChildren();
    dialog.dataset.record = name;
    const content = record ? sheet(record, problem) : [heading(`Record ${name}`), notice("It cannot be shown", problem)];
    show(dialog, el("div.sheet", content));
    if (!dialog.open) dialog.showModal();
  };
}

const notice = (title, problem) => el("p.notice", { role: "alert" }, problem && `${title}: ${problem}.`);

function heading(...title) {
  const close = el("button", { "data-key": "close", autofocus: "", click: () => dialog.close() }, "Close");
  return el("header", el("h2", { id: "detail-title" }, title), close);
}

const section = (title, ...content) => el("section", el("h3", title), content);

const definitions = (entries) =>
  el("dl", entries.filter(Boolean).map(([name, ...value]) => [el("dt", name), el("dd", value)]));

function sheet(record, problem) {
  const { requester, provider, outcome, tier, findings, terms, calls, digests } = record;
  const isTiered = findings.some((finding) => finding.tier);
  return [
    heading(pair(party(requester, record.instance), provider), " ", badge(outcome)),
    notice("Not up to date", problem),
    facts(record),
    section(tier ? `Side by side, for fallback ${tier}` : "Side by side", survey(record)),
    findings.length > 0 && section("Why", el("ul.findings", findings.map((f) => finding(f, isTiered || tier)))),
    terms.length > 0 && section("The grant", definitions(terms)),
    calls.length > 0 && section("Each call", definitions(calls.map(([name, rules]) => [name, callRules(rules)]))),
    el(
      "details",
      el("summary", "The request, and the digests of the inputs"),
      el("pre", JSON.stringify(record.request, null, 2)),
      definitions(Object.entries(digests).map(([name, digest]) => [name, el("code", digest ?? NOTHING)])),
    ),
  ];
}

const callRules = (rules) =>
  el("ul.calls", rules.map(({ tool, text, left }) => el("li", tool && [el("code", tool), " "], text, left && [" ", el("strong", left)])));

function facts(record) {
  const { id, requester: holder, provider, ancestors, revocation } = record;
  const tree = link({ list: "grants", q: id, record: "" });
  const denials = link({ list: "denials", q: id, record: "" });
  let standing = record.expires_at && `expired ${moment(record.expires_at)}`;
  if (revocation) {
    const { time, reason, detail } = revocation;
    standing = `revoked ${moment(time / 1000)}: ${reason}${detail && ` (${detail})`}`;
  } else if (record.live) {
    standing = [
      el("span", `live until ${moment(record.expires_at)}`),
      " ",
      el("a", { href: tree, "data-key": "tree" }, "Show its tree"),
      revokeButton({ id, holder, provider }),
    ];
  }
  return definitions([
    ["id", el("code", id)],
    record.instance && ["instance", el("code", `${holder}~${record.instance}`), `, which joined as ${record.subject}, trusted by ${record.trust}`],
    ["decided", moment(record.time), record.cached && ", from the cache"],
    ancestors.length && [
      record.skill ? "exchanged" : "delegated",
      `through ${ancestors.map((each) => each.holder).join(" → ")}`,
      record.skill && `, to serve ${record.skill}`,
    ],
    standing && ["grant", standing],
    standing && ["calls", el("a", { href: denials, "data-key": "denials" }, "Show those denied")],
  ]);
}

function survey({ survey: rows, survey_note: note }) {
  if (!rows.length) return el("p.muted", `There is nothing to compare: ${note}.`);
  const cell = (row, side) => {
    const tone = HAS_VERDICTS.test(row.item) && TONES.get(row[side]);
    const text = row[side] === "-" ? NOTHING : row[side];
    // Word by word, so that a version such as 2025-06-18 does not break at a hyphen.
    const words = text.split(" ").map((word, index) => [index > 0 && " ", el("span", word)]);
    return el(tone ? `td.verdict.${tone}` : "td", words);
  };
  const line = (row) =>
    el("tr", el("th", { scope: "row" }, el("code", row.item)), SIDES.map((side) => cell(row, side)));
  const headings = ["Item", "Asked", "Offered", "Allowed", "Agreed"].map((text) => [text, "side"]);
  return table("survey", headings, rows.map(line));
}

function finding({ severity, item, code, tier, rule, message, fix }, isTiered) {
  const tags = [code, rule && `rule ${rule}`, isTiered && `tier ${tier}`].filter(Boolean);
  return el(
    "li",
    { "data-state": severity },
    el("p", el("code", item), " ", tags.map((text) => el("span.tag", text))),
    el("p", el("span.unseen", `${severity}: `), message),
    fix && el("p.muted", "Fix: ", fix),
  );
}
