// Lets scripts/agent_trials/page.py use the page in Chromium. Each line of input is an action with
// its arguments, and is answered with a line: the text of the view.

import { createInterface } from "node:readline";
import { launch } from "./chromium.js";

const browser = await launch();
const page = await browser.newPage({ viewport: { width: 1360, height: 900 } });
const main = page.locator("main");

const actions = {
  open: (address) => page.goto(address),
  await: (text) => main.getByText(text).first().waitFor(),
  press: (name) => main.getByRole("link", { name, exact: true }).click(),
  confirm: () => page.locator("#confirm").click(),
  "revert hunk": (line) => main.locator(".hunk", { hasText: line }).getByRole("link", { name: "Revert hunk" }).click(),
  // A tab that is out of sight does not follow new work.
  hide: () => page.evaluate(() => Object.defineProperty(document, "hidden", { value: true })),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...words] = JSON.parse(line);
  await actions[name](...words).catch(async (cause) => {
    throw new Error(await main.innerText(), { cause });
  });
  await page.locator("body:not(.busy)").waitFor();
  console.log(JSON.stringify(await main.textContent()));
}
await browser.close();
