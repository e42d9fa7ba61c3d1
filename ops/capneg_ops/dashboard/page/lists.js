// The lists. Each loads the page at a cursor, and names the cursor of the next.

import { get } from "./api.js";
import { waitingCall } from "./confirm.js";
import { badge, el, empty, pair, table } from "./dom.js";
import { NOTHING, count, day, duration, moment, plural, recent } from "./format.js";
import { link } from "./place.js";
import { revokeButton } from "./revoke.js";

// The server reads a bounded stretch of the audit for each call.
const STRETCHES = 5;

const opener = (sequence, ...content) =>
  el("a.opens", { href: link({ record: sequence }), "data-key": sequence }, content);

const tag = (text) => text && el("span.tag", text);

const shortId = (id) => el("td.id", el("code.muted", { title: id }, id?.slice(0, 8)));

const noMatch = (what) => empty(`No ${what} matches`, "Every word must occur. Try fewer.");

async function negotiations({ q, outcome }, before) {
  let page = { older: before };
  let read = 0;
  for (let turn = 0; turn < STRETCHES; turn++) {
    page = await get("negotiations", { q, outcome, before: page.older });
    read += page.read;
    if (page.rows.length || page.older === null) break;
  }
  const { rows, total, older, now } = page;
  const headings = [["Time", "time"], ["Requester → provider", "who"], ["Outcome", "state"]];
  headings.push(["Agreed, or why not", "what"], ["Id", "id"]);
  const row = (each) =>
    el(
      "tr",
      el("td.time", { title: moment(each.time) }, recent(each.time, now)),
      el("td.who", opener(each.sequence, pair(each.requester ?? "?", each.provider ?? "?"))),
      el("td.state", badge(each.outcome)),
      el("td.what", tag(each.kind), each.code ? [el("code", each.code), " ", el("span.muted", each.item)] : each.terms),
      shortId(each.id),
    );
  const isDated = rows.some((each) => day(each.time) !== day(now));
  let content = table(isDated ? "rows.dated" : "rows", headings, rows.map(row));
  if (!total) {
    const command = el("code", "capneg request PROVIDER request.yaml");
    content = empty("No negotiations yet", "Each decision appears here as it is made. Try ", command, ".");
  } else if (!rows.length) {
    content = older ? empty("No match so far", "Choose Older to search further back.") : noMatch("negotiation");
  }
  const extent =
    q || outcome
      ? `${count(rows.length)} found in ${count(read)} of ${plural(total, "record")}`
      : `${count(rows.length)} of ${plural(total, "record")}`;
  return { content, next: older, extent: total ? extent : "" };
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
      el("td.tree", el("div", branches(rows, index), opener(each.sequence, pair(each.holder, each.provider)))),
      el("td.what", tag(each.skill ? `exchange for ${each.skill}` : each.kind), each.terms),
      el("td.ends", { title: moment(each.expires_at) }, duration(each.expires_at - page.now)),
      shortId(each.id),
      el("td.action", revokeButton(each)),
    );
  const none = page.total
    ? noMatch("grant")
    : empty("No live grants", "A grant stays here, above those delegated from it, until it expires or is revoked.");
  const partial = "There are more grants than this list can hold. Search for an agent's whole name to see its own.";
  const content = [
    !page.complete && el("p.notice", partial),
    page.rows.length ? table("rows", headings, page.rows.map(row)) : none,
  ];
  return { content, ...paged(page, "live grant") };
}

async function agents({ q }, offset) {
  const page = await get("agents", { q, offset });
  const headings = [["Agent", "who"], ["State", "state"], ["Labels and holds", "what"]];
  headings.push(["Replicas", "number"], ["Enrolled", "id"]);
  const row = ({ name, state, reason, labels, blocked_from: blocks, replicas, standing_until: until, enrolled_at: since }) =>
    el(
      "tr",
      el("td.who", el("a.opens", { href: link({ list: "negotiations", q: name, outcome: "" }), "data-key": name }, name)),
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
      ),
      el("td.number", replicas || el("span.muted", NOTHING)),
      el("td.id.muted", day(since)),
    );
  const none = page.total
    ? noMatch("agent")
    : empty("No agents yet", "Give one its credentials with ", el("code", "capneg enroll NAME"), ".");
  const content = page.rows.length ? table("rows", headings, page.rows.map(row)) : none;
  return { content, ...paged(page, "agent") };
}

async function confirmations({ q }, offset) {
  const page = await get("confirmations", { q, offset });
  const none = page.total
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
};
