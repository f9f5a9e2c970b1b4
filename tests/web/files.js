// Drives a file's view in Chromium, from another time zone than the server's. files.rs makes the history.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { launch } from "./chromium.js";

const { UI, TOP, BETWEEN, SCREENSHOTS } = process.env;
const browser = await launch();
const page = await browser.newPage({ timezoneId: "Asia/Tokyo", viewport: { width: 1360, height: 700 } });
const main = page.locator("main");
after(() => browser.close());

test("the margin says who wrote each line, and leads to the prompt", async () => {
  await page.goto(`${UI}file?path=${TOP}cart.js`);
  await main.locator('[data-n="2"] .margin', { hasText: "Round the total" }).waitFor();
  assert.equal(await main.locator('[data-n="1"] .margin').textContent(), "older than history");
  if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/blame.png` });
  await main.locator('[data-n="5"] .margin').click();
  await main.getByRole("heading", { name: "Add <b>tax</b>" }).waitFor();
  await main.locator(".file", { hasText: "cart.js" }).getByRole("link", { name: "Versions" }).click();
  await main.locator(".line.current", { hasText: "Add <b>tax</b>" }).waitFor();
});

test("a typed time is read in the browser's zone, and its version is restored", async () => {
  await page.goto(`${UI}files?path=${TOP}`);
  await main.getByRole("link", { name: "later" }).waitFor();
  await main.getByLabel("Instant").fill(BETWEEN);
  await page.keyboard.press("Enter");
  await main.getByRole("link", { name: "Rewind to this" }).waitFor();
  assert.ok((await main.locator(".eyebrow time").textContent()).includes(BETWEEN.slice(11, 19)));
  assert.equal(await main.getByRole("link", { name: "later" }).count(), 0);
  await main.getByRole("link", { name: "cart.js" }).click();
  await main.getByRole("link", { name: "Restore this version" }).click();
  await page.locator("#confirm").click();
  await main.getByText("Done, as step").waitFor();
  assert.equal(
    readFileSync("cart.js", "utf8"),
    "export function total(items) {\n  return Math.round(sum(items));\n}\n",
  );
});
