// The live page: asks the gateway every two seconds, and says so when it no longer answers.

import { capitalized, card, clock, element, pageData, percent, sum, whole } from "./elements.js";
import { fleetCard } from "./fleet.js";
import { budgetGauge, failureTone, notices, welcome } from "./live.js";
import { plots, poolAside } from "./panels.js";
import { show } from "./patch.js";
import { periodFields, periodInWords, periodLinks, shownPeriod } from "./period.js";
import { budgetsCard, costInWords, diagnosisCard, failuresOf, lettersCard, tenantsCard } from "./recorded.js";

const POLL_MS = 2_000;
const PATIENCE_MS = 5_000;
const OVERVIEW_PATIENCE_MS = 60_000;

/** @type {Snapshot | undefined} */
let snapshot;
/** @type {Overview | undefined} */
let overview;
/** Why there is no overview. @type {string | undefined} */
let journalProblem;

/** @param {Snapshot} snapshot */
function tiles({ pools, journal }) {
  /** @param {string} name @param {string} value @param {string} note @param {string | false} [tone] */
  const tile = (name, value, note, tone) =>
    element(
      "div.card.tile",
      element("h3", name),
      element(`strong.${tone || "plain"}`, value),
      element("span.muted", note),
    );
  const [tightest] = pools
    .filter((pool) => pool.headroom !== null)
    .sort((a, b) => Number(a.headroom) - Number(b.headroom));
  const failures = overview ? failuresOf(overview.total) : 0;
  return element(
    "div.tiles",
    tightest
      ? tile("Least quota left", percent(Number(tightest.headroom)), tightest.pool, tightest.binding !== null && "warn")
      : tile("Least quota left", "–", "no limits stated yet"),
    tile("Waiting", whole(sum(pools.map((pool) => pool.waiting))), "calls in line now"),
    tile("In flight", whole(sum(pools.map((pool) => pool.in_flight))), "calls at the API now"),
    tile("Cost", overview ? costInWords(overview.total) : "–", periodInWords()),
    tile("Refused or failed", overview ? whole(failures) : "–", periodInWords(), failures > 0 && "bad"),
    tile("Dead letters", whole(journal.open_letters), "calls that were given up", journal.open_letters > 0 && "bad"),
  );
}

/** @param {Named & Partial<Pool>} pool @param {PoolDiagnosis | undefined} recorded @param {string | null} failing */
function poolCard(pool, recorded, failing) {
  const { budgets = [], binding = null, most_in_flight, wait } = pool;
  const panel = card(
    pool.pool,
    poolAside(pool, binding, failing && { tone: failing, text: "Calls are failing" }),
    !!wait && element("p.wait", `${capitalized(wait.text)}.`),
    budgets.length > 0
      ? element("div.budgets", ...budgets.map(budgetGauge))
      : element("p.muted", "No reply has stated this model's limits since the gateway started."),
    !!most_in_flight && element("p.muted", `The organization may have ${whole(most_in_flight)} calls in flight.`),
    recorded && plots(recorded),
  );
  panel.dataset.key = `${pool.organization} ${pool.pool}`;
  return panel;
}

/** @param {Snapshot} snapshot */
function poolCards(snapshot) {
  /** @param {Named} a */
  const isSameAs = (a) => (/** @type {Named} */ b) => a.pool === b.pool && a.organization === b.organization;
  const recorded = overview?.diagnosis.pools ?? [];
  const resting = recorded.filter((pool) => !snapshot.pools.some(isSameAs(pool)));
  /** @param {Named & Partial<Pool>} pool */
  const rank = (pool) => (pool.binding ? 0 : recorded.find(isSameAs(pool))?.is_troubled ? 1 : 2);
  const pools = [...snapshot.pools, ...resting].sort((a, b) => rank(a) - rank(b));
  return pools.map((pool) => poolCard(pool, recorded.find(isSameAs(pool)), failureTone(snapshot)));
}

function draw() {
  show("periods", periodLinks());
  if (!snapshot) return;
  const pools = poolCards(snapshot);
  const isNew = pools.length + snapshot.journal.open_letters === 0 && !location.hash;
  show("panels", [
    isNew ? welcome(snapshot, pageData()) : tiles(snapshot),
    !!journalProblem && card("Diagnosis", null, element("p.muted", `There is no history: ${journalProblem}`)),
    ...pools,
    !isNew && overview && diagnosisCard(overview),
    snapshot.tenants.length > 0 && budgetsCard(snapshot.tenants),
    !isNew && overview && tenantsCard(overview),
    snapshot.fleet && fleetCard(snapshot.fleet),
    !isNew && overview && lettersCard(overview.letters, snapshot.journal.open_letters),
  ]);
}

/** @param {string} path @param {number} patience */
function get(path, patience) {
  // Relative, for a proxy that adds a prefix, and without any password that the page's address holds.
  const url = new URL(path, location.origin + location.pathname);
  return fetch(url, { signal: AbortSignal.timeout(patience) }).catch(() => undefined);
}

async function refreshSnapshot() {
  const reply = await get("api/status", PATIENCE_MS);
  const latest = reply?.ok ? await reply.json().catch(() => undefined) : undefined;
  document.body.classList.toggle("stale", !latest);
  if (latest) {
    snapshot = latest;
    const tone = failureTone(latest);
    show("state", [element(`span.badge.${tone ?? "good"}`, tone ? "Calls are failing" : "Live")]);
    show("notices", notices(latest));
    return draw();
  }
  const since = snapshot ? ` These figures are from ${clock(snapshot.at_ms)}.` : "";
  const text =
    reply?.status === 401
      ? `The gateway does not take this admin token.${since} Reload the page to enter another.`
      : `The gateway does not answer.${since} Still trying.`;
  show("state", [element("span.badge.bad", "Disconnected")]);
  show("notices", [element("p.notice.bad", text)]);
}

async function refreshOverview() {
  const asked = location.hash;
  const question = new URLSearchParams({ q: JSON.stringify(shownPeriod()) });
  const reply = await get(`api/overview?${question}`, OVERVIEW_PATIENCE_MS);
  const text = await reply?.text().catch(() => undefined);
  if (!reply || !text || asked !== location.hash || reply.status === 401) return;
  overview = reply.ok ? JSON.parse(text) : undefined;
  journalProblem = reply.ok ? undefined : text;
  draw();
}

/** @param {() => Promise<void>} step */
async function repeat(step) {
  for (;;) {
    if (!document.hidden) await step();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

document.getElementById("fields")?.append(...periodFields());
addEventListener("hashchange", () => {
  // The old period's figures must not stand under the new one's name.
  overview = undefined;
  draw();
  refreshOverview();
});
repeat(refreshSnapshot);
// Apart from the rest, which a large journal must not hold up.
repeat(refreshOverview);
