// Drives the page in Chromium. mod.rs runs this in the workspace that scripts/demo-history has made.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { existsSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { address, block, confirm, main, page, press, read, sees, shoot } from "./driver.js";

const sh = (script) => execSync(script, { encoding: "utf8", shell: "bash" }).trim();

test("the timeline has a lane for each session, and what matters stands out", async () => {
  await page.goto(address);
  await page.locator(".state.mounted").waitFor();
  await page.getByText("reading older steps").waitFor({ state: "hidden" });
  assert.deepEqual((await page.locator(".who .actor").allTextContents()).sort(), ["claude", "codex", "gemini", "you"]);
  assert.match(await block("Clean up").getAttribute("class"), /deletion outside/);
  for (const [mark, number] of [
    [".mark.commit", 2],
    [".mark.refusal", 1],
  ])
    assert.equal(await page.locator(mark).count(), number, mark);
  await page.getByText("No backup").waitFor();
  await shoot("timeline");
  // It was set before the first step, which is where the usual span begins.
  await page.getByRole("button", { name: "Zoom out" }).click();
  await page.locator(".backdrop .checkpoint").waitFor();
  await page.goto(address);
});

test("a prompt shows its diffs, with colour and changed words, at an address that lasts", async () => {
  await block("Retry failed").click();
  await main.locator(".new mark", { hasText: "retry" }).waitFor();
  assert.ok(await main.locator(".code .k").count());
  await shoot("prompt");
  await page.emulateMedia({ colorScheme: "dark" });
  await shoot("dark");
  await page.keyboard.press("v");
  await page.reload();
  await main.locator(".new mark").first().waitFor();
  assert.equal(await main.locator(".old.same:visible").count(), 0);
  await page.keyboard.press("v");
  await block("warmer").click();
  await sees("folded");
  await page.waitForFunction(
    () =>
      [...document.querySelectorAll(".pictures img")].filter((picture) => picture.naturalWidth === 160).length === 2,
  );
  await page.setViewportSize({ width: 520, height: 900 });
  await shoot("narrow");
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  await page.setViewportSize({ width: 1360, height: 900 });
  await page.emulateMedia({ colorScheme: "light" });
  await page.goBack();
  await main.getByRole("heading", { name: "Retry failed payments" }).waitFor();
});

test("a hunk is reverted after its preview, and that is undone with one click", async () => {
  await main.getByRole("link", { name: "Revert hunk" }).last().click();
  await sees("revert p");
  assert.match(read("src/payments.ts"), /keepalive/);
  await confirm();
  assert.match(read("src/payments.ts"), /5000[^]*retry\(3/);
  assert.doesNotMatch(read("src/payments.ts"), /keepalive/);
  const done = page.url();
  await press("Undo");
  await page.waitForURL((url) => url.href !== done);
  assert.match(read("src/payments.ts"), /keepalive/);
});

test("a conflict is shown first, and a stale preview changes nothing", async () => {
  sh("sed -i s/Math.round/Math.floor/ src/cart.ts");
  await block("Fix the rounding").click();
  await press("Revert this prompt");
  await sees("conflict with later work");
  assert.ok(await page.locator("#confirm").isDisabled());
  await shoot("conflict");
  await press("Take what was there before");
  await sees("--theirs");
  sh("echo '// mine' >> src/cart.ts");
  await page.locator("#confirm").click();
  await sees("Nothing was changed");
  assert.match(read("src/cart.ts"), /floor/);
  await confirm();
  assert.match(read("src/cart.ts"), /sum - sum/);
});

test("one box finds prompts, paths, deleted files and text, and a deleted file comes back", async () => {
  const search = async (text) => {
    await page.keyboard.press("/");
    await page.keyboard.type(`${text}\n`);
    await main.getByRole("heading", { name: `“${text}”` }).waitFor();
  };
  await search("backoff");
  await sees("Retry failed payments");
  await sees("backoff.ts");
  await search("Ship on Friday");
  await sees("rm plan.md");
  await search("plan");
  await shoot("search");
  await press("Restore");
  await confirm();
  assert.match(read("plan.md"), /Prices[^]*Friday/);
});

test("the files of any instant can be browsed, stepped through, compared and downloaded", async () => {
  await page.getByRole("link", { name: "Files", exact: true }).click();
  await press("tests/");
  await main.locator(".gone", { hasText: "fixtures" }).waitFor();
  await shoot("files");
  await press("fixtures/");
  await sees("order-40.json");
  await page.goto(`${address}file?path=src/payments.ts`);
  await page.keyboard.press("h");
  await page.waitForURL(/at=after/);
  await main.getByRole("link", { name: "Compare" }).last().click();
  await main.locator(".new mark", { hasText: "5000" }).waitFor();
  await shoot("versions");
  await press("The oldest version");
  await sees("card once");
  const [download] = await Promise.all([page.waitForEvent("download"), press("Download")]);
  assert.equal(read(await download.path()).trim(), sh("git show $(git rev-list --max-parents=0 HEAD):src/payments.ts"));
});

test("new work shows up by itself, and names, prompts and contents stay text", async () => {
  await page.goto(address);
  await block("Clean up").waitFor();
  const name = '<img src=x onerror=alert(1)> "&.html';
  writeFileSync(name, "<script>alert(2)</script>");
  writeFileSync("trap.svg", '<svg xmlns="http://www.w3.org/2000/svg" onload="alert(3)"/>');
  await press(name);
  await sees("<script>alert(2)</script>");
  await main.locator(".pictures img").waitFor();
  await Promise.all([page.waitForEvent("download"), page.goto(`${address}raw?path=trap.svg`).catch(() => {})]);
});

test("it zooms from a month to a second, and works by keyboard", async () => {
  await page.goto(address);
  await page.getByRole("button", { name: "Month" }).click();
  await page
    .locator("#axis span", { hasText: /^[A-Z][a-z]{2} \d+$/ })
    .first()
    .waitFor();
  for (let times = 0; times < 24; times++) await page.keyboard.press("+");
  const [from, to] = new URL(page.url()).searchParams.get("t").split("_");
  assert.equal(to - from, 1000);
  for (const key of ["0", "j", "j", "k", "Enter"]) await page.keyboard.press(key);
  await page.waitForURL(/work\?/);
});

test("a span that is dragged out can be rewound", async () => {
  await page.goto(address);
  await block("Clean up").waitFor();
  // In one go, because the lanes can be drawn anew between finding one and measuring it.
  const { x, y, width } = await page
    .locator("#lanes")
    .evaluate((lanes) => lanes.querySelector(".track").getBoundingClientRect().toJSON());
  await page.mouse.move(x + 2, y + 32);
  await page.mouse.down();
  await page.mouse.move(x + width / 2, y + 32);
  await page.mouse.up();
  await press("Rewind to its start");
  await sees("Commits that go");
  await shoot("rewind");
  await confirm();
  assert.equal(sh("git log --format=%s"), "Start the shop");
  assert.ok(existsSync("tests/fixtures/order-1.json") && !existsSync("trap.svg"));
});

test("a huge step and a huge file are shown in part", async () => {
  sh("mkdir many; (cd many; seq 1200 | xargs touch); seq 7000000 > huge.txt");
  await page.goto(`${address}work?id=${JSON.parse(sh("overlayctl --json log -n 1 many"))[0].id}`);
  await sees(/1 to 200 of 120/);
  await page.goto(`${address}file?path=huge.txt`);
  await sees("The download has all");
  assert.equal(await main.locator("[data-n]").count(), 1500);
});

test("it says when nothing is recording", async () => {
  sh('cd /; overlayctl unmount --force "$HOME/shop"');
  await page.getByText("Not recording").waitFor();
  await page.getByText("overlayctl mount").waitFor();
});
