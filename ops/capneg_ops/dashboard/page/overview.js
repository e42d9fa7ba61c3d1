// What is always in view: the charts, the workers and the reasons for refusals.

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { badge, byId, el, empty, show, table } from "./dom.js";
import { count, duration, latency, moment, percent, plural, rate, recent } from "./format.js";
import { link } from "./place.js";

const FILLING = 0.8;
const GAP_SHOWN_SECONDS = 7 * 86400;
const CAUSES = new Map([
  ["audit_full", "the audit is full"],
  ["redis_unavailable", "Redis is unavailable"],
  ["store_unavailable", "JetStream is unavailable"],
  ["busy", "workers are overloaded"],
  ["timeout", "workers time out"],
  ["internal", "workers meet a fault; read their logs"],
]);

const key = (tone, ...words) => el(`span.key.${tone}`, words);

const failures = ({ negotiations, outcomes }) =>
  negotiations - (outcomes.agreed ?? 0) - (outcomes.partial ?? 0);

const charts = [
  {
    id: "success",
    title: "Success rate",
    lines: [["success", "good"]],
    ceiling: 1,
    spell: percent,
    caption: (f) => `${count(f.negotiations - failures(f))} of ${count(f.negotiations)} granted`,
    silence: "No negotiations",
  },
  {
    id: "latency",
    title: "Time to agreement",
    lines: [["p99", "faint"], ["p95", "second"], ["p50", "main"]],
    spell: latency,
    caption: (f) => [
      key("main", "p50"),
      key("second", "p95 ", latency(f.p95)),
      key("faint", "p99 ", latency(f.p99)),
    ],
    silence: "No agreements",
  },
  {
    id: "throughput",
    title: "Throughput",
    lines: [["per_second", "main"], ["failed_per_second", "bad"]],
    spell: rate,
    caption: (f) => [
      key("main", count(f.negotiations), " in all"),
      key("bad", count(failures(f)), " failed"),
    ],
    silence: "No negotiations",
  },
  {
    id: "cache",
    title: "Cache hit rate",
    lines: [["cache_hits", "main"]],
    ceiling: 1,
    spell: percent,
    caption: (f) => plural(f.lookups, "look-up"),
    silence: "No look-ups",
  },
].map((spec) => new Chart(spec));

byId("charts").append(...charts.map((chart) => chart.node));

export async function loadOverview(range) {
  const { traffic, workers, health, refusals, gaps, disk, waiting, now } = await get("overview", { range });
  return () => {
    for (const chart of charts) chart.update(traffic);
    showHealth(workers, health, traffic, now);
    showStore(gaps.at(-1), disk, now);
    show(byId("waiting"), waiting > 0 && el("span.badge.warn", count(waiting)));
    show(byId("workers"), workerTable(workers, now));
    show(byId("refusals"), refusalList(refusals, traffic.total));
  };
}

function showStore(gap, disk, now) {
  const isRecent = gap && now - gap.began / 1000 < GAP_SHOWN_SECONDS;
  const since = gap?.lost_since ? `from ${moment(gap.lost_since / 1000)} ` : "";
  byId("store").hidden = !disk && !isRecent;
  show(
    byId("store"),
    disk && el("strong", `Storage is failing: ${disk}. `),
    isRecent && [
      el("strong", "The store went back in time"),
      `: ${gap.cause}. What was written ${since}until ${moment(gap.began / 1000)} may be lost, `,
      "and all earlier grants are void.",
    ],
  );
}

function showHealth(workers, { causes, audit_fill: fill }, { since, start }, now) {
  const having = (state) => workers.filter((worker) => worker.state === state).length;
  const [up, silent] = [having("up"), having("silent")];
  const isEarly = !workers.length && now - since < 3;
  const tone = isEarly ? "faint" : !up || causes.length ? "bad" : silent || fill > FILLING ? "warn" : "good";
  const trouble = causes.length
    ? `Failing: ${causes.map((cause) => CAUSES.get(cause) ?? cause).join(", ")}`
    : fill > FILLING && `The audit is ${percent(fill)} full`;
  const words = isEarly ? "Listening for workers" : up ? `${plural(up, "worker")} up` : "No worker is up";
  show(
    byId("health"),
    el(`span.light.${tone}`, trouble && [el("strong", trouble), " · "], words, silent > 0 && `, ${silent} silent`),
    since > start && el("span.muted.since", `figures since ${recent(since, now)}`),
  );
}

function workerTable(workers, now) {
  if (!workers.length) {
    return empty("No worker has been heard", "Start one with ", el("code", "capneg worker"), ".");
  }
  const rows = workers.map(({ host, pid, state, uptime, heard, negotiations }) =>
    el(
      "tr",
      el("td.name", el("div", el("span.clip", { title: host }, host), el("span.muted", `/${pid}`))),
      el("td.state", badge(state), el("span.muted", " ", duration(state === "up" ? uptime : now - heard))),
      el("td.number", count(negotiations)),
    ),
  );
  return table("workers", [["Host/process", "name"], ["State", "state"], ["Served", "number"]], rows);
}

function refusalList({ rows, total, among, complete }, { outcomes, failures: unserved }) {
  const undecided = ["invalid", "unavailable"]
    .filter((outcome) => outcomes[outcome])
    .map((outcome) => `${count(outcomes[outcome])} ${outcome}`);
  const reasons = unserved.map(([reason, times], index) => [index > 0 && ", ", `${count(times)} `, el("code", reason)]);
  const also = [
    undecided.length > 0 && el("p.note.muted", `Failed with no decision: ${undecided.join(", ")}.`),
    reasons.length > 0 && el("p.note.bad", "Messages not served: ", reasons, "."),
  ];
  if (!rows.length) {
    return [also, complete ? empty("No refusals", "None in this time range.") : empty("Still counting")];
  }
  const items = rows.map(({ code, count: times, item, items: kinds }) => {
    const href = link({ list: "negotiations", q: code, outcome: "rejected", record: "" });
    return el(
      "li",
      el(
        "a",
        { href, "data-key": code },
        el("code", code),
        el("span.number", count(times)),
        el("span.clip.muted", item, kinds > 1 && ` and ${count(kinds - 1)} more`),
        el("meter", { value: times, max: total, "aria-hidden": "true" }),
      ),
    );
  });
  const extent = `In this time range, among the last ${count(among)} decisions.${complete ? "" : " Still counting."}`;
  return [also, el("ol.reasons", items), el("p.note.muted", extent)];
}
