// What the journal holds of the period that is shown.

import { card, dayAndTime, dollars, element, seconds, table, whole, words } from "./elements.js";
import { spentOf } from "./live.js";
import { reasons, spells, verdict } from "./panels.js";
import { periodInWords, periodLink } from "./period.js";

/** A link to a busy spell shows this much on either side of it. */
const SPELL_MARGIN_MS = 120_000;

/** @param {Use} use */
export function costInWords({ cost_usd, priced_cost_usd }) {
  if (cost_usd !== null) return dollars(cost_usd);
  return priced_cost_usd > 0 ? `over ${dollars(priced_cost_usd)}` : "unknown";
}

/** @param {Overview} overview */
export function diagnosisCard({ diagnosis: { pools } }) {
  /** @param {Spell} spell @param {string} text */
  const link = ({ from_ms, to_ms }, text) => periodLink(text, from_ms - SPELL_MARGIN_MS, to_ms + SPELL_MARGIN_MS);
  const parts = pools.flatMap((pool) => [
    verdict(pool),
    spells(pool, link),
    (pool.is_troubled || pool.remedies.length > 0) && reasons(pool),
  ]);
  return card(
    "Diagnosis",
    element("span.muted", periodInWords()),
    ...parts,
    pools.length === 0 && element("p.muted", "No calls were recorded in this period."),
  );
}

/** @param {Overview} overview */
export function tenantsCard({ tenants, tenants_left_out }) {
  const tokens = ["Input", "Cache writes", "Cache reads", "Output"];
  const heads = ["Tenant", "Cost", "Calls", ...tokens, "Mean wait", "Longest wait", "Failed"];
  const rows = tenants.map((use) => [
    use.tenant,
    costInWords(use),
    ...[use.calls, use.input_tokens, use.cache_write_tokens, use.cache_read_tokens, use.output_tokens].map(whole),
    ...[use.mean_wait_seconds, use.longest_wait_seconds].map(seconds),
    whole(failuresOf(use)),
  ]);
  return card(
    "Tenants",
    element("span.muted", periodInWords()),
    rows.length > 0 ? table(heads, rows, 1) : element("p.muted", "None in this period."),
    tenants_left_out > 0 &&
      element("p.muted", `${whole(tenants_left_out)} more cost less. To list them all, run paceline usage.`),
  );
}

/** @param {Use} use */
export const failuresOf = (use) => use.refusals + use.failures + use.turned_away + use.over_budget;

/** @param {Tenant[]} tenants */
export function budgetsCard(tenants) {
  const rows = tenants.map((tenant) => [
    tenant.name,
    spentOf(tenant.spent_today_usd, tenant.daily_budget_usd),
    spentOf(tenant.spent_this_month_usd, tenant.monthly_budget_usd),
    whole(tenant.in_flight),
  ]);
  return card(
    "Budgets",
    element("span.muted", "days and months in UTC"),
    table(["Tenant", "Today", "This month", "In flight"], rows, 3),
  );
}

/** @param {Letter[]} letters @param {number} open */
export function lettersCard(letters, open) {
  const rows = letters.map(({ id, ended_ms, model, tenant, cause, history }) => [
    element("div", model, element("div.muted", tenant)),
    dayAndTime(ended_ms),
    words(cause),
    String(id),
    whole(history.filter((step) => step.attempt > 0).length),
  ]);
  return card(
    "Dead letters",
    rows.length > 0 && element("code", "paceline dead-letters list"),
    rows.length > 0
      ? table(["Model and tenant", "When", "Cause", "Id", "Attempts"], rows, 3)
      : element("p.muted", "None. A call that runs out of attempts or time is listed here."),
    open > rows.length && element("p.muted", `These are the newest ${rows.length} of ${whole(open)}.`),
  );
}
