"""A real agent leaves a subagent and jobs at work, which finish during its next prompt."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from .agents import AGENTS
from .model import Call, Json, Model
from .terminal import Terminal
from .trial import Trial

FEATURE = "Build the feature"
TYPO = "Fix a typo"
TASK = "Write the helper"
NOTICE = "<task-notification>"


def said_to_model(request: Json) -> list[str]:
    """What a person or the harness has said, oldest first, without the results of tools."""
    said = []
    for message in (
        request.get("messages") or request.get("input") or request["contents"]
    ):
        if message.get("role") == "user":
            parts = message.get("content") or message["parts"]
            if isinstance(parts, str):
                parts = [{"text": parts}]
            said += [part["text"] for part in parts if "text" in part]
    return said


class ModelWithScripts(Model):
    """Has calls for each of several prompts and tasks, and goes by the latest that it was given."""

    def __init__(self, scripts: dict[str, list[Call]]) -> None:
        self.scripts = scripts
        self.finished: set[str] = set()
        super().__init__()

    def next_call(self, request: str) -> Call | None:
        fields = json.loads(request)
        # Codex asks for a title with all its tools, but wants the answer in a format.
        is_aside = not fields.get("tools") or "format" in fields.get("text", {})
        said = () if is_aside else reversed(said_to_model(fields))
        words = next((it for text in said for it in self.scripts if it in text), None)
        if words is None:
            return None
        if self.scripts[words]:
            return self.scripts[words].pop(0)
        self.finished.add(words)
        return None


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    trial = Trial(AGENTS[sys.argv[1]], Path.cwd())
    agent, project, signs = trial.agent, trial.project, trial.scratch / "tmp"

    def until(path: Path) -> str:
        return f"until [ -e {path} ]; do sleep 0.1; done"

    def wait(sign: str) -> str:
        return until(signs / sign)

    detached = f"{wait('go')}; touch detached; {wait('restarted')}; rm notes.txt"
    server = f"until [ -e {signs}/stop ]; do echo tick >> dev.log; sleep 0.1; done"
    first = [
        agent.shell(f"setsid nohup sh -c '{script}' > /dev/null 2>&1 & sleep 0.5")
        for script in (detached, server)
    ]
    first += [agent.job(f"{wait('go')}; touch job; {wait('idle')}")]
    first += [agent.delegate(TASK)]
    # Gemini CLI waits for its subagent, and only Claude Code starts a turn when a task ends.
    pause = [agent.shell(wait("go"))] if agent.has_background_subagents else []
    notice = [agent.shell("touch followed")] if agent.name == "claude" else []
    made = ["detached", *["followed"] * len(notice), "helper", "job"]
    others = "; ".join(until(project / it) for it in ("detached", "helper", "job"))
    scripts = {
        NOTICE: notice,
        TASK: [*pause, agent.shell(f"touch helper; {wait('idle') if pause else ':'}")],
        TYPO: [agent.shell(f"touch {signs}/go; {others}; touch typo")],
        FEATURE: first,
    }
    scripts[TASK] += agent.end_task()
    model = ModelWithScripts(scripts)
    trial.environment |= agent.configure(trial.home, model.url)
    (project / ".gitignore").write_text("*.log\n")
    (project / "dev.log").write_text("old\n")
    trial.run("git", "init", "--quiet")
    start = agent.open_terminal(trial.home, project)
    trial.run("overlayctl", "setup", agent.name)
    trial.run("overlayctl", "mount")

    terminal = Terminal(trial)
    terminal.open(f"{start} {shlex.quote(FEATURE)} {agent.hook_leave}")
    terminal.wait(lambda: FEATURE in model.finished)
    terminal.type(TYPO)
    terminal.wait(lambda: TYPO in model.finished)
    terminal.settle()
    (signs / "idle").touch()
    terminal.wait(lambda: all((project / name).exists() for name in made))
    trial.run("overlayctl", "reload", "--restart")
    (signs / "restarted").touch()
    terminal.wait(lambda: not (project / "notes.txt").exists())

    listed = json.loads(trial.run("overlayctl", "--json", "log", "--prompts"))
    prompts = {prompt["text"]: prompt for prompt in listed}
    trial.check(
        "subagents and jobs belong to the prompt that started them, across a restart",
        {
            text: [it["path"] for it in prompt["changes"] if it["path"][0] != "."]
            for text, prompt in prompts.items()
        },
        {FEATURE: [*made, "notes.txt"], TYPO: ["typo"]},
    )
    trial.check(
        "no task and no notice is a prompt",
        [prompts[text]["id"] for text in (FEATURE, TYPO)],
        ["p1", "p2"],
    )
    steps = json.loads(trial.run("overlayctl", "--json", "log"))
    logging = [step["command"] for step in steps if "dev.log" in step["paths"]]
    trial.check("the server's appends are not in the log", logging, [])

    def names() -> list[str]:
        return sorted(it.name for it in project.iterdir() if it.name[0] != ".")

    trial.run("overlayctl", "revert", prompts[TYPO]["id"])
    rest = ["code.txt", "dev.log"]
    trial.check("the later prompt is reverted alone", names(), sorted(rest + made))
    logged = (project / "dev.log").read_text()
    trial.run("overlayctl", "revert", prompts[FEATURE]["id"])
    trial.check(
        "the earlier one goes whole, and the running server's log stays",
        (names(), (project / "dev.log").read_text().startswith(logged)),
        ([*rest, "notes.txt"], True),
    )
    (signs / "stop").touch()


if __name__ == "__main__":
    main()
