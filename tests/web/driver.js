// A page in Chromium, and the few things that every test does with it.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, afterEach } from "node:test";
import { launch } from "./chromium.js";

export const read = (file) => readFileSync(file, "utf8");
export const address = process.env.UI;
const browser = await launch();
export const context = await browser.newContext({
  viewport: { width: 1360, height: 900 },
  deviceScaleFactor: process.env.SCREENSHOTS ? 1.5 : 1,
  hasTouch: true,
});
export const page = await context.newPage();
export const main = page.locator("main");
const mishaps = [];
page.on("pageerror", (error) => mishaps.push(error.message));
page.on("dialog", (dialog) => mishaps.push(`a script ran: ${dialog.message()}`));
page.on("request", (request) => request.url().startsWith(address) || mishaps.push(`it asked for ${request.url()}`));
page.on("console", (message) => message.text().includes("Content Security Policy") && mishaps.push(message.text()));
afterEach(async (test) => {
  if (!test.passed) console.log(`${test.name}\n${page.url()}\n${await page.locator("body").innerText()}`);
  assert.deepEqual(mishaps.splice(0), []);
});
after(() => browser.close());

export const sees = (text) => main.getByText(text).first().waitFor();
export const press = (name) => main.getByRole("link", { name }).or(main.getByRole("button", { name })).first().click();
export const block = (words) => page.locator(`.block[title*="${words}"]`);

export async function shoot(name) {
  if (!process.env.SCREENSHOTS) return;
  await page.waitForTimeout(900);
  await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
}

export async function confirm() {
  await page.locator("#confirm").click();
  await sees("Done, as step");
}
