// The panels that the dashboard and the report have in common.

import { capitalized, card, element, meter, percent, sum, table, whole, words } from "./elements.js";
import { plot } from "./plot.js";

const BUDGETS = [
  { name: "Requests", color: "requests" },
  { name: "Input", color: "input_tokens" },
  { name: "Output", color: "output_tokens" },
];
/** Tokens are counted a whole call at a time, so a shorter span shows only noise. */
const THROUGHPUT_SPAN_MS = 10_000;
const TENANTS_SHOWN = 10;

/** @param {Step[]} steps @param {string | null} binding @param {Omit<Plot, "times">} queue */
export function plots(steps, binding, queue) {
  const times = steps.map((step) => step.at_ms);
  /** @param {(step: Step, budget: number) => number | null} value */
  const perBudget = (value) =>
    BUDGETS.map((budget, index) => ({
      ...budget,
      isFilled: budget.color === binding,
      values: steps.map((step) => value(step, index)),
    }));
  const throughput = perBudget((step, budget) => {
    const recent = steps.filter(({ at_ms }) => at_ms <= step.at_ms && at_ms > step.at_ms - THROUGHPUT_SPAN_MS);
    return step.used[budget] === null ? null : sum(recent.map(({ used }) => used[budget] ?? 0)) / recent.length;
  });
  const headroom = perBudget((step, budget) => step.headroom[budget]);
  const refusals = [{ name: "429s and failures", color: "bad", values: steps.map((step) => step.refusals) }];
  return element(
    "div.plots",
    plot({ title: "Headroom", times, series: headroom, format: percent, top: 1 }),
    plot({ title: "Throughput against the limit", times, series: throughput, format: percent, top: 2, limit: 1 }),
    plot({ ...queue, times }),
    plot({ title: "Refusals", times, series: refusals, format: whole, hasBars: true }),
  );
}

/** @param {Named} pool @param {string | null} binding @param {boolean} [isRefusing] */
export function poolAside({ organization }, binding, isRefusing) {
  const unbound = isRefusing
    ? element("span.badge.bad", "Recent refusals")
    : element("span.badge.good", "Nothing binds");
  const badge = binding ? element("span.badge.warn", `Binding: ${words(binding)}`) : unbound;
  return element("div.aside", element("span.muted", organization), badge);
}

/** @param {PoolDiagnosis} pool */
export function verdict({ organization, pool, cause, verdict }) {
  const tone = cause ? "warn" : "good";
  return element(`p.verdict.${tone}`, element("span.muted", organization), element("strong", pool), `: ${verdict}`);
}

/** @param {PoolDiagnosis} pool */
export function reasons({ evidence, remedies }) {
  /** @param {string} title @param {string} tag @param {string[]} lines */
  const list = (title, tag, lines) =>
    lines.length > 0 && element("div", element("h3", title), element(tag, ...lines.map((line) => element("li", line))));
  const advice = remedies.map((remedy) => capitalized(remedy.text));
  return element("div.columns", list("Evidence", "ul", evidence), list("What to change", "ol", advice));
}

/** @param {PoolDiagnosis[]} pools @param {string} period */
export function tenants(pools, period) {
  const uses = pools.flatMap(({ pool, tenants }) => tenants.map((use) => ({ pool, ...use })));
  uses.sort((a, b) => b.input_tokens - a.input_tokens);
  const rows = uses
    .slice(0, TENANTS_SHOWN)
    .map((use) => [
      element("div.input_tokens", use.tenant, meter(use.input_tokens / (uses[0].input_tokens || 1))),
      use.pool,
      ...[use.attempts, use.input_tokens, use.output_tokens].map(whole),
    ]);
  return card(
    "Tenants",
    element("span.muted", period),
    rows.length > 0 ? table(["Tenant", "Pool", "Calls", "Input", "Output"], rows, 2) : element("p.muted", "None yet."),
  );
}
