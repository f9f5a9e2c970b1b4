// The page while agents go on working. mod.rs runs this in a repository, under its own mount and under a home's.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { test } from "node:test";
import { Agent, ask, sh } from "./agent.js";
import { address, block, confirm, context, main, page, press, read, sees, shoot } from "./driver.js";

const [one, two] = [new Agent("one"), new Agent("two")];
const choose = (name) => main.getByRole("link", { name, exact: true });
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
  await choose("Keep what is there now").first().click();
  await sees("Choose a side for 1 conflict");
  await shoot("conflicts");
  const preview = page.url();
  await page.keyboard.press("Escape");
  await page.waitForURL(/work\?/);
  await page.goto(preview);
  await press("Cancel");
  await page.waitForURL(/work\?/);
  await page.goto(preview);
  await choose("Take what was there before").last().click();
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

const row = (words) => main.locator(".queue .line", { hasText: words });
const stateOf = (id) => ask("log --prompts").find((it) => it.id === id).state;

async function pressOn(words, key) {
  await row(words).locator(".item").focus();
  await page.keyboard.press(key);
}

test("it opens on what is new in all worktrees, which is accepted or reverted by key", async () => {
  await page.goto(address);
  await row("Count in words").waitFor();
  await page.keyboard.press("A");
  await sees("Nothing is new");
  assert.equal(stateOf("p1"), "accepted");
  sh("git worktree add -q ../side");
  const far = await new Agent("far", "../side").prompt("Work on the side", "echo far > far.md");
  const near = await one.prompt("Write an essay", "echo essay > essay.md");
  await row("Work on the side").getByText("~/side").waitFor();
  await row("Write an essay").waitFor();
  await shoot("new");
  await pressOn("Write an essay", "a");
  await sees(`Accepted ${near}.`);
  assert.equal(stateOf(near), "accepted");
  await page.keyboard.press("r");
  await sees(`Revert prompt ${far}`);
  await page.keyboard.press("y");
  await sees("Done, as step");
  assert.ok(!existsSync("../side/far.md") && existsSync("essay.md"));
  await page.goto(address);
  await one.call("echo more >> essay.md");
  await row("Write an essay").waitFor();
  assert.equal(await row("Work on the side").count(), 0);
});

test("a prompt is retried, with its files and its conversation", async () => {
  await pressOn("Write an essay", "t");
  await sees("still running");
  await confirm();
  assert.ok(!existsSync("essay.md"));
  await shoot("retried");
  const id = (await page.locator("#resume code").textContent()).split(" ").at(-1);
  const conversation = sh(`cat ~/.claude/projects/*/${id}.jsonl`);
  assert.ok(conversation.includes("Mark two lines") && !conversation.includes("Write an essay"));
});

test("two forks of a prompt are lanes, are compared, and one is merged as it was shown", async () => {
  const id = await two.prompt("Pick a colour", "echo grey > colour");
  for (const [name, isAfter] of [
    ["red", false],
    ["blue", true],
  ]) {
    await page.goto(address);
    await pressOn("Pick a colour", "f");
    if (isAfter) await press("After it");
    await sees(`${isAfter ? "after" : "before"} ${id}`);
    await main.getByLabel("Directory").fill(".");
    await page.keyboard.press("Enter");
    await sees("No fork was made");
    await main.getByLabel("Directory").fill(`~/${name}`);
    await page.keyboard.press("Enter");
    await sees(`Forked into ~/${name}`);
    await page.locator("#resume").waitFor();
    assert.equal(existsSync(`../${name}/colour`), isAfter);
    await new Agent(name, `../${name}`).prompt(`Try ${name}`, `echo ${name} > colour; echo ${name} > ${name}.md`);
  }
  await page.locator(".row.forked .block[title*='Try blue']").waitFor();
  assert.deepEqual(await page.locator(".row.fork .who").allTextContents(), ["red", "blue"]);
  await press("Compare");
  for (const word of ["red", "blue"]) await main.locator(".new", { hasText: word }).first().waitFor();
  await sees("red.md is unchanged in blue");
  await shoot("compare");
  sh("echo reddish > ../red/red.md");
  await main.locator(".new", { hasText: "reddish" }).waitFor();
  await press("Merge");
  await sees("Merge ~/blue into");
  await main.locator(".old", { hasText: "grey" }).waitFor();
  sh("echo navy > ../blue/colour");
  await page.locator("#confirm").click();
  await sees("Nothing was changed");
  assert.equal(read("colour"), "grey\n");
  await confirm();
  assert.equal(sh("cat colour blue.md | xargs"), "navy blue");
  await page.locator(".mark.merge").waitFor();
  await page.goto(`${address}forks`);
  await pressOn("~/red", "m");
  await sees("both have made a file of this name");
  assert.deepEqual(await main.locator(".sides pre").allTextContents(), ["navy\n", "red\n"]);
  await choose("Keep what is there now").first().click();
  await sees("--ours");
  await confirm();
  assert.equal(sh("cat colour red.md | xargs"), "navy reddish");
  await page.locator(".mark.merge").nth(1).waitFor();
  await page.keyboard.press("u");
  await page.locator(".mark.merge").nth(1).waitFor({ state: "detached" });
  assert.ok(!existsSync("red.md"));
});

test("a removed worktree's prompt is found, and is reverted where it was merged", async () => {
  sh("git worktree add -q ../aside");
  const agent = new Agent("aside", "../aside");
  const id = await agent.prompt("Commit aside", "echo aside > aside.md; git add aside.md; git commit -qm aside");
  await page.goto(`${address}search?q=commit+ASIDE`);
  await press("Commit aside");
  await sees("1 path changed");
  assert.equal(await main.getByText("outside").count(), 0);
  sh("git reset -q; git merge -q aside; git worktree remove --force ../aside");
  await open(id);
  await press("Revert this prompt");
  await confirm();
  assert.ok(!existsSync("aside.md"));
  assert.equal(stateOf(id), "reverted");
  await open(id);
  await main.locator(".eyebrow .tag", { hasText: "reverted" }).waitFor();
  await page.locator(".block.reverted:not(.outside)[title*='Commit aside']").waitFor();
});

test("Deleted and a file's versions follow new work, which takes no click and no typed text away", async () => {
  sh("echo first > note");
  await page.goto(`${address}deleted`);
  sh("rm note");
  await main.locator(".item", { hasText: "rm note" }).first().click();
  await sees("Restore this version");
  sh("echo second > note");
  await main.locator("aside .line", { hasText: "echo second" }).getByText("current").waitFor();
  assert.equal(await main.locator(".listing code").textContent(), "first");
  await main.locator("h1 a").last().click();
  await main.getByLabel("Instant").waitFor();
  await page.goto(page.url().replace(/&at=[^&]*/, ""));
  await main.getByLabel("Instant").fill("sta");
  sh("touch newcomer");
  await sees("newcomer");
  await page.keyboard.type("rt");
  assert.equal(await main.getByLabel("Instant").inputValue(), "start");
  await main.getByRole("link", { name: "newcomer" }).hover();
  await page.mouse.down();
  sh("touch latecomer");
  for (let times = 0; times < 2; times++) await page.waitForResponse(/timeline\?/);
  await page.mouse.up();
  await sees("It is empty");
});

test("a backup that lacks a file shows as incomplete", async () => {
  sh("echo secret > locked; chmod 0 locked; overlayctl backup add ~/../target --password-file ~/../password || :");
  sh("overlayctl backup run || test $? = 3");
  await page.goto(address);
  await page.locator(".about.shown .alarm", { hasText: /^Backup .* old, incomplete/ }).waitFor();
});

test("a prompt that deletes .git is red, and its rewind keeps to its repository", async () => {
  await open(await one.prompt("Start afresh", "rm -rf .git"));
  sh("echo mine > ~/elsewhere");
  await page.locator(".block.deletion").waitFor();
  await press("Rewind to before");
  await confirm();
  assert.equal(sh("git log -1 --format=%s; cat ~/elsewhere"), "aside\nmine");
});
