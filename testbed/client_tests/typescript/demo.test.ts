import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { text } from "node:stream/consumers";
import { test } from "node:test";

import { openPage } from "./browser.ts";
import { BINARY, temporaryDirectory } from "./rig.ts";

test("the demo shows its dashboard, ends with its diagnosis and leaves nothing behind", async (t) => {
  const TMPDIR = temporaryDirectory(t);
  const demo = spawn(BINARY, ["demo", "--json"], { env: { TMPDIR } });
  t.after(() => demo.kill("SIGKILL"));
  const output = text(demo.stdout);
  const [announcement] = await once(demo.stderr, "data");
  const { page } = await openPage(t, /http:\S+/.exec(announcement)?.[0] ?? assert.fail(announcement));
  await page.getByText("Held up by: input tokens").waitFor();

  const { calls, paceline, diagnosis } = JSON.parse(await output);
  const [pool] = diagnosis.pools;
  assert.deepEqual([paceline.finished, pool.cause], [calls, "input_tokens"]);
  assert.equal(pool.attempts, calls + paceline.refusals);
  assert.ok(pool.remedies.some(({ kind }: { kind: string }) => kind === "cache_prefix"));
  assert.deepEqual(readdirSync(TMPDIR), []);
});
