// What is always in view: the charts, the workers and the reasons for refusals.

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { badge, byId, commandLines, el, empty, show, table } from "./dom.js";
import { NOTHING, count, duration, latency, moment, percent, plural, rate, recent } from "./format.js";
import { link } from "./place.js";

const OUTAGES_LISTED = 5;
const AGENTS_NAMED = 3;
const GAP_SHOWN_SECONDS = 7 * 86400;
const CAUSES = new Map([
  ["audit_full", "the audit is full"],
  ["redis_unavailable", "Redis is unavailable"],
  ["store_unavailable", "JetStream is unavailable"],
  ["disk_full", "the disk is full"],
  ["worker_clock", "a worker's clock is wrong"],
  ["clock_off", "a worker's clock differs from NATS's"],
  ["audit_filling", "the audit is over 80% full"],
  ["disk_low", "the disk is over 85% full"],
  ["archiver_silent", "no archiver reports"],
  ["archiver_failing", "the archiver fails"],
  ["no_report", "no worker reported"],
  ["busy", "workers are overloaded"],
  ["overloaded", "workers shed messages"],
  ["timeout", "workers time out"],
  ["internal", "workers meet a fault; read their logs"],
]);

const spelled = (causes) => causes.map((cause) => CAUSES.get(cause) ?? cause).join(", ");

const key = (tone, ...words) => el(`span.key.${tone}`, words);

const failures = ({ negotiations, outcomes }) =>
  negotiations - (outcomes.agreed ?? 0) - (outcomes.partial ?? 0);

const charts = [
  {
    id: "success",
    title: "Success rate",
    lines: [["partial", "warn"], ["success", "good"]],
    ceiling: 1,
    spell: percent,
    caption: (f) => [
      key("good", `${count(f.negotiations - failures(f))} of ${count(f.negotiations)} granted`),
      key("warn", count(f.outcomes.partial ?? 0), " partial"),
    ],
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
    caption: (f) => plural(f.decisions, "decision"),
    silence: "No decisions",
  },
].map((spec) => new Chart(spec));

byId("charts").append(...charts.map((chart) => chart.node));

export async function loadOverview(range) {
  const overview = await get("overview", { range });
  const { traffic, outages, workers, counting, gaps, disk, waiting, now } = overview;
  return () => {
    for (const chart of charts) chart.update(traffic, outages);
    showHealth(overview);
    showCounting(counting, now);
    showStore(gaps.at(-1), disk, now);
    showOutages(outages, now);
    show(byId("waiting"), waiting > 0 && el("span.badge.warn", count(waiting)));
    show(byId("workers"), workerTable(workers, overview.commands, now));
    show(byId("refusals"), unserved(traffic), refusalList(traffic, counting));
  };
}

/** Nothing is then known of the workers. */
export function showNoOverview({ cause }) {
  const words = el("strong", "Failing: JetStream does not answer the dashboard");
  show(byId("health"), cause === "store_unavailable" && el("span.light.bad", words));
}

function showCounting(counting, now) {
  byId("counting").hidden = !counting;
  if (!counting) return;
  const { since, problem } = counting;
  show(
    byId("counting"),
    el("strong", problem ? `Cannot finish counting: ${problem}. ` : "Still counting. "),
    since < now ? `The figures before ${recent(since, now)} are incomplete.` : "The figures are incomplete.",
  );
}

function showOutages(outages, now) {
  byId("outages").hidden = !outages.length;
  const items = outages.slice(-OUTAGES_LISTED).reverse().map(({ from, until, cause }) =>
    el(
      "li.note",
      el("strong", recent(from, now)),
      until < now ? ` for ${duration(until - from)}` : " until now",
      el("span.muted", `: ${spelled([cause])}`),
    ),
  );
  const earlier = outages.length - items.length;
  show(byId("outages"), el("h2", "Outages"), el("ol", items), earlier > 0 && el("p.note.muted", `And ${count(earlier)} earlier.`));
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

function showHealth({ workers, health, since, now }) {
  const { causes, warnings, limited, shed, is_known: isKnown } = health;
  const having = (state) => workers.filter((worker) => worker.state === state).length;
  const [up, silent] = [having("up"), having("silent")];
  const tone = causes.length || (isKnown && !up) ? "bad" : !isKnown ? "faint" : silent || warnings.length ? "warn" : "good";
  const trouble = [
    causes.length > 0 && `Failing: ${spelled(causes)}`,
    warnings.length > 0 && `Warning: ${spelled(warnings)}`,
  ];
  const words = up ? `${plural(up, "worker")} up` : isKnown ? "No worker is up" : "Looking for workers";
  const naming = (what, agents) =>
    agents.length > 0 && ` · ${what}: ${agents.slice(0, AGENTS_NAMED).join(", ")}${agents.length > AGENTS_NAMED ? " and others" : ""}`;
  show(
    byId("health"),
    el(`span.light.${tone}`, trouble.map((text) => text && [el("strong", text), " · "]), words, silent > 0 && `, ${silent} silent`),
    naming("Turned away under load", shed),
    naming("Held back by a limit", limited),
    since && el("span.muted.since", `recorded since ${recent(since, now)}`),
  );
}

function workerTable(workers, commands, now) {
  if (!workers.length) {
    return empty("No worker has been heard", "Nothing is granted until one runs.", commandLines(commands));
  }
  const isItsOwn = (condition) => /clock|unavailable/.test(condition);
  const rows = workers.map(({ host, pid, state, uptime, heard, served, conditions }) => [
    el(
      "tr",
      el("td.name", el("div", el("span.clip", { title: host }, host), el("span.muted", `/${pid}`))),
      el("td.state", badge(state), el("span.muted", " ", duration(state === "up" ? uptime : now - heard))),
      el("td.number", served === null ? NOTHING : count(served)),
    ),
    conditions.some(isItsOwn) && el("tr", el("td.muted.clip", { colspan: 3 }, spelled(conditions.filter(isItsOwn)))),
  ]);
  return table("workers", [["Host/process", "name"], ["State", "state"], ["Served", "number"]], rows);
}

const tally = (counts) =>
  counts.map(([name, times], index) => [index > 0 && ", ", `${count(times)} `, el("code", name)]);

/** What left no record in the audit. */
function unserved({ total: { outcomes }, failures: reasons, limited, shed }) {
  const undecided = ["invalid", "unavailable"]
    .filter((outcome) => outcomes[outcome])
    .map((outcome) => `${count(outcomes[outcome])} ${outcome}`);
  const others = reasons.filter(([reason]) => reason !== "rate_limited");
  return [
    undecided.length > 0 && el("p.note.muted", `Failed with no decision: ${undecided.join(", ")}.`),
    others.length > 0 && el("p.note.bad", "Messages not served: ", tally(others), "."),
    shed.length > 0 && el("p.note.muted", "Turned away under load: ", tally(shed), "."),
    limited.length > 0 && el("p.note.muted", "Messages past a limit: ", tally(limited), "."),
    outcomes.limited > 0 && el("p.note.muted", `${plural(outcomes.limited, "negotiation")} gave up at a limit, not counted in the charts.`),
  ];
}

function refusalList({ refusals, total: { outcomes } }, counting) {
  if (!refusals.length) return counting ? empty("Still counting") : empty("No refusals", "None in this time range.");
  const items = refusals.map(({ code, count: times, item, has_others: hasOthers }) => {
    const href = link({ list: "negotiations", q: code, outcome: "rejected", record: "" });
    return el(
      "li",
      el(
        "a",
        { href, "data-key": code },
        el("code", code),
        el("span.number", count(times)),
        el("span.clip.muted", item, hasOthers && " and others"),
        el("meter", { value: times, max: outcomes.rejected, "aria-hidden": "true" }),
      ),
    );
  });
  return [el("ol.reasons", items), el("p.note.muted", `${plural(outcomes.rejected, "refusal")} in this time range.`)];
}
