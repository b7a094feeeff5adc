// The live page: asks the gateway every two seconds, and says so when it no longer answers.

import {
  capitalized,
  card,
  clock,
  dayAndTime,
  element,
  meter,
  percent,
  show,
  sum,
  table,
  whole,
  words,
} from "./elements.js";
import { fleetCard } from "./fleet.js";
import { plots, poolAside, reasons, tenants, verdict } from "./panels.js";

const POLL_MS = 2_000;
const STEPS_A_MINUTE = 30;
const PATIENCE_MS = 5_000;
const DIAGNOSIS_PATIENCE_MS = 60_000;

/** @param {Snapshot} snapshot @param {Track[]} tracks */
function tiles({ pools, journal }, tracks) {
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
  const refusals = sum(tracks.flatMap((track) => track.steps.map((step) => step.refusals)));
  return element(
    "div.tiles",
    tightest
      ? tile("Lowest headroom", percent(Number(tightest.headroom)), tightest.pool, tightest.binding !== null && "warn")
      : tile("Lowest headroom", "–", "no limits stated yet"),
    tile("Waiting", whole(sum(pools.map((pool) => pool.waiting))), "calls in the queue"),
    tile("In flight", whole(sum(pools.map((pool) => pool.in_flight))), "calls at the API"),
    tile("Refusals", whole(refusals), "in the last 15 minutes", refusals > 0 && "bad"),
    tile("Dead letters", whole(journal.open_letters), "open", journal.open_letters > 0 && "bad"),
  );
}

/** @param {Budget} budget */
function budgetGauge({
  dimension,
  workspace,
  limit,
  headroom,
  debt,
  throttle,
  is_binding,
  outside_share,
  ramp_allowance,
  burst_seconds,
}) {
  const facts = [
    `${whole(limit)} a minute`,
    workspace,
    debt >= 1 && `${whole(debt)} in debt`,
    throttle !== null && `throttled to ${whole(throttle)} after refusals`,
    outside_share >= 0.01 && `others use ${percent(outside_share)}`,
    ramp_allowance !== null && `a ramp allows ${whole(ramp_allowance)}`,
    burst_seconds !== null && `bursts up to ${Number(burst_seconds.toFixed(1))} s of quota`,
  ];
  return element(
    `div.budget.${dimension}${is_binding ? ".binding" : ""}`,
    element(
      "div.heading",
      element("span", capitalized(words(dimension))),
      element("strong", `${percent(headroom)} left`),
    ),
    meter(headroom),
    element("span.muted", facts.filter(Boolean).join(" · ")),
  );
}

/** @param {Named & Partial<Pool>} pool @param {Track["steps"]} steps */
function poolCard(pool, steps = []) {
  const { budgets = [], binding = null, most_in_flight, wait } = pool;
  const isRefusing = steps.slice(-STEPS_A_MINUTE).some((step) => step.refusals > 0);
  const series = [
    { name: "Waiting", color: "warn", values: steps.map((step) => step.waiting), isFilled: true },
    { name: "In flight", color: "neutral", values: steps.map((step) => step.in_flight) },
  ];
  return card(
    pool.pool,
    poolAside(pool, binding, isRefusing),
    !!wait && element("p.wait", `${capitalized(wait.text)}.`),
    budgets.length > 0
      ? element("div.budgets", ...budgets.map(budgetGauge))
      : element("p.muted", "No reply has stated this pool's limits."),
    !!most_in_flight && element("p.muted", `The organization may have ${whole(most_in_flight)} calls in flight.`),
    steps.length > 0 && plots(steps, binding, { title: "Queue", series, format: whole }),
  );
}

/** @param {Pool[]} pools @param {Track[]} tracks */
function poolCards(pools, tracks) {
  /** @param {Named} a */
  const isSameAs = (a) => (/** @type {Named} */ b) => a.pool === b.pool && a.organization === b.organization;
  const resting = tracks.filter((track) => !pools.some(isSameAs(track)));
  return [...pools, ...resting].map((pool) => poolCard(pool, tracks.find(isSameAs(pool))?.steps ?? []));
}

function welcome() {
  return element(
    "section.card.welcome",
    element("h2", "No calls yet"),
    element("p.muted", "Pools appear here as soon as a call goes through this gateway. Run your program through it:"),
    element("code", "paceline exec -- python your_program.py"),
    element(
      "p.muted",
      "Or set ANTHROPIC_BASE_URL to the address that the gateway listens on. To see it work with no key:",
    ),
    element("code", "paceline demo"),
  );
}

/** @param {Findings} findings */
function diagnosisCard({ diagnosis: { pools }, problem }) {
  const nothing = problem ? `The journal cannot be read: ${problem}` : "No calls were recorded in the last hour.";
  const parts = pools.flatMap((pool) => [verdict(pool), pool.cause || pool.remedies.length > 0 ? reasons(pool) : null]);
  return card(
    "Diagnosis",
    element("span.muted", "Last hour"),
    ...parts,
    pools.length === 0 && element("p.muted", nothing),
  );
}

/** @param {Letter[]} letters */
function lettersCard(letters) {
  const rows = letters.map(({ id, at_ms, model, tenant, cause, attempts }) => [
    String(id),
    dayAndTime(at_ms),
    element("div", model, element("div.muted", tenant)),
    words(cause),
    whole(attempts),
  ]);
  return card(
    "Dead letters",
    rows.length > 0 && element("code", "paceline dead-letters list"),
    rows.length > 0
      ? table(["Id", "When", "Model and tenant", "Cause", "Attempts"], rows, 4)
      : element("p.muted", "None. A call that runs out of attempts or time is listed here."),
  );
}

/** @param {Snapshot} snapshot */
function notices({ is_observing, journal, fleet }) {
  return [
    fleet?.is_degraded &&
      element(
        "p.notice.bad",
        "The fleet is degraded: Redis cannot be used, and the log says why. This node keeps to its share of the quota. " +
          "Traffic flows. The other nodes are out of sight, so their figures are out of date.",
      ),
    is_observing && element("p.notice.warn", "Observing only: calls are recorded, but neither paced nor retried."),
    journal.problem !== null &&
      element("p.notice.bad", `Traffic flows, but the journal has a problem: ${journal.problem}`),
    journal.unwritten > 0 && element("p.notice.warn", `Rows missing from the journal: ${whole(journal.unwritten)}.`),
  ];
}

/** @param {string} path @param {number} patience */
async function get(path, patience) {
  // Relative, for a proxy that adds a prefix, and without any password that the page's address holds.
  const reply = await fetch(new URL(path, location.origin + location.pathname), {
    signal: AbortSignal.timeout(patience),
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

/** @param {() => Promise<void>} step */
async function repeat(step) {
  for (;;) {
    if (!document.hidden) await step();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** @type {[Snapshot, Track[]] | undefined} */
let live;
/** @type {Findings | undefined} */
let findings;

function draw() {
  if (!live) return;
  const [snapshot, tracks] = live;
  const pools = poolCards(snapshot.pools, tracks);
  const hasCalls = pools.length + snapshot.journal.open_letters + (findings?.diagnosis.pools.length ?? 0) > 0;
  const recorded = hasCalls && findings;
  show("panels", [
    hasCalls ? tiles(snapshot, tracks) : welcome(),
    element("div.stack", ...pools),
    snapshot.fleet && fleetCard(snapshot.fleet),
    recorded && diagnosisCard(recorded),
    recorded && element("div.columns", tenants(recorded.diagnosis.pools, "Last hour"), lettersCard(recorded.letters)),
  ]);
}

repeat(async () => {
  const latest = await Promise.all([get("api/status", PATIENCE_MS), get("api/history", PATIENCE_MS)]).catch(() => null);
  document.body.classList.toggle("stale", !latest);
  show("state", [latest ? element("span.badge.good", "Live") : element("span.badge.bad", "Disconnected")]);
  if (latest) {
    live = latest;
    show("notices", notices(latest[0]));
    draw();
  } else {
    const since = live ? ` These figures are from ${clock(live[0].at_ms)}.` : "";
    show("notices", [element("p.notice.bad", `The gateway does not answer.${since} Still trying.`)]);
  }
});

// Apart from the rest, which a large journal must not hold up.
repeat(async () => {
  const isFirst = !findings;
  findings = await get("api/diagnosis", DIAGNOSIS_PATIENCE_MS).catch(() => findings);
  if (isFirst) draw();
});
