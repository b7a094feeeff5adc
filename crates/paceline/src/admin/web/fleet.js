// The fleet's panel: its nodes, and what each spends of each pool.

import { card, element, percent, table, whole } from "./elements.js";

/** @param {Fleet["pools"][number]} use */
function fleetUse({ organization, pool, limits, per_minute, nodes }) {
  const rows = [{ name: "All nodes", per_minute }, ...nodes].map(({ name, per_minute }, index) => [
    element(index === 0 ? "strong" : "span", name),
    ...per_minute.map((used, budget) => {
      const limit = limits[budget];
      return limit ? `${whole(used)} (${percent(used / limit)})` : whole(used);
    }),
  ]);
  return element(
    "div",
    element("h3", `Use of ${pool} (${organization}), a minute`),
    table(["Node", "Requests", "Input tokens", "Output tokens"], rows, 1),
  );
}

/** @param {Fleet} fleet */
export function fleetCard({ is_degraded, nodes, pools }) {
  const rows = nodes.map(({ name, waiting, in_flight, silent_seconds }, index) => [
    name,
    whole(waiting),
    whole(in_flight),
    index === 0 ? "this node" : `${whole(silent_seconds)} s ago`,
  ]);
  return card(
    "Fleet",
    is_degraded ? element("span.badge.bad", "Degraded") : element("span.badge.good", "Coordinated"),
    element("p.muted", "Budgets are the fleet's. Queues, plots, diagnosis and dead letters are this node's own."),
    table(["Node", "Waiting", "In flight", "Last heard"], rows, 1),
    ...pools.map(fleetUse),
  );
}
