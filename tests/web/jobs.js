// The page while agents go on working. mod.rs runs this in a repository, under its own mount and under a home's.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Agent, sh } from "./agent.js";
import { address, block, confirm, context, main, page, press, read, sees, shoot } from "./driver.js";

const [one, two] = [new Agent("one"), new Agent("two")];
const open = (id) => page.goto(`${address}work?id=${id}`);

test("an open prompt follows its agent, and keeps what has been opened and closed", async () => {
  await open("p1");
  await sees("That did not work");
  await one.prompt("Count in words", "sed -i 's/^a3$/three/' src/a.txt; sed -i 's/^b3$/three/' src/b.txt");
  await main.locator(".new", { hasText: "three" }).first().waitFor();
  await main.locator("summary", { hasText: "b.txt" }).locator(".letter").click();
  await one.call("sed -i 's/^a20$/twenty/' src/a.txt");
  await sees("twenty");
  await main.locator(".new", { hasText: "twenty" }).waitFor();
  assert.equal(await main.locator("details[open]").count(), 1);
  await sees("2 paths changed");
  await block("2 paths, new").waitFor();
});

test("a drag can start on a block, or by touch, and its span keeps its band and its times", async () => {
  await two.prompt("Add notes", "echo notes > notes.md");
  const touch = await context.newCDPSession(page);
  const drags = {
    async mouse(x, y) {
      await page.mouse.move(x, y);
      await page.mouse.down();
      await page.mouse.move(x + 200, y, { steps: 3 });
      await page.mouse.up();
    },
    async finger(x, y) {
      for (const by of [0, 50, 200])
        await touch.send("Input.dispatchTouchEvent", {
          type: by ? "touchMove" : "touchStart",
          touchPoints: [{ x: x + by, y }],
        });
      await touch.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
    },
  };
  for (const drag of Object.values(drags)) {
    await page.goto(address);
    await block("Count in words").waitFor();
    const { x, y } = await page.evaluate(() =>
      document.querySelector(".block[title*=Count]").getBoundingClientRect().toJSON(),
    );
    await drag(x + 3, y + 12);
    await page.waitForURL(/span\?/);
    await page.locator(".backdrop .band").waitFor();
    const asked = ["from", "to"].map((name) => Math.round(new URL(page.url()).searchParams.get(name).slice(1) * 1000));
    const told = await main.locator(".eyebrow time").evaluateAll((all) => all.map((it) => Date.parse(it.dateTime)));
    assert.deepEqual(told, asked);
  }
  await shoot("span");
});

test("no span in the address stops the page, and hidden lanes are counted", async () => {
  for (const span of ["1_Infinity", "1e300_1e301", "-5", "9_3", "1e18", "x_y"]) {
    await page.goto(`${address}?t=${span}`);
    await page.locator("#axis span").first().waitFor();
  }
  await page.setViewportSize({ width: 1360, height: 180 });
  await page.getByRole("button", { name: /↓ \d+ more lane/ }).click();
  await page.setViewportSize({ width: 1360, height: 900 });
  await page.getByRole("button", { name: /more lane/ }).waitFor({ state: "hidden" });
});

test("a moved checkpoint's old marker opens its old instant", async () => {
  sh("overlayctl checkpoint here; sleep 1; echo later > later.md; overlayctl checkpoint here");
  await page.goto(`${address}?t=30000`);
  await page.getByText("here (moved since)").click({ position: { x: 3, y: 5 } });
  await sees("files as of");
  const time = await main.locator(".eyebrow time").getAttribute("datetime");
  assert.equal(sh(`overlayctl diff ${time} --name-status | grep -c later.md`), "1");
});

test("a hunk is the one that was shown, while its agent keeps working", async () => {
  sh("seq 60 > count");
  await open(await one.prompt("Mark two lines", "sed -i '30s/$/x/; 50s/$/x/' count"));
  const stale = await main.getByRole("link", { name: "Revert hunk" }).last().getAttribute("href");
  await one.call("sed -i '5s/$/y/' count");
  await page.goto(new URL(stale, address).href);
  await main.locator(".old", { hasText: "50x" }).waitFor();
  await sees("Mark two lines");
  await one.call("sed -i '15s/$/y/' count");
  await page.locator("#confirm").click();
  await sees("Nothing was changed");
  assert.equal(sh("grep '[xy]' count | xargs"), "5y 15y 30x 50x");
  await confirm();
  assert.equal(sh("grep '[xy]' count | xargs"), "5y 15y 30x");
  await page.keyboard.press("u");
  await sees("has been undone");
  assert.equal(sh("grep '[xy]' count | xargs"), "5y 15y 30x 50x");
});

test("Cancel leaves all previews, a lost request can be repeated, and the transcript stays", async () => {
  const id = await two.prompt("Shout", "sed -i 's/^c[59]$/&!/; s/^c30$/&!/' src/c.txt");
  sh("sed -i 's/^c5!$/mine/; s/^c30!$/mine/' src/c.txt");
  const transcript = read(two.transcript);
  await open(id);
  await press("Revert this prompt");
  await press("Keep what is there now");
  await sees("Choose a side for 1 conflict");
  await shoot("conflicts");
  const preview = page.url();
  await page.keyboard.press("Escape");
  await page.waitForURL(/work\?/);
  await page.goto(preview);
  await press("Cancel");
  await page.waitForURL(/work\?/);
  await page.goto(preview);
  await main.getByRole("link", { name: "Take what was there before", exact: true }).last().click();
  await main.locator(".new", { hasText: "c9" }).waitFor();
  await shoot("chosen");
  await page.route(/preview/, (route) => route.abort(), { times: 1 });
  await page.locator("#confirm").click();
  await sees("got no answer");
  await confirm();
  assert.equal(sh("sed -n '5p; 9p; 30p' src/c.txt | xargs"), "mine c9 c30");
  assert.equal(read(two.transcript), transcript);
  sh("overlayctl undo");
  await sees("has been undone since");
});
