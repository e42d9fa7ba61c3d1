// The lists. Each loads the page at a cursor, and names the cursor of the next.

import { get } from "./api.js";
import { waitingCall } from "./confirm.js";
import { badge, commandLines, el, empty, pair, party, table, wholeId } from "./dom.js";
import { NOTHING, clock, count, day, duration, moment, plural, recent } from "./format.js";
import { link } from "./place.js";
import { revokeButton } from "./revoke.js";

// The server reads a bounded stretch of the audit for each call.
const STRETCHES = 5;
const ENOUGH_ROWS = 50;

const ID = /^[0-9a-f]{32}$/;
const BEFORE_INSTANCE = /~(?=[0-9a-f]{20}$)/;

/** `record` is a negotiation's id, or its place in the audit. */
const opener = (record, ...content) => el("a.opens", { href: link({ record }), "data-key": record }, content);

const tag = (text) => text && el("span.tag", text);

const noMatch = (what) => empty(`No ${what} matches`, "Every word must occur. Try fewer.");

const noMatchYet = (...advice) => empty("No match so far", "Choose Older to search further back.", advice);

function suggest({ commands = [], obstacle }) {
  if (!obstacle) return commands.length > 0 && [" To try it, run this where the dashboard runs:", commandLines(commands)];
  return [
    ` The policy would refuse an example: ${obstacle.why}. Commands to try appear here once you `,
    obstacle.rule ? "add this to the policy's rules" : "change that",
    " and run ",
    el("code", "capneg policy set FILE"),
    obstacle.rule ? [":", commandLines([`- ${obstacle.rule}`])] : ".",
  ];
}

const timeCell = (time, now) => el("td.time", { title: moment(time) }, recent(time, now));

const timedTable = (headings, { rows, now }, row) =>
  table(rows.some((each) => day(each.time) !== day(now)) ? "rows.dated" : "rows", headings, rows.map(row));

/** A page of a log, from as many stretches as it takes. */
async function pageOfLog(path, parameters, before) {
  let page = { older: before, rows: [], lost: 0 };
  for (let turn = 0; turn < STRETCHES; turn++) {
    const next = await get(path, { ...parameters, before: page.older });
    page = { ...next, rows: [...page.rows, ...next.rows], lost: page.lost + (next.lost ?? 0) };
    if (page.rows.length >= ENOUGH_ROWS || page.older === null) break;
  }
  return page;
}

async function negotiations({ q, outcome }, before) {
  const page = await pageOfLog("negotiations", { q, outcome }, before);
  const { rows, total, older, now } = page;
  const headings = [["Time", "time"], ["Requester → provider", "who"], ["Outcome", "state"]];
  headings.push(["Agreed, or why not", "what"], ["Id", "id"]);
  const row = (each) =>
    el(
      "tr",
      timeCell(each.time, now),
      el("td.who", opener(each.sequence, pair(party(each.requester ?? "?", each.instance), each.provider ?? "?"))),
      el("td.state", badge(each.outcome)),
      el("td.what", tag(each.kind), each.code ? [el("code", each.code), " ", el("span.muted", each.item)] : each.terms),
      el("td.id", wholeId(each.id)),
    );
  let content = timedTable(headings, page, row);
  if (!total) content = empty("No negotiations yet", "Each decision appears here as it is made.", suggest(page));
  else if (!rows.length) content = older ? noMatchYet(" A whole id or an agent's name is found at once.") : noMatch("negotiation");
  const extent = `${count(rows.length)} of ${plural(total, "record")}${older ? "; there are older ones to read" : ""}`;
  return { content, next: older, extent: total ? extent : "" };
}

async function denials({ q }, before) {
  const page = await pageOfLog("denials", { q }, before);
  const { rows, older, lost, now } = page;
  const headings = [["Time", "time"], ["Caller → provider", "who"], ["Verdict", "state"]];
  headings.push(["Why, and what was called", "what"], ["Grant", "id"]);
  const parties = ({ caller, provider }) =>
    pair(caller ? party(...caller.split(BEFORE_INSTANCE)) : el("span.muted", "unknown"), provider);
  const why = ({ state, code, items, count: times }) =>
    state === "lost"
      ? `${plural(times, "call")} went unrecorded, allowed or denied`
      : [times > 1 && tag(`${count(times)} times`), el("code", code), " ", el("span.muted", items.join(", "))];
  const row = (each) =>
    el(
      "tr",
      timeCell(each.time, now),
      el("td.who", each.grant_id ? opener(each.grant_id, parties(each)) : parties(each)),
      el("td.state", badge(each.state)),
      el("td.what.whole", why(each)),
      el("td.id", wholeId(each.grant_id) ?? el("span.muted", NOTHING)),
    );
  let none = empty("No denied calls", "Guards and gateways report each call that they deny.");
  if (q || older) none = older ? noMatchYet() : noMatch("denied call");
  const gap = `The records of ${plural(lost, "call")} from this period were lost, so denials may be missing.`;
  const content = [el("p.notice", lost > 0 && gap), rows.length ? timedTable(headings, page, row) : none];
  const denied = rows.reduce((sum, each) => sum + (each.state === "lost" ? 0 : each.count), 0);
  return { content, next: older, extent: rows.length || older || before ? plural(denied, "denied call") : "" };
}

function paged({ rows, offset, page, found }, noun) {
  const extent = found > page ? `${count(offset + 1)}–${count(offset + rows.length)} of ` : "";
  return {
    next: offset + page < found ? offset + page : null,
    extent: found ? extent + plural(found, noun) : "",
  };
}

/** For each level above a row, whether a branch of that level goes on below it. */
function branches(rows, index) {
  const { depth } = rows[index];
  const goesOn = (level) => rows.slice(index + 1).find((r) => r.depth <= level)?.depth === level;
  return Array.from({ length: depth }, (_, above) =>
    el(`span.branch${above + 1 === depth ? ".turn" : ""}${goesOn(above + 1) ? ".on" : ""}`),
  );
}

async function grants({ q }, offset) {
  const page = await get("grants", { q, offset });
  const headings = [["Holder → provider", "tree"], ["Agreed", "what"], ["Ends in", "ends"]];
  headings.push(["Id", "id"], [el("span.unseen", "Action"), "action"]);
  const row = (each, index, rows) =>
    el(
      "tr",
      { "data-depth": each.depth },
      el("td.tree", el("div", branches(rows, index), opener(each.sequence, pair(party(each.holder, each.instance), each.provider)))),
      el("td.what", tag(each.skill ? `exchange for ${each.skill}` : each.kind), each.terms),
      el("td.ends", { title: moment(each.expires_at) }, duration(each.expires_at - page.now)),
      el("td.id", wholeId(each.id)),
      el("td.action", revokeButton(each)),
    );
  const id = q.trim().toLowerCase();
  let none = empty("No live grants", "A grant stays here, above those delegated from it, until it expires or is revoked.");
  if (ID.test(id)) none = empty("No live grant has this id", el("a", { href: link({ record: id }) }, "See what became of it"));
  else if (q) none = noMatch("live grant");
  const partial = "There are more grants than this list can hold. A whole id or an agent's name is looked up among all.";
  const content = [
    el("p.notice", !page.complete && partial),
    page.rows.length ? table("rows", headings, page.rows.map(row)) : none,
  ];
  return { content, ...paged(page, "live grant") };
}

function instancesOf({ name, instances, newest_instances: newest }) {
  const line = ({ address, trust, subject, expires_at: until }) =>
    el(
      "li",
      el("a", { href: link({ list: "grants", q: address }), "data-key": address }, el("code", address.slice(name.length))),
      el("span.muted", ` until ${clock(until)}`),
      el("p.muted", `${subject} (${trust})`),
    );
  const more = instances > newest.length && el("li.muted", `and ${count(instances - newest.length)} that joined earlier`);
  const summary = el("summary", { "data-key": `instances ${name}` }, plural(instances, "instance"));
  return instances > 0 && el("details", { "data-of": name }, summary, el("ul", newest.map(line), more));
}

async function agents({ q }, offset) {
  const page = await get("agents", { q, offset });
  const headings = [["Agent", "agent"], ["State", "state"], ["Labels, holds and instances", "what"]];
  headings.push(["Replicas", "number"], ["Enrolled", "id"], ["Show its", "links"]);
  const listOf = (name, list) => ({ href: link({ list, q: name, outcome: "" }), "data-key": `${list} ${name}` });
  const row = ({ name, state, reason, labels, blocked_from: blocks, replicas, standing_until: until, enrolled_at: since, ...rest }) =>
    el(
      "tr",
      el("td.who", el("a.opens", { ...listOf(name, "grants"), "data-key": name }, name)),
      el("td.state", badge(state)),
      el(
        "td.what.whole",
        Object.entries(labels).map(([label, value]) => tag(`${label}=${value}`)),
        [
          reason,
          until * 1000 > Date.now() && `${replicas ? "" : "away, "}offer stands until ${moment(until)}`,
          blocks.length && `blocked from ${blocks.join(", ")}`,
        ]
          .filter(Boolean)
          .join("; "),
        instancesOf({ name, ...rest }),
      ),
      el("td.number", replicas || el("span.muted", NOTHING)),
      el("td.id.muted", day(since)),
      el("td.links", ["grants", "negotiations", "denials"].map((list) => el("a", listOf(name, list), list))),
    );
  const none = q ? noMatch("agent") : empty("No agents yet", "An agent is listed once it is enrolled.", suggest(page));
  const content = page.rows.length ? table("rows", headings, page.rows.map(row)) : none;
  return { content, ...paged(page, "agent") };
}

async function confirmations({ q }, offset) {
  const page = await get("confirmations", { q, offset });
  const none = q
    ? noMatch("call")
    : empty("No call waits", "A call under a ", el("code", "confirm"), " rule stays here until you answer it or it lapses.");
  const content = page.rows.length ? el("ul.waiting", page.rows.map((each) => waitingCall(each, page.now))) : none;
  return { content, ...paged(page, "waiting call") };
}

export const LISTS = {
  negotiations: { load: negotiations, hint: "Agent, tool, reason or id", turns: ["Newer", "Older"] },
  grants: { load: grants, hint: "Agent, tool or id", turns: ["Previous", "Next"] },
  agents: { load: agents, hint: "Name, state or label", turns: ["Previous", "Next"] },
  confirmations: { load: confirmations, hint: "Agent, tool or id", turns: ["Previous", "Next"] },
  denials: { load: denials, hint: "Agent, tool, reason or grant", turns: ["Newer", "Older"] },
};
