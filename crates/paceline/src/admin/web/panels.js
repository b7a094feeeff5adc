// The panels that the dashboard and the report have in common.

import { capitalized, clock, dayAndTime, element, percent, seconds, sum, whole, words } from "./elements.js";
import { plot } from "./plot.js";

const BUDGETS = [
  { name: "Requests", color: "requests" },
  { name: "Input", color: "input_tokens" },
  { name: "Output", color: "output_tokens" },
];
/** Tokens are counted a whole call at a time, so a shorter span shows only noise. */
const THROUGHPUT_SPAN_MS = 10_000;
const DAY_MS = 86_400_000;

/** @param {PoolDiagnosis} pool */
export function plots({ timeline: { start_ms, step_ms, steps }, cause, spells }) {
  if (steps.length === 0) return null;
  const common = {
    times: steps.map((_, index) => start_ms + index * step_ms),
    marked: spells.map(({ from_ms, to_ms }) => [from_ms, to_ms]),
  };
  /** @param {(budget: number, index: number) => number | null} value */
  const perBudget = (value) =>
    BUDGETS.map((budget, place) => ({
      ...budget,
      isFilled: budget.color === cause,
      values: steps.map((_, index) => value(place, index)),
    }));
  const use = perBudget((budget, index) => {
    const recent = steps.slice(Math.max(0, index + 1 - Math.ceil(THROUGHPUT_SPAN_MS / step_ms)), index + 1);
    return steps[index].used[budget] === null ? null : sum(recent.map(({ used }) => used[budget] ?? 0)) / recent.length;
  });
  const left = perBudget((budget, index) => steps[index].headroom[budget]);
  const waits = { name: "Mean wait", color: "warn", values: steps.map((step) => step.mean_wait_seconds), isFilled: true };
  const failures = { name: "Attempts", color: "bad", values: steps.map((step) => step.refusals) };
  return element(
    "div",
    element(
      "div.plots",
      plot({ ...common, title: "Quota left", series: left, format: percent, top: 1 }),
      plot({ ...common, title: "Use against the limit", series: use, format: percent, top: 2, limit: 1 }),
      plot({ ...common, title: "Time in line", series: [waits], format: seconds }),
      plot({ ...common, title: "Refused or failed", series: [failures], format: whole, hasBars: true }),
    ),
    step_ms > 60_000 &&
      element("p.muted", `Each point shows the worst minute in ${seconds(step_ms / 1_000)}. Busy spells are shaded.`),
  );
}

/** @param {Named} pool @param {string | null} binding @param {{ tone: string, text: string } | null | false | ""} trouble */
export function poolAside({ organization }, binding, trouble) {
  const unbound = trouble
    ? element(`span.badge.${trouble.tone}`, trouble.text)
    : element("span.badge.good", "No limit binds");
  const badge = binding ? element("span.badge.warn", `Held up by: ${words(binding)}`) : unbound;
  return element("div.aside", element("span.muted", organization), badge);
}

/** @param {Spell} spell */
function spellTimes({ from_ms, to_ms }) {
  if (to_ms - from_ms < 120_000) return `${dayAndTime(from_ms)} for ${seconds(Math.ceil((to_ms - from_ms) / 1_000))}`;
  return `${dayAndTime(from_ms)} to ${to_ms - from_ms < DAY_MS ? clock(to_ms).slice(0, 5) : dayAndTime(to_ms)}`;
}

/** @param {PoolDiagnosis} pool */
export function verdict({ organization, pool, cause, is_troubled, verdict, spells }) {
  const judged = spells.find((spell) => spell.is_judged);
  return element(
    `p.verdict.${cause ? "warn" : is_troubled ? "bad" : "good"}`,
    element("span.muted", organization),
    element("strong", pool),
    `: ${judged ? `from ${spellTimes(judged)}, ` : ""}${verdict}`,
  );
}

/** @param {PoolDiagnosis} pool @param {(spell: Spell, text: string) => HTMLElement} [label] */
export function spells({ spells, spells_left_out }, label = (_, text) => element("strong", text)) {
  const items = spells.map((spell) => element("li", label(spell, spellTimes(spell)), `: ${spell.verdict}`));
  const more = spells_left_out > 0 && element("li", `${whole(spells_left_out)} milder ones. Choose a shorter period.`);
  return items.length > 0 && element("div", element("h3", "Busy spells"), element("ul", ...items, more));
}

/** @param {PoolDiagnosis} pool */
export function reasons({ evidence, remedies }) {
  /** @param {string} title @param {string} tag @param {string[]} lines */
  const list = (title, tag, lines) =>
    lines.length > 0 && element("div", element("h3", title), element(tag, ...lines.map((line) => element("li", line))));
  const advice = remedies.map((remedy) => capitalized(remedy.text));
  return element("div.columns", list("Evidence", "ul", evidence), list("What to change", "ol", advice));
}
