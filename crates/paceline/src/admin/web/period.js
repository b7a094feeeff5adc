// The choice of the period that the dashboard shows. It is kept in the page's address, so a link shows the same.

import { dayAndTime, element } from "./elements.js";

const HOUR_MS = 3_600_000;
/** @type {[string, number][]} */
const PERIODS = [
  ["15 minutes", HOUR_MS / 4],
  ["hour", HOUR_MS],
  ["24 hours", 24 * HOUR_MS],
  ["7 days", 7 * 24 * HOUR_MS],
  ["31 days", 31 * 24 * HOUR_MS],
];

/** @returns {Shown} */
export function shownPeriod() {
  const [first, second] = location.hash.slice(1).split("-").map(Number);
  if (second > first) return { since_ms: first, until_ms: second };
  return { last_ms: first > 0 ? first : HOUR_MS };
}

export function periodInWords() {
  const shown = shownPeriod();
  if ("since_ms" in shown) return `${dayAndTime(shown.since_ms)} to ${dayAndTime(shown.until_ms)}`;
  return `last ${PERIODS.find(([, ms]) => ms === shown.last_ms)?.[0] ?? `${shown.last_ms / 60_000} minutes`}`;
}

/** @param {string} text @param {number[]} times A length, or a start and an end. */
export function periodLink(text, ...times) {
  const link = element("a", text);
  const target = `#${times.join("-")}`;
  link.setAttribute("href", target);
  if (target === (location.hash || `#${HOUR_MS}`)) link.setAttribute("aria-current", "true");
  return link;
}

export function periodLinks() {
  return PERIODS.map(([name, ms]) => periodLink(`Last ${name}`, ms));
}

/** Made once, so that a refresh never disturbs someone's typing. */
export function periodFields() {
  const inputs = [document.createElement("input"), document.createElement("input")];
  for (const input of inputs) {
    input.type = "datetime-local";
    input.addEventListener("change", () => {
      const [since, until] = inputs.map(({ value }) => new Date(value).getTime());
      const end = until || Date.now();
      if (since < end) location.hash = `${since}-${end}`;
    });
  }
  return [element("label", "From", inputs[0]), element("label", "to", inputs[1])];
}
