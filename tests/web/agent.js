// The owner of the workspace and their agents, for tests that change files while the page is open.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { after } from "node:test";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const agents = [];
after(() => agents.forEach((agent) => agent.shell.stdin.end()));

/** Runs a command of the user's, as a step of its own. */
export const sh = (script) => execFileSync("setsid", ["--wait", "bash", "-ec", script], { encoding: "utf8" }).trim();
export const ask = (words) => JSON.parse(sh(`overlayctl --json ${words}`));

/** A stand-in for Claude Code, with its hooks and its transcript. It keeps running between calls. */
export class Agent {
  lines = 0;

  constructor(session, cwd = ".") {
    this.session = session;
    this.transcript = `${process.env.HOME}/.claude/projects/work/${session}.jsonl`;
    this.shell = spawn("bash", { cwd, detached: true, stdio: ["pipe", "pipe", "inherit"] });
    agents.push(this);
  }

  async run(...lines) {
    this.shell.stdin.write(`{\n${lines.join("\n")}\n} >/dev/null </dev/null; echo\n`);
    await once(this.shell.stdout, "data");
  }

  event(name, fields) {
    const event = { session_id: this.session, hook_event_name: name, transcript_path: this.transcript, ...fields };
    return `overlayctl hook claude <<<${quoted(JSON.stringify(event))}`;
  }

  /** The line of shell that adds to the transcript. */
  note(type, content) {
    const [parentUuid, uuid] = [this.lines ? `line${this.lines}` : null, `line${++this.lines}`];
    const line = JSON.stringify({ type, uuid, parentUuid, sessionId: this.session, message: { content } });
    return `echo ${quoted(line)} >> ${quoted(this.transcript)}`;
  }

  /** Returns the prompt's id. The prompt stays open. */
  async prompt(prompt, ...commands) {
    await this.run(
      "mkdir -p ~/.claude/projects/work",
      this.event("UserPromptSubmit", { prompt }),
      this.note("user", prompt),
    );
    for (const command of commands) await this.call(command);
    return ask("log --prompts --all").find((it) => it.text === prompt).id;
  }

  call(command) {
    const call = { tool_name: "Bash", tool_use_id: `${this.session}${this.lines}`, tool_input: { command } };
    const [before, after] = ["PreToolUse", "PostToolUse"].map((name) => this.event(name, call));
    return this.run(before, `bash -c ${quoted(command)}`, this.note("assistant", command), after);
  }
}
