import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";

import type Anthropic from "@anthropic-ai/sdk";
import type { Page } from "playwright-core";

import { openPage } from "./browser.ts";
import { BINARY, CALL, start, startRedis, temporaryDirectory } from "./rig.ts";

const MARKUP = "</script><img src=x onerror=alert(1)>{data}";
const PHONE = { width: 390, height: 740 };
const PLOTS = ["Quota left", "Use against the limit", "Time in line", "Refused or failed"];

function callAs(client: Anthropic, tenant: string, call = CALL) {
  return client.messages.create(call, { headers: { "paceline-tenant": tenant } });
}

async function assertFitsAPhone(page: Page) {
  await page.setViewportSize(PHONE);
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), PHONE.width);
}

test("the dashboard goes from empty to live to stale, and loads nothing from elsewhere", async (t) => {
  const { client, admin, server } = await start(t, { flags: "--itpm 6000" });
  const { page, panel, requests, complaints } = await openPage(t, admin);
  await panel("No calls yet").getByText(`ANTHROPIC_BASE_URL=${client.baseURL}`).waitFor();

  // Two of these spend the budget, and the third waits for most of a minute.
  const large = { ...CALL, messages: [{ role: "user" as const, content: "word ".repeat(2_700) }] };
  await callAs(client, MARKUP, large);
  const waiting = Promise.allSettled([1, 2, 3].map(() => callAs(client.withOptions({ maxRetries: 0 }), "b", large)));
  const pool = panel(CALL.model);
  await pool.getByText("Held up by: input tokens").waitFor();
  await pool.locator(".wait", { hasText: /waits about .*: the input tokens budget must refill/ }).waitFor();
  await pool.locator(".binding", { hasText: "6,000 a minute" }).waitFor();
  for (const name of PLOTS) await pool.getByRole("img", { name, exact: true }).waitFor();
  await pool.locator("path.line.input_tokens[d^=M]").first().waitFor({ state: "attached" });
  await panel("Diagnosis").locator(".verdict", { hasText: CALL.model }).waitFor();
  await panel("Tenants").getByText(MARKUP).waitFor();
  assert.equal(await page.locator("img").count(), 0);

  const background = () => page.evaluate("getComputedStyle(document.body).backgroundColor");
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await assertFitsAPhone(page);
  assert.deepEqual(complaints, []);
  assert.deepEqual([...new Set(requests.map((url) => new URL(url).origin))], [admin]);

  server.kill("SIGKILL");
  await waiting;
  await page.getByRole("alert").getByText("The gateway does not answer. These figures are from").waitFor();
  await page.locator(".stale main").getByText("6,000 a minute", { exact: true }).waitFor();
});

test("a dead letter is listed, with its names as text", async (t) => {
  const { client, admin } = await start(t, { flags: "--overload-chance 1", settings: "max_attempts = 6" });
  await assert.rejects(callAs(client, MARKUP, { ...CALL, model: "claude-<img src=x>" }));
  const { page, panel, complaints } = await openPage(t, admin);
  const row = panel("Dead letters").getByRole("row", { name: "overloaded" });
  await row.getByText(MARKUP).waitFor();
  await row.getByText("claude-<img src=x>").waitFor();
  await panel("claude-<img src=x>").getByText("Calls are failing").waitFor();
  assert.equal(await page.locator(".good").count(), 0);
  assert.equal(await page.locator("img").count(), 0);
  await assertFitsAPhone(page);
  assert.deepEqual(complaints, []);
});

test("a fleet's nodes and their use are listed, with names as text, and a lost Redis is announced", async (t) => {
  const redis = await startRedis(t);
  const { admin, emulator } = await start(t, { serveFlags: ["--redis", redis.url] });
  const other = await start(t, { upstream: emulator, serveFlags: ["--redis", redis.url, "--node-name", MARKUP] });
  await other.client.messages.create(CALL);
  const { page, panel, complaints } = await openPage(t, admin);
  await panel("Fleet").getByText("Coordinated").waitFor();
  await panel("Fleet").getByRole("row", { name: "s ago" }).getByText(MARKUP).waitFor();
  await panel("Fleet").getByRole("row", { name: "%)" }).getByText(MARKUP).waitFor();
  assert.equal(await page.locator("img").count(), 0);
  await assertFitsAPhone(page);

  redis.server.kill("SIGKILL");
  await page.getByRole("alert").getByText("The fleet is degraded").waitFor();
  assert.deepEqual(complaints, []);
});

test("a browser gets in with the token as its password, and sees that calls are only observed", async (t) => {
  const { admin } = await start(t, { serveFlags: ["--observe", "--admin-token", "sesame"] });
  const { page } = await openPage(t, admin, { httpCredentials: { username: "", password: "sesame" } });
  await page.getByText("Observing only").waitFor();
  assert.equal((await fetch(admin)).status, 401);
});

test("another website is refused, but may link to the dashboard", async (t) => {
  const { admin } = await start(t);
  const site = createServer((_, reply) =>
    reply.setHeader("content-type", "text/html").end(`<a href="${admin}">Go</a>`),
  );
  t.after(() => site.close().closeAllConnections());
  await once(site.listen(0, "127.0.0.1"), "listening");
  const { page, panel } = await openPage(t, `http://127.0.0.1:${(site.address() as AddressInfo).port}`);
  for (const mode of ["cors", "no-cors"] as const) {
    await assert.rejects(page.evaluate(({ url, mode }) => fetch(url, { mode }), { url: `${admin}/metrics`, mode }));
  }
  await page.getByRole("link").click();
  await panel("No calls yet").waitFor();
});

test("the report is one file with plots, and names no key", async (t) => {
  const { client, admin, target } = await start(t);
  await client.messages.create(CALL);
  await callAs(client, MARKUP);
  await (await openPage(t, admin)).panel("Tenants").getByText(MARKUP).waitFor();
  const file = join(temporaryDirectory(t), "report.html");
  execFileSync(BINARY, ["diagnose", "--html", file, ...target], { stdio: "pipe" });
  assert.doesNotMatch(readFileSync(file, "utf8"), /sk-test|Hello/);

  const url = pathToFileURL(file).href;
  const { page, panel, requests, complaints } = await openPage(t, url);
  await panel("Diagnosis").getByText("nothing binds").waitFor();
  for (const name of PLOTS) await panel(CALL.model).getByRole("img", { name, exact: true }).waitFor();
  await page.getByRole("img", { name: "Quota left" }).hover();
  await page.locator(".legend .requests", { hasText: /^\d+%$/ }).waitFor();
  await panel("Tenants").getByText(MARKUP).waitFor();
  await panel("Tenants")
    .getByText(/^key-[\da-f]{6}$/)
    .waitFor();
  await assertFitsAPhone(page);
  assert.deepEqual([requests, complaints], [[url], []]);
});

test("after a restart the page shows what happened before it, and any earlier period", async (t) => {
  const first = await start(t, { flags: "--server-error-chance 1", settings: "max_attempts = 3" });
  await assert.rejects(callAs(first.client, "nightly"));
  first.server.kill("SIGTERM");
  await once(first.server, "close");
  const { admin } = await start(t, { upstream: first.emulator, stateDirectory: first.state });
  const { page, panel, complaints } = await openPage(t, admin);
  await panel("Diagnosis").locator(".verdict.warn", { hasText: "server errors" }).waitFor();
  await page.locator(".tile", { hasText: "Refused or failed" }).getByText("3", { exact: true }).waitFor();
  await panel(CALL.model).locator("path.bars[d^=M]").waitFor({ state: "attached" });
  await page.getByRole("link", { name: "Last 31 days" }).click();
  await panel("Tenants").getByText("last 31 days").waitFor();
  await panel("Tenants").getByText("nightly").waitFor();
  await page.getByLabel("From").fill("2020-01-01T00:00");
  await page.getByLabel("to", { exact: true }).fill("2020-01-02T00:00");
  await panel("Diagnosis").getByText("No calls were recorded in this period.").waitFor();
  assert.deepEqual(complaints, []);
});

test("on a phone under live traffic nothing is cut off, and scrolling, selection and hover last", async (t) => {
  const settings = "[tenants.search]\nworkspaces = ['wrkspc_1']\ndaily_budget_usd = 5";
  const { client, admin } = await start(t, { settings });
  const traffic = setInterval(() => callAs(client, "a-team-with-a-very-long-name".repeat(3)).catch(() => {}), 100);
  t.after(() => clearInterval(traffic));
  const { page, panel, complaints } = await openPage(t, admin, { viewport: PHONE });
  await panel("Budgets").getByText("$0.00 of $5.00").waitFor();
  const calls = panel("Tenants").locator("td[data-heading=Calls]");
  await calls.waitFor();
  await panel(CALL.model).getByRole("heading").selectText();
  await page.getByRole("img", { name: "Time in line" }).hover();
  const scrolled = await page.evaluate("scrollY");
  await calls.filter({ hasNotText: await calls.innerText() }).waitFor();

  assert.ok(Number(scrolled) > 0);
  assert.deepEqual(await page.evaluate("[scrollY, String(getSelection()).trim()]"), [scrolled, CALL.model]);
  assert.equal(await page.locator(".moment:not(:empty)").count(), 1);
  const isCutOff = "(node) => node.getBoundingClientRect().right > innerWidth";
  assert.equal(await page.evaluate(`[...document.querySelectorAll("body *")].filter(${isCutOff}).length`), 0);
  assert.deepEqual(complaints, []);
});
