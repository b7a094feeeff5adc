import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { CALL, start, temporaryDirectory } from "./rig.ts";

const EXAMPLES = new URL("../../../examples/prometheus/", import.meta.url);

function assertPromtoolAccepts(command: string, input = "") {
  const { status, stdout, stderr, error } = spawnSync("promtool", command.split(" "), { input, cwd: EXAMPLES });
  assert.equal(status, 0, error ?? `${stdout}${stderr}`);
}

test("the example alerts are valid, and fire when they should", () => {
  assertPromtoolAccepts("check rules alerts.yml");
  assertPromtoolAccepts("test rules alerts.test.yml");
});

test("every query of the Grafana dashboard is valid", (t) => {
  const { panels } = JSON.parse(readFileSync(new URL("../grafana/paceline.json", EXAMPLES), "utf8"));
  const rules = panels.map(({ targets: [{ expr }] }: { targets: { expr: string }[] }, index: number) => ({
    record: `panel_${index}`,
    expr,
  }));
  const file = join(temporaryDirectory(t), "rules.json");
  writeFileSync(file, JSON.stringify({ groups: [{ name: "panels", rules }] }));
  assertPromtoolAccepts(`check rules ${file}`);
});

test("the metrics are valid whatever a model is called, and have all that the examples use", async (t) => {
  process.env.TEAM_KEY = "sk-test";
  const { client, admin } = await start(t, {
    flags: "--spend-cap-tokens 40",
    settings: `[tenants.'a"b']\nkey_env = ["TEAM_KEY"]\ndaily_budget_usd = 5`,
  });
  const scrape = async () => (await fetch(`${admin}/metrics`)).text();
  assertPromtoolAccepts("check metrics", await scrape());

  await client.messages.create({ ...CALL, model: 'claude-a"} 1\n\\ # b' });
  await assert.rejects(async () => {
    for (let call = 0; call < 10; call++) await client.messages.create(CALL);
  });
  const metrics = await scrape();
  assertPromtoolAccepts("check metrics", metrics);
  assert.match(metrics, /pool="claude-a\\"/);
  const examples = ["alerts.yml", "../grafana/paceline.json"].map((file) => readFileSync(new URL(file, EXAMPLES)));
  for (const [name] of examples.join().matchAll(/paceline_\w+/g)) {
    assert.match(metrics, new RegExp(`^${name}[{ ]`, "m"));
  }
});
