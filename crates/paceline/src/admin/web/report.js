// The file that `diagnose --html` writes.

import { card, dayAndTime, element, meter, pageData, table, whole } from "./elements.js";
import { plots, poolAside, reasons, spells, verdict } from "./panels.js";
import { show } from "./patch.js";

/** @param {PoolDiagnosis} pool */
function poolReport(pool) {
  const trouble = pool.is_troubled && { tone: "bad", text: pool.is_api_slow ? "The API was slow" : "Calls failed" };
  return card(pool.pool, poolAside(pool, pool.cause, trouble), plots(pool), spells(pool), reasons(pool));
}

/** @param {PoolDiagnosis[]} pools */
function tenants(pools) {
  const rows = pools.flatMap(({ pool, tenants }) =>
    tenants.map((use) => [
      element("div.input_tokens", use.tenant, meter(Math.min(use.share, 1))),
      pool,
      ...[use.attempts, use.input_tokens, use.cache_read_tokens, use.output_tokens].map(whole),
    ]),
  );
  return card(
    "Tenants",
    element("span.muted", "by their share of the limit that binds"),
    table(["Tenant", "Pool", "Calls", "Input", "Cache reads", "Output"], rows, 2),
  );
}

/** @type {Diagnosis} */
const { from_ms, to_ms, pools } = pageData();
document.title = "Paceline diagnosis";
if (pools.length === 0) {
  show("panels", [card("Diagnosis", null, element("p", "No calls were recorded in this time."))]);
} else {
  show("state", [element("span.muted", `${dayAndTime(from_ms)} to ${dayAndTime(to_ms)}`)]);
  show("panels", [
    card("Diagnosis", null, ...pools.map(verdict)),
    ...pools.map(poolReport),
    tenants(pools),
    element("p.muted", "Organizations and keys are masked. This report holds no prompts or replies."),
  ]);
}
