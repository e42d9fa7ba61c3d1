// How numbers and times are spelled.

export const NOTHING = "–";

const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

export const count = (value) => value.toLocaleString("en");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Rounded down, so that 100% means all. */
export const percent = (share) =>
  share == null ? NOTHING : `${Math.floor(share * 1000 + 1e-9) / 10}%`;

export const rate = (value) =>
  value == null ? NOTHING : `${digits(value, value < 1 ? 2 : 3)}/s`;

export function latency(seconds) {
  if (seconds == null) return NOTHING;
  return seconds < 1 ? `${digits(seconds * 1000, 2)} ms` : `${digits(seconds, 2)} s`;
}

export function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

const two = (number) => String(number).padStart(2, "0");

export function clock(seconds) {
  const time = new Date(seconds * 1000);
  return [time.getHours(), time.getMinutes(), time.getSeconds()].map(two).join(":");
}

export function day(seconds) {
  const time = new Date(seconds * 1000);
  return [time.getFullYear(), time.getMonth() + 1, time.getDate()].map(two).join("-");
}

export const moment = (seconds) => `${day(seconds)} ${clock(seconds)}`;

/** With its day, unless that is today. */
export const recent = (seconds, now) => (day(seconds) === day(now) ? clock : moment)(seconds);
