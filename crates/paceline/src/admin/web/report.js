// The file that `diagnose --html` writes.

import { card, dayAndTime, element, show } from "./elements.js";
import { plots, poolAside, reasons, tenants, verdict } from "./panels.js";

/** @param {PoolDiagnosis} pool */
function poolReport(pool) {
  const { start_ms, step_ms, steps } = pool.timeline;
  const timed = steps.map((step, index) => ({ ...step, at_ms: start_ms + index * step_ms }));
  const waits = steps.map((step) => step.mean_wait_seconds);
  const queue = {
    title: "Time in the queue",
    series: [{ name: "Mean wait", color: "warn", values: waits, isFilled: true }],
    format: (/** @type {number} */ seconds) => `${Number(seconds.toFixed(1))} s`,
  };
  return card(
    pool.pool,
    poolAside(pool, pool.cause),
    reasons(pool),
    steps.length > 0 && plots(timed, pool.cause, queue),
  );
}

/** @type {Diagnosis} */
const { from_ms, to_ms, pools } = JSON.parse(document.getElementById("data")?.textContent ?? "");
document.title = "Paceline diagnosis";
if (pools.length === 0) {
  show("panels", [card("Diagnosis", null, element("p", "No calls were recorded in this time."))]);
} else {
  show("state", [element("span.muted", `${dayAndTime(from_ms)} to ${dayAndTime(to_ms)}`)]);
  show("panels", [
    card("Diagnosis", null, ...pools.map(verdict)),
    ...pools.map(poolReport),
    tenants(pools, "Heaviest first"),
    element("p.muted", "Organizations and keys are masked. This report holds no prompts or replies."),
  ]);
}
