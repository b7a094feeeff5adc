// How the gateway stands at this moment.

import { capitalized, dollars, element, meter, percent, sum, whole, words } from "./elements.js";

/** From this share of failures on, the page is red and not amber. */
const MANY_FAILURES = 0.1;

/** The tone of the last minute's failures, if it had any. @param {Snapshot} snapshot */
export function failureTone({ last_minute: { finished, failed } }) {
  const failures = sum(Object.values(failed));
  if (failures === 0) return null;
  return failures >= MANY_FAILURES * (failures + finished) ? "bad" : "warn";
}

/** @param {Snapshot} snapshot */
function failureNotice(snapshot) {
  const { finished, failed } = snapshot.last_minute;
  const reasons = Object.entries(failed).sort((a, b) => b[1] - a[1]);
  const failures = sum(Object.values(failed));
  const why = reasons.map(([blame, count]) => (reasons.length > 1 ? `${blame} (${whole(count)})` : blame));
  const text = `In the last minute, ${whole(failures)} of ${whole(failures + finished)} attempts failed because of`;
  return failures > 0 && element(`p.notice.${failureTone(snapshot)}`, `${text} ${why.join(" and ")}.`);
}

/** @param {Snapshot} snapshot */
export function notices(snapshot) {
  const { is_observing, journal, fleet } = snapshot;
  return [
    failureNotice(snapshot),
    fleet?.is_degraded &&
      element(
        "p.notice.bad",
        "The fleet is degraded: Redis cannot be used, and the log says why. This node " +
          (fleet.nodes.length > 1 ? "keeps to its share of the quota. " : "paces as if it were alone. ") +
          "Traffic flows. The other nodes are out of sight, so their figures are out of date.",
      ),
    is_observing && element("p.notice.warn", "Observing only: calls are recorded, but neither paced nor retried."),
    journal.problem !== null &&
      element("p.notice.bad", `Traffic flows, but the journal has a problem: ${journal.problem}`),
    journal.unwritten > 0 && element("p.notice.warn", `Rows missing from the journal: ${whole(journal.unwritten)}.`),
  ];
}

/** @param {Budget} budget */
export function budgetGauge(budget) {
  const { dimension, limit, headroom, debt, throttle, outside_share, ramp_allowance, burst_seconds } = budget;
  const facts = [
    `${whole(limit)} a minute`,
    budget.workspace,
    debt >= 1 && `${whole(debt)} in debt`,
    throttle !== null && `slowed to ${whole(throttle)} after refusals`,
    outside_share >= 0.01 && `other clients use ${percent(outside_share)}`,
    ramp_allowance !== null && `the API allows ${whole(ramp_allowance)} while use is rising`,
    burst_seconds !== null && `at most ${Number(burst_seconds.toFixed(1))} s of it at once`,
  ];
  return element(
    `div.budget.${dimension}${budget.is_binding ? ".binding" : ""}`,
    element(
      "div.heading",
      element("span", capitalized(words(dimension))),
      element("strong", `${percent(headroom)} left`),
    ),
    meter(headroom),
    element("span.muted", facts.filter(Boolean).join(" · ")),
  );
}

/** @param {number} spent @param {number | null} budget */
export function spentOf(spent, budget) {
  if (budget === null) return dollars(spent);
  const share = spent >= budget ? 1 : spent / budget;
  const tone = share === 1 ? "bad" : share >= 0.8 ? "warn" : "neutral";
  const text = `${dollars(spent)} of ${dollars(budget)}${share === 1 ? ", spent" : ""}`;
  return element(`div.spent.${tone}`, text, meter(share));
}

/** @param {Snapshot} snapshot @param {string} gatewayUrl */
export function welcome({ holds_key }, gatewayUrl) {
  // A gateway that listens on every address is reached by the name that this page was.
  const url = gatewayUrl.replace(/0\.0\.0\.0|\[::\]/, location.hostname);
  return element(
    "section.card.welcome",
    element("h2", "No calls yet"),
    element("p.muted", "Point your program at this gateway, and its calls appear here:"),
    element("code", `export ANTHROPIC_BASE_URL=${url}`),
    element("p.muted", holds_key ? "Give it your team's token as its API key:" : "On this machine, this does the same:"),
    element("code", holds_key ? "export ANTHROPIC_API_KEY=sk-paceline-…" : "paceline exec -- python your_program.py"),
  );
}
