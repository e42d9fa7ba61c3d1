// What is being looked at lives in the address's fragment, so reloading and Back both work.

const CHOICES = {
  list: ["negotiations", "grants", "agents", "confirmations", "denials"],
  range: ["5m", "1h", "24h"],
  outcome: ["", "agreed", "partial", "rejected"],
};

export function place() {
  const given = new URLSearchParams(location.hash.slice(1));
  const found = { q: (given.get("q") ?? "").slice(0, 256), record: given.get("record") ?? "" };
  for (const [name, choices] of Object.entries(CHOICES)) {
    found[name] = choices.find((each) => each === given.get(name)) ?? choices[0];
  }
  return found;
}

export function link(changes) {
  const entries = Object.entries({ ...place(), ...changes });
  return `#${new URLSearchParams(entries.filter(([k, v]) => v && v !== CHOICES[k]?.[0]))}`;
}

export const go = (changes) => location.assign(link(changes));

/** Like `go`, with no new entry in the history. */
export const amend = (changes) => location.replace(link(changes));
