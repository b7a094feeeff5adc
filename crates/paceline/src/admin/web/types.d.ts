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
  is_binding: boolean;
  outside_share: number;
  ramp_allowance: number | null;
  burst_seconds: number | null;
}

interface Pool extends Named {
  headroom: number | null;
  binding: string | null;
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
}

interface Step {
  at_ms: number;
  used: PerBudget;
  headroom: PerBudget;
  refusals: number;
}

interface Track extends Named {
  steps: (Step & { waiting: number; in_flight: number })[];
}

interface PoolDiagnosis extends Named {
  cause: string | null;
  verdict: string;
  evidence: string[];
  remedies: { text: string }[];
  tenants: { tenant: string; attempts: number; input_tokens: number; output_tokens: number }[];
  timeline: { start_ms: number; step_ms: number; steps: (Omit<Step, "at_ms"> & { mean_wait_seconds: number })[] };
}

interface Diagnosis {
  from_ms: number;
  to_ms: number;
  pools: PoolDiagnosis[];
}

interface Letter {
  id: number;
  at_ms: number;
  model: string;
  tenant: string | null;
  cause: string;
  attempts: number;
}

interface Findings {
  diagnosis: Diagnosis;
  letters: Letter[];
  problem: string | null;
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
  /** The top of the axis. Higher values are cut off. */
  top?: number;
  /** Where to draw the limit. */
  limit?: number;
  hasBars?: boolean;
}
