// The JSON that the gateway sends.

/** Requests, input and output. */
type PerBudget = (number | null)[];

interface Named {
  organization: string;
  pool: string;
}

interface Budget {
  dimension: string;
  workspace: string | null;
  limit: number;
  headroom: number;
  debt: number;
  throttle: number | null;
  is_binding: boolean;
  outside_share: number;
  ramp_allowance: number | null;
  burst_seconds: number | null;
}

interface Pool extends Named {
  headroom: number | null;
  binding: string | null;
  wait: { text: string } | null;
  waiting: number;
  in_flight: number;
  most_in_flight: number | null;
  budgets: Budget[];
}

interface Fleet {
  is_degraded: boolean;
  nodes: { name: string; waiting: number; in_flight: number; silent_seconds: number }[];
  pools: (Named & { limits: PerBudget; per_minute: number[]; nodes: { name: string; per_minute: number[] }[] })[];
}

interface Snapshot {
  at_ms: number;
  is_observing: boolean;
  journal: { unwritten: number; problem: string | null; open_letters: number };
  pools: Pool[];
  fleet: Fleet | null;
  holds_key: boolean;
  last_minute: { finished: number; failed: Record<string, number> };
  tenants: Tenant[];
}

interface Tenant {
  name: string;
  in_flight: number;
  spent_today_usd: number;
  spent_this_month_usd: number;
  daily_budget_usd: number | null;
  monthly_budget_usd: number | null;
}

interface Step {
  used: PerBudget;
  headroom: PerBudget;
  refusals: number;
  mean_wait_seconds: number;
}

interface Spell {
  from_ms: number;
  to_ms: number;
  verdict: string;
  is_judged: boolean;
}

interface PoolDiagnosis extends Named {
  cause: string | null;
  is_troubled: boolean;
  is_api_slow: boolean;
  verdict: string;
  evidence: string[];
  remedies: { text: string }[];
  tenants: ({ tenant: string } & Record<"attempts" | "input_tokens" | "cache_read_tokens" | "output_tokens" | "share", number>)[];
  timeline: { start_ms: number; step_ms: number; steps: Step[] };
  spells: Spell[];
  spells_left_out: number;
}

interface Diagnosis {
  from_ms: number;
  to_ms: number;
  pools: PoolDiagnosis[];
}

interface Letter {
  id: number;
  ended_ms: number;
  model: string;
  tenant: string | null;
  cause: string;
  history: { attempt: number }[];
}

interface Use {
  calls: number;
  input_tokens: number;
  cache_write_tokens: number;
  cache_read_tokens: number;
  output_tokens: number;
  cost_usd: number | null;
  priced_cost_usd: number;
  mean_wait_seconds: number;
  longest_wait_seconds: number;
  refusals: number;
  failures: number;
  turned_away: number;
  over_budget: number;
}

type Shown = { last_ms: number } | { since_ms: number; until_ms: number };

interface Overview {
  diagnosis: Diagnosis;
  total: Use;
  tenants: (Use & { tenant: string })[];
  tenants_left_out: number;
  letters: Letter[];
}

interface Series {
  name: string;
  /** A class that sets its colour. */
  color: string;
  values: (number | null)[];
  isFilled?: boolean;
}

interface Plot {
  title: string;
  times: number[];
  series: Series[];
  format: (value: number) => string;
  /** For an axis that is not the time of day. */
  formatX?: (value: number) => string;
  /** The top of the axis. Higher values are cut off. */
  top?: number;
  /** Where to draw the limit. */
  limit?: number;
  hasBars?: boolean;
  /** The starts and ends of the stretches to shade. */
  marked?: number[][];
}

type Unit = "count" | "share" | "seconds";

interface SheetPlot {
  title: string;
  xs: number[];
  x_unit: Unit;
  series: Series[];
  unit: Unit;
  top: number | null;
  limit: number | null;
}

type Block =
  | { kind: "verdict"; content: { tone: string; text: string } }
  | { kind: "list"; content: string[] }
  | { kind: "table"; content: { heads: string[]; rows: string[][]; first_numeric: number } }
  | { kind: "plots"; content: SheetPlot[] };

interface Sheet {
  title: string;
  subject: string;
  cards: [string, Block[]][];
}
