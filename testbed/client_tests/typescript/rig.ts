// An SDK client at its defaults, a gateway, and the emulator behind it, all on free loopback ports.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import Anthropic from "@anthropic-ai/sdk";

export const BINARY =
  process.env.PACELINE_BINARY ?? fileURLToPath(new URL("../../../target/debug/paceline", import.meta.url));
export const CALL = {
  model: "claude-sonnet-5",
  max_tokens: 4096,
  messages: [{ role: "user" as const, content: "Hello" }],
};

const FREE_PORT = "127.0.0.1:0";
const QUICK_REPLIES = "--first-token-seconds 0.02 --reply-tokens 20";
const QUICK_RETRIES = "first_backoff_seconds = 0.02\nlongest_backoff_seconds = 0.05\n";

interface Stats {
  accepted: number;
  finished: number;
  cancelled: number;
  broken: number;
  in_flight: number;
  input_tokens: number;
  output_tokens: number;
  refusals: Record<string, number>;
}

interface Options {
  flags?: string;
  settings?: string;
  upstream?: string;
  descriptors?: number;
  serveFlags?: string[];
  stateDirectory?: string;
}

/** A test, or whatever else cleans up when it ends. */
export interface Scope {
  after(cleanUp: () => unknown): void;
}

export async function start(t: Scope, options: Options = {}) {
  const { flags, settings = "", upstream, descriptors, serveFlags = [] } = options;
  const emulator = await startEmulator(t, flags);
  const state = options.stateDirectory ?? temporaryDirectory(t);
  const config = join(state, "paceline.toml");
  writeFileSync(config, QUICK_RETRIES + settings);
  // With neither -S nor -H, ulimit sets the hard limit too.
  const limited = descriptors ? ["sh", "-c", `ulimit -n ${descriptors} && exec "$@"`, "sh"] : [];
  const target = ["--upstream", upstream ?? emulator, "--state-dir", state, "--config", config];
  const serve = [...limited, BINARY, "serve", "--admin", FREE_PORT, ...target, ...serveFlags];
  const { url: gateway, announcement, server } = await startServer(t, serve);
  const admin = announcement.match(/http:\/\/[\d.]+:\d+/g)?.at(-1) ?? assert.fail(announcement);

  // The status of every reply that the SDK got, its own retries included.
  const statuses: number[] = [];
  const client = new Anthropic({
    baseURL: gateway,
    apiKey: "sk-test",
    fetch: async (url, init) => {
      const reply = await fetch(url, init);
      statuses.push(reply.status);
      return reply;
    },
  });

  const stats = async () => (await (await fetch(`${emulator}/emulator/stats`)).json()) as Stats;
  const statsOnce = async (condition: (stats: Stats) => boolean) => {
    for (const giveUp = Date.now() + 20_000; ; await sleep(20)) {
      const latest = await stats();
      if (condition(latest)) return latest;
      assert.ok(Date.now() < giveUp, JSON.stringify(latest));
    }
  };
  return { client, statuses, stats, statsOnce, admin, target, server, emulator, state };
}

export async function startEmulator(t: Scope, flags = "") {
  return (await startServer(t, [BINARY, "emulate", ...`${QUICK_REPLIES} ${flags}`.trim().split(" ")])).url;
}

/** Its port is below those that the kernel hands out, since Redis cannot be left to choose one. */
export async function startRedis(t: Scope) {
  let log = "";
  for (let tries = 0; tries < 5; tries++) {
    const port = String(randomInt(10_000, 32_000));
    const flags = ["--bind", "127.0.0.1", "--port", port, "--save", ""];
    const server = spawn("redis-server", flags, { cwd: temporaryDirectory(t) });
    t.after(() => server.kill("SIGKILL"));
    await once(server, "spawn");
    for await (const chunk of server.stdout.iterator({ destroyOnReturn: false })) {
      if ((log += chunk).includes("Ready to accept")) return { url: `redis://127.0.0.1:${port}`, server };
    }
  }
  assert.fail(log);
}

export function temporaryDirectory(t: Scope) {
  const path = mkdtempSync(join(tmpdir(), "paceline-"));
  t.after(() => rmSync(path, { recursive: true, force: true, maxRetries: 5 }));
  return path;
}

async function startServer(t: Scope, [program, ...args]: string[]) {
  const server = spawn(program, [...args, "--listen", FREE_PORT], { stdio: ["ignore", "ignore", "pipe"] });
  t.after(() => server.kill("SIGKILL"));
  let log = "";
  return new Promise<{ url: string; announcement: string; server: typeof server }>((resolve, reject) => {
    server.stderr.on("data", (chunk) => {
      const found = / on (http:\/\/[\d.]+:\d+)\b.*\n/.exec((log += chunk));
      if (found) resolve({ url: found[1], announcement: found[0], server });
    });
    once(server, "close").then(() => reject(new Error(`paceline did not start: ${log}`)), reject);
  });
}
