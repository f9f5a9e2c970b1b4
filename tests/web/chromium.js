// Starts the distribution's Chromium, with a home that no mount covers.

import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

export function launch() {
  const executablePath = execSync("command -v chromium || command -v chromium-browser", { encoding: "utf8" }).trim();
  // An emulated GPU only costs time.
  return chromium.launch({
    executablePath,
    args: ["--disable-gpu"],
    env: { ...process.env, HOME: process.env.BROWSER_HOME },
  });
}
